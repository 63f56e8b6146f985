"""Several processes: results and memory."""

import random
from itertools import product

import pytest
import torch
import torch.distributed as dist
from ep_reference import (
    BACKENDS,
    check_round_trips,
    check_sum,
    make_tokens,
    random_options,
    run_experts,
)
from ranks import run_ranks
from usage import assert_flat

from tokenferry import ExpertGroup, InvalidArgument


def random_cases(rank, ranks, device, cases):
    for seed, backend in product(range(cases), BACKENDS):
        choose = random.Random(seed).choice
        counts = [[choose([0, 1, 5, 40]) for _ in range(ranks)] for _ in range(3)]
        options = random_options(seed) | {"backend": backend}
        check_round_trips(rank, ranks, device, options, counts, seed)
    full_size = {"num_experts": 256, "hidden": 7168, "top_k": 8}
    for backend in BACKENDS:
        counts = [[0] * ranks, [400 // ranks] * ranks]
        check_round_trips(rank, ranks, device, full_size | {"backend": backend}, counts)
    with ExpertGroup(device=device, **full_size) as group:
        return group.stats()["through_host"]


@pytest.mark.parametrize(("ranks", "cases"), [(2, 24), (3, 8), (4, 6), (8, 4)])
def test_matches_the_reference(device, ranks, cases):
    through_host = run_ranks(
        ranks, random_cases, ranks, device, cases, variables={"TOKENFERRY_THREADS": "2"}
    )
    if device == "cpu" or torch.cuda.device_count() == 1:
        assert through_host == [device == "cpu"] * ranks


@pytest.mark.gpu
def test_matches_the_reference_without_peer_access():
    assert (
        run_ranks(4, random_cases, 4, "cuda", 6, variables={"TOKENFERRY_PEER_ACCESS": "0"})
        == [1] * 4
    )


def same_tokens_twice(rank, device, invariant):
    options = {"num_experts": 24, "hidden": 100, "top_k": 8}
    inputs = make_tokens(rank, 50, **options).to(device)
    results = []
    for backend in BACKENDS:
        with ExpertGroup(device=device, backend=backend, invariant=invariant, **options) as group:
            results += [group.apply(*inputs, run_experts).view(torch.int16) for _ in range(2)]
    assert all(torch.equal(results[0], other) for other in results)
    return results[0].tolist()


def test_invariant_gives_the_same_bits_on_any_number_of_ranks(device):
    alone = same_tokens_twice(0, device, False)
    assert run_ranks(3, same_tokens_twice, device, True)[0] == alone
    assert run_ranks(3, same_tokens_twice, device, False)[0] != alone


def in_a_subgroup(rank, device):
    subgroup = dist.new_group([1, 2])
    options = {"num_experts": 5, "hidden": 16, "top_k": 2, "invariant": True}
    if rank == 0:
        with pytest.raises(InvalidArgument, match="must be a member"):
            ExpertGroup(subgroup, device=device, **options)
        return None
    tokens = make_tokens(rank, 9, **options)
    for backend in BACKENDS:
        with ExpertGroup(subgroup, device=device, backend=backend, **options) as group:
            check_sum(group.apply(*tokens.to(device), run_experts), tokens, exact=True)
    return group.local_experts


def test_runs_on_a_subgroup(device):
    assert run_ranks(3, in_a_subgroup, device) == [None, [0, 1, 2], [3, 4]]


def buffers_over_traffic(rank, device, backend):
    options = {"num_experts": 256, "hidden": 7168, "top_k": 8, "backend": backend}
    with ExpertGroup(device=device, max_tokens=10**8, **options) as group:
        group.apply(*make_tokens(rank, 256, **options).to(device), run_experts)
        stats = group.stats()
    assert stats["replies_received"] <= 256
    return stats["buffer_bytes"] / ((stats["replies_sent"] + stats["replies_received"]) * 7168 * 2)


def test_buffers_follow_the_traffic_and_not_max_tokens(device, backend):
    assert max(run_ranks(2, buffers_over_traffic, device, backend)) <= 3


def many_calls(rank, device, backend):
    options = {"num_experts": 16, "hidden": 1024, "top_k": 4, "backend": backend}
    inputs = [make_tokens(rank + count, count, **options).to(device) for count in (0, 3, 17, 70, 1)]
    with ExpertGroup(device=device, **options) as group:
        sizes = set()

        def round_trip(number):
            group.apply(*inputs[(number + rank) % 5], lambda batch: batch.x)
            if number >= 5:
                sizes.add(group.stats()["buffer_bytes"])

        assert_flat(round_trip, device)
    return len(sizes)


@pytest.mark.parametrize("backend", ["native", pytest.param("torch", marks=pytest.mark.slow)])
def test_memory_is_flat_over_ten_thousand_calls(device, backend):
    assert run_ranks(2, many_calls, device, backend) == [1, 1]
