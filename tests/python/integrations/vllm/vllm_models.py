"""Folders of small models with random weights, in shapes that vLLM's CPU kernels run."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

IMAGE_TOKENS = 256
_VOCABULARY = 320
_TEXT = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": 257,
    "pad_token_id": None,
}
_TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<image>' }}{% endfor %}{% endfor %}"
)


def _tokenizer():
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<image>", "<end>"]
    symbols += [f"<{number}>" for number in range(len(symbols), _VOCABULARY)]
    tokenizer = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<end>",
        extra_special_tokens={"image_token": "<image>"},
    )


def _write(folder, kind, **settings):
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings))
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # Or a recurrent state would fade within a few tokens.
            weight.data.fill_(-6)
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


def llama(folder):
    return _write(folder, transformers.LlamaForCausalLM, **_TEXT)


def mla(folder, **changes):
    settings = _TEXT | {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "q_lora_rank": 32,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    }
    return _write(folder, transformers.DeepseekV3ForCausalLM, **settings | changes)


def qwen3_moe(folder, **changes):
    """Its experts do not divide evenly among 2 or 4 ranks."""
    settings = _TEXT | {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
    return _write(folder, transformers.Qwen3MoeForCausalLM, **settings | changes)


def pangu_ultra(folder):
    """transformers has no openPangu-Ultra. It is DeepSeek-V3 with two more norms in a layer."""
    experts = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 3}
    experts |= {"moe_intermediate_size": 64, "n_group": 1, "topk_group": 1}
    mla(folder, **experts, num_hidden_layers=3, first_k_dense_replace=1)
    weights = load_file(folder / "model.safetensors")
    weights = {name: w.clone() for name, w in weights.items() if "e_score_corr" not in name}
    for layer in range(3):
        for norm in ("pre_mlp_layernorm", "post_mlp_layernorm"):
            weights[f"model.layers.{layer}.{norm}.weight"] = torch.ones(_TEXT["hidden_size"])
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {
        "architectures": ["PanguUltraMoEForCausalLM"],
        "model_type": "pangu_ultra_moe",
        "auto_map": {"AutoConfig": "pangu.PanguConfig"},
        "sandwich_norm": True,
        "num_nextn_predict_layers": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "pangu.py").write_text(
        "from transformers import PreTrainedConfig\n"
        "class PanguConfig(PreTrainedConfig):\n    model_type = 'pangu_ultra_moe'\n"
    )
    return folder


def gemma(folder, window=192, length=2048):
    """Five windowed layers to one full layer."""
    layers = {"layer_types": ["sliding_attention"] * 5 + ["full_attention"], "num_hidden_layers": 6}
    settings = _TEXT | layers | {"sliding_window": window, "max_position_embeddings": length}
    return _write(folder, transformers.Gemma3ForCausalLM, **settings, head_dim=32)


def gpt_oss(folder):
    settings = _TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64}
    return _write(folder, transformers.GptOssForCausalLM, **settings, sliding_window=128)


def llama4(folder):
    """Its first layer attends within runs of 768 tokens."""
    settings = _TEXT | {"attention_chunk_size": 768, "no_rope_layers": [1, 0], "moe_layers": []}
    settings |= {"head_dim": 32, "intermediate_size_mlp": 128, "interleave_moe_layer_step": 0}
    return _write(folder, transformers.Llama4ForCausalLM, **settings)


def gated_delta_net(folder, **changes):
    settings = _TEXT | {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 64,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    }
    return _write(folder, transformers.Qwen3_5ForCausalLM, **settings | changes)


def mamba2(folder):
    settings = _TEXT | {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 128,
        "mamba_n_heads": 4,
        "mamba_d_head": 64,
        "mamba_d_state": 32,
        "mamba_chunk_size": 128,
    }
    return _write(folder, transformers.GraniteMoeHybridForCausalLM, **settings)


def llava(folder):
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 64, "patch_size": 4}
    _write(
        folder,
        transformers.LlavaForConditionalGeneration,
        text_config=transformers.LlamaConfig(**_TEXT),
        vision_config=transformers.CLIPVisionConfig(**vision),
        image_token_index=256,
        image_seq_length=IMAGE_TOKENS,
    )
    # vLLM expects the names in published checkpoints, which newer transformers shortens.
    weights = {
        re.sub(
            r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name
        ): tensor.clone()
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(weights, folder / "model.safetensors")
    images = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 64}}
    processor = {
        "processor_class": "LlavaProcessor",
        "image_processor": images | {"crop_size": {"height": 64, "width": 64}},
        "patch_size": 4,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    }
    (folder / "processor_config.json").write_text(json.dumps(processor))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return folder


def adapter(folder, seed):
    """A LoRA for `llama`, on its keys and values."""
    random = torch.Generator().manual_seed(seed)
    targets = ["k_proj", "v_proj"]
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{target}.lora_{half}.weight": 0.1
        * torch.randn(shape, generator=random)
        for layer in range(_TEXT["num_hidden_layers"])
        for target in targets
        for half, shape in (("A", (8, 128)), ("B", (64, 8)))
    }
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
