"""Who waits for whom. It compares only lengths of time, since hosts' clocks may disagree."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from numpy.typing import NDArray

from tokenferry import _native
from tokenferry.report.model import ALLTOALL, Calls, Process
from tokenferry.report.spans import Floats, Spans, between, union

_LEAST_SHARE = 0.01
_DEVIATIONS = 2.5
_CALLS_TO_ALIGN = 15


@dataclass
class Lateness:
    rank: str
    calls: int = 0
    """Those that it shares with another traced rank."""
    last_in: int = 0
    waited_seconds: float = 0
    caused_seconds: float = 0
    """What each other rank of its group waited, in the calls that it came to last."""
    caused_share: float = 0
    caused_in_combines_seconds: float = 0
    """Of `caused_seconds`. A combine follows the experts' work."""
    longest_seconds: float = 0


@dataclass(frozen=True)
class Waiting:
    straggler: Lateness | None
    ranks: list[Lateness]
    waited_share: float
    untraced_share: float
    """Waiting for ranks whose trace is missing, or has ended."""
    estimated: bool
    """Whether waits are inferred from the lengths of the calls."""


@dataclass(frozen=True)
class _Series:
    """Calls of a group that the same ranks have traced. Arrays have a row for each rank."""

    members: list[int]
    starts: Floats
    """In each rank's own time. Adding `waits` gives a moment that all share."""
    waits: Floats
    exact: bool
    partial: bool
    on_device: Floats
    """The part of `waits` in which only a device waited, which the trace counts as moving rows."""
    network: Floats
    combines: Floats


def separate(processes: Sequence[Process]) -> None:
    """Marks when each process waited for another rank, and takes that time out of its links'."""
    found: defaultdict[int, list[Spans]] = defaultdict(list)
    for series in _matched(processes):
        waits = series.waits if series.exact else series.waits - series.waits.min(axis=0)
        for row, member in enumerate(series.members):
            found[member].append(between(series.starts[row], series.starts[row] + waits[row]))
            # The network stage comes first, and so takes the wait first.
            network = float(np.minimum(series.on_device[row], series.network[row]).sum())
            local = float(series.on_device[row].sum()) - network
            inside = {"network": network, "local": local, "staged": local}
            if processes[member].profiled:
                inside = {"ranks": float(waits[row].sum())}
            for link, flow in processes[member].flows.items():
                flow.us = max(flow.us - inside.get(link, 0), 0)
    for member, spans in found.items():
        process = processes[member]
        process.waiting = union(process.waiting, union(*spans) & process.exposed[ALLTOALL])


def find(processes: Sequence[Process]) -> Waiting | None:
    """None where no two ranks can be compared, and none says what it waited."""
    ranks = [Lateness(process.label) for process in processes]
    sums, squares = np.zeros((2, len(ranks)))
    untraced, estimated, found = 0.0, False, False
    for series in _matched(processes):
        least = series.waits.min(axis=0)
        if series.exact and series.partial:
            untraced += float(least.sum()) * len(series.members)
        elif len(series.members) == 1:
            continue
        found, estimated = True, estimated or not series.exact
        excess = (series.waits - least) / 1e6
        cost = excess.sum(axis=0) / max(len(series.members) - 1, 1)
        cap = np.quantile(cost, 0.95)  # So that one stall does not drown a steady delay.
        last = series.waits.argmin(axis=0)
        for row, member in enumerate(series.members):
            rank, own = ranks[member], cost[(last == row) & (cost > 0)]
            waits = series.waits[row] / 1e6 if series.exact else excess[row]
            rank.calls += len(cost) * (len(series.members) > 1)
            rank.last_in += len(own)
            rank.waited_seconds += float(waits.sum())
            rank.caused_seconds += float(own.sum())
            rank.caused_in_combines_seconds += float((cost * series.combines)[last == row].sum())
            sums[member] += np.minimum(own, cap).sum()
            squares[member] += (np.minimum(own, cap) ** 2).sum()
            rank.longest_seconds = max(rank.longest_seconds, float(own.max(initial=0)))
    if not found:
        return None
    length = sum(process.length for process in processes)
    compared = [p.length for p, rank in zip(processes, ranks, strict=True) if rank.calls]
    total = sum(compared)
    for process, rank in zip(processes, ranks, strict=True):
        if rank.calls:  # Of the others' time: its own recording may be longer, or cut short.
            others = max(total - process.length, 1e-3) / (len(compared) - 1)
            rank.caused_share = rank.caused_seconds * 1e6 / others
    waited = sum(rank.waited_seconds for rank in ranks) * 1e6
    return Waiting(
        _straggler(ranks, sums, squares), ranks, waited / length, untraced / length, estimated
    )


def _straggler(ranks: list[Lateness], sums: Floats, squares: Floats) -> Lateness | None:
    """Some rank is last in every call, so one must stand out: by far, or steadily through noise.

    `sums` are of each rank's capped costs, and `squares` estimate their variance by chance.
    """
    worst = max(range(len(ranks)), key=lambda index: ranks[index].caused_seconds)
    others = [index for index, rank in enumerate(ranks) if rank.calls and index != worst]
    if not others or ranks[worst].caused_share < _LEAST_SHARE:
        return None
    by_far = _native.stands_out([ranks[index].caused_seconds for index in (worst, *others)])
    usual = sums[others].mean()
    chance = np.sqrt(squares[worst] + squares[others].sum() / len(others) ** 2)
    steadily = sums[worst] > usual + max(usual / 2, _DEVIATIONS * chance)
    return ranks[worst] if by_far or steadily else None


def offsets(processes: Sequence[Process], reference: int, moment: float) -> list[float]:
    """What to add to each process's times for those of `reference`, near a `moment` of that one.

    Clocks drift, so it goes by the nearest calls. A process that shares none gets 0.
    """
    found: dict[int, tuple[float, float]] = {}
    for series in _matched(processes):
        if reference in series.members:
            shared = series.starts + series.waits
            own = shared[series.members.index(reference)]
            near = np.argsort(abs(own - moment))[:_CALLS_TO_ALIGN]
            distance = float(abs(own[near] - moment).mean())
            for member, times in zip(series.members, shared, strict=True):
                candidate = (distance, float(np.median(own[near] - times[near])))
                found[member] = min(found.get(member, candidate), candidate)
    return [found.get(index, (0, 0))[1] for index in range(len(processes))]


def _matched(processes: Sequence[Process]) -> Iterator[_Series]:
    ranks = Counter(rank for rank, _ in {(p.rank, p.path) for p in processes} if rank is not None)
    if processes[0].profiled and max(ranks.values(), default=1) > 1:
        return  # The profiler's groups have the same names in every run.
    shared: defaultdict[tuple[str, str], dict[int, Calls]] = defaultdict(dict)
    for index, process in enumerate(processes):
        for key, calls in process.calls.items():
            shared[key][index] = calls
    for (name, _), members in shared.items():
        group = processes[next(iter(members))].groups.get(name)
        size = sum(map(len, group.hosts)) if group else 0
        for picks in _in_common(members):
            yield _series({index: (members[index], pick) for index, pick in picks.items()}, size)


def _series(picked: dict[int, tuple[Calls, NDArray[np.intp]]], size: int) -> _Series:
    """`size` is the number of the group's ranks, traced or not."""

    def rows(name: str) -> Floats:
        fields = [(getattr(calls, name), pick) for calls, pick in picked.values()]
        return np.stack([np.zeros(len(at)) if own is None else own[at] for own, at in fields])

    # Rows move once the last device has its own ready, however early the hosts have met.
    lags = rows("lags")
    on_device = lags.max(axis=0) - lags
    return _Series(
        list(picked),
        rows("starts") + lags,
        rows("waits") + on_device,
        all(calls.exact for calls, _ in picked.values()),
        size > len(picked),
        on_device,
        rows("network"),
        rows("combines")[0],
    )


def _in_common(members: dict[int, Calls]) -> Iterator[dict[int, NDArray[np.intp]]]:
    """Where each member has the same calls, in stretches that end where any one's trace does."""
    numbers = {index: part.numbers for index, part in members.items() if part.numbers is not None}
    if len(numbers) < len(members):
        if len(counts := {len(part.starts) for part in members.values()}) == 1:
            yield dict.fromkeys(members, np.arange(counts.pop()))
        return
    first = -np.inf
    for last in sorted({own[-1] for own in numbers.values()}):
        stretches = {
            index: own[slice(*own.searchsorted([first, last], "right"))]
            for index, own in numbers.items()
            if own[-1] >= last
        }
        common = reduce(partial(np.intersect1d, assume_unique=True), stretches.values())
        if len(common):
            yield {index: numbers[index].searchsorted(common) for index in stretches}
        first = last
