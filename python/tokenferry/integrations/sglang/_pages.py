"""SGLang's KV pool as a store's pages. SGLang numbers *slots*, of one token each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenferry.errors import InvalidArgument
from tokenferry.integrations.sglang._options import OPERATION

Layer = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Pages:
    page_tokens: int
    full: list[Layer]

    @staticmethod
    def of(pool: Any, page_tokens: int, tree_slots: Sequence[Any]) -> "Pages":
        """`tree_slots` names the kinds of data that SGLang's radix tree keeps for a prefix."""
        families = [slot.family for slot in tree_slots]
        if "state" in families:
            raise InvalidArgument(
                f"{OPERATION}: cannot serve a model with recurrent (Mamba or linear attention)"
                " layers"
            )
        if families != ["token"]:
            raise InvalidArgument(
                f"{OPERATION}: cannot serve a model whose prefixes need {', '.join(families)}"
            )
        return Pages(page_tokens, _layers(pool, page_tokens))

    def ids(self, slots: torch.Tensor) -> NDArray[np.int64]:
        """The pages that hold these slots. It waits for the current stream, which computes them."""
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
