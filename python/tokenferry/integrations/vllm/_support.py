"""Refuses, with the reason, an engine whose KV cannot be restored by token prefix."""

import os
from typing import Any

from tokenferry.errors import InvalidArgument
from tokenferry.integrations.vllm._options import OPERATION


def check_config(config: Any) -> None:
    """What a `VllmConfig` shows."""
    model, parallel = config.model_config, config.parallel_config
    # vLLM caches the prefixes of a model without attention only if asked to.
    recurrent = model.is_attention_free and model.pooler_config is None
    reasons = {
        "an encoder-decoder model, whose KV depends on the encoder's input": (
            model.is_encoder_decoder
        ),
        "a model whose tokens attend to later ones, or whose pooling needs every token": (
            model.is_diffusion or not (model.is_prefix_caching_supported or recurrent)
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


def check_events(config: Any, simple: bool, hash_tokens: int, block_tokens: int) -> None:
    if not getattr(config.kv_events_config, "enable_kv_cache_events", False):
        raise InvalidArgument(
            f"{OPERATION}: kv_events needs vLLM's --kv-events-config with enable_kv_cache_events"
        )
    if not simple or hash_tokens != block_tokens:
        raise InvalidArgument(
            f"{OPERATION}: kv_events needs a model with one block table that keeps every token, and"
            " one hash for each block"
        )


def check_layers(config: Any, bidirectional: type) -> None:
    """After 0.32, a layer's specification no longer says that it attends to the whole prompt."""
    for name, layer in config.compilation_config.static_forward_context.items():
        if isinstance(layer, bidirectional):
            raise InvalidArgument(
                f"{OPERATION}: cannot serve {name}, whose tokens attend to later ones"
            )


def check_failure_policy(outer: Any) -> None:
    """Under `MultiConnector` vLLM reads the policy of the `outer` `KVTransferConfig`, which also
    governs the other connectors, and so is not this one's to change."""
    if outer.kv_load_failure_policy != "recompute":
        raise InvalidArgument(
            f"{OPERATION}: under {outer.kv_connector}, a failed load would fail its request; add"
            ' "kv_load_failure_policy": "recompute" to the outer --kv-transfer-config'
        )
