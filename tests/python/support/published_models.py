"""Tiny checkpoints in the forms in which MoE models are published, and stand-ins for the GPU
kernels that transformers fetches for the quantised ones."""

import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import _COMMON, make_model, make_tokenizer
from transformers.integrations import finegrained_fp8, hub_kernels, mxfp4
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

BLOCK = 8

# A model's own code. Like Pangu Pro MoE's, its block routes inline and loops over a ModuleList.
LISTED_CODE = """
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP


class ListedConfig(LlamaConfig):
    model_type = "listed"


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate = nn.Linear(config.hidden_size, 4, bias=False)
        self.experts = nn.ModuleList(LlamaMLP(config) for _ in range(4))
        self.shared_experts = LlamaMLP(config)

    def forward(self, hidden_states):
        x = hidden_states.flatten(0, -2)
        weights, ids = self.gate(x).sigmoid().topk(2)
        out = self.shared_experts(x)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(ids == index)
            out = out.index_add(0, tokens, expert(x[tokens]) * weights[tokens, slots, None])
        return out.view_as(hidden_states)


class ListedForCausalLM(LlamaForCausalLM):
    config_class = ListedConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers[1:]:
            layer.mlp = Block(config)
        self.post_init()
"""


def with_one_listed_expert(mlp_bias=False):
    """Once it is spread, only rank 0 has an expert."""
    scope, model = {"__name__": __name__}, make_model("llama")
    code = LISTED_CODE.replace("range(4)", "range(1)").replace("size, 4,", "size, 1,")
    exec(code.replace("topk(2)", "topk(1)"), scope)
    model.config.mlp_bias = mlp_bias
    model.model.layers[1].mlp = scope["Block"](model.config)
    return model


def read_tensors(folder):
    return {k: t for file in Path(folder).glob("*.safetensors") for k, t in load_file(file).items()}


def _amend(folder, tensors, **config):
    for file in folder.glob("*.safetensors*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))


def write_listed(folder):
    make_model("llama").save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    tensors = {}
    for key, tensor in read_tensors(folder).items():
        if ".mlp." not in key or ".layers.0." in key:
            tensors[key] = tensor
            continue
        for part in ("shared_experts", *(f"experts.{index}" for index in range(4))):
            tensors[key.replace(".mlp.", f".mlp.{part}.")] = torch.randn_like(tensor) / 5
        tensors[key.partition(".mlp.")[0] + ".mlp.gate.weight"] = torch.randn(4, 32)
    (folder / "modeling_listed.py").write_text(LISTED_CODE)
    classes = {
        "AutoConfig": "modeling_listed.ListedConfig",
        "AutoModelForCausalLM": "modeling_listed.ListedForCausalLM",
    }
    _amend(folder, tensors, model_type="listed", auto_map=classes)


def write_llama4(folder):
    torch.manual_seed(0)
    config = transformers.Llama4TextConfig(
        **_COMMON, intermediate_size_mlp=48, head_dim=8, num_local_experts=4, num_experts_per_tok=2
    )
    transformers.Llama4ForCausalLM(config).save_pretrained(folder)


def write_fp8(folder):
    """As DeepSeek-V3's and Qwen3's: a `weight_scale_inv` beside each projection's weight."""
    make_model("qwen3_moe").save_pretrained(folder)
    tensors = read_tensors(folder)
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        blocks = tensors[key].unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[key] = (blocks / scales).reshape_as(tensors[key]).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    quantisation = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    _amend(folder, tensors, quantization_config=quantisation)


def write_mxfp4(folder):
    """As gpt-oss's: 16 bytes and one exponent for each 32 weights, all experts in one tensor."""
    config = make_model("gpt_oss").config
    config.intermediate_size = 64
    transformers.GptOssForCausalLM(config).save_pretrained(folder)
    tensors = read_tensors(folder)
    for key in [key for key in tensors if ".experts." in key]:
        if key.endswith("_bias"):
            tensors[key] = torch.randn_like(tensors[key])
            continue
        experts, inputs, outputs = tensors.pop(key).shape
        shape = (experts, outputs, inputs // 32)
        tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(121, 124, shape, dtype=torch.uint8)
    _amend(folder, tensors, quantization_config={"quant_method": "mxfp4"})


def _fp8_matmul(x, weight, scales, block, dtype, activation_scale=None):
    assert weight.dtype == torch.float8_e4m3fn
    return x @ (weight.float() * torch.kron(scales, torch.ones(*block))).T.to(dtype)


def _fp8_grouped_matmul(x, weight, scales, offsets, tokens_per_expert, block_size):
    parts = zip(x.split(tokens_per_expert.long().tolist()), weight, scales, strict=True)
    return torch.cat([_fp8_matmul(*part, block_size, x.dtype) for part in parts])


def _triton_tensor(data, dtype=None):
    layout = SimpleNamespace(unswizzle_data=lambda data: data)
    return SimpleNamespace(storage=SimpleNamespace(data=data, layout=layout))


@contextmanager
def kernel_stand_ins():
    """Without a GPU and these kernels, transformers dequantises while it loads."""
    fp8 = finegrained_fp8.FineGrainedFP8(_fp8_matmul, None, _fp8_grouped_matmul)
    layout = SimpleNamespace(
        StridedLayout=None, make_default_matmul_mxfp4_w_layout=lambda mx_axis: (None, {})
    )
    triton = SimpleNamespace(
        tensor=SimpleNamespace(
            FP4=None, wrap_torch_tensor=_triton_tensor, convert_layout=lambda tensor, _: tensor
        ),
        tensor_details=SimpleNamespace(layout=layout),
        matmul_ogs=SimpleNamespace(PrecisionConfig=SimpleNamespace, FlexCtx=dict, InFlexData=dict),
    )
    with (
        patch.object(FineGrainedFP8HfQuantizer, "validate_environment"),
        patch.object(Mxfp4HfQuantizer, "validate_environment"),
        patch.object(finegrained_fp8, "_FINEGRAINED_FP8", fp8),
        patch.object(hub_kernels, "get_kernel", return_value=triton),
        patch.object(mxfp4, "get_current_accelerator", return_value=None),
    ):
        yield
