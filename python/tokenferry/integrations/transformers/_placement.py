"""Which rank has which expert of each layer, and the moves that even out their loads."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from tokenferry import _native
from tokenferry.errors import InvalidArgument
from tokenferry.experts import ExpertGroup
from tokenferry.integrations.transformers._experts import BaseExperts
from tokenferry.planning.placement import balance

Lists = list[list[int]]
"""The expert ids of each rank."""

ROW_WORDS = 4096
"""Weights travel as rows of this many float32, whose bits a dispatch leaves as they are."""

# A rank's load is a count of n slots, and so varies by about sqrt(n) on the same traffic.
_DEVIATIONS = 3
_MOST_COPIES = 256  # Or the number of experts: the limit of `dispatch`.


class LayerPlacement:
    """All ranks have the same `counts` and `lists`, so they plan without a word."""

    def __init__(self, layer: BaseExperts, rank: int, ranks: int) -> None:
        self.layer, self._rank = layer, rank
        runs = (_native.expert_run(layer.count, ranks, other) for other in range(ranks))
        self.first_lists = [list(range(first, first + count)) for first, count in runs]
        self.lists = self.first_lists
        self.placement: Lists | None = None
        """For `dispatch`. None for `first_lists`, however a rank came to them."""
        self.counts = [0] * layer.count
        self.recovered = False
        """Whether `lists` come from a recovery, which may leave slots empty or uneven."""

    def check(self, spare_slots: int) -> None:
        self.layer.check_movable("rebalance", len(self.lists))
        if spare_slots > (most := max(_MOST_COPIES, self.layer.count)):
            raise InvalidArgument(
                f"rebalance: spare_slots must be at most {most}, got {spare_slots}"
            )

    def count(self, more: list[int]) -> None:
        self.counts = list(map(operator.add, self.counts, more))

    def take_counts(self) -> list[int]:
        counts, self.counts = self.counts, [0] * self.layer.count
        return counts

    def plan(self, members: Sequence[int], spare_slots: int, max_moves: int | None) -> Lists:
        """From the counts since the last plan. Ranks outside `members` get no expert."""
        counts, current = self.take_counts(), [self.lists[rank] for rank in members]
        mean = sum(counts) / len(members)
        if not mean:
            return self.lists
        spare_slots = min(spare_slots, self.layer.count * (len(members) - 1))
        noise = max(_native.rank_loads(counts, current)) - mean < _DEVIATIONS * math.sqrt(mean)
        if noise and sum(map(len, current)) == self.layer.count + spare_slots:
            return self.lists
        try:
            found = balance(counts, len(members), spare_slots, current, max_moves)
        except InvalidArgument:  # A loss must not make a call fail that has worked so far.
            if not self.recovered:
                raise
            found = balance(counts, len(members), spare_slots, current)
        self.recovered = False
        by_rank = dict(zip(members, found, strict=True))
        return [by_rank.get(rank, []) for rank in range(len(self.lists))]

    def move(self, lists: Lists, group: Callable[[], ExpertGroup]) -> int:
        """Collective. Passes weights from rank to rank, switches, and returns the moves. In
        `group()`, each rank is one expert."""
        rounds = _rounds(self.lists, lists)
        arrived = {}
        for transfers in rounds:
            rows = self.layer.weight.new_empty((0, ROW_WORDS), dtype=torch.float32)
            destination = 0
            for source, target, expert in transfers:
                if source == self._rank:
                    rows, destination = _as_rows(self.layer.weights_of(expert)), target
            ids = rows.new_full((len(rows), 1), destination, dtype=torch.int32)
            batch = group().dispatch(rows, ids, rows.new_ones(len(rows), 1))
            for _, target, expert in transfers:
                if target == self._rank:
                    arrived[expert] = _from_rows(batch.x, self.layer.outline())
        if rounds:
            group().check()  # On a GPU, rows from a lost rank are garbage until this says so.
        self.switch(lists, arrived)
        return sum(map(len, rounds))

    def switch(self, lists: Lists, arrived: dict[int, list[torch.Tensor]]) -> None:
        """`arrived` has the weights of the experts that are new to this rank."""
        if lists[self._rank] != list(self.layer.own):
            self.layer.hold(lists[self._rank], arrived)
        self.lists, self.placement = lists, None if lists == self.first_lists else lists


def mended(held: dict[int, list[int]], first: Lists, spare_slots: int) -> Lists:
    """A whole placement from what the live ranks hold, in which they load as little as can be. Of
    too many copies, that of the expert's `first` rank stays."""
    lists = {rank: list(held[rank]) for rank in sorted(held)}
    copies = Counter(expert for own in lists.values() for expert in own)
    for _ in range(copies.total() - len(copies) - spare_slots):
        surplus = [
            (expert not in first[rank], len(own), rank, expert)
            for rank, own in lists.items()
            for expert in own
            if copies[expert] > 1 and len(own) > 1
        ]
        if surplus:
            *_, rank, expert = max(surplus)
            lists[rank].remove(expert)
            copies[expert] -= 1
    for expert in range(sum(map(len, first))):
        if expert not in copies:
            min(lists.values(), key=len).append(expert)
    return [lists.get(rank, []) for rank in range(len(first))]


def _rounds(before: Lists, after: Lists) -> list[list[tuple[int, int, int]]]:
    """(source, target, expert). A round has one expert from and to a rank, to bound the buffers."""
    rounds: list[list[tuple[int, int, int]]] = []
    sent: Counter[int] = Counter()
    for target, experts in enumerate(after):
        for expert in sorted(set(experts) - set(before[target])):
            holders = (rank for rank, held in enumerate(before) if expert in held)
            source = min(holders, key=sent.__getitem__)
            sent[source] += 1
            free = (r for r in rounds if all(s != source and t != target for s, t, _ in r))
            if (transfers := next(free, None)) is None:
                rounds.append(transfers := [])
            transfers.append((source, target, expert))
    return rounds


def _as_rows(tensors: list[torch.Tensor]) -> torch.Tensor:
    flat = (tensor.reshape(-1).view(torch.uint8) for tensor in tensors)
    padded = [functional.pad(part, (0, -len(part) % (4 * ROW_WORDS))) for part in flat]
    return torch.cat(padded).view(torch.float32).view(-1, ROW_WORDS)


def _from_rows(rows: torch.Tensor, outline: list[Any]) -> list[torch.Tensor]:
    parts = rows.split([-(-like.nbytes // (4 * ROW_WORDS)) for like in outline])
    return [
        part.flatten().view(torch.uint8)[: like.nbytes].view(like.dtype).view(like.shape)
        for part, like in zip(parts, outline, strict=True)
    ]
