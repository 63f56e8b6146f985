"""The figures of a report. Their fields are the keys of its JSON."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tokenferry.planning.topology import Description
from tokenferry.report import links, routing, serving, shares, waiting
from tokenferry.report.loading import Run
from tokenferry.report.model import Process, text

_MOST_LISTED = 100
_MUCH_UNKNOWN = 0.1


@dataclass(frozen=True)
class Rank:
    rank: str
    file: str
    host: str
    device: str
    seconds: float
    compute_seconds: float | None
    complete: bool
    tokens_a_dispatch: float | None
    time: dict[str, shares.Share]


@dataclass(frozen=True)
class Cache:
    saves: int
    loads: int
    bytes: int
    stored_bytes: int
    hit_share: float | None
    tenants: list[tuple[str, int]]
    """Those that moved the most stored bytes."""


@dataclass(frozen=True)
class Incident:
    kind: str
    message: str
    count: int
    first_rank: str


@dataclass(frozen=True)
class Summary:
    source: str
    seconds: float
    time: dict[str, shares.Share]
    compute_share: float | None
    unknown_share: float
    """Kernels that count as compute only because their names say nothing."""
    unknown_kernels: list[tuple[str, float]]
    active_share: float
    causes: list[shares.Cause]
    ranks: list[Rank]
    platform: links.Platform
    links: list[links.Link]
    waiting: waiting.Waiting | None
    traffic: routing.Traffic | None
    experts: list[routing.Experts]
    cache: Cache | None
    serving: serving.Serving | None
    incidents: list[Incident]
    notes: list[str]


def summarise(run: Run, given: Description | None, prefill_rate: float | None = None) -> Summary:
    processes = run.processes
    length = sum(process.length for process in processes)
    seconds = length / 1e6 / len(processes)
    waiting.separate(processes)
    ranks = [_rank(process) for process in processes]
    platform, topology = links.choose(given, processes)
    compute = sum(rank.compute_seconds or 0 for rank in ranks) / len(ranks)
    unknown = shares.unknown_kernels(processes)
    unknown_share = min(sum(share for _, share in unknown), compute / seconds)
    time = shares.mean([rank.time for rank in ranks], seconds)
    notes = list(run.notes)
    # Against the time in which the device works: a recording may be mostly idle.
    if unknown_share > _MUCH_UNKNOWN * (compute / seconds + time["all"].exposed_share):
        most = ", ".join(f"{name} ({share:.1%})" for name, share in unknown[:3])
        notes.append(
            f"{unknown_share:.1%} of the time is in unknown kernels, which count as compute:"
            f" {most}. If any of them communicates, more is exposed than this report says"
        )
    return Summary(
        source="profiler" if processes[0].profiled else "tokenferry",
        seconds=seconds,
        time=time,
        compute_share=compute / seconds if processes[0].profiled else None,
        unknown_share=unknown_share,
        unknown_kernels=unknown[:_MOST_LISTED],
        active_share=shares.active_share(processes),
        causes=shares.causes(processes)[:_MOST_LISTED],
        ranks=ranks,
        platform=platform,
        links=links.rates(processes, topology),
        waiting=waiting.find(processes),
        traffic=routing.traffic(processes),
        experts=routing.experts(processes),
        cache=_cache(processes),
        serving=serving.summarise(processes, prefill_rate),
        incidents=_incidents(processes),
        notes=notes,
    )


def _rank(process: Process) -> Rank:
    dispatches = sum(group.dispatches for group in process.groups.values())
    tokens = sum(group.tokens for group in process.groups.values())
    return Rank(
        process.label,
        str(process.path),
        process.host,
        process.device,
        process.length / 1e6,
        None if process.compute is None else process.compute.total() / 1e6,
        process.complete,
        tokens / dispatches if dispatches else None,
        shares.of_process(process),
    )


def _cache(processes: Sequence[Process]) -> Cache | None:
    sums: defaultdict[str, int] = defaultdict(int)
    tenants: Counter[str] = Counter()
    for process in processes:
        for key, value in process.cache.items():
            sums[key] += round(value)
        tenants.update({name: round(size) for name, size in process.tenants.items()})
    if not sums:
        return None
    return Cache(
        sums["saves"],
        sums["loads"],
        sums["bytes"],
        sums["stored_bytes"],
        sums["hit_tokens"] / sums["lookup_tokens"] if sums["lookup_tokens"] else None,
        [(text(name), size) for name, size in tenants.most_common(_MOST_LISTED)],
    )


def _incidents(processes: Sequence[Process]) -> list[Incident]:
    counts: Counter[tuple[str, str]] = Counter()
    first: dict[tuple[str, str], str] = {}
    for process in reversed(processes):
        counts.update(process.incidents)
        first |= dict.fromkeys(process.incidents, process.label)
    return [Incident(*key, count, first[key]) for key, count in counts.most_common(_MOST_LISTED)]
