"""The scheduler's side of lookups. It has no store, and does not wait for the network."""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenferry.integrations.vllm._messages import Found, Plan, Prefix, Report
from tokenferry.integrations.vllm._server_lookups import ServerLookups

# A hit cannot be evicted while it waits, so only so many requests may have one. Half of them are
# asked for ahead, in order of arrival; the rest are left for those that vLLM takes out of order.
MOST_OPEN = 32

Ask = Callable[[int, Prefix], Found | None]


@dataclass
class _Lookup:
    id: int
    answers: list[Found] = field(default_factory=list)
    to_repeat: Prefix | None = None  # If the cache server has answered in the workers' place.


class Lookups:
    """A lookup goes to the workers with the next plan, unless one of two can answer at once:
    `direct`, a worker in this process, which gives None if it might block, or the `server`."""

    def __init__(
        self,
        workers: int,
        prefix: Callable[[str], Prefix],
        direct: Ask | None,
        server: ServerLookups | None = None,
    ) -> None:
        self.paused = False  # No new lookup starts meanwhile.
        self._workers = workers
        self._prefix = prefix
        self._direct = direct
        self._server = server
        self._indirect: dict[int, bool] = {}  # By shard: whether the server may not be asked.
        self._ids = itertools.count()
        self._expected: dict[str, None] = {}
        self._open: dict[str, _Lookup] = {}
        self._unsent: dict[int, Prefix] = {}
        self._releases: list[int] = []

    @property
    def busy(self) -> bool:
        return bool(self._releases)

    @property
    def _asks_server(self) -> bool:
        return self._server is not None and self._server.ready and not any(self._indirect.values())

    def expect(self, request: str) -> None:
        if any(self._indirect.values()) or not (self._direct or self._asks_server):
            self._expected[request] = None

    def found(self, request: str) -> Found | None:
        """What every worker has, or None until that is known."""
        if request not in self._open and len(self._open) < MOST_OPEN and not self.paused:
            self._ask(request)
        if (lookup := self._open.get(request)) is None or len(lookup.answers) < self._workers:
            return None
        return functools.reduce(operator.and_, lookup.answers)

    def take(self, request: str) -> int:
        """Hands the hit to a load, which releases it. vLLM may hold a load back for a step; if a
        reset falls in between, the id is one that no worker knows, and the load fails."""
        if (lookup := self._open.pop(request, None)) is None:
            return next(self._ids)
        if lookup.to_repeat is not None:
            self._unsent[lookup.id] = lookup.to_repeat
        return lookup.id

    def drop(self, request: str, asks_again: bool = False) -> None:
        self._expected.pop(request, None)
        if (lookup := self._open.pop(request, None)) is None:
            return
        if self._unsent.pop(lookup.id, None) is not None:
            return
        if self._server is not None and lookup.to_repeat is not None:
            self._server.release(lookup.id)
            if asks_again:
                return
            # The audit log and the tenants' metrics are the workers', and must have misses too.
            self._unsent[lookup.id] = lookup.to_repeat
        self._releases.append(lookup.id)

    def drop_all(self) -> None:
        for request in list(self._open):
            self.drop(request)

    def update(self, report: Report) -> None:
        waiting = {lookup.id: lookup for lookup in self._open.values()}
        for lookup_id, found in report.found:
            if lookup_id in waiting:
                waiting[lookup_id].answers.append(found)
            elif self._server is not None:
                self._server.repeated(lookup_id)
        for status in report.statuses:
            # A worker that has not joined a new server yet could not load what is found there.
            self._indirect[status.shard] = status.remote or status.connected is False
        if self._server is not None:
            for description in report.descriptions:
                self._server.join(description)

    def write(self, plan: Plan) -> None:
        while self._expected and len(self._open) < MOST_OPEN // 2 and not self.paused:
            self._ask(next(iter(self._expected)))
        plan.lookups, self._unsent = self._unsent, {}
        plan.releases, self._releases = self._releases, []

    def close(self) -> None:
        if self._server is not None:
            self._server.close()

    def _ask(self, request: str) -> None:
        self._expected.pop(request, None)
        self._open[request] = lookup = _Lookup(next(self._ids))
        prefix = self._prefix(request)
        if self._direct is not None and (found := self._direct(lookup.id, prefix)) is not None:
            lookup.answers.append(found)
        elif self._server is not None and self._asks_server:
            lookup.answers = [self._server.find(lookup.id, prefix)] * self._workers
            lookup.to_repeat = prefix
        else:
            self._unsent[lookup.id] = prefix
