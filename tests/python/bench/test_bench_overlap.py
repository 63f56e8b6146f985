"""`bench overlap` at tiny sizes: what it reports, and that its checks notice wrong results."""

import json
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import pytest
import torch
from hosts import either_transport
from paths import ROOT
from ranks import run_ranks

from tokenferry import Error, ExpertGroup, cli
from tokenferry.bench import layer, overlap, overlap_calls, overlap_products, peers, timeline
from tokenferry.bench.layer_experts import CpuExperts, Experts
from tokenferry.cli import launch

CPU = torch.device("cpu")
SHAPE = layer.Shape(tokens=41, hidden=136, top_k=3, experts=6)
TINY = ("--tokens", 48, "--hidden", 64, "--layers", 2, "--parts", 3, "--seconds", 0)


def bench(*arguments):
    line = [sys.executable, "-m", "tokenferry", "bench", "overlap", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def team_with_experts(device):
    device = torch.empty(0, device=device).device  # With its index.
    with torch.no_grad(), peers.team(SHAPE, device) as team:
        team.own.experts = (CpuExperts if device == CPU else Experts)(3, SHAPE.hidden, 16, device)
        yield team


def test_a_loopback_run_reports_every_case(device, tmp_path):
    options = ("--device", device, "--ranks", 1, "--json", "--plot", tmp_path / "overlap.png")
    result = json.loads(bench(*TINY, *options))
    cases = result["cases"]
    more = {"products", "graph"} if device == "cuda" else set()
    assert set(cases) == {"apply", "microbatches", "backward", "fp8", *more}
    for case in (cases["apply"], cases["microbatches"]):
        times = {name: timing["median"] for name, timing in case["timings"].items()}
        saved = times["serial"] - times["pipelined"]
        assert case["hidden_share"] == pytest.approx(saved / times["exchange"])
    kinds = sorted(span["kind"] for span in result["timeline"]["pipelined"]["spans"])
    assert kinds == ["combine"] * 3 + ["dispatch"] * 3 + ["experts"] * 3
    assert (cases["apply"]["parts"], result["peers"][:15]) == (3, "a loopback peer")
    assert (tmp_path / "overlap.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_two_processes_are_real_peers():
    printed = bench(*TINY, "--device", "cpu", "--ranks", 2)
    for words in ("; 2 ranks;", "backward pass on 2 ranks", "hidden share", "Graphs need a GPU"):
        assert words in printed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--hidden", 100), "a multiple of 8"),
        (("--local-experts", 2), "at most the 4 experts of all ranks"),
        (("--tokens", 2**30), "GiB are free"),
        (("--layers", 0), "--layers"),
    ],
)
def test_bad_input_gets_one_line(monkeypatch, capsys, arguments, words):
    @contextmanager
    def one_rank(*_):
        yield launch.Rank(0, 1, CPU)

    monkeypatch.setattr(launch, "ranks", one_rank)
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "8")  # So that the command's does not stay.
    monkeypatch.setattr(sys, "argv", ["tokenferry", "bench", "overlap", *map(str, arguments)])
    with pytest.raises(SystemExit, match=r"1|2"):
        cli.main()
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert words in printed.err


@pytest.mark.parametrize("layers", [1, 3])
def test_microbatches_pass_every_layer(device, layers):
    with team_with_experts(device) as team:
        got = team.run(partial(layer.microbatches, layers=layers))
        layer.require_close("this", got, team.run(partial(layer.serial, layers=layers)), 0.1)
        with pytest.raises(Error, match="this gave a wrong result"):
            layer.require_close("this", got, team.run(partial(layer.serial, layers=2)), 0.1)


def test_a_loopback_sends_each_token_once_and_gets_it_back(device, monkeypatch):
    monkeypatch.setenv("TOKENFERRY_COPY_BYTES", "1")
    with team_with_experts(device) as team:
        team.run(layer.serial)
        own, peer = team.own.group.stats(), team.peer.group.stats()
        away = (team.own.inputs[1] >= 3).any(1).sum().item()
    assert (own["replies_received"], peer["replies_sent"], own["replies_sent"]) == (away, away, 0)
    assert own["through_host"] == 1
    assert own["copied_calls"] == peer["copied_calls"] == (device == "cuda")


def test_products_are_timed_in_turns_and_leave_no_call_open():
    with team_with_experts("cpu") as team:
        result = overlap_products.measure(team, 0)
        assert {name: t.rounds for name, t in result.timings.items()} == {"alone": 5, "beside": 5}
        layer.require_close("the exchange", team.run(layer.exchange), team.own.inputs[0])


@pytest.mark.parametrize("failing", ["own", "peer"])
def test_a_failure_in_either_thread_ends_both(failing):
    with team_with_experts("cpu") as team:

        def program(party):
            batch = party.group.dispatch(*party.inputs)
            if party is getattr(team, failing):
                raise ZeroDivisionError
            return party.group.combine(party.work(batch), batch)

        with pytest.raises(ZeroDivisionError):
            team.run(program)


def test_both_kinds_of_experts_compute_the_same():
    shape = layer.Shape(tokens=800, hidden=64, top_k=3, experts=4)
    grouped, blocked = Experts(4, 64, 16, CPU), CpuExperts(4, 64, 16, CPU)
    blocked._up.copy_(grouped._up)
    blocked._down.copy_(grouped._down)
    with overlap_calls.one_rank(shape, CPU) as group:
        results = [
            layer.serial(layer.Party(group, shape.inputs(CPU, 0), experts))
            for experts in (grouped, blocked)
        ]
    layer.require_close("the experts", *results)


def test_a_misplaced_row_is_noticed(monkeypatch):
    right = layer.applied

    def wrong(party, parts):
        y = right(party, parts)
        y[:1] = y[1:2]
        return y

    monkeypatch.setattr(layer, "applied", wrong)
    with team_with_experts("cpu") as team, pytest.raises(Error, match="apply gave a wrong result"):
        overlap.measure_apply(team, 2, 0)


def test_a_graph_must_follow_new_routing(monkeypatch):
    monkeypatch.setattr(overlap_calls, "_capture", lambda trip: trip)
    timings = overlap_calls.measure_graph(SHAPE, CPU, 0)
    assert list(timings) == ["pytorch_eager", "pytorch_graph", "tokenferry_graph"]
    monkeypatch.setattr(overlap_calls, "_capture", lambda trip: partial(tuple, trip()))
    with pytest.raises(Error, match="pytorch_graph gave a wrong result"):
        overlap_calls.measure_graph(SHAPE, CPU, 0)


def test_wrong_fp8_scales_are_noticed(monkeypatch):
    right = ExpertGroup.dispatch

    def wrong(*given, **named):
        batch = right(*given, **named)
        if batch.scales is not None:
            batch.scales[-1, 0] *= 2
        return batch

    monkeypatch.setattr(ExpertGroup, "dispatch", wrong)
    with pytest.raises(Error, match="FP8 dispatch gave a wrong result"):
        overlap_calls.measure_fp8(SHAPE, CPU, 0)


def timelines(rank):
    with team_with_experts("cpu") as team:
        return timeline.record(team, 3)


@either_transport
def test_between_hosts_a_timeline_shows_the_wire():
    for runs in run_ranks(2, timelines, hosts=[1, 1]):
        serial = sorted(runs["serial"].spans, key=lambda span: span.start)
        assert [span.kind for span in serial] == ["dispatch", "experts", "combine"]
        flights = [span for span in runs["pipelined"].spans if span.kind != "experts"]
        assert [span.kind for span in flights] == ["dispatch"] * 3 + ["combine"] * 3
        for spans, run in ((serial, runs["serial"]), (flights, runs["pipelined"])):
            ends = [0, *(at for span in spans for at in (span.start, span.end)), run.seconds]
            assert run.on_the_wire
            assert all(earlier <= later for earlier, later in pairwise(ends))


@pytest.mark.slow
def test_the_script_draws_the_picture(tmp_path):
    script = ROOT / "scripts/overlap-picture.py"
    line = [sys.executable, script, "--tokens=16", "--out", tmp_path / "overlap.png"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=600)
    if "namespaces" in done.stderr or "iproute2" in done.stderr:
        pytest.skip(done.stderr)
    assert "hidden share" in done.stdout, done.stderr
    assert (tmp_path / "overlap.png").read_bytes().startswith(b"\x89PNG")
