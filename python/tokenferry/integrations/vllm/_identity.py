"""Names everything about an engine that decides the bytes of its KV."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from tokenferry.errors import InvalidArgument
from tokenferry.integrations._weights import (
    cached_folder,
    fingerprint,
    public_settings,
    weight_files,
)
from tokenferry.integrations.vllm._options import OPERATION


def identity(
    config: Any, layer_names: Iterable[str], labels: Iterable[str], recurrent: bool = False
) -> str:
    """The store's `model`, from a `VllmConfig`. It holds no path, so machines can share KV."""
    cache = config.cache_config
    drafts = config.speculative_config and config.speculative_config.draft_model_config
    layers = config.compilation_config.static_forward_context
    facts: dict[str, Any] = {
        "labels": list(labels),
        "model": _model(config.model_config),
        "random weights": config.load_config.load_format == "dummy" and config.model_config.seed,
        "drafts": _model(drafts) if drafts and drafts is not config.model_config else None,
        "KV": [cache.cache_dtype, cache.kv_cache_dtype_skip_layers, cache.kv_cache_layout],
        # Back ends, and the CPU's instruction sets, order the inside of a page in their own ways.
        "layers": {
            name: [layers[name].get_attn_backend().get_name(), getattr(layers[name], "isa", None)]
            for name in layer_names
        },
    }
    if recurrent:
        # A state reaches the store as bytes, so its layout says nothing of shapes and types.
        facts["states"] = {
            name: [layers[name].get_state_shape(), layers[name].get_state_dtype()]
            for name in facts["layers"]
            if hasattr(layers[name], "get_state_shape")
        }
        device = config.device_config.device_type
        facts["kernels"] = [device, device == "cpu" and torch.backends.cpu.get_cpu_capability()]
    return "vllm-" + hashlib.sha256(_text(facts).encode()).hexdigest()


def require_known_weights(config: Any) -> None:
    """For KV that outlives the engine, where the user has given no namespace."""
    if config.load_config.load_format != "dummy" and _version(config.model_config) is None:
        raise InvalidArgument(
            f"{OPERATION}: these weights are neither a folder nor a commit of the Hub, so a cache,"
            " disk or remote tier needs namespace, which must change whenever they do"
        )


def _model(model: Any) -> dict[str, Any]:
    settings = _text(public_settings(model.hf_config.to_dict()))  # With --hf-overrides applied.
    media = model.multimodal_config
    return {
        "weights": _weights(model),
        "settings": settings,
        "code": [model.code_revision, model.model_impl, model.disable_sliding_window],
        "types": [model.dtype, model.quantization, model.quantization_config],
        # These kinds of RoPE choose their frequencies by the longest context.
        "length": any(kind in settings for kind in ('"longrope"', '"dynamic"', '"su"'))
        and model.max_model_len,
        "media": media and [media.mm_processor_kwargs, media.video_pruning_rate],
    }


def _weights(model: Any) -> list[str | None]:
    return _version(model) or [model.model_weights or model.model, model.revision]


def _version(model: Any) -> list[str | None] | None:
    """None if nothing shows when the weights change."""
    name = model.model_weights or model.model
    if Path(name).exists() and (files := weight_files(Path(name))):
        return [fingerprint(files)]
    if commit := getattr(model.revision, "resolved", None):
        return [name, commit]
    folder = cached_folder(name, "config.json", model.revision)
    return [name, folder.name] if folder else None


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)
