"""Layer groups, for models that mix kinds of attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tokenferry import _native
from tokenferry._arguments import integer, typed
from tokenferry.errors import InvalidArgument
from tokenferry.kv._sequences import integers


@dataclass(frozen=True)
class LayerGroup:
    """Layers that share one list of page ids, and one rule for what a restore at token N needs. By
    default that is every page before N."""

    layers: Sequence[int]
    """Indices into `pages`. Every layer is in exactly one group."""
    page_tokens: int | None = None
    """Tokens in a page of these layers. None is the store's."""
    window: int | None = None
    """A restore needs only so many tokens before N."""
    state: bool = False
    """A restore needs only the state at N. Page i is the state after i + 1 pages of tokens."""


def add_groups(options: _native.KVStoreOptions, groups: Sequence[LayerGroup]) -> None:
    operation = "KVStore"
    if not isinstance(groups, list | tuple) or not groups:
        raise InvalidArgument(
            f"{operation}: groups must be a list of one or more LayerGroup, got {groups!r}"
        )
    for given in groups:
        group = typed(operation, "each of groups", given, LayerGroup)
        layers = integers(operation, "a group's layers", group.layers)
        page_tokens, window = (
            None if value is None else integer(operation, f"a group's {name}", value)
            for name, value in (("page_tokens", group.page_tokens), ("window", group.window))
        )
        options.add_group(
            [integer(operation, "a group's layer", layer) for layer in layers],
            page_tokens,
            window,
            typed(operation, "a group's state", group.state, bool),
        )


def ids_by_group(
    operation: str, page_ids: object, grouped: bool
) -> list[list[int] | NDArray[np.integer]]:
    """A store without groups takes one list, and any other a list for each group."""
    if not grouped:
        return [integers(operation, "page_ids", page_ids)]
    table = isinstance(page_ids, np.ndarray | torch.Tensor) and page_ids.ndim == 2
    if not isinstance(page_ids, list | tuple | np.ndarray | torch.Tensor) or not (
        table or isinstance(page_ids, list | tuple)
    ):
        raise InvalidArgument(
            f"{operation}: page_ids must have a list for each group, got {type(page_ids).__name__}"
        )
    return [integers(operation, f"page_ids[{index}]", ids) for index, ids in enumerate(page_ids)]
