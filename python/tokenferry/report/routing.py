"""Where the rows went: from rank to rank, and to which experts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokenferry import _native
from tokenferry.errors import InvalidArgument
from tokenferry.planning.placement import balance
from tokenferry.report.model import Group, Process, text

_HOT_EXPERTS = 5
_MOST_CELLS = 1 << 22
_MOST_BALANCED = 64


@dataclass(frozen=True)
class Traffic:
    senders: list[int]
    receivers: list[int]
    bytes: list[list[int]]
    """A row for each sender."""


@dataclass(frozen=True)
class Expert:
    expert: int
    share: float
    over_mean: float


@dataclass(frozen=True)
class Experts:
    group: str
    ranks: int
    hot: list[Expert]
    placed: bool | None
    """Whether a dispatch had a placement. None for a trace that does not say."""
    hottest_rank: str
    hottest_over_mean: float
    """As the slots went. Where `placed` is None, as they would go to contiguous experts."""
    contiguous_hottest_over_mean: float
    balanced_hottest_over_mean: float | None
    """With a spare slot for each rank. Only the least even groups have it: it takes time."""
    slots: list[int]


def traffic(processes: Sequence[Process]) -> Traffic | None:
    cells: defaultdict[tuple[int, int], float] = defaultdict(float)
    for process in processes:
        if process.rank is not None:
            for rank, size in process.sent.items():
                cells[process.rank, rank] += size
    for members in _groups(processes).values():
        ranks = _ranks(members)
        for _, group in members:
            for sender, size in enumerate(group.received):
                if group.rank in ranks and sender in ranks:
                    cells[ranks[sender], ranks[group.rank]] += size
    if not any(size for (sender, receiver), size in cells.items() if sender != receiver):
        return None
    senders, receivers = (sorted(set(side)) for side in zip(*cells, strict=True))
    if len(senders) * len(receivers) > _MOST_CELLS:
        return None
    rows = [[round(cells.get((sender, to), 0)) for to in receivers] for sender in senders]
    return Traffic(senders, receivers, rows)


def experts(processes: Sequence[Process]) -> list[Experts]:
    """For each group, the busiest first."""
    found = []
    for name, members in _groups(processes).items():
        # All ranks report the same slots, but one may have been cut short.
        slots = np.array(max((group.slots for _, group in members), key=sum))
        if not slots.any():
            continue
        size = max(sum(map(len, group.hosts)) for _, group in members) or len(members)
        hot = [
            Expert(int(e), float(slots[e] / slots.sum()), float(slots[e] / slots.mean()))
            for e in np.argsort(-slots, kind="stable")[:_HOT_EXPERTS]
            if slots[e]
        ]
        contiguous = np.array([part.sum() for part in np.array_split(slots, size)])
        loads = np.array(max((group.rank_slots for _, group in members), key=sum))
        recorded = len(loads) == size and loads.any()
        loads = loads if recorded else contiguous
        hottest = int(loads.argmax())
        label = next((p.label for p, group in members if group.rank == hottest), None)
        found.append(
            Experts(
                text(name),
                size,
                hot,
                any(group.placed for _, group in members) if recorded else None,
                label or f"{hottest} of the group",
                float(loads.max() / loads.mean()),
                float(contiguous.max() / contiguous.mean()),
                None,
                [round(count) for count in slots],
            )
        )
    found.sort(key=lambda group: -group.hottest_over_mean)
    found[:_MOST_BALANCED] = [
        replace(group, balanced_hottest_over_mean=_balanced(group.slots, group.ranks))
        for group in found[:_MOST_BALANCED]
    ]
    return sorted(found, key=lambda group: -sum(group.slots))


def _balanced(slots: Sequence[float], ranks: int) -> float | None:
    try:
        loads = _native.rank_loads(slots, balance(slots, ranks, spare_slots=ranks))
    except InvalidArgument:  # One rank has no room for a copy.
        return None
    return max(loads) * ranks / sum(slots) if any(slots) else None


def _groups(processes: Sequence[Process]) -> dict[str, list[tuple[Process, Group]]]:
    groups = defaultdict(list)
    for process in processes:
        for name, group in process.groups.items():
            groups[name].append((process, group))
    return groups


def _ranks(members: list[tuple[Process, Group]]) -> dict[int, int]:
    """From a group's ranks to the processes'. One without a trace is known only if they agree."""
    known = {g.rank: p.rank for p, g in members if g.rank is not None and p.rank is not None}
    # Processes that were not started as ranks all call themselves 0.
    alike = len(set(known.values())) < len(known)
    if alike or all(inner == outer for inner, outer in known.items()):
        return {rank: rank for _, group in members for host in group.hosts for rank in host}
    return known
