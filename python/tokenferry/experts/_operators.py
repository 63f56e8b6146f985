"""A static group's calls as PyTorch operators, which `torch.compile` keeps in its graph.

`sizes` is the group's number, then what fixes the results' shapes: a compiled graph may be cached
and used again for a group with the same number.
"""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tokenferry import _native
from tokenferry.experts._batch import Batch, Origin
from tokenferry.experts._calls import Calls, Tokens, Wire, scale_columns
from tokenferry.experts._gradients import Gradients, no_gradient
from tokenferry.experts._starts import AbandonOnFailure, by_slot, unit_stride

T = TypeVar("T")

groups: WeakValueDictionary[int, Calls] = WeakValueDictionary()


def _prepare(
    sizes: list[int], operation: str, *planes: Tensor | None
) -> tuple[_native.ExpertGroup, tuple[Tensor, ...]]:
    """Returns the group, and the planes as it takes them."""
    calls = groups[sizes[0]]
    assert isinstance(calls.native, _native.ExpertGroup)
    calls.order.latest += 1  # An eager call's handle may be open.
    with AbandonOnFailure(calls.native, operation):
        return calls.native, tuple(map(unit_stride, planes))


def dispatch(sizes: list[int], tokens: Tokens, experts: list[int], wire: Wire) -> Batch:
    x, weights, scales, offsets, counts, _, exports, lists = _dispatch(
        sizes, tokens.x, tokens.scales, tokens.ids, tokens.weights, wire, torch.is_grad_enabled()
    )
    origin = Origin(sizes[0], (exports, lists), weights)
    return Batch(x, experts, offsets, counts, weights, None if wire is None else scales, origin)


def combine(sizes: list[int], rows: Tensor, origin: Origin, weighted: bool) -> Tensor:
    assert isinstance(origin.route, tuple)
    weights = origin.weights if weighted else None
    y: Tensor = _combine(sizes, [rows], weights, *origin.route, weighted, False)[0]
    return y


@torch.library.custom_op("tokenferry::dispatch", mutates_args=())
def _dispatch(
    sizes: list[int],
    x: Tensor,
    scales: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    wire: torch.dtype | None,
    trains: bool,
) -> list[Tensor]:
    group, planes = _prepare(sizes, "dispatch", x, scales)
    inputs = (*planes, ids, weights)
    fp8, int8 = wire is torch.float8_e4m3fn, wire is torch.int8
    out = group.finish(group.dispatch(inputs, fp8, with_slots=True, zeroes_tail=trains, int8=int8))
    scales = out.planes[1] if fp8 or int8 else out.weights.new_empty(len(out.weights), 0)
    return [
        out.planes[0],
        out.weights,
        scales,
        out.offsets,
        out.counts,
        out.slots,
        *out.route.tensors(),
    ]


@_dispatch.register_fake
def _(
    sizes: list[int],
    x: Tensor,
    scales: object,
    ids: object,
    weights: object,
    wire: Wire,
    *_: object,
) -> list[Tensor]:
    rows, list_bytes, experts, export_width = sizes[1:]
    results = [
        ((rows, x.shape[1]), wire or x.dtype),
        ((rows,), torch.float32),
        ((rows, scale_columns(wire, x.shape[1])), torch.float32),
        ((experts + 1,), torch.int32),
        ((experts,), torch.int32),
        ((rows,), torch.int32),
        ((x.shape[0], export_width), torch.int32),
        ((list_bytes,), torch.uint8),
    ]
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in results]


@torch.library.custom_op("tokenferry::combine", mutates_args=())
def _combine(
    sizes: list[int],
    planes: list[Tensor],
    weights: Tensor | None,
    exports: Tensor,
    lists: Tensor,
    weighted: bool,
    gradients: bool,
) -> list[Tensor]:
    """`weights` is here for its gradient alone: `lists` holds the values."""
    group, rows = _prepare(sizes, "combine", *planes)
    call = group.combine(group.rebuild_routing(exports, lists), rows, weighted, any_rows=gradients)
    return group.finish(call).planes


@_combine.register_fake
def _(
    sizes: list[int], planes: list[Tensor], weights: object, exports: Tensor, *_: object
) -> list[Tensor]:
    return [plane.new_empty(exports.shape[0], plane.shape[1]) for plane in planes]


@torch.library.custom_op("tokenferry::scatter", mutates_args=())
def _scatter(
    sizes: list[int],
    x: Tensor,
    others: Tensor | None,
    exports: Tensor,
    lists: Tensor,
    weighted: bool,
) -> list[Tensor]:
    group, (rows, extra) = _prepare(sizes, "backward", x, others)
    out = group.finish(
        group.scatter(group.rebuild_routing(exports, lists), (rows,), weighted, extra)
    )
    return out.planes if others is None else [*out.planes, out.weights]


@_scatter.register_fake
def _(sizes: list[int], x: Tensor, others: Tensor | None, *_: object) -> list[Tensor]:
    rows = x.new_empty(sizes[1], x.shape[1])
    return [rows] if others is None else [rows, x.new_empty(sizes[1], dtype=torch.float32)]


def _keep_of_dispatch(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.sizes, x, scales, ids, _, ctx.wire, _ = inputs
    ctx.trains_x = x.requires_grad or (scales is not None and scales.requires_grad)
    ctx.top_k = ids.shape[1]
    ctx.save_for_backward(*output[-3:])


def _dispatch_backward(ctx: Any, gradients: list[Tensor]) -> Gradients:
    if ctx.wire is not None and ctx.trains_x:
        raise no_gradient(ctx.wire)
    slots, *route = ctx.saved_tensors
    planes = [*gradients[: ctx.trains_x], by_slot(gradients[1], slots, ctx.top_k)]
    sums = _combine(ctx.sizes, planes, None, *route, False, True)
    return None, sums[0] if ctx.trains_x else None, None, None, sums[-1], None, None


def _keep_of_combine(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.sizes, planes, weights, exports, lists, ctx.weighted, _ = inputs
    trained = weights is not None and weights.requires_grad
    ctx.save_for_backward(planes[0] if trained else None, exports, lists)


def _combine_backward(ctx: Any, gradients: list[Tensor]) -> tuple[object, ...]:
    rows, *dots = _scatter(ctx.sizes, gradients[0], *ctx.saved_tensors, ctx.weighted)
    return None, [rows], dots[0] if dots else None, None, None, None, None


_dispatch.register_autograd(_dispatch_backward, setup_context=_keep_of_dispatch)
_combine.register_autograd(_combine_backward, setup_context=_keep_of_combine)
# Other ranks wait for each call, so the compiler may neither drop one nor reorder two.
for _operator in (_dispatch, _combine, _scatter):
    _operator.register_effect(torch.library.EffectType.ORDERED)


def eagerly(function: Callable[..., T]) -> Callable[..., T]:
    """Keeps `torch.compile` out. As a decorator it would import the compiler into every program."""
    if torch.compiler.is_compiling():
        function = torch.compiler.disable(function)
    return function
