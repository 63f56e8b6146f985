"""A model's weights, KV and routing, from its configuration.

transformers builds the model on the meta device, so the weights are counted and not derived. What
a model caches and how it routes do not show there, so only the families below are accepted.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
import transformers

from tokenferry.errors import InvalidArgument
from tokenferry.planning.files import shown
from tokenferry.planning.model_files import first_line, read_configuration
from tokenferry.planning.quantisation import Scheme, scheme_of

MOE_FAMILIES = (
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "pangu_ultra_moe"),
    *("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_vl_moe"),
    *("gpt_oss", "llama4", "llama4_text", "mixtral", "glm4_moe", "olmoe", "minimax_m2"),
    *("granitemoe", "granitemoeshared", "granitemoehybrid"),
)
DENSE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "granite")
_ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_MOST_LAYERS = 1024
# openPangu's names for DeepSeek-V3's settings.
_PANGU = {
    "num_dense_layers": "first_k_dense_replace",
    "num_routed_experts": "n_routed_experts",
    "num_shared_experts": "n_shared_experts",
    "attention_q_lora_dim": "q_lora_rank",
    "attention_kv_lora_dim": "kv_lora_rank",
    "attention_qk_dim": "qk_nope_head_dim",
    "attention_qk_rope_dim": "qk_rope_head_dim",
    "attention_v_dim": "v_head_dim",
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# Where a configuration lacks one of these, transformers takes that of another model.
_SIZES = (
    *(*_EXPERT_COUNTS, "num_experts_per_tok", "n_group", "topk_group", "n_shared_experts"),
    *("first_k_dense_replace", "intermediate_size", "moe_intermediate_size", "vocab_size"),
    *("num_attention_heads", "num_key_value_heads", "kv_lora_rank", "q_lora_rank"),
)
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)$")


@dataclass(frozen=True)
class Cache:
    """What a sequence keeps on the device, in the model's own type."""

    token_bytes: int
    """Of the layers that keep every token."""
    windows: list[tuple[int, int]]
    """The tokens that each other attention layer keeps at most, and its bytes for one."""
    state_bytes: int

    def sequence_bytes(self, tokens: int) -> int:
        windowed = sum(min(tokens, window) * size for window, size in self.windows)
        return tokens * self.token_bytes + windowed + self.state_bytes


@dataclass
class Model:
    family: str
    element_bytes: int
    hidden: int
    cache: Cache
    quantisation: str | None = None
    parameters: int = 0
    experts: int = 0
    top_k: int = 0
    groups: int = 1
    top_groups: int = 1
    expert_layers: int = 0
    expert_bytes: int = 0
    """Of one routed expert in each layer."""
    shared_bytes: int = 0
    """Of all other weights."""
    assumed: list[str] = field(default_factory=list)


def read_cache(operation: str, name: str) -> Cache:
    table = read_configuration(operation, name)
    with _refusing(operation):
        return _cache(_configuration(table).get_text_config(), _element_bytes(table))


def read_model(operation: str, name: str, element_bytes: int | None = None) -> Model:
    table = read_configuration(operation, name)
    with _refusing(operation):
        config, scheme = _configuration(table), scheme_of(table)
        text, element = config.get_text_config(), element_bytes or _element_bytes(table)
        model = Model(table["model_type"], element, text.hidden_size, _cache(text, element))
        # Their checkpoints stack the experts, which quantisers may or may not take for Linear.
        if (
            scheme
            and not scheme.experts_only
            and model.family.startswith(("granitemoe", "gpt_oss"))
        ):
            raise ValueError(f"it is not known whether {scheme.name} covers this model's experts")
        _add_weights(model, _on_meta(config), scheme)
        if model.family == "pangu_ultra_moe" and table.get("sandwich_norm", True):
            norms = 2 * text.num_hidden_layers * text.hidden_size
            model.parameters += norms
            model.shared_bytes += norms * element
        if model.experts:
            model.top_k = text.num_experts_per_tok
            if getattr(text, "topk_method", None) != "greedy" or model.family != "deepseek_v2":
                model.groups = getattr(text, "n_group", None) or 1
                model.top_groups = getattr(text, "topk_group", None) or model.groups
    if defaults := _defaults_taken(table, text):
        model.assumed.append(
            f"transformers' defaults hold for what the configuration lacks: {', '.join(defaults)}"
        )
    if scheme is not None:
        model.quantisation = scheme.name
        model.assumed.append("only the decoder layers' matrices are quantised, and no router")
    if any(table.get(key) for key in ("num_nextn_predict_layers", "num_mtp_layers")):
        model.assumed.append("the layers for multi-token prediction are not loaded")
    return model


@contextmanager
def _refusing(operation: str) -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except ValueError as error:
        raise InvalidArgument(f"{operation}: --model: {first_line(error)}") from None
    except Exception as error:  # transformers raises all kinds for a value that it cannot use.
        raise InvalidArgument(
            f"{operation}: --model has a value with which transformers cannot build it"
            f" ({type(error).__name__}: {first_line(error)})"
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def _configuration(table: dict[str, Any]) -> Any:
    family = table.get("model_type")
    if family not in (*MOE_FAMILIES, *DENSE_FAMILIES):
        raise ValueError(
            f"the model_type {shown(family)} is not known; --hidden, --top-k and --experts describe"
            " any model's exchange"
        )
    if family == "pangu_ultra_moe":
        table = {_PANGU.get(key, key): value for key, value in table.items()}
        if missing := [own for own, usual in _PANGU.items() if usual not in table]:
            raise ValueError(f"{', '.join(missing)} must be given")
        table |= {"n_group": 1, "topk_group": 1}
    text = table.get("text_config") or table
    # transformers would fill in another model's.
    for key, most in (("hidden_size", 2**20), ("num_hidden_layers", _MOST_LAYERS)):
        if type(text.get(key)) is not int or not 1 <= text[key] <= most:
            raise ValueError(
                f"{key} must be an integer from 1 to {most}, got {shown(text.get(key))}"
            )
    family = "deepseek_v3" if family in ("kimi_k2", "pangu_ultra_moe") else family
    dropped = ("model_type", "quantization_config", "auto_map", "attn_implementation")
    kept = {key: value for key, value in table.items() if key.lstrip("_") not in dropped}
    if family not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers {transformers.__version__} lacks {family}; upgrade it")
    return transformers.CONFIG_MAPPING[family].from_dict(kept)


def _defaults_taken(table: dict[str, Any], text: Any) -> list[str]:
    given = {_PANGU.get(key, key) for key in table.get("text_config") or table}
    if not given.isdisjoint(_EXPERT_COUNTS):  # transformers takes one name for another.
        given.update(_EXPERT_COUNTS)
    taken = text.to_dict()
    if taken.get("n_group") == 1:
        given.update(("n_group", "topk_group"))
    return [f"{name} {taken[name]}" for name in _SIZES if name not in given and taken.get(name)]


def _element_bytes(table: dict[str, Any]) -> int:
    tables = (table, table.get("text_config") or {})
    names = (one.get(key) for one in tables for key in ("dtype", "torch_dtype"))
    if (name := next(filter(None, names), "bfloat16")) not in _ELEMENT_BYTES:
        raise ValueError(f"dtype must be one of {', '.join(_ELEMENT_BYTES)}, got {shown(name)}")
    return _ELEMENT_BYTES[name]


def _cache(text: Any, element: int) -> Cache:
    if text.model_type.startswith("deepseek"):
        width = text.kv_lora_rank + text.qk_rope_head_dim + getattr(text, "index_head_dim", 0)
    else:
        head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        width = 2 * (text.num_key_value_heads or text.num_attention_heads) * head
    usual = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"
    full, windows, state = 0, [], 0
    for kind in getattr(text, "layer_types", None) or [usual] * text.num_hidden_layers:
        if kind in (
            "full_attention",
            "attention",
            "indexed_attention",
            "deepseek_sparse_attention",
        ):
            full += width * element
        elif kind == "sliding_attention":
            windows.append((text.sliding_window, width * element))
        elif kind == "chunked_attention":
            windows.append((text.attention_chunk_size, width * element))
        elif kind in ("linear_attention", "mamba"):
            state += _state_bytes(text, element)
        else:
            raise ValueError(f"what a layer of the type {shown(kind)} caches is not known")
    return Cache(full, windows, state)


def _state_bytes(text: Any, element: int) -> int:
    """A convolution's last inputs, and a recurrent state in FP32."""
    if text.model_type == "granitemoehybrid":
        inner, kernel = text.mamba_n_heads * text.mamba_d_head, text.mamba_d_conv
        channels = inner + 2 * text.mamba_n_groups * text.mamba_d_state
        state = inner * text.mamba_d_state
    else:
        inner, kernel = (
            text.linear_num_value_heads * text.linear_value_head_dim,
            text.linear_conv_kernel_dim,
        )
        channels = inner + 2 * text.linear_num_key_heads * text.linear_key_head_dim
        state = inner * text.linear_key_head_dim
    return int(channels * kernel * element + state * 4)


def _on_meta(config: Any) -> torch.nn.Module:
    multimodal = config.get_text_config() is not config
    kind = (
        transformers.AutoModelForImageTextToText
        if multimodal
        else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        built: torch.nn.Module = kind.from_config(config, trust_remote_code=False)
    return built


def _add_weights(model: Model, built: Any, scheme: Scheme | None) -> None:
    linear = {id(m.weight) for m in built.modules() if isinstance(m, torch.nn.Linear)}
    shared = experts = 0.0
    layers: set[str] = set()
    unmatched = scheme.exempt.of_experts() if scheme else set()
    for name, weight in built.named_parameters():
        model.parameters += weight.numel()
        inner = re.fullmatch(r"(?:model\.|language_model\.)+(layers\.\d+\..*)", name)
        module = inner[1].removesuffix(".weight") if inner else ""
        size: float = weight.numel() * model.element_bytes
        if ".experts." in module:
            model.experts = len(weight)
            layers.add(module.partition(".experts.")[0])
            if scheme is not None and weight.dim() == 3:
                size, matched = _expert_bytes(model, module, weight, scheme)
                unmatched -= matched
            experts += size / len(weight)
            continue
        quantisable = inner and id(weight) in linear and not _ROUTER.search(module)
        if (
            scheme
            and quantisable
            and not scheme.experts_only
            and not scheme.exempt.matching(module)
        ):
            size = scheme.size(*weight.shape)
        shared += size
    # Those of the layers for multi-token prediction lie behind the last layer.
    count = built.config.get_text_config().num_hidden_layers
    if unmatched := {p for p in unmatched if not re.search(rf"mtp|layers\\?\.{count}\b", p)}:
        raise ValueError("its quantization_config exempts experts by names that match none")
    model.expert_layers = len(layers)
    model.expert_bytes, model.shared_bytes = round(experts), round(shared)


def _expert_bytes(
    model: Model, name: str, weight: torch.Tensor, scheme: Scheme
) -> tuple[float, set[str]]:
    """transformers stacks what most checkpoints keep, and name, for each expert and projection."""
    parent, _, own = name.rpartition(".")
    inner = weight[0].numel() // model.hidden
    if own == "down_proj":
        parts, shape = [("down_proj", "w2")], (model.hidden, inner)
    else:
        parts, shape = [("gate_proj", "w1"), ("up_proj", "w3")], (inner // 2, model.hidden)
    parents = {parent, parent.replace(".mlp.", ".block_sparse_moe.")}
    stacked = scheme.exempt.matching(name)
    # One expert stands for all, unless the list may tell them apart.
    looked_at = len(weight) if scheme.exempt.of_experts() else 1
    total, matched = 0.0, set(stacked)
    for expert, spellings in product(range(looked_at), parts):
        names = (f"{one}.{expert}.{spelling}" for one in parents for spelling in spellings)
        matched |= (found := stacked | scheme.exempt.matching(*names))
        total += shape[0] * shape[1] * model.element_bytes if found else scheme.size(*shape)
    return total * len(weight) / looked_at, matched
