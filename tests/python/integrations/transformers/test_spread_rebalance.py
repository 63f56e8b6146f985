"""Moving a spread model's experts while it serves."""

import re

import published_models as published
import pytest
import torch
import transformers
from hosts import either_transport
from paths import ROOT
from ranks import run_ranks
from tiny_models import assert_same, greedy, make_model, prompt
from transformers import AutoModelForCausalLM

import tokenferry
from tokenferry import InvalidArgument
from tokenferry.integrations.transformers import load_spread

OWN_CODE = {"trust_remote_code": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoints")
    for name in ("qwen3_moe", "gpt_oss"):
        make_model(name).save_pretrained(path / name)
    for name in ("llama4", "listed", "fp8"):
        getattr(published, f"write_{name}")(path / name)
    return path


def skewed(rank, device):
    """One token over and over, which goes to the same experts each time."""
    return torch.full((8, 60), 7 + rank // 2, device=device)


def heat(spread, rank, device):
    spread.model(skewed(rank, device))
    loads = [tokenferry._native.rank_loads(one.counts, one.lists) for one in spread._placements]
    return sum(map(max, loads)) / sum(sum(one) / len(one) for one in loads)


@torch.no_grad()
def moves_and_answers(rank, folder, name, device, plain):
    ids = prompt(rank, 9, device)
    with load_spread(folder / name, device=device, invariant=True, **OWN_CODE) as spread:
        assert spread.rebalance(spare_slots=2) == 0  # No counts yet.
        before = heat(spread, rank, device)
        if rank == 1:  # The others wait in rebalance(), and serve.
            greedy(spread.model, ids)
        moves = spread.rebalance(spare_slots=2)
        assert moves > 0, name
        assert heat(spread, rank, device) < before, name
        assert_same(greedy(spread.model, ids), greedy(plain, ids))
        spread.serve()
        spread.save_pretrained(folder / "saved")
        saved, source = (published.read_tensors(folder / one) for one in ("saved", name))
        assert saved.keys() == source.keys()
        for key, tensor in source.items():
            assert torch.equal(saved[key].view(torch.uint8), tensor.view(torch.uint8)), key

        spread.rebalance()  # Drops the copies.
        assert all(sum(map(len, one.lists)) == one.layer.count for one in spread._placements)
        assert_same(greedy(spread.model, ids), greedy(plain, ids))
        spread.serve()
    return moves


def each_form(rank, folder, device):
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(folder / f"modules-{rank}")
    moves = []
    for name in ("qwen3_moe", "gpt_oss", "llama4", "listed"):
        plain = AutoModelForCausalLM.from_pretrained(
            folder / name, experts_implementation="eager", **OWN_CODE
        )
        moves.append(moves_and_answers(rank, folder, name, device, plain.to(device)))
    return moves


def test_every_form_of_experts_moves_and_gives_the_same_answers(folder, device):
    first, *others = run_ranks(3, each_form, folder, device)
    assert others == [first, first]


def quantised(rank, folder):
    config = transformers.FineGrainedFP8Config(dequantize=True)
    plain = AutoModelForCausalLM.from_pretrained(
        folder / "fp8", quantization_config=config, dtype=torch.float32
    )
    with published.kernel_stand_ins():
        moves_and_answers(rank, folder, "fp8", "cpu", plain)


def test_fp8_experts_move_with_their_scales(folder):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers", "5.27")  # The stand-ins are for its kernels.
    run_ranks(2, quantised, folder)


def limits(rank, folder):
    with load_spread(folder / "qwen3_moe", device="cpu") as spread:
        model, ids = spread.model, prompt(rank, 2, "cpu")
        state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        expected = model(ids).logits
        assert spread.rebalance() == 0  # Four tokens say nothing.
        for options in ({"spare_slots": -1}, {"spare_slots": 257}, {"max_moves": 1.5}):
            with pytest.raises(InvalidArgument, match=f"rebalance: {next(iter(options))} must"):
                spread.rebalance(**options)
        for most, moved in ((0, False), (2, True)):
            model(skewed(rank, "cpu"))
            assert (0 < spread.rebalance(max_moves=most) <= 3 * most) == moved
        model(skewed(rank, "cpu"))
        spread.rebalance(spare_slots=2)

        logits = model(ids).logits
        assert_same(logits, expected)
        with pytest.raises(InvalidArgument, match="no backward pass after rebalance"):
            logits.sum().backward()
        with pytest.raises(InvalidArgument, match="experts have moved"):
            model.load_state_dict(state)
        model.load_state_dict(model.state_dict())


def recipe(rank):
    """The guide's, for a bare group."""
    guide = (ROOT / "docs/guides/experts.md").read_text()
    code = re.search(r"### Rebalance while serving.*?```python\n(.*?)```", guide, re.S)[1]
    whole = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    placement, x, ids = [[0, 1, 2], [3, 4, 5]], torch.randn(50, 8), torch.randint(3, (50, 1))
    weights = whole[placement[rank]]
    shape = {"num_experts": 6, "hidden": 8, "top_k": 1, "dtype": torch.float32}
    with tokenferry.ExpertGroup(**shape, device="cpu") as ep:
        scope = {"tokenferry": tokenferry, "torch": torch, "ep": ep, "rank": rank, "ranks": 2}
        exec(code, scope)
        for _ in range(3):
            batch = ep.dispatch(x, ids, torch.ones(50, 1), placement=placement)
            y = ep.combine(batch.x * weights.repeat_interleave(batch.counts, 0), batch)
            assert torch.equal(y, x * whole[ids[:, 0]])
            placement, weights = scope["rebalance"](placement, weights)
    assert {0, 1, 2} & set(placement[1])


def limits_and_recipe(rank, folder):
    limits(rank, folder)
    recipe(rank)


@either_transport
def test_limits_refusals_and_the_guides_recipe_between_hosts(folder):
    run_ranks(2, limits_and_recipe, folder, hosts=[1, 1])
