"""vLLM's KV tensors as a store's pages, whatever their order in memory."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tokenferry.errors import InvalidArgument
from tokenferry.integrations.vllm._layout import Layout
from tokenferry.integrations.vllm._messages import PageIds
from tokenferry.integrations.vllm._options import OPERATION
from tokenferry.kv import LayerGroup

BROADCAST_BYTES = 32 * 2**20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Caches = Mapping[str, torch.Tensor | Sequence[torch.Tensor]]


class Pages:
    """`layers` has the tensors of each layer that owns KV, in the model's order, with the
    scheduler's blocks along dimension 0. `index` finds a layer by name, also one that reads
    another's KV."""

    def __init__(self, caches: Caches, blocks: int, layout: Layout) -> None:
        self.layout = layout
        self.layers: list[tuple[torch.Tensor, ...]] = []
        self.index: dict[str, int] = {}
        # By the layout's groups. A pipeline stage may have no layer of one.
        self._members: list[list[int]] = [[] for _ in layout.groups]
        owners: dict[tuple[int, int], int] = {}
        for name in sorted(caches, key=_by_numbers):
            if (group := _group_of(name, caches, layout)) is None:
                continue
            tensors = _paged(name, caches[name], blocks)
            # Groups overlay the same memory, since a block belongs to one of them at a time.
            self.index[name] = owners.setdefault((group, tensors[0].data_ptr()), len(self.layers))
            if self.index[name] == len(self.layers):
                self._members[group].append(len(self.layers))
                self.layers.append(tensors)
        self.token_bytes = 0.0  # Of the layers that keep every token.
        self.checkpoint_bytes = 0  # Of the others.
        for rule, members in zip(layout.groups, self._members, strict=True):
            page = sum(tensor[0].nbytes for member in members for tensor in self.layers[member])
            if rule.full:
                self.token_bytes += page / rule.page_tokens
            else:
                self.checkpoint_bytes += page * -(-(rule.window or 1) // rule.page_tokens)

    def groups(self) -> list[LayerGroup] | None:
        """The store's `groups`."""
        if self.layout.simple:
            return None
        return [
            LayerGroup(members, group.page_tokens, group.window, group.state)
            for group, members in zip(self.layout.groups, self._members, strict=True)
            if members
        ]

    def select(self, by_group: Sequence[object]) -> Any:
        """The store's `page_ids` or `start`, from one for each group of the layout."""
        if self.layout.simple:
            return by_group[0]
        return [own for own, members in zip(by_group, self._members, strict=True) if members]

    def share(
        self, ids: PageIds, broadcast: Callable[[torch.Tensor], object], source: bool
    ) -> None:
        """Copies pages from the source rank to the others, in batches that bound the memory."""
        for own, members in zip(ids, self._members, strict=True):
            if not own:
                continue
            on_device = torch.tensor(own).to(self.layers[0][0].device, non_blocking=True)
            for tensor in (tensor for member in members for tensor in self.layers[member]):
                bits = tensor.view(_INTEGERS[tensor.element_size()])  # FP8 cannot be indexed.
                for part in on_device.split(max(1, BROADCAST_BYTES // bits[0].nbytes)):
                    buffer = bits.new_empty((len(part), *bits.shape[1:]))
                    if source:
                        torch.index_select(bits, 0, part, out=buffer)
                    broadcast(buffer.view(torch.uint8))
                    if not source:
                        bits.index_copy_(0, part, buffer)


def _group_of(name: str, caches: Caches, layout: Layout) -> int | None:
    """None if vLLM rebuilds the layer. One that reads another's KV may be listed in no group."""
    if layout.simple:
        return 0
    for owner in (name, *(other for other in caches if caches[other] is caches[name])):
        if owner in layout.rebuilt:
            return None
        for index, group in enumerate(layout.groups):
            if owner in group.layers:
                return index
    raise InvalidArgument(f"{OPERATION}: cannot serve {name}, whose KV has no block table")


def _paged(name: str, cache: Any, blocks: int) -> tuple[torch.Tensor, ...]:
    parts = cache if isinstance(cache, tuple | list) and cache else [cache]
    for part in parts:
        if not isinstance(part, torch.Tensor) or part.ndim < 2 or len(part) % blocks:
            got = list(part.shape) if isinstance(part, torch.Tensor) else type(part).__name__
            raise InvalidArgument(
                f"{OPERATION}: a layer's KV must be tensors with its {blocks} blocks along"
                f" dimension 0, got {got} for {name}"
            )
    # A kernel may see each of the scheduler's blocks as several smaller ones.
    tensors = [part for part in parts if part.numel()] or parts
    return tuple(part.unflatten(0, (blocks, len(part) // blocks)) for part in tensors)


def _by_numbers(name: str) -> tuple[list[int], str]:
    return [int(number) for number in re.findall(r"\d+", name)], name
