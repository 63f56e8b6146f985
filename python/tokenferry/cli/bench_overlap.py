"""`tokenferry bench overlap`: its options and its tables."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Annotated

import torch
import typer

from tokenferry import _native
from tokenferry.bench import overlap as hiding
from tokenferry.bench import overlap_calls, overlap_products, peers, timeline
from tokenferry.bench.layer import Shape
from tokenferry.bench.timing import Stage, Timing, require_memory
from tokenferry.cli import launch, output
from tokenferry.cli.bench_shared import PlotOption, SecondsOption, describe_hardware, print_times
from tokenferry.errors import InvalidArgument

_GRAPH_TOKENS = 128
_ONE_RANK_EXPERTS = 256


@dataclass(frozen=True)
class _Case:
    title: str
    timings: dict[str, Timing]
    """The baseline comes first."""
    figure: str
    value: float
    target: str
    details: dict[str, object]


def overlap(
    ranks: Annotated[
        int | None,
        typer.Option(min=1, max=64, help="Default: one a GPU. One rank gets a loopback peer."),
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(min=2, help="Of a rank. Default: 4096, or 512 on the CPU.")
    ] = None,
    hidden: Annotated[int, typer.Option(min=8, help="A multiple of 8.")] = 7168,
    top_k: Annotated[int, typer.Option(min=1, max=32)] = 8,
    local_experts: Annotated[int, typer.Option(min=1, max=256, help="Of a rank.")] = 8,
    parts: Annotated[
        int | None,
        typer.Option(min=1, max=_native.MOST_PARTS, help="Of apply. Default: its own choice."),
    ] = None,
    layers: Annotated[
        int | None,
        typer.Option(min=1, max=32, help="That microbatches pass. Default: 16, or 4 on the CPU."),
    ] = None,
    device: launch.DeviceOption = launch.DeviceChoice.AUTO,
    seconds: SecondsOption = 1.0,
    json: output.JsonFlag = False,
    plot: PlotOption = None,
) -> None:
    """How much of the exchange hides behind the experts; graphs, FP8 and the backward pass."""
    if hidden % 8:
        raise InvalidArgument(
            f"--hidden must be a multiple of 8 for grouped products, got {hidden}"
        )
    # Streams that share one of CUDA's 8 queues wait for each other, and a loopback has two ranks'.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    gpus = 0 if device == launch.DeviceChoice.CPU else len(_native.cuda_info().gpus)
    with (
        launch.ranks(ranks, gpus or 1, device) as rank,
        output.progress(rank.index == 0) as step,
        torch.no_grad(),
    ):
        on_gpu = rank.device.type == "cuda"
        experts = local_experts * max(2, rank.count)
        shape = Shape(tokens or (4096 if on_gpu else 512), hidden, top_k, experts)
        _check(shape, rank)
        if not on_gpu and rank.count == 1:
            torch.set_num_threads(_native.threads(2))  # The loopback peer has the other cores.
        with peers.team(shape, rank.device) as team:
            cases = _with_peers(team, parts, layers or (16 if on_gpu else 4), seconds, step)
            step("Recording a timeline")
            runs = timeline.record(team, parts)
            whom = _describe_peers(team)
        if rank.index == 0:
            alone = replace(shape, experts=_ONE_RANK_EXPERTS)
            cases |= _on_one_rank(alone, rank.device, "backward" not in cases, seconds, step)
    if rank.index > 0:
        return

    hardware = describe_hardware(rank.device, rank.count if on_gpu else max(2, rank.count))
    setting = f"{shape.tokens:,} tokens, H {hidden}, top-{top_k} of {experts}; {whom}; {hardware}"
    if json:
        found = {"hardware": hardware, "ranks": rank.count, "peers": whom, **asdict(shape)}
        found["cases"] = {name: _as_json(case) for name, case in cases.items()}
        output.print_json(found | {"timeline": {name: asdict(run) for name, run in runs.items()}})
    else:
        _print(setting, cases)
    if plot is not None:
        from tokenferry.bench.plot import draw_timelines

        draw_timelines(plot, "One MoE layer on rank 0", setting, runs)


def _check(shape: Shape, rank: launch.Rank) -> None:
    if shape.top_k > shape.experts:
        raise InvalidArgument(
            f"--top-k must be at most the {shape.experts} experts of all ranks, got {shape.top_k}"
        )
    here = int(os.environ.get("LOCAL_WORLD_SIZE", rank.count))
    on_gpu = rank.device.type == "cuda"
    if on_gpu and here > torch.cuda.device_count():
        raise InvalidArgument(
            f"bench overlap: processes on one GPU take turns, so {here} ranks need {here} GPUs;"
            " --ranks 1 uses a loopback peer"
        )
    row_bytes = 2 * shape.hidden * shape.tokens
    windows = 2 * overlap_products.DISPATCHES * min(rank.count, shape.top_k) * row_bytes
    needed = windows + 10 * shape.top_k * row_bytes
    require_memory(rank.device, needed if on_gpu else here * needed, windows if on_gpu else 0)


def _with_peers(
    team: peers.Team, parts: int | None, layers: int, seconds: float, step: Callable[[str], None]
) -> dict[str, _Case]:
    step("Sizing the experts and timing apply")
    one = hiding.measure_apply(team, parts, seconds)
    step("Timing two microbatches")
    two = hiding.measure_microbatches(team, layers, seconds)
    cases = {
        "apply": _Case(
            f"One apply; parts: {one.parts}; experts {one.width:,} wide, which take"
            f" {one.experts_over_exchange:.2f} times the exchange"
            + "; copy engines move the rows"
            * one.by_copy_engines,
            one.timings,
            "hidden_share",
            one.share,
            "at least 0.70",
            {"parts": one.parts, "width": one.width, "by_copy_engines": one.by_copy_engines},
        ),
        "microbatches": _Case(
            f"Two microbatches, each half of the tokens; layers: {layers}, first and last included",
            two.timings,
            "hidden_share",
            two.share,
            "at least 0.90",
            {"layers": layers},
        ),
    }
    if team.stage.device.type == "cuda" or team.ranks.link is not None:
        step("Timing matrix products beside rows in flight")
        slow = overlap_products.measure(team, seconds)
        cases["products"] = _Case(
            f"A product of side {slow.side:,}; rows in flight for an estimated {slow.covered:.0%}",
            slow.timings,
            "slowdown",
            slow.slowdown,
            "at most 0.05",
            {"side": slow.side, "covered": slow.covered, "flight_seconds": slow.flight_seconds},
        )
    # PyTorch runs all backward passes of a GPU on one thread, so a loopback's would deadlock.
    if not isinstance(team, peers.Loopback):
        step("Timing the backward pass")
        timings = overlap_calls.measure_backward(
            team.own.group, team.own.inputs, team.stage, seconds
        )
        cases["backward"] = _ratio(f"The backward pass on {team.ranks.size} ranks", timings, 1.8)
    return cases


def _on_one_rank(
    shape: Shape, device: torch.device, backward: bool, seconds: float, step: Callable[[str], None]
) -> dict[str, _Case]:
    where = f"on 1 rank with {shape.experts} experts"
    if device.type == "cpu":
        where += f" (threads: {_native.threads(1)})"
    cases = {}
    if backward:
        step("Timing the backward pass")
        with overlap_calls.one_rank(shape, device) as group:
            inputs = shape.inputs(device, 0)
            timings = overlap_calls.measure_backward(group, inputs, Stage(device), seconds)
        cases["backward"] = _ratio(f"The backward pass {where}", timings, 1.8)
    step("Timing FP8 dispatch")
    cases["fp8"] = _ratio(f"Dispatch {where}", overlap_calls.measure_fp8(shape, device, seconds), 1)
    if device.type == "cuda":
        step("Timing CUDA graphs")
        timings = overlap_calls.measure_graph(replace(shape, tokens=_GRAPH_TOKENS), device, seconds)
        cases["graph"] = _ratio(f"A round trip of {_GRAPH_TOKENS} tokens {where}", timings, 0.3)
    return cases


def _ratio(title: str, timings: dict[str, Timing], most: float) -> _Case:
    baseline, *_, ours = timings
    value = timings[ours].median / timings[baseline].median
    return _Case(title, timings, f"{ours}_over_{baseline}", value, f"at most {most:.2f}", {})


def _describe_peers(team: peers.Team) -> str:
    if not isinstance(team, peers.Loopback):
        return f"{team.ranks.size} ranks" + " on several hosts" * (team.ranks.link is not None)
    return "a loopback peer" + " across the host link" * (team.stage.device.type == "cuda")


def _as_json(case: _Case) -> dict[str, object]:
    timings = {name: asdict(timing) for name, timing in case.timings.items()}
    return {"title": case.title, case.figure: case.value, **case.details, "timings": timings}


def _print(setting: str, cases: dict[str, _Case]) -> None:
    print(f"{setting}\n")
    for case in cases.values():
        print_times(case.title, case.timings, [next(iter(case.timings))])
    rows = [
        (name, case.figure.replace("_", " "), f"{case.value:.3f}", case.target)
        for name, case in cases.items()
    ]
    output.print_table("Summary", ("Case", "Figure", "Measured", "Target on a GPU"), rows)
    if "products" not in cases:
        print("CPU ranks on one host copy rows themselves, so none are in flight beside products.")
    if "graph" not in cases:
        print("Graphs need a GPU.")
