"""Dispatch and combine on the engine, with their autograd nodes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from tokenferry import _native
from tokenferry.errors import InvalidArgument
from tokenferry.experts._batch import Batch, Origin
from tokenferry.experts._engine import Engine, Outcome, Route
from tokenferry.experts._gradients import (
    CombineLink,
    DispatchLink,
    Order,
    Trained,
    checkpoint_region,
    repeat_up_to_here,
)
from tokenferry.experts._starts import AbandonOnFailure, unit_stride

T = TypeVar("T")
Wire = torch.dtype | None
"""The type of quantised rows."""


@dataclass(eq=False, slots=True)
class Tokens:
    """The arguments of a dispatch."""

    x: torch.Tensor
    scales: torch.Tensor | None
    ids: torch.Tensor
    weights: torch.Tensor


@dataclass(frozen=True, slots=True)
class MappedPlacement:
    """Where the experts are."""

    local: list[int]
    native: _native.PlacementMap | None = None
    has_copies: bool = False


def scale_columns(wire: Wire, hidden: int) -> int:
    return 0 if wire is None else 1 if wire is torch.int8 else (hidden + 127) // 128


def _trained(tensor: object) -> bool:
    return getattr(tensor, "requires_grad", False) and torch.is_grad_enabled()


def _may_train() -> bool:
    """Whether the experts' weights may get a gradient, which adds up all rows of a batch. The
    inputs of a dispatch cannot tell: the experts may be the only part of a model that trains."""
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def is_plain(rows: Any, other: object) -> bool:
    """Whether a call on these needs nothing but the engine: no compiler, copy, autograd node or
    checkpoint. Their general handling is a third of a decode step's round trip."""
    return (
        not torch.compiler.is_compiling()
        and type(rows) is torch.Tensor
        and rows.layout is torch.strided
        and rows.is_contiguous()
        and not rows.is_neg()
        and not (rows.requires_grad or getattr(other, "requires_grad", False))
        and checkpoint_region() is None
    )


def _repeatable(finish: Callable[[], T]) -> Callable[[], T]:
    """Makes an enclosing checkpoint repeat the call that has just started."""
    region = checkpoint_region()
    if region is None:
        return finish
    repeat_up_to_here()

    def finish_in_region() -> T:
        result = finish()
        if checkpoint_region() == region:  # Another checkpoint would not repeat this wait.
            repeat_up_to_here()
        return result

    return finish_in_region


class Calls:
    """Starts calls. `dispatch` and `combine` return the function that finishes their call."""

    def __init__(self, native: Engine, number: int, static: bool) -> None:
        self.native = native
        self.number = number
        self.static = static
        self.power_of_two = False
        self.order = Order(static)
        self._dispatching = AbandonOnFailure(native, "dispatch")
        self._combining = AbandonOnFailure(native, "combine")

    def dispatch(
        self, tokens: Tokens, mapped: MappedPlacement, wire: Wire, deferred: bool, parts: int = 1
    ) -> Callable[[], Batch]:
        trains_x = _trained(tokens.x) or _trained(tokens.scales)
        trains_weights = _trained(tokens.weights)
        if mapped.has_copies and (trains_x or trains_weights):
            raise _no_copies("dispatch")
        with self._dispatching:
            inputs = (unit_stride(tokens.x), unit_stride(tokens.scales), tokens.ids, tokens.weights)
        call = self.native.dispatch(
            inputs,
            wire is torch.float8_e4m3fn,
            self.power_of_two,
            with_slots=trains_weights,
            zeroes_tail=_may_train(),
            parts=parts,
            placement_map=mapped.native,
            deferred=deferred,
            int8=wire is torch.int8,
        )
        started = self.order.started(outward=True)

        def batch_of(out: Outcome) -> Batch:
            route = out.route.tensors() if self.static else out.route
            origin = Origin(self.number, route, has_copies=mapped.has_copies, call=started)
            x, *scales = out.planes
            scale = scales[0] if scales else None
            return Batch(
                x, mapped.local.copy(), out.offsets, out.counts, out.weights, scale, origin
            )

        if not (trains_x or trains_weights):
            return _repeatable(lambda: batch_of(self.native.finish(call)))
        trained = Trained(trains_x, trains_weights)
        link = DispatchLink(self.native, self.order, deferred, tokens.ids.shape[1], wire, trained)
        token = link.start(None, tokens.x, tokens.weights, tokens.scales)

        def finish() -> Batch:
            out = self.native.finish(call)
            link.route, link.slots = out.route, out.slots
            batch = batch_of(out)
            batch.x, batch.weights, batch._origin.tie = link.finish(token, [batch.x, batch.weights])
            batch._origin.weights = batch.weights if trains_weights else None
            return batch

        return _repeatable(finish)

    def dispatch_plain(
        self, x: Any, ids: torch.Tensor, weights: torch.Tensor, mapped: MappedPlacement
    ) -> Batch:
        """A whole call whose rows and weights are `is_plain`, to contiguous experts."""
        native = self.native
        call = native.dispatch((x, None, ids, weights), zeroes_tail=self.static and _may_train())
        started = self.order.started(True)
        out = native.finish(call)
        route = out.route.tensors() if self.static else out.route
        origin = Origin(self.number, route, None, None, False, started)
        local = mapped.local.copy()
        return Batch(out.planes[0], local, out.offsets, out.counts, out.weights, None, origin)

    def combine_plain(self, rows: torch.Tensor, origin: Origin, weighted: bool) -> torch.Tensor:
        """A whole call whose rows and `origin.tie` are `is_plain`."""
        call = self.native.combine(self._route(origin), (rows,), weighted)
        self.order.started(False)
        self.order.finished_by_all(origin.call)
        return self.native.finish(call).planes[0]

    def combine(
        self,
        rows: torch.Tensor,
        origin: Origin,
        weighted: bool,
        deferred: bool,
        out: torch.Tensor | None = None,
    ) -> Callable[[], torch.Tensor]:
        """Where no gradient is needed, the sums go into `out`, if that is given."""
        route = self._route(origin)
        weights = origin.weights if weighted else None
        trains = _trained(rows) or _trained(origin.tie) or _trained(weights)
        if trains and origin.has_copies:
            raise _no_copies("combine")
        with self._combining:
            rows = unit_stride(rows)
        call = self.native.combine(
            route, (rows,), weighted, None if trains else out, False, deferred
        )
        self.order.started(outward=False)
        self.order.finished_by_all(origin.call)
        if not trains:

            def finish() -> torch.Tensor:
                y = self.native.finish(call).planes[0]
                return y if out is None else out

            return _repeatable(finish)
        link = CombineLink(self.native, self.order, deferred, weighted)
        link.route = route
        token = link.start(None if weights is None else rows.detach(), rows, weights, origin.tie)
        return _repeatable(lambda: link.finish(token, self.native.finish(call).planes[:1])[0])

    def _route(self, origin: Origin) -> Route:
        if not isinstance(origin.route, tuple):
            return origin.route
        assert isinstance(self.native, _native.ExpertGroup)
        return self.native.rebuild_routing(*origin.route)


def _no_copies(operation: str) -> InvalidArgument:
    return InvalidArgument(
        f"{operation}: a placement with copies of an expert has no gradient, since each copy would"
        " get only a part of it; use torch.no_grad() or a placement without copies"
    )
