"""The options and tables that the `tokenferry bench` commands share."""

import platform
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated

import torch
import typer

from tokenferry import _native
from tokenferry.bench import sample as kv_sample
from tokenferry.bench.timing import Timing
from tokenferry.cli import output
from tokenferry.errors import InvalidArgument
from tokenferry.planning.accelerators import device_name


def _checked_plot(path: Path | None) -> Path | None:
    if path is not None:
        from tokenferry._figures import check_target  # matplotlib takes a second to import.

        check_target(path)
    return path


def _checked_seconds(seconds: float) -> float:
    if not 0 <= seconds <= 3600:
        raise InvalidArgument(f"--seconds must be from 0 to 3600, got {seconds}")
    return seconds


PlotOption = Annotated[
    Path | None, typer.Option(help="Also draw the result.", dir_okay=False, callback=_checked_plot)
]
SecondsOption = Annotated[
    float, typer.Option(help="About how long to time each candidate.", callback=_checked_seconds)
]
SampleOption = Annotated[
    Path | None,
    typer.Option(
        help="Real KV to fill the pages with. If the file is absent, a small model is run to write"
        " it. Default: ~/.cache/tokenferry/kv-sample.npy.",
        dir_okay=False,
    ),
]
NoiseFlag = Annotated[bool, typer.Option("--noise", help="Use normal noise in place of real KV.")]


def choose_sample(path: Path | None, noise: bool, step: Callable[[str], None]) -> kv_sample.Sample:
    if noise:
        if path is not None:
            raise InvalidArgument("--noise replaces the sample, so it cannot go with --sample")
        return kv_sample.noise()
    path = path or kv_sample.default_path()
    if not path.exists():
        step(f"Running {kv_sample.MODEL} to write {path}")
        kv_sample.create(path)
    return kv_sample.read(path)


TIME_HEADER = ("", "Median", "Quartiles")


def time_cells(label: str, timing: Timing) -> tuple[str, str, str]:
    quartiles = f"{output.duration(timing.low)} to {output.duration(timing.high)}"
    return label, output.duration(timing.median), quartiles


def print_times(name: str, timings: Mapping[str, Timing], references: list[str]) -> None:
    rows = [
        (*time_cells(label, t), *(f"{t.median / timings[r].median:.2f}" for r in references))
        for label, t in timings.items()
    ]
    output.print_table(name, (*TIME_HEADER, *(f"/ {r}" for r in references)), rows)


def draw(path: Path | None, title: str, panels: Mapping[str, Mapping[str, Timing]]) -> None:
    if path is not None:
        from tokenferry.bench import plot

        plot.draw(path, title, panels)


def describe_hardware(device: torch.device, ranks: int) -> str:
    if device.type != "cpu":
        count = torch.get_device_module(device).device_count()
        return f"{min(ranks, count)} x {device_name(device)}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else platform.machine()
    return f"{name}, {_native.vector_set()}, threads a rank: {_native.threads(ranks)}"
