"""The connector's logic under a replay of vLLM's calls, on vLLM's page layouts."""

import json
import random
import threading

import pytest
import torch
from pools import map_new_pool, pools
from vllm_replay import CHUNK, LAYOUTS, PAGE, Delayed, expected, prompt

from tokenferry import Error, InvalidArgument, KVStore
from tokenferry.bench import serve
from tokenferry.bench.vllm_blocks import Request
from tokenferry.cli import bench_serve, launch
from tokenferry.integrations.vllm import _hits, _lookups, _pages, _saves
from tokenferry.integrations.vllm._layout import Layout

MODES = pytest.mark.parametrize("layerwise", [False, True], ids=["background", "layerwise"])
RANKS = pytest.mark.parametrize(
    "ranks", [{}, {"ranks": 2}, {"ranks": 3, "mla": True}], ids=["one", "heads", "mla"]
)


def stored(engine, *prompts):
    for tokens in prompts:
        assert engine.serve(tokens) == 0
    engine.forget()
    return engine


def damageable(replay, **options):
    """An engine that has saved prompt(1), and a function that spoils the last chunk saved."""
    before = pools()
    engine = stored(replay(**options), prompt(1))
    pool = map_new_pool(before)

    def damage():
        pool[engine.stats("stored_bytes") - 1] ^= 1

    return engine, damage


@MODES
@pytest.mark.parametrize(
    "pages",
    [
        *({"layout": layout} for layout in LAYOUTS),
        {"layout": "LBHNC", "kernel_tokens": 4},
        {"dtype": torch.float8_e4m3fn, "ranks": 2, "mla": True},
        {"dtype": torch.float16, "pack": False, "seal": False},
    ],
    ids=str,
)
def test_a_dropped_prompt_comes_back(replay, pages, layerwise):
    engine = stored(replay(layerwise=layerwise, **pages), prompt(1))
    engine.computed = 0
    assert engine.serve(prompt(1), count=1) == 4 * CHUNK
    assert engine.computed == 5


@MODES
@RANKS
def test_hits_of_every_shape(replay, ranks, layerwise):
    engine = stored(replay(layerwise=layerwise, **ranks), prompt(1))
    assert engine.serve(prompt(1)[: 4 * CHUNK]) == 4 * CHUNK - PAGE
    engine.forget()
    assert engine.serve(prompt(1)[: CHUNK + PAGE + 1]) == CHUNK
    assert engine.serve(prompt(1)) == 3 * CHUNK - PAGE  # vLLM holds a chunk and a half.
    engine.forget()
    assert engine.serve(prompt(1)[: 2 * CHUNK + 3] + prompt(2)) == 2 * CHUNK


@pytest.mark.parametrize("ahead", [False, True])
def test_the_next_turn_finds_what_was_generated(replay, ahead):
    engine = replay(ahead=ahead)
    start = prompt(1, 20)
    engine.serve(start, count=2 * CHUNK - 19)
    engine.forget()
    assert engine.serve([*start, *expected(start, 2 * CHUNK - 19), 1, 2]) == 2 * CHUNK


def test_mla_is_stored_once_and_shared_in_bounded_batches(replay, monkeypatch):
    monkeypatch.setattr(_pages, "BROADCAST_BYTES", 60_000)
    one, four = (stored(replay(mla=True, ranks=ranks), prompt(1)) for ranks in (1, 4))
    assert four.serve(prompt(1)) == 4 * CHUNK
    assert four.stats("raw_bytes") == one.stats("raw_bytes") == sum(four.broadcasts)
    assert max(four.broadcasts) <= 60_000


def test_a_hit_is_what_every_rank_has(replay):
    engine = stored(replay(ranks=2), prompt(1))
    engine.workers[1].store.reset()
    assert engine.serve(prompt(1)[: 2 * CHUNK + 1]) == 0
    engine.forget()
    assert engine.serve(prompt(1)) == 2 * CHUNK


@pytest.mark.parametrize(
    ("direct", "length", "steps"), [(True, 2 * CHUNK, 1), (False, 2 * CHUNK, 2), (False, 31, 1)]
)
def test_a_miss_costs_a_step_only_if_the_lookup_must_travel(replay, direct, length, steps):
    engine = replay(direct=direct, ahead=False)
    request = engine.submit(prompt(1, length), count=1)
    engine.step_until(request.is_finished)
    assert engine.steps == steps


def test_a_queue_holds_few_hits_and_is_looked_up_once(replay, monkeypatch):
    monkeypatch.setattr(_lookups, "MOST_OPEN", 4)
    prompts = [prompt(seed, CHUNK + 1) for seed in range(12)]
    engine = stored(replay(blocks=4), *prompts)
    before = engine.stats("lookup_tokens")
    requests = [engine.submit(tokens) for tokens in prompts]
    leased = []
    engine.step_until(lambda: leased.append(engine.stats("leased_chunks")) or not engine.busy)
    assert 2 <= max(leased) <= 4 + 1  # And the one that is being loaded.
    assert [request.restored for request in requests] == [CHUNK] * 12
    assert engine.stats("lookup_tokens") - before == 12 * CHUNK


def test_requests_that_must_not_use_the_store(replay):
    engine = stored(replay(), prompt(1))
    for fields in ({"skip_reading_prefix_cache": True}, {"cache_salt": "a"}, {"resumable": True}):
        assert engine.serve(prompt(1), **fields) == 0
        engine.forget()
    chunks = engine.stats("chunks")
    engine.serve(prompt(2), prompt_embeds=torch.zeros(1))
    assert engine.stats("chunks") == chunks


def test_a_producer_only_saves_and_a_consumer_only_loads(replay):
    producer = stored(replay(role={"loads": False}), prompt(1))
    assert (producer.serve(prompt(1)), producer.stats("chunks")) == (0, 4)
    assert stored(replay(role={"saves": False}), prompt(1)).stats("chunks") == 0


def test_a_reset_forgets_and_saves_nothing_begun_before_it(replay):
    engine = stored(replay(), prompt(1))
    running = engine.submit(prompt(2), count=40)
    engine.step_until(lambda: running.output)
    waiting = engine.submit(prompt(1))
    engine.step()
    engine.scheduler.reset()
    engine.run(20)
    engine.forget()
    assert waiting.restored == 0
    assert (engine.serve(prompt(2)), engine.serve(prompt(1))) == (0, 4 * CHUNK)


def test_a_reset_between_the_match_and_the_load_costs_the_hit(replay, monkeypatch, caplog):
    engine = stored(replay(), prompt(1))
    admit = engine.scheduler.admit

    def held_back(request, external):
        if external:
            engine.scheduler.reset()
        admit(request, external)

    monkeypatch.setattr(engine.scheduler, "admit", held_back)
    engine.serve(prompt(1))
    assert "reset after the lookup" in caplog.text


def test_blocks_that_another_request_has_yet_to_fill_are_not_saved(replay):
    engine = replay(step_tokens=500, direct=True)
    engine.submit(prompt(1))
    follower = engine.submit(prompt(1))
    engine.step()
    assert follower.num_in_flight_tokens == 5
    engine.finish(follower)
    assert not engine.scheduler.busy


def test_vllm_can_empty_its_cache_under_a_save_that_the_next_lookup_finds(replay, monkeypatch):
    monkeypatch.setattr(_saves, "PATIENCE", 60)
    engine = replay(blocks=20, step_tokens=200)
    saves = Delayed(monkeypatch, "save")
    engine.step_until(engine.submit(prompt(1), count=1).is_finished)
    assert engine.scheduler.reset_own(lambda: len(engine.blocks.free) == 20)
    assert len(engine.blocks.free) == 20 - 4 * CHUNK // PAGE
    engine.blocks.forget()
    again = engine.submit(prompt(1))
    for _ in range(5):
        engine.step()
    saves.open = True
    engine.run(20)
    assert (again.restored, again.output) == (4 * CHUNK, expected(prompt(1), 3))
    engine.assert_nothing_held()


@MODES
def test_vllm_is_told_which_requests_may_load_in_the_background(replay, layerwise):
    may_wait = replay(layerwise=layerwise).scheduler.may_wait
    assert may_wait(Request("long", prompt(1))) != layerwise
    assert not may_wait(Request("short", prompt(1, CHUNK - 1)))
    assert not may_wait(Request("logprobs", prompt(1), skip_reading_prefix_cache=True))


def test_layerwise_waits_up_front_for_a_model_that_announces_no_layer(replay, monkeypatch):
    engine = stored(replay(layerwise=True, announces=False), prompt(1))
    Delayed(monkeypatch, "load")
    assert engine.serve(prompt(1)) == 4 * CHUNK


@MODES
@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("ranks", [{}, {"ranks": 2, "mla": True}], ids=["one", "mla"])
def test_a_damaged_load_is_recomputed_and_saved_again(replay, ranks, ahead, layerwise):
    engine, damage = damageable(replay, layerwise=layerwise, ahead=ahead, **ranks)
    damage()
    longer = prompt(1) + prompt(2)
    requests = [engine.submit(tokens) for tokens in (longer, prompt(1))]
    engine.run(20)
    assert [r.output for r in requests] == [expected(t, 3) for t in (longer, prompt(1))]
    assert requests[0].restored == 4 * CHUNK
    engine.forget()
    assert engine.serve(longer) == 8 * CHUNK


@MODES
def test_an_aborted_request_leaves_no_damage_in_any_cache(replay, layerwise):
    engine, damage = damageable(replay, layerwise=layerwise)
    damage()
    longer = prompt(1) + prompt(2)
    request = engine.submit(longer)
    engine.step_until(lambda: request.restored)
    engine.finish(request)
    engine.run(20)
    engine.serve(longer)
    engine.forget()
    assert engine.serve(longer) == 8 * CHUNK


@MODES
@pytest.mark.parametrize("operation", ["lookup", "load", "save"])
def test_a_store_that_always_fails_costs_only_misses(
    replay, monkeypatch, caplog, operation, layerwise
):
    def fail(*arguments, **keywords):
        raise Error("out of order")

    engine = stored(replay(layerwise=layerwise), prompt(1))
    monkeypatch.setattr(KVStore, operation, fail)
    engine.serve(prompt(1) + prompt(2))
    assert f"a {operation} failed" in caplog.text


@RANKS
@pytest.mark.parametrize("steps", [0, 1, 2, 3])
def test_an_abort_during_the_lookup_or_the_load_frees_everything(replay, monkeypatch, ranks, steps):
    engine = stored(replay(**ranks), prompt(1))
    loads = Delayed(monkeypatch, "load")
    request = engine.submit(prompt(1))
    for _ in range(steps):
        engine.step()
    engine.finish(request)
    engine.run(20)
    engine.assert_nothing_held()
    assert loads.cancelled == loads.started
    assert bool(loads.started) == (steps >= 2)


def test_other_requests_run_while_a_load_does(replay, monkeypatch):
    engine = stored(replay(), prompt(1))
    loads = Delayed(monkeypatch, "load")
    slow, quick = engine.submit(prompt(1)), engine.submit(prompt(2), count=10)
    engine.step_until(quick.is_finished)
    assert slow.loading
    loads.open = True
    engine.run(20)
    assert slow.output == expected(prompt(1), 3)


@pytest.mark.parametrize("leave", ["finish", "preempt"])
def test_blocks_are_not_reused_under_a_save(replay, monkeypatch, leave):
    monkeypatch.setattr(_saves, "PATIENCE", 60)
    engine = replay(blocks=20, step_tokens=200)
    saves = Delayed(monkeypatch, "save")
    request = engine.submit(prompt(1), count=20)
    engine.step_until(lambda: saves.started)
    getattr(engine, leave)(request)
    if not request.finished:
        engine.finish(request)
    for seed in range(10, 18):
        engine.step_until(engine.submit(prompt(seed, CHUNK - 1), count=1).is_finished)
        engine.step_until(engine.submit(prompt(100 + seed, CHUNK - 1), count=1).is_finished)
    saves.open = True
    engine.run(20)
    engine.forget()
    assert engine.serve(prompt(1)) == 4 * CHUNK


def test_a_slow_save_gives_its_blocks_back(replay, monkeypatch):
    monkeypatch.setattr(_saves, "PATIENCE", 0.02)
    engine = replay()
    saves = Delayed(monkeypatch, "save")
    engine.serve(prompt(1))
    assert saves.cancelled == saves.started > 0
    assert engine.stats("chunks") == 0


def test_a_slow_save_yields_before_anyone_is_preempted(replay, monkeypatch):
    monkeypatch.setattr(_saves, "PATIENCE", 60)
    engine = replay(blocks=10, step_tokens=200)
    saves = Delayed(monkeypatch, "save")
    engine.step_until(engine.submit(prompt(1), count=1).is_finished)
    growing = engine.submit(prompt(2, 20), count=20)
    engine.step_until(growing.is_finished)
    assert (growing.num_preemptions, saves.cancelled) == (0, 1)


def test_a_lookup_that_hangs_is_a_miss_and_its_late_hit_is_released(replay, monkeypatch):
    engine = stored(replay(), prompt(1))
    worker, answer, real = engine.workers[0], threading.Event(), KVStore.lookup
    worker._hits = _hits.Hits(worker.store, may_block=True)
    assert engine.serve(prompt(1)) == 4 * CHUNK
    engine.forget()
    monkeypatch.setattr(_hits, "PATIENCE", 0.02)
    monkeypatch.setattr(KVStore, "lookup", lambda *a, **k: answer.wait(20) and real(*a, **k))
    assert engine.serve(prompt(1)) == 0
    answer.set()
    worker._hits._threads.shutdown()
    engine.assert_nothing_held()


@MODES
@RANKS
def test_a_crowded_engine_with_aborts_gives_right_answers(replay, ranks, layerwise):
    engine = replay(blocks=24, layerwise=layerwise, **ranks)
    dice = random.Random(0)
    asked = []
    for _ in range(24):
        tokens = prompt(dice.randrange(4), dice.randrange(1, 130)) + prompt(dice.random(), 3)
        salt = dice.choice([None, None, "salt"])
        asked.append((engine.submit(tokens, dice.randrange(1, 30), cache_salt=salt), tokens))
        for _ in range(dice.randrange(6)):
            engine.step()
        victim = dice.choice(asked)[0]
        if not victim.finished:
            dice.choice([engine.finish, engine.preempt, engine.preempt])(victim)
    engine.run(60)
    engine.assert_nothing_held()
    for request, tokens in asked:
        wanted = expected(tokens, request.max_tokens, request.cache_salt)
        assert request.output == wanted[: len(request.output)]
    assert any(request.num_preemptions for request, _ in asked)
    assert any(request.restored for request, _ in asked)


def test_layers_are_ordered_by_number_and_shared_kv_counts_once():
    first, second = torch.zeros(2, 8, 1, 4, 2)
    layout = Layout.uniform(8)
    pages = _pages.Pages({"layers.10": second, "layers.11": second, "layers.9": first}, 4, layout)
    assert pages.index == {"layers.9": 0, "layers.10": 1, "layers.11": 1}
    assert [layer.shape for (layer,) in pages.layers] == [(4, 2, 1, 4, 2)] * 2
    with pytest.raises(InvalidArgument, match=r"3 blocks along dimension 0, got \[8, 1, 4, 2\]"):
        _pages.Pages({"layers.0": first}, 3, layout)


def test_bench_serve_saves_every_chunk_beside_its_baseline(device, monkeypatch, capsys):
    for size in ("SMALL", "FULL"):
        monkeypatch.setattr(serve, size, serve.Workload(2, 32, 32, 1, 32, 2, 300, 2, 256))
    bench_serve.serve(launch.DeviceChoice(device), seconds=0)
    assert "packed_sealed" in capsys.readouterr().out
    bench_serve.serve(launch.DeviceChoice(device), seconds=0, json=True)
    result = json.loads(capsys.readouterr().out)
    assert set(result["timings"]) == {"no_connector", *result["slowdown"]}
    assert result["saved"] == {"plain": 1, "packed_sealed": 1}
