"""The examples, run as their first lines say."""

import os
import subprocess
import sys

import pytest
from paths import ROOT
from redis_server import Server

EXAMPLE = ROOT / "examples/train_moe.py"


@pytest.mark.parametrize(
    "options",
    [["--checkpoint"], pytest.param([], marks=pytest.mark.slow)],
    ids=["checkpointed", "plain"],
)
def test_the_loss_on_two_ranks_falls_and_follows_one_process(device, options):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    done = subprocess.run(
        [sys.executable, *launcher, "--nproc-per-node=2", EXAMPLE, "--steps=21", *options],
        env=os.environ | hidden | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    table = done.stdout.split("in one process\n")[1].splitlines()
    steps, on_ranks, plain = zip(*(map(float, line.split()) for line in table), strict=True)
    assert steps == (0, 5, 10, 15, 20)
    assert on_ranks[-1] < on_ranks[0] / 3
    assert on_ranks == pytest.approx(plain, rel=1e-3)


@pytest.mark.slow
def test_a_context_passes_from_prefill_to_decode(tmp_path_factory, key_file):
    def run(role, url, *prompt):
        program, context = (EXAMPLE.with_name(n) for n in ("prefill_decode.py", "harbour.txt"))
        command = [sys.executable, program, role, url, key_file, context, *prompt]
        first, answer = subprocess.check_output(command, text=True).split("\n", 1)
        return int(first.split()[1]), answer

    with Server(tmp_path_factory.mktemp("r")) as server:
        assert run("prefill", server.url)[0] == 0
        restored, answer = run("decode", server.url, "--prompt", "The ferry for horses is")
    assert restored >= 512
    assert len(answer) > 50
