"""`tokenferry bench observe`: its options and tables."""

from dataclasses import asdict
from typing import Annotated

import typer

from tokenferry.bench import observing
from tokenferry.bench.ep import RankStage
from tokenferry.cli import bench_hosts, launch, output
from tokenferry.cli.bench_shared import SecondsOption, describe_hardware, print_times


def observe(
    device: launch.DeviceOption = launch.DeviceChoice.AUTO,
    seconds: SecondsOption = 10.0,
    metrics: Annotated[bool, typer.Option(help="Serving them needs prometheus-client.")] = True,
    json: output.JsonFlag = False,
) -> None:
    """A round trip and a restore, without an observer and with all of its parts."""
    with (
        launch.ranks(None, bench_hosts.default_ranks(device), device) as rank,
        output.progress(rank.index == 0) as step,
    ):
        step("Timing round trips")
        costs = {
            "round_trip": observing.measure_round_trip(RankStage(rank.device), seconds, metrics)
        }
    if rank.index > 0:
        return
    with output.progress() as step:
        step("Timing restores")
        costs["restore"] = observing.measure_restore(rank.device, seconds, metrics)
    hook = observing.measure_hook()
    hardware = describe_hardware(rank.device, rank.count)
    if json:
        figures = {name: asdict(cost) for name, cost in costs.items()}
        output.print_json({"hardware": hardware, "ranks": rank.count, "hook": hook, **figures})
        return
    print(f"{hardware}; ranks: {rank.count}\n")
    for name, cost in costs.items():
        print_times(f"{name}: an observer costs {cost.share:.1%}", cost.timings, ["off"])
    print(f"A hook without an observer: {hook * 1e9:.1f} ns")
