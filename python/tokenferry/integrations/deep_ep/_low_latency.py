"""Low-latency mode: each local expert has a fixed run of rows.

The engine takes weights at dispatch, and DeepEP's callers give them only at combine. So each slot
travels as a token of its own, and its row comes back unweighted and is added up at home.
"""

from collections.abc import Callable

import torch

from tokenferry._calls import unit_stride
from tokenferry._engines import Engine, Route
from tokenferry.integrations.deep_ep._groups import Groups

Finish = Callable[[], None]


class Trip:
    """One dispatch and its way back: the `handle`. It keeps none of the rows that arrive."""

    route: Route

    def __init__(
        self,
        owner: Groups,
        native: Engine,
        x: torch.Tensor,
        ids: torch.Tensor,
        shape: tuple[int, int, int],
    ) -> None:
        """`shape` is (local experts, rows of each, hidden)."""
        self.owner = owner
        self.native = native
        self.fixed = len(owner.hosts) == 1
        self.shape = shape
        self.dtype, self.device = x.dtype, x.device
        self.tokens, self.top_k = ids.shape
        self.staged: torch.Tensor | None = None
        self._places: torch.Tensor | None = None
        # A repeated id travels once, so that no expert gets more rows than there are tokens.
        same = (ids[:, :, None] == ids[:, None, :]) & (ids >= 0)[:, :, None]
        repeats = same.tril(-1).any(2)
        self._carried_by = same & ~repeats[:, None, :]
        self._outbound: tuple[torch.Tensor, ...] = (
            x.detach().repeat_interleave(self.top_k, 0),
            ids.masked_fill(repeats, -1).reshape(-1, 1),
        )

    @property
    def arrived(self) -> bool:
        return hasattr(self, "route")

    def dispatch(
        self, share: Callable[..., None], fp8: bool, power_of_two: bool, packed: bool, beside: bool
    ) -> tuple[list[torch.Tensor], torch.Tensor, Finish]:
        """Returns the rows (and scales) and the counts, which are filled once it is finished."""
        (x, ids), self._outbound = self._outbound, ()
        share(x, ids)
        inputs = (unit_stride(x), None, ids, torch.ones_like(ids, dtype=torch.float32))
        call = self.native.dispatch(inputs, fp8, power_of_two, deferred=beside)
        local, room, hidden = self.shape
        scales = []
        if fp8:
            # Column-major in the last two dimensions, as DeepGEMM reads them.
            columns = hidden // 512 if packed else -(-hidden // 128)
            kind = torch.int32 if packed else torch.float32
            scales = [x.new_empty((local, columns, room), dtype=kind).mT]
        if self.fixed:
            out = self.native.finish(call)
            self.route = out.route
            if fp8:
                scales[0].copy_(_stored(out.planes[1], packed).unflatten(0, (local, room)))
            return [out.planes[0].view(self.shape), *scales], out.counts, lambda: None

        rows = x.new_empty(self.shape, dtype=torch.float8_e4m3fn if fp8 else x.dtype)
        counts = x.new_empty(local, dtype=torch.int32)

        def finish() -> None:
            out = self.native.finish(call)
            self.route = out.route
            total = len(out.planes[0])
            experts = torch.repeat_interleave(out.counts.long(), output_size=total)
            within = torch.arange(total, device=self.device) - out.offsets[experts]
            self._places = torch.stack([experts, within])
            # PyTorch cannot index FP8.
            rows.view(torch.uint8)[experts, within] = out.planes[0].view(torch.uint8)
            if fp8:
                scales[0][experts, within] = _stored(out.planes[1], packed)
            counts.copy_(out.counts)

        return [rows, *scales], counts, finish

    def slot_weights(self, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """[tokens, top_k, 1]: the weight of each row that comes back."""
        counted = self._carried_by & (ids >= 0)[:, :, None]
        return torch.where(counted, weights.detach().float()[:, :, None], 0).sum(1)[:, :, None]

    def combine(
        self,
        share: Callable[..., None],
        x: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor,
        beside: bool,
    ) -> Finish:
        share(self, self._places, x, weights, out)
        rows = x.flatten(0, 1) if self._places is None else x[self._places.unbind()]
        call = self.native.combine(self.route, (unit_stride(rows),), deferred=beside)

        def finish() -> None:
            back = self.native.finish(call).planes[0].unflatten(0, (self.tokens, self.top_k))
            out.copy_((back * weights).sum(1))

        return finish


def _stored(scales: torch.Tensor, packed: bool) -> torch.Tensor:
    """UE8M0 is the exponent of each scale, four to a word."""
    if not packed:
        return scales
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
    return exponents.flatten().view(torch.int32).view(len(scales), scales.shape[1] // 4)
