"""`tokenferry tune`: its options and its table."""

from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import torch
import typer

from tokenferry._text import printable
from tokenferry.bench.ep import RankStage, Shape
from tokenferry.bench.tune import Case, Tuner
from tokenferry.cli import bench_hosts, launch, output
from tokenferry.cli.bench_shared import PlotOption, SecondsOption, draw
from tokenferry.errors import InvalidArgument
from tokenferry.planning import tuning

TOKENS = [1, 4, 16, 64, 256, 1024, 4096]


class Dtype(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


def tune(
    ranks: bench_hosts.RanksOption = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Of a rank; repeatable. Default: 1, 4, 16 and so on to 4096."),
    ] = None,
    hidden: Annotated[int, typer.Option(min=1)] = 7168,
    top_k: Annotated[int, typer.Option(min=1, max=32)] = 8,
    experts: Annotated[int, typer.Option(min=1, max=4096)] = 256,
    dtype: Dtype = Dtype.BFLOAT16,
    invariant: Annotated[bool, typer.Option("--invariant", help="For invariant groups.")] = False,
    device: launch.DeviceOption = launch.DeviceChoice.AUTO,
    backend: bench_hosts.BackendOption = bench_hosts.Backend.AUTO,
    certificate: bench_hosts.CertificateOption = None,
    key: bench_hosts.KeyOption = None,
    ca: bench_hosts.AuthorityOption = None,
    allow: bench_hosts.AllowOption = None,
    seconds: SecondsOption = 1.0,
    json: output.JsonFlag = False,
    plot: PlotOption = None,
) -> None:
    """Time each way of sending between these hosts, and keep the winners for "auto"."""
    if top_k > experts:
        raise InvalidArgument(f"--top-k must be at most --experts = {experts}, got {top_k}")
    credentials = bench_hosts.credentials(certificate, key, ca, allow)
    counts = sorted(set(tokens or TOKENS))
    default = bench_hosts.default_ranks(device, any_device=True)
    with (
        launch.ranks(ranks, default, device, any_device=True) as rank,
        output.progress(rank.index == 0) as step,
    ):
        stage, shape = RankStage(rank.device, backend.value), Shape(hidden, top_k, experts)
        tuner = Tuner(stage, shape, counts[-1], getattr(torch, dtype), invariant, credentials)
        cases = []
        for count in counts:
            step(f"Timing {count:,} tokens a rank")
            cases.append(tuner.measure(count, seconds))
        winners = tuner.keep(cases)
        tuner.close()
    if rank.index > 0:
        return

    cluster = bench_hosts.Cluster.of(stage)
    title = f"Round trip, {cluster.where}, H {hidden}, top-{top_k} of {experts}; {cluster.hardware}"
    if json:
        found = {
            "cases": [asdict(case) for case in cases],
            "choices": [winner._asdict() for winner in winners],
            "offload": tuner.offload_wins(cases),
            "file": str(tuning.path()) if winners else None,
        }
        output.print_json(asdict(cluster) | asdict(tuner.setting) | found)
    else:
        print_cases(title, cases)
        if (offload := tuner.offload_wins(cases)) is not None:
            print(f"Over all of these, HCCL is faster {'on' if offload else 'without'} the CCU.")
        if winners:
            print(printable(f"Kept the winners on each host, here in {tuning.path()}"))
        elif len(cluster.hosts) == 1:
            print("Nothing kept: on one host there is one way. Run under torchrun on several.")
        else:
            print("Nothing kept: with one rank a host, and nothing to pack, there is one way.")
    panels = {f"Tokens a rank: {c.tokens:,}; untuned auto is {c.auto}": c.timings for c in cases}
    draw(plot, title, panels)


def print_cases(title: str, cases: list[Case]) -> None:
    rows = [
        (
            f"{case.tokens:,}",
            *(output.duration(t.median) + " *" * (n == case.best) for n, t in case.timings.items()),
            f"{case.auto} {case.auto_over_best:.2f}".replace("_", " "),
        )
        for case in cases
    ]
    ways = [name.replace("_", "\n") for name in cases[0].timings]
    output.print_table(title, ("Tokens", *ways, "Untuned auto,\nover the best (*)"), rows)
