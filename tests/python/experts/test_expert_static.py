"""Static groups, CUDA graphs and torch.compile."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from ep_reference import check_batch, check_sum, expert_function, make_tokens
from ep_scenarios import (
    FP8,
    OPTIONS,
    Layer,
    check_fp8,
    check_gradients,
    check_int8,
    check_layer,
    uneven,
)
from hosts import both_transports, either_transport, needs_ucx
from ranks import run_ranks

from tokenferry import ExpertGroup, InvalidArgument, PeerLost
from tokenferry.experts import _Setup


def fixed_experts(batch):
    """`run_experts` without a wait for the device."""
    rows = torch.arange(len(batch.x), dtype=torch.int32, device=batch.x.device)
    local = torch.bucketize(rows, batch.offsets[1:], right=True)
    return expert_function(batch.x, local + next(iter(batch.experts), 0))


def on_host(rank, homes):
    return {"_setup": _Setup(host_name=homes[rank] if homes else "")}


def round_trips(rank, ranks, device, homes=""):
    static = {"static": True} | on_host(rank, homes)
    for more in ({}, {"invariant": True, "expert_alignment": 8}):
        with ExpertGroup(device=device, **static, **OPTIONS, **more) as group:
            calls = [uneven(ranks, seed) for seed in range(4)]
            batches = [group.dispatch(*call[rank].to(device)) for call in calls]
            assert len({batch.x.shape for batch in batches}) == 1
            for batch, call in zip(batches[::-1], calls[::-1], strict=True):
                y = group.combine(fixed_experts(batch), batch)
                check_sum(y, call[rank], exact=ranks == 1 or bool(more))
                rows = batch.offsets[-1]
                batch.x, batch.weights = batch.x[:rows], batch.weights[:rows]
                check_batch(batch, call, group.local_experts, more.get("expert_alignment", 1))
            group.check()
    check_fp8(rank, ranks, device, static, hidden=2048 if homes else 200)
    check_int8(rank, ranks, device, static)
    check_gradients(rank, ranks, device, static)


def test_matches_the_reference(device):
    round_trips(0, 1, device)
    run_ranks(3, round_trips, 3, device)


@both_transports
def test_matches_the_reference_across_hosts(device, transport):
    if (device, transport) == ("cuda", "collective"):
        run_ranks(2, refused_without_ucx)
    else:
        run_ranks(3, round_trips, 3, device, "aba")


def refused_without_ucx(rank):
    with pytest.raises(InvalidArgument, match="GPUs of several hosts needs UCX"):
        ExpertGroup(static=True, **on_host(rank, "ab"), **OPTIONS)


def faults_wait_for_check(rank, device):
    tokens = make_tokens(rank, 4, **OPTIONS)
    x, ids, weights = tokens.to(device)
    with ExpertGroup(device=device, static=True, max_rows=31, **OPTIONS) as group:
        group.apply(x, ids * 0, weights, fixed_experts)
        with pytest.raises(InvalidArgument, match=r"max_rows = 31 rows, but rank 0 would .* 32"):
            group.check()
        group.apply(x, ids if rank == 0 else ids * 0 + 11, weights, fixed_experts)
        if rank == 1:
            with pytest.raises(InvalidArgument, match=r"got 11 at \[0, 0\]"):
                group.check()
        check_sum(group.apply(x, ids, weights, fixed_experts), tokens, exact=False)
        group.check()


def test_check_reports_missing_room_and_bad_ids(device):
    run_ranks(2, faults_wait_for_check, device)


def test_refuses_what_needs_the_host(device):
    with pytest.raises(InvalidArgument, match="max_rows needs static=True"):
        ExpertGroup(device=device, max_rows=8, **OPTIONS)
    inputs = make_tokens(0, 4, **OPTIONS).to(device)
    with ExpertGroup(device=device, static=True, **OPTIONS) as group:
        with pytest.raises(InvalidArgument, match="takes no placement"):
            group.dispatch(*inputs, placement=[range(11)])
        with pytest.raises(InvalidArgument, match="from 1 to 1 in a static group"):
            group.apply(*inputs, fixed_experts, parts=2)


def compiled(rank, ranks, device, backend):
    layer = Layer(device)
    for static in (True, False):
        with ExpertGroup(device=device, dtype=torch.float32, static=static, **OPTIONS) as group:

            def applied(x, group=group):
                return group.apply(x, *layer.route(x), layer.experts)

            def in_steps(x, group=group):
                batch = group.dispatch(x, *layer.route(x), wait=False).wait()
                return group.combine(layer.experts(batch), batch, wait=False).wait()

            for function in (applied, in_steps):
                run = torch.compile(function, backend=backend, fullgraph=static)
                check_layer(rank, ranks, device, layer, run, group.local_experts)
            group.check()

    x, ids, weights = make_tokens(rank, 5, **OPTIONS).to(device)
    with ExpertGroup(device=device, static=True, timeout=20, **OPTIONS) as group:

        def serve_or_train(weights):
            y = group.apply(x, ids, weights, lambda b: b.x.bfloat16(), wire_dtype=FP8)
            return y if rank or weights.requires_grad else weights + 1

        run = torch.compile(serve_or_train, backend=backend, fullgraph=True)
        run(weights)
        weights = weights.float().requires_grad_()
        ours, eager = (
            torch.autograd.grad(f(weights).sum(), weights) for f in (run, serve_or_train)
        )
        torch.testing.assert_close(ours, eager)
        group.check()


def test_compiles_into_one_graph_with_gradients(device):
    run_ranks(2, compiled, 2, device, "aot_eager")


@pytest.mark.slow
def test_compiles_with_inductor(device):
    run_ranks(3, compiled, 3, device, "inductor")


def capture(group, tokens):
    """Returns a function that runs the layer on new tokens of the same number."""
    inputs = [t.to(kind) for t, kind in zip(tokens.to("cuda"), _KINDS, strict=True)]
    group.apply(*inputs, fixed_experts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = group.apply(*inputs, fixed_experts)

    def replay(new):
        for tensor, values in zip(inputs, new.to("cuda"), strict=True):
            tensor.copy_(values)
        graph.replay()
        return y

    return replay


_KINDS = (torch.bfloat16, torch.int64, torch.float32)


def replays(rank, homes=""):
    with ExpertGroup(static=True, invariant=True, **on_host(rank, homes), **OPTIONS) as group:
        replay = capture(group, make_tokens(0, 20 + rank, **OPTIONS))
        for seed in range(20):
            tokens = make_tokens(10 * seed + rank, 20 + rank, **OPTIONS)
            check_sum(replay(tokens), tokens, exact=True)
            check_sum(group.apply(*tokens.to("cuda"), fixed_experts), tokens, exact=True)
        group.check()


@pytest.mark.gpu
def test_a_layer_replays_in_a_graph_with_new_routing():
    replays(0)
    run_ranks(2, replays)


@needs_ucx
@pytest.mark.gpu
@pytest.mark.parametrize("homes", ["ab", "aba"])
def test_a_graph_replays_across_hosts_with_one_hardware_queue(homes):
    run_ranks(len(homes), replays, homes, variables={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})


@pytest.mark.gpu
def test_inductor_can_make_the_graph():
    with ExpertGroup(static=True, **OPTIONS) as group, torch.no_grad():
        run = torch.compile(lambda *t: group.apply(*t, fixed_experts), mode="reduce-overhead")
        for seed in range(0, 16, 4):
            tokens = make_tokens(seed, 20, **OPTIONS)
            check_sum(run(*tokens.to("cuda")), tokens, exact=False)
        group.check()


def lose_rank_one(rank, device, fatal, timeout, homes=""):
    tokens = make_tokens(rank, 20, **OPTIONS)
    options = OPTIONS | on_host(rank, homes)
    group = ExpertGroup(device=device, static=True, timeout=timeout, **options)
    replay = capture(group, tokens) if device == "cuda" else None
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), fatal)
    start = time.monotonic()

    def run():
        replay(tokens) if replay else group.apply(*tokens.to(device), fixed_experts)
        group.check()

    with pytest.raises(PeerLost) as lost:
        run()
    group.close()
    assert torch.ones(3, device=device).sum() == 3
    return lost.value.ranks, time.monotonic() - start < 50


@pytest.mark.parametrize(("fatal", "timeout"), [(signal.SIGKILL, 100), (signal.SIGSTOP, 3)])
def test_a_lost_rank_releases_the_others(device, fatal, timeout):
    results = run_ranks(3, lose_rank_one, device, fatal, timeout, lost=[1])
    assert results == [([1], True), None, ([1], True)]


@either_transport
@pytest.mark.parametrize(("fatal", "timeout"), [(signal.SIGKILL, 100), (signal.SIGSTOP, 3)])
def test_a_lost_rank_of_another_host_does_too(device, fatal, timeout, transport):
    if (device, transport) == ("cuda", "collective"):
        pytest.skip("a static group on GPUs needs UCX")
    results = run_ranks(3, lose_rank_one, device, fatal, timeout, "aba", lost=[1])
    assert results == [([1], True), None, ([1], True)]
