"""The connector's logic under a replay of vLLM's hybrid manager."""

import random
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
from pools import map_new_pool, pools
from vllm_replay import CHUNK, PAGE, Delayed, expected, prompt

from tokenferry.bench.vllm_blocks import Block
from tokenferry.integrations.vllm import _saves
from tokenferry.integrations.vllm._checkpoints import Retention
from tokenferry.integrations.vllm._layout import Group, Layout
from tokenferry.integrations.vllm._messages import Found, Report
from tokenferry.integrations.vllm._scheduler import Scheduler, Setting

WINDOWED, RECURRENT, MIXED = ("window", "full"), ("state", "full"), ("state", "short", "full")
MODELS = pytest.mark.parametrize("kinds", [WINDOWED, RECURRENT], ids="+".join)


def restored(engine, tokens, count=3):
    engine.forget()
    return engine.serve(tokens, count)


@pytest.mark.parametrize("layerwise", [False, True])
@pytest.mark.parametrize(
    "kinds",
    [WINDOWED, RECURRENT, MIXED, ("chunked", "full"), ("window",), ("state",), ("full", "full")],
    ids="+".join,
)
def test_a_prompt_and_its_answer_come_back(replay, kinds, layerwise):
    engine = replay(kinds, layerwise=layerwise)
    assert engine.serve(prompt(1), count=CHUNK) == 0
    assert restored(engine, prompt(1)) == 4 * CHUNK
    assert restored(engine, [*prompt(1), *expected(prompt(1), CHUNK), 1]) == 5 * CHUNK


@MODELS
def test_a_prompt_that_ends_on_a_chunk_bound_can_be_repeated_or_extended(replay, kinds):
    engine, tokens = replay(kinds), prompt(1, 6 * CHUNK)
    engine.serve(tokens, count=1)
    assert restored(engine, tokens, count=1) == 5 * CHUNK
    assert restored(engine, tokens + prompt(2, 3)) == 6 * CHUNK


@MODELS
def test_a_shared_prefix_gets_a_checkpoint_once_it_has_been_seen_twice(replay, kinds):
    engine = replay(kinds, step_tokens=500)
    found = [restored(engine, prompt(0, 3 * CHUNK + 1) + prompt(seed)) for seed in (1, 2, 3)]
    assert found == [0, 0, 3 * CHUNK]


@MODELS
def test_vllms_retention_interval_adds_checkpoints(replay, kinds):
    engine = replay(kinds, step_tokens=2 * CHUNK, interval=4 * CHUNK)
    engine.serve(prompt(1, 9 * CHUNK + 1))
    assert restored(engine, prompt(1, 6 * CHUNK + 1)) == 4 * CHUNK


@MODELS
def test_it_adds_to_a_prefix_that_vllm_holds(replay, kinds):
    engine = replay(kinds)
    engine.serve(prompt(1))
    restored(engine, prompt(1, 3 * CHUNK + PAGE + 1), count=1)
    assert engine.serve(prompt(1)) == PAGE


@MODELS
def test_ranks_agree_on_a_stop_that_all_of_them_have(replay, kinds, monkeypatch):
    engine = replay(kinds, ranks=2)
    lengths = [chunks * CHUNK + 1 for chunks in (3, 6, 9)]
    engine.serve(prompt(1, lengths[0]))
    for worker, length in zip(engine.workers, lengths[1:], strict=True):
        with monkeypatch.context() as patch:
            patch.setattr(worker, "_save", lambda n, *_, own=worker: own._report.saved.append(n))
            restored(engine, prompt(1, length))
    assert restored(engine, prompt(1, lengths[2])) == 3 * CHUNK


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        (RECURRENT, {}),
        (WINDOWED, {"ranks": 2, "mla": True}),
        (WINDOWED, {"layerwise": True}),
        (WINDOWED, {"layerwise": True, "ahead": False}),
        (("window",), {"layerwise": True}),
    ],
    ids=str,
)
def test_a_damaged_load_is_recomputed_and_saved_again(replay, kinds, options):
    before = pools()
    engine = replay(kinds, **options)
    engine.serve(prompt(1))
    engine.forget()
    map_new_pool(before)[engine.stats("stored_bytes") - 1] ^= 1
    # The second finds in vLLM's cache what the first computes from the load.
    prompts = [prompt(1) + prompt(2, 70), prompt(1) + prompt(2, 80), prompt(1)]
    requests = [engine.submit(tokens) for tokens in prompts]
    engine.run(20)
    assert [request.output for request in requests] == [expected(t, 3) for t in prompts]
    assert requests[0].restored == 4 * CHUNK
    engine.serve(prompts[1])
    assert restored(engine, prompts[0]) == 6 * CHUNK


@MODELS
def test_a_checkpoint_outlasts_its_blocks_place_in_the_table(replay, kinds, monkeypatch):
    monkeypatch.setattr(_saves, "PATIENCE", 60)
    engine = replay(kinds, blocks=40)
    saves = Delayed(monkeypatch, "save")
    engine.step_until(engine.submit(prompt(1), count=3 * CHUNK).is_finished)
    saves.open = True
    engine.run(20)
    assert restored(engine, prompt(1)) == 4 * CHUNK


def test_a_request_that_needs_the_blocks_of_its_own_save_is_not_preempted(replay, monkeypatch):
    monkeypatch.setattr(_saves, "PATIENCE_WHEN_SHORT", 0)
    engine = replay(("window",), blocks=12, step_tokens=PAGE)
    saves = Delayed(monkeypatch, "save")
    request = engine.submit(prompt(1), count=3 * CHUNK)
    engine.step_until(request.is_finished)
    assert (request.num_preemptions, request.output) == (0, expected(prompt(1), 3 * CHUNK))
    assert saves.cancelled


def test_a_shortage_cancels_a_running_requests_windows_but_not_its_full_layers():
    layout = Layout((Group(0, 16), Group(1, 16, window=16)), 16)
    tables = [[Block(n) for n in range(start, start + 5)] for start in (0, 5)]
    scheduler, request = bare_scheduler(layout, tables, Found())
    scheduler.match(request, 0)
    scheduler.admit(request, 0)
    scheduler.plan({"r": 70}, {})
    request.num_computed_tokens = 70
    full, window = scheduler.plan({}, {}).saves.items()
    assert (full[1].pages, window[1].pages[1]) == ([[0, 1, 2, 3], [-1] * 4], [-1, -1, -1, 8])
    scheduler._holds.frees_any = bool
    cancelled = []
    while not cancelled:
        assert scheduler.hurry()
        cancelled = scheduler.plan({}, {}).cancelled_saves
    assert cancelled == [window[0]]


def test_a_restarted_request_waits_for_the_end_of_its_earlier_load():
    tables = [[Block(n) for n in range(5)]]
    scheduler, request = bare_scheduler(Layout.uniform(16), tables, Found(64), layerwise=True)
    scheduler.admit(request, scheduler.match(request, 0)[0])
    assert scheduler.match(request, 0) == (None, False)
    scheduler.update(Report(loaded=["r"]))
    assert scheduler.match(request, 0) == (64, False)


@pytest.mark.parametrize(("hashed", "saved"), [(48, [[-1, -1, 7]]), (None, [])])
def test_an_offered_state_one_entry_further_on_counts_while_vllm_caches_it(hashed, saved):
    """That is where EAGLE leaves it. Without its hash, the block has been freed and used again."""
    layout = Layout((Group(0, 16, state=True),), 16)
    table = [*[Block(99, is_null=True)] * 3, Block(7, block_hash_num_tokens=hashed), Block(8)]
    scheduler, request = bare_scheduler(layout, [table], Found(), retention=Retention(0, False))
    scheduler.match(request, 0)
    scheduler.plan({"r": 70}, {"r": [(0, 7, 48)]})
    request.num_computed_tokens = 70
    assert [save.pages[0][:3] for save in scheduler.plan({}, {}).saves.values()] == saved


def bare_scheduler(layout, tables, found, **setting):
    """With one request of 70 tokens, whose blocks never change."""
    manager = Mock(get_blocks=lambda name: Mock(blocks=tables), block_pool=MagicMock())
    scopes = Mock(extra=lambda request: {})
    scheduler = Scheduler(Setting(layout, 16, **setting), manager, scopes, lambda *_: found)
    request = SimpleNamespace(
        request_id="r",
        num_tokens=70,
        all_token_ids=range(70),
        is_finished=lambda: False,
        **dict.fromkeys(["num_computed_tokens", "num_in_flight_tokens", "num_preemptions"], 0),
        shared_prefix_boundary=0,
        **dict.fromkeys(["sampling_params", "kv_transfer_params", "cache_salt"]),
    )
    scheduler.add(request)
    return scheduler, request


@pytest.mark.parametrize(
    ("kinds", "options"),
    [(MIXED, {"ranks": 2}), (("chunked", "window", "full"), {"layerwise": True})],
    ids=str,
)
def test_a_crowded_engine_with_aborts_gives_right_answers(replay, kinds, options):
    engine = replay(kinds, blocks=90, **options)
    dice = random.Random(0)
    asked = []
    for _ in range(20):
        tokens = prompt(dice.randrange(3), dice.randrange(1, 130)) + prompt(dice.random(), 3)
        asked.append((engine.submit(tokens, dice.randrange(1, 30)), tokens))
        for _ in range(dice.randrange(6)):
            engine.step()
        if not (victim := dice.choice(asked)[0]).finished:
            dice.choice([engine.finish, engine.preempt, engine.preempt])(victim)
        engine.blocks.forget()
    engine.run(60)
    engine.assert_nothing_held()
    for request, tokens in asked:
        assert request.output == expected(tokens, request.max_tokens)[: len(request.output)]
    assert any(request.num_preemptions for request, _ in asked)
    assert any(request.restored for request, _ in asked)
