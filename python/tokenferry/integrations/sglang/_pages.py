"""SGLang's KV pool as a store's pages. SGLang numbers *slots*, of one token each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenferry.errors import InvalidArgument
from tokenferry.integrations.sglang._options import OPERATION
from tokenferry.kv import LayerGroup

Layer = tuple[torch.Tensor, ...]
_SMALLEST_WINDOWED_PAGE = 16


@dataclass(frozen=True)
class Pages:
    """The group of full attention comes first, and then the windowed one if there is any."""

    page_tokens: int
    layers: list[Layer]
    groups: list[LayerGroup]

    @staticmethod
    def of(pool: Any, page_tokens: int, tree_slots: Sequence[Any]) -> "Pages":
        """`tree_slots` names the kinds of data that SGLang's radix tree keeps for a prefix."""
        families = [slot.family for slot in tree_slots]
        if "state" in families:
            raise InvalidArgument(
                f"{OPERATION}: cannot serve a model with recurrent (Mamba or linear attention)"
                " layers"
            )
        if families == ["token"]:
            layers = _layers(pool, page_tokens)
            return Pages(page_tokens, layers, [LayerGroup(range(len(layers)))])
        kind = type(pool).__name__
        if families != ["token", "window"] or kind != "SWAKVPool" or tree_slots[1].host_pool:
            raise InvalidArgument(
                f"{OPERATION}: cannot serve a model whose KV is in a {kind}, and whose prefixes"
                f" need {', '.join(families)}"
            )
        full, windowed = (_layers(p, page_tokens) for p in (pool.full_kv_pool, pool.swa_kv_pool))
        if not full or not windowed:
            raise InvalidArgument(f"{OPERATION}: cannot serve a model with a window in every layer")
        layers = full + windowed
        # SGLang fills whole pages.
        window = math.ceil(tree_slots[1].window / page_tokens) * page_tokens
        behind = LayerGroup(range(len(full), len(layers)), window=window)
        return Pages(page_tokens, layers, [LayerGroup(range(len(full))), behind])

    def chunk_tokens(self, asked: int | None) -> int | None:
        """SGLang keeps a window only where a sequence ends, which may be at any page."""
        if len(self.groups) == 1:
            return asked
        if self.page_tokens < _SMALLEST_WINDOWED_PAGE or asked not in (None, self.page_tokens):
            raise InvalidArgument(
                f"{OPERATION}: a model with windowed layers needs a --page-size of"
                f" {_SMALLEST_WINDOWED_PAGE} or more, and the same chunk_tokens; got"
                f" {self.page_tokens} and {asked or self.page_tokens}"
            )
        return self.page_tokens

    def ids(self, slots: Sequence[torch.Tensor], count: int) -> list[NDArray[np.int64]]:
        """For each group, the ids of a sequence of `count` pages that ends in the group's slots,
        with -1 before them. It waits for the current stream, which computes the slots."""
        tables = [np.full(count, -1) for _ in self.groups]
        for table, own in zip(tables, slots, strict=False):  # A window may be gone.
            table[count - len(own) // self.page_tokens :] = self._pages_of(own)
        return tables

    def _pages_of(self, slots: torch.Tensor) -> NDArray[np.int64]:
        rows = slots.cpu().numpy().reshape(-1, self.page_tokens)
        ids: NDArray[np.int64] = rows[:, 0] // self.page_tokens
        if not np.array_equal(rows, ids[:, None] * self.page_tokens + np.arange(self.page_tokens)):
            raise InvalidArgument(f"{OPERATION}: slots must make up whole pages, in order")
        return ids


def _layers(pool: Any, page_tokens: int) -> list[Layer]:
    """By exact class, since a subclass may keep more for each token than its parent does."""
    kind = type(pool).__name__
    if kind == "MHATokenToKVPool" and pool.kv_cache_layout != "nhd":
        kind += f" in the layout {pool.kv_cache_layout}"
    elif kind == "MHATokenToKVPool" and not pool.is_quantized_kv_cache:
        return _paged(page_tokens, pool.k_buffer, pool.v_buffer)
    elif kind == "MLATokenToKVPool" and pool.kv_scale_buffer is None:
        return _paged(page_tokens, pool.kv_buffer)
    elif kind in ("MHATokenToKVPool", "MLATokenToKVPool"):
        kind += " with scales for each token"
    raise InvalidArgument(f"{OPERATION}: cannot serve a model whose KV is in a {kind}")


def _paged(page_tokens: int, *buffers: Sequence[torch.Tensor]) -> list[Layer]:
    return [
        tuple(t[: len(t) - len(t) % page_tokens].unflatten(0, (-1, page_tokens)) for t in layer)
        for layer in zip(*buffers, strict=True)
    ]
