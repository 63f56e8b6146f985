"""Moves pages of any type and strides with operators that every device has."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from tokenferry import _ascend
from tokenferry.errors import InvalidArgument

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_MOST_INDICES = 1 << 20


class _Dim(NamedTuple):
    size: int
    stride: int


class Spare:
    """Two buffers on the device, in which pages are brought together and put in order."""

    def __init__(self, memory: torch.Tensor) -> None:
        self._halves = memory.view(2, -1).unbind()

    def first(self, like: torch.Tensor) -> torch.Tensor:
        return self._halves[0][: like.nbytes].view(like.dtype).view(like.shape)

    def second(self, like: torch.Tensor) -> torch.Tensor:
        return self._halves[1][: like.nbytes].view(like.dtype).view(like.shape)


class Rows:
    """One tensor's memory, as a contiguous matrix of integers in which a page is some rows.

    Indexing the tensor itself would not do. An NPU's operators take few types, and may work on a
    contiguous copy of a strided tensor, whose way back would overwrite all other pages.
    """

    def __init__(self, operation: str, name: str, tensor: torch.Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_conj() or not _ascend.is_row_major(tensor):
            raise InvalidArgument(
                f"{operation}: {name} must be a plain, dense tensor, got a {tensor.layout}"
                f" {tensor.dtype} on {tensor.device} that is stored in another form"
            )
        # The engine reads these four, and checks them.
        self.tensor = tensor
        self.blank = torch.empty(0, dtype=tensor.dtype, device="cpu")
        self.shape, self.strides = list(tensor.shape), list(tensor.stride())
        if tensor.ndim == 0 or tensor.numel() == 0:
            return

        item = tensor.element_size()
        page_stride = self.strides[0] * item if len(tensor) > 1 else 0
        *outer, run = _page_dims(self.shape[1:], self.strides[1:], item)
        start = tensor.storage_offset() * item
        common = math.gcd(start, page_stride, run.size, *(dim.stride for dim in outer))
        word = next((w for w in _ascend.index_widths(tensor.device) if common % w == 0), 0)
        if not word:
            raise InvalidArgument(
                f"{operation}: on '{tensor.device}', {name} must lie in runs of an even number of"
                f" bytes, got shape {self.shape} and strides {self.strides} of {tensor.dtype}"
            )
        self._type = _WORDS[word]
        dims = [*(_Dim(d.size, d.stride // word) for d in outer), _Dim(run.size // word, 1)]
        dims = [dim for dim in dims if dim.size > 1] or [_Dim(1, 1)]
        order = sorted(range(len(dims)), key=lambda index: -dims[index].stride)
        self._sizes = [dim.size for dim in dims]
        self._order = [0, *(index + 1 for index in order)]
        self._reorders = order != sorted(order)
        self.page_bytes = math.prod(self._sizes) * word

        width, offsets = _rows_of([dims[index] for index in order], page_stride // word)
        self._step = page_stride // word // width
        self._offsets = None
        if len(offsets) > 1:
            self._offsets = torch.empty(len(offsets), dtype=torch.int64, device=tensor.device)
            self._offsets.copy_(offsets)
        span = 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        memory = tensor.data.as_strided((span,), (1,)).view(torch.uint8)
        self._matrix = memory.view(self._type).view(-1, width)

    def scatter(self, chunks: torch.Tensor, ids: torch.Tensor, skip: int, spare: Spare) -> None:
        """`chunks` is bytes, a row a chunk. Its pages from `skip` on go to `ids`."""
        source = chunks.view(self._type)
        if not source.is_contiguous():
            source = spare.first(source).copy_(source)
        pages = source.view(-1, *self._sizes)[skip : skip + len(ids)]
        if self._reorders:
            stored = pages.permute(self._order)
            pages = spare.second(stored).copy_(stored)
        for indices, rows in self._in_steps(ids, pages):
            self._matrix.index_copy_(0, indices, rows)

    def gather(self, chunks: torch.Tensor, ids: torch.Tensor, spare: Spare) -> None:
        """The reverse, for whole chunks."""
        target = chunks.view(self._type)
        whole = target if target.is_contiguous() else spare.first(target)
        stored = whole.view(-1, *self._sizes).permute(self._order)
        pages = spare.second(stored) if self._reorders else stored
        for indices, rows in self._in_steps(ids, pages):
            torch.index_select(self._matrix, 0, indices, out=rows)
        if pages is not stored:
            stored.copy_(pages)
        if whole is not target:
            target.copy_(whole)

    def _in_steps(
        self, ids: torch.Tensor, pages: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        width = self._matrix.shape[1]
        if self._offsets is None:
            yield ids if self._step == 1 else ids * self._step, pages.view(-1, width)
            return
        count = max(1, _MOST_INDICES // len(self._offsets))
        for first in range(0, len(ids), count):
            indices = ids[first : first + count, None] * self._step + self._offsets
            yield indices.view(-1), pages[first : first + count].view(-1, width)


def _page_dims(shape: Sequence[int], strides: Sequence[int], item: int) -> list[_Dim]:
    """In bytes, merged where they follow each other in memory. The last is a run of bytes."""
    dims = [_Dim(item, 1)]
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        inner = dims[0]
        if stride * item == inner.size * inner.stride:
            dims[0] = _Dim(inner.size * size, inner.stride)
        elif size > 1:
            dims.insert(0, _Dim(size, stride * item))
    return dims


def _rows_of(dims: list[_Dim], page_stride: int) -> tuple[int, torch.Tensor]:
    """The widest row, and a page's rows from its first. `dims` are in the order of memory."""
    block = 1
    while dims and dims[-1].stride == block:
        block *= dims.pop().size
    width = math.gcd(block, page_stride, *(dim.stride for dim in dims))
    offsets = torch.zeros((), dtype=torch.int64, device="cpu")
    for size, stride in (*dims, (block // width, width)):
        offsets = offsets[..., None] + torch.arange(size, device="cpu") * (stride // width)
    return width, offsets.view(-1)
