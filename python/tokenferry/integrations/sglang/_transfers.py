"""One rank's lookups, loads and saves. A fault costs a miss, never the server."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from tokenferry.errors import AccessDenied, Error
from tokenferry.integrations.sglang._pages import Pages
from tokenferry.kv import Hit, KVStore, Transfer

_log = logging.getLogger("sglang.tokenferry")


@dataclass(frozen=True)
class Prefix:
    """`hashes` has SGLang's hash of each page from the start. Each one covers all tokens up to the
    end of its page, and the request's salt, extra key, adapter id and media."""

    hashes: Sequence[str]
    tenant: str
    weights: bytes


@dataclass(frozen=True)
class Found:
    """Counts are in pages. The lease ends with this object, if no load has ended it before."""

    hit: Hit
    held: int  # By SGLang's tree.
    lengths: Sequence[int]  # That can be restored behind those.


class Load(Future[bool]):
    """SGLang polls it, so it needs no thread. It cannot be cancelled: SGLang then lets the request
    go on without it, and keeps the slots until it has ended."""

    def __init__(self, transfer: Transfer) -> None:
        super().__init__()
        self._transfer = transfer
        self.set_running_or_notify_cancel()

    def done(self) -> bool:
        if self.running() and self._transfer.done():
            self.result()
        return super().done()

    def result(self, timeout: float | None = None) -> bool:
        if self.running():
            self.set_result(_succeeded(self._transfer, "a load"))
        return super().result()


class Transfers:
    def __init__(
        self,
        store: KVStore,
        pages: Pages,
        chunk_tokens: int,
        behind_model: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """Within `behind_model()`, the current stream waits for the forward pass in flight."""
        self._store, self._pages, self._behind_model = store, pages, behind_model
        self._chunk_pages = chunk_tokens // pages.page_tokens
        self._loads: list[Load] = []
        self._saves: deque[Transfer | bool] = deque()  # In SGLang's order; a bool has ended.

    def find(self, prefix: Prefix, held: int) -> Found | None:
        """Any thread may call this."""
        try:
            hit = self._store.lookup(**self._named(prefix))
        except AccessDenied:  # A tenant without keys. The audit log has it.
            return None
        except Error as error:
            _log.warning("tokenferry: a lookup failed: %s", error)
            return None
        page = self._pages.page_tokens
        # Without a window, a load may also stop within a chunk.
        stops = hit.stops if len(self._pages.groups) > 1 else range(0, hit.tokens + 1, page)
        return Found(hit, held, [stop // page - held for stop in stops if stop > held * page])

    def load(self, found: Found, slots: Sequence[torch.Tensor]) -> Load | None:
        """Fills each group's `slots` with the pages behind those that SGLang holds."""
        start = found.held * self._pages.page_tokens
        stop = start + len(slots[0])
        try:
            ids = self._pages.ids(slots, stop // self._pages.page_tokens)
            with found.hit as hit, self._behind_model():
                load = Load(self._store.load(hit, ids, start=start, stop=stop))
        except Error as error:
            _log.warning("tokenferry: a load failed: %s", error)
            return None
        self._loads = [*(each for each in self._loads if not each.done()), load]
        return load

    def save(self, prefix: Prefix, new: int, slots: Sequence[torch.Tensor]) -> None:
        """SGLang has not offered the last `new` pages of `prefix` before. The first group's `slots`
        hold all of its pages, and a windowed group's hold the last ones."""
        if len(prefix.hashes) % self._chunk_pages >= new:  # They complete no chunk.
            self.skip_save()
            return
        try:
            ids = self._pages.ids(slots, len(prefix.hashes))
            with self._behind_model():
                self._saves.append(self._store.save(page_ids=ids, **self._named(prefix)))
        except AccessDenied:
            self.skip_save()
        except Error as error:
            _log.warning("tokenferry: a save failed: %s", error)
            self._saves.append(False)

    def skip_save(self) -> None:
        """It still takes its turn, since all ranks must report the same offloads."""
        self._saves.append(True)

    def ended_saves(self) -> int:
        return sum(1 for _ in takewhile(lambda s: isinstance(s, bool) or s.done(), self._saves))

    def pop_save(self) -> bool:
        save = self._saves.popleft()
        return save if isinstance(save, bool) else _succeeded(save, "a save")

    def finish(self) -> None:
        """After this the device has left all pages."""
        while self._loads:
            self._loads.pop().result()
        while self._saves:
            self.pop_save()

    def close(self) -> None:
        """Makes what has been saved durable."""
        self.finish()
        try:
            stats = self._store.stats()
            self._store.close()
            _log.info("tokenferry: closed with %s", stats)
        except Error as error:
            _log.warning("tokenferry: not everything was saved: %s", error)

    def _named(self, prefix: Prefix) -> dict[str, Any]:
        """The hash of a chunk's last page says all about the chunk, so its tokens are blank."""
        page, step = self._pages.page_tokens, self._chunk_pages
        extra = {
            index * page: prefix.hashes[index].encode() + prefix.weights
            for index in range(step - 1, len(prefix.hashes), step)
        }
        tokens = np.zeros(len(prefix.hashes) * page, np.int32)
        return {"tokens": tokens, "tenant": prefix.tenant, "extra": extra}


def _succeeded(transfer: Transfer, what: str) -> bool:
    try:
        transfer.wait()
    except Error as error:
        transfer.cancel()  # After a timeout it may still be using the pages.
        _log.warning("tokenferry: %s failed: %s", what, error)
        return False
    return True
