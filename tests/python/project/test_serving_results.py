"""The figures of scripts/bench-serving.py."""

import runpy

import pytest
from paths import ROOT


def a_round(seconds, turn, waits, **sources):
    requests = [{"turn": turn, "first_token_seconds": wait, "answer": [7, 7]} for wait in waits]
    return {"seconds": seconds, "requests": requests} | sources


def test_rounds_are_pooled_and_first_turns_are_no_follow_ups():
    figures = runpy.run_path(str(ROOT / "scripts/serving_results.py"))["Figures"]
    cold = a_round(40, 0, [1000] * 20, own_hits=0, restored=0, computed=100)
    warm = a_round(81, 1, range(101), own_hits=60, restored=200, computed=40)
    found = figures.of([cold, warm])
    assert found.throughput == 2
    assert (found.median, found.p99) == (60, 1000)
    assert (found.follow_up_median, found.follow_up_p99) == (50, 99)
    assert found.shares == pytest.approx({"own_hits": 0.15, "restored": 0.5, "computed": 0.35})
