"""Asks a cache server what a store would find, from a process that has no pages."""

from dataclasses import dataclass
from typing import Any

import torch

from tokenferry._closing import Closing
from tokenferry.kv._store import KVStore, _Extra, _Integers
from tokenferry.kv._transfer import Hit


@dataclass(frozen=True)
class Description:
    """What decides a store's chunks. It can be pickled, and holds no key."""

    options: dict[str, Any]
    pages: list[list[tuple[torch.dtype, tuple[int, ...]]]]
    """The type and the shape of one page of each tensor."""
    salt: int


def describe(store: KVStore) -> Description:
    """For a store with `cache`. It is out of date after the store's `reset`."""
    return Description(*store._identity, store._native.salt())


class _StoreWithoutPool(KVStore):
    _moves_kv = False


class LookupClient(Closing):
    """Like a store, it misses while no server answers, and joins a new one by itself."""

    def __init__(self, description: Description) -> None:
        pages = [
            [torch.empty((1, *shape), dtype=dtype, device="cpu") for dtype, shape in layer]
            for layer in description.pages
        ]
        self._store = _StoreWithoutPool(pages, backend="native", **description.options)
        self._store._native.set_salt(description.salt)

    def lookup(self, tokens: _Integers, *, tenant: str = "default", extra: _Extra = b"") -> Hit:
        """The hit keeps its chunks from eviction, so that the store finds them too. Only a hit of
        the store's own can be loaded."""
        return self._store.lookup(tokens, tenant=tenant, extra=extra)

    def pin(
        self, tokens: _Integers, seconds: float, *, tenant: str = "default", extra: _Extra = b""
    ) -> int:
        return self._store.pin(tokens, seconds, tenant=tenant, extra=extra)

    def stats(self) -> dict[str, int]:
        return self._store.stats()

    def close(self) -> None:
        self._store.close()
