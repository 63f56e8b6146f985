"""Builds any causal model of transformers tiny, and compares it with and without `StoredCache`."""

import dataclasses
import warnings

import torch
import transformers
from tiny_models import CACHE
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tokenferry import InvalidArgument
from tokenferry.integrations.transformers import StoredCache

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
CHUNK, LAYERS, VOCABULARY = 16, 4, 160

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "max_position_embeddings n_positions max_target_positions max_seq_len",
    64: "mamba_d_ssm",
    32: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim
        intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner dff d_inner dim_ff
        ffn_hidden_size intermediate_size_mlp dense_intermediate_size lru_width
        input_embedding_size output_embedding_size attention_hidden_size adapter_in_dim
        adapter_out_dim adapter_input_size shared_experts_intermediate_size""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank
        o_lora_rank index_head_dim mamba_d_head mamba_head_dim mamba_headdim mamba_chunk_size
        chunk_size index_n_heads indexer_n_heads indexer_budget""",
    12: "sliding_window attention_chunk_size window_size attention_window_size sliding_window_size",
    8: """head_dim global_head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim kv_channels dim_head
        linear_key_head_dim linear_value_head_dim linear_head_dim state_size mamba_d_state
        ssm_state_size hidden_size_per_layer_input laurel_rank index_topk swa_head_dim
        indexer_head_dim""",
    4: """num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads
        encoder_attention_heads attention_heads num_experts num_local_experts n_routed_experts
        moe_num_experts linear_num_key_heads linear_num_value_heads linear_num_heads mamba_n_heads
        mamba_num_heads rotary_dim swa_num_attention_heads swa_num_key_value_heads
        indexer_compress_ratio""",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts num_experts_per_token o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace depth indexer_kv_heads",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_SMALL |= dict.fromkeys(
    ["num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "encoder_layers"],
    LAYERS,
)
_REQUIRED = (
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "indexer_",
)
_ALWAYS = {"is_decoder": True, "is_encoder_decoder": False, "use_cache": True}

# What the rules above get wrong, by the type of a configuration.
_LOCAL = ["sliding_attention", "full_attention"] * 2
_OWN = {
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "blt_local_decoder": {"hidden_size_global": 32},
    "blt_local_encoder": {"hidden_size_global": 32, "intermediate_size": 32},
    "cohere_compass_text": {
        "layer_types": _LOCAL,
        "rope_parameters": {
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [1, 1, 2],
            },
            "full_attention": None,
        },
    },
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"] * 2,
        "head_dim": 16,
        "index_topk": 4,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.5,
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "layer_types": _LOCAL},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "sliding_window": 12, "head_dim": 16},
    "gemma3n_text": {"num_kv_shared_layers": 2, "intermediate_size": 32},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "n_layers_per_attn_res_block": 1,
    },
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "ngram_vocab_size_base": 64,
        "ple_layer_ids": [1],
        "ple_embed_dim": 32,
        "eos_token_id": 2,
    },
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "moshi": {"sliding_window": 256},  # As in the trained model, it covers all positions.
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "roc_bert": {"enable_pronunciation": False, "enable_shape": False},
    "xlstm": {"qk_dim_factor": 1.0, "num_blocks": LAYERS, "hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _options(kind, given):
    """Arguments for a tiny configuration that has a layer of each kind that the default has."""
    default = kind()
    fields = {field.name: field.default for field in dataclasses.fields(kind)}
    options = {name: value for name, value in _ALWAYS.items() if name in fields}
    for name, declared in fields.items():
        value = vars(default).get(name, declared)
        if isinstance(value, transformers.PreTrainedConfig):
            options[name] = {"model_type": value.model_type} | _options(type(value), {})
        elif (name in _SMALL and type(value) is int and value > 0) or (
            name in _SMALL and name.startswith(_REQUIRED) and value is None
        ):
            options[name] = _SMALL[name]
        elif name.endswith("_token_id") and type(value) is int and value >= VOCABULARY:
            options[name] = VOCABULARY - 1 - len(name) % 29
        elif name.endswith(("layer_types", "layers_block_type")) and isinstance(value, list):
            options[name] = ([*dict.fromkeys(value)] * LAYERS)[:LAYERS]
    return options | _OWN.get(kind.model_type, {}) | given


def build(model_type, **options):
    """Its weights are large enough for the output to depend on early tokens."""
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**_options(kind, options))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > 30e6:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-3)  # A state then fades slowly.
        elif parameter.is_floating_point() and parameter.ndim > 1:
            parameter.data.normal_(std=0.5 if "conv" in name else 0.15)
        elif parameter.is_floating_point() and not parameter.any():
            parameter.data.normal_(std=0.3)
    model.generation_config = transformers.GenerationConfig(
        do_sample=False, output_logits=True, return_dict_in_generate=True, max_new_tokens=7
    )
    return model


def tokens(seed, count):
    """Without the low ids that are special in many models, and the high ones of images."""
    return torch.randint(10, 100, (1, count), generator=torch.Generator().manual_seed(seed))


def answer(model, ids, cache=None, **options):
    """The sequence, and the logits of each new token."""
    out = model.generate(ids, **options, **({} if cache is None else {CACHE: cache}))
    return out.sequences, torch.cat(out.logits)


def error(got, expected):
    return float((got - expected).abs().max() / expected.std())


@torch.no_grad()
def chat(model, **options):
    """Restored lengths, and the largest error of the logits, over: a prompt, the next turn, that
    again, and another question on a prefix that a bare forward pass has read."""
    first, document = tokens(0, 43), tokens(1, 37)
    restored, errors = [], []
    with StoredCache(model, max_tokens=96, capacity="8MiB", chunk_tokens=CHUNK, **options) as cache:

        def ask(ids, expected):
            restored.append(cache.restore(ids))
            output, logits = answer(model, ids, cache)
            errors.append(error(logits, expected))
            cache.save(output)
            return output

        second = torch.cat([ask(first, answer(model, first)[1]), tokens(2, 19)], 1)
        expected = answer(model, second)[1]
        ask(second, expected)
        cache.restore(document)
        # RoBERTa numbers the tokens of a bare pass otherwise than generate does.
        numbers = {"position_ids": torch.arange(37)[None]} if cache._inputs.own_numbering else {}
        model(document, **cache.as_argument(model), **numbers)
        cache.save(document)
        ask(second, expected)
        question = torch.cat([document, tokens(3, 2)], 1)
        ask(question, answer(model, question)[1])
    return restored, max(errors)


RESTORED, TOLERANCE = [0, 48, 64, 32], 2e-3


@dataclasses.dataclass
class Verdict:
    model_type: str
    result: str
    """One of "served", "refused", "wrong" and "not built"."""
    detail: str


def _line(exception):
    exception = exception.__cause__ or exception
    lines = [line.strip() for line in str(exception).splitlines() if line.strip()]
    return f"{type(exception).__name__}: {lines[0].split('. ')[0] if lines else ''}"


@torch.no_grad()
def judge(model_type):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    try:
        model = build(model_type)
        ids = tokens(0, 43)
        logits = answer(model, ids, max_new_tokens=2)[1]
        other = answer(model, torch.cat([tokens(1, 40), ids[:, 40:]], 1), max_new_tokens=1)[1]
        if not error(other, logits[:1]) > 5 * TOLERANCE:
            raise ValueError("its output does not depend on the context")
    except Exception as exception:
        return Verdict(model_type, "not built", _line(exception))
    try:
        layers = StoredCache(model, max_tokens=8)._holds
        windowed = any(layer.window for layer in layers)
        for trim in (False, True)[: 1 + windowed]:
            restored, worst = chat(model, trim_windows=trim)
            if restored != RESTORED or not worst < TOLERANCE:
                return Verdict(model_type, "wrong", f"restored {restored}, error {worst:.2g}")
    except InvalidArgument as refusal:
        return Verdict(model_type, "refused", str(refusal).split(": ", 2)[-1])
    except Exception as exception:
        return Verdict(model_type, "wrong", _line(exception))
    kinds = {
        "full": any(layer.kv and not layer.window for layer in layers),
        "window": windowed,
        "state": any(layer.states for layer in layers),
        "sparse": any(layer.compressed for layer in layers),
    }
    return Verdict(model_type, "served", ", ".join(kind for kind, has in kinds.items() if has))
