"""`tokenferry plan`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenferry import _native
from tokenferry._text import printable
from tokenferry.cli import output
from tokenferry.planning import topology as topologies
from tokenferry.planning import validity
from tokenferry.planning.placement import fill_hosts


class Dtype(StrEnum):
    BF16 = "bf16"
    FP16 = "fp16"
    FP32 = "fp32"


class WireDtype(StrEnum):
    FP8 = "fp8"
    INT8 = "int8"


def count_option(text: str, low: int = 1) -> Any:
    return typer.Option(min=low, max=2**31 - 1, help=text, metavar="N")


HostsOption = Annotated[
    list[int] | None, count_option("Once for equal hosts, or once for each host.")
]
PlotOption = Annotated[Path | None, typer.Option(help="Also draw the result.", dir_okay=False)]

_LIMITS = {
    "latency": "latency",
    "local": "link inside a host",
    "network": "link between hosts",
    "host_link": "link to host memory",
    "engine": "engine's row rate",
}


def plan(
    ranks: Annotated[int, count_option("Over all hosts.")],
    platform: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(topologies.platforms())}, or a TOML file. Default: detect."),
    ] = None,
    ranks_per_host: HostsOption = None,
    tokens: Annotated[int, count_option("Of a rank.", low=0)] = 4096,
    hidden: Annotated[int, count_option("Elements of a row.")] = 7168,
    top_k: Annotated[int, count_option("Experts a token.")] = 8,
    experts: Annotated[int, count_option("Of a layer.")] = 256,
    groups: Annotated[int, count_option("Routing groups of experts.")] = 1,
    top_groups: Annotated[int | None, count_option("Groups a token picks. Default: all.")] = None,
    dtype: Dtype = Dtype.BF16,
    wire_dtype: Annotated[WireDtype | None, typer.Option(help="Of dispatched rows.")] = None,
    row_per_expert: Annotated[
        bool, typer.Option("--row-per-expert", help="Model kernels that never merge rows.")
    ] = False,
    json: output.JsonFlag = False,
    plot: PlotOption = None,
) -> None:
    """Model each AllToAll algorithm's time on a platform, and choose one. Nothing is measured."""
    description = topologies.describe(platform)
    topology = topologies.bind(description)
    sizes = ranks_per_host or [topology.ranks_per_host]
    hosts = fill_hosts("plan", ranks, sizes if len(sizes) > 1 else sizes[0])
    shipped = (platform or "").lower() in topologies.platforms()
    validity.check_request(description, hosts, wire_dtype == WireDtype.FP8, shipped)
    element = 4 if dtype == Dtype.FP32 else 2
    workload = _native.Workload(
        tokens,
        hidden,
        _native.Routing(experts, top_k, groups, top_groups or groups),
        dispatch_bytes=1 if wire_dtype else element,
        combine_bytes=element,
        dispatch_per_expert=row_per_expert,
        combine_per_expert=row_per_expert,
    )
    report = {
        "modelled": True,
        "platform": topology.name,
        "ranks": ranks,
        "hosts": len(hosts),
        "chosen": _native.choose(topology, hosts, workload).name,
        "candidates": [_candidate(topology, hosts, workload, way) for way in _native.Algorithm],
        "assumed": description.get("assumed", []),
        "constants": validity.origin(description),
        "outside_fitted_range": validity.extrapolations(
            description, ranks, tokens, [hidden * (1 if wire_dtype else element), hidden * element]
        ),
    }
    title = f"Modelled, not measured: {topology.name}, {ranks:,} ranks on {len(hosts):,} host"
    title += "s" * (len(hosts) > 1) + f", H {hidden}, top-{top_k} of {experts}"
    title += f" in {top_groups or groups} of {groups} groups" * (groups > 1)
    if plot is not None:
        from tokenferry.planning import _plots  # matplotlib takes a second to import.

        fitted = description.get("fitted", {}).get("tokens")
        _plots.draw_round_trips(plot, title, topology, hosts, workload, fitted)
    if json:
        output.print_json(report)
    else:
        _print(f"{title}, {tokens:,} tokens a rank", report)


def _candidate(
    topology: _native.Topology,
    hosts: list[int],
    workload: _native.Workload,
    algorithm: _native.Algorithm,
) -> dict[str, Any]:
    found = _native.estimate(topology, hosts, workload, algorithm)
    candidate: dict[str, Any] = {"algorithm": algorithm.name}
    for name, phase in (("dispatch", found.dispatch), ("combine", found.combine)):
        candidate[f"{name}_us"] = round(phase.us, 3)
        candidate[f"{name}_limit"] = phase.limit.name
        candidate[f"{name}_network_bytes"] = round(phase.network_bytes)
    offload = topology.offload if found.offloaded else None
    return candidate | {"offload": offload.name if offload else None}


def _print(title: str, report: dict[str, Any]) -> None:
    rows = [
        (
            candidate["algorithm"] if phase == "dispatch" else "",
            phase,
            output.duration(candidate[f"{phase}_us"] / 1e6),
            _LIMITS[candidate[f"{phase}_limit"]],
            output.amount(candidate[f"{phase}_network_bytes"]),
        )
        for candidate in report["candidates"]
        for phase in ("dispatch", "combine")
    ]
    output.print_table(title, ("Algorithm", "Phase", "Time", "Limit", "Network, a rank"), rows)
    offload = report["candidates"][0]["offload"]
    print(printable(f"Chosen: {report['chosen']}" + f", on the {offload}" * bool(offload)))
    for note in report["outside_fitted_range"]:
        print(f"Outside the fitted range, so the times may be far off: {note}")
    if report["constants"]:
        print(printable(report["constants"]))
    for note in report["assumed"]:
        print(printable(f"Assumed: {note}"))
