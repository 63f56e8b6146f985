"""A worker's side of lookups: it answers them, and holds each hit until its load or release."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor

from tokenferry.errors import AccessDenied, Error
from tokenferry.integrations.vllm._messages import Found, Prefix
from tokenferry.kv import Hit, KVStore
from tokenferry.kv._lookup_client import LookupClient

# Seconds after which a lookup that waits for the network, or behind others that do, is a miss.
# It exceeds the remote tier's timeout, after which a lookup still returns what this host holds.
PATIENCE = 3.0
_THREADS = 4

_log = logging.getLogger("vllm.tokenferry")


def look(store: KVStore | LookupClient, prefix: Prefix, full: bool) -> tuple[Hit | None, Found]:
    """`full` says that the model has neither windows nor states."""
    try:
        hit = store.lookup(prefix.tokens, tenant=prefix.tenant, extra=prefix.extra)
        gone = prefix.awaited and not hit.tokens and not store.stats().get("connected", 1)
    except AccessDenied:  # A tenant without keys. The audit log has it.
        return None, Found(final=True)
    except Error as error:
        _log.warning("tokenferry: a lookup failed, and is a miss: %s", error)
        return None, Found()
    stops = None if full else frozenset(hit.stops)
    return hit, Found(hit.tokens, stops, hit.shared_tokens, hit._native.pooled_tokens(), gone)


class Hits:
    def __init__(self, store: KVStore, may_block: bool, full: bool = True) -> None:
        self.may_block = may_block
        self._store = store
        self._full = full
        self._threads = ThreadPoolExecutor(_THREADS, "tokenferry-lookup")
        self._held: dict[int, Hit] = {}
        self._running: dict[int, tuple[Future[tuple[Hit | None, Found]], float]] = {}
        self._answers: list[tuple[int, Found]] = []

    def find(self, lookup_id: int, prefix: Prefix) -> Found:
        return self._hold(lookup_id, *look(self._store, prefix, self._full))

    def start(self, lookup_id: int, prefix: Prefix) -> None:
        if not self.may_block:
            self._answers.append((lookup_id, self.find(lookup_id, prefix)))
        else:
            future = self._threads.submit(look, self._store, prefix, self._full)
            self._running[lookup_id] = future, time.monotonic() + PATIENCE

    def answers(self) -> list[tuple[int, Found]]:
        """The lookups that have ended since the last call, by id."""
        for lookup_id, (future, deadline) in list(self._running.items()):
            if future.done():
                del self._running[lookup_id]
                self._answers.append((lookup_id, self._hold(lookup_id, *future.result())))
            elif time.monotonic() > deadline:
                _log.warning("tokenferry: a lookup took over %g s, and is a miss", PATIENCE)
                self.release(lookup_id)
        answers, self._answers = self._answers, []
        return answers

    def take(self, lookup_id: int) -> Hit:
        if lookup_id not in self._held:
            self.release(lookup_id)  # It may still be running.
            raise Error("the cache was reset after the lookup")
        return self._held.pop(lookup_id)

    def release(self, lookup_id: int) -> None:
        if hit := self._held.pop(lookup_id, None):
            hit.release()
        if running := self._running.pop(lookup_id, None):
            self._answers.append((lookup_id, Found()))
            if not running[0].cancel():
                running[0].add_done_callback(_release_late)

    def close(self) -> None:
        for lookup_id in [*self._held, *self._running]:
            self.release(lookup_id)
        self._threads.shutdown(wait=False)

    def _hold(self, lookup_id: int, hit: Hit | None, found: Found) -> Found:
        if hit is not None:
            self._held[lookup_id] = hit
        return found


def _release_late(future: Future[tuple[Hit | None, Found]]) -> None:
    if hit := future.result()[0]:
        hit.release()
