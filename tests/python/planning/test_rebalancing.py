"""`balance` from the placement in use."""

import json

import numpy as np
import pytest
from in_process import answer, run

from tokenferry import InvalidArgument, _native, balance


def heat(counts, placement):
    return (
        max(_native.rank_loads(list(map(float, counts)), placement)) * len(placement) / sum(counts)
    )


def moves(before, after):
    return sum(len(set(new) - set(old)) for old, new in zip(before, after, strict=True))


def traffic(seed, experts):
    shares = np.random.default_rng(seed).lognormal(0, 0.7, experts)
    return shares / shares.sum()


def test_a_new_sample_of_the_same_traffic_moves_nothing():
    sample = np.random.default_rng(0).multinomial
    current = balance(sample(2_000_000, traffic(1, 256)), 32, 32)
    for _ in range(5):
        counts = sample(2_000_000, traffic(1, 256))
        assert heat(counts, current) < 1.02
        assert balance(counts, 32, 32, current) == current
    assert moves(current, balance(counts, 32, 32)) > 200


@pytest.mark.parametrize("seed", range(4))
def test_other_traffic_takes_few_moves_and_the_rest_keep_their_slots(seed):
    current, counts = balance(traffic(seed, 64), 8, 8), traffic(seed + 10, 64)
    new = balance(counts, 8, 8, current)
    assert heat(counts, current) > 1.1 > 1.05 > heat(counts, new)
    assert moves(current, new) <= moves(current, balance(counts, 8, 8)) / 4
    assert (np.array(current) != np.array(new)).sum() == moves(current, new)
    assert balance(counts, 8, 8, np.array(current)) == new

    limited = [balance(counts, 8, 8, current, most) for most in range(5)]
    assert all(moves(current, one) <= most for most, one in enumerate(limited))
    assert heat(counts, limited[4]) < heat(counts, limited[2]) < heat(counts, limited[0])


def test_a_lost_or_a_new_rank_costs_only_the_moves_that_it_must():
    counts, four = [1] * 12, [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11]]
    three = balance(counts, 3, current=four[1:])
    assert (moves(four[1:], three), heat(counts, three)) == (3, 1)
    again = balance(counts, 4, current=[[], *three])
    assert (moves([[], *three], again), heat(counts, again)) == (3, 1)
    with pytest.raises(InvalidArgument, match="max_moves must be at least 3"):
        balance(counts, 3, current=four[1:], max_moves=2)


def test_a_routing_group_stays_on_its_host():
    routing = {"ranks_per_host": 4, "groups": 4, "top_groups": 1, "top_k": 4}
    current, counts = balance([1] * 64, 8, 8, **routing), traffic(3, 64)
    new = balance(counts, 8, 8, current, **routing)
    assert heat(counts, new) < heat(counts, current)
    assert len({(e // 16, rank // 4) for rank, held in enumerate(new) for e in held}) == 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_moves": 1}, "max_moves needs current"),
        ({"current": [[0], [1]], "max_moves": -1}, "max_moves must be from 0"),
        ({"current": [[0, 1]]}, "a list for each of 2 ranks"),
        ({"current": [[0], [2]]}, "an id in current"),
        ({"current": [[0], [0.5]]}, "an id in current"),
        ({"current": [[0, 0], [1]]}, "expert 0 twice"),
        ({"current": [0, 1]}, "a list of expert ids for each rank"),
    ],
)
def test_a_bad_current_placement_is_refused(options, words):
    with pytest.raises(InvalidArgument, match=words):
        balance([1, 2], 2, **options)


@pytest.mark.parametrize("layers", [0, 2])
def test_the_command_goes_on_from_its_own_output(tmp_path, layers):
    (tmp_path / "counts").write_text(json.dumps([[9, 1, 9, 1]] * layers or [9, 1, 9, 1]))
    printed = answer("balance", tmp_path / "counts", "--ranks", 2, "--json")
    (tmp_path / "in-use").write_text(json.dumps(printed))
    line = ("balance", tmp_path / "counts", "--ranks", 2, "--current", tmp_path / "in-use")
    assert "Moves: 0" in run(*line)

    hot = (printed["layers"][0] if layers else printed)["placement"][0]
    counts = [9 if expert in hot else 1 for expert in range(4)]
    (tmp_path / "counts").write_text(json.dumps([counts] * layers or counts))
    assert f"Moves: {2 * max(layers, 1)}" in run(*line)
    assert "Moves: 0" in run(*line, "--max-moves", 1)
