"""`tokenferry bench tiers`: its options and tables."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tokenferry._arguments import size as parse_size
from tokenferry._text import printable
from tokenferry.bench import tiers as tier_bench
from tokenferry.cli import bench_shared as shared
from tokenferry.cli import launch, output
from tokenferry.errors import InvalidArgument


def tiers(
    disk: Annotated[
        Path | None,
        typer.Option(help="A folder on the drive to measure.", exists=True, file_okay=False),
    ] = None,
    remote: Annotated[str | None, typer.Option(help="The URL of a server to measure.")] = None,
    size: Annotated[str, typer.Option(help="Of the KV to move.")] = "1GiB",
    open_chunks: Annotated[
        int, typer.Option(help="The chunks of a disk tier whose opening is timed.", min=1)
    ] = 40_000,
    sample: shared.SampleOption = None,
    noise: shared.NoiseFlag = False,
    device: launch.DeviceOption = launch.DeviceChoice.AUTO,
    seconds: shared.SecondsOption = 2.0,
    json: output.JsonFlag = False,
    plot: shared.PlotOption = None,
) -> None:
    """Restore packed and sealed KV from a disk and from a server, into an empty pool."""
    if disk is None and remote is None:
        raise InvalidArgument("give --disk, --remote or both")
    if (wanted := parse_size("bench tiers", "--size", size)) < 1:
        raise InvalidArgument(f"--size must be positive, got {size}")
    chosen = launch.pick_device(device)
    cases, opening = {}, {}
    with output.progress() as step:
        values = shared.choose_sample(sample, noise, step)
        cache = tier_bench.make_cache(wanted, values, chosen)
        if disk is not None:
            step("Timing the disk")
            cases["disk"] = tier_bench.measure_disk(cache, disk, seconds)
            step(f"Writing {open_chunks:,} chunks, to time their opening")
            opening = tier_bench.measure_opening(open_chunks, disk)
        if remote is not None:
            step("Timing the server")
            cases["remote"] = tier_bench.measure_remote(cache, remote, seconds)

    hardware = shared.describe_hardware(chosen, 1)
    title = f"{output.amount(cache.bytes)} of KV from {values.source}\n{hardware}"
    if json:
        figures = {name: asdict(case) for name, case in cases.items()}
        times = {name: asdict(timing) for name, timing in opening.items()}
        output.print_json(
            {"hardware": hardware, "sample": values.source, "opening": times} | figures
        )
    else:
        print(printable(f"{title}\n"))
        for name, case in cases.items():
            rows = [
                (
                    *shared.time_cells(label, timing),
                    f"{case.stored_bytes / timing.median / 1e9:.2f}",
                )
                for label, timing in case.timings.items()
            ]
            heading = f"{name}: {case.rate_over_floor:.2f} times the floor's rate"
            output.print_table(heading, (*shared.TIME_HEADER, "Stored GB/s"), rows)
        if opening:
            shared.print_times(f"Opening {open_chunks:,} chunks", opening, ["read_index"])
    shared.draw(plot, title, {name: case.timings for name, case in cases.items()})
