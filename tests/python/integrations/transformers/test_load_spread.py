"""Loading and saving with spread experts, against stock transformers."""

import gc
import os
import re
import shutil
import signal
from itertools import count
from pathlib import Path
from unittest.mock import patch

import published_models as published
import pytest
import torch
import torch.distributed as dist
import transformers
from paths import ROOT
from ranks import run_ranks
from safetensors.torch import load_file, save_file
from tiny_models import MOE, assert_same, greedy, make_model, prompt
from transformers import AutoModelForCausalLM

from tokenferry import Error, InvalidArgument, PeerLost
from tokenferry.integrations.transformers import load_spread, spread_experts
from tokenferry.integrations.transformers._shards import Stored

OWN_CODE = {"trust_remote_code": True}
PLAIN = [*MOE, "llama4", "listed", "tied"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoints")
    for name in (*MOE, "llama"):
        make_model(name).save_pretrained(path / name, max_shard_size="100KB")
    for name in ("llama4", "listed", "fp8", "mxfp4"):
        getattr(published, f"write_{name}")(path / name)
    config = make_model("granite_moe").config
    config.tie_word_embeddings = True
    transformers.GraniteMoeForCausalLM(config).save_pretrained(path / "tied")
    make_model("qwen3_moe").config.save_pretrained(path / "pickled")
    torch.save(published.read_tensors(path / "qwen3_moe"), path / "pickled/pytorch_model.bin")
    return path


def launch(ranks, function, folder, *arguments, **options):
    return run_ranks(ranks, with_own_modules, function, folder, *arguments, **options)


def with_own_modules(rank, function, folder, *arguments):
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(folder / f"modules-{rank}")
    transformers.logging.disable_progress_bar()
    return function(rank, folder, *arguments)


def stock(path, **options):
    model, info = AutoModelForCausalLM.from_pretrained(
        path, output_loading_info=True, experts_implementation="eager", **OWN_CODE, **options
    )
    assert not any(info.values()), info
    return model


def assert_same_tensors(got, expected):
    assert got.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (got[key].dtype, got[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(got[key].view(torch.uint8), tensor.view(torch.uint8)), key


def routed_bytes(tensors):
    routed = r"\.experts\.|\.(in|out)put_linear\."
    return sum(tensor.nbytes for key, tensor in tensors.items() if re.search(routed, key))


def load_answer_and_save(rank, folder, name, plain, device="cpu"):
    """Checks the bytes read, the answers, and that a save gives back the checkpoint."""
    tensors, read = published.read_tensors(folder / name), []
    stock_read = Stored.__getitem__
    with patch.object(Stored, "__getitem__", lambda *a: read.append(a[0].nbytes) or stock_read(*a)):
        spread = load_spread(folder / name, device=device, **OWN_CODE)
    with spread, torch.no_grad():
        layer, routed = spread._layers[0], routed_bytes(tensors)
        dense = sum(tensor.nbytes for tensor in tensors.values()) - routed
        assert sum(read) == dense + routed * len(layer.own) // layer.count, name
        if rank > 0:  # Rank 0 only serves, and the others stop at different times.
            ids = prompt(rank, 9 * rank, device)
            assert_same(greedy(spread.model, ids, count=rank), greedy(plain, ids, count=rank))
        spread.serve()
        spread.save_pretrained(folder / "saved" / name)
    assert_same_tensors(published.read_tensors(folder / "saved" / name), tensors)
    return spread.model


def round_trips(rank, folder, device):
    for name in PLAIN:
        plain = stock(folder / name).to(device)
        load_answer_and_save(rank, folder, name, plain, device)
        if rank == PLAIN.index(name) % 3:
            again = stock(folder / "saved" / name).to(device)
            assert_same_tensors(again.state_dict(), plain.state_dict())

    ids, plain = prompt(rank, 5, device), stock(folder / "qwen3_moe").to(device)
    with load_spread(folder / "pickled", device=device) as spread:
        assert_same(spread.model(ids).logits, plain(ids).logits)

    # Ranks 1 and 2 alone, in another type.
    pair = dist.new_group([1, 2])
    if rank > 0:
        with load_spread(folder / "qwen3_moe", pair, device=device, dtype=torch.float16) as spread:
            spread.save_pretrained(folder / "saved/half")
        again = stock(folder / "saved/half").to(device)
        assert_same_tensors(again.state_dict(), plain.half().state_dict())


def test_each_rank_reads_and_writes_only_its_own_experts(folder, device):
    launch(3, round_trips, folder, device)


def quantised(rank, folder):
    for name, config in (
        ("fp8", transformers.FineGrainedFP8Config(dequantize=True)),
        ("mxfp4", transformers.Mxfp4Config(dequantize=True)),
    ):
        options = {"quantization_config": config, "dtype": torch.float32}
        plain, ids = stock(folder / name, **options), prompt(rank, 7, "cpu")
        with load_spread(folder / name, device="cpu", **options) as spread:
            assert_same(spread.model(ids).logits, plain(ids).logits)
            spread.save_pretrained(folder / "saved/dequantised")
        assert_same_tensors(stock(folder / "saved/dequantised").state_dict(), plain.state_dict())

        with published.kernel_stand_ins():
            model = load_answer_and_save(rank, folder, name, plain)
            whole = AutoModelForCausalLM.from_pretrained(folder / "saved" / name)
            down = model.model.layers[0].mlp.experts.down_proj
            if name == "fp8":
                assert (down.dtype, len(down)) == (torch.float8_e4m3fn, 4)
                with spread_experts(whole), torch.no_grad():
                    assert_same(whole(ids).logits, plain(ids).logits)
            else:
                assert (down.storage.data.dtype, len(down.storage.data)) == (torch.uint8, 3 - rank)
                with pytest.raises(InvalidArgument, match="use load_spread"):
                    spread_experts(whole)


def gradients(rank, folder):
    batches = [prompt(r, 6 + r, "cpu") for r in range(2)]
    for name in ("llama4", "listed"):
        plain, model = stock(folder / name), stock(folder / name)
        with spread_experts(model):
            model(batches[rank], labels=batches[rank]).loss.backward()
        plain(batches[rank], labels=batches[rank]).loss.backward()
        for key, weight in model.named_parameters():
            if ".experts." not in key:
                assert_same(weight.grad, plain.get_parameter(key).grad)
        plain(batches[1 - rank], labels=batches[1 - rank]).loss.backward()
        for key, weight in model.named_parameters():
            if ".experts." in key:
                expected = plain.get_parameter(key).grad
                assert_same(weight.grad, expected.chunk(2)[rank] if name == "llama4" else expected)


@torch.no_grad()
def fp8_rows(rank, folder):
    x = torch.randn(1, 9, 32, generator=torch.Generator().manual_seed(rank))
    exact = stock(folder / "qwen3_moe").model.layers[0].mlp(x)
    with load_spread(folder / "qwen3_moe", device="cpu", wire_dtype=torch.float8_e4m3fn) as spread:
        error = (spread.model.model.layers[0].mlp(x) - exact).norm() / exact.norm()
    assert 0.005 < error < 0.1


def recipe(rank):
    """The guide's recipe, on a block that tokenferry does not know."""
    guide = (ROOT / "docs/guides/transformers.md").read_text()
    code = re.search(r"## Any other MoE block.*?```python\n(.*?)```", guide, re.S)[1]
    torch.manual_seed(0)
    block = torch.nn.Module()
    block.router, block.w = torch.nn.Linear(8, 5), torch.nn.Parameter(torch.randn(5, 8, 8))
    x = torch.randn(2, 6, 8)[rank]
    weights, ids = block.router(x).softmax(-1).topk(2)
    expected = torch.einsum("tk,th,tkho->to", weights, x, block.w[ids])
    scope = {"block": block, "num_experts": 5, "hidden": 8, "top_k": 2}
    exec(code, scope | {"dtype": torch.float32, "device": "cpu"})
    assert len(block.w) == 3 - rank
    assert_same(block(x), expected)


def test_quantised_experts_stay_quantised(folder):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers", "5.27")  # The stand-ins are for its kernels.
    launch(2, quantised, folder)


def other_forms(rank, folder):
    gradients(rank, folder)
    fp8_rows(rank, folder)
    recipe(rank)


def test_gradients_fp8_rows_and_the_recipe(folder):
    launch(2, other_forms, folder)


def drop_an_expert(shard):
    tensors = load_file(shard)
    del tensors[next(key for key in tensors if ".experts." in key)]
    save_file(tensors, shard)


def faults(rank, folder):
    source, own = folder / "qwen3_moe", folder / f"damaged-{rank}"
    name = sorted(source.glob("*.safetensors"))[2].name
    for damage, words in (
        (Path.unlink, "is missing"),
        (lambda shard: os.truncate(shard, shard.stat().st_size - 1), "is cut short"),
        (lambda shard: os.truncate(shard, 20), "is cut short"),
        (lambda shard: os.truncate(shard, 0), "is cut short"),
        (drop_an_expert, "lacks model.layers"),
    ):
        shutil.copytree(source, own, dirs_exist_ok=True)
        if rank == 1:  # As on a host with a copy of its own.
            damage(own / name)
        with pytest.raises(Error, match=f"{name} {words}"):
            load_spread(own, device="cpu")
    with pytest.raises(Error, match="absent"):
        load_spread(folder / "absent" if rank == 0 else source, device="cpu")

    commit = shutil.copytree(source, folder / "snapshots" / (str(rank) * 40))
    with pytest.raises(Error, match="must load one commit"):
        load_spread(commit, device="cpu")

    # Without an index, only the model can tell what is missing.
    for key in ("mlp.experts.7.up_proj", "mlp.experts.0.down_proj", "self_attn.q_proj"):
        shutil.rmtree(own)
        shutil.copytree(source, own, ignore=shutil.ignore_patterns("model*"))
        tensors = published.read_tensors(source)
        del tensors[f"model.layers.1.{key}.weight"]
        save_file(tensors, own / "model.safetensors")
        with pytest.raises(Error, match=r"model\.layers\.1\."):
            load_spread(own, device="cpu")

    with load_spread(source, device="cpu") as spread:
        with pytest.raises(InvalidArgument, match="only this rank's experts"):
            spread.model.save_pretrained(folder / "partial")
        with pytest.raises(Error, match="all ranks must name one folder"):
            spread.save_pretrained(folder / f"apart-{rank}")
        kept = (
            shutil.copytree(folder / "mixtral", folder / "kept") if rank == 0 else folder / "kept"
        )
        full = OSError("No space left on device") if rank == 1 else None
        with (
            patch.object(Stored, "write", side_effect=full),
            pytest.raises(Error, match="No space"),
        ):
            spread.save_pretrained(kept)

        dist.barrier()
        if rank == 1:
            Stored.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(PeerLost, match="save_pretrained"):
            spread.save_pretrained(kept)
    assert {f.name for f in kept.iterdir()} == {f.name for f in (folder / "mixtral").iterdir()}
    assert_same_tensors(stock(kept).state_dict(), stock(folder / "mixtral").state_dict())


def test_a_bad_shard_or_a_failed_save_stops_every_rank(folder):
    launch(2, faults, folder, lost=[1])


@pytest.mark.parametrize("shard_size", ["100KB", "1GB"])
def test_a_save_that_stops_anywhere_leaves_the_old_model_or_the_new_or_none(tmp_path, shard_size):
    old, new = make_model("granite_moe"), make_model("granite_moe")
    for weight in new.parameters():
        weight.data += 1
    new.config.rms_norm_eps = 0.5
    states = {m.config.rms_norm_eps: m.state_dict() for m in (old, new)}
    old.save_pretrained(tmp_path / "old", max_shard_size=shard_size)
    seen, steps = [], count()

    def watched(call):
        """A process that is killed leaves the folder as it is before one of these calls."""

        def before(*arguments, **named):
            shutil.copytree(tmp_path / "old", tmp_path / f"step-{next(steps)}")
            return call(*arguments, **named)

        return before

    with (
        spread_experts(new) as spread,
        patch.object(Path, "replace", watched(Path.replace)),
        patch.object(Path, "unlink", watched(Path.unlink)),
        patch.object(Path, "write_bytes", watched(Path.write_bytes)),
    ):
        spread.save_pretrained(tmp_path / "old")
    for path in [*(tmp_path / f"step-{step}" for step in range(next(steps))), tmp_path / "old"]:
        try:
            model = stock(path)
        except OSError:
            seen.append(None)
            continue
        seen.append(model.config.rms_norm_eps)
        assert_same_tensors(model.state_dict(), states[seen[-1]])
    assert list(dict.fromkeys(seen)) == [old.config.rms_norm_eps, None, 0.5]


def test_a_save_refuses_a_folder_from_which_other_weights_would_load(tmp_path):
    with spread_experts(make_model("granite_moe")) as spread:
        for name in (
            "shard-00001-model-00001-of-00001.safetensors",
            "pytorch_model.bin",
            "pytorch_model.bin.index.json",
            "adapter_config.json",
        ):
            (tmp_path / name).touch()
            with pytest.raises(InvalidArgument, match=f"has {name}"):
                spread.save_pretrained(tmp_path)
            assert list(tmp_path.iterdir()) == [tmp_path / name]
            (tmp_path / name).unlink()


def test_mapped_weights_can_be_changed_and_saved_over_their_own_files(folder, tmp_path):
    own, plain = shutil.copytree(folder / "mixtral", tmp_path / "own"), stock(folder / "mixtral")
    with load_spread(own, device="cpu") as spread:
        spread.model.lm_head.weight.data += 1
        assert_same_tensors(published.read_tensors(own), published.read_tensors(folder / "mixtral"))
        spread.save_pretrained(own)
        plain.lm_head.weight.data += 1
        for model in (spread.model, stock(own)):
            assert_same_tensors(model.state_dict(), plain.state_dict())
    del spread, model
    gc.collect()
    assert str(own) not in Path("/proc/self/maps").read_text()


def test_an_adapter_is_refused_with_the_way_to_load_it(folder, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(stock(folder / "mixtral"), config).save_pretrained(tmp_path)
    with pytest.raises(InvalidArgument, match=r"has an adapter.*PeftModel"):
        load_spread(tmp_path, device="cpu")


def spreads_before_the_process_group(rank, folder):
    os.environ["WORLD_SIZE"] = "2"
    with (
        patch.object(dist, "is_initialized", return_value=False),
        pytest.warns(UserWarning, match="init_process_group first"),
    ):
        spread = spread_experts(make_model("mixtral"))
    for call in (lambda: spread.model(prompt(0, 3, "cpu")), lambda: spread.save_pretrained(folder)):
        with pytest.raises(InvalidArgument, match="Call init_process_group before"):
            call()


def test_the_process_group_must_come_first(tmp_path):
    run_ranks(2, spreads_before_the_process_group, tmp_path)


def test_refuses_what_it_cannot_load_or_run(folder):
    for name, options, words in [
        ("llama", {}, "LlamaForCausalLM has none"),
        ("mixtral", {"device_map": "auto"}, "device_map must not be given"),
        ("mixtral", {"device": "abacus"}, "device must be"),
        ("mixtral", {"wire_dtype": torch.int8}, "wire_dtype must be"),
        ("mixtral", {"timeout": 0}, "timeout must be positive"),
    ]:
        with pytest.raises(InvalidArgument, match=words):
            load_spread(folder / name, **options)
    assert len(stock(folder / "mixtral").model.layers[0].mlp.experts.down_proj) == 2

    scope, model = {"__name__": __name__}, make_model("llama")
    exec(published.LISTED_CODE, scope)
    block = model.model.layers[0].mlp = scope["Block"](model.config)
    block.gate.register_forward_hook(lambda _, __, logits: torch.randn_like(logits))
    with spread_experts(model):
        with pytest.raises(InvalidArgument, match="without noise or dropout"):
            model(prompt(0, 30, "cpu"))
        with pytest.raises(InvalidArgument, match="only the forward of its block"):
            block.experts[0](torch.zeros(1, 32))
