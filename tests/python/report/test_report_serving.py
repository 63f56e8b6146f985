"""The serving figures of `tokenferry report`, on traces with known times."""

import json

import pytest
from in_process import run


def span(category, name, start_ms, length_ms, **args):
    times = {"ts": start_ms * 1000, "dur": length_ms * 1000}
    return {"ph": "X", "cat": category, "name": name, "args": args} | times


def admit(tokens, external=0):
    flags = {"other_connectors": 0, "resumed": 0, "again": 0, "eligible": 1, "reads_engine": 1}
    return span("serving", "admit", 0, 0, tokens=tokens, engine=0, external=external, **flags)


def load(length_ms, tokens, disk=0, remote=0):
    sizes = {"bytes": 100, "stored_bytes": 100, "disk_bytes": disk, "remote_bytes": remote}
    return span("transfer", "load", 0, length_ms, tokens=tokens, **sizes)


@pytest.fixture
def report(tmp_path):
    def of(*ranks):
        for rank, events in enumerate(ranks):
            first = {"ph": "M", "name": "tokenferry", "args": {"version": 1, "rank": rank}}
            (tmp_path / f"{rank}.json").write_text(json.dumps([first, *events]))
        text = " ".join(run("report", tmp_path).split())
        return json.loads(run("report", tmp_path, "--json")), text

    return of


def test_times_and_the_rate_of_prefill(report):
    events = [admit(1100, external=1000) for _ in range(100)]
    events += [span("serving", "restore", 0, ms, resumed=0, disk=1000) for ms in range(1, 101)]
    events += [
        span("serving", "prefill", 0, 9000, tokens=1000),  # A warm-up.
        span("serving", "prefill", 10_000, 80, tokens=1000),  # These two share the device.
        span("serving", "prefill", 10_020, 80, tokens=3000),
        *(span("serving", "prefill", 11_000 + 20 * n, 10, tokens=100) for n in range(100)),
    ]
    figures, text = report([*events, load(1, 1000)], [load(2, 1000)])
    serving = figures["serving"]
    (disk,) = serving["restores"]
    assert (disk["count"], disk["median_seconds"], disk["p99_seconds"]) == (100, 0.05, 0.099)
    assert (serving["prefill_rate"], serving["restored_tokens"]) == (40_000, 100_000)
    assert serving["estimated_prefill_seconds_avoided"] == 2.5
    assert "waited longer for restores from disk" in text


def test_without_requests_the_loads_tell_the_tiers(report):
    figures, text = report([load(1, 400), load(9, 400, disk=25, remote=50)], [load(3, 400)])
    serving = figures["serving"]
    assert serving["tokens"] == {"pool": 900, "disk": 100, "remote": 200}
    assert (serving["requests"], serving["vllm"], serving["prefill_rate"]) == (None, None, None)
    assert text.startswith("1,200 tokens restored, summed over 2 traces")
    assert "hit rate cannot be derived" in text


def test_a_running_server_has_one_hit_rate_and_no_broken_trace(report, tmp_path):
    lookup = span("exposed", "lookup", 0, 1, tokens=256, hit_tokens=256)
    assert "lookups hit 100.0%" in report([lookup, load(1, 256)])[1]
    assert "lookups hit" not in report([lookup, load(1, 256), admit(500, external=256)])[1]
    (trace := tmp_path / "0.json").write_text(trace.read_text()[:-1] + ",")
    assert "as while its process runs" in " ".join(run("report", tmp_path).split())


def test_a_malformed_event_adds_nothing(report):
    bad = [span("serving", "admit", 0, 0, tokens=5), admit(-1), span("serving", "restore", 0, 1)]
    figures, text = report([admit(10), load(1, 1), *bad])
    assert (figures["serving"]["prompt_tokens"], figures["serving"]["restores"]) == (10, [])
    assert all(words in text for words in ("left out: 3", "Nothing was restored"))
