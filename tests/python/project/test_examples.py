"""The examples, run as their first lines say."""

import os
import runpy
import subprocess
import sys

import pytest
from paths import ROOT
from redis_server import Server
from tiny_models import make_model, make_tokenizer

EXAMPLES = ROOT / "examples"


def on_two_ranks(device, program, *options):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    done = subprocess.run(
        [sys.executable, *launcher, "--nproc-per-node=2", EXAMPLES / program, *options],
        env=os.environ | hidden | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_layer_on_two_ranks_is_right(device):
    assert on_two_ranks(device, "moe_layer.py").count("its result is right") == 2


@pytest.mark.parametrize(
    "options",
    [["--checkpoint"], pytest.param([], marks=pytest.mark.slow)],
    ids=["checkpointed", "plain"],
)
def test_the_loss_on_two_ranks_falls_and_follows_one_process(device, options):
    printed = on_two_ranks(device, "train_moe.py", "--steps=21", *options)
    table = printed.split("in one process\n")[1].splitlines()
    steps, on_ranks, plain = zip(*(map(float, line.split()) for line in table), strict=True)
    assert steps == (0, 5, 10, 15, 20)
    assert on_ranks[-1] < on_ranks[0] / 3
    assert on_ranks == pytest.approx(plain, rel=1e-3)


def test_decode_answers_the_same_after_a_prefill(tmp_path, key_file, monkeypatch, capsys):
    make_model("llama").save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "context.txt").write_text("The ferry leaves at nine. " * 6)

    def run(role, url):
        line = ["", role, url, key_file, tmp_path / "context.txt", "--model", tmp_path / "model"]
        monkeypatch.setattr(sys, "argv", [*map(str, line)])
        runpy.run_path(str(EXAMPLES / "prefill_decode.py"), run_name="__main__")
        first, answer = capsys.readouterr().out.split("\n", 1)
        return int(first.split()[1]), answer

    def server(name):
        (tmp_path / name).mkdir()
        return Server(tmp_path / name)

    with server("a") as empty, server("b") as shared:
        restored, answer = run("decode", empty.url)
        assert (restored, run("prefill", shared.url)[0]) == (0, 0)
        assert run("decode", shared.url) == (128, answer)
    assert answer.strip()


@pytest.mark.slow
def test_a_context_passes_from_prefill_to_decode(tmp_path_factory, key_file):
    def run(role, url, *prompt):
        program, context = (EXAMPLES / n for n in ("prefill_decode.py", "harbour.txt"))
        command = [sys.executable, program, role, url, key_file, context, *prompt]
        first, answer = subprocess.check_output(command, text=True).split("\n", 1)
        return int(first.split()[1]), answer

    with Server(tmp_path_factory.mktemp("r")) as server:
        assert run("prefill", server.url)[0] == 0
        restored, answer = run("decode", server.url, "--prompt", "The ferry for horses is")
    assert restored >= 512
    assert len(answer) > 50
