"""Carries out the scheduler's plans on one rank. A fault costs a miss, never the engine."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from tokenferry.errors import AccessDenied, Error, IntegrityError
from tokenferry.integrations.vllm import _tracing
from tokenferry.integrations.vllm._hits import Hits
from tokenferry.integrations.vllm._messages import (
    Found,
    Load,
    PageIds,
    Plan,
    Prefix,
    Report,
    Restore,
    Save,
    Status,
)
from tokenferry.integrations.vllm._options import OPERATION, Options
from tokenferry.integrations.vllm._pages import Pages
from tokenferry.integrations.vllm._status import start_up_line, status_of
from tokenferry.kv import KVStore, Transfer
from tokenferry.kv._lookup_client import describe

STATUS_SECONDS = 1.0  # How often a busy engine reads its store's figures.

_log = logging.getLogger("vllm.tokenferry")


@dataclass(frozen=True)
class Role:
    """A rank's part in its engine."""

    shard: tuple[int, int] = (0, 1)
    engine: int = 0
    # Where ranks hold the same KV, only the first of them stores it, and it broadcasts each load.
    broadcast: Callable[[torch.Tensor], object] | None = None
    stores: bool = True


@dataclass
class _Loading:
    pages: PageIds  # Those that it fills.
    transfer: Transfer | None = None
    pooled: int = 0  # Tokens from the pool, and from the tiers below.
    fetched: int = 0
    cancelled: bool = False
    since: float = field(default_factory=time.monotonic)


class Worker:
    def __init__(self, pages: Pages, model: str, options: Options, role: Role) -> None:
        self._pages = pages
        self._layout = layout = pages.layout
        self._options = options
        self._role = role
        self.store: KVStore | None = None
        self._hits: Hits | None = None
        self._report = Report()
        self._status: Status | None = None
        self._status_due = 0.0
        if role.stores:
            keywords = options.for_store(layout.block_tokens, role.shard, role.engine)
            self.store = KVStore(pages.layers, model=model, groups=pages.groups(), **keywords)
            try:
                options.served().require_keys(OPERATION, self.store)
            except Error:
                self.store.close()
                raise
            self._hits = Hits(self.store, options.remote is not None, layout.full)
            self._describe(self.store)
            self._read_status(self.store, self._hits)
        self._loads: dict[str, _Loading] = {}
        self._unshared: dict[str, PageIds] = {}
        self._saves: dict[int, tuple[Transfer, Save]] = {}
        self._waiting_layers: set[int] = set()
        self._ready: set[str] = set()
        self._damaged: set[int] = set()
        self._failed: set[str] = set()

    def start_up_line(self) -> str:
        assert self.store is not None
        answered = self.store._remote is not None and self.store._remote._reached
        ranks = self._role.shard[1]
        return start_up_line(self.store.stats(), self._pages, ranks, self._options, answered)

    def find(self, lookup_id: int, prefix: Prefix) -> Found | None:
        """For a scheduler in this process. None if the lookup might wait for the network."""
        assert self._hits is not None
        return None if self._hits.may_block else self._hits.find(lookup_id, prefix)

    def begin(self, plan: Plan) -> None:
        """Before the step's forward pass, so that the transfers run beside it."""
        if self.store is None or self._hits is None:
            for lookup_id, prefix in plan.lookups.items():
                whole = len(prefix.tokens)
                self._report.found.append((lookup_id, Found(whole, None, whole, whole)))
            self._report.saved += plan.saves
            self._loads |= {
                load.request: _Loading(self._layout.filled(load)) for load in plan.loads
            }
        else:
            self._start(plan, self.store, self._hits)
        if self._options.layerwise:
            # Some models read KV without announcing the layer, so trust only what has been seen.
            announced = len(self._waiting_layers) == len(self._pages.layers)
            if self._role.broadcast is not None or not announced:
                self._end_loads(wait=True)
            self._share(list(self._unshared))
        else:
            shared = [name for name in plan.ended_loads if name in self._unshared]
            self._share(shared)
            self._ready.update(shared)

    def wait_layer(self, name: str) -> None:
        if not self._options.layerwise or (index := self._pages.index.get(name)) is None:
            return
        self._waiting_layers.add(index)
        for loading in self._loads.values():
            if loading.transfer is not None:
                with suppress(Error):  # The end of the load reports it.
                    loading.transfer.wait_layer(index)

    def ready(self) -> tuple[set[str], set[str]]:
        """After the forward pass: the requests whose background load is over, and those of them
        that must start afresh."""
        self._end_loads(wait=self._options.layerwise)
        ready, self._ready = self._ready, set()
        failed = self._failed & ready
        self._failed -= failed
        return ready, failed

    def damaged(self) -> set[int]:
        """After `ready`: pages that a load did not restore, where vLLM can be told of those."""
        damaged, self._damaged = self._damaged, set()
        return damaged

    def report(self) -> Report:
        if self.store is not None and self._hits is not None:
            self._report.found += self._hits.answers()
            for save_id in [n for n, (transfer, _) in self._saves.items() if transfer.done()]:
                self._end_save(save_id, self.store)
            if self._report.saved or time.monotonic() >= self._status_due:
                self._read_status(self.store, self._hits)
        report, self._report = self._report, Report()
        return report

    def leave_pages(self) -> None:
        """Before their memory is unmapped."""
        self._end_loads(wait=True)
        for transfer, _ in self._saves.values():
            transfer.cancel()

    def rebind(self, pages: Pages) -> None:
        self._pages = pages
        if self.store is not None:
            self.store.rebind(pages.layers)

    def close(self) -> None:
        """Makes what has been saved durable."""
        store, self.store = self.store, None
        if store is None or self._hits is None:
            return
        self._hits.close()
        for loading in self._loads.values():
            if loading.transfer is not None:
                loading.transfer.cancel()
        try:
            stats = store.stats()
            store.close()
            _log.info("tokenferry: closed with %s", stats)
        except Error as error:
            _log.warning("tokenferry: not everything was saved: %s", error)

    def _start(self, plan: Plan, store: KVStore, hits: Hits) -> None:
        if self._role.shard[0] == 0:
            _tracing.write(plan.spans)
        for name in plan.cancelled_loads:
            if (loading := self._loads.get(name)) and loading.transfer is not None:
                loading.cancelled = True
                loading.transfer.cancel()
        for save_id in reversed(plan.cancelled_saves):  # Or each would start as the last one stops.
            if save_id in self._saves:
                _log.warning("tokenferry: a slow save was dropped, to give its blocks back")
                self._saves[save_id][0].cancel()
        if plan.reset:
            self._reset(store)
        # A lookup that the scheduler has made already comes with its release or its load.
        for lookup_id, prefix in plan.lookups.items():
            hits.start(lookup_id, prefix)
        for lookup_id in plan.releases:
            hits.release(lookup_id)
        for load in plan.loads:
            self._load(load, store, hits)
        for save_id, save in plan.saves.items():
            self._save(save_id, save, store)

    def _reset(self, store: KVStore) -> None:
        """The chunks' keys have changed already. This makes room, and reads the key file again."""
        try:
            if self._options.tiered:  # Tiers are not one engine's to empty.
                store._native.reload_keys()
            else:
                store.reset()
            self._describe(store)
        except Error as error:
            _log.error("tokenferry: the engine keeps the keys that it had: %s", error)

    def _load(self, load: Load, store: KVStore, hits: Hits) -> None:
        self._loads[load.request] = loading = _Loading(self._layout.filled(load))
        try:
            with hits.take(load.lookup_id) as hit:
                pages = self._pages.select(load.pages)
                start = self._pages.select(self._layout.starts(load))
                pooled = min(max(hit._native.pooled_tokens(), load.start), load.stop)
                loading.pooled, loading.fetched = pooled - load.start, load.stop - pooled
                loading.transfer = store.load(hit, pages, start=start, stop=load.stop)
        except Error as error:
            self._fail(load.request, loading.pages, error)

    def _save(self, save_id: int, save: Save, store: KVStore) -> None:
        prefix, pages = save.prefix, self._pages.select(save.pages)
        try:
            transfer = store.save(prefix.tokens, pages, tenant=prefix.tenant, extra=prefix.extra)
            self._saves[save_id] = transfer, save
        except Error as error:
            if not isinstance(error, AccessDenied):  # A tenant without keys is served uncached.
                _log.warning("tokenferry: a save failed: %s", error)
            self._report.saved.append(save_id)
            self._report.unsaved.append(save_id)

    def _end_save(self, save_id: int, store: KVStore) -> None:
        transfer, save = self._saves.pop(save_id)
        self._report.saved.append(save_id)
        try:
            transfer.wait()
            if save.pin is not None:
                (tokens, seconds), prefix = save.pin, save.prefix
                store.pin(prefix.tokens[:tokens], seconds, tenant=prefix.tenant, extra=prefix.extra)
        except Error as error:
            _log.warning("tokenferry: a save failed: %s", error)
            self._report.unsaved.append(save_id)

    def _describe(self, store: KVStore) -> None:
        if self._options.cache is not None:
            self._report.descriptions.append(describe(store))

    def _read_status(self, store: KVStore, hits: Hits) -> None:
        self._status_due = time.monotonic() + STATUS_SECONDS
        status = status_of(store.stats(), self._pages, self._role.shard)
        hits.may_block = status.remote
        if status != self._status:
            self._status = status
            self._report.statuses.append(status)

    def _end_loads(self, wait: bool) -> None:
        for name, loading in list(self._loads.items()):
            if loading.transfer is not None:
                if not (wait or loading.transfer.done()):
                    continue
                try:
                    loading.transfer.wait()
                    if not loading.cancelled:
                        self._report.restores.append(_restore(name, loading, loading.transfer))
                except Error as error:
                    loading.transfer.cancel()  # After a timeout it may still be writing.
                    self._fail(name, loading.pages, error)
            del self._loads[name]
            self._report.loaded.append(name)
            if self._role.broadcast is not None:
                self._unshared[name] = loading.pages
            elif not self._options.layerwise:
                self._ready.add(name)

    def _fail(self, request: str, pages: PageIds, error: Error) -> None:
        _log.warning("tokenferry: a load failed, so vLLM will compute its tokens: %s", error)
        self._report.damaged.append(request)
        if self._layout.simple:
            named = error.pages if isinstance(error, IntegrityError) else []
            self._damaged.update(named or pages[0])
        elif self._options.layerwise:
            self._damaged.update(page for own in pages for page in own)
        else:  # The tokens before the damage have no window or state to go on from.
            self._failed.add(request)

    def _share(self, requests: list[str]) -> None:
        if requests and self._role.broadcast is not None:
            by_group = zip(*(self._unshared.pop(name) for name in requests), strict=True)
            ids = [[page for own in loads for page in own] for loads in by_group]
            self._pages.share(ids, self._role.broadcast, source=self._role.stores)


def _restore(request: str, loading: _Loading, transfer: Transfer) -> Restore:
    """The lower tiers share their tokens by the bytes that each has delivered."""
    read = transfer._native.tier_bytes()
    lower = sum(read.values())
    disk = round(loading.fetched * read["disk"] / lower) if lower else 0
    remote = loading.fetched - disk if lower else 0
    tokens = {"pool": loading.pooled + loading.fetched - disk - remote}
    tokens |= {"disk": disk, "remote": remote}
    seconds = time.monotonic() - loading.since
    return Restore(request, seconds, {tier: count for tier, count in tokens.items() if count})
