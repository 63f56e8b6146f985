"""Low-latency mode: each local expert has a fixed run of rows, and weights come only at combine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from tokenferry import _native
from tokenferry.experts._calls import unit_stride
from tokenferry.experts._engine import Engine, Outcome
from tokenferry.integrations.deep_ep._groups import Groups
from tokenferry.integrations.deep_ep._streams import lend

E = TypeVar("E", covariant=True)
Finish = Callable[[], None]


@dataclass(frozen=True, slots=True)
class Padded:
    """What a dispatch fills."""

    rows: Tensor
    """[local experts, rows of each, hidden]"""
    scales: Tensor | None
    """[local experts, columns, rows of each], which DeepGEMM reads as column-major. As int32, a
    word holds the exponents of four scales (UE8M0)."""
    counts: Tensor
    running_counts: Tensor | None


class LowLatencyHandle(ABC, Generic[E]):
    """One dispatch and its way back. It keeps none of the rows that arrive."""

    def __init__(
        self, owner: Groups, native: E, x: Tensor, ids: Tensor, shape: tuple[int, ...]
    ) -> None:
        """`shape` is that of `Padded.rows`."""
        self.owner = owner
        self._native = native
        self.shape = shape
        self.dtype, self.device = x.dtype, x.device
        self.tokens, self.top_k = ids.shape
        self.staged: Tensor | None = None
        self.route: _native.Route | None = None
        """Set once the dispatch is finished."""

    def empty(
        self, quantised: bool, packs_scales: bool, local: int, totals: Tensor | None
    ) -> Padded:
        kind = torch.float8_e4m3fn if quantised else self.dtype
        rows, scales = torch.empty(self.shape, dtype=kind, device=self.device), None
        if quantised:
            _, room, hidden = self.shape
            columns = hidden // 512 if packs_scales else -(-hidden // 128)
            kind = torch.int32 if packs_scales else torch.float32
            scales = rows.new_empty((local, columns, room), dtype=kind)
        return Padded(rows, scales, rows.new_empty(local, dtype=torch.int32), totals)

    @abstractmethod
    def dispatch(self, x: Tensor, ids: Tensor, out: Padded, power_of_two: bool) -> Finish: ...

    @abstractmethod
    def combine(self, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> Finish: ...


class PaddedHandle(LowLatencyHandle[_native.ExpertGroup]):
    """On one host or over UCX, where the engine's kernels do all of it."""

    def dispatch(self, x: Tensor, ids: Tensor, out: Padded, power_of_two: bool) -> Finish:
        batch = (
            out.rows.flatten(0, 1),
            None if out.scales is None else out.scales.flatten(0, 1),
            out.counts[None],
            None if out.running_counts is None else out.running_counts[None],
        )
        call = self._native.dispatch_padded(unit_stride(x), ids, batch, power_of_two)

        def finish() -> None:
            self.route = self._native.finish(call).route

        return finish

    def combine(self, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> Finish:
        assert self.route is not None
        sums = out if out.stride(1) == 1 else out.new_empty(out.shape)
        rows = unit_stride(x.flatten(0, 1))
        call = self._native.combine_padded(self.route, rows, ids, weights, sums)

        # In a graph, nothing else keeps the rows until the kernel that reads them.
        def finish(_rows: Tensor = rows) -> None:
            self._native.finish(call)
            if sums is not out:
                out.copy_(sums)

        return finish


class SlotHandle(LowLatencyHandle[Engine]):
    """Anywhere else. Each slot travels as a token of its own, PyTorch's operators pad the rows, and
    the rows that come back are weighted at home."""

    def dispatch(self, x: Tensor, ids: Tensor, out: Padded, power_of_two: bool) -> Finish:
        # A repeated id travels once, so that no expert gets more rows than there are tokens.
        same = (ids[:, :, None] == ids[:, None, :]) & (ids >= 0)[:, :, None]
        repeats = same.tril(-1).any(2)
        self._carried_by = same & ~repeats[:, None, :]
        ids = ids.masked_fill(repeats, -1).reshape(-1, 1)
        x = unit_stride(x.repeat_interleave(self.top_k, 0))
        inputs = (x, None, ids, torch.ones_like(ids, dtype=torch.float32))
        fp8, int8 = out.rows.dtype == torch.float8_e4m3fn, out.rows.dtype == torch.int8
        call = self._native.dispatch(inputs, fp8, power_of_two, deferred=True, int8=int8)

        def finish() -> None:
            got = self._native.finish(call)
            self.route = got.route
            self._place(got, out)
            out.counts.copy_(got.counts)
            if out.running_counts is not None:
                out.running_counts.add_(got.counts)

        return finish

    def combine(self, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> Finish:
        counted = self._carried_by & (ids >= 0)[:, :, None]
        weights = torch.where(counted, weights.float()[:, :, None], 0).sum(1)[:, :, None]
        call = self._native.combine(self.route, (self._collect(x),), deferred=True)

        def finish() -> None:
            lend(weights)
            back = self._native.finish(call).planes[0].unflatten(0, (self.tokens, self.top_k))
            out.copy_((back * weights).sum(1))

        return finish

    def _place(self, got: Outcome, out: Padded) -> None:
        total = len(got.planes[0])
        experts = torch.repeat_interleave(got.counts.long(), output_size=total)
        within = torch.arange(total, device=self.device) - got.offsets[experts]
        self._places = torch.stack([experts, within])
        # PyTorch cannot index FP8.
        out.rows.view(torch.uint8)[experts, within] = got.planes[0].view(torch.uint8)
        if out.scales is not None:
            out.scales.mT[experts, within] = _stored(got.planes[1], out.scales.dtype)

    def _collect(self, x: Tensor) -> Tensor:
        """The rows that `_place` has filled, in the engine's order."""
        lend(self._places)  # The dispatch may have been finished on the side stream.
        return x[self._places.unbind()]


def _stored(scales: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float32:
        return scales
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
    return exponents.flatten().view(torch.int32).view(len(scales), scales.shape[1] // 4)
