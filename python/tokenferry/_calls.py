"""Dispatch and combine on the engine, and their gradients.

Under autograd a call is two nodes, one made at its start and one at its finish. The backward pass
meets them in reverse: the second starts the opposite call, and the first finishes it. So whatever
ran beside a call in the forward pass runs beside its gradient too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from tokenferry import _native
from tokenferry._engines import Engine, Outcome, Route
from tokenferry.batch import Batch, Origin
from tokenferry.errors import Error, InvalidArgument

Gradients = tuple[torch.Tensor | None, ...]


@dataclass(eq=False, slots=True)
class Tokens:
    """The arguments of a dispatch."""

    x: torch.Tensor
    scales: torch.Tensor | None
    ids: torch.Tensor
    weights: torch.Tensor


@dataclass(frozen=True, slots=True)
class Seats:
    """Where the experts are."""

    local: list[int]
    native: _native.Seating | None = None
    has_copies: bool = False


def unit_stride(rows: Any) -> Any:
    """The engine takes any stride between rows, but a row must be contiguous."""
    if isinstance(rows, torch.Tensor) and rows.ndim == 2 and rows.layout == torch.strided:
        return rows.resolve_neg() if rows.stride(1) == 1 else rows.contiguous()
    return rows


def by_slot(gradient: torch.Tensor, slots: torch.Tensor, top_k: int) -> torch.Tensor:
    """[rows, top_k], with each row's value in its slot's column: a token's rows add up to its."""
    columns = torch.arange(top_k, dtype=slots.dtype, device=slots.device)
    return torch.where(slots[:, None] == columns, gradient[:, None], 0)


def _trained(tensor: object) -> bool:
    return getattr(tensor, "requires_grad", False) and torch.is_grad_enabled()


class Calls:
    """Starts calls. Each method returns the function that finishes its call."""

    def __init__(self, native: Engine, number: int, static: bool) -> None:
        self.native = native
        self.number = number
        self.static = static
        self.power_of_two = False

    def dispatch(
        self, tokens: Tokens, seats: Seats, fp8: bool, deferred: bool, parts: int = 1
    ) -> Callable[[], Batch]:
        trains_x = _trained(tokens.x) or _trained(tokens.scales)
        trains_weights = _trained(tokens.weights)
        if seats.has_copies and (trains_x or trains_weights):
            raise _no_copies("dispatch")
        inputs = (unit_stride(tokens.x), unit_stride(tokens.scales), tokens.ids, tokens.weights)
        call = self.native.dispatch(
            inputs,
            fp8,
            self.power_of_two,
            with_slots=trains_weights,
            zeroes_tail=torch.is_grad_enabled(),
            parts=parts,
            seating=seats.native,
            deferred=deferred,
        )

        def batch_of(out: Outcome) -> Batch:
            route = out.route.tensors() if self.static else out.route
            origin = Origin(self.number, route, has_copies=seats.has_copies)
            x, *scales = out.planes
            scale = scales[0] if scales else None
            return Batch(x, seats.local.copy(), out.offsets, out.counts, out.weights, scale, origin)

        if not (trains_x or trains_weights):
            return lambda: batch_of(self.native.finish(call))
        link = _DispatchLink(self.native, deferred, tokens, fp8, trains_x, trains_weights)
        token = _Start.apply(link, tokens.x, tokens.weights, tokens.scales)

        def finish() -> Batch:
            out = self.native.finish(call)
            link.route = out.route
            batch = batch_of(out)
            results = [batch.x, batch.weights, out.slots]
            batch.x, batch.weights, batch._origin.tie = _Finish.apply(link, token, results)
            batch._origin.weights = batch.weights if trains_weights else None
            return batch

        return finish

    def combine(
        self,
        rows: torch.Tensor,
        origin: Origin,
        weighted: bool,
        deferred: bool,
        out: torch.Tensor | None = None,
    ) -> Callable[[], torch.Tensor]:
        """Where no gradient is needed, the sums go into `out`, if that is given."""
        route = origin.route
        if isinstance(route, tuple):
            assert isinstance(self.native, _native.ExpertGroup)
            route = self.native.restore(*route)
        weights = origin.weights if weighted else None
        if not (_trained(rows) or _trained(origin.tie) or _trained(weights)):
            call = self.native.combine(route, (unit_stride(rows),), weighted, out, False, deferred)

            def finish() -> torch.Tensor:
                y = self.native.finish(call).planes[0]
                return y if out is None else out

            return finish
        if origin.has_copies:
            raise _no_copies("combine")
        rows = unit_stride(rows)
        call = self.native.combine(route, (rows,), weighted, None, False, deferred)
        link = _CombineLink(self.native, deferred, weighted)
        link.route = route
        token = _Start.apply(link, rows, weights, origin.tie)
        kept = None if weights is None else rows.detach()

        def finish_trained() -> torch.Tensor:
            results = [self.native.finish(call).planes[0], kept]
            y: torch.Tensor = _Finish.apply(link, token, results)[0]
            return y

        return finish_trained


def _no_copies(operation: str) -> InvalidArgument:
    return InvalidArgument(
        f"{operation}: a placement with copies of an expert has no gradient, since each copy would"
        " get only a part of it; use torch.no_grad() or a placement without copies"
    )


class _Link:
    """What a call's two nodes share. It holds no result of theirs, which would be a cycle."""

    route: Route

    def __init__(self, native: Engine, deferred: bool) -> None:
        self.native = native
        self.deferred = deferred
        self.reverse: object = None

    def frozen(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        """The results that have no gradient."""
        return []

    def start_reverse(self, gradients: tuple[torch.Tensor, ...], kept: torch.Tensor) -> None:
        raise NotImplementedError

    def gradients(self, out: Outcome) -> Gradients:
        raise NotImplementedError


class _DispatchLink(_Link):
    def __init__(
        self,
        native: Engine,
        deferred: bool,
        tokens: Tokens,
        fp8: bool,
        trains_x: bool,
        trains_weights: bool,
    ) -> None:
        super().__init__(native, deferred)
        self.top_k = tokens.ids.shape[1]
        self.fp8 = fp8
        self.trains_x = trains_x
        self.trains_weights = trains_weights

    def frozen(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        trained = (self.trains_x and not self.fp8, self.trains_weights)
        return [result for result, wanted in zip(results, trained, strict=True) if not wanted]

    def start_reverse(self, gradients: tuple[torch.Tensor, ...], kept: torch.Tensor) -> None:
        if self.fp8 and self.trains_x:
            raise Error("backward: rows sent in FP8 have no gradient; train without wire_dtype")
        planes = [unit_stride(gradients[0])] if self.trains_x else []
        planes += [by_slot(gradients[1], kept, self.top_k)] if self.trains_weights else []
        self.reverse = self.native.combine(
            self.route, tuple(planes), any_rows=True, deferred=self.deferred
        )

    def gradients(self, out: Outcome) -> Gradients:
        planes = out.planes
        return (
            planes[0] if self.trains_x else None,
            planes[-1] if self.trains_weights else None,
            None,
        )


class _CombineLink(_Link):
    def __init__(self, native: Engine, deferred: bool, weighted: bool) -> None:
        super().__init__(native, deferred)
        self.weighted = weighted

    def start_reverse(self, gradients: tuple[torch.Tensor, ...], kept: torch.Tensor) -> None:
        self.reverse = self.native.scatter(
            self.route, (unit_stride(gradients[0]),), self.weighted, kept, deferred=self.deferred
        )

    def gradients(self, out: Outcome) -> Gradients:
        return out.planes[0], out.weights, None


class _Start(torch.autograd.Function):
    """Returns an empty tensor, through which the finish depends on the inputs."""

    @staticmethod
    def forward(ctx: Any, link: _Link, rows: torch.Tensor, *others: object) -> torch.Tensor:
        ctx.link = link
        return rows.new_empty(0, dtype=torch.float32)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, token: torch.Tensor) -> Gradients:
        call, ctx.link.reverse = ctx.link.reverse, None
        return None, *ctx.link.gradients(ctx.link.native.finish(call))


class _Finish(torch.autograd.Function):
    """Returns all of `results` but the last, which it keeps for the backward pass, and a tie."""

    @staticmethod
    def forward(
        ctx: Any, link: _Link, token: torch.Tensor, results: list[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        *outputs, kept = results
        ctx.link = link
        # Activation checkpointing repeats the forward pass from the first use of a saved tensor,
        # and up to the last. Saving one on every rank makes all repeat the same calls.
        ctx.save_for_backward(token, kept)
        ctx.mark_non_differentiable(*link.frozen(outputs))
        return *outputs, token.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Gradients:
        token, kept = ctx.saved_tensors
        ctx.link.start_reverse(gradients, kept)
        return None, token.new_empty(0), None
