"""`tokenferry plan`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenferry import _native
from tokenferry._arguments import size
from tokenferry._text import printable
from tokenferry.cli import output, plan_model
from tokenferry.errors import InvalidArgument
from tokenferry.planning import model_files, validity
from tokenferry.planning import topology as topologies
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
    ranks: Annotated[
        list[int] | None,
        count_option("Over all hosts. With --model: repeatable, and optional."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="A Hugging Face name, folder or config.json. Also shows what fits."),
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(help="With --model: of a device. Default: the platform's.", metavar="SIZE"),
    ] = None,
    context: Annotated[
        int | None, count_option("With --model: tokens of a sequence. Default: 32768.")
    ] = None,
    platform: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(topologies.platforms())}, or a TOML file. Default: detect."),
    ] = None,
    ranks_per_host: HostsOption = None,
    tokens: Annotated[int, count_option("Of a rank.", low=0)] = 4096,
    hidden: Annotated[int | None, count_option("Elements of a row. Default: 7168.")] = None,
    top_k: Annotated[int | None, count_option("Experts a token. Default: 8.")] = None,
    experts: Annotated[int | None, count_option("Of a layer. Default: 256.")] = None,
    groups: Annotated[int | None, count_option("Routing groups of experts. Default: 1.")] = None,
    top_groups: Annotated[int | None, count_option("Groups a token picks. Default: all.")] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Default: the model's, or bf16.")] = None,
    wire_dtype: Annotated[WireDtype | None, typer.Option(help="Of dispatched rows.")] = None,
    row_per_expert: Annotated[
        bool, typer.Option("--row-per-expert", help="Model kernels that never merge rows.")
    ] = False,
    json: output.JsonFlag = False,
    plot: PlotOption = None,
) -> None:
    """Model each AllToAll algorithm's time on a platform, and choose one. With --model, also
    show on how many ranks that model fits. Nothing is measured."""
    element = None if dtype is None else 4 if dtype == Dtype.FP32 else 2
    if model is None and not ranks:
        raise typer.BadParameter("give --ranks, or --model")
    cluster = _Cluster(platform, ranks_per_host, tokens, wire_dtype, row_per_expert)
    if model is None:
        _refuse_any("needs --model", memory=memory, context=context)
        routing = (experts or 256, top_k or 8, groups or 1, top_groups or groups or 1)
        _plan_shape(cluster, (ranks or [])[-1], hidden or 7168, element or 2, routing, json, plot)
        return
    shape = {"hidden": hidden, "top_k": top_k, "experts": experts, "groups": groups}
    _refuse_any("cannot go with --model", **shape, top_groups=top_groups, plot=plot)
    room = (
        plan_model.device_memory(platform) if memory is None else size("plan", "--memory", memory)
    )
    if room is not None and room < 2**20:
        raise InvalidArgument(f"plan: --memory must have a unit, as in 80GiB, got {memory!r}")
    model_files.require_transformers("plan")
    from tokenferry.planning.models import read_model  # PyTorch takes seconds to import.

    found, context = read_model("plan", model, element), context or 32768
    if not found.experts:
        kv = output.amount(found.cache.sequence_bytes(context))
        raise InvalidArgument(
            f"plan: --model has no experts to spread; its weights take"
            f" {output.amount(found.shared_bytes)}, and the KV of {context:,} tokens {kv}"
        )
    routing = (found.experts, found.top_k, found.groups, found.top_groups)
    usual = plan_model.usual_ranks(found.experts, cluster.description.get("max_ranks", 2**16))
    if ranks_per_host and len(ranks_per_host) > 1:
        usual = [sum(ranks_per_host)]
    report = plan_model.figures(
        found,
        sorted(set(ranks or usual)),
        lambda count: cluster.exchange(count, found.hidden, found.element_bytes, routing)[0],
        tokens=tokens,
        context=context,
        memory=room,
    )
    if json:
        output.print_json(report)
    else:
        plan_model.show(report)


def _refuse_any(rule: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise InvalidArgument(f"plan: --{name.replace('_', '-')} {rule}")


_Routing = tuple[int, int, int, int]
"""Experts, top-k, groups, and the groups that a token picks."""


class _Cluster:
    """All that `plan` is told besides the model's shape and the number of ranks."""

    def __init__(
        self,
        platform: str | None,
        ranks_per_host: list[int] | None,
        tokens: int,
        wire_dtype: WireDtype | None,
        row_per_expert: bool,
    ) -> None:
        self.description = topologies.describe(platform)
        self.topology = topologies.bind(self.description)
        self.tokens = tokens
        self._sizes = ranks_per_host or [self.topology.ranks_per_host]
        self._shipped = (platform or "").lower() in topologies.platforms()
        self._wire_dtype, self._row_per_expert = wire_dtype, row_per_expert

    def exchange(
        self, ranks: int, hidden: int, element: int, routing: _Routing
    ) -> tuple[dict[str, Any], list[int], _native.Workload]:
        """The figures, and the hosts and the workload that they are for."""
        description, topology, sizes = self.description, self.topology, self._sizes
        hosts = fill_hosts("plan", ranks, sizes if len(sizes) > 1 else sizes[0])
        validity.check_request(description, hosts, self._wire_dtype == WireDtype.FP8, self._shipped)
        sent = 1 if self._wire_dtype else element
        workload = _native.Workload(
            self.tokens,
            hidden,
            _native.Routing(*routing),
            dispatch_bytes=sent,
            combine_bytes=element,
            dispatch_per_expert=self._row_per_expert,
            combine_per_expert=self._row_per_expert,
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
                description, ranks, self.tokens, [hidden * sent, hidden * element]
            ),
        }
        return report, hosts, workload


def _plan_shape(
    cluster: _Cluster,
    ranks: int,
    hidden: int,
    element: int,
    routing: _Routing,
    json: bool,
    plot: Path | None,
) -> None:
    report, hosts, workload = cluster.exchange(ranks, hidden, element, routing)
    topology, (experts, top_k, groups, top_groups) = cluster.topology, routing
    title = f"Modelled, not measured: {topology.name}, {ranks:,} ranks on {len(hosts):,} host"
    title += "s" * (len(hosts) > 1) + f", H {hidden}, top-{top_k} of {experts}"
    title += f" in {top_groups} of {groups} groups" * (groups > 1)
    if plot is not None:
        from tokenferry.planning import _plots  # matplotlib takes a second to import.

        fitted = cluster.description.get("fitted", {}).get("tokens")
        _plots.draw_round_trips(plot, title, topology, hosts, workload, fitted)
    if json:
        output.print_json(report)
    else:
        _print(f"{title}, {cluster.tokens:,} tokens a rank", report)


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
