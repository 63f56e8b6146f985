"""The class that vLLM calls. It turns each call into one on the scheduler's or worker's logic."""

import logging
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import vllm
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.v1.engine import utils as engine_utils

from tokenferry._observe.environment import close_in_worker
from tokenferry.integrations.vllm import _logs, _patches, _support
from tokenferry.integrations.vllm._checkpoints import Retention
from tokenferry.integrations.vllm._identity import identity, require_known_weights
from tokenferry.integrations.vllm._kv_events import to_vllm
from tokenferry.integrations.vllm._layout import Layout
from tokenferry.integrations.vllm._messages import Plan, Report
from tokenferry.integrations.vllm._metrics import Metrics, Stats
from tokenferry.integrations.vllm._options import Options
from tokenferry.integrations.vllm._pages import Caches, Pages
from tokenferry.integrations.vllm._scheduler import Scheduler, Setting
from tokenferry.integrations.vllm._scopes import Scopes
from tokenferry.integrations.vllm._worker import Role, Worker

_log = logging.getLogger("vllm.tokenferry")  # Under vLLM's logger, to share its format and level.

# vLLM builds its workers first, and a single one in the scheduler's own process.
_workers: weakref.WeakValueDictionary[tuple[object, ...], Worker] = weakref.WeakValueDictionary()

# The process that starts and stops the engines makes no connector, but it imports this module.
_patches.allow_time_to_exit(engine_utils)
# `MultiConnector` finds the class that reads a connector's figures by its registered name alone.
with suppress(ValueError):  # A plug-in has registered it already.
    KVConnectorFactory.register_connector("TokenferryConnector", __name__, "TokenferryConnector")


@dataclass
class _PlanMetadata(KVConnectorMetadata):
    plan: Plan | None


@dataclass
class _ReportMetadata(KVConnectorWorkerMetadata):
    report: Report

    def aggregate(self, other: "_ReportMetadata") -> "_ReportMetadata":
        return _ReportMetadata(self.report + other.report)


class TokenferryConnector(KVConnectorBase_V1, SupportsHMA):
    """Keeps vLLM's KV cache in a `KVStore`. vLLM makes one for its scheduler and one a worker."""

    _scheduler: Scheduler
    _worker: Worker

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _logs.share_vllms_log()
        _support.check_config(vllm_config)
        transfer = self._kv_transfer_config
        self._options = Options.parse(transfer.kv_connector_extra_config)
        self._layout = Layout.of(kv_cache_config)
        # `MultiConnector` may give one engine several of these.
        self._key = transfer.engine_id, transfer.kv_role, self._options
        self._nested = _patches.called_by(MultiConnector)
        if self._layout.recurrent:
            if self._options.layerwise:
                _log.info("tokenferry: layerwise is off, since the model has recurrent layers")
            self._options = self._options.for_recurrent(self._layout.block_tokens)
        if self._options.layerwise:
            _support.check_layerwise(vllm_config)
        self._chunk_tokens = self._options.chunk(self._layout.block_tokens)
        self._layout.check_chunk(self._chunk_tokens)
        # The scheduler reads this once it has made the connector. A cache must not fail requests.
        transfer.kv_load_failure_policy = "recompute"
        outer = get_current_vllm_config_or_none()  # vLLM sets it while it builds a worker.
        if outer is not None and transfer.is_kv_consumer and not self._options.layerwise:
            _support.check_failure_policy(outer.kv_transfer_config)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> None:
        """Any layout will do. This is vLLM's first call, so refusals come before its own."""
        _support.check_config(vllm_config)

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return Options.parse(extra_config).layerwise

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **keywords: Any) -> Metrics:
        return Metrics(*arguments, **keywords)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return not self._options.layerwise

    # The scheduler's side.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._layout.check(kv_cache_manager)
        config, transfer = self._vllm_config, self._kv_transfer_config
        parallel = config.parallel_config
        if self._options.kv_events:
            sizes = kv_cache_manager.block_pool.hash_block_size, self._layout.block_tokens
            _support.check_events(config, self._layout.simple, *sizes)
        lazy_states = getattr(config.cache_config, "use_replayssm", False)
        setting = Setting(
            self._layout,
            self._chunk_tokens,
            workers=parallel.world_size,
            loads=transfer.is_kv_consumer,
            saves=transfer.is_kv_producer,
            layerwise=self._options.layerwise,
            retention=Retention(
                self._kv_cache_config.prefix_cache_retention_interval,
                exact_steps=config.speculative_config is None and not lazy_states,
            ),
            options=self._options,
            one_host=parallel.nnodes == 1 and parallel.distributed_executor_backend != "ray",
            nested=self._nested,
        )
        # With both of its caches off, vLLM numbers images in place of hashing them.
        media = config.model_config.multimodal_config
        hashed = config.cache_config.enable_prefix_caching or (
            media and media.mm_processor_cache_gb
        )
        worker = _workers.get(self._key)
        direct = worker.find if worker is not None and setting.workers == 1 else None
        self._scheduler = Scheduler(setting, kv_cache_manager, Scopes(bool(hashed)), direct)
        _patches.wrap_reset(kv_cache_manager, self._scheduler.reset_own)
        if self._options.layerwise:
            _patches.recover_by_preemption(kv_cache_manager, self._scheduler.recover)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler.may_wait(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        return self._scheduler.match(request, num_computed_tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        from vllm.v1.metrics.cache_hit_source import CacheHitSource  # Only where this is called.

        names = {"pool": CacheHitSource.HOST, "disk": CacheHitSource.DISK}
        return {
            names.get(tier or "", CacheHitSource.EXTERNAL_UNSPECIFIED): tokens
            for tier, tokens in self._scheduler.sources(request, num_external_tokens).items()
        }

    def build_connector_meta(self, scheduler_output: Any) -> _PlanMetadata:
        offers = scheduler_output.kv_connector_block_state.boundary_state_offloads
        plan = self._scheduler.plan(scheduler_output.num_scheduled_tokens, offers)
        return _PlanMetadata(plan or None)

    def update_connector_output(self, connector_output: Any) -> None:
        if (metadata := connector_output.kv_connector_worker_meta) is not None:
            self._scheduler.update(metadata.report)

    def get_kv_connector_stats(self) -> Stats | None:
        """vLLM asks the workers too, but their figures come with their reports."""
        data = self._scheduler.figures.take() if hasattr(self, "_scheduler") else None
        return Stats(data) if data else None

    def take_events(self) -> list[Any]:
        events = [] if self._scheduler.events is None else self._scheduler.events.take()
        return [to_vllm(event, self._layout.block_tokens) for event in events]

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.finish(request)

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished(request, block_ids[0])

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.hurry()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.busy

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # A worker's side.

    def register_kv_caches(self, kv_caches: Caches) -> None:
        _support.check_layers(self._vllm_config, PrefillPrefixLMAttention)
        pages = Pages(kv_caches, self._kv_cache_config.num_blocks, self._layout)
        if hasattr(self, "_worker"):
            self._worker.rebind(pages)
            return
        if self._options.tiered and not self._options.namespace:
            require_known_weights(self._vllm_config)
        labels = [vllm.__version__, self._options.namespace]
        model = identity(self._vllm_config, pages.index, labels, self._layout.recurrent)
        role = self._find_role()
        self._worker = Worker(pages, model, self._options, role)
        _workers[self._key] = self._worker
        if role.stores:
            _log.info("tokenferry: shard %d of %d, %s, %s", *role.shard, model, self._options)
            _log.info("tokenferry: %s", self._worker.start_up_line())

    def unregister_kv_caches(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.leave_pages()

    def bind_connector_metadata(self, connector_metadata: _PlanMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        if connector_metadata.plan is not None:
            self._worker.begin(connector_metadata.plan)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads start when the metadata is bound; this call may come after the forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        self._worker.wait_layer(layer_name)

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """A step's KV is saved whole, beside the next step."""

    def wait_for_save(self) -> None:
        """The scheduler holds the blocks until the save is reported."""

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        return None, self.get_transfer_results(finished_req_ids).finished_recving

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        ready, failed = self._worker.ready()
        return KVConnectorTransferResults(finished_recving=ready, failed_recving=failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.damaged()

    def build_connector_worker_meta(self) -> _ReportMetadata | None:
        report = self._worker.report()
        return _ReportMetadata(report) if report else None

    def shutdown(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.close()
            if not any(worker.store for worker in _workers.values()):
                close_in_worker()
        if hasattr(self, "_scheduler"):
            self._scheduler.close()

    def _find_role(self) -> Role:
        tensor, stage = get_tp_group(), get_pp_group()
        engine = self._vllm_config.parallel_config.data_parallel_index
        if 1 < tensor.world_size == self._kv_cache_config.kv_tp_replicas:
            shard = stage.rank_in_group, stage.world_size
            return Role(shard, engine, tensor.broadcast, stores=tensor.rank_in_group == 0)
        index = stage.rank_in_group * tensor.world_size + tensor.rank_in_group
        return Role((index, stage.world_size * tensor.world_size), engine)
