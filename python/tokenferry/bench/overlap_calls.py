"""A round trip in a CUDA graph, FP8 dispatch and the backward pass, each beside its baseline."""

from collections.abc import Callable
from functools import partial

import torch

from tokenferry.bench.layer import Inputs, Shape, require_close
from tokenferry.bench.peers import ThreadRanks
from tokenferry.bench.timing import Stage, Timing
from tokenferry.errors import Error
from tokenferry.experts import ExpertGroup

Trip = Callable[[], tuple[torch.Tensor, torch.Tensor]]
"""Returns the sums and the experts' offsets."""


def one_rank(shape: Shape, device: torch.device, static: bool = False) -> ExpertGroup:
    """A group of this rank alone, whatever others there are."""
    return shape.group(device, ThreadRanks.meet(1)[0], static)


def measure_graph(shape: Shape, device: torch.device, seconds: float) -> dict[str, Timing]:
    inputs = shape.inputs(device, 0)
    with one_rank(shape, device, static=True) as group:

        def ours() -> tuple[torch.Tensor, torch.Tensor]:
            batch = group.dispatch(*inputs)
            return group.combine(batch.x, batch), batch.offsets

        eager = _torch_round_trip(inputs, shape.experts)
        trips = {
            "pytorch_eager": eager,
            "pytorch_graph": _capture(eager),
            "tokenferry_graph": _capture(ours),
        }
        for tensor, values in zip(inputs, shape.inputs(device, 1), strict=True):
            tensor.copy_(values)  # A graph must follow a routing that it was not captured with.
        ends = inputs[1].flatten().bincount(minlength=shape.experts).cumsum(0)
        for name, trip in trips.items():
            y, offsets = trip()
            require_close(name, y, inputs[0])
            if not torch.equal(offsets[1:].long(), ends):
                raise Error(f"bench overlap: {name} gave wrong offsets")
        timings = Stage(device).compare(trips, seconds)
        group.check()
        return timings


def measure_fp8(shape: Shape, device: torch.device, seconds: float) -> dict[str, Timing]:
    inputs = shape.inputs(device, 0)
    with one_rank(shape, device) as group:
        plain = partial(group.dispatch, *inputs)
        narrow = partial(group.dispatch, *inputs, wire_dtype=torch.float8_e4m3fn)
        wanted, got = plain().x, narrow()
        assert got.scales is not None
        for rows, values, scales in zip(
            *(tensor.split(4096) for tensor in (wanted, got.x, got.scales)), strict=True
        ):
            factors = scales.repeat_interleave(128, 1)[:, : shape.hidden]
            require_close("FP8 dispatch", values.float() * factors, rows, 2**-4)
        del wanted, got
        return Stage(device).compare({"bf16": plain, "fp8": narrow}, seconds)


def measure_backward(
    group: ExpertGroup, inputs: Inputs, stage: Stage, seconds: float
) -> dict[str, Timing]:
    """Gradients of the tokens and the weights, against a round trip that records none."""
    x, ids, weights = inputs

    def forward(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        batch = group.dispatch(x, ids, weights)
        return group.combine(batch.x, batch)

    leaves = (x.detach().requires_grad_(), weights.detach().requires_grad_())
    with torch.enable_grad():
        y = forward(*leaves)
    gradient = torch.randn_like(y)
    backward = partial(torch.autograd.grad, y, leaves, gradient, retain_graph=True)
    of_x, of_weights = backward()
    require_close("the tokens' gradient", of_x, gradient)
    dots = (x.float() * gradient).sum(1, keepdim=True)
    require_close("the weights' gradient", of_weights, dots.expand_as(weights))
    return stage.compare({"forward": partial(forward, x, weights), "backward": backward}, seconds)


def _torch_round_trip(inputs: Inputs, experts: int) -> Trip:
    """Sort, gather and weighted sum, without the host sync of `bincount` that a graph forbids."""
    x, ids, weights = inputs
    tokens, top_k = ids.shape
    bounds, slots = (torch.arange(end, device=x.device) for end in (experts + 1, ids.numel()))

    def trip() -> tuple[torch.Tensor, torch.Tensor]:
        ranked, order = ids.flatten().sort(stable=True)
        offsets = torch.searchsorted(ranked, bounds)
        rows = x.index_select(0, order // top_k)
        places = torch.empty_like(order).scatter_(0, order, slots)
        by_slot = rows.index_select(0, places).view(tokens, top_k, -1)
        return torch.bmm(weights.to(x.dtype).unsqueeze(1), by_slot).squeeze(1), offsets

    return trip


def _capture(trip: Trip) -> Trip:
    trip()  # Kernels and cuBLAS load on first use, which a capture forbids.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = trip()

    def replay() -> tuple[torch.Tensor, torch.Tensor]:
        graph.replay()
        return results

    return replay
