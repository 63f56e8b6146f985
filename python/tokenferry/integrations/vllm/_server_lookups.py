"""Lets a scheduler in a process of its own ask the cache server, which saves a request a step."""

import functools
import logging
import operator
from dataclasses import dataclass

from tokenferry.errors import Error
from tokenferry.integrations.vllm._hits import look
from tokenferry.integrations.vllm._messages import Found, Prefix
from tokenferry.kv import Hit
from tokenferry.kv._lookup_client import Description, LookupClient

_log = logging.getLogger("vllm.tokenferry")


@dataclass
class _Held:
    hits: list[Hit]
    workers_left: int


class ServerLookups:
    """A worker can load only a hit of its own. So it repeats the lookup, and until it has, the
    scheduler's hit keeps the chunks from eviction."""

    def __init__(self, workers: int, full: bool) -> None:
        self._workers = workers
        self._full = full
        self._shards = 1
        self._clients: dict[int, LookupClient] = {}
        self._held: dict[int, _Held] = {}

    @property
    def ready(self) -> bool:
        return len(self._clients) == self._shards

    def join(self, description: Description) -> None:
        shard, self._shards = description.options["shard"]
        if (old := self._clients.pop(shard, None)) is not None:
            old.close()
        try:
            self._clients[shard] = LookupClient(description)
        except Error as error:
            _log.warning("tokenferry: lookups go through the workers, since %s", error)

    def find(self, lookup_id: int, prefix: Prefix) -> Found:
        each = [look(client, prefix, self._full) for client in self._clients.values()]
        self._held[lookup_id] = _Held([hit for hit, _ in each if hit is not None], self._workers)
        return functools.reduce(operator.and_, (found for _, found in each))

    def repeated(self, lookup_id: int) -> None:
        """By one worker."""
        if held := self._held.get(lookup_id):
            held.workers_left -= 1
            if not held.workers_left:
                self.release(lookup_id)

    def release(self, lookup_id: int) -> None:
        for hit in self._held.pop(lookup_id).hits:
            hit.release()

    def close(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()
