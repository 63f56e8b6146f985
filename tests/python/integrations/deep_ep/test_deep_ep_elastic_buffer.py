"""DeepEP's ElasticBuffer against a plain reference, in the modes that its callers use."""

import itertools
from functools import partial

import pytest
import torch
from deep_ep_reference import (
    EXPERTS,
    HIDDEN,
    MOST_TOKENS,
    TOP_K,
    arriving,
    bits,
    check_layer,
    local_experts,
    make_everyone,
    owned,
    pack_exponents,
    put_on_host,
    quantise,
    use_torch_backend,
)
from ep_reference import expert_function, quantise_to_int8
from hosts import either_transport
from ranks import run_ranks

from tokenferry import InvalidArgument
from tokenferry.integrations.deep_ep import ElasticBuffer


def packed(x):
    values, scales = quantise(x, power_of_two=True)
    return values, pack_exponents(scales)


FORMATS = {"bf16": lambda x: (x,), "fp8": quantise, "ue8m0": packed, "int8": quantise_to_int8}


def make_buffer(group=None, **more):
    sizes = {"num_max_tokens_per_rank": MOST_TOKENS, "hidden": HIDDEN, "num_topk": TOP_K}
    size = ElasticBuffer.get_buffer_size_hint(group, **sizes)
    buffer = ElasticBuffer(group, num_bytes=size, deterministic=True, **sizes, **more)
    assert (buffer.group, buffer.num_bytes, buffer.deterministic) == (group, size, True)
    return buffer


def check_by_token(got, handle, everyone, sent, rank):
    planes, ids, weights = got
    ranks, local = len(everyone), EXPERTS // len(everyone)
    per_rank = [int(owned(t.ids, rank, ranks).any(1).sum()) for t in everyone]
    assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == [
        *itertools.accumulate(per_rank)
    ]
    used = sum(per_rank)
    for plane, sources in zip(planes, zip(*sent, strict=True), strict=True):
        assert torch.equal(bits(plane)[:used], arriving(everyone, sources, rank, ranks))
    all_ids = torch.cat([t.ids for t in everyone])
    mine = owned(all_ids, rank, ranks)
    expected = torch.where(mine, all_ids - rank * local, -1)[mine.any(1)]
    assert torch.equal(ids.cpu()[:used], expected)
    assert (ids.cpu()[used:] == -1).all()
    expected = torch.where(mine, torch.cat([t.weights for t in everyone]), 0)[mine.any(1)]
    assert torch.equal(weights.cpu()[:used], expected)


def check_by_expert(got, handle, everyone, sent, rank):
    planes, ids, weights = got
    assert ids is None
    assert weights.shape == (len(planes[0]),)
    all_ids, start = torch.cat([t.ids for t in everyone]), 0
    ends = handle.psum_num_recv_tokens_per_expert.tolist()
    for expert, end in enumerate(ends, rank * len(ends)):
        slots = (all_ids == expert).nonzero(as_tuple=True)
        aligned = end + -end % handle.expert_alignment
        for plane, sources in zip(planes, zip(*sent, strict=True), strict=True):
            assert torch.equal(bits(plane)[start:end], torch.cat([*map(bits, sources)])[slots[0]])
            assert not bits(plane)[end:aligned].any()
        assert torch.equal(
            weights.cpu()[start:end], torch.cat([t.weights for t in everyone])[slots]
        )
        start = aligned


def run_experts(x, ids, weights, handle, first):
    """On the host, and with NaN in the rows that combine must not read."""
    x, weights = x.cpu(), weights.cpu()
    if not handle.do_expand:
        rows = local_experts(x, ids.cpu(), weights, first)
        return rows.masked_fill((ids.cpu() < 0).all(1, keepdim=True), torch.nan)
    rows, start = torch.full_like(x, torch.nan), 0
    for expert, end in enumerate(handle.psum_num_recv_tokens_per_expert.tolist(), first):
        out = expert_function(x[start:end], torch.full((end - start,), expert))
        rows[start:end] = out * weights[start:end, None]
        start = end + -end % handle.expert_alignment
    return rows


def check_mode(buffer, device, seed, expands, waits, kind):
    rank, ranks = buffer.rank_idx, buffer.num_ranks
    everyone, local = make_everyone(ranks, seed), EXPERTS // ranks
    own, sent = everyone[rank], [FORMATS[kind](t.x) for t in everyone]
    _, ids, weights = own.to(device)
    x = tuple(plane.to(device) for plane in sent[rank])
    beside, alignment = seed % 2 == 1, (1, 8)[seed // 2 % 2]
    totals = torch.ones(local, dtype=torch.int32).to(device)

    def call(function, *arguments, **more):
        more |= {"async_with_compute_stream": beside, "allocate_on_comm_stream": beside}
        *results, event = function(
            *arguments, previous_event=buffer.capture() if beside else None, **more
        )
        assert (event.event is not None) == beside
        with event(release_handle=True):
            return results

    send = partial(call, buffer.dispatch, x if len(x) == 2 else x[0], topk_weights=weights)
    send = partial(send, do_expand=expands, use_tma_aligned_col_major_sf=kind == "ue8m0")
    *first, handle = send(
        topk_idx=ids,
        num_experts=EXPERTS,
        expert_alignment=alignment,
        do_cpu_sync=waits,
        num_sms=buffer.get_theoretical_num_sms(EXPERTS, TOP_K),
        cumulative_local_expert_recv_stats=totals,
    )
    *again, same = send(handle=handle, num_sms=handle.num_sms)
    assert same is handle
    for rows, *rest in (first, again):
        planes = rows if len(x) == 2 else (rows,)
        assert [plane.dtype for plane in planes] == [plane.dtype for plane in x]
        check = check_by_expert if expands else check_by_token
        check((planes, *rest), handle, everyone, sent, rank)
        if kind == "ue8m0" and len(rows[1]) > 1:
            assert (rows[1].stride(0), rows[1].stride(1) % 4) == (1, 0)

    counts = [sum(int((t.ids == rank * local + e).sum()) for t in everyone) for e in range(local)]
    aligned = [count + -count % alignment for count in counts]
    assert totals.tolist() == [count + 1 for count in counts]
    assert handle.num_unaligned_recv_tokens_per_expert.tolist() == counts
    assert handle.num_recv_tokens_per_expert_list == (aligned if waits else [])
    if not expands:
        assert handle.psum_num_recv_tokens_per_expert.tolist() == [*itertools.accumulate(aligned)]
    if not waits:
        assert len(planes[0]) >= ranks * MOST_TOKENS * (TOP_K if expands else 1)

    rows = (
        send(handle=handle)
        if kind == "bf16"
        else call(
            buffer.dispatch,
            own.x.to(device),
            handle=handle,
            do_expand=expands,
            topk_weights=weights,
        )
    )
    out = run_experts(*rows, rank * local).to(device)
    y, returned = call(buffer.combine, out, handle, topk_weights=first[2])
    check_layer(y, own, 4)
    assert torch.equal(returned.cpu(), own.weights.masked_fill(own.ids < 0, 0))
    biased, none = call(buffer.combine, out, handle, bias=(y, None))
    assert none is None
    assert torch.equal(biased.cpu(), 2 * y.cpu())


def check_modes(buffer, device, formats=tuple(FORMATS)):
    for seed, mode in enumerate(itertools.product((False, True), (True, False), formats)):
        check_mode(buffer, device, seed + seed // 4, *mode)
    buffer.check()
    buffer.destroy()


def every_mode(rank, device, homes, backend):
    put_on_host(homes[rank])
    if backend == "torch":
        use_torch_backend()
    check_modes(make_buffer(allow_multiple_reduction=len(homes) != 2), device)


@pytest.mark.parametrize(
    ("homes", "backend"), [("a", "native"), ("aaa", "native"), ("aa", "torch")]
)
def test_every_mode(device, homes, backend):
    run_ranks(len(homes), every_mode, device, homes, backend)


@either_transport
def test_every_mode_between_hosts(device):
    run_ranks(3, every_mode, device, "aab", "native")


def test_steps_of_many_sizes_share_few_buffers(device):
    """torchtitan passes each step's own size."""
    buffer, own = make_buffer(), make_everyone(1, 0)[0]
    for tokens in range(1, MOST_TOKENS + 1):
        x, ids, weights = (tensor[:tokens] for tensor in own.to(device))
        sizes = {"num_experts": EXPERTS, "num_max_tokens_per_rank": tokens}
        rows, *_, handle, _ = buffer.dispatch(x, ids, weights, do_cpu_sync=False, **sizes)
        assert torch.equal(buffer.combine(rows, handle)[0], x * (ids >= 0).any(1, keepdim=True))
    assert len(buffer._groups._made) == 1 + len([1, 2, 4, 8, MOST_TOKENS])


def test_refusals_name_the_argument_and_do_no_harm(device):
    def refuses(call, **cases):
        for name, value in cases.items():
            with pytest.raises(InvalidArgument, match=rf"\b{name}\b"):
                call(**{name: value})

    refuses(make_buffer, num_cpu_bytes=1 << 21, unheard_of=1)
    buffer = make_buffer()
    x, ids, weights = make_everyone(1, 0)[0].to(device)
    dispatch = partial(buffer.dispatch, x=x, topk_idx=ids, num_experts=EXPERTS)
    rows, _, no_weights, handle, _ = dispatch()
    assert no_weights is None
    refuses(
        dispatch,
        x=(x, weights),
        topk_idx=ids + 1,
        topk_weights=weights[1:],
        num_experts=None,
        num_max_tokens_per_rank=MOST_TOKENS - 1,
        expert_alignment=0,
        cumulative_local_expert_recv_stats=ids[0],
        previous_event=3,
        previous_event_before_epilogue=3,
        handle=handle,
    )
    cached = partial(buffer.dispatch, x=x, handle=handle)
    refuses(cached, x=x[1:], do_cpu_sync=True, do_expand=True, num_experts=12, expert_alignment=2)
    combine = partial(buffer.combine, x=rows, handle=handle)
    refuses(combine, x=rows[1:], handle=(), topk_weights=weights[:1], bias=x[:, 1:])
    refuses(partial(make_buffer().combine, rows), handle=handle)
    assert torch.equal(combine()[0], x * (ids >= 0).any(1, keepdim=True))
    buffer.destroy()
    for call in (dispatch, combine, buffer.check):
        with pytest.raises(InvalidArgument, match="the buffer is destroyed"):
            call()


def replay(rank, expands):
    """As vLLM (by token) and SGLang (by expert) decode."""
    buffer = make_buffer()
    inputs = make_everyone(1, 0)[0].to("cuda")

    def layer(x, ids, weights):
        modes = {"do_expand": expands, "do_cpu_sync": False}
        rows, _, got, handle, _ = buffer.dispatch(x, ids, weights, num_experts=EXPERTS, **modes)
        rows = rows * (got[:, None] if expands else got.sum(1, keepdim=True))
        y, _, event = buffer.combine(rows.bfloat16(), handle, async_with_compute_stream=True)
        event.current_stream_wait()
        return y

    layer(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(*inputs)
    for seed in (3, 6):
        fresh = make_everyone(1, seed + 6 * rank)[0].to("cuda")
        for tensor, values in zip(inputs, fresh, strict=True):
            tensor.copy_(values)
        graph.replay()
        assert torch.equal(y.clone(), layer(*fresh))
    buffer.check()


@pytest.mark.gpu
@pytest.mark.parametrize("expands", [False, True])
def test_a_graph_replays_calls_that_do_not_wait(expands):
    run_ranks(2, replay, expands)


def test_a_warm_up_of_the_largest_and_smallest_size_makes_all_buffers():
    buffer = ElasticBuffer(None, num_max_tokens_per_rank=100)

    def groups_after(tokens):
        x, ids = torch.randn(tokens, HIDDEN), torch.arange(TOP_K).repeat(tokens, 1)
        rows, _, _, handle, _ = buffer.dispatch(
            x, ids, num_experts=EXPERTS, num_max_tokens_per_rank=tokens, do_cpu_sync=False
        )
        assert torch.equal(buffer.combine(rows, handle)[0], x)
        return len(buffer._groups._made)

    one_size = groups_after(100)
    assert groups_after(4) == one_size + 5
    assert {groups_after(tokens) for tokens in (5, 16, 17, 64, 65)} == {one_size + 5}
