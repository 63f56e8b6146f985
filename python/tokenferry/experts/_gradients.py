"""The backward pass of dispatch and combine.

Under autograd a call is two nodes, one made at its start and one at its finish. The backward pass
meets them in reverse: the finish node hands over the gradients for the reverse call, and the start
node finishes that call. So whatever ran beside a call in the forward pass can run beside its
gradient too.

Ranks share only the order of their starts, so reverse calls start in the opposite of that order.
`Order` holds back a reverse call whose gradients come before its turn.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakValueDictionary, ref

import torch
from torch.autograd.function import once_differentiable

from tokenferry.errors import Error
from tokenferry.experts._engine import Engine, Outcome, Route
from tokenferry.experts._starts import AbandonOnFailure, by_slot, unit_stride

Gradients = tuple[torch.Tensor | None, ...]


def checkpoint_region() -> object:
    """Identifies the enclosing non-reentrant checkpoint, by its hooks. None outside of any."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def repeat_up_to_here() -> None:
    """A non-reentrant checkpoint repeats its forward pass only up to the last saved tensor. Saving
    one at each start and finish makes all ranks repeat the same calls, wherever they wait."""
    with torch.enable_grad():
        torch.empty(0, device="cpu", requires_grad=True).exp()


class Order:
    """Numbers a group's calls as they start, and starts their reverse calls from the highest down.

    Autograd runs the newest node first. So when it reaches a call's finish node, it has dealt with
    all calls that started after that finish; and at the start node, with all later calls. Between
    the two, a call's turn comes once the next call's reverse has started. Calls without a gradient
    count too, since a checkpoint may repeat them in the backward pass.

    In a static group, a start blocks until all ranks have finished the last call in its direction.
    Ranks may block only at points that they share, or one would wait here while another waits in
    some other collective. So a reverse call that could block is held until its start node.
    """

    def __init__(self, static: bool) -> None:
        self.latest = 0
        self._static = static
        # By whether it goes to the experts, the last call if some rank may not have finished it.
        # A reverse call has the negative of its call's number.
        self._unfinished: dict[bool, int] = {}
        self._reversed: tuple[int, int] | None = None  # The backward pass, and the call's number.
        self._held: WeakValueDictionary[tuple[int, int], Link] = WeakValueDictionary()

    def started(self, outward: bool) -> int:
        """Returns the call's number."""
        self.latest += 1
        self._unfinished[outward] = self.latest
        return self.latest

    def finished_by_all(self, number: int) -> None:
        """At a point that no rank passes without having finished this call."""
        for outward in (True, False):
            if self._unfinished.get(outward) == number:
                del self._unfinished[outward]

    def offer(self, link: "Link") -> None:
        """At the finish node."""
        self.finished_by_all(link.number)
        backward = torch._C._current_graph_task_id()
        self._held[backward, link.number] = link
        if not link.overtaken or self._reversed == (backward, link.number + 1):
            self.release(link.number, early=True)

    def release(self, number: int, early: bool) -> None:
        """Starts this call's reverse if it is held, and those that were held only for it."""
        backward = torch._C._current_graph_task_id()
        while (link := self._held.get((backward, number))) is not None:
            if early and self._static and link.reverse_outward in self._unfinished:
                return
            del self._held[backward, number]
            link.start_reverse(followed=(backward, number - 1) in self._held)
            self._reversed = (backward, number)
            self._unfinished[link.reverse_outward] = -number
            number, early = number - 1, True

    def reverse_finished(self, number: int) -> None:
        """At the start node. The next reverse call may have been held only for this one's end."""
        self.finished_by_all(-number)
        if self._reversed is not None and self._reversed[0] == torch._C._current_graph_task_id():
            self.release(self._reversed[1] - 1, early=True)


@dataclass(slots=True)
class _Offer:
    gradients: Gradients
    stream: Any
    """On which the gradients are valid. None on the CPU."""


class Link:
    """What a call's two nodes share. It holds no result of theirs, which would be a cycle."""

    reverse_outward: ClassVar[bool]
    """Whether the gradients go to the experts."""
    route: Route
    overtaken: bool
    """Whether another call started before this one was waited for."""
    _start_node: "ref[Any]"
    _device: torch.device
    _results: list[tuple[torch.Size, torch.dtype]]

    def __init__(self, native: Engine, order: Order, deferred: bool) -> None:
        self.native = native
        self.order = order
        self.number = order.latest
        self.deferred = deferred
        self._offer: _Offer | None = None
        self._reverse: object = None

    def start(self, kept: torch.Tensor | None, *inputs: torch.Tensor | None) -> torch.Tensor:
        """Returns an empty tensor, through which the finish depends on the inputs."""
        token: torch.Tensor = _Start.apply(self, kept, *inputs)
        self._device = token.device
        return token

    def finish(self, token: torch.Tensor, results: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """Returns the results with their node, and a tie: see `Origin`."""
        self.overtaken = self.order.latest > self.number
        self._results = [(result.shape, result.dtype) for result in results]
        outputs: tuple[torch.Tensor, ...] = _Finish.apply(self, token, results)
        return outputs

    def frozen(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        """The results that have no gradient."""
        return []

    def offer(self, gradients: Gradients) -> torch.Tensor:
        """Returns the token's gradient."""
        stream = None
        if self._device.type != "cpu":
            stream = torch.get_device_module(self._device).current_stream(self._device)
        self._offer = _Offer(gradients, stream)
        self.order.offer(self)
        return torch.empty(0, dtype=torch.float32, device=self._device)

    def start_reverse(self, followed: bool) -> None:
        """Another call's node may run this, on another stream."""
        offer, self._offer = self._offer, None
        assert offer is not None
        stream: AbstractContextManager[object] = nullcontext()
        if offer.stream is not None:
            stream = torch.get_device_module(self._device).stream(offer.stream)
        with stream, AbandonOnFailure(self.native, "backward"):
            # A checkpoint repeats its calls at the first use of a saved tensor: here at the latest.
            _, kept = self._start_node().saved_tensors  # type: ignore[union-attr]
            self._reverse = self._send(offer.gradients, kept, self.deferred or followed)

    def finish_reverse(self) -> Gradients:
        self.order.release(self.number, early=False)
        call, self._reverse = self._reverse, None
        with AbandonOnFailure(self.native, "backward"):
            gradients = self._gradients(self.native.finish(call))
        self.order.reverse_finished(self.number)
        return gradients

    def _given(self, gradients: Gradients, index: int) -> torch.Tensor:
        """Zeros for a result that this rank has not used."""
        if (gradient := gradients[index]) is not None:
            return gradient
        shape, dtype = self._results[index]
        return torch.zeros(shape, dtype=dtype, device=self._device)

    def _send(self, gradients: Gradients, kept: torch.Tensor | None, deferred: bool) -> object:
        raise NotImplementedError

    def _gradients(self, out: Outcome) -> Gradients:
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Trained:
    """Which inputs of a dispatch need gradients."""

    x: bool
    weights: bool


class DispatchLink(Link):
    reverse_outward = False
    slots: torch.Tensor

    def __init__(
        self,
        native: Engine,
        order: Order,
        deferred: bool,
        top_k: int,
        wire: torch.dtype | None,
        trained: Trained,
    ) -> None:
        super().__init__(native, order, deferred)
        self._top_k = top_k
        self._wire = wire
        self._trained = trained

    def frozen(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        trained = (self._trained.x and self._wire is None, self._trained.weights)
        return [result for result, wanted in zip(results, trained, strict=True) if not wanted]

    def offer(self, gradients: Gradients) -> torch.Tensor:
        if self._wire is not None and self._trained.x:
            raise no_gradient(self._wire)
        return super().offer(gradients)

    def _send(self, gradients: Gradients, kept: torch.Tensor | None, deferred: bool) -> object:
        planes = [unit_stride(self._given(gradients, 0))] if self._trained.x else []
        if self._trained.weights:
            planes.append(by_slot(self._given(gradients, 1), self.slots, self._top_k))
        return self.native.combine(self.route, tuple(planes), any_rows=True, deferred=deferred)

    def _gradients(self, out: Outcome) -> Gradients:
        planes = out.planes
        return (
            planes[0] if self._trained.x else None,
            planes[-1] if self._trained.weights else None,
            None,
        )


class CombineLink(Link):
    reverse_outward = True

    def __init__(self, native: Engine, order: Order, deferred: bool, weighted: bool) -> None:
        super().__init__(native, order, deferred)
        self._weighted = weighted

    def _send(self, gradients: Gradients, kept: torch.Tensor | None, deferred: bool) -> object:
        planes = (unit_stride(self._given(gradients, 0)),)
        return self.native.scatter(self.route, planes, self._weighted, kept, deferred=deferred)

    def _gradients(self, out: Outcome) -> Gradients:
        return out.planes[0], out.weights, None


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Link, kept: torch.Tensor | None, rows: torch.Tensor, *others: object
    ) -> torch.Tensor:
        ctx.link, link._start_node = link, ref(ctx)
        token = rows.new_empty(0, dtype=torch.float32)
        ctx.save_for_backward(token, kept)  # The token, so that there is always something to use.
        return token

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, token: torch.Tensor) -> Gradients:
        return None, None, *ctx.link.finish_reverse()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Link, token: torch.Tensor, results: list[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        ctx.link = link
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*link.frozen(results))
        return *results, token.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Gradients:
        return None, ctx.link.offer(gradients), None


def no_gradient(wire: torch.dtype) -> Error:
    kind = "INT8" if wire is torch.int8 else "FP8"
    return Error(f"backward: rows sent in {kind} have no gradient; train without wire_dtype")
