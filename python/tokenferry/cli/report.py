"""`tokenferry report`."""

import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from tokenferry.cli import output
from tokenferry.cli.plan import PlotOption, count_option
from tokenferry.errors import Error
from tokenferry.planning import topology as topologies

_LONG_BYTES = 100 * 10**6


def report(
    traces: Annotated[
        list[Path],
        typer.Argument(help="Files or folders, from observe(trace=...) or the PyTorch profiler."),
    ],
    platform: Annotated[
        str | None,
        typer.Option(help=f"For the links' limits: {', '.join(topologies.platforms())}, or TOML."),
    ] = None,
    prefill_rate: Annotated[
        int | None, count_option("Tokens computed a second. Default: as a vLLM trace shows.")
    ] = None,
    json: output.JsonFlag = False,
    plot: PlotOption = None,
) -> None:
    """Merge the ranks' traces, and say what the KV cache saved, where the time went, and what to
    try next."""
    # The other commands must work where this one's parser is missing.
    if find_spec("ijson") is None:
        raise Error("report: needs the package ijson; install it with pip")
    from tokenferry.cli import report_text
    from tokenferry.report import advice, loading, summary

    description = None if platform is None else topologies.describe(platform)
    files = loading.find(traces)
    if plot is not None:
        from tokenferry._figures import check_target  # matplotlib takes a second to import.
        from tokenferry.report.plot import draw

        check_target(plot)
    size = sum(file.stat().st_size * (10 if file.suffix == ".gz" else 1) for file in files)
    with output.progress(shown=sys.stderr.isatty() or size > _LONG_BYTES) as step:
        run = loading.load(files, step)
        step("Merging the ranks")
        figures = summary.summarise(run, description, prefill_rate)
        steps = advice.advise(figures)
        if plot is not None:
            step("Drawing")
            draw(plot, report_text.title(figures), run.processes, figures)
    if json:
        output.print_json(asdict(figures) | {"next": [asdict(step) for step in steps]})
    else:
        report_text.show(figures, steps)
