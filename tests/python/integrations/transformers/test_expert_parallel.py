"""`ep_implementation="tokenferry"`, against transformers' own "all_to_all"."""

import runpy
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from hosts import either_transport
from paths import ROOT
from ranks import run_ranks
from tiny_models import assert_same, greedy, make_model, prompt
from training import as_under_torchrun, history, make_trainer

from tokenferry import Credentials, Error, ExpertGroup, InvalidArgument
from tokenferry.bench.ep import RankStage
from tokenferry.bench.model import Widths
from tokenferry.cli.certs import certs
from tokenferry.integrations.transformers import _expert_parallel, register_ep_implementation

WAYS = ("tokenferry", "all_to_all")
EXAMPLE = ROOT / "examples/train_transformers.py"
needs_registry = pytest.mark.skipif(
    not _expert_parallel._HAS_REGISTRY, reason="this transformers has no ep_implementation"
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("qwen3_moe", "deepseek_v3", "mixtral"):
        make_model(name).save_pretrained(folder / name)
    config = make_model("gpt_oss").config
    config.num_local_experts = 4
    biased = transformers.GptOssForCausalLM(config)
    for name, weight in biased.named_parameters():
        if name.endswith("proj_bias"):
            weight.data.normal_()
    biased.save_pretrained(folder / "gpt_oss")
    return folder


def load(folder, way, experts="grouped_mm", **layout):
    as_under_torchrun()
    parallel = transformers.distributed.DistributedConfig(ep_implementation=way, **layout)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=parallel, experts_implementation=experts
    ).train()


def gradients(model, ids):
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    whole = {name: getattr(one, "full_tensor", one.clone)() for name, one in found.items()}
    return whole | {"loss": loss.detach()}


def same_gradients(folder, tokens=11, prepare=lambda model: None, way="tokenferry", **layout):
    models = [load(folder, one, **layout) for one in (way, "all_to_all")]
    ids = prompt(dist.get_rank() // layout.get("tp_size", 1), tokens, models[0].device)
    for model in models:
        prepare(model)
    assert_same(*(gradients(model, ids) for model in models))
    return models


def same_history(folder, output, layout, tolerance=1e-3, **options):
    ours, theirs = (
        history(make_trainer(load(folder, way, **layout), output, **options)) for way in WAYS
    )
    assert len(ours) == 3
    assert ours[:, 1].min() > 0.5, "every step must clip"
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=0)


def train_only_experts(model):
    for name, weight in model.named_parameters():
        weight.requires_grad_(".experts." in name)


def route_to_one_rank(model):
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, inputs, out: (*out[:2], out[2] % 4))


def reentrant(model):
    model.gradient_checkpointing_enable({"use_reentrant": True})


def groups_and_rows(folder):
    model = load(folder, "tokenferry", tp_size=2, ep_size=2)
    ids, plain = prompt(0, 9, "cpu"), make_model("qwen3_moe")
    expected = greedy(plain, ids, count=2)
    with (
        mock.patch.object(_expert_parallel, "ExpertGroup", wraps=ExpertGroup) as made,
        mock.patch.object(torch, "sort", side_effect=AssertionError("rows are sorted again")),
    ):
        assert_same(greedy(model.eval(), ids, count=2), expected)  # One rank has no token.
        exact = gradients(model.train(), ids)
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            rounded = gradients(model, ids)
    assert [call.kwargs["dtype"] for call in made.call_args_list] == [torch.float32, torch.bfloat16]
    assert rounded["loss"].item() == pytest.approx(exact["loss"].item(), rel=0.02)


def benchmark():
    from tokenferry.bench.training import CASES, TrainingBench

    widths = Widths(layers=1, hidden=64, expert_hidden=32, experts=8, top_k=4, vocabulary=99)
    bench = TrainingBench(widths, torch.float32, RankStage(torch.device("cpu")))
    for case in CASES:
        result = bench.measure(case, 16, 1, lambda step: None)
        assert tuple(result.timings) == WAYS
        assert all(0 < share < 1 for share in result.exchange_share.values())
        assert result.difference < 1e-5
    with (
        mock.patch.object(ExpertGroup, "apply", lambda self, x, *rest, **named: x * 1),
        pytest.raises(Error, match="the two ways differ"),
    ):
        bench.measure(CASES[0], 16, 1, lambda step: None)


def core(rank, saved, output):
    fsdp = {"fsdp_size": 2, "ep_size": 2}
    same_history(saved / "qwen3_moe", output, fsdp)
    same_gradients(saved / "gpt_oss", 11 + rank, **fsdp)
    same_gradients(saved / "deepseek_v3", prepare=reentrant, experts="eager", **fsdp)
    # One token that chooses one expert leaves a rank without rows.
    same_gradients(saved / "mixtral", 2, train_only_experts, tp_size=2, ep_size=2, tp_plan={})
    same_gradients(saved / "qwen3_moe", tp_size=2, ep_size=2)
    groups_and_rows(saved / "qwen3_moe")
    if not torch.cuda.is_available():
        benchmark()


@needs_registry
def test_two_ranks_train_as_with_all_to_all(saved, tmp_path):
    run_ranks(2, core, saved, tmp_path)


def on_four_ranks(rank, saved, output):
    for layout in (
        {"fsdp_size": 4, "ep_size": 4},
        {"fsdp_size": 4, "ep_size": 2},
        {"fsdp_size": 2, "dp_replicate_size": 2, "ep_size": 2},
    ):
        same_history(saved / "qwen3_moe", output, layout)
    same_gradients(saved / "qwen3_moe", 5, route_to_one_rank, fsdp_size=4, ep_size=2)
    for ep_size in (2, 4):  # On CPUs, accelerate refuses tensor parallelism under Trainer.
        same_gradients(saved / "qwen3_moe", 11, reentrant, fsdp_size=2, tp_size=2, ep_size=ep_size)


@needs_registry
@pytest.mark.slow
def test_four_ranks_train_as_with_all_to_all_in_every_layout(saved, tmp_path):
    run_ranks(4, on_four_ranks, saved, tmp_path)


def in_16_bits(rank, saved, output):
    """The two ways round at different points, which tips some choices of expert."""
    fsdp = {"fsdp_size": 2, "ep_size": 2}
    same_history(saved / "qwen3_moe", output, fsdp | {"fsdp_mixed_precision": True}, 0.05)
    same_history(saved / "qwen3_moe", output, fsdp, 0.05, bf16=True)


@needs_registry
@pytest.mark.slow
def test_autocast_and_mixed_precision_train_as_with_all_to_all(saved, tmp_path):
    run_ranks(2, in_16_bits, saved, tmp_path)


def sealed_between_hosts(rank, saved, folder):
    proof = Credentials(folder / "a.pem", folder / "a.key", folder / "ca.pem", ["a"])
    register_ep_implementation("sealed", credentials=proof, algorithm="direct", timeout=100)
    with mock.patch.object(_expert_parallel, "ExpertGroup", wraps=ExpertGroup) as made:
        same_gradients(
            saved / "qwen3_moe",
            1000,
            lambda model: model.gradient_checkpointing_enable(),
            "sealed",
            fsdp_size=2,
            ep_size=2,
        )
    assert made.call_args.kwargs["credentials"] is proof


@needs_registry
@pytest.mark.slow
@either_transport
def test_a_registered_name_has_its_options_between_hosts(saved, tmp_path):
    certs(tmp_path, ["a"])
    run_ranks(2, sealed_between_hosts, saved, tmp_path, hosts=[1, 1])


def train_and_save(rank, folder, output, resume):
    ranks = dist.get_world_size()
    model = load(resume or folder, "tokenferry", fsdp_size=ranks, ep_size=ranks)
    kind = runpy.run_path(str(EXAMPLE))["ResumableTrainer"]
    options = {"max_steps": 5, "save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-2}
    trainer = make_trainer(model, output, kind=kind, **options)
    with pytest.raises(ValueError, match="load the model from"):
        trainer.train(resume_from_checkpoint=str(output))
    steps = history(trainer, resume).tolist()

    # A save that stops on its way, over a checkpoint that was complete.
    dist.barrier()
    trainer._loaded_from, trainer.args.save_total_limit = output / "checkpoint-5", 1
    trainer._load_from_checkpoint(str(output / "checkpoint-5"))
    dist.barrier()
    with (
        mock.patch.object(trainer, "_save_optimizer_and_scheduler", side_effect=InterruptedError),
        pytest.raises(InterruptedError),
    ):
        trainer._save_checkpoint(model, None)
    with pytest.raises(ValueError, match="incomplete"):
        trainer.train(resume_from_checkpoint=str(output / "checkpoint-5"))
    assert (output / "checkpoint-4/complete").exists()
    return steps


@needs_registry
@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(2, 4), (4, 2)])
def test_a_checkpoint_resumes_on_another_number_of_ranks(saved, tmp_path, before, after):
    whole = run_ranks(before, train_and_save, saved / "qwen3_moe", tmp_path / "a", None)[0]
    checkpoint = str(tmp_path / "a/checkpoint-2")
    resumed = run_ranks(after, train_and_save, None, tmp_path / "b", checkpoint)[0]
    assert len(whole) == 5
    torch.testing.assert_close(resumed, whole, rtol=1e-3, atol=0)
    load_plainly = transformers.AutoModelForCausalLM.from_pretrained
    assert_same(*(load_plainly(tmp_path / run / "checkpoint-5").state_dict() for run in "ab"))


def trains_an_adapter(rank, folder, output):
    from peft import LoraConfig, get_peft_model

    kind = runpy.run_path(str(EXAMPLE))["ResumableTrainer"]
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-2}
    runs = []
    for resume in (None, str(output / "checkpoint-2")):
        model = load(folder, "tokenferry", fsdp_size=2, ep_size=2)
        torch.manual_seed(len(runs))
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
        runs.append(history(make_trainer(model, output, kind=kind, **options), resume))
    assert len(runs[0]) == 4
    assert_same(*runs)


@needs_registry
@pytest.mark.slow
def test_an_adapter_resumes_with_its_optimiser(saved, tmp_path):
    run_ranks(2, trains_an_adapter, saved / "qwen3_moe", tmp_path)


@needs_registry
@pytest.mark.slow
def test_the_example_trains_and_resumes(saved, tmp_path, monkeypatch):
    line = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    line += ["--local-addr", "127.0.0.1", EXAMPLE]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    subprocess.run([*line, saved / "qwen3_moe", tmp_path / "a"], check=True)
    subprocess.run([*line, tmp_path / "a/checkpoint-4", tmp_path / "b", "--resume"], check=True)
    assert [path.name for path in (tmp_path / "b").glob("checkpoint-*")] == ["checkpoint-8"]


@needs_registry
@pytest.mark.slow
def test_bench_model_times_training(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")  # So that no label wraps.
    shape = "--hidden 64 --expert-hidden 32 --experts 8 --tokens 16 --rounds 1 --ranks 2"
    line = [sys.executable, "-m", "tokenferry", "bench", "model", "--train", *shape.split()]
    printed = subprocess.check_output(line, text=True)
    for words in ("1 layers", "Prefill: tokenferry", "Training step: all_to_all"):
        assert words in printed


@needs_registry
def test_bad_options_are_refused_at_registration():
    for options in ({"algorithm": "best"}, {"credentials": "a.pem"}, {"invariant": 1}):
        with pytest.raises((InvalidArgument, TypeError), match=next(iter(options))):
            register_ep_implementation("bad", **options)


def test_a_transformers_without_the_registry_still_imports():
    with mock.patch("importlib.util.find_spec", return_value=None):
        names = runpy.run_path(_expert_parallel.__file__)
    with pytest.raises(Error, match="no ep_implementation"):
        names["register_ep_implementation"]("tokenferry")
