"""DeepEP's Buffer against a plain reference."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from deep_ep_callers import CALLERS, LAYOUT, first_expert, route, sglang
from deep_ep_reference import (
    EXPERTS,
    MOST_TOKENS,
    arriving,
    bits,
    check_layer,
    check_padded,
    local_experts,
    make_everyone,
    owned,
    pack_exponents,
    padded_experts,
    put_on_host,
    quantise,
)
from hosts import both_transports, either_transport, needs_ucx
from ranks import run_ranks

from tokenferry import InvalidArgument, PeerLost
from tokenferry.experts._ranks import Ranks
from tokenferry.integrations.deep_ep import Buffer
from tokenferry.integrations.deep_ep._low_latency import PaddedHandle
from tokenferry.integrations.deep_ep._normal import destinations


def check_layout(layout, ids, homes):
    ranks = range(len(homes))
    per_rank, per_host, per_expert, in_rank = layout
    expected = torch.stack([owned(ids, rank, len(homes)).any(1) for rank in ranks], 1)
    assert torch.equal(in_rank.cpu(), expected)
    assert (per_rank.dtype, per_expert.dtype) == (torch.int32, torch.int32)
    assert per_rank.tolist() == expected.sum(0).tolist()
    assert per_expert.tolist() == [(ids == expert).sum() for expert in range(EXPERTS)]
    hosts = [[rank for rank in ranks if homes[rank] == home] for home in sorted(set(homes))]
    if len(hosts) == 1:
        assert per_host is None
    else:
        assert per_host.tolist() == [expected[:, host].any(1).sum() for host in hosts]


def check_normal(buffer, device, homes, everyone):
    rank, ranks, own = buffer.rank, buffer.group_size, everyone[buffer.rank]
    x, ids, weights = own.to(device)
    *layout, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    check_layout(layout, own.ids, homes)
    layout = dict(zip(LAYOUT, layout, strict=True))
    rows, got_ids, got_weights, counts, handle, _ = buffer.dispatch(
        x.T.contiguous().T, topk_idx=ids, topk_weights=weights, expert_alignment=4, **layout
    )
    all_ids = torch.cat([tokens.ids for tokens in everyone])
    all_weights = torch.cat([tokens.weights for tokens in everyone])
    here, first = owned(all_ids, rank, ranks), first_expert(buffer)
    assert torch.equal(bits(rows), arriving(everyone, [t.x for t in everyone], rank, ranks))
    assert torch.equal(got_ids.cpu(), torch.where(here, all_ids - first, -1)[here.any(1)])
    assert torch.equal(got_weights.cpu(), torch.where(here, all_weights, 0)[here.any(1)])
    slots = [int((all_ids == first + expert).sum()) for expert in range(EXPERTS // ranks)]
    assert counts == [(count + 3) // 4 * 4 for count in slots]

    out = local_experts(rows, got_ids, got_weights, first)
    y, summed, _ = buffer.combine(out, handle, got_weights)
    check_layer(y, own, 2)
    assert torch.equal(summed.cpu(), own.weights.masked_fill(own.ids < 0, 0))
    assert torch.equal(buffer.combine(out, handle, bias=x)[0], y + x)
    both = (y.float() + x + x).to(y.dtype)
    assert torch.equal(buffer.combine(out, handle, bias=(x, x))[0], both)

    bare = buffer.dispatch(x, **layout)
    assert torch.equal(bare[0], rows)
    assert bare[1:4] == (None, None, slots)
    narrow = buffer.dispatch(x[:, :5].float(), handle)
    assert torch.equal(narrow[0], rows[:, :5].float())
    assert narrow[1:5] == (None, None, None, None)
    return layout, handle


def check_normal_fp8(buffer, device, homes):
    everyone = make_everyone(len(homes), 0, hidden=1024)
    layout, handle = check_normal(buffer, device, homes, everyone)
    plain = [quantise(tokens.x, True) for tokens in everyone]
    packed = [(values, pack_exponents(scales).T.contiguous().T) for values, scales in plain]
    for pairs in (plain, packed):
        x = tuple(plane.to(device) for plane in pairs[buffer.rank])
        for way in (layout, {"handle": handle}):
            got = buffer.dispatch(x, **way)[0]
            for plane, sent in zip(got, zip(*pairs, strict=True), strict=True):
                assert plane.dtype == sent[0].dtype
                assert torch.equal(bits(plane), arriving(everyone, sent, buffer.rank, len(homes)))


def check_low_latency(buffer, device, everyone):
    own = everyone[buffer.rank]
    x, ids, weights = own.to(device)
    totals = torch.ones(EXPERTS // len(everyone), dtype=torch.int32, device=device)
    rows, counts, handle, _, hook = buffer.low_latency_dispatch(
        x, ids, MOST_TOKENS, EXPERTS, totals, use_fp8=False, return_recv_hook=True
    )
    hook()
    hook()
    check_padded(rows, counts, everyone, [tokens.x for tokens in everyone], buffer.rank)
    assert torch.equal(totals, counts + 1)
    out = padded_experts(rows, first_expert(buffer))
    for expert, count in enumerate(counts.tolist()):
        out[expert, count:] = torch.nan
    y, event, hook = buffer.low_latency_combine(out, ids, weights, handle)
    assert (event.event, hook) == (None, None)
    check_layer(y, own, 1)
    buffer.get_next_low_latency_combine_buffer(handle).copy_(out)
    staged = buffer.low_latency_combine(rows, ids, weights, handle, zero_copy=True)[0]
    assert torch.equal(staged, y)


def check_low_latency_fp8(buffer, device, everyone):
    x, ids, _ = everyone[buffer.rank].to(device)
    for rounded, packed in ((False, False), (True, False), (True, True)):
        (rows, scales), counts, *_ = buffer.low_latency_dispatch(
            x, ids, MOST_TOKENS, EXPERTS, round_scale=rounded, use_ue8m0=packed
        )
        values, expected = zip(*(quantise(t.x, rounded) for t in everyone), strict=True)
        expected = [pack_exponents(plane) if packed else plane for plane in expected]
        check_padded(rows, counts, everyone, values, buffer.rank)
        check_padded(scales, counts, everyone, expected, buffer.rank)
        assert rows.is_contiguous()
        assert scales.mT.is_contiguous()


def check_results(device, homes):
    buffer, ranks = Buffer(None), len(homes)
    crowded = make_everyone(ranks, 0, hidden=1024)
    for tokens in crowded:
        tokens.ids.zero_()
        tokens.weights.nan_to_num_()
    odd = make_everyone(ranks, 1, hidden=7, dtype=torch.float16)
    for everyone in (crowded, odd, make_everyone(ranks, 2, hidden=1024)):
        check_normal(buffer, device, homes, everyone)
        check_low_latency(buffer, device, everyone)
    check_normal_fp8(buffer, device, homes)
    for everyone in (crowded, make_everyone(ranks, 1, hidden=1024)):
        check_low_latency_fp8(buffer, device, everyone)
    buffer.check()
    buffer.destroy()


def test_one_rank_matches_the_reference(device):
    check_results(device, "a")


def several_ranks(rank, device, homes):
    put_on_host(homes[rank])
    check_results(device, homes)
    for caller in CALLERS:
        caller(dist.group.WORLD, device)
    pair = dist.new_group([1, 2])
    if rank > 0:
        sglang(pair, device)


def test_several_ranks_match_the_reference_and_serve_the_frameworks(device):
    run_ranks(3, several_ranks, device, "aaa")


@both_transports
def test_several_hosts_do_too(device):
    run_ranks(3, several_ranks, device, "aba")


def faults(rank, device, transport):
    put_on_host("ab"[rank])
    buffer = Buffer(None)
    x, ids, weights = make_everyone(2, 2)[rank].to(device)
    rows, _, handle, _, hook = buffer.low_latency_dispatch(
        x, ids, MOST_TOKENS, EXPERTS, use_fp8=False, return_recv_hook=True
    )
    assert isinstance(handle, PaddedHandle) == (transport == "ucx")
    with pytest.raises(InvalidArgument, match="call its dispatch's hook first"):
        buffer.low_latency_combine(rows, ids, weights, handle)
    hook()
    with pytest.raises(InvalidArgument, match="num_experts must be a multiple of the 2 ranks"):
        buffer.get_dispatch_layout(ids, 7)

    put_on_host("a")
    buffer = Buffer(None)
    route(buffer, x, ids, weights, {})
    dist.barrier()
    if rank == 1:
        return buffer.destroy()
    with pytest.raises(PeerLost) as lost:
        route(buffer, x, ids, weights, {})
    return lost.value.ranks


@either_transport
def test_faults_between_ranks(device, transport):
    assert run_ranks(2, faults, device, transport) == [[1], None]


def beside_nccl(rank):
    """Only rank 0 claims NCCL, so what stays off UCX takes Gloo."""
    put_on_host("ab"[rank])
    make = Ranks.__init__

    def with_nccl(ranks, *arguments):
        make(ranks, *arguments)
        ranks.has_nccl = rank == 0

    with patch.object(Ranks, "__init__", with_nccl):
        buffer = Buffer(None)
        x, ids, _ = make_everyone(2, 2)[rank].to("cpu")
        handle = buffer.low_latency_dispatch(x, ids, MOST_TOKENS, EXPERTS, use_fp8=False)[2]
    assert buffer._groups.for_counts("test", x.device).ucx_link() is None
    assert isinstance(handle, PaddedHandle)


@needs_ucx
def test_low_latency_calls_take_ucx_where_other_calls_keep_nccl():
    run_ranks(
        2, beside_nccl, variables={"TOKENFERRY_TRANSPORT": "auto", "CUDA_VISIBLE_DEVICES": ""}
    )


def test_a_token_reaches_32_of_many_ranks(device):
    in_rank = torch.zeros(2, 40, dtype=torch.bool, device=device)
    in_rank[0, 8:] = in_rank[1, 0] = True
    assert destinations(in_rank).sort().values.tolist() == [[*range(8, 40)], [-1] * 31 + [0]]
    with pytest.raises(InvalidArgument, match="is_token_in_rank must send a token to at most 32"):
        destinations(torch.ones_like(in_rank))


def calls_and_their_allocations(buffer, x, ids, weights):
    x = x.T.contiguous().T
    layout = dict(zip(LAYOUT, buffer.get_dispatch_layout(ids, EXPERTS), strict=False))
    dispatch = partial(buffer.dispatch, x, **layout)
    rows, *_, handle, _ = dispatch()
    fast = partial(buffer.low_latency_dispatch, x, ids, MOST_TOKENS, EXPERTS, use_fp8=False)
    padded, _, fast_handle, *_ = fast()
    return [
        (dispatch, "torch.where"),
        (dispatch, "torch.Tensor.tolist"),  # Between its two exchanges.
        (partial(buffer.dispatch, x, handle), "torch.Tensor.contiguous"),
        (partial(buffer.combine, rows.T.contiguous().T, handle), "torch.Tensor.contiguous"),
        (fast, "torch.Tensor.new_empty"),
        (
            partial(buffer.low_latency_combine, padded, ids, weights, fast_handle),
            "torch.Tensor.new_empty",
        ),
    ]


def rank_zero_lacks_memory(rank, device, homes):
    put_on_host(homes[rank])
    for case in range(6):
        buffer = Buffer(None)
        inputs = make_everyone(2, 0)[0].to(device)
        call, allocation = calls_and_their_allocations(buffer, *inputs)[case]
        dist.barrier()
        if rank == 0:
            with patch(allocation, side_effect=MemoryError), pytest.raises(MemoryError):
                call()
        else:
            with pytest.raises(PeerLost):  # noqa: PT012 (on a GPU the call may only queue work)
                call()
                buffer.check()
        dist.barrier()  # Ends long before the timeout, with rank 0 still in the buffer.
        buffer.destroy()


@pytest.mark.parametrize("homes", ["aa", "ab"])
@either_transport
def test_a_rank_that_cannot_start_a_call_tells_its_peers(device, homes):
    run_ranks(2, rank_zero_lacks_memory, device, homes)
