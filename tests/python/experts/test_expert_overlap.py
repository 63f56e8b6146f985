"""Parts, handles, FP8, gradients and placements on one host."""

import time

import pytest
import torch
from ep_reference import BACKENDS, DTYPES, check_sum, make_tokens, run_experts
from ep_scenarios import FP8, OPTIONS, assert_names, check_everything, check_fp8
from ranks import run_ranks
from torch.nn import functional

from tokenferry import Error, ExpertGroup, InvalidArgument, PeerLost

ALWAYS_COPY = {"TOKENFERRY_COPY_BYTES": "0"}


@pytest.fixture
def group(device, backend):
    with ExpertGroup(device=device, backend=backend, **OPTIONS) as made:
        yield made


def test_one_rank(device, backend):
    check_everything(0, 1, device, {"backend": backend})


def on_each_backend(rank, ranks, device):
    for backend in BACKENDS:
        check_everything(rank, ranks, device, {"backend": backend})


@pytest.mark.parametrize("ranks", [2, 4])
def test_several_ranks(device, ranks):
    run_ranks(ranks, on_each_backend, ranks, device)


def by_copies(rank):
    check_everything(rank, 3, "cuda", {})
    with ExpertGroup(**OPTIONS) as group:
        group.apply(*make_tokens(rank, 200, **OPTIONS).to("cuda"), run_experts, parts=2)
        return group.stats()["copied_calls"]


@pytest.mark.gpu
@pytest.mark.parametrize("peers", ["0", "1"])
def test_copy_engines(peers):
    variables = ALWAYS_COPY | {"TOKENFERRY_PEER_ACCESS": peers}
    assert run_ranks(3, by_copies, variables=variables) == [4] * 3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hidden", [1, 128, 131, 7168])
def test_fp8_matches_pytorchs_rounding(device, backend, dtype, hidden):
    check_fp8(0, 1, device, {"backend": backend}, dtype=dtype, hidden=hidden, expert_alignment=4)


def test_fp8_keeps_a_value_that_is_not_finite_within_its_run(group, device):
    x = torch.ones(1, 200, dtype=torch.bfloat16, device=device)
    x[0, 5] = torch.inf
    ids = torch.tensor([[0, -1, -1, -1]], device=device)
    batch = group.dispatch(x, ids, ids.float(), wire_dtype=FP8)
    values = batch.x.float() * batch.scales.repeat_interleave(128, 1)[:, :200]
    assert not values[0, 5].isfinite()
    torch.testing.assert_close(values[:, 128:], x[:, 128:].float())


def test_fp8_rows_refuse_a_backward_pass(group, device):
    x, ids, weights = make_tokens(0, 5, **OPTIONS).to(device)
    batch = group.dispatch(x.requires_grad_(), ids, weights, wire_dtype=FP8)
    with pytest.raises(Error, match="rows sent in FP8 have no gradient"):
        group.combine(batch.x.bfloat16(), batch).sum().backward()


def test_a_batch_feeds_the_grouped_product_as_it_is(group, device):
    x, ids, weights = make_tokens(0, 50, **OPTIONS).to(device)
    factors = 1 + torch.arange(OPTIONS["num_experts"], device=device) % 5
    matrices = (factors[:, None, None] * torch.eye(200, device=device)).bfloat16()
    batch = group.dispatch(x, ids, weights)
    product = functional.grouped_mm(batch.x, matrices.mT, offs=batch.offsets[1:])
    assert torch.equal(product, run_experts(batch))


@pytest.mark.parametrize(
    ("named", "words"),
    [
        ({"parts": 0}, "parts must be from 1 to 16, got 0"),
        ({"wire_dtype": torch.uint8}, "wire_dtype must be None, torch.float8_e4m3fn or"),
        ({"placement": 3}, "placement must be a list of expert ids for each rank"),
        ({"placement": [[0], [1]]}, "a list for each of 1 ranks, got 2"),
        ({"placement": [range(10)]}, "expert 10 has none"),
        ({"placement": [range(12)]}, "an id in placement must be from 0 to 10, got 11"),
        ({"placement": [[*range(11), 4]]}, "rank 0 has expert 4 twice"),
    ],
)
def test_a_refused_apply_leaves_the_group_usable(group, device, named, words):
    tokens = make_tokens(0, 5, **OPTIONS)
    with pytest.raises(InvalidArgument, match=words):
        group.apply(*tokens.to(device), run_experts, **named)
    check_sum(group.apply(*tokens.to(device), run_experts), tokens, exact=True)


def test_a_bad_id_in_a_late_part_is_refused_before_any_part_leaves(group, device):
    x, ids, weights = make_tokens(0, 60, **OPTIONS).to(device)
    ids[59, 1] = 11
    with pytest.raises(InvalidArgument, match=r"got 11 at \[59, 1\]"):
        group.apply(x, ids, weights, run_experts, parts=4)
    assert not any(group.expert_counts())


def test_open_calls_are_limited(group, device):
    inputs = make_tokens(0, 5, **OPTIONS).to(device)
    handles = [group.dispatch(*inputs, wait=False) for _ in range(32)]
    with pytest.raises(InvalidArgument, match="at most 32 calls may be under way"):
        group.dispatch(*inputs)
    handles[7].wait()
    group.dispatch(*inputs)
    group.close()
    with pytest.raises(InvalidArgument, match="closed"):
        handles[0].wait()


def drop_handles(rank, backend):
    tokens = make_tokens(rank, 5, **OPTIONS)
    with ExpertGroup(device="cpu", backend=backend, **OPTIONS) as group:
        time.sleep(rank / 2)
        for _ in range(40):
            group.dispatch(*tokens.to("cpu"), wait=False)
        check_sum(group.apply(*tokens.to("cpu"), run_experts), tokens, exact=False)


def test_dropped_handles_do_not_count_towards_the_limit(backend):
    run_ranks(2, drop_handles, backend)


@pytest.mark.gpu
def test_inputs_outlive_a_wait_on_another_stream(backend):
    tokens = make_tokens(0, 200, **OPTIONS)
    with ExpertGroup(backend=backend, **OPTIONS) as group:
        batch = group.dispatch(*tokens.to("cuda"))
        coming = group.combine(run_experts(batch), batch, wait=False)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            y = coming.wait()
        others = [torch.zeros_like(batch.x) for _ in range(4)]
        torch.cuda.synchronize()
        del others
        check_sum(y, tokens, exact=True)


def experts_raise(rank, ranks, device, backend, part):
    tokens = make_tokens(rank, 60, **OPTIONS)
    calls = []

    def experts(batch):
        calls.append(None)
        if rank == 0 and len(calls) == part + 1:
            raise ZeroDivisionError
        return batch.x

    with ExpertGroup(device=device, backend=backend, timeout=100, **OPTIONS) as group:
        with pytest.raises(ZeroDivisionError if rank == 0 else PeerLost) as error:
            group.apply(*tokens.to(device), experts, parts=4)
        if ranks == 1:
            check_sum(group.apply(*tokens.to(device), run_experts), tokens, exact=True)
        if ranks > 1:
            torch.distributed.barrier()  # Rank 0 has neither closed the group nor exited.
    return getattr(error.value, "ranks", None)


@pytest.mark.parametrize("part", [0, 3])
def test_an_exception_in_the_experts_leaves_no_rank_hanging(device, backend, part):
    experts_raise(0, 1, device, backend, part)
    own, *others = run_ranks(3, experts_raise, 3, device, backend, part, group_timeout=50)
    assert own is None
    for ranks in others:
        assert_names(ranks, 0, backend)
