"""Finds out what each layer of a model holds, and refuses a model that a cache cannot restore."""

import inspect
import sys
from typing import Any, NamedTuple, NoReturn

from transformers import PreTrainedModel, cache_utils

from tokenferry.errors import InvalidArgument

_CACHE_NAMES = {"cache", "past_key_values", "cache_params"}
_WINDOW_MASKS = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}
_BOOKKEEPING = {"keys", "values", "is_initialized", "record_past", "device", "dtype"}
_WINDOW = {"sliding_window", "cumulative_length", "_sliding_window_tensor"}
_COMPRESSED = {"compressed_states", "compression_tails", "compression_history"}
_RECURRENT = {
    "number_of_states",
    "conv_states",
    "recurrent_states",
    "is_conv_states_initialized",
    "is_recurrent_states_initialized",
    "has_previous_state",
    "conv_kernel_size",
    "cumulative_length_linear",
}


class Holds(NamedTuple):
    """What one layer keeps between passes. One that shares another's KV keeps nothing."""

    kv: bool
    window: int | None
    states: int
    compressed: bool


def refuse(model: PreTrainedModel | str, reason: str) -> NoReturn:
    name = model if isinstance(model, str) else type(model).__name__
    raise InvalidArgument(f"StoredCache: cannot restore {name}: {reason}")


def layers_of(model: PreTrainedModel, max_tokens: int) -> list[Holds]:
    if model.config.is_encoder_decoder:
        refuse(model, "it has an encoder")
    if not getattr(model, "_supports_default_dynamic_cache", lambda: True)():
        refuse(model, "it has a cache class of its own")
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not any(_CACHE_NAMES & inspect.signature(m.forward).parameters.keys() for m in models):
        refuse(model, "it takes no cache")
    if any(hasattr(m, "_setup_cache") for m in models):
        refuse(model, "it keeps a state outside of the cache")
    if model.config.model_type == "prophetnet":
        refuse(model, "it can read only one token at a time after a cache")
    if scans_from_zero(model) and not _defines(model, "mamba_scan_forward"):
        refuse(model, "it ignores its state when it reads several tokens")
    if setting := _bidirectional(model):
        refuse(model, f"its tokens attend to later ones ({setting})")
    try:
        stock = cache_utils.DynamicCache(config=model.config).layers
    except (AttributeError, KeyError) as error:
        refuse(model, f"its configuration does not describe the layers of a cache ({error})")
    layers = [_holds(model, layer) for layer in stock]
    if not any(layer.kv or layer.states for layer in layers):
        refuse(model, "no layer of it has a cache")
    window = min((layer.window for layer in layers if layer.window), default=max_tokens)
    if window < max_tokens and not any(map(_masks_windows, models)):
        refuse(
            model,
            f"its cache has a window that its mask lacks, so max_tokens must be at most {window}",
        )
    return layers


def scans_from_zero(model: PreTrainedModel) -> bool:
    """Mamba-1's parallel scan ignores the state. Only its token-by-token path goes on from one."""
    return _defines(model, "mamba_selective_scan")


def _defines(model: PreTrainedModel, function: str) -> bool:
    sources = {type(module).__module__ for module in model.modules()}
    return any(hasattr(sys.modules.get(source), function) for source in sources)


def _masks_windows(model: PreTrainedModel) -> bool:
    """Otherwise a token sees more in a prefill than in a decoding step."""
    source = type(model).__module__
    names = vars(sys.modules[source]) if source.startswith("transformers.models.") else None
    return names is None or not _WINDOW_MASKS.isdisjoint(names)


def _holds(model: PreTrainedModel, layer: Any) -> Holds:
    fields = set(vars(layer)) - _BOOKKEEPING
    known = [kind for kind in (_WINDOW, _COMPRESSED, _RECURRENT) if kind <= fields]
    if unknown := fields.difference(*known):
        refuse(model, f"a {type(layer).__name__} holds {', '.join(sorted(unknown))}")
    if type(layer).__module__ != cache_utils.__name__:
        refuse(model, f"a {type(layer).__name__} has rules of its own")
    if _RECURRENT in known and not hasattr(cache_utils.Cache, "get_recurrent_states_to_keep"):
        refuse(model, "a recurrent state needs a later release of transformers")
    return Holds(
        kv=isinstance(layer, cache_utils.CacheLayerMixin),
        window=getattr(layer, "sliding_window", None),
        states=getattr(layer, "number_of_states", 0),
        compressed=_COMPRESSED in known,
    )


def _bidirectional(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "is_causal", True) is False:
        return "is_causal is False"
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return "use_bidirectional_attention is set"
    # An encoder's modules say so too, where some decoders only carry the setting along.
    if any(getattr(module, "is_decoder", None) is False for module in model.modules()) and (
        getattr(config, "is_decoder", None) is False
    ):
        return "is_decoder is False"
    return None
