"""Which windows and states stay when the pool, a quota or the disk is too small."""

import numpy as np
import pytest
from hybrid import CHUNK, Hybrid, prompt
from pools import map_new_pool, pools

from tokenferry import IntegrityError, LayerGroup, Quota

UNIT = 4096  # What a chunk of any group takes, in the pool and on disk.
GROUPS = [
    LayerGroup(range(11), 8),
    LayerGroup(range(11, 22), 8, window=8),
    LayerGroup(range(22, 33), 8, window=16),
]
STOP = 3  # The chunks that one stop needs of the windows.
CHUNK_BYTES = 11 * (256 + 96)


@pytest.fixture(params=["pool", "quota", "disk", "disk with restarts"])
def limited(request, tmp_path):
    """Makes an engine with room for so many chunks. `settle` comes between its calls."""

    def make(chunks, groups=GROUPS):
        options = {
            "pool": {"capacity": chunks * CHUNK_BYTES},
            "quota": {"quotas": {"default": Quota(pool=chunks * CHUNK_BYTES)}},
        }.get(request.param) or {
            "capacity": CHUNK_BYTES,
            "disk": tmp_path,
            "disk_capacity": 64 + chunks * (UNIT + 64),
        }
        engine = Hybrid(groups, pack=False, seal=False, **options)
        engine.settle = engine.restart if "restarts" in request.param else engine.store.flush
        return engine

    return make


def test_interim_stops_go_before_any_sequence_loses_its_end(limited):
    """Six sequences take 180 chunks with all their stops, and 78 with only the last."""
    with limited(100) as engine:
        for seed in range(6):
            engine.save(prompt(seed, 10))
            engine.settle()
        assert [engine.restore(prompt(seed, 10)) for seed in range(6)] == [10] * 6
        assert len(engine.stops(prompt(0, 10))) == 1 < len(engine.stops(prompt(5, 10)))


def test_the_end_of_a_save_is_interim_once_its_sequence_grows(limited):
    with limited(100) as engine:
        for seed in range(6):
            for chunks in range(2, 11, 2):
                engine.save(prompt(seed, 10)[: chunks * CHUNK], chunks)
                engine.settle()
        assert [engine.restore(prompt(seed, 10)) for seed in range(6)] == [10] * 6


def test_a_lookup_credits_only_its_last_stop_and_a_load_its_own(limited):
    with limited(100) as engine:
        tokens = prompt(0, 12)
        engine.save(tokens)
        engine.settle()
        assert engine.stops(tokens[: 8 * CHUNK]) == list(range(1, 9))
        engine.load(engine.store.lookup(tokens), tokens, stop=4 * CHUNK)
        for seed in range(1, 5):
            engine.settle()
            engine.save(prompt(seed, 10))
        engine.settle()
        assert engine.stops(tokens) == [4, 8, 12]


def test_what_is_saved_at_a_shared_prefix_stays(limited):
    with limited(100) as engine:
        first = prompt(0, 10)
        second = np.concatenate([first[: 5 * CHUNK], prompt(1, 5)])
        engine.save(first, 10)
        engine.settle()
        with engine.store.lookup(second) as hit:
            assert (hit.tokens, hit.shared_tokens) == (0, 5 * CHUNK)
        engine.save(second)
        for seed in range(2, 6):
            engine.settle()
            engine.save(prompt(seed, 10))
        engine.settle()
        assert engine.stops(second) == [5, 10]


def test_the_end_of_a_prompt_stays_though_its_answer_goes_past_it(limited):
    """Six sequences take 96 chunks with the ends of their prompts and of their answers."""
    with limited(120) as engine:
        for seed in range(6):
            tokens = prompt(seed, 10)
            assert engine.stops(tokens[: 4 * CHUNK]) == []
            for chunks in range(4, 11, 2):
                engine.save(tokens[: chunks * CHUNK], chunks)
            engine.settle()
        assert [engine.restore(prompt(seed, 10)[: 5 * CHUNK]) for seed in range(6)] == [4] * 6


def test_the_stops_of_old_turns_go_while_the_conversation_stays(limited):
    tokens = prompt(0, 30)
    with limited(45) as engine:
        for chunks in range(3, 31, 3):
            assert engine.restore(tokens[: chunks * CHUNK]) == chunks - 3
            engine.save(tokens[: chunks * CHUNK], chunks)
            engine.settle()
        assert engine.stops(tokens) == [18, 21, 24, 27, 30]


def test_windows_go_with_their_full_chunks(limited):
    with limited(4 * (2 + STOP)) as engine:
        for seed in range(12):
            engine.save(prompt(seed, 2), 2)
            engine.settle()
        assert [engine.restore(prompt(seed, 2)) for seed in range(12)] == [0] * 8 + [2] * 4


def test_without_a_full_group_the_least_recently_used_end_goes(limited):
    with limited(3 * STOP, [LayerGroup(range(11), 8, window=24)]) as engine:
        for seed in range(4):
            engine.save(prompt(seed, 5), 5)
            engine.settle()
            assert engine.restore(prompt(0, 5)) == 5
        assert [engine.restore(prompt(seed, 5)) for seed in range(4)] == [5, 0, 5, 5]


@pytest.mark.parametrize("limited", ["pool", "quota"], indirect=True)
@pytest.mark.parametrize("chunks", [19, 30])
def test_a_save_that_does_not_fit_keeps_a_stop_that_does(limited, chunks):
    with limited(20) as engine:
        engine.save(prompt(0, chunks))
        assert engine.restore(prompt(0, chunks)) == 20 - STOP


def test_windows_whose_full_chunks_are_lost_go_before_older_sequences():
    before = pools()
    sealed = Hybrid(GROUPS, pack=False, capacity=2 * (2 + STOP) * CHUNK_BYTES)
    with sealed as engine, map_new_pool(before) as pool:
        for seed in range(2):
            engine.save(prompt(seed, 2), 2)
        pool[(2 + STOP) * CHUNK_BYTES + 100] ^= 1  # In the second sequence's first full chunk.
        with pytest.raises(IntegrityError):
            engine.restore(prompt(1, 2))
        engine.save(prompt(2, 2), 2)
        assert [engine.restore(prompt(seed, 2)) for seed in range(3)] == [2, 0, 2]
