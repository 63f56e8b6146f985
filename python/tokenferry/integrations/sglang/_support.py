"""Refuses, with the reason, a server whose KV the linker cannot restore."""

from typing import Any

from tokenferry.errors import InvalidArgument
from tokenferry.integrations.sglang._options import OPERATION


def check_settings(settings: Any) -> None:
    """`settings` is SGLang's `runtime_context`, which has the arguments as it has resolved them."""
    model, parallel = settings.process_model_config(), settings.get_parallel()
    memory, features = settings.get_memory(), settings.get_exec().features
    speculation = settings.get_spec().speculative_algorithm
    linker = memory.unified_cache_external_linker_config
    reasons = {
        'load_mode "layer_wise", in which SGLang aborts a request whose load has failed': (
            linker.get("load_mode") == "layer_wise"
        ),
        f"speculative decoding with {speculation}, whose draft model has KV of its own": (
            speculation not in (None, "NGRAM")
        ),
        "an encoder-decoder model, whose KV depends on the encoder's input": (
            model.is_encoder_decoder
        ),
        "a diffusion model, whose tokens attend to later ones": (
            settings.get_exec().dllm.dllm_algorithm is not None
        ),
        "context parallelism or KV cache sharding, which spread a sequence over ranks": (
            parallel.attn_cp_size > 1 or parallel.dcp_size > 1 or parallel.enable_kv_cache_sharding
        ),
        "bounded replay of windowed layers, whose KV SGLang then does not keep": (
            features.enable_encoder_swa_bounded_replay or features.enable_decoder_swa_bounded_replay
        ),
        "HiSparse, which keeps part of the KV off the device": memory.enable_hisparse,
        "unified memory, which moves pages on the device": memory.enable_unified_memory,
        "the decode side of a disaggregated pair, which gets its KV from the prefill side": (
            settings.get_disagg().disaggregation_mode == "decode"
        ),
    }
    for reason, holds in reasons.items():
        if holds:
            raise InvalidArgument(f"{OPERATION}: cannot serve {reason}")
