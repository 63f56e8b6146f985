"""Replayed engines that share a cache server or a remote tier, and hand prompts over."""

import contextlib
import time

import pytest
import redis_server
from cache_server import CacheServer
from in_process import run
from redis_server import wait_until
from vllm_replay import CHUNK, Delayed, expected, prompt

from tokenferry import KVStore
from tokenferry.integrations.vllm import _saves, _worker

PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}
PATIENT = {"handover_timeout": 60}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys"
    run("keygen", path)
    return str(path)


@pytest.fixture(scope="module")
def server():
    with CacheServer("64MiB") as server:
        yield server


@pytest.fixture
def replay(keys, cpu_replay):
    def make(kinds=None, **options):
        engine = cpu_replay(kinds, **options | {"key_file": keys})
        engine.step()  # The workers' first report.
        return engine

    return make


@pytest.fixture
def on_server(server):
    return {"cache": str(server.socket)}


def assert_let_go(engine):
    """A server hears of the scheduler's releases on another connection than the worker's."""
    wait_until(lambda: engine.stats("leased_chunks") == 0)
    engine.assert_nothing_held()


def prefill(engine, tokens, **fields):
    """As soon as a proxy would have the response."""
    request = engine.submit(tokens, 1, kv_transfer_params=PREFILL, **fields)
    engine.step_until(request.is_finished)
    return request.returned_params


def run_both(first, second):
    deadline = time.monotonic() + 90
    while first.busy or second.busy:
        assert time.monotonic() < deadline
        second.step()
        first.step()


@pytest.mark.parametrize(
    ("seed", "shape"),
    list(enumerate([{"direct": True}, {"ranks": 2}, {"ranks": 2, "mla": True, "layerwise": True}])),
    ids=["in_process", "heads", "mla"],
)
def test_a_replica_finds_the_others_prompt_without_a_step(replay, on_server, seed, shape):
    first, second = (replay(**on_server, **shape) for _ in range(2))
    assert first.answer(prompt(seed)) == 0
    request = second.submit(prompt(seed))
    second.step()
    assert request.restored == 4 * CHUNK
    second.run(20)
    assert request.output == expected(prompt(seed), 3)
    assert second.answer(prompt(seed + 10)) == 0
    assert_let_go(second)
    # The workers, whose audit log it is, have seen the hit and the miss.
    stats = second.workers[0].store.stats()
    assert (stats["lookup_tokens"], stats["hit_tokens"]) == (8 * CHUNK, 4 * CHUNK)
    figures = second.scheduler.figures.take()
    assert figures["capacity_bytes"] == {"pool": 64 * 2**20}
    assert (figures["restored_tokens"], figures["connected"]) == ({"pool": 4 * CHUNK}, 1)


def test_an_engine_outlives_its_server_and_joins_the_next(replay, tmp_path, monkeypatch):
    monkeypatch.setattr(_worker, "STATUS_SECONDS", 0)
    with CacheServer(disk=tmp_path / "kv", disk_capacity="32MiB") as server:
        engine = replay(cache=str(server.socket), **PATIENT)
        assert "answered; the pool of 16.0 MiB fits" in engine.workers[0].start_up_line()
        params = prefill(engine, prompt(1))
        engine.run(20)
        assert engine.workers[0].store.flush()
        server.stop()
        engine.forget()
        assert engine.answer(prompt(1), kv_transfer_params=params) == 0
        figures = engine.scheduler.figures.take()
        assert (figures["connected"], figures["handovers"]) == (0, {"short": 1})
        assert figures["handover_wait_seconds"][0] < PATIENT["handover_timeout"]
        assert "did not answer" in engine.workers[0].start_up_line()
        server.start()
        wait_until(lambda: engine.forget() or engine.answer(prompt(1)))
        assert "and held 4 chunks" in engine.workers[0].start_up_line()
        engine.close()


def test_the_scheduler_leaves_a_server_with_a_remote_tier_to_the_workers(replay, tmp_path):
    with redis_server.Server(tmp_path) as remote, CacheServer(remote=remote.url) as server:
        for direct in (False, True):
            engine = replay(cache=str(server.socket), direct=direct)
            request = engine.submit(prompt(1))
            assert engine.scheduler.match(request, 0) == (None, False)
            engine.run(20)
            assert request.restored == 4 * CHUNK * direct
            engine.close()


@pytest.mark.parametrize("way", ["server", "remote", "windowed", "recurrent"])
def test_the_decode_server_waits_for_the_promise_and_serves_others(
    replay, on_server, tmp_path, monkeypatch, way
):
    kinds = {"windowed": ("window", "full"), "recurrent": ("state", "full")}.get(way)
    with contextlib.ExitStack() as stack:
        shared = on_server
        if way == "remote":
            shared = {"remote": stack.enter_context(redis_server.Server(tmp_path)).url}
        first = replay(kinds, role={"loads": False}, **shared, **PATIENT)
        second = replay(kinds, role={"saves": False}, **shared, **PATIENT)
        monkeypatch.setattr(_saves, "PATIENCE", 0)  # It must not apply to a promised save.
        saves = Delayed(monkeypatch, "save")
        prompts = [prompt(20), prompt(21, 3 * CHUNK)]
        promises = [prefill(first, tokens) for tokens in prompts]
        assert all(p["do_remote_prefill"] and not p["do_remote_decode"] for p in promises)
        each = zip(prompts, promises, strict=True)
        waiting = [second.submit(tokens, kv_transfer_params=params) for tokens, params in each]
        other = second.submit(prompt(22))
        second.step_until(lambda: first.step() or other.finished)
        assert not any(request.num_computed_tokens for request in waiting)
        saves.open = True
        run_both(first, second)
        # The last token is always computed, and with it its block or, without a stop, its chunk.
        assert [r.restored for r in waiting] == [4 * CHUNK, 2 * CHUNK + (0 if kinds else 16)]
        assert [r.output for r in waiting] == [expected(tokens, 3) for tokens in prompts]
        figures = second.scheduler.figures.take()
        assert figures["handovers"] == {"whole": 2}
        assert list(figures["restored_tokens"]) == ["remote" if way == "remote" else "pool"]
        assert_let_go(second)
        first.close()
        second.close()


def test_a_broken_promise_costs_the_deadline_and_keeps_what_has_come(replay, on_server, caplog):
    engine = replay(**on_server, handover_timeout=0.05)
    params = prefill(engine, prompt(30)[: 2 * CHUNK + 1]) | {"tokenferry_tokens": 4 * CHUNK}
    engine.run(20)
    engine.forget()
    assert engine.answer(prompt(30), kv_transfer_params=params) == 2 * CHUNK
    figures = engine.scheduler.figures.take()
    assert figures["handovers"] == {"short": 1}
    assert figures["handover_wait_seconds"][0] >= 0.05
    assert f"{2 * CHUNK} of {4 * CHUNK} promised tokens arrived" in caplog.text


@pytest.mark.parametrize("kinds", [("window", "full"), ("state",)], ids="+".join)
def test_a_pin_covers_the_checkpoint_at_the_prompts_end(replay, monkeypatch, kinds):
    pinned, pin = [], KVStore.pin
    monkeypatch.setattr(KVStore, "pin", lambda *given, **named: pinned.append(pin(*given, **named)))
    engine = replay(kinds)
    for _ in range(2):  # The second has nothing new to save.
        engine.forget()
        engine.answer(prompt(1, 3 * CHUNK), xargs={"tokenferry_pin_seconds": 60})
    assert pinned == [2 * CHUNK] * 2


def test_an_abort_ends_the_wait(replay, on_server):
    engine = replay(**on_server, **PATIENT)
    params = {"do_remote_prefill": True, "tokenferry_tokens": CHUNK}
    request = engine.submit(prompt(31), kv_transfer_params=params)
    for _ in range(5):
        engine.step()
    engine.finish(request)
    engine.run(20)
    assert_let_go(engine)


def test_nothing_is_promised_that_will_not_be_found(replay, on_server):
    engine = replay(**on_server)
    assert prefill(engine, prompt(40))["tokenferry_tokens"] == 4 * CHUNK
    assert prefill(engine, prompt(41, CHUNK - 1))["tokenferry_tokens"] == 0
    assert prefill(engine, prompt(42), xargs={"tokenferry_save": 0})["tokenferry_tokens"] == 0
    engine.scheduler.reset()
    assert prefill(engine, prompt(43))["tokenferry_tokens"] == 0
    engine.run(20)
    assert prefill(replay(), prompt(40)) is None  # Its pool is its own.


@pytest.mark.parametrize(
    "params",
    [
        "text",
        {"do_remote_prefill": True, "remote_block_ids": [1, 2]},
        {"do_remote_prefill": True, "tokenferry_tokens": "many"},
        {"do_remote_prefill": True, "tokenferry_tokens": -1},
    ],
)
def test_other_parameters_cause_no_wait(replay, on_server, params):
    engine = replay(**on_server, role={"saves": False}, **PATIENT)
    assert engine.answer(prompt(50), kv_transfer_params=params) == 0
