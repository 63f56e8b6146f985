"""DeepEP's events and hooks on CUDA streams and in graphs."""

import pytest
import torch
from deep_ep_callers import first_expert, route
from deep_ep_reference import (
    EXPERTS,
    MOST_TOKENS,
    check_layer,
    local_experts,
    make_everyone,
    padded_experts,
)
from ranks import run_ranks

from tokenferry import InvalidArgument
from tokenferry.integrations.deep_ep import Buffer

pytestmark = pytest.mark.gpu

WAITS = ({}, {"async_finish": True}, {"return_recv_hook": True})


def delay():
    torch.cuda._sleep(200_000_000)


def decode(buffer, x, ids, weights, waits):
    rows, _, handle, event, hook = buffer.low_latency_dispatch(
        x, ids, MOST_TOKENS, EXPERTS, use_fp8=False, **waits
    )
    (hook or event.current_stream_wait)()
    rows = padded_experts(rows, first_expert(buffer))
    y, event, hook = buffer.low_latency_combine(rows, ids, weights, handle, **waits)
    del rows, handle
    (hook or event.current_stream_wait)()
    return y


def replays(rank, ranks):
    buffer = Buffer(None)
    inputs = make_everyone(ranks, 0)[rank].to("cuda")
    for waits in WAITS:
        decode(buffer, *inputs, waits)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            layers = [decode(buffer, *inputs, waits) for _ in range(2)]
        for seed in (3, 6, 9):
            own = make_everyone(ranks, seed)[rank]
            for tensor, values in zip(inputs, own.to("cuda"), strict=True):
                tensor.copy_(values)
            graph.replay()
            for y in layers:
                check_layer(y, own, 1)
    buffer.check()
    buffer.destroy()


def test_low_latency_replays_in_a_graph_with_new_routing():
    replays(0, 1)
    run_ranks(3, replays, 3)


def test_a_graph_refuses_what_needs_the_host():
    buffer = Buffer(None)
    x, ids, weights = make_everyone(1, 0)[0].to("cuda")
    route(buffer, x, ids, weights, {})
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(InvalidArgument, match="only low-latency calls"):
            route(buffer, x, ids, weights, {})
        with pytest.raises(InvalidArgument, match="has run outside it"):
            decode(buffer, x, ids, weights, {})


def test_calls_follow_late_inputs_and_results_wait_for_late_calls():
    buffer, own = Buffer(None), make_everyone(1, 0)[0]
    x, ids, weights = own.to("cuda")

    def late(tensor, stream):
        copy = torch.zeros_like(tensor)
        with torch.cuda.stream(stream):
            delay()
        return copy.copy_(tensor)

    for stream in (torch.cuda.current_stream(), buffer.get_comm_stream()):
        for waits in WAITS:
            check_layer(decode(buffer, late(x, stream), ids, weights, waits), own, 1)
        rows = late(x, stream)
        waits = {"async_finish": True, "previous_event": buffer.capture()}
        *got, _, handle, event = route(buffer, rows, ids, weights, waits)
        event.current_stream_wait()
        y, _, event = buffer.combine(
            late(local_experts(*got, 0), stream), handle, async_finish=True
        )
        with event:
            torch.full_like(got[0], torch.nan)  # Would take the input's memory, were that free.
        check_layer(y, own, 2)


def test_check_reports_a_bad_id():
    buffer = Buffer(None)
    x, ids, _ = make_everyone(1, 0)[0].to("cuda")
    buffer.low_latency_dispatch(x, ids * 0 + EXPERTS, MOST_TOKENS, EXPERTS)
    with pytest.raises(InvalidArgument, match=f"from -1 to {EXPERTS - 1}, got {EXPERTS}"):
        buffer.check()
