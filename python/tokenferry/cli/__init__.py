"""The `tokenferry` command. Its modules are not a Python API."""

import io
import sys

import typer

from tokenferry.cli import audit, balance, cache, keygen, keys, plan, replay, report
from tokenferry.cli.failure import report_failure
from tokenferry.errors import Error


def _app(command: str) -> typer.Typer:
    app = typer.Typer(
        help="Fast, exact expert AllToAll and KV cache restore for PyTorch.",
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    # These commands answer in less time than PyTorch takes to import.
    if command not in ("audit", "cache", "keygen", "keys", "plan", "balance", "replay", "report"):
        from tokenferry.cli import bench, certs, doctor, run, supervise, tune

        app.command()(run.run)
        # What follows the program's name is the program's.
        app.command(context_settings={"allow_interspersed_args": False})(supervise.launch)
        app.command()(supervise.store)
        app.command()(doctor.doctor)
        app.command()(tune.tune)
        app.command()(certs.certs)
        app.add_typer(bench.app, name="bench")
    app.command()(plan.plan)
    app.command()(balance.balance)
    app.command()(replay.replay)
    app.command()(report.report)
    app.command()(keygen.keygen)
    app.add_typer(keys.app, name="keys")
    app.add_typer(audit.app, name="audit")
    app.add_typer(cache.app, name="cache")
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal has a µ.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] or ["--help"]
    app = _app(arguments[0])
    out_of_memory = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    try:
        status = app(arguments, prog_name="tokenferry", standalone_mode=False)
    except (Error, OSError, MemoryError, out_of_memory) as error:
        report_failure(str(error) or "out of memory")
        status = 1
    except Exception as error:
        # A usage error. Typer does not export its base class.
        if not hasattr(error, "format_message"):
            raise
        report_failure(error.format_message())
        status = 2
    sys.exit(status)
