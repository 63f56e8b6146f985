"""`tune`, `bench model` and `bench ep` between hosts, at tiny sizes."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hosts import INTERFACE, Hosts, either_transport
from ranks import run_ranks
from tiny_models import make_model

from tokenferry import Credentials, Error, InvalidArgument
from tokenferry.bench import model as model_bench
from tokenferry.bench.ep import ExchangeBench, RankStage, Shape
from tokenferry.bench.tune import Case, Tuner
from tokenferry.cli import bench_hosts
from tokenferry.cli.certs import certs
from tokenferry.planning import tuning

CPU = torch.device("cpu")
SHAPE = Shape(hidden=1024, top_k=4, experts=8)
WIDTHS = model_bench.Widths(
    layers=2, hidden=64, expert_hidden=32, experts=8, top_k=4, vocabulary=99
)
TINY_MODEL = "--layers 1 --hidden 64 --expert-hidden 32 --experts 8 --tokens 16 --rounds 1"


def tuned(rank, folder):
    os.environ["TOKENFERRY_TUNING"] = str(folder / f"host{rank // 2}.json")
    tuner = Tuner(RankStage(CPU), SHAPE, 64)
    case = tuner.measure(16, seconds=0)
    assert list(case.timings) == ["direct", "direct_packed", "relay", "relay_packed"]
    assert case.timings[case.best].median == min(one.median for one in case.timings.values())
    assert case.auto.startswith("relay")
    bests = {64: "relay_packed", 1: "direct", 4: "direct", 16: "relay"}
    winners = tuner.keep([Case(tokens, {}, best, "", 1) for tokens, best in bests.items()])
    assert winners == [(0, False, False), (9, True, False), (33, True, True)]
    assert tuning.find(tuner.setting) == winners
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENFERRY_TUNING", str(folder / "a.pem/tuning.json"))
        with pytest.raises(Error, match="another rank" if rank % 2 else "cannot be written"):
            tuner.keep([case])


def counted(rank, folder):
    """It runs after `tuned`, so "auto" relays 32 tokens and does not pack them."""
    proof = Credentials(folder / "a.pem", folder / "a.key", folder / "ca.pem", ["a"])
    case = ExchangeBench(SHAPE, CPU, None, "auto", proof).measure(32, seconds=0)
    assert list(case.timings)[:4] == ["floor", "tokenferry", "tokenferry_sealed", "pytorch_gloo"]
    rows = {name: size / (4 * 32 * 2 * 2048) for name, size in case.network_bytes.items()}
    assert rows == pytest.approx({"tokenferry": 1, "tokenferry_sealed": 1, "pytorch_gloo": 2}, 0.1)


def modelled():
    stage = RankStage(CPU)
    model = model_bench.random_model(WIDTHS, torch.float32, stage)
    bench = model_bench.ModelBench(model, stage)
    weight = model.model.layers[1].mlp.experts.down_proj
    assert (weight.shape, weight.unique().numel() > 1000) == ((2, 64, 32), True)
    result = bench.measure(24, 1, lambda step: None)
    assert list(result.timings) == ["tokenferry", "pytorch_gloo"]
    assert all(0 < share < 1 for share in result.exchange_share.values())
    assert result.difference < 1e-5

    right = model_bench.torch_round_trip
    model_bench.torch_round_trip = lambda x, ids, *rest: right(x, (ids + 1) % 8, *rest)
    with pytest.raises(Error, match="logits differ"):
        bench.measure(24, 1, lambda step: None)


def between_hosts(rank, folder):
    tuned(rank, folder)
    counted(rank, folder)
    modelled()


@either_transport
def test_tune_ep_and_model_between_hosts(tmp_path):
    certs(tmp_path, ["a"])
    run_ranks(4, between_hosts, tmp_path, hosts=[2, 2])


def on_one_host(rank, device):
    stage = RankStage(torch.device(device))
    tuner = Tuner(stage, SHAPE, 4)
    assert tuner.keep([tuner.measure(4, seconds=0)]) == []
    assert not tuning.path().exists()
    for name in ("deepseek_v3", "qwen3_moe"):
        bench = model_bench.ModelBench(make_model(name), stage)
        assert bench.measure(9, 1, lambda step: None).difference < 1e-4
    with pytest.raises(InvalidArgument, match="has no experts"):
        model_bench.ModelBench(make_model("llama"), stage)
    if dist.get_world_size() == 2:
        with pytest.raises(InvalidArgument, match="must divide among 2 ranks"):
            model_bench.ModelBench(make_model("gpt_oss"), stage)


def test_one_host_keeps_no_tuning_and_runs_loaded_models(device):
    run_ranks(2 if device == "cpu" else 1, on_one_host, device)


def test_credentials_come_whole_or_not_at_all():
    assert bench_hosts.credentials(None, None, None, None) is None
    with pytest.raises(InvalidArgument, match="must be given together"):
        bench_hosts.credentials(Path("a.pem"), Path("a.key"), None, ["a"])


def test_bench_model_prints_and_draws(tmp_path):
    line = [sys.executable, "-m", "tokenferry", "bench", "model", "--ranks", "1", "--device", "cpu"]
    printed = subprocess.check_output(
        [*line, *TINY_MODEL.split(), "--plot", tmp_path / "model.png"], text=True
    )
    for words in ("random weights", "a vocabulary of 4,096", "pytorch", "logits differ by"):
        assert words in printed
    assert (tmp_path / "model.png").read_bytes().startswith(b"\x89PNG")


def torchrun(hosts, folder, arguments):
    """Runs a command on two ranks of each host, and returns its JSON."""
    with ExitStack() as stack:
        nodes = []
        for host in range(2):
            line = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2]
            line += ["--nproc-per-node", 2, "--node-rank", host, "--master-addr", hosts.address(0)]
            line += ["-m", "tokenferry", *arguments.split(), "--device", "cpu", "--json"]
            own = {"GLOO_SOCKET_IFNAME": INTERFACE, "TOKENFERRY_TUNING": f"{folder}/{host}.json"}
            node = subprocess.Popen(
                hosts.command(host, line), env=os.environ | own, stdout=subprocess.PIPE, cwd=folder
            )
            nodes.append(stack.enter_context(node))
            stack.callback(node.terminate)
        printed = [node.communicate(timeout=300)[0] for node in nodes]
    assert ([node.returncode for node in nodes], printed[1]) == ([0, 0], b"")
    return json.loads(printed[0])


@pytest.mark.slow
@either_transport
def test_the_commands_span_hosts_under_torchrun(tmp_path):
    certs(tmp_path, ["a"])
    shape = "--tokens 32 --hidden 1024 --experts 8 --top-k 4 --seconds 0"
    sealed = "--certificate a.pem --key a.key --ca ca.pem --allow a"
    with Hosts(2, "1gbit") as hosts:
        tune = torchrun(hosts, tmp_path, f"tune {shape} --tokens 2 --plot tune.png")
        ep = torchrun(hosts, tmp_path, f"bench ep {shape} --algorithm relay {sealed}")
        model = torchrun(hosts, tmp_path, f"bench model {TINY_MODEL}")
    assert [result["hosts"] for result in (tune, ep, model)] == [[2, 2]] * 3
    for host in range(2):
        (entry,) = json.loads((tmp_path / f"{host}.json").read_text())["entries"]
        assert entry["choices"] == tune["choices"]
    assert (tmp_path / "tune.png").read_bytes().startswith(b"\x89PNG")
    sent = ep["cases"][0]["network_bytes"]
    assert sent["tokenferry_sealed"] < 0.6 * sent["pytorch_gloo"]
    assert model["difference"] < 0.1
