"""`tokenferry report` on what the connector traces, under a replay of vLLM's calls."""

import json

import pytest
from in_process import run
from vllm_replay import CHUNK, Replay, prompt

import tokenferry

LENGTH = 4 * CHUNK + 5


def report(trace, *options):
    return json.loads(run("report", trace, "--json", *options))["serving"]


@pytest.mark.parametrize(
    "options",
    [{}, {"ranks": 2, "ahead": False}, {"ranks": 2, "mla": True}, {"layerwise": True}],
    ids=["one", "heads", "mla", "layerwise"],
)
def test_each_prompt_token_has_one_source(tmp_path, options):
    options = options | {"disk": str(tmp_path / "kv"), "seal": False}
    first = Replay(**options)
    first.answer(prompt(1))
    first.close()
    with tokenferry.observe(trace := tmp_path / "trace.json"):
        engine = Replay(**options)
        restored = [engine.answer(prompt(seed), count=1) for seed in (1, 2, 2)]
        engine.forget()
        restored += [engine.answer(prompt(2)), engine.answer(prompt(2), resumable=True)]
        engine.close()
    assert restored == [4 * CHUNK, 0, 0, 4 * CHUNK, 0]
    serving = report(trace, "--prefill-rate", 4 * CHUNK)
    assert {source: count for source, count in serving["tokens"].items() if count} == {
        "engine": 8 * CHUNK,
        "pool": 4 * CHUNK,
        "disk": 4 * CHUNK,
        "computed": LENGTH + 4 * 5,
    }
    assert (serving["requests"], serving["ineligible_requests"]) == (5, 1)
    assert [(one["tier"], one["count"]) for one in serving["restores"]] == [
        ("pool", 1),
        ("disk", 1),
    ]
    assert serving["estimated_prefill_seconds_avoided"] == 2
    assert list(serving["vllm"].values()) == [
        5 * LENGTH,
        *(8 * CHUNK, 5 * LENGTH - 8 * CHUNK, 8 * CHUNK),
    ]
    prefills = [
        e["args"]["tokens"] for e in json.loads(trace.read_text()) if e["name"] == "prefill"
    ]
    assert prefills == [5, LENGTH, 5, 5, 5]
    text = run("report", trace)
    assert (text.startswith("5 requests: "), "AllToAll" in text) == (True, False)


def test_a_failed_load_is_a_hit_for_vllm_alone(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise tokenferry.Error("the disk is gone")

    with tokenferry.observe(trace := tmp_path / "trace.json"):
        engine = Replay()
        engine.answer(prompt(1))
        engine.forget()
        monkeypatch.setattr(tokenferry.KVStore, "load", fail)
        engine.answer(prompt(1))
        engine.close()
    serving = report(trace)
    assert (serving["requests"], serving["readmitted_requests"]) == (2, 1)
    assert (serving["restored_tokens"], serving["tokens"]["not_restored"]) == (0, 4 * CHUNK)
    assert serving["vllm"]["external_prefix_cache_hits"] == 4 * CHUNK
    text = " ".join(run("report", trace).split())
    assert all(words in text for words in ("when its load starts", "again after a failed load"))


def test_a_preempted_request_counts_once(tmp_path):
    with tokenferry.observe(trace := tmp_path / "trace.json"):
        engine = Replay()
        request = engine.submit(prompt(1), count=200)
        engine.step_until(lambda: engine.stats("stored_bytes") and len(request.output) > 20)
        engine.preempt(request)
        engine.step_until(lambda: len(engine.blocks.free) == 64 or not request.num_computed_tokens)
        engine.blocks.forget()
        engine.run(20)
        engine.close()
    serving = report(trace)
    assert (serving["requests"], serving["tokens"]["computed"]) == (1, LENGTH)
    assert serving["resumed_tokens"] == request.restored > 0
