"""`tokenferry bench cache`: its options and tables."""

from dataclasses import asdict
from typing import Annotated

import typer

from tokenferry._arguments import size as parse_size
from tokenferry._text import printable
from tokenferry.bench import shared_cache
from tokenferry.cli import launch, output
from tokenferry.cli.bench_shared import (
    TIME_HEADER,
    NoiseFlag,
    SampleOption,
    SecondsOption,
    choose_sample,
    describe_hardware,
    time_cells,
)
from tokenferry.errors import InvalidArgument


def cache(
    size: Annotated[str, typer.Option(help="Of the KV to restore.")] = "1GiB",
    sample: SampleOption = None,
    noise: NoiseFlag = False,
    device: launch.DeviceOption = launch.DeviceChoice.AUTO,
    seconds: SecondsOption = 2.0,
    json: output.JsonFlag = False,
) -> None:
    """Restore and look up through a cache server, beside a store with a pool of its own."""
    if (wanted := parse_size("bench cache", "--size", size)) < 1:
        raise InvalidArgument(f"--size must be positive, got {size}")
    chosen = launch.pick_device(device)
    with output.progress() as step:
        values = choose_sample(sample, noise, step)
        step("Timing restores")
        restores = shared_cache.measure_restores(wanted, values, chosen, seconds)
        step("Timing lookups")
        lookup = shared_cache.measure_lookups(values, seconds)

    hardware = describe_hardware(chosen, 1)
    if json:
        figures = {name: asdict(case) for name, case in restores.items()}
        output.print_json(
            {
                "hardware": hardware,
                "sample": values.source,
                "restores": figures,
                "lookup": asdict(lookup),
            }
        )
        return
    print(printable(f"KV from {values.source}\n{hardware}\n"))
    for name, case in restores.items():
        rows = [
            (*time_cells(label, timing), f"{case.bytes / timing.median / 1e9:.2f}")
            for label, timing in (("own pool", case.own), ("server", case.server))
        ]
        ratio = case.own.median / case.server.median
        title = f"Restoring {output.amount(case.bytes)}, {name}: {ratio:.2f} of an own pool's rate"
        output.print_table(title, (*TIME_HEADER, "GB/s"), rows)
    more = (lookup.server.median - lookup.own.median) * 1e6
    output.print_table(
        f"Looking up {shared_cache.LOOKUP_TOKENS:,} tokens: {more:+.0f} µs through the server",
        TIME_HEADER,
        [time_cells("own pool", lookup.own), time_cells("server", lookup.server)],
    )
