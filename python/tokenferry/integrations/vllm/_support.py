"""Refuses, with the reason, an engine whose KV cannot be restored by token prefix."""

import os
from typing import Any

from tokenferry.errors import InvalidArgument
from tokenferry.integrations.vllm._options import OPERATION


def check_config(config: Any) -> None:
    """What a `VllmConfig` shows."""
    model, parallel = config.model_config, config.parallel_config
    reasons = {
        "a model with recurrent (Mamba or linear attention) layers, whose state is not kept by"
        " token": model.is_hybrid or model.is_attention_free,
        "an encoder-decoder model, whose KV depends on the encoder's input": (
            model.is_encoder_decoder
        ),
        "a model whose tokens attend to later ones, or whose pooling needs every token": (
            model.is_diffusion or not model.is_prefix_caching_supported
        ),
        "context parallelism, which spreads the tokens of a block over ranks": (
            parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1
        ),
        "an external launcher with several ranks, whose schedulers would see loads end in"
        " different steps": (
            parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1
        ),
        "cascade attention, which takes a block that is being saved for one that all requests"
        " share": not getattr(model, "disable_cascade_attn", True),
        "sleep mode with VLLM_ENABLE_V1_MULTIPROCESSING=0, since such an engine takes no step in"
        " which its last saves could give their blocks back": (
            model.enable_sleep_mode and os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "0"
        ),
        "HiSparse, which keeps part of the KV off the device": (
            config.attention_config.hisparse_config is not None
        ),
    }
    for reason, holds in reasons.items():
        if holds:
            raise InvalidArgument(f"{OPERATION}: cannot serve {reason}")


def check_layerwise(config: Any) -> None:
    """vLLM grants the connector's wish for piecewise graphs, and may then overrule it."""
    if config.compilation_config.cudagraph_mode.has_full_cudagraphs():
        raise InvalidArgument(
            f"{OPERATION}: cannot serve layerwise with full CUDA graphs, whose replays wait for no"
            " layer; turn off layerwise, or what needs them, such as fuse_attn_quant"
        )


def check_manager(manager: Any) -> None:
    """What vLLM's `KVCacheManager` made of the layers. Windowed layers beside full ones are fine:
    for this connector vLLM keeps all of their blocks."""
    kinds = [type(group).__name__ for group in manager.coordinator.single_type_managers]
    if kinds != ["FullAttentionManager"]:
        raise InvalidArgument(
            f"{OPERATION}: cannot serve a model whose layers drop blocks, as with a sliding window"
            f" in every layer, or need several block tables; got {', '.join(kinds) or 'no KV'}"
        )


def page_tokens(kv_cache_config: Any) -> int:
    groups = kv_cache_config.kv_cache_groups
    if len(groups) != 1:
        raise InvalidArgument(
            f"{OPERATION}: cannot serve a model whose layers need {len(groups)} block tables"
        )
    # vLLM has kept it on the group, and on the group's spec.
    return int(getattr(groups[0], "kv_cache_spec", groups[0]).block_size)
