"""Decides what is looked up, loaded and saved. It runs beside vLLM's scheduler and never blocks."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenferry.integrations.vllm._checkpoints import Blocks, Checkpoints, Offer, Retention
from tokenferry.integrations.vllm._damage import disown, disown_all
from tokenferry.integrations.vllm._events import Events
from tokenferry.integrations.vllm._figures import Figures
from tokenferry.integrations.vllm._handovers import Handovers, is_prefill, promise
from tokenferry.integrations.vllm._holds import Holds
from tokenferry.integrations.vllm._layout import Layout
from tokenferry.integrations.vllm._lookups import Ask, Lookups
from tokenferry.integrations.vllm._messages import Found, Load, Plan, Prefix, Report, Restore, Save
from tokenferry.integrations.vllm._options import Options
from tokenferry.integrations.vllm._parameters import Parameters
from tokenferry.integrations.vllm._saves import Saves
from tokenferry.integrations.vllm._scopes import Scopes
from tokenferry.integrations.vllm._server_lookups import ServerLookups
from tokenferry.integrations.vllm._tracing import Tracer


@dataclass(frozen=True)
class Setting:
    layout: Layout
    chunk_tokens: int
    workers: int = 1
    loads: bool = True
    saves: bool = True
    layerwise: bool = False
    retention: Retention = field(default_factory=Retention)
    options: Options = field(default_factory=Options)
    one_host: bool = True  # Whether the workers' cache server is also the scheduler's.
    nested: bool = False  # Under `MultiConnector`, where hand-overs are another connector's.


@dataclass
class _Tracked:
    request: Any
    extra: dict[int, bytes]
    parameters: Parameters
    may_load: bool
    may_save: bool
    checkpoints: Checkpoints | None  # Unless the model has only full layers, or nothing is saved.
    tokens: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    local: int = 0  # Tokens in vLLM's own cache, when it last asked.
    pooled: int = 0  # Tokens in the store's pool, likewise.
    stored: int = 0  # Tokens that need no save.
    first: int | None = None  # Where its computation began, once a step has been scheduled.
    outdated: bool = False  # It holds KV from before a reset.


@dataclass
class _Loading:
    pages: set[int]
    workers_left: int
    built_on: set[int] = field(default_factory=set)  # Blocks that ended requests computed from it.
    restores: list[Restore] = field(default_factory=list)
    failed: bool = False


class Scheduler:
    """`manager` is vLLM's `KVCacheManager`, and requests are vLLM's `Request`."""

    def __init__(
        self, setting: Setting, manager: Any, scopes: Scopes, direct: Ask | None = None
    ) -> None:
        self._setting = setting
        self._manager = manager
        self._scopes = scopes
        options = setting.options
        self._tenants = options.served()
        self._hands_over = options.shared and not setting.nested
        self.figures = Figures(one_pool=options.cache is not None)
        self.events = Events(setting.layout.block_tokens) if options.kv_events else None
        self._handovers = Handovers(options.handover_timeout, self.figures)
        asks = options.cache is not None and setting.loads and setting.one_host and direct is None
        server = ServerLookups(setting.workers, setting.layout.full) if asks else None
        self._lookups = Lookups(setting.workers, self._whole_prefix, direct, server)
        self._holds = Holds(manager.block_pool)
        self._saves = Saves(setting.workers, self._holds)
        self._tracer = Tracer()
        self._requests: dict[str, Any] = {}
        self._tracked: dict[str, _Tracked] = {}
        self._loading: dict[str, _Loading] = {}
        self._holding: dict[str, int] = {}  # Requests with checkpoints to save, and preemptions.
        self._epoch = b""
        self._plan = Plan()

    @property
    def busy(self) -> bool:
        """Whether an engine without requests must go on stepping."""
        own = self._plan or self._loading or self._tracer
        return bool(own or self._saves.busy or self._lookups.busy)

    def add(self, request: Any) -> None:
        self._requests[request.request_id] = request
        setting, checkpoints = self._setting, None
        parameters = Parameters.of(request, self._tenants, setting.options.max_pin_seconds)
        if parameters is None or (extra := self._scopes.extra(request)) is None:
            return
        may_save = setting.saves and parameters.saves
        if may_save and not setting.layout.full:
            checkpoints = Checkpoints(
                request, setting.layout, setting.chunk_tokens, setting.retention, self._holds
            )
        may_load = setting.loads and not _must_compute(request)
        tracked = _Tracked(request, extra, parameters, may_load, may_save, checkpoints)
        self._tracked[request.request_id] = tracked
        if may_load and self._hands_over and not self._epoch:
            self._handovers.add(request)
        if may_load and request.num_tokens >= setting.chunk_tokens:
            self._lookups.expect(request.request_id)

    def may_wait(self, request: Any) -> bool:
        """Whether `match` may make the request wait for a load. vLLM may ask before `add`."""
        setting, tracked = self._setting, self._tracked.get(request.request_id)
        may_load = tracked.may_load if tracked else setting.loads and not _must_compute(request)
        return may_load and not setting.layerwise and request.num_tokens >= setting.chunk_tokens

    def match(self, request: Any, local: int) -> tuple[int | None, bool]:
        """Tokens to be had beyond the `local` ones, None for "ask again", and whether the request
        waits for them outside the batch."""
        name = request.request_id
        self._tracer.match(request, local)
        if (tracked := self._tracked.get(name)) is None:
            return 0, False
        # It may have been restarted under a layerwise load.
        if name in self._loading or self._handovers.pauses(name):
            return None, False
        tracked.local = local
        # As after a hit in vLLM's own cache, the block with the last token is computed.
        block = self._setting.layout.block_tokens
        most = min(self._chunked(request.num_tokens), (request.num_tokens - 1) // block * block)
        found = Found()
        if tracked.may_load and most > local:
            if (answer := self._lookups.found(name)) is None:
                return None, False
            found, tracked.stored, tracked.pooled = answer, answer.tokens, answer.pooled
            if self.events is not None and not found.final:
                self.events.note(request, found.tokens, self.figures.fits, missed=True)
        gain = max(0, found.within(most) - local)
        if self._handovers.waits(name, local + gain, most, found.final):
            self._lookups.drop(name, asks_again=True)
            return None, False
        if tracked.checkpoints is not None:
            tracked.checkpoints.begin(found.stops or (), found.shared)
            tracked.checkpoints.split_after(local + gain)
        return gain, gain > 0 and not self._setting.layerwise

    def admit(self, request: Any, external: int) -> None:
        """The request has its blocks, and `external` tokens of them are ours to fill."""
        name, layout = request.request_id, self._setting.layout
        tracked = self._tracked.get(name)
        self._tracer.admit(request, external, tracked is not None and tracked.may_load)
        if tracked is None:
            return
        tracked.first = None
        if request.num_computed_tokens == 0:
            tracked.outdated = False
        if not external:
            self._lookups.drop(name)
            return
        # vLLM may take less than was offered. If no window or state ends there, the load fails.
        stop = tracked.local + external
        stop += -stop % layout.block_tokens if layout.simple else 0
        tables = self._manager.get_blocks(name).blocks
        pages = [_ids(tables[group.table][: group.needed(stop).stop]) for group in layout.groups]
        load = Load(name, self._lookups.take(name), pages, tracked.local, stop)
        self._plan.loads.append(load)
        filled = {page for own in layout.filled(load) for page in own}
        self._loading[name] = _Loading(filled, self._setting.workers)

    def sources(self, request: Any, external: int) -> dict[str | None, int]:
        """After `admit`: the tokens by tier. None is a lower tier that only the load will show."""
        tracked = self._tracked[request.request_id]
        pooled = min(max(0, tracked.pooled - tracked.local), external)
        tokens = {"pool": pooled, self.figures.lower_tier(): external - pooled}
        return {tier: count for tier, count in tokens.items() if count}

    def plan(self, scheduled: Mapping[str, int], offers: Mapping[str, Sequence[Offer]]) -> Plan:
        """Called before vLLM adds this step's `scheduled` tokens to the requests' counts."""
        self._save_checkpoints()
        for name, tokens in scheduled.items():
            if (tracked := self._tracked.get(name)) is None:
                continue
            request, first = tracked.request, tracked.first is None
            if first:
                tracked.first = request.num_computed_tokens
            # One save at a time, so that a slow tier gets fewer and larger ones.
            elif (end := self._settled(tracked)) > tracked.stored and not self._saves.has(request):
                self._save(tracked, end)
            if tracked.checkpoints is not None and not tracked.outdated:
                tracked.checkpoints.collect(self._manager, tokens, first, offers.get(name, ()))
                if tracked.checkpoints.due():
                    self._holding[name] = request.num_preemptions
        plan, self._plan = self._plan, Plan()
        self._lookups.write(plan)
        self._saves.write(plan)
        plan.spans = self._tracer.take(scheduled)
        return plan

    def update(self, report: Report) -> None:
        self.figures.update(report.statuses)
        self._lookups.update(report)
        for request, tokens in self._saves.end(report):
            if self.events is not None:
                self.events.note(request, tokens, self.figures.fits)
        self._lookups.paused &= self._saves.before_reset
        for restore in report.restores:
            self._loading[restore.request].restores.append(restore)
        for name in report.damaged:
            self._loading[name].failed = True
            if tracked := self._tracked.get(name):
                # A tier that keeps offering what it cannot deliver must not stall the request.
                tracked.may_load, tracked.stored = False, 0
        for name in report.loaded:
            self._loading[name].workers_left -= 1
            if not self._loading[name].workers_left:
                load = self._loading.pop(name)
                slowest = max(load.restores, key=lambda own: own.seconds, default=None)
                if load.failed or slowest:
                    self.figures.count_load(None if load.failed else slowest)
                self._tracer.end_load(name, slowest, load.failed)
                self._plan.ended_loads.append(name)

    def recover(self, damaged: set[int], restart: Callable[[Any], None]) -> set[int]:
        """After a layerwise load has failed, and before vLLM reads that step's tokens. `restart`
        sends a running request back to the queue, and drops whatever is being computed for it.
        Returns the blocks that no load of this connector has filled."""
        failed = [load for load in self._loading.values() if load.pages & damaged]
        others = damaged.difference(*(load.pages for load in failed))
        suspect = (damaged - others).union(*(load.built_on for load in failed))
        requests = self._requests.values()
        for request in disown_all(self._manager, self._setting.layout, requests, suspect):
            restart(request)
        return others

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of its response."""
        name = request.request_id
        self._requests.pop(name, None)
        self._holding.pop(name, None)
        self._lookups.drop(name)
        self._handovers.drop(name)
        self._tracer.finish(request)
        if name in self._loading:
            self._plan.cancelled_loads.append(name)
        if self._setting.layerwise and request.num_in_flight_tokens:
            # Its blocks will be out of reach by the time that a load under them proves damaged.
            for load in self._loading.values():
                suspect = load.pages | load.built_on
                load.built_on |= disown(self._manager, self._setting.layout, request, suspect)
        tracked = self._tracked.pop(name, None)
        saved = 0 if tracked is None else self._save_last(tracked)
        return promise(0 if self._epoch else saved) if self._promises(request) else None

    def hurry(self) -> bool:
        """Blocks have run out. Whether saves will give some back, so that nobody is preempted."""
        unsaved = (self._tracked[name].checkpoints for name in self._holding)
        return self._saves.hurry() or any(c and self._holds.frees_any(c.held) for c in unsaved)

    def reset_own(self, reset: Callable[[], bool]) -> bool:
        """Lets vLLM `reset` its own cache under the saves, which go on. Lookups wait for them,
        since vLLM no longer has what they will find."""
        with self._holds.suspended():
            done = reset()
        if done:
            self._saves.note_reset()
            self._lookups.paused = self._saves.before_reset
            if self.events is not None:
                self.events.clear()
        return done

    def reset(self) -> None:
        """The weights may have changed. Other engines may still use the old ones and share a tier
        with this one, so from here on it names its chunks as nobody else does."""
        self._epoch = secrets.token_hex(16).encode()
        self._plan.reset = True
        self._lookups.drop_all()
        for tracked in self._tracked.values():
            tracked.stored, tracked.outdated = 0, True

    def close(self) -> None:
        self._lookups.close()

    def _promises(self, request: Any) -> bool:
        return self._hands_over and is_prefill(request)

    def _settled(self, tracked: _Tracked) -> int:
        """The length of the prefix that may be saved now, or 0.

        Only steps whose output has come back count: they hold no rejected draft and nothing built
        on a failed load. Until the request's first one, even the blocks that it found in vLLM's
        cache may be waiting for another request's step to fill them.
        """
        request = tracked.request
        settled = request.num_computed_tokens - request.num_in_flight_tokens
        if tracked.first is None or settled <= tracked.first:
            return 0
        end = self._chunked(min(settled, request.num_tokens))
        return end if tracked.may_save and not tracked.outdated else 0

    def _save_checkpoints(self) -> None:
        """At once, even of a request that is not scheduled: it may be waiting for their blocks."""
        for name, preemptions in list(self._holding.items()):
            tracked = self._tracked[name]
            assert tracked.checkpoints is not None
            if tracked.outdated or tracked.request.num_preemptions != preemptions:
                tracked.checkpoints.drop()
            elif tracked.checkpoints.due(end := self._settled(tracked)):
                self._save(tracked, end)
            if not tracked.checkpoints.due():
                del self._holding[name]

    def _save_last(self, tracked: _Tracked) -> int:
        """Returns how much of the prompt a lookup will find afterwards."""
        request, checkpoints = tracked.request, tracked.checkpoints
        end, seconds = self._settled(tracked), tracked.parameters.pin_seconds
        prompt = min(end, self._usable(request.num_prompt_tokens))
        pin = (prompt, seconds) if prompt and seconds else None
        # A promise covers what was saved earlier too, and a tier may have lost that.
        again = pin is not None or (prompt > 0 and self._promises(request))
        if again or end > tracked.stored or (checkpoints is not None and checkpoints.due(end)):
            self._save(tracked, end, again, pin)
        if checkpoints is None:
            return prompt
        checkpoints.drop()
        return checkpoints.latest(prompt)

    def _save(
        self, tracked: _Tracked, end: int, again: bool = False, pin: tuple[int, float] | None = None
    ) -> None:
        groups = self._setting.layout.groups
        tables = self._manager.get_blocks(tracked.request.request_id).blocks
        prefix = self._prefix(tracked, end)
        patience = self._setting.options.handover_timeout * self._promises(tracked.request)
        # Apart, since a shortage of blocks may cancel a running request's windows and states.
        parts: list[Blocks] = []
        if pin or ((again or end > tracked.stored) and any(group.full for group in groups)):
            parts.append({})
        if tracked.checkpoints is not None and (blocks := tracked.checkpoints.blocks(end)):
            parts.append(blocks)
        for passing in parts:
            pages = [
                _ids(tables[group.table][: end // group.page_tokens])
                if group.full
                else [passing.get((group.table, n), -1) for n in range(end // group.page_tokens)]
                for group in groups
            ]
            save = Save(prefix, pages, pin if passing is parts[-1] else None)
            self._saves.start(tracked.request, save, list(passing.values()), patience)
        if tracked.checkpoints is not None:
            tracked.checkpoints.drop(end)
        tracked.stored = max(tracked.stored, end)

    def _whole_prefix(self, name: str) -> Prefix:
        tracked = self._tracked[name]
        return self._prefix(tracked, self._usable(tracked.request.num_tokens))

    def _usable(self, tokens: int) -> int:
        """The store keeps a window or state at the end of a lookup, so end where one is of use."""
        return self._chunked(tokens - (not self._setting.layout.full))

    def _prefix(self, tracked: _Tracked, end: int) -> Prefix:
        if end > len(tracked.tokens):
            new = np.array(tracked.request.all_token_ids[len(tracked.tokens) : end], np.int32)
            tracked.tokens = np.concatenate([tracked.tokens, new])
        extra = tracked.extra | {0: self._epoch + tracked.extra.get(0, b"")}
        awaited = tracked.request.request_id in self._handovers
        return Prefix(tracked.tokens[:end], extra, tracked.parameters.tenant, awaited)

    def _chunked(self, tokens: int) -> int:
        return tokens - tokens % self._setting.chunk_tokens


def _ids(blocks: Sequence[Any]) -> list[int]:
    return [-1 if block.is_null else block.block_id for block in blocks]


def _must_compute(request: Any) -> bool:
    """Prompt logprobs and some pooling need every position. vLLM has had two names for that."""
    names = ("skip_reading_external_kv", "skip_reading_prefix_cache")
    return any(getattr(request, name, False) for name in names)
