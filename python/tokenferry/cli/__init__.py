"""The `tokenferry` command. Its modules are not a Python API."""

import sys

import torch
import typer

from tokenferry.cli import bench, certs, doctor, keygen, launch, run
from tokenferry.errors import Error

app = typer.Typer(
    help="Fast, exact expert AllToAll and KV cache restore for PyTorch.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(run.run)
app.command()(doctor.doctor)
app.command()(keygen.keygen)
app.command()(certs.certs)
app.add_typer(bench.app, name="bench")


def main() -> None:
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="tokenferry", standalone_mode=False)
    except (Error, OSError, MemoryError, torch.OutOfMemoryError) as error:
        launch.report_failure(str(error) or "out of memory")
        status = 1
    except Exception as error:
        # A usage error. Typer does not export its base class.
        if not hasattr(error, "format_message"):
            raise
        launch.report_failure(error.format_message())
        status = 2
    sys.exit(status)
