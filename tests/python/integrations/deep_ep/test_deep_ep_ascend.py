"""Both interfaces on a mock of torch_npu, with SGLang's calls. None of this has met an NPU."""

import inspect
from dataclasses import replace
from functools import partial

import mock_npu
import pytest
import torch
from deep_ep_callers import route
from deep_ep_reference import EXPERTS, HIDDEN, MOST_TOKENS, TOP_K, check_layer, make_everyone
from ep_reference import expert_function, quantise_to_int8
from ranks import run_ranks
from test_deep_ep_elastic_buffer import check_modes, make_buffer

from tokenferry import InvalidArgument
from tokenferry.integrations.deep_ep import Buffer


def grouped_experts(rows, counts, first):
    """As SGLang's Ascend runner: one grouped product over consecutive rows, and no weights."""
    if isinstance(rows, tuple):
        assert (rows[0].dtype, rows[1].shape) == (torch.int8, (len(rows[0]),))
        rows = (rows[0].cpu() * rows[1].cpu()[:, None]).bfloat16()
    experts = first + torch.repeat_interleave(torch.tensor(counts))
    out = torch.full(rows.shape, torch.nan, dtype=torch.bfloat16)
    out[: len(experts)] = expert_function(rows.cpu()[: len(experts)], experts)
    return out.to("npu")


def sglang(buffer, seed, int8, beside):
    own = make_everyone(2, seed)[buffer.rank]
    x, ids, weights = own.to("npu")
    first = buffer.rank * EXPERTS // 2
    if int8:
        own = replace(own, x=torch.mul(*quantise_to_int8(own.x)).bfloat16())

    waits = {"previous_event": Buffer.capture() if beside else None, "async_finish": beside}
    mode = "int8" if int8 else "bf16"
    rows, _, _, counts, handle, event = route(buffer, x, ids, weights, waits, quant_mode=mode)
    event.current_stream_wait()
    y, _, event = buffer.combine(grouped_experts(rows, counts, first), handle, **waits)
    event.current_stream_wait()
    check_layer(y, own, 2)

    ids = ids.int()
    waits = {"async_finish": beside, "return_recv_hook": not beside}
    options = {"use_fp8": int8, "use_mxfp4": False, "use_mxfp8": False, "topk_weights": weights}
    rows, counts, handle, event, hook = buffer.low_latency_dispatch(
        x, ids, MOST_TOKENS, EXPERTS, **options, **waits
    )
    event.current_stream_wait() if beside else hook()
    assert counts.dtype == torch.int64
    out = grouped_experts(rows, counts.tolist(), first)
    assert out.shape == (2 * MOST_TOKENS * min(TOP_K, EXPERTS // 2), HIDDEN)
    y, event, hook = buffer.low_latency_combine(
        x=out, topk_idx=ids, topk_weights=weights, handle=handle, **waits
    )
    event.current_stream_wait() if beside else hook()
    check_layer(y, own, 1)


def on_a_910(rank):
    hccl = mock_npu.install("Ascend910B3")
    buffer = Buffer(hccl, 0, 0, low_latency_mode=True, num_qps_per_rank=3, allow_mnnvl=False)
    assert isinstance(buffer.get_comm_stream(), mock_npu.Stream)
    # SGLang looks for it, and without it would send BF16 to experts that take INT8.
    assert "quant_mode" in inspect.signature(buffer.dispatch).parameters
    for seed in range(4):
        sglang(buffer, seed, seed % 2 == 0, seed < 2)

    x, ids, weights = make_everyone(2, 0)[0].to("npu")
    fast = partial(buffer.low_latency_dispatch, x, ids, MOST_TOKENS, EXPERTS)
    for name in ("use_mxfp4", "use_mxfp8", "use_ue8m0"):
        with pytest.raises(InvalidArgument, match=name):
            fast(**{name: True})
    with pytest.raises(InvalidArgument, match="quant_mode must be None, 'bf16' or 'int8'"):
        route(buffer, x, ids, weights, {}, quant_mode="mx_fp8_e4m3")
    with pytest.raises(InvalidArgument, match="handle is not supported on an NPU"):
        buffer.dispatch(x, route(buffer, x, ids, weights, {})[4])
    buffer.destroy()
    check_modes(make_buffer(hccl), "npu", ["int8"])


def test_both_interfaces_run_on_the_operators_that_torch_npu_has():
    run_ranks(2, on_a_910)
