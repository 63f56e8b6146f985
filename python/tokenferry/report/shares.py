"""How much of the time went to communication, and how much of that was exposed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tokenferry.report.model import ALLTOALL, KINDS, Process
from tokenferry.report.spans import union


@dataclass(frozen=True)
class Share:
    seconds: float
    share: float
    exposed_seconds: float
    exposed_share: float
    """Of the whole time, as `share` is."""
    waiting_seconds: float
    waiting_share: float
    """The part of the exposed time in which another rank had still to come to an AllToAll."""
    moving_share: float
    """The rest of the exposed time."""


@dataclass(frozen=True)
class Cause:
    kind: str
    name: str
    count: int
    exposed_seconds: float
    exposed_share: float


def of_process(process: Process) -> dict[str, Share]:
    """By kind, and for "all". Where kinds run at once, "all" counts the time once."""
    sets = {kind: (process.busy[kind], process.exposed[kind]) for kind in process.busy}
    sets["all"] = (union(*process.busy.values()), union(*process.exposed.values()))
    return {
        kind: _share(
            busy.total() / 1e6,
            exposed.total() / 1e6,
            process.waiting.total() / 1e6 if kind in (ALLTOALL, "all") else 0,
            process.length / 1e6,
        )
        for kind, (busy, exposed) in sets.items()
    }


def mean(ranks: Sequence[dict[str, Share]], seconds: float) -> dict[str, Share]:
    """`seconds` is the mean length of the ranks' recordings."""
    return {
        kind: _share(
            sum(rank[kind].seconds for rank in ranks) / len(ranks),
            sum(rank[kind].exposed_seconds for rank in ranks) / len(ranks),
            sum(rank[kind].waiting_seconds for rank in ranks) / len(ranks),
            seconds,
        )
        for kind in (*KINDS, "all")
        if kind in ranks[0]
    }


def causes(processes: Sequence[Process]) -> list[Cause]:
    """Exposed time by name, the longest first. Counts are sums, and times the mean of a rank."""
    counts: defaultdict[tuple[str, str], int] = defaultdict(int)
    times: defaultdict[tuple[str, str], float] = defaultdict(float)
    for process in processes:
        for key, (count, us) in process.causes.items():
            counts[key] += count
            times[key] += us
    length = sum(process.length for process in processes)
    return [
        Cause(*key, counts[key], us / 1e6 / len(processes), us / length)
        for key, us in sorted(times.items(), key=lambda item: -item[1])
    ]


def unknown_kernels(processes: Sequence[Process]) -> list[tuple[str, float]]:
    """Each with its share of the recordings, the largest first."""
    times: defaultdict[str, float] = defaultdict(float)
    for process in processes:
        for name, us in process.unknown.items():
            times[name] += us
    length = sum(process.length for process in processes)
    return sorted(((name, min(us / length, 1)) for name, us in times.items()), key=lambda k: -k[1])


def active_share(processes: Sequence[Process]) -> float:
    """The part of the recordings from the first communication to the last."""
    active = 0.0
    for process in processes:
        if busy := [spans for spans in process.busy.values() if spans]:
            active += max(spans.ends[-1] for spans in busy) - min(spans.starts[0] for spans in busy)
    return float(active / sum(process.length for process in processes))


def _share(busy: float, exposed: float, waiting: float, length: float) -> Share:
    exposed_share, waiting_share = min(exposed / length, 1), min(waiting / length, 1)
    moving_share = max(exposed_share - waiting_share, 0)
    share = min(busy / length, 1)
    return Share(busy, share, exposed, exposed_share, waiting, waiting_share, moving_share)
