"""Turns the placements that callers pass into the engine's tables, each only once."""

from typing import Any

from tokenferry._arguments import integer
from tokenferry.errors import InvalidArgument
from tokenferry.experts._calls import MappedPlacement
from tokenferry.experts._engine import Engine

# More than any model has layers, and few enough that rebalancing for ever holds no more memory.
_MOST_KEPT = 512


class Placements:
    def __init__(self, native: Engine, rank: int, experts: int) -> None:
        self._native = native
        self._rank = rank
        self._experts = experts
        self._kept: dict[tuple[tuple[Any, ...], ...], MappedPlacement] = {}

    def mapped(self, placement: Any) -> MappedPlacement:
        try:
            key = tuple(tuple(ids.tolist() if hasattr(ids, "tolist") else ids) for ids in placement)
            mapped = self._kept.pop(key, None)
        except TypeError:
            raise InvalidArgument(
                "dispatch: placement must be a list of expert ids for each rank"
            ) from None
        if mapped is None:
            lists = [[integer("dispatch", "an id in placement", i) for i in ids] for ids in key]
            native = self._native.map_placement(lists)
            mapped = MappedPlacement(
                lists[self._rank], native, sum(map(len, lists)) > self._experts
            )
        self._kept[key] = mapped
        if len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        return mapped
