"""A spread model that loses ranks, and gets them back."""

import os
import random
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import published_models as published
import pytest
import torch
import torch.distributed as dist
import transformers
from elastic_job import Job, forking_ranks, strike, until
from hosts import Hosts
from tiny_models import assert_same, greedy, make_model, prompt
from transformers import AutoModelForCausalLM

from tokenferry import Error, ExpertGroup, InvalidArgument, PeerLost
from tokenferry.experts._calls import Calls
from tokenferry.experts._elastic.agreement import Agreement
from tokenferry.experts._elastic.meeting import Meeting
from tokenferry.experts._elastic.membership import Membership
from tokenferry.integrations.transformers import load_spread
from tokenferry.integrations.transformers._elastic import ElasticSpread
from tokenferry.integrations.transformers._placement import LayerPlacement, mended
from tokenferry.integrations.transformers._rereading import Checkpoint

OWN_CODE = {"trust_remote_code": True}
POINTS = {
    # Where a fault can strike: before a call of this method, of which there are about so many.
    "dispatch": (Calls, "dispatch", 24),
    "combine": (Calls, "combine", 24),
    "after a call": (ExpertGroup, "expert_counts", 23),
    "move": (LayerPlacement, "move", 3),
    "switch": (LayerPlacement, "switch", 3),
}
POINTS_OF_RECOVERY = {
    "recover": (Membership, "recover", 1),
    "draft": (Agreement, "_draft", 1),
    "adopt": (Membership, "_adopt", 1),
    "handshake": (Meeting, "gather", 3),
    "read": (Checkpoint, "read", 3),
}
ALL_POINTS = POINTS | POINTS_OF_RECOVERY


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoints")
    for name in ("qwen3_moe", "gpt_oss"):
        make_model(name).save_pretrained(path / name, max_shard_size="100KB")
    for name in ("llama4", "listed", "fp8"):
        getattr(published, f"write_{name}")(path / name)
    return path


def load(rank, path, timeout=60, device="cpu"):
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(path.parent / f"modules-{rank}")
    transformers.logging.disable_progress_bar()
    return load_spread(path, timeout=timeout, elastic=True, device=device, **OWN_CODE)


def stock(path):
    if path.name != "fp8":
        return AutoModelForCausalLM.from_pretrained(
            path, experts_implementation="eager", **OWN_CODE
        )
    config = transformers.FineGrainedFP8Config(dequantize=True)
    return AutoModelForCausalLM.from_pretrained(path, quantization_config=config, dtype="float32")


def before_call(owner, name, number, action):
    """Runs `action` before that call of the method, counted from 0."""
    method, calls = getattr(owner, name), iter(range(sys.maxsize))

    def counted(*arguments, **named):
        if next(calls) == number:
            action()
        return method(*arguments, **named)

    setattr(owner, name, counted)


def arm(fault):
    if fault:
        kind, point, number = fault
        owner, name, _ = ALL_POINTS[point]
        if point in POINTS_OF_RECOVERY and point != "recover":
            before_call(Membership, "recover", 0, lambda: arm_now(owner, name, number, kind))
        else:
            arm_now(owner, name, number, kind)


def arm_now(owner, name, number, kind):
    before_call(owner, name, number, lambda: strike(kind))


def answer(spread, plain, seed, count, device="cpu"):
    ids = prompt(seed, 7, device)
    assert_same(greedy(spread.model, ids, count=count), greedy(plain, ids, count=count))


@torch.no_grad()
def serves_through_faults(rank, path, faults, timeout=60, device="cpu"):
    """Answers, rebalances, and answers again. Returns each epoch's members."""
    epochs, adopt = {}, Membership._adopt
    Membership._adopt = lambda self, view: (
        epochs.update({view.epoch: view.members}),
        adopt(self, view),
    )
    quantised = published.kernel_stand_ins() if path.name == "fp8" else nullcontext()
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(path.parent / f"modules-{rank}")
    plain = stock(path).to(device)
    with quantised, load(rank, path, timeout, device) as spread:
        arm(faults.get(rank))
        answer(spread, plain, rank, 2 + rank % 3, device)
        spread.model(torch.full((4, 60), 7, device=device))
        spread.rebalance(spare_slots=2)
        answer(spread, plain, 10 + rank, 3 - rank % 2, device)
        spread.serve()
        return epochs


def check_faults(path, ranks, faults, hosts=None, store="file", device="cpu"):
    """Every rank gives right tokens, or is one that was struck. All agree on each epoch."""
    frozen = any(kind == "freeze" for kind, *_ in faults.values())
    with Job(ranks, hosts, store, stall=1.5) as job:
        job.start(serves_through_faults, path, faults, 3 if frozen else 10 if hosts else 60, device)
        until(lambda: all(map(job.settled, range(ranks))), "the end of the job")
        asleep = list(filter(job.frozen, range(ranks)))
        for rank in asleep:
            job.wake(rank)
        results = [job.result(rank) for rank in range(ranks)]
    epochs = {}
    for rank, result in enumerate(results):
        if isinstance(result, dict):
            assert all(epochs.setdefault(epoch, one) == one for epoch, one in result.items())
        else:
            assert rank in faults, f"rank {rank}: {result}"
            assert result is None or (type(result), result.ranks) == (PeerLost, [rank]), result
    assert all("this rank was dropped" in str(results[rank]) for rank in asleep), results
    return epochs[max(epochs)]


@pytest.mark.parametrize(
    ("name", "faults", "left"),
    [
        ("qwen3_moe", {0: ("kill", "combine", 4), 2: ("kill", "read", 1)}, [1]),
        pytest.param("listed", {1: ("kill", "switch", 1)}, [0, 2], marks=pytest.mark.slow),
        pytest.param("gpt_oss", {0: ("freeze", "move", 1)}, [1, 2], marks=pytest.mark.slow),
        pytest.param("llama4", {2: ("kill", "dispatch", 25)}, [0, 1], marks=pytest.mark.slow),
    ],
)
def test_a_generate_in_progress_gives_the_same_tokens(folder, device, name, faults, left):
    assert check_faults(folder / name, 3, faults, device=device) == left


@pytest.mark.slow
def test_fp8_experts_are_read_with_their_scales(folder):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers", "5.27")  # The stand-ins are for its kernels.
    assert check_faults(folder / "fp8", 2, {0: ("kill", "combine", 2)}) == [1]


def seeded_fault(path, seed):
    choose = random.Random(seed)
    ranks, hosts = choose.choice([(2, None), (3, None), (4, None), (2, [1, 1]), (3, [2, 1])])
    struck = choose.sample(range(ranks), 2 if ranks > 2 and choose.random() < 0.6 else 1)
    faults = {}
    for rank, points in zip(struck, (POINTS, POINTS_OF_RECOVERY), strict=False):
        point = choose.choice(list(points))
        kind = "freeze" if choose.random() < 0.2 else "kill"
        faults[rank] = (kind, point, choose.randrange(points[point][2]))
    left = check_faults(path, ranks, faults, hosts, choose.choice(["file", "tcp"]))
    assert set(range(ranks)) - set(struck) <= set(left)
    assert struck[0] not in left, "the fault did not strike"


def seeded_faults(path, seeds):
    transformers.logging.disable_progress_bar()
    with load_spread(path, device="cpu") as spread:  # Imports all that the ranks will need.
        answer(spread, stock(path), 0, 1)
    for seed in seeds:
        try:
            print("seed", seed, flush=True)
            seeded_fault(path, seed)
        except AssertionError as error:
            error.add_note(f"The seed was {seed}")
            raise


@pytest.mark.parametrize(
    "seeds",
    [
        range(3),
        *(pytest.param(range(n, n + 20), marks=pytest.mark.slow) for n in range(0, 200, 20)),
    ],
    ids=str,
)
def test_seeded_faults(folder, seeds):
    with Hosts(1):  # Skips where there are no test hosts.
        forking_ranks(seeded_faults, folder / "qwen3_moe", seeds)


@torch.no_grad()
def falls_a_step_behind(rank, path):
    """Rank 0 loses the result of a step that rank 1 has finished, at each step of a pass and of
    `serve()` in turn."""
    plain, repeats = stock(path), []
    before_call(ElasticSpread, "_repeat_last_step", 0, lambda: repeats.append(rank))
    with load(rank, path) as spread:
        for step in range(5):

            def lose():
                spread._membership.interrupt("a rank was lost", spread._view)
                raise PeerLost("a rank was lost")

            if rank == 0:
                before_call(ExpertGroup, "expert_counts", step, lose)
            answer(spread, plain, rank, 1)
            spread.serve()
        answer(spread, plain, rank, 1)
        spread.serve()
        return repeats, spread._view.epoch, spread._steps


def test_ranks_that_are_a_step_apart_meet_at_the_same_layer(folder):
    with Job(2) as job:
        job.start(falls_a_step_behind, folder / "qwen3_moe")
        assert [job.result(0), job.result(1)] == [([], 5, 30), ([1], 5, 30)]


@torch.no_grad()
def has_copies(rank, path):
    plain, read = stock(path), []
    with load(rank, path) as spread:
        answer(spread, plain, rank, 1)
        spread.rebalance(spare_slots=8)
        stock_read = Checkpoint.read
        Checkpoint.read = lambda self, name, ids: read.extend(ids) or stock_read(self, name, ids)
        arm(("kill", "combine", 1) if rank == 0 else None)
        answer(spread, plain, rank, 2)
        return read, spread.members


def test_copies_spare_the_reading(folder):
    with Job(2) as job:
        job.start(has_copies, folder / "qwen3_moe")
        assert job.result(1) == ([], [1])
    held, first = {0: [0, 1], 2: [4, 5, 1]}, [[0, 1], [2, 3], [4, 5]]
    assert mended(held, first, 1) == [[0, 1, 2, 3], [], [4, 5, 1]]


@torch.no_grad()
def has_two_models(rank, path):
    """At once, on two process groups. Then, after a loss, a third in place of the first."""
    plain, group = stock(path), dist.new_group()
    options = {"elastic": True, "timeout": 60, "device": "cpu"}
    with load(rank, path) as first, load_spread(path, group, **options) as second:
        with pytest.raises(InvalidArgument, match="process group of its own"):
            load(rank, path)
        with pytest.raises(InvalidArgument, match="process group of its own"):
            ExpertGroup(num_experts=3, hidden=8, top_k=1, **options)
        for spread in (first, second):
            answer(spread, plain, rank, 1)
        if rank == 0:
            strike("kill")
        for spread in (first, second):
            answer(spread, plain, rank, 1)
            spread.serve()
    with load(rank, path) as third:
        answer(third, plain, rank, 1)
        third.serve()
        return third.members


def test_each_model_takes_over_the_lost_experts(folder):
    with Job(3) as job:
        job.start(has_two_models, folder / "qwen3_moe")
        assert job.result(1) == job.result(2) == [1, 2]


@torch.no_grad()
def rebalances_with_few_moves(rank, path):
    plain = stock(path)
    with load(rank, path) as spread:
        answer(spread, plain, rank, 1)
        spread.rebalance(spare_slots=3)
        for turn in range(3):
            answer(spread, plain, rank, 1)
            moves = spread.rebalance(spare_slots=3, max_moves=0)
            if (rank, turn) == (0, 0):
                strike("kill")
        return moves, {sum(map(len, one.lists)) for one in spread._placements}


def test_max_moves_does_not_refuse_the_copies_that_a_loss_has_cost(folder):
    with Job(3) as job:
        job.start(rebalances_with_few_moves, folder / "qwen3_moe")
        assert job.result(1) == job.result(2) == (0, {8 + 3})


def saves(rank, path, target):
    with load(rank, path, timeout=3) as spread:
        if rank == 0:  # In the midst of its commit.
            before_call(Path, "replace", 1, lambda: strike("freeze"))
        spread.save_pretrained(target)
        return spread.members


@pytest.mark.slow
def test_a_save_starts_again_and_a_rank_that_wakes_cannot_damage_it(folder, tmp_path):
    with Job(3) as job:
        job.start(saves, folder / "qwen3_moe", tmp_path / "saved")
        assert job.result(1) == job.result(2) == [1, 2]
        job.wake(0)
        assert isinstance(job.result(0), Error)
    saved, source = map(published.read_tensors, (tmp_path / "saved", folder / "qwen3_moe"))
    assert saved.keys() == source.keys()
    assert all(torch.equal(saved[key], tensor) for key, tensor in source.items())
    assert not list((tmp_path / "saved").glob(".tokenferry*"))
    stock(tmp_path / "saved")


def refusals(rank, path):
    ids = prompt(0, 3, "cpu")
    with load(rank, path) as spread:
        with pytest.raises(InvalidArgument, match="no backward pass"):
            spread.model(ids).logits.sum().backward()
        with pytest.raises(InvalidArgument, match="must not be the model's own"):
            spread.save_pretrained(path)
        with pytest.raises(InvalidArgument, match="must not be moved or cast"):
            spread.model.double()(ids)
        spread.model.float()
        spread.serve()
        if rank == 0:
            os.utime(next(path.glob("*.safetensors")))
            strike("kill")
        with pytest.raises(Error, match="the checkpoint has changed"):
            spread.model(ids)
        with pytest.raises(PeerLost, match="this rank left"):
            spread.model(ids)
    return True


def test_refusals_and_a_checkpoint_that_has_changed(folder, tmp_path):
    with Job(2) as job:
        job.start(refusals, shutil.copytree(folder / "qwen3_moe", tmp_path / "model"))
        assert job.result(1) is True
