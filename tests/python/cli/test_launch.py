"""`tokenferry launch` and `tokenferry store`."""

import subprocess
import sys

import pytest
from gloo_lines import without_gloo
from in_process import refusal

PROGRAM = """
import os, sys, time, torch, torch.distributed as dist, tokenferry

dist.init_process_group("gloo")
rank, restarted = dist.get_rank(), "TORCH_GLOO_LAZY_INIT" in os.environ
x, ids, recoveries, step, end = torch.ones(1, 4), torch.tensor([[0, 1]]), [], 0, 10**9
shape = dict(num_experts=2, hidden=4, top_k=2, dtype=x.dtype, device="cpu")
with tokenferry.ExpertGroup(**shape, elastic=True, timeout=60) as ep:
    while step < end:
        try:
            assert ep.apply(x, ids, torch.ones(1, 2), lambda batch: batch.x).tolist() == [[2] * 4]
            step += 1
            time.sleep(0.01)
            if rank == 0 and not restarted:
                os.kill(os.getpid(), 9)
        except tokenferry.PeerLost:
            step = ep.recover(step)
            end = step + 2 if ep.members == [0, 1] else end
sys.stdout.write(f"{sys.argv[1:]} {rank} {restarted}\\n")
"""
COMMAND = [sys.executable, "-m", "tokenferry"]
EXPECTED = ["['--ranks', 'x'] 0 True", "['--ranks', 'x'] 1 False"]


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "program.py").write_text(PROGRAM)
    return [tmp_path / "program.py", "--ranks", "x"]


def test_rank_0_is_restarted_and_joins_while_the_other_runs_on(program):
    line = [*COMMAND, "launch", "--ranks", "2", *program]
    done = subprocess.run(line, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert sorted(without_gloo(done.stdout)) == EXPECTED
    assert "rank 0 ended with signal 9; restarting it" in done.stderr
    assert "store runs inside" not in done.stderr


@pytest.mark.slow
def test_two_launchers_share_a_store(program):
    piped = {"stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "store", "--listen", "127.0.0.1:0"], **piped) as store:
        launchers = []
        try:
            line = [*COMMAND, "launch", "--store", store.stdout.readline().split()[-1]]
            line += ["--world-size", "2", "--ranks", "1", "--first-rank"]
            launchers += [subprocess.Popen([*line, rank, *program], **piped) for rank in "01"]
            assert [one.communicate(timeout=300)[0].strip() for one in launchers] == EXPECTED
        finally:
            for process in (*launchers, store):
                process.terminate()
    assert store.returncode == 0


@pytest.mark.slow
def test_a_job_in_which_no_rank_finishes_fails(tmp_path):
    (tmp_path / "program.py").write_text("raise SystemExit(3)")
    line = [*COMMAND, "launch", "--ranks", "1", "--restarts", "2", tmp_path / "program.py"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr.count("rank 0 ended with status 3")) == (1, 3)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("launch --ranks 2 --world-size 4 a.py", "needs --store"),
        ("launch --ranks 2 --first-rank 1 a.py", "at most --world-size"),
        ("launch --ranks 2 --store nowhere a.py", "must be HOST:PORT"),
        ("store --listen :80", "must be HOST:PORT"),
    ],
)
def test_refusals(line, words):
    assert words in refusal(*line.split())
