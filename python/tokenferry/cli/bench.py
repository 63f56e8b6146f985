"""`tokenferry bench`: its options and its tables."""

import platform
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import torch
import typer

from tokenferry import _native
from tokenferry._arguments import size as parse_size
from tokenferry.bench import ep as ep_bench
from tokenferry.bench import kv as kv_bench
from tokenferry.bench.timing import Timing
from tokenferry.cli import launch, output
from tokenferry.errors import InvalidArgument

app = typer.Typer(help="Measure tokenferry, its baselines and the physical floor in one run.")


def _checked_plot(path: Path | None) -> Path | None:
    if path is not None:
        from tokenferry.bench import plot  # matplotlib takes a second to import.

        plot.check_target(path)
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


@app.command()
def ep(
    ranks: Annotated[
        int | None, typer.Option(min=1, max=64, help="Default: one a GPU, or 2 on the CPU.")
    ] = None,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="Of a rank; repeatable. Default: 1, 128, 4096.")
    ] = None,
    hidden: Annotated[int, typer.Option(min=1)] = 7168,
    top_k: Annotated[int, typer.Option(min=1, max=32)] = 8,
    experts: Annotated[int, typer.Option(min=1, max=4096)] = 256,
    device: launch.DeviceOption = launch.DeviceChoice.AUTO,
    mpi: Annotated[bool, typer.Option("--mpi", help="Under mpiexec: also time MPI.")] = False,
    seconds: SecondsOption = 2.0,
    json: output.JsonFlag = False,
    plot: PlotOption = None,
) -> None:
    """A BF16 round trip of dispatch and combine."""
    if top_k > experts:
        raise InvalidArgument(f"--top-k must be at most --experts = {experts}, got {top_k}")
    if mpi and device == launch.DeviceChoice.CUDA:
        raise InvalidArgument("--mpi measures the CPU, so it cannot go with --device cuda")
    device = launch.DeviceChoice.CPU if mpi else device
    gpus = 0 if device == launch.DeviceChoice.CPU else len(_native.cuda_info().gpus)
    shape = ep_bench.Shape(hidden, top_k, experts)
    with (
        launch.ranks(ranks, gpus or 2, device, mpi) as rank,
        output.progress(rank.index == 0) as step,
    ):
        if experts % rank.count:
            raise InvalidArgument(
                f"--experts must divide among {rank.count} ranks for the baselines, got {experts}"
            )
        bench = ep_bench.ExchangeBench(shape, rank.device, rank.mpi)
        cases = []
        for count in tokens or [1, 128, 4096]:
            step(f"Timing {count:,} tokens a rank")
            cases.append(bench.measure(count, seconds))
    if rank.index > 0:
        return

    hardware = _hardware(rank.device, rank.count)
    title = f"Round trip, {rank.count} ranks, H {hidden}, top-{top_k} of {experts}; {hardware}"
    panels = {f"Tokens a rank: {case.tokens:,}": case.timings for case in cases}
    if json:
        setting = {"hardware": hardware, "ranks": rank.count, **asdict(shape)}
        output.print_json(setting | {"cases": [asdict(case) for case in cases]})
    else:
        print(f"{title}\n")
        for case in cases:
            name = f"Tokens a rank: {case.tokens:,}; buffers {output.amount(case.buffer_bytes)}"
            name += f" for {output.amount(case.traffic_bytes)} of rows sent and received"
            _print_times(name, case.timings, ["floor", "tokenferry"])
    _draw(plot, title, panels)


@app.command()
def kv(
    size: Annotated[
        str | None, typer.Option(help="Of the KV to move. Default: 4GiB on a GPU, else 1GiB.")
    ] = None,
    device: launch.DeviceOption = launch.DeviceChoice.AUTO,
    seconds: SecondsOption = 2.0,
    json: output.JsonFlag = False,
    plot: PlotOption = None,
) -> None:
    """Restore into shuffled pages, save, and look up 1M tokens."""
    chosen = launch.pick_device(device)
    wanted = parse_size("bench kv", "--size", size or ("4GiB" if chosen.type == "cuda" else "1GiB"))
    if wanted < 1:
        raise InvalidArgument(f"--size must be positive, got {size}")
    cases = []
    with output.progress() as step:
        for name in kv_bench.SHAPES:
            step(f"Timing transfers of {name}")
            cases.append(kv_bench.measure_transfers(name, wanted, chosen, seconds))
        step("Timing lookups")
        lookup = kv_bench.measure_lookup(seconds)

    hardware = _hardware(chosen, 1)
    title = f"KV in shuffled {kv_bench.PAGE_TOKENS}-token pages; {hardware}"
    named = {f"{c.shape}: {c.tokens:,} tokens, {output.amount(c.bytes)}": c for c in cases}
    lookup_name = f"Lookup of {kv_bench.LOOKUP_TOKENS:,} tokens"
    if json:
        lookups = {name: asdict(timing) for name, timing in lookup.items()}
        output.print_json({"hardware": hardware, "cases": [*map(asdict, cases)], "lookup": lookups})
    else:
        print(f"{title}\n")
        for name, case in named.items():
            copy = case.timings["copy"].median
            rows = [
                (
                    *_time_cells(label, t),
                    f"{case.bytes / t.median / 1e9:.1f}",
                    f"{copy / t.median:.2f}",
                )
                for label, t in case.timings.items()
            ]
            output.print_table(name, (*_TIME_HEADER, "GB/s", "Rate / copy's"), rows)
        _print_times(lookup_name, lookup, ["sha256"])
    _draw(plot, title, {name: case.timings for name, case in named.items()} | {lookup_name: lookup})


_TIME_HEADER = ("", "Median", "Quartiles")


def _time_cells(label: str, timing: Timing) -> tuple[str, str, str]:
    quartiles = f"{output.duration(timing.low)} to {output.duration(timing.high)}"
    return label, output.duration(timing.median), quartiles


def _print_times(name: str, timings: Mapping[str, Timing], references: list[str]) -> None:
    rows = [
        (*_time_cells(label, t), *(f"{t.median / timings[r].median:.2f}" for r in references))
        for label, t in timings.items()
    ]
    output.print_table(name, (*_TIME_HEADER, *(f"/ {r}" for r in references)), rows)


def _draw(path: Path | None, title: str, panels: Mapping[str, Mapping[str, Timing]]) -> None:
    if path is not None:
        from tokenferry.bench import plot

        plot.draw(path, title, panels)


def _hardware(device: torch.device, ranks: int) -> str:
    if device.type == "cuda":
        return f"{min(ranks, torch.cuda.device_count())} x {torch.cuda.get_device_name(device)}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else platform.machine()
    return f"{name}, {_native.vector_set()}, threads a rank: {_native.threads(ranks)}"
