"""Decides what is looked up, loaded and saved. It runs beside vLLM's scheduler and never blocks."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenferry.integrations.vllm._lookups import Ask, Lookups
from tokenferry.integrations.vllm._messages import Load, Plan, Prefix, Report
from tokenferry.integrations.vllm._saves import Saves
from tokenferry.integrations.vllm._scopes import Scopes


@dataclass(frozen=True)
class Setting:
    page_tokens: int
    chunk_tokens: int
    workers: int = 1
    loads: bool = True
    saves: bool = True
    # Given for layerwise loads, whose requests are already running when one fails. It sends a
    # running request back to the queue, and drops whatever is being computed for it.
    restart: Callable[[Any], None] | None = None


@dataclass
class _Tracked:
    request: Any
    extra: dict[int, bytes]
    may_load: bool
    tokens: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    local: int = 0  # Tokens in vLLM's own cache, when it last asked.
    stored: int = 0  # Tokens that need no save.
    first: int | None = None  # Where its computation began, once a step has been scheduled.
    outdated: bool = False  # It holds KV from before a reset.


@dataclass
class _Loading:
    pages: list[int]
    workers_left: int


class Scheduler:
    """`manager` is vLLM's `KVCacheManager`, and requests are vLLM's `Request`."""

    def __init__(
        self, setting: Setting, manager: Any, scopes: Scopes, direct: Ask | None = None
    ) -> None:
        self._setting = setting
        self._manager = manager
        self._scopes = scopes
        self._lookups = Lookups(setting.workers, self._whole_prefix, direct)
        self._saves = Saves(setting.workers, manager.block_pool)
        self._requests: dict[str, Any] = {}
        self._tracked: dict[str, _Tracked] = {}
        self._loading: dict[str, _Loading] = {}
        self._epoch = b""
        self._plan = Plan()

    @property
    def busy(self) -> bool:
        """Whether an engine without requests must go on stepping."""
        return bool(self._plan or self._loading or self._saves.busy or self._lookups.busy)

    def add(self, request: Any) -> None:
        self._requests[request.request_id] = request
        if (extra := self._scopes.extra(request)) is None:
            return
        may_load = self._setting.loads and not _must_compute(request)
        self._tracked[request.request_id] = _Tracked(request, extra, may_load)
        if may_load and request.num_tokens >= self._setting.chunk_tokens:
            self._lookups.expect(request.request_id)

    def match(self, request: Any, local: int) -> tuple[int | None, bool]:
        """Tokens to be had beyond the `local` ones, None for "ask again", and whether the request
        waits for them outside the batch."""
        tracked = self._tracked.get(request.request_id)
        if tracked is None or not tracked.may_load:
            return 0, False
        tracked.local = local
        # As after a hit in vLLM's own cache, the page with the last token is computed.
        page = self._setting.page_tokens
        most = min(self._chunked(request.num_tokens), (request.num_tokens - 1) // page * page)
        if most <= local:
            return 0, False
        if (found := self._lookups.found(request.request_id)) is None:
            return None, False
        tracked.stored = found
        gain = max(0, min(found, most) - local)
        return gain, gain > 0 and self._setting.restart is None

    def admit(self, request: Any, external: int) -> None:
        """The request has its blocks, and `external` tokens of them are ours to fill."""
        name = request.request_id
        if (tracked := self._tracked.get(name)) is None:
            return
        tracked.first = None
        if request.num_computed_tokens == 0:
            tracked.outdated = False
        if not external:
            self._lookups.drop(name)
            return
        page = self._setting.page_tokens
        end = -(-(tracked.local + external) // page)
        pages = [block.block_id for block in self._blocks(request)[:end]]
        load = Load(name, self._lookups.take(name), pages, tracked.local, end * page)
        self._plan.loads.append(load)
        self._loading[name] = _Loading(pages[tracked.local // page :], self._setting.workers)

    def plan(self, scheduled: Iterable[str]) -> Plan:
        """Called before vLLM adds this step's tokens to the requests' counts."""
        for name in scheduled:
            if (tracked := self._tracked.get(name)) is None:
                continue
            if tracked.first is None:
                tracked.first = tracked.request.num_computed_tokens
            # One save at a time, so that a slow tier gets fewer and larger ones.
            elif (end := self._unsaved(tracked)) and not self._saves.has(tracked.request):
                self._save(tracked, end)
        plan, self._plan = self._plan, Plan()
        self._lookups.write(plan)
        self._saves.write(plan)
        return plan

    def update(self, report: Report) -> None:
        self._lookups.answer(report.found)
        self._saves.end(report.saved)
        for name, pages in report.damaged:
            if tracked := self._tracked.get(name):
                # A tier that keeps offering what it cannot deliver must not stall the request.
                tracked.may_load, tracked.stored = False, 0
            if self._setting.restart is not None:
                self._restart_readers(set(pages), self._setting.restart)
        for name in report.loaded:
            self._loading[name].workers_left -= 1
            if not self._loading[name].workers_left:
                del self._loading[name]
                self._plan.ended_loads.append(name)

    def finish(self, request: Any) -> None:
        name = request.request_id
        self._requests.pop(name, None)
        self._lookups.drop(name)
        if name in self._loading:
            self._plan.cancelled_loads.append(name)
        if self._setting.restart is not None and self._loading and request.num_in_flight_tokens:
            # Its blocks will be out of reach by the time that a load under them proves damaged.
            self._disown(request, {page for load in self._loading.values() for page in load.pages})
        if (tracked := self._tracked.pop(name, None)) and (end := self._unsaved(tracked)):
            self._save(tracked, end)

    def hurry(self) -> bool:
        """Blocks have run out. Whether saves will give some back, so that nobody is preempted."""
        return self._saves.hurry()

    def reset(self) -> None:
        """The weights may have changed. Other engines may still use the old ones and share a tier
        with this one, so from here on it names its chunks as nobody else does."""
        self._epoch = secrets.token_hex(16).encode()
        self._plan.reset = True
        self._lookups.drop_all()
        for tracked in self._tracked.values():
            tracked.stored, tracked.outdated = 0, True

    def _unsaved(self, tracked: _Tracked) -> int:
        """The length of the prefix to save now, or 0.

        Only steps whose output has come back count: they hold no rejected draft and nothing built
        on a failed load. Until the request's first one, even the blocks that it found in vLLM's
        cache may be waiting for another request's step to fill them.
        """
        request = tracked.request
        settled = request.num_computed_tokens - request.num_in_flight_tokens
        end = self._chunked(min(settled, request.num_tokens))
        if end <= tracked.stored or tracked.first is None or settled <= tracked.first:
            return 0
        return end if self._setting.saves and not tracked.outdated else 0

    def _save(self, tracked: _Tracked, end: int) -> None:
        blocks = self._blocks(tracked.request)[: end // self._setting.page_tokens]
        self._saves.start(tracked.request, self._prefix(tracked, end), blocks)
        tracked.stored = end

    def _restart_readers(self, damaged: set[int], restart: Callable[[Any], None]) -> None:
        """vLLM enters the blocks of a layerwise load into its cache at once, so other requests may
        have found them too."""
        for request in self._requests.values():
            if self._disown(request, damaged):
                restart(request)

    def _disown(self, request: Any, suspect: set[int]) -> bool:
        """Takes a request's blocks out of vLLM's cache, from the first that is suspect."""
        pages = [block.block_id for block in self._blocks(request)]
        for index, page in enumerate(pages):
            if page in suspect:
                self._manager.block_pool.evict_blocks(set(pages[index:]))
                return True
        return False

    def _whole_prefix(self, name: str) -> Prefix:
        tracked = self._tracked[name]
        return self._prefix(tracked, self._chunked(tracked.request.num_tokens))

    def _prefix(self, tracked: _Tracked, end: int) -> Prefix:
        if end > len(tracked.tokens):
            new = np.array(tracked.request.all_token_ids[len(tracked.tokens) : end], np.int32)
            tracked.tokens = np.concatenate([tracked.tokens, new])
        extra = tracked.extra | {0: self._epoch + tracked.extra.get(0, b"")}
        return Prefix(tracked.tokens[:end], extra)

    def _blocks(self, request: Any) -> list[Any]:
        return list(self._manager.get_blocks(request.request_id).blocks[0])

    def _chunked(self, tokens: int) -> int:
        return tokens - tokens % self._setting.chunk_tokens


def _must_compute(request: Any) -> bool:
    """Prompt logprobs and some pooling need every position. vLLM has had two names for that."""
    names = ("skip_reading_external_kv", "skip_reading_prefix_cache")
    return any(getattr(request, name, False) for name in names)
