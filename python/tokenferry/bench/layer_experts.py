"""The experts of `bench overlap`: two products with a ReLU between, and weights for each expert."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch.nn import functional

from tokenferry.experts._batch import Batch

_BLOCK_ROWS = 512


class Experts:
    """Grouped products on the batch as it arrives."""

    dtype = torch.bfloat16

    def __init__(self, count: int, hidden: int, width: int, device: torch.device) -> None:
        self._up = torch.empty(count, width, hidden, dtype=self.dtype, device=device).mT
        self._down = torch.empty(count, hidden, width, dtype=self.dtype, device=device).mT
        self._up.normal_(std=(2 / hidden) ** 0.5)
        self._down.normal_(std=width**-0.5)

    def up(self, batch: Batch) -> torch.Tensor:
        return _grouped(batch.x, self._up, batch).relu_()

    def down(self, rows: torch.Tensor, batch: Batch) -> torch.Tensor:
        """May overwrite `batch.x`."""
        return _grouped(rows, self._down, batch)


class CpuExperts(Experts):
    """In FP32, since many CPUs multiply BF16 far more slowly, and through one small buffer, since
    the page faults of whole FP32 copies would outweigh the products."""

    dtype = torch.float32

    def __init__(self, count: int, hidden: int, width: int, device: torch.device) -> None:
        super().__init__(count, hidden, width, device)
        self._block = torch.empty(_BLOCK_ROWS, hidden)

    def up(self, batch: Batch) -> torch.Tensor:
        out = torch.empty(len(batch.x), self._up.shape[2])
        for expert, run, block in self._blocks(batch):
            torch.mm(block.copy_(batch.x[run]), self._up[expert], out=out[run])
        return out.relu_()

    def down(self, rows: torch.Tensor, batch: Batch) -> torch.Tensor:
        for expert, run, block in self._blocks(batch):
            batch.x[run] = torch.mm(rows[run], self._down[expert], out=block)
        return batch.x

    def _blocks(self, batch: Batch) -> Iterator[tuple[int, slice, torch.Tensor]]:
        for expert, (first, last) in enumerate(pairwise(batch.offsets.tolist())):
            count = max(1, -(-(last - first) // _BLOCK_ROWS))
            bounds = (first + (last - first) * at // count for at in range(count + 1))
            for begin, end in pairwise(bounds):
                yield expert, slice(begin, end), self._block[: end - begin]


def _grouped(rows: torch.Tensor, matrices: torch.Tensor, batch: Batch) -> torch.Tensor:
    if len(rows) == 0:
        return rows.new_empty(0, matrices.shape[2])
    return functional.grouped_mm(rows, matrices, offs=batch.offsets[1:])
