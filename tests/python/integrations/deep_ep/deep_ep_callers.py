"""The calls that the three frameworks make, in their order and with their keywords."""

from dataclasses import replace

import torch
from deep_ep_reference import (
    EXPERTS,
    HIDDEN,
    MOST_TOKENS,
    check_layer,
    dequantise,
    local_experts,
    make_everyone,
    padded_experts,
    quantise,
)

from tokenferry.integrations.deep_ep import Buffer, Config, EventHandle, EventOverlap

LAYOUT = (
    "num_tokens_per_rank",
    "num_tokens_per_rdma_rank",
    "num_tokens_per_expert",
    "is_token_in_rank",
)


def route(buffer, x, ids, weights, waits, **more):
    """The layout and then the dispatch, which follows the layout's event."""
    *layout, event = buffer.get_dispatch_layout(ids, EXPERTS, **waits)
    more |= dict(zip(LAYOUT, layout, strict=True)) | waits | {"previous_event": event}
    return buffer.dispatch(x, topk_idx=ids, topk_weights=weights, **more)


def first_expert(buffer):
    return buffer.rank * EXPERTS // buffer.group_size


def through_fp8(own):
    return replace(own, x=dequantise(*quantise(own.x)))


def megatron(group, device):
    """Forward and backward. Each call's gradient is the other call, on the same handle."""
    Buffer.set_num_sms(20)
    config = Buffer.get_dispatch_config(group.size())
    hints = (config.get_nvl_buffer_size_hint, config.get_rdma_buffer_size_hint)
    sizes = [hint(2 * HIDDEN, group.size()) for hint in hints]
    buffer = Buffer(group, *sizes)
    assert [buffer.group, buffer.num_nvl_bytes, buffer.num_rdma_bytes] == [group, *sizes]

    def waits():
        event = EventOverlap(EventHandle())
        return {"previous_event": event, "async_finish": True, "allocate_on_comm_stream": True}

    own = make_everyone(group.size(), 0, dtype=torch.float32)[buffer.rank]
    x, ids, weights = own.to(device)
    rows, local_ids, probs, _, handle, event = route(buffer, x, ids, weights, waits())
    event.current_stream_wait()
    leaves = (rows.requires_grad_(), probs.requires_grad_())
    out = local_experts(rows, local_ids, probs, first_expert(buffer))
    y, _, event = buffer.combine(out, handle=handle, **waits())
    event.current_stream_wait()
    check_layer(y, own, 2)

    pull = x.flip(1)
    out_gradient, *_, event = buffer.dispatch(pull, handle=handle, **waits())
    event.current_stream_wait()
    for_rows, for_probs = torch.autograd.grad(out, leaves, out_gradient)
    for_probs = for_probs.masked_fill(local_ids < 0, 0)
    *gradients, event = buffer.combine(for_rows, handle, topk_weights=for_probs, **waits())
    event.current_stream_wait()
    leaves = (x.clone().requires_grad_(), weights.clone().requires_grad_())
    whole = local_experts(leaves[0], ids, leaves[1].masked_fill(ids < 0, 0), 0)
    expected = torch.autograd.grad(whole, leaves, pull)
    torch.testing.assert_close(gradients, list(expected), rtol=1e-4, atol=1e-4)
    buffer.destroy()


@torch.inference_mode()
def vllm_high_throughput(group, device):
    """Two microbatches are open at once, the second in FP8."""
    buffer = Buffer(
        group=group,
        num_nvl_bytes=1 << 30,
        num_rdma_bytes=0,
        low_latency_mode=False,
        num_qps_per_rank=1,
        explicitly_destroy=True,
    )
    opened = []
    for seed, fp8 in enumerate((False, True)):
        own = make_everyone(group.size(), seed)[buffer.rank]
        x, ids, weights = own.to(device)
        x = tuple(plane.to(device) for plane in quantise(own.x)) if fp8 else x
        waits = {"previous_event": buffer.capture(), "async_finish": not fp8}
        config = Buffer.get_dispatch_config(group.size())
        got = route(buffer, x, ids, weights, waits, handle=None, expert_alignment=1, config=config)
        opened.append((through_fp8(own) if fp8 else own, fp8, got))
    for own, fp8, (rows, ids, weights, _, handle, event) in opened:
        assert (event.event is None) == fp8
        if event.event is not None:
            event.current_stream_wait()
        y, _, event = buffer.combine(
            x=local_experts(dequantise(*rows) if fp8 else rows, ids, weights, first_expert(buffer)),
            handle=handle,
            topk_weights=None,
            config=Buffer.get_combine_config(group.size()),
            previous_event=buffer.capture(),
            async_finish=False,
            allocate_on_comm_stream=False,
        )
        check_layer(y, own, 2)
    buffer.destroy()


@torch.inference_mode()
def vllm_low_latency(group, device):
    """Two microbatches take turns, and each calls its hook after the other has started."""
    buffer = Buffer(
        group=group,
        num_nvl_bytes=1 << 30,
        num_rdma_bytes=Buffer.get_low_latency_rdma_size_hint(
            num_max_dispatch_tokens_per_rank=MOST_TOKENS,
            hidden=HIDDEN,
            num_ranks=group.size(),
            num_experts=EXPERTS,
        ),
        low_latency_mode=True,
        num_qps_per_rank=EXPERTS // group.size(),
        allow_nvlink_for_low_latency_mode=True,
        allow_mnnvl=False,
        explicitly_destroy=True,
        enable_shrink=False,
    )
    hooked = {"async_finish": False, "return_recv_hook": True}
    going, coming = [], []
    for seed in range(2):
        own = make_everyone(group.size(), seed)[buffer.rank]
        x, ids, weights = own.to(device)
        formats = {"use_fp8": False, "round_scale": False, "use_ue8m0": False}
        got = buffer.low_latency_dispatch(x, ids, MOST_TOKENS, EXPERTS, **formats, **hooked)
        going.append((own, ids, weights, got))
    for own, ids, weights, (rows, _, handle, _, hook) in going:
        hook()
        rows = padded_experts(rows, first_expert(buffer))
        out = torch.empty_like(own.x, device=device)
        *_, hook = buffer.low_latency_combine(
            rows, ids, weights, handle, zero_copy=False, out=out, **hooked
        )
        coming.append((own, out, hook))
    for own, out, hook in coming:
        hook()
        check_layer(out, own, 1)
    buffer.destroy()


def sglang(group, device):
    """One buffer prefills in normal mode and decodes in low-latency mode, in FP8."""
    buffer = Buffer(
        group, 0, 0, low_latency_mode=True, num_qps_per_rank=20, allow_mnnvl=True, use_fabric=True
    )
    config = Config(num_sms=Buffer.num_sms, num_max_nvl_chunked_send_tokens=8)
    for seed, hooked in enumerate((False, True)):
        own = make_everyone(group.size(), seed)[buffer.rank]
        x, ids, weights = own.to(device)
        fp8 = tuple(plane.to(device) for plane in quantise(own.x))
        waits = {"async_finish": True, "allocate_on_comm_stream": True}
        after = waits | {"previous_event": Buffer.capture()}
        *got, counts, handle, event = route(
            buffer, fp8, ids, weights, after, expert_alignment=128, config=config
        )
        event.current_stream_wait()
        assert set(counts) <= {0, 128}
        rows = local_experts(dequantise(*got[0]), *got[1:], first_expert(buffer))
        y, _, event = buffer.combine(
            rows, handle, previous_event=Buffer.capture(), config=config, **waits
        )
        event.current_stream_wait()
        check_layer(y, through_fp8(own), 2)

        assert buffer.low_latency_mode
        buffer.clean_low_latency_buffer(MOST_TOKENS, HIDDEN, EXPERTS)
        waits = {"async_finish": not hooked, "return_recv_hook": hooked}
        rows, _, handle, event, hook = buffer.low_latency_dispatch(
            x, ids, MOST_TOKENS, EXPERTS, use_fp8=True, **waits
        )
        hook() if hooked else event.current_stream_wait()
        rows = padded_experts(dequantise(*rows), first_expert(buffer))
        y, event, hook = buffer.low_latency_combine(
            x=rows, topk_idx=ids, topk_weights=weights, handle=handle, **waits
        )
        del handle
        rows.set_()
        hook() if hooked else event.current_stream_wait()
        check_layer(y, through_fp8(own), 1)
    buffer.destroy()


CALLERS = (megatron, vllm_high_throughput, vllm_low_latency, sglang)
