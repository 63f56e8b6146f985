"""The class that SGLang calls. It turns each call into one on a rank's transfers."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NoReturn

import sglang
import torch
from sglang.srt import runtime_context
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import (
    UnifiedCacheLinker,
    UnifiedCacheLinkerWrapper,
)
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from tokenferry.errors import InvalidArgument
from tokenferry.integrations.sglang._hooks import Hooks
from tokenferry.integrations.sglang._identity import Identity
from tokenferry.integrations.sglang._options import OPERATION, Options
from tokenferry.integrations.sglang._pages import Pages
from tokenferry.integrations.sglang._support import check_settings
from tokenferry.integrations.sglang._transfers import Found, Prefix, Transfers
from tokenferry.kv import KVStore

_log = logging.getLogger("sglang.tokenferry")


@functools.cache
def _of_this_process() -> tuple[Identity, Hooks]:
    """They outlive a linker, which SGLang can detach and make again."""
    identity = Identity(runtime_context, sglang.__version__)
    return identity, install_hooks(identity.weights_changed)


def install_hooks(weights_changed: Callable[[], None]) -> Hooks:
    owners = UnifiedRadixCache, UnifiedCacheLinkerWrapper, SchedulerWeightUpdaterManager
    return Hooks(*owners, weights_changed)


class _Lengths(list[int]):
    """A lookup's answer as SGLang wants it. It carries the lease to `select_prefetch_path`."""

    def __init__(self, found: Found | None) -> None:
        super().__init__(found.lengths if found else ())
        self.found = found


class TokenferryLinker(UnifiedCacheLinker):
    """Keeps SGLang's KV cache in a `KVStore`. SGLang makes one in each rank's scheduler."""

    # A request waits in the queue until its KV has arrived, and is computed if the load fails.
    load_mode = "prefetch"
    supported_load_modes = ("prefetch",)
    layer_done_counter = None

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: Any,
        extra_config: dict[str, Any],
        forward_stream: Any = None,
    ) -> None:
        options = Options.parse(extra_config)
        self._tenants = options.served()
        check_settings(runtime_context)
        pool = params.token_to_kv_pool_allocator.get_kvcache()
        pages = Pages.of(pool, params.page_size, params.tree_slots)
        options = replace(options, chunk_tokens=pages.chunk_tokens(options.chunk_tokens))
        self._identity, self._hooks = _of_this_process()
        model = self._identity.model(options.namespace, options.tiered)

        parallel = runtime_context.get_parallel()
        shard = parallel.attn_tp_rank, parallel.attn_tp_size
        keywords = options.for_store(params.page_size, shard, parallel.dp_rank or 0)
        store = KVStore(pages.layers, model=model, groups=pages.groups, **keywords)
        try:
            self._tenants.require_keys(OPERATION, store)
        except BaseException:
            store.close()
            raise

        self.pools = dict.fromkeys([PoolName.KV, PoolName.SWA][: len(pages.groups)], pool)
        self.forward_stream = forward_stream
        self._device = torch.get_device_module(pool.device)
        self._stream = self._device.Stream()
        self._transfers = Transfers(store, pages, keywords["chunk_tokens"], self._behind_model)
        self.prefetch_async_lookup = options.remote is not None or options.cache is not None
        self._lookups = ThreadPoolExecutor(4, "tokenferry-lookup")
        _log.info("tokenferry: shard %d of %d, %s, %s", *shard, model, options)

    def lookup(self, rid: str, transfers: list[Any]) -> list[int]:
        return self._prepare_lookup(transfers)()

    def submit_lookup(
        self, rid: str, transfers: list[Any], peer_hint: str | None = None
    ) -> Future[list[int]]:
        return self._lookups.submit(self._prepare_lookup(transfers))

    def select_prefetch_path(
        self, result: list[int], num_pages: int, prefetch_size: Any, reduce: Callable[..., None]
    ) -> tuple[int, Callable[[list[Any]], Future[bool] | None]]:
        """The longest length that every rank has leased. Every rank must reach `reduce`."""
        common = torch.zeros(num_pages + 1, dtype=torch.int)
        common[[0, *result]] = 1
        reduce(common, torch.distributed.ReduceOp.MIN)

        def submit(transfers: list[Any]) -> Future[bool] | None:
            assert isinstance(result, _Lengths)
            assert result.found is not None
            return self._transfers.load(result.found, [each.device_indices for each in transfers])

        return int(common.nonzero()[-1]), submit

    def offload(self, transfers: list[Any], session_id: str | None = None) -> bool:
        hashes, slots = self._hooks.offloaded_path()
        if (prefix := self._prefix(hashes)) is None:
            self._transfers.skip_save()
        else:
            windows = [each.device_indices for each in transfers[1:]]
            self._transfers.save(prefix, len(transfers[0].keys), [slots, *windows])
        return True

    def num_completed_offloads(self) -> int:
        return self._transfers.ended_saves()

    def pop_completed_offload(self) -> bool:
        return self._transfers.pop_save()

    def reset(self) -> None:
        """SGLang is flushing its own cache. The store keeps what it has."""
        self._transfers.finish()
        self._identity.tree_flushed()
        self._lookups.shutdown()  # SGLang expects every lookup to have ended.
        self._lookups = ThreadPoolExecutor(4, "tokenferry-lookup")

    def close(self) -> None:
        self._lookups.shutdown()
        self._transfers.close()

    def start_layer_wise_loading(self) -> int:
        """SGLang asks before every batch. -1 means that no load is under way."""
        return -1

    def _refuse_layer_wise(self, *arguments: Any, **named: Any) -> NoReturn:
        raise InvalidArgument(f'{OPERATION}: load_mode must be "prefetch"')

    load = finish_layer_wise_loading = cancel_queued_load = _refuse_layer_wise

    def _prepare_lookup(self, transfers: list[Any]) -> Callable[[], list[int]]:
        """Reads SGLang's tree at once, on the scheduler's thread."""
        held = self._hooks.matched_hashes()
        prefix = self._prefix([*held, *transfers[0].keys])
        return lambda: _Lengths(self._transfers.find(prefix, len(held)) if prefix else None)

    def _prefix(self, hashes: list[str]) -> Prefix | None:
        if (request := self._hooks.request) is None:
            return None
        # `cache_salt` itself also holds the hashes of the request's media.
        if (tenant := self._tenants.of(request._user_cache_salt)) is None:
            return None
        return Prefix(hashes, tenant, self._identity.weights(request.lora_id))

    def _behind_model(self) -> AbstractContextManager[Any]:
        """On a stream of its own, so that the scheduler's stream does not wait for the model."""
        self._stream.wait_stream(self._device.current_stream())
        if self.forward_stream is not None:
            self._stream.wait_stream(self.forward_stream)
        context: AbstractContextManager[Any] = self._device.stream(self._stream)
        return context
