"""What DeepEP's Buffer refuses, by name and without harm."""

from functools import partial

import pytest
import torch
from deep_ep_callers import LAYOUT
from deep_ep_reference import EXPERTS, MOST_TOKENS, check_layer, make_everyone, padded_experts

from tokenferry import InvalidArgument
from tokenferry.integrations.deep_ep import Buffer


def refuses(call, **cases):
    for name, value in cases.items():
        with pytest.raises(InvalidArgument, match=rf"\b{name}\b"):
            call(**{name: value})


def test_the_constructor():
    refuses(partial(Buffer, group=None), comm=object(), group=3, unheard_of=1)


def test_normal_mode(device):
    buffer = Buffer(None)
    x, ids, weights = make_everyone(1, 0)[0].to(device)
    layout = partial(buffer.get_dispatch_layout, topk_idx=ids, num_experts=EXPERTS)
    refuses(layout, topk_idx=weights, num_experts=0, previous_event=3)
    given = dict(zip(LAYOUT, layout(), strict=False))
    dispatch = partial(buffer.dispatch, x=x, topk_idx=ids, topk_weights=weights, **given)
    rows, _, _, _, handle, _ = dispatch()
    refuses(
        dispatch,
        x=(x, weights),
        num_worst_tokens=64,
        is_token_in_rank=None,
        num_tokens_per_expert=None,
        topk_idx=ids + 1,
        topk_weights=None,
        expert_alignment=0,
        handle=handle,
        quant_mode="int8",
    )
    refuses(partial(buffer.dispatch, handle=handle), x=x[1:])
    combine = partial(buffer.combine, x=rows, handle=handle)
    refuses(combine, x=rows[1:], handle=(), topk_weights=weights[:1], bias=x[:, 1:])
    refuses(partial(Buffer(None).combine, rows), handle=handle)
    assert torch.equal(combine()[0], x * (ids >= 0).any(1, keepdim=True))
    buffer.destroy()
    for call in (dispatch, combine, buffer.check):
        with pytest.raises(InvalidArgument, match="the buffer is destroyed"):
            call()


def test_low_latency_mode(device):
    buffer, own = Buffer(None), make_everyone(1, 0)[0]
    x, ids, weights = own.to(device)
    sizes = {"num_max_dispatch_tokens_per_rank": MOST_TOKENS, "num_experts": EXPERTS}
    dispatch = partial(buffer.low_latency_dispatch, x=x, topk_idx=ids, **sizes)
    refuses(
        dispatch,
        x=x.double(),
        topk_idx=ids - 1 if device == "cpu" else ids[1:],
        num_max_dispatch_tokens_per_rank=MOST_TOKENS - 1,
        cumulative_local_expert_recv_stats=ids[0],
        dispatch_wait_recv_cost_stats=ids,
        use_ue8m0=True,
        use_nvfp4=True,
        x_global_scale=weights,
    )
    refuses(partial(dispatch, x=x[:, :128], round_scale=True), use_ue8m0=True)
    refuses(partial(dispatch, async_finish=True), return_recv_hook=True)
    rows, _, handle, *_ = dispatch(use_fp8=False, use_nvfp4=False)
    given = {"topk_idx": ids, "topk_weights": weights, "handle": handle}
    combine = partial(buffer.low_latency_combine, x=padded_experts(rows, 0), **given)
    refuses(
        combine,
        x=rows[1:],
        topk_idx=ids[1:],
        topk_weights=ids,
        handle=None,
        out=x.float(),
        use_logfmt=True,
        zero_copy=True,
        combine_wait_recv_cost_stats=ids,
        overlap=True,
    )
    check_layer(combine()[0], own, 1)
