"""Carries out the scheduler's plans on one rank. A fault costs a miss, never the engine."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from tokenferry.errors import Error, IntegrityError
from tokenferry.integrations.vllm._hits import Hits
from tokenferry.integrations.vllm._messages import Load, Plan, Prefix, Report, Save
from tokenferry.integrations.vllm._options import Options
from tokenferry.integrations.vllm._pages import Pages
from tokenferry.kv import KVStore, Transfer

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
    pages: list[int]
    transfer: Transfer | None = None


class Worker:
    def __init__(
        self, pages: Pages, model: str, page_tokens: int, options: Options, role: Role
    ) -> None:
        self._pages = pages
        self._page_tokens = page_tokens
        self._options = options
        self._role = role
        self.store: KVStore | None = None
        self._hits: Hits | None = None
        if role.stores:
            keywords = options.for_store(page_tokens, role.shard, role.engine)
            self.store = KVStore(pages.layers, model=model, **keywords)
            self._hits = Hits(self.store, may_block=options.remote is not None)
        self._loads: dict[str, _Loading] = {}
        self._unshared: dict[str, list[int]] = {}
        self._saves: dict[int, Transfer] = {}
        self._waiting_layers: set[int] = set()
        self._ready: set[str] = set()
        self._damaged: set[int] = set()
        self._report = Report()

    def find(self, lookup_id: int, prefix: Prefix) -> int:
        """For a scheduler in this process."""
        assert self._hits is not None
        return self._hits.find(lookup_id, prefix)

    def begin(self, plan: Plan) -> None:
        """Before the step's forward pass, so that the transfers run beside it."""
        if self.store is None or self._hits is None:
            self._report.found += [(n, len(prefix.tokens)) for n, prefix in plan.lookups.items()]
            self._report.saved += plan.saves
            self._loads |= {load.request: _Loading(self._filled(load)) for load in plan.loads}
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

    def ready(self) -> set[str]:
        """After the forward pass: the requests whose background load is over, well or not."""
        self._end_loads(wait=self._options.layerwise)
        ready, self._ready = self._ready, set()
        return ready

    def damaged(self) -> set[int]:
        """After `ready`: pages that a load did not restore."""
        damaged, self._damaged = self._damaged, set()
        return damaged

    def report(self) -> Report:
        if self._hits is not None:
            self._report.found += self._hits.answers()
        for save_id in [save_id for save_id, save in self._saves.items() if save.done()]:
            try:
                self._saves.pop(save_id).wait()
            except Error as error:
                _log.warning("tokenferry: a save failed: %s", error)
            self._report.saved.append(save_id)
        report, self._report = self._report, Report()
        return report

    def leave_pages(self) -> None:
        """Before their memory is unmapped."""
        self._end_loads(wait=True)
        for save in self._saves.values():
            save.cancel()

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
        for lookup_id in plan.releases:
            hits.release(lookup_id)
        for name in plan.cancelled_loads:
            if (loading := self._loads.get(name)) and loading.transfer is not None:
                loading.transfer.cancel()
        for save_id in reversed(plan.cancelled_saves):  # Or each would start as the last one stops.
            if save_id in self._saves:
                _log.warning("tokenferry: a slow save was dropped, to give its blocks back")
                self._saves[save_id].cancel()
        # Keys have changed already. This only makes room, and tiers are not one engine's to empty.
        if plan.reset and not self._options.tiered:
            store.reset()
        for load in plan.loads:
            self._load(load, store, hits)
        for lookup_id, prefix in plan.lookups.items():
            hits.start(lookup_id, prefix)
        for save_id, save in plan.saves.items():
            self._save(save_id, save, store)

    def _load(self, load: Load, store: KVStore, hits: Hits) -> None:
        self._loads[load.request] = loading = _Loading(self._filled(load))
        try:
            with hits.take(load.lookup_id) as hit:
                loading.transfer = store.load(hit, load.pages, start=load.start, stop=load.stop)
        except Error as error:
            self._fail(load.request, loading.pages, error)

    def _save(self, save_id: int, save: Save, store: KVStore) -> None:
        try:
            self._saves[save_id] = store.save(
                save.prefix.tokens, save.pages, extra=save.prefix.extra
            )
        except Error as error:
            _log.warning("tokenferry: a save failed: %s", error)
            self._report.saved.append(save_id)

    def _end_loads(self, wait: bool) -> None:
        for name, loading in list(self._loads.items()):
            if loading.transfer is not None:
                if not (wait or loading.transfer.done()):
                    continue
                try:
                    loading.transfer.wait()
                except Error as error:
                    loading.transfer.cancel()  # After a timeout it may still be writing.
                    named = error.pages if isinstance(error, IntegrityError) else []
                    self._fail(name, named or loading.pages, error)
            del self._loads[name]
            self._report.loaded.append(name)
            if self._role.broadcast is not None:
                self._unshared[name] = loading.pages
            elif not self._options.layerwise:
                self._ready.add(name)

    def _fail(self, request: str, pages: list[int], error: Error) -> None:
        _log.warning("tokenferry: a load failed, so vLLM will compute its tokens: %s", error)
        self._damaged.update(pages)
        self._report.damaged.append((request, pages))

    def _share(self, requests: list[str]) -> None:
        if requests and self._role.broadcast is not None:
            ids = [page for name in requests for page in self._unshared.pop(name)]
            self._pages.share(ids, self._role.broadcast, source=self._role.stores)

    def _filled(self, load: Load) -> list[int]:
        return load.pages[load.start // self._page_tokens :]
