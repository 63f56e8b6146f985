"""Tells cache-aware routers which blocks the store has, by vLLM's own block hashes.

A store does not report what it evicts. So a block is withdrawn when a lookup misses it, or when
more recent ones would fill the store.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

MOST_BLOCKS = 2**20  # Bounds the scheduler's memory.


@dataclass(frozen=True)
class Stored:
    request: Any
    blocks: range


@dataclass(frozen=True)
class Removed:
    hashes: list[bytes]


class Events:
    def __init__(self, block_tokens: int) -> None:
        self._block = block_tokens
        self._announced: OrderedDict[bytes, None] = OrderedDict()  # The least recent first.
        self._events: list[Stored | Removed] = []

    def note(self, request: Any, held: int, fits: int, missed: bool = False) -> None:
        """The store has the request's first `held` tokens, and if `missed`, none behind them."""
        most = min(fits // self._block, MOST_BLOCKS)
        hashes = request.block_hashes[: min(held // self._block, most)]
        gone = request.block_hashes[held // self._block :] if missed else []
        gone = [block for block in gone if block in self._announced]
        for block in gone:
            del self._announced[block]
        known = (n for n, block in enumerate(hashes) if block not in self._announced)
        new = range(next(known, len(hashes)), len(hashes))
        for block in reversed(hashes):  # So that a prefix outlasts what follows it.
            self._announced[block] = None
            self._announced.move_to_end(block)
        while len(self._announced) > most:
            gone.append(self._announced.popitem(last=False)[0])
        if gone:
            self._events.append(Removed(gone))
        if new:
            self._events.append(Stored(request, new))

    def clear(self) -> None:
        """For when vLLM says that all blocks are gone, which routers apply to every medium."""
        self._announced.clear()
        self._events.clear()

    def take(self) -> list[Stored | Removed]:
        events, self._events = self._events, []
        return events
