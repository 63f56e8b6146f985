"""The connector's own references on vLLM's blocks, which keep vLLM from reusing them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class Holds:
    """`pool` is vLLM's `BlockPool`. Blocks go by id."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._counts: Counter[int] = Counter()

    def take(self, ids: Sequence[int]) -> None:
        self._pool.touch(self._blocks(ids))
        self._counts.update(ids)

    def release(self, ids: Sequence[int]) -> None:
        # The end of a sequence first, as vLLM frees them, so that it is evicted first.
        self._pool.free_blocks(self._blocks(reversed(ids)))
        self._counts.subtract(ids)

    def frees_any(self, ids: Iterable[int]) -> bool:
        """Whether no request uses one of these any more."""
        return any(self._pool.blocks[n].ref_cnt == self._counts[n] for n in ids)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The blocks look free meanwhile, so nothing may be allocated."""
        ids = list(self._counts.elements())
        self.release(ids)
        try:
            yield
        finally:
            self.take(ids)

    def _blocks(self, ids: Iterable[int]) -> list[Any]:
        return [self._pool.blocks[n] for n in ids]
