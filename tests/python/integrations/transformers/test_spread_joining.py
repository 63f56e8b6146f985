"""A rank that joins an elastic model, and the checks that all ranks have one checkpoint."""

import time

import pytest
import torch
from elastic_job import Job, strike
from test_spread_elastic import answer, load, stock
from tiny_models import make_model

from tokenferry.integrations.transformers import load_spread


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoints")
    make_model("qwen3_moe").save_pretrained(path / "qwen3_moe", max_shard_size="100KB")
    return path


@torch.no_grad()
def answers_until_told(rank, path, marks):
    """Rank 2 only serves. Returns how many experts this rank holds at the end."""
    plain = stock(path)
    with load(rank, path) as spread:
        while rank < 2 and not (marks / "end").exists():
            answer(spread, plain, rank, 2)
            (marks / f"{rank} in {spread.members}").touch()
            time.sleep(0.05)
        spread.serve()
        return [len(layer.own) for layer in spread._layers]


DOWN = "model.layers.1.mlp.experts.down_proj"
TUNED = {"lm_head.weight": (-1, -1), DOWN: (0, -1, -1)}


def tuned_copy(path, name, index):
    """Differs in one value, at the end of a tensor."""
    model = make_model("qwen3_moe")
    model.get_parameter(name).data[index] += 1
    model.save_pretrained(path, max_shard_size="100KB")
    return path


@pytest.mark.slow
def test_a_restarted_rank_joins_and_takes_its_experts_back(folder, tmp_path):
    others = [tuned_copy(tmp_path / name, name, index) for name, index in TUNED.items()]
    with Job(3, store="tcp") as job:
        job.start(answers_until_told, folder / "qwen3_moe", job.folder)
        job.expect_mark(1, [0, 1, 2])
        job.kill(0)
        job.expect_mark(1, [1, 2])
        for other in others:
            job.start(answers_until_told, other, job.folder, ranks=[0])
            assert "must load the checkpoint that the others have" in str(job.result(0))
        job.start(answers_until_told, folder / "qwen3_moe", job.folder, ranks=[0])
        job.expect_mark(0, [0, 1, 2])
        (job.folder / "end").touch()
        assert [job.result(rank) for rank in range(3)] == [[3] * 3, [3] * 3, [2] * 3]


@torch.no_grad()
def outlives_rank_0(rank, paths):
    with load(rank, paths[rank]) as spread:
        spread.serve()
        if rank == 0:
            strike("kill")
        spread.serve()


def test_a_lost_expert_is_not_read_from_another_checkpoint(folder, tmp_path):
    paths = [folder / "qwen3_moe", tuned_copy(tmp_path / "tuned", DOWN, TUNED[DOWN])]
    with Job(2) as job:
        job.start(outlives_rank_0, paths)
        assert "expert 0 of model.layers.1.mlp.experts differs" in str(job.result(1))


def test_a_fingerprint_covers_each_tensor_and_the_folder_may_be_relative(tmp_path, monkeypatch):
    model, found = make_model("qwen3_moe"), []
    for name in ("first", "same", "tuned", "dense"):
        if name == "tuned":
            model.model.layers[0].mlp.experts.down_proj.data[1] += 1
        if name == "dense":
            model.lm_head.weight.data[-1, -1] += 1
        model.save_pretrained(tmp_path / name)
        monkeypatch.chdir(tmp_path)
        with load_spread(name, elastic=True, device="cpu") as spread:
            monkeypatch.chdir(tmp_path / name)
            found.append(spread._fingerprint)
            assert spread._checkpoint.read(spread._layers[0].name, [1]).keys() == {1}
    assert found[0] == found[1] != found[2] != found[3]
