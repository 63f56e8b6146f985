"""A worker's side of lookups: it answers them, and holds each hit until its load or release."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor

from tokenferry.errors import Error
from tokenferry.integrations.vllm._messages import Found, Prefix
from tokenferry.kv import Hit, KVStore

# Seconds after which a lookup that waits for the network, or behind others that do, is a miss.
# It exceeds the remote tier's timeout, after which a lookup still returns what this host holds.
PATIENCE = 3.0
_THREADS = 4

_log = logging.getLogger("vllm.tokenferry")


class Hits:
    def __init__(self, store: KVStore, may_block: bool, full: bool = True) -> None:
        """`full` says that the model has neither windows nor states."""
        self._store = store
        self._full = full
        self._threads = ThreadPoolExecutor(_THREADS, "tokenferry-lookup") if may_block else None
        self._held: dict[int, Hit] = {}
        self._running: dict[int, tuple[Future[Hit | None], float]] = {}
        self._answers: list[tuple[int, Found]] = []

    def find(self, lookup_id: int, prefix: Prefix) -> Found:
        return self._hold(lookup_id, self._look(prefix))

    def start(self, lookup_id: int, prefix: Prefix) -> None:
        if self._threads is None:
            self._answers.append((lookup_id, self.find(lookup_id, prefix)))
        else:
            deadline = time.monotonic() + PATIENCE
            self._running[lookup_id] = self._threads.submit(self._look, prefix), deadline

    def answers(self) -> list[tuple[int, Found]]:
        """The lookups that have ended since the last call, by id."""
        for lookup_id, (future, deadline) in list(self._running.items()):
            if future.done():
                del self._running[lookup_id]
                self._answers.append((lookup_id, self._hold(lookup_id, future.result())))
            elif time.monotonic() > deadline:
                _log.warning("tokenferry: a lookup took over %g s, and is a miss", PATIENCE)
                self.release(lookup_id)
                self._answers.append((lookup_id, Found()))
        answers, self._answers = self._answers, []
        return answers

    def take(self, lookup_id: int) -> Hit:
        if lookup_id not in self._held:
            raise Error("the cache was reset after the lookup")
        return self._held.pop(lookup_id)

    def release(self, lookup_id: int) -> None:
        if hit := self._held.pop(lookup_id, None):
            hit.release()
        if (running := self._running.pop(lookup_id, None)) and not running[0].cancel():
            running[0].add_done_callback(_release_late)

    def close(self) -> None:
        for lookup_id in [*self._held, *self._running]:
            self.release(lookup_id)
        if self._threads is not None:
            self._threads.shutdown(wait=False)

    def _look(self, prefix: Prefix) -> Hit | None:
        try:
            return self._store.lookup(prefix.tokens, extra=prefix.extra)
        except Error as error:
            _log.warning("tokenferry: a lookup failed, and is a miss: %s", error)
            return None

    def _hold(self, lookup_id: int, hit: Hit | None) -> Found:
        if hit is None:
            return Found()
        self._held[lookup_id] = hit
        return Found(hit.tokens, None if self._full else frozenset(hit.stops), hit.shared_tokens)


def _release_late(future: Future[Hit | None]) -> None:
    if hit := future.result():
        hit.release()
