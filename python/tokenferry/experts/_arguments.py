"""Arguments of an `ExpertGroup` and its calls."""

from dataclasses import dataclass
from typing import Any

import torch

from tokenferry.errors import InvalidArgument
from tokenferry.experts._calls import Tokens, Wire

Rows = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class _Setup:
    """Options that are not public. `src/ep/context.hpp` describes the first two."""

    expert_rows: int = 0
    host_name: str = ""
    ranks: Any = None
    """In place of a process group's `Ranks`."""
    offload: bool | None = None
    """Whether to ask HCCL for the CCU, whatever the chip and the tuning file."""
    lazy: bool = False
    """Whether an elastic group leaves making its engine to its first dispatch."""
    owner: object = None
    """What makes an elastic group's recoveries, if its user does not."""


def read_tokens(
    operation: str, x: Rows, ids: torch.Tensor, weights: torch.Tensor, wire_dtype: Wire
) -> tuple[Tokens, Wire]:
    """Also returns the type in which the rows travel, if they are quantised."""
    if wire_dtype not in (None, torch.float8_e4m3fn, torch.int8):
        raise InvalidArgument(
            f"{operation}: wire_dtype must be None, torch.float8_e4m3fn or torch.int8,"
            f" got {wire_dtype!r}"
        )
    if not isinstance(x, tuple):
        return Tokens(x, None, ids, weights), wire_dtype
    if len(x) != 2 or x[1] is None:
        raise InvalidArgument(f"{operation}: x must be a tensor or a pair (values, scales)")
    given = torch.int8 if getattr(x[0], "dtype", None) is torch.int8 else torch.float8_e4m3fn
    return Tokens(x[0], x[1], ids, weights), wire_dtype or given
