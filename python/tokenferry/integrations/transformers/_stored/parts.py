"""What a model's layers hold on the device. Each part is one layer of the KVStore."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch


@dataclass
class Bounds:
    """The chunk bounds at which windows and states are kept, beside the latest one."""

    chunk_tokens: int
    wanted: set[int] = field(default_factory=set)
    recording: bool = False
    """Assisted decoding may take back all that was read since the last `crop`."""

    def floor(self, position: int) -> int:
        return position - position % self.chunk_tokens


class Rule(NamedTuple):
    """The arguments of a `LayerGroup`."""

    page_tokens: int
    window: int | None = None
    state: bool = False


class Paged(NamedTuple):
    pages: list[torch.Tensor]
    page_ids: Sequence[int]


class Part(Protocol):
    rule: Rule

    def pages(self) -> list[torch.Tensor]:
        """What the store holds on to between transfers."""

    def for_save(self, tokens: int) -> Paged: ...

    def for_load(self, stop: int, length: int) -> Paged:
        """Takes a load that ends at `stop`, of which the first `length` tokens count."""

    def load_bytes(self, stop: int) -> int: ...


def _allocate(like: Sequence[torch.Tensor], rows: int) -> list[torch.Tensor]:
    with torch.inference_mode(False):  # So that they can be written in any mode.
        return [
            torch.empty(*t.shape[:-2], rows, t.shape[-1], dtype=t.dtype, device=t.device)
            for t in like
        ]


def _pages(tensors: Sequence[torch.Tensor], rows: int) -> list[torch.Tensor]:
    """Views [pages, ..., rows, width] of tensors [1, ..., pages * rows, width]."""
    return [t[0].unflatten(-2, (-1, rows)).movedim(-3, 0) for t in tensors if t.numel()]


def _row_bytes(tensors: Sequence[torch.Tensor]) -> int:
    return sum(t[..., :1, :].nbytes for t in tensors)


class Rows:
    """A row for each `group_size` tokens of the whole sequence, in buffers that never move."""

    def __init__(
        self, like: Sequence[torch.Tensor], max_tokens: int, page_tokens: int, group_size: int = 1
    ) -> None:
        self.rule, self.group_size = Rule(page_tokens), group_size
        self._page_rows = page_tokens // group_size
        self.buffers = _allocate(like, -(-max_tokens // page_tokens) * self._page_rows)
        self.length = 0

    def append(self, states: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        start, self.length = self.length, self.length + states[0].shape[-2]
        for buffer, new in zip(self.buffers, states, strict=True):
            buffer[..., start : self.length, :] = new.detach()
        return self.held()

    def held(self) -> list[torch.Tensor]:
        return [buffer[..., : self.length, :] for buffer in self.buffers]

    def can_shorten(self, length: int) -> bool:
        return True

    def shorten(self, length: int) -> None:
        self.length = min(length, self.length)

    def pages(self) -> list[torch.Tensor]:
        return _pages(self.buffers, self._page_rows)

    def for_save(self, tokens: int) -> Paged:
        return Paged(self.pages(), range(tokens // self.rule.page_tokens))

    def for_load(self, stop: int, length: int) -> Paged:
        self.length = length
        return self.for_save(stop)

    def load_bytes(self, stop: int) -> int:
        return stop // self.group_size * _row_bytes(self.buffers)


class Window:
    """The chunks that cover the window before the latest chunk bound, the tokens since, and the
    chunks before each wanted bound. No tensor is written twice, so a save may read any of them."""

    def __init__(self, like: Sequence[torch.Tensor], window: int, bounds: Bounds) -> None:
        self._window, self._bounds, self._chunk = window, bounds, bounds.chunk_tokens
        self._span = -(-window // self._chunk) * self._chunk
        self.rule = Rule(math.gcd(self._chunk, 16), window=self._span)
        self._idle = _allocate(like, self.rule.page_tokens)
        self._latest = _allocate(like, 0)
        self._first = self.length = 0  # The positions that `_latest` covers.
        self._earlier: dict[int, list[torch.Tensor]] = {}  # Whole chunks, by their first position.

    def append(self, states: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self.length += states[0].shape[-2]
        self._latest = both = [
            torch.cat([old, new.detach()], -2)
            for old, new in zip(self._latest, states, strict=True)
        ]
        if not self._bounds.recording:
            self._trim()
        return both

    def held(self) -> list[torch.Tensor]:
        return self._latest

    def can_shorten(self, length: int) -> bool:
        return length == 0 or self._first <= max(0, length - self._window + 1)

    def shorten(self, length: int) -> None:
        if length == 0:
            self._latest, self._first, self._earlier = _allocate(self._idle, 0), 0, {}
        self.length = min(length, self.length)
        self._latest = self._between(self._first, self.length)
        self._trim()

    def pages(self) -> list[torch.Tensor]:
        return _pages(self._idle, self.rule.page_tokens)

    def for_save(self, tokens: int) -> Paged:
        """Moves all that it holds into one buffer, so that a save takes no memory of its own."""
        page, chunk = self.rule.page_tokens, self._chunk
        runs = [*self._earlier.items(), (self._first, self._latest)]
        rows = chunk * len(self._earlier) + self.length - self._first
        buffers = _allocate(self._idle, -(-rows // page) * page)
        page_ids, row = [-1] * (tokens // page), 0
        for first, tensors in runs:
            count = tensors[0].shape[-2]
            tensors[:] = [
                buffer[..., row : row + count, :].copy_(tensor)
                for buffer, tensor in zip(buffers, tensors, strict=True)
            ]
            for position in range(first, self._bounds.floor(min(first + count, tokens)), page):
                page_ids[position // page] = (row + position - first) // page
            row += count
        return Paged(_pages(buffers, page), page_ids)

    def for_load(self, stop: int, length: int) -> Paged:
        page = self.rule.page_tokens
        self._first, self.length = max(0, stop - self._span), length
        self._latest = buffers = _allocate(self._idle, stop - self._first)
        self._latest = self._between(self._first, length)
        page_ids = [-1] * (self._first // page) + [*range((stop - self._first) // page)]
        return Paged(_pages(buffers, page), page_ids)

    def load_bytes(self, stop: int) -> int:
        return min(stop, self._span) * _row_bytes(self._idle)

    def _between(self, start: int, stop: int) -> list[torch.Tensor]:
        return [t[..., start - self._first : stop - self._first, :] for t in self._latest]

    def _trim(self) -> None:
        first = self._bounds.floor(self.length) - self._span
        if first <= self._first:
            return
        for start in range(self._first, first, self._chunk):
            if any(bound - self._span <= start < bound for bound in self._bounds.wanted):
                self._earlier[start] = [
                    t.clone() for t in self._between(start, start + self._chunk)
                ]
        self._latest, self._first = [t.clone() for t in self._between(first, self.length)], first


class State:
    """Copies of a layer's state at chunk bounds. The model works on the state in a stock layer:
    convolution and recurrent states, or the tokens that sparse attention has yet to compress."""

    def __init__(self, layer: Any, chunk_tokens: int) -> None:
        self.rule = Rule(chunk_tokens, state=True)
        states = states_of(layer)
        self._shapes = {name: state.shape for name, state in states.items()}
        self._idle = _allocate([state.reshape(1, -1) for state in states.values()], 1)
        self.copies: dict[int, list[torch.Tensor]] = {}
        self._loaded: list[torch.Tensor] | None = None

    def copy_from(self, layer: Any, position: int) -> None:
        states = states_of(layer)
        self.copies[position] = [states[n].detach().reshape(1, -1).clone() for n in self._shapes]

    def install(self, layer: Any) -> None:
        """Gives an empty stock layer the state that has arrived."""
        loaded, self._loaded = self._loaded, None
        if loaded is None:
            return
        for ((kind, key), shape), flat in zip(self._shapes.items(), loaded, strict=True):
            state = flat.view(shape).clone()
            if kind == "conv":
                layer.update_conv_state(state, key, conv_kernel_size=shape[-1])
            elif kind == "recurrent":
                layer.update_recurrent_state(state, key)
            else:
                layer.compression_tails[key] = state

    def shorten(self, length: int) -> None:
        self.copies = {at: copy for at, copy in self.copies.items() if at <= length}
        self._loaded = None

    def pages(self) -> list[torch.Tensor]:
        return self._idle

    def for_save(self, tokens: int) -> Paged:
        page_ids = [-1] * (tokens // self.rule.page_tokens)
        positions = [at for at in self.copies if at <= tokens]
        if not positions:
            return Paged(self._idle, page_ids)
        pages = [torch.cat(same) for same in zip(*map(self.copies.get, positions), strict=True)]
        for page, at in enumerate(positions):
            page_ids[at // self.rule.page_tokens - 1] = page
            self.copies[at] = [tensor[page : page + 1] for tensor in pages]
        return Paged(pages, page_ids)

    def for_load(self, stop: int, length: int) -> Paged:
        self._loaded = self._idle
        return Paged(self._idle, [-1] * (stop // self.rule.page_tokens - 1) + [0])

    def load_bytes(self, stop: int) -> int:
        return sum(tensor.nbytes for tensor in self._idle) if stop else 0


def states_of(layer: Any) -> dict[tuple[str, Any], torch.Tensor]:
    states = {("tail", name): t for name, t in getattr(layer, "compression_tails", {}).items()}
    for index, state in getattr(layer, "conv_states", {}).items():
        if state is not None:  # It is longer or shorter while the past is recorded.
            missing = layer.conv_kernel_size[index] - state.shape[-1]
            states["conv", index] = torch.nn.functional.pad(state, (missing, 0))
    for index, state in getattr(layer, "recurrent_states", {}).items():
        if state is not None:
            states["recurrent", index] = state
    return states
