"""Each link's rate, against its limit where one is known."""

import re
import socket
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tokenferry import _native
from tokenferry.planning import detection
from tokenferry.planning import topology as topologies
from tokenferry.report.model import Flow, Process, text

NAMES = {
    "local": "Inside a host",
    "staged": "Via host memory",
    "network": "Between hosts",
    "ranks": "To other ranks",
    "to_device": "Host to device",
    "to_host": "Device to host",
    "to_device_pageable": "Pageable to device",
    "to_host_pageable": "Device to pageable",
    "disk": "Loads from disk",
    "remote": "Loads from remote",
}


@dataclass(frozen=True)
class Platform:
    name: str | None
    basis: str
    """Where the limits come from, or why there are none."""
    assumed: list[str]


@dataclass(frozen=True)
class Link:
    link: str
    bytes: int
    """Over all ranks. Rates and limits are those of one."""
    transfers: int
    gb_s: float
    limit_gb_s: float | None
    share_of_limit: float | None
    slowest_rank: str
    slowest_gb_s: float
    rank_gb_s: dict[str, float]
    rank_seconds: dict[str, float]


def choose(
    given: topologies.Description | None, processes: Sequence[Process]
) -> tuple[Platform, _native.Topology | None]:
    """This host's links are taken only for a trace that was recorded here."""
    devices = {process.device for process in processes if process.device}
    words = {word for name in devices for word in re.split(r"[\s-]+", name.lower())}
    shipped = words & set(topologies.platforms())
    here = text(socket.gethostname()) in {process.host for process in processes}
    if given is not None:
        description, basis = given, "from --platform"
    elif len(shipped) == len(devices) == 1 and not words & {"pcie", "nvl"}:
        description, basis = topologies.describe(shipped.pop()), "going by the device's name"
    elif devices <= {"cpu"}:
        return Platform(None, "the ranks ran on CPUs", []), None
    elif here and (gpus := _native.cuda_info().gpus):
        # `describe()` would also look for NPUs, which takes PyTorch.
        found = detection.detect(gpus)
        base = topologies.describe(found.pop("base")) if "base" in found else {}
        description, basis = base | found, "detected on this host"
    else:
        return Platform(None, "the traces are not known to be of this machine", []), None
    topology = topologies.bind(description)
    assumed = description.get("assumed", []) if basis.startswith("detected") else []
    return Platform(text(topology.name), basis, [text(note) for note in assumed]), topology


def rates(processes: Sequence[Process], topology: _native.Topology | None) -> list[Link]:
    users: defaultdict[str, list[tuple[Process, Flow]]] = defaultdict(list)
    for process in processes:
        for link, flow in _flows(process, topology).items():
            if flow.bytes >= 1 and flow.us >= 1e-3:
                users[link].append((process, flow))
    return [_link(link, users[link], topology) for link in NAMES if link in users]


def _flows(process: Process, topology: _native.Topology | None) -> dict[str, Flow]:
    """The profiler does not say which ranks share a host, so those are taken to be consecutive."""
    flows = dict(process.flows)
    calls = flows.pop("ranks", None)
    if calls and process.rank is not None:
        for rank, size in process.sent.items():
            link = "ranks"
            if topology:
                near = rank // topology.ranks_per_host == process.rank // topology.ranks_per_host
                link = "local" if near else "network"
            if rank != process.rank:
                flows.setdefault(link, Flow(0, calls.us, calls.count)).bytes += size
    return flows


def _link(link: str, users: list[tuple[Process, Flow]], topology: _native.Topology | None) -> Link:
    size, us = sum(flow.bytes for _, flow in users), sum(flow.us for _, flow in users)
    rate, limit = size / us / 1e3, None
    limits = [_limit(link, process, topology) if topology else None for process, _ in users]
    if all(limits):
        limit = sum((most or 0) * f.us for most, (_, f) in zip(limits, users, strict=True)) / us
    ranks = {process.label: flow.bytes / flow.us / 1e3 for process, flow in users}
    slowest = min(ranks, key=ranks.__getitem__)
    count = sum(flow.count for _, flow in users)
    share = rate / limit if limit else None
    times = {process.label: flow.us / 1e6 for process, flow in users}
    return Link(link, round(size), count, rate, limit, share, slowest, ranks[slowest], ranks, times)


def _limit(link: str, process: Process, topology: _native.Topology) -> float | None:
    """One rank's part of the nominal rate, while all ranks of its host use the link."""
    if link in ("local", "network"):
        wire: _native.Link | None = getattr(topology, link)
    else:
        crosses = link.startswith(("to_", "staged")) and process.device != "cpu"
        wire = topology.host_link if crosses else None
    if wire is None:
        return None
    ranks = process.neighbours or min(topology.ranks_per_host, process.world or 1)
    if link == "local" and topology.full_mesh:
        return wire.gb_s * max(min(ranks, topology.ranks_per_host) - 1, 1)
    return wire.gb_s / min(wire.shared_by or ranks, ranks)
