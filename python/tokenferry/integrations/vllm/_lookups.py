"""The scheduler's side of lookups. It has no store, so it asks the workers and does not wait."""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenferry.integrations.vllm._messages import Found, Plan, Prefix

# A hit cannot be evicted while it waits, so only so many requests may have one. Half of them are
# asked for ahead, in order of arrival; the rest are left for those that vLLM takes out of order.
MOST_OPEN = 32

Ask = Callable[[int, Prefix], Found]


@dataclass
class _Lookup:
    id: int
    answers: list[Found] = field(default_factory=list)


class Lookups:
    """`direct` answers at once, from a worker in this process whose store never blocks."""

    def __init__(self, workers: int, prefix: Callable[[str], Prefix], direct: Ask | None) -> None:
        self.paused = False  # No new lookup starts meanwhile.
        self._workers = workers
        self._prefix = prefix
        self._direct = direct
        self._ids = itertools.count()
        self._expected: dict[str, None] = {}
        self._open: dict[str, _Lookup] = {}
        self._unsent: dict[int, Prefix] = {}
        self._releases: list[int] = []

    @property
    def busy(self) -> bool:
        return bool(self._releases)

    def expect(self, request: str) -> None:
        if self._direct is None:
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
        lookup = self._open.pop(request, None)
        return lookup.id if lookup else next(self._ids)

    def drop(self, request: str) -> None:
        self._expected.pop(request, None)
        if (lookup := self._open.pop(request, None)) and not self._unsent.pop(lookup.id, None):
            self._releases.append(lookup.id)

    def drop_all(self) -> None:
        for request in list(self._open):
            self.drop(request)

    def answer(self, answers: list[tuple[int, Found]]) -> None:
        waiting = {lookup.id: lookup for lookup in self._open.values()}
        for lookup_id, found in answers:
            if lookup_id in waiting:
                waiting[lookup_id].answers.append(found)

    def write(self, plan: Plan) -> None:
        while self._expected and len(self._open) < MOST_OPEN // 2 and not self.paused:
            self._ask(next(iter(self._expected)))
        plan.lookups, self._unsent = self._unsent, {}
        plan.releases, self._releases = self._releases, []

    def _ask(self, request: str) -> None:
        self._expected.pop(request, None)
        self._open[request] = lookup = _Lookup(next(self._ids))
        if self._direct is None:
            self._unsent[lookup.id] = self._prefix(request)
        else:
            lookup.answers.append(self._direct(lookup.id, self._prefix(request)))
