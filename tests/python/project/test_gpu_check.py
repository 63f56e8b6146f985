"""scripts/gpu-check.sh, with fakes of Python and of `timeout`."""

import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from paths import ROOT

SCRIPT = ROOT / "scripts/gpu-check.sh"
CORE = ["tests-experts", "tests-kv", "tests-other", "doctor", "bench-ep", "bench-kv"]
FAKES = {
    "python": """echo "ran $* after $(cat results/summary.txt 2>/dev/null | wc -l) results"
        case "$*" in *"${FAILS:-none}"*) exit "$STATUS" ;; esac""",
    "timeout": 'echo "$3" >> limits; shift 3; exec "$@"',
}


@pytest.fixture
def check(tmp_path):
    (tmp_path / "scripts").mkdir()
    shutil.copy(SCRIPT, tmp_path / "scripts")
    for name, text in FAKES.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def lines(name):
        return (tmp_path / name).read_text().splitlines() if (tmp_path / name).exists() else []

    def run(**variables):
        variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "RESULTS": "results"}
        command = [tmp_path / "scripts/gpu-check.sh", tmp_path / "python"]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
        return SimpleNamespace(
            done=done,
            summary=dict(line.split(": ") for line in lines("results/summary.txt")),
            ran=[line for line in lines("results/output.log") if line.startswith("ran")],
            limits=[int(line) for line in lines("limits")],
        )

    return run


def test_builds_for_this_gpu_then_tests_then_measures(check):
    run = check()
    assert run.done.returncode == 0, run.done.stderr
    assert list(run.summary) == ["build", *CORE]
    assert "CMAKE_CUDA_ARCHITECTURES=native" in run.ran[0]
    for index, line in enumerate(run.ran):
        assert line.endswith(f"after {index} results")
        assert line in run.done.stdout


@pytest.mark.parametrize("steps", ["core", "more", "long"])
def test_the_limits_of_a_set_add_up_to_less_than_the_default_deadline(check, steps):
    run = check(STEPS=steps, DEADLINE="9999")
    # The fakes take next to no time, so the last step is left with the limits of all.
    assert run.limits[1:] == sorted(run.limits[1:])
    assert 300 < run.limits[-1] + 5 < 570


@pytest.mark.parametrize(("status", "words"), [("1", "status 1"), ("124", "stopped after")])
def test_goes_on_after_a_failure_and_says_how_to_repeat_it(check, status, words):
    run = check(STEPS="doctor bench-ep", FAILS="doctor", STATUS=status)
    assert run.done.returncode == 1
    assert words in run.summary["doctor"]
    assert run.summary["bench-ep"].startswith("passed")
    assert run.done.stdout.endswith('make gpu-check STEPS="doctor"\n')


def test_starts_no_step_that_would_pass_the_deadline(check):
    run = check(STEPS="bench-ttft-1m doctor", DEADLINE="200")
    assert run.summary["bench-ttft-1m"].startswith("NOT RUN")
    assert run.summary["doctor"].startswith("passed")
    assert max(run.limits) + 5 <= 200
    assert run.done.stdout.endswith('STEPS="bench-ttft-1m"\n')


def test_stops_after_a_failed_build(check):
    run = check(FAILS="pip install", STATUS="1")
    assert (run.done.returncode, list(run.summary)) == (1, ["build"])


def test_refuses_an_unknown_step_before_it_builds(check):
    run = check(STEPS="doctor bench")
    assert (run.done.returncode, run.ran) == (2, [])
    assert run.done.stderr.endswith("got bench\n")
