"""`tokenferry plan --model`, against published sizes, real checkpoints and real caches."""

import json

import pytest
import torch
from in_process import answer

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file  # noqa: E402

from tokenferry.planning import models  # noqa: E402

GIB = 2**30
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
PANGU = {
    "model_type": "pangu_ultra_moe",
    "auto_map": {"AutoConfig": "configuration_openpangu_moe.PanguUltraMoEConfig"},
    **{"hidden_size": 7680, "num_hidden_layers": 61, "num_dense_layers": 3, "vocab_size": 153600},
    **{"intermediate_size": 18432, "moe_intermediate_size": 2048, "num_experts_per_tok": 8},
    **{"num_routed_experts": 256, "num_shared_experts": 1, "sandwich_norm": True},
    **{"num_attention_heads": 128, "num_key_value_heads": 128, "attention_v_dim": 128},
    **{"attention_q_lora_dim": 1536, "attention_kv_lora_dim": 512, "attention_qk_dim": 128},
    **{"attention_qk_rope_dim": 64, "num_mtp_layers": 1, "torch_dtype": "bfloat16"},
}
TINY = {
    **{"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 4},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2},
    **{"pad_token_id": None, "bos_token_id": None, "eos_token_id": None},
}
MLA = {"num_key_value_heads": 4, "n_routed_experts": 8, "n_group": 4, "topk_group": 2}
MLA |= {"first_k_dense_replace": 1, "moe_intermediate_size": 32, "q_lora_rank": 16}
MLA |= {"kv_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
QWEN = {"num_experts": 8, "moe_intermediate_size": 32, "head_dim": 32}
LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
LINEAR |= {"linear_num_value_heads": 4, "shared_expert_intermediate_size": 32}
LOCAL = {"num_local_experts": 8}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
FAMILIES = {
    "deepseek_v2": MLA | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": MLA,
    "deepseek_v32": MLA | {"index_head_dim": 16, "index_n_heads": 2, "index_topk": 8},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": QWEN | {"mlp_only_layers": [1]},
    "qwen3_next": QWEN | LINEAR,
    "qwen3_5_moe_text": QWEN | LINEAR,
    "gpt_oss": LOCAL | {"head_dim": 32, "sliding_window": 8},
    "llama4_text": LOCAL | {"attention_chunk_size": 8, "interleave_moe_layer_step": 2},
    "mixtral": LOCAL | {"sliding_window": 8},
    "glm4_moe": {"n_routed_experts": 8, "moe_intermediate_size": 32, "head_dim": 32},
    "olmoe": {"num_experts": 8},
    "minimax_m2": LOCAL | {"head_dim": 32},
    "granitemoe": LOCAL | {"tie_word_embeddings": True},
    "granitemoeshared": LOCAL | {"shared_intermediate_size": 32},
    "granitemoehybrid": LOCAL | MAMBA | {"layer_types": ["mamba", "attention"] * 2},
}


def usual(family, **changes):
    """transformers' defaults are those of the family's best-known model."""
    return transformers.AutoConfig.for_model(family, **changes).to_dict()


@pytest.fixture
def plan(tmp_path):
    def run(table, *options):
        text = table if isinstance(table, str) else json.dumps(table)
        (tmp_path / "config.json").write_text(text)
        return answer("plan", "--model", tmp_path, "--platform", "h800", *options)

    return run


def total_bytes(report):
    model = report["model"]
    return model["shared_bytes"] + model["experts"] * model["expert_bytes"]


def test_deepseek_v3_by_rank_count(plan):
    table = usual("deepseek_v3") | {"quantization_config": FP8}
    report = plan(table, "--json", "--wire-dtype", "fp8")
    model, plans = report["model"], {plan["ranks"]: plan for plan in report["plans"]}
    assert (round(model["parameters"] / 1e9), model["kv_token_bytes"]) == (671, 70272)
    expert = 58 * 3 * (7168 * 2048 + 56 * 16 * 4)
    assert (model["expert_layers"], model["expert_bytes"]) == (58, expert)
    assert plans[16]["weight_bytes"] - plans[32]["weight_bytes"] == 8 * expert
    assert [ranks for ranks, plan in plans.items() if plan["fits"]] == [16, 32, 64, 128, 256]
    room = 72 * GIB - plans[64]["weight_bytes"] - 2 * 4096 * 8 * 7168 * 2
    assert plans[64]["sequences"] == room // (32768 * 70272)
    by_hand = "plan --platform h800 --ranks 64 --groups 8 --top-groups 4 --wire-dtype fp8 --json"
    by_hand = answer(*by_hand.split())
    assert plans[64].items() >= by_hand.items()
    relay = by_hand["candidates"][1]
    assert plans[64]["step_us"] == pytest.approx(58 * (relay["dispatch_us"] + relay["combine_us"]))


@pytest.mark.parametrize(
    ("table", "billions", "token_bytes"),
    [
        (lambda: PANGU, 718, 70272),
        (lambda: usual("qwen3_moe", num_hidden_layers=48, head_dim=128), 30.5, 98304),
        (lambda: usual("qwen3_next"), 80, 24576),
        (lambda: usual("qwen3_5_moe"), 35, 20480),
        (lambda: usual("gpt_oss"), 117, 36864),
        (lambda: usual("llama4"), 109, 49152),
        (lambda: usual("mixtral"), 46.7, 131072),
    ],
    ids=["openPangu", "Qwen3", "Qwen3-Next", "Qwen3.5", "gpt-oss", "Llama 4", "Mixtral"],
)
def test_published_sizes(plan, table, billions, token_bytes):
    model = plan(table(), "--ranks", 8, "--json")["model"]
    assert model["parameters"] / 1e9 == pytest.approx(billions, rel=0.01)
    assert model["kv_token_bytes"] == token_bytes


def cached_bytes(cache):
    def of(value):
        if isinstance(value, torch.Tensor):
            return value.numel() * value.element_size() * value.is_floating_point()
        parts = value.values() if isinstance(value, dict) else value
        return sum(map(of, parts)) if isinstance(value, dict | list | tuple) else 0

    return sum(of(vars(layer)) for layer in cache.layers)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_real_checkpoint_and_cache_have_these_sizes(tmp_path, family):
    config = transformers.AutoConfig.for_model(family, **TINY | FAMILIES[family])
    real = transformers.AutoModelForCausalLM.from_config(config).eval()
    real.save_pretrained(tmp_path)
    model = models.read_model("plan", str(tmp_path))
    assert (model.parameters, model.experts, model.top_k) == (real.num_parameters(), 8, 2)
    assert (model.groups, model.top_groups) == ((4, 2) if "deepseek" in family else (1, 1))
    saved = load_file(tmp_path / "model.safetensors")
    stored = sum(t.nbytes for name, t in saved.items() if "e_score" not in name)
    assert model.shared_bytes + 8 * model.expert_bytes == stored
    with torch.no_grad():
        cache = real(torch.zeros(1, 24, dtype=torch.long), use_cache=True).past_key_values
    # Between steps, transformers keeps a window without the place of the next token.
    next_token = sum(size for _, size in model.cache.windows)
    assert model.cache.sequence_bytes(24) - next_token == cached_bytes(cache)


def compressed(ignore=(), **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}, "ignore": ignore}


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
SMALL = TINY | QWEN | {"model_type": "qwen3_moe", "hidden_size": 256, "moe_intermediate_size": 256}
MATRIX = 256 * 256


@pytest.mark.parametrize(
    ("scheme", "size"),
    [
        (FP8, MATRIX + 4 * 4),
        ({"quant_method": "fp8"}, MATRIX + 4),
        ({"quant_method": "mxfp4"}, MATRIX * 17 // 32),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, MATRIX // 2 + 512 * 2 + 256),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, MATRIX + 256 * (2 + 1 + 4)),
        (compressed(**INT4), MATRIX // 2 + 512 * 2),
        (compressed(num_bits=8, type="float", strategy="channel"), MATRIX + 256 * 2),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, MATRIX * 9 // 16),
        ({"producer": {"name": "modelopt"}, "quant_algo": "FP8"}, MATRIX + 4),
    ],
)
def test_quantised_matrices_count_their_scales(plan, scheme, size):
    model = plan(SMALL | {"quantization_config": scheme}, "--json")["model"]
    assert model["expert_bytes"] == 4 * 3 * size


def test_gpt_oss_fits_one_gpu_in_mxfp4(plan):
    exempt = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    scheme = {"quant_method": "mxfp4", "modules_to_not_convert": exempt}
    report = plan(usual("gpt_oss") | {"quantization_config": scheme}, "--json")
    assert total_bytes(report) / GIB == pytest.approx(60.8, abs=0.1)  # Its model card's figure.
    assert report["plans"][0]["fits"]


@pytest.mark.parametrize(
    ("ignore", "experts", "attention"),
    [
        (["lm_head", "re:.*mlp.gate$", "model.layers.4.mlp.experts.0.up_proj"], 0, 0),
        (["re:.*self_attn"], 0, 4),
        (["re:model.layers.0.*"], 24, 1),
        ([f"model.layers.1.mlp.experts.{n}.down_proj" for n in (3, 5)], 2, 0),
    ],
)
def test_exempt_modules_keep_their_size(plan, ignore, experts, attention):
    sizes = [
        total_bytes(plan(SMALL | {"quantization_config": compressed(names, **INT4)}, "--json"))
        for names in ([], ignore)
    ]
    weights = experts * MATRIX + attention * 256 * (128 + 64 + 64 + 128)
    assert sizes[1] - sizes[0] == weights * (2 - 1 / 2 - 2 / 128)


def test_a_quantiser_may_describe_itself_beside_the_configuration(plan, tmp_path):
    (tmp_path / "quant_model_description.json").write_text("{}")
    assert "got 'ascend'" in plan(SMALL)
    described = {"quantization": {"quant_algo": "FP8", "exclude_modules": ["model.layers.0*"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(described))
    assert plan(SMALL, "--json")["model"]["expert_bytes"] == 3 * (2 * MATRIX + 3 * (MATRIX + 4))


def test_sizes_that_a_configuration_lacks_are_named(plan):
    def defaults(table):
        return [note for note in plan(table, "--ranks", 2, "--json")["assumed"] if "lacks" in note]

    assert not defaults(SMALL)
    whole = TINY | MLA | {"model_type": "kimi_k2", "n_routed_experts": 16, "n_shared_experts": 1}
    whole["num_experts_per_tok"] = 4
    (note,) = defaults({key: value for key, value in whole.items() if "group" not in key})
    assert note.endswith("lacks: n_group 8, topk_group 4")


def test_uneven_ranks_memory_and_text(plan):
    (three,) = plan(SMALL, "--ranks", 3, "--json")["plans"]
    assert three["experts_a_rank"] == 3
    text = plan(
        usual("mixtral"), "--memory", "40GiB", "--context", 1000, "--ranks", 2, "--ranks", 4
    )
    assert all(words in text for words in ("too little", "fewest ranks that fit: 4", "Assumed"))
    assert "Give --memory" in plan(SMALL, "--platform", "ascend-950")
    assert total_bytes(plan(SMALL, "--dtype", "fp32", "--json")) == 2 * total_bytes(
        plan(SMALL, "--json")
    )


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (SMALL | {"model_type": "PanguProMoE"}, "'PanguProMoE' is not known"),
        ({"model_type": "mixtral"}, "hidden_size must be"),
        ({k: v for k, v in PANGU.items() if k != "num_dense_layers"}, "num_dense_layers must be"),
        (SMALL | {"moe_intermediate_size": "256"}, "moe_intermediate_size"),
        (SMALL | {"dtype": "int8"}, "dtype must be"),
        (SMALL | {"model_type": "llama"}, "no experts"),
        (SMALL | {"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'"),
        (SMALL | {"quantization_config": {"quant_method": "awq"}}, "'bits'"),
        (SMALL | {"quantization": {"bits": 4}}, "quantization"),
        (SMALL | {"quantization_config": compressed(["moe.experts"], **INT4)}, "match none"),
        (SMALL | {"model_type": "granitemoe", "quantization_config": FP8}, "covers"),
        ("[]", "JSON object"),
        ('{"model_type": "mixtral",}', "line 1"),
    ],
)
def test_what_it_cannot_size_is_refused(plan, table, words):
    assert words in plan(table)


def test_options_that_conflict_are_refused(plan, tmp_path):
    assert "--top-k cannot go with --model" in plan(SMALL, "--top-k", 2)
    assert "must have a unit" in plan(SMALL, "--memory", 80)
    assert "--memory needs --model" in answer("plan", "--ranks", 8, "--memory", "80GiB")
    assert "--ranks" in answer("plan")
    assert "No such file" in answer("plan", "--model", tmp_path / "absent")


@pytest.mark.slow
def test_a_name_on_the_hub():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    model = answer("plan", "--model", name, "--platform", "h100", "--json")["model"]
    assert (round(model["parameters"] / 1e8), model["experts"], model["top_k"]) == (13, 32, 8)
