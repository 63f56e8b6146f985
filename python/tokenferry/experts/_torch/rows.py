"""What the native back end's kernels do, in PyTorch's operators and with the same bits.

Rows are only ever gathered. A scatter would need atomic adds, whose order varies on a device.
Every operator here must be one that torch_npu has: tests/python/support/mock_npu.py lists them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenferry import _native
from tokenferry.experts._torch.device import Device

SCALED_RUN = 128
_LARGEST_FP8 = 448.0
_LARGEST_INT8 = 127.0
Quantise = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From rows to their values and scales."""


@dataclass(frozen=True, slots=True)
class Route:
    """A gather plan, with its lists on the device."""

    gather_plan: _native.GatherPlan
    indices: Tensor
    factors: Tensor

    @property
    def tokens(self) -> int:
        return self.gather_plan.tokens

    @property
    def group_tokens(self) -> int:
        return self.gather_plan.group_tokens

    @property
    def parts(self) -> int:
        return self.gather_plan.parts


class Rows:
    """Each method queues its work on the current stream."""

    def __init__(self, device: Device, hidden: int) -> None:
        self._device = device
        # A CPU wants its FP32 terms to stay in the cache, and a device wants few launches.
        self.tile_terms = max(1, ((256 if device.queues else 2) << 20) // (4 * max(1, hidden)))

    def route(self, gather_plan: _native.GatherPlan) -> Route:
        kinds = zip(gather_plan.sizes, (torch.int32, torch.float32), strict=True)
        lists = [self._device.on_host([size], dtype) for size, dtype in kinds]
        gather_plan.fill(*lists)
        return Route(gather_plan, *map(self._device.upload, lists))

    def pool(self, plane: Tensor, rows: int) -> Tensor:
        """Room for `rows`, which starts with `plane` and a row of zeros."""
        tokens, width = plane.shape
        if plane.dtype.itemsize > 1:
            pool = self._device.buffer([rows, width], plane.dtype)
            pool[:tokens].copy_(plane)
        else:  # An NPU gathers no single bytes.
            pool = self._device.buffer([rows, (width + 1) // 2], torch.int16)
            if width % 2:
                pool[:tokens, -1].zero_()
            pool.view(torch.uint8)[:tokens, :width].copy_(plane.view(torch.uint8))
        pool[tokens].zero_()
        return pool

    def gather(self, rows: Tensor, indices: Tensor) -> Tensor:
        out = self._device.buffer([len(indices), rows.shape[1]], rows.dtype)
        return _select(rows, indices, out)

    def spread(self, route: Route, pool: Tensor, dtype: torch.dtype, width: int) -> Tensor:
        """The batch's rows, of a plane that had this type and width."""
        sources = route.indices[route.gather_plan.sources]
        out = _select(pool, sources, self._device.result([len(sources), pool.shape[1]], pool.dtype))
        if dtype == pool.dtype:
            return out
        return out.view(torch.uint8)[:, :width].contiguous().view(dtype)

    def weigh(
        self, route: Route, pool: Tensor, others: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The batch's rows times their weights, and their dot products with `others`."""
        sources = route.indices[route.gather_plan.sources]
        weights = route.factors[route.gather_plan.weights]
        count, width = len(sources), pool.shape[1]
        out = self._device.result([count, width], pool.dtype)
        dots = None if others is None else self._device.result([count], torch.float32)
        scratch = self._device.buffer([2, min(count, self.tile_terms), width], torch.float32)
        for first in range(0, count, self.tile_terms):
            tile = slice(first, first + self.tile_terms)
            rows = _select(pool, sources[tile], out[tile])
            wide, products = scratch[:, : len(rows)]
            wide.copy_(rows)
            if others is not None and dots is not None:
                torch.sum(products.copy_(others[tile]).mul_(wide), 1, out=dots[tile])
            rows.copy_(wide.mul_(weights[tile, None]))
        if dots is not None and route.gather_plan.padded:  # Whatever the experts made of padding.
            dots.masked_fill_(sources == route.tokens, 0)
        return out, dots

    def add_up(
        self,
        route: Route,
        tiles: list[_native.SumTile],
        terms: tuple[Tensor, Tensor],
        weighted: bool,
        out: Tensor,
    ) -> Tensor:
        """Fills `out` with sums of `terms`: the caller's rows, and the pool's."""
        if not tiles:
            return out
        own, pool = terms
        indices, width = route.indices, own.shape[1]
        most_terms = max(_length(tile.weights) for tile in tiles)
        most_sums = max(_length(tile.positions) for tile in tiles)
        room = max(most_terms, most_sums)
        joined, ordered = self._device.buffer([2, room, width], own.dtype)
        wide = self._device.buffer([most_terms + most_sums, width], torch.float32)
        for tile in tiles:
            mine, count = _length(tile.own), _length(tile.weights)
            rows = joined[:count]
            if mine:
                _select(own, indices[tile.own], rows[:mine])
            if mine < count:
                _select(pool, indices[tile.arrived], rows[mine:])
            if 0 < mine < count:
                rows = _select(rows, indices[tile.order], ordered[:count])
            products = wide[:count].copy_(rows)
            if weighted and count:
                products.mul_(route.factors[tile.weights, None])
            results = _length(tile.positions)
            sums = wide[count : count + results].zero_()
            for layer in products.split_with_sizes(tile.lengths):
                sums[: layer.shape[0]].add_(layer)
            rounded = joined[:results].copy_(sums)
            _select(rounded, indices[tile.positions], out[tile.first : tile.first + results])
        return out

    def quantise(self, x: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor]:
        """FP8 values and their scales, as src/core/floats.hpp defines them."""
        tokens, width = x.shape
        runs = -(-width // SCALED_RUN)
        values = self._device.buffer([tokens, width], torch.float8_e4m3fn)
        scales = self._device.buffer([tokens, runs], torch.float32)
        shape = [min(tokens, self.tile_terms), runs * SCALED_RUN]
        scratch = self._device.buffer(shape, torch.float32)
        # Dividing by a Python number multiplies by its reciprocal on some devices.
        largest = self._device.buffer([1], torch.float32).fill_(_LARGEST_FP8)
        for first in range(0, tokens, self.tile_terms):
            tile = slice(first, first + self.tile_terms)
            scale = scales[tile]
            wide = scratch[: len(scale)]
            wide[:, :width].copy_(x[tile])
            if width % SCALED_RUN:
                wide[:, width:].zero_()
            by_run = wide.view(-1, runs, SCALED_RUN)
            torch.amax(by_run.abs(), 2, out=scale).div_(largest).clamp_min_(2.0**-126)
            if power_of_two:
                bits = scale.view(torch.int32).add_(0x7FFFFF)
                torch.bitwise_and(bits, 0x7F800000, out=bits)
            by_run.div_(scale[:, :, None])
            values[tile].copy_(wide[:, :width])
        return values, scales

    def quantise_to_int8(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """INT8 values and a scale for each row, likewise."""
        tokens, width = x.shape
        values = self._device.buffer([tokens, width], torch.int8)
        scales = self._device.buffer([tokens, 1], torch.float32)
        scratch = self._device.buffer([min(tokens, self.tile_terms), width], torch.float32)
        largest = self._device.buffer([1], torch.float32).fill_(_LARGEST_INT8)
        for first in range(0, tokens, self.tile_terms):
            tile = slice(first, first + self.tile_terms)
            scale = scales[tile]
            wide = scratch[: len(scale)].copy_(x[tile])
            torch.amax(wide.abs(), 1, keepdim=True, out=scale).div_(largest).clamp_min_(2.0**-126)
            values[tile].copy_(wide.div_(scale).round_())
        return values, scales


def _length(stretch: slice) -> int:
    return int(stretch.stop - stretch.start)


def _select(rows: Tensor, indices: Tensor, out: Tensor) -> Tensor:
    return torch.index_select(rows, 0, indices, out=out) if indices.shape[0] else out
