"""Small models with random weights."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    DeepseekV3ForCausalLM,
    GptOssForCausalLM,
    GraniteMoeForCausalLM,
    LlamaForCausalLM,
    MixtralForCausalLM,
    Qwen3MoeForCausalLM,
)

# Later releases of transformers renamed the argument, and warn of the old name.
CACHE = "cache" if "cache" in transformers.generation.utils.ALL_CACHE_NAMES else "past_key_values"

_COMMON = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_MODELS = {
    "qwen3_moe": (
        Qwen3MoeForCausalLM,
        {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16},
    ),
    "deepseek_v3": (
        DeepseekV3ForCausalLM,
        {
            "n_routed_experts": 16,
            "num_experts_per_tok": 4,
            "n_group": 4,
            "topk_group": 2,
            "moe_intermediate_size": 10,  # Too odd for the grouped product.
            "first_k_dense_replace": 1,
            "num_key_value_heads": 4,
            "q_lora_rank": 16,
            "kv_lora_rank": 16,
            "qk_nope_head_dim": 8,
            "qk_rope_head_dim": 4,
            "v_head_dim": 6,
        },
    ),
    "mixtral": (
        MixtralForCausalLM,
        {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 24},
    ),
    "gpt_oss": (
        GptOssForCausalLM,
        {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 8, "sliding_window": 16},
    ),
    "granite_moe": (GraniteMoeForCausalLM, {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "llama": (LlamaForCausalLM, {}),
}
MOE = [name for name in _MODELS if name != "llama"]


def make_model(name):
    kind, options = _MODELS[name]
    torch.manual_seed(0)
    model = kind(kind.config_class(**(_COMMON | options))).eval()
    for label, parameter in model.named_parameters():
        if label.endswith("proj_bias"):
            parameter.data.normal_()
    model.set_experts_implementation("eager")
    return model


def make_sample_model():
    """The windowed model of tests/data/stored-cache-v1. Its weights are from a formula, so that
    they are the same with any release of PyTorch or transformers."""
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3TextConfig(**(_COMMON | layers), head_dim=8, sliding_window=12)
    return _with_formula_weights(transformers.Gemma3ForCausalLM(config))


def make_hybrid_sample_model():
    """Likewise for tests/data/stored-cache-groups-v1, with a convolution's state."""
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    config = transformers.Lfm2Config(**(_COMMON | layers), block_auto_adjust_ff_dim=False)
    return _with_formula_weights(transformers.Lfm2ForCausalLM(config))


def _with_formula_weights(model):
    for name, parameter in model.named_parameters():
        steps = torch.arange(parameter.numel()) + sum(name.encode())
        parameter.data = (steps * steps % 1009 / 1009 - 0.5).view_as(parameter)
    return model.eval()


def make_tokenizer():
    """A token a byte, and one control token."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise,
        eos_token="<|end|>",
        chat_template="User: {{ messages[0].content }}<|end|>Answer:",
    )


def prompt(seed, length, device):
    return torch.randint(256, (1, length), generator=torch.Generator().manual_seed(seed)).to(device)


def greedy(model, ids, cache=None, count=6):
    """The new tokens, and the logits of each."""
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **({} if cache is None else {CACHE: cache}),
    )
    return out.sequences[0, ids.shape[1] :], torch.cat(out.logits)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
