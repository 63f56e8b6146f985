"""Refuses arguments under DeepEP's names, before anything is sent."""

from collections.abc import Sequence

import torch

from tokenferry._arguments import integer, typed
from tokenferry.errors import InvalidArgument

ROWS = (torch.bfloat16, torch.float16, torch.float32)
IDS = (torch.int64, torch.int32)


def tensor(
    operation: str,
    name: str,
    value: object,
    shape: Sequence[int | None],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
) -> torch.Tensor:
    """None in `shape` allows any size, but a row is never empty."""
    found = typed(operation, name, value, torch.Tensor)
    if found.ndim != len(shape) or any(
        size != wanted if wanted is not None else size == 0 and dim > 0
        for dim, (size, wanted) in enumerate(zip(found.shape, shape, strict=True))
    ):
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise InvalidArgument(
            f"{operation}: {name} must have shape [{sizes}], got {list(found.shape)}"
        )
    if found.dtype not in dtypes:
        kinds = " or ".join(map(str, dtypes))
        raise InvalidArgument(f"{operation}: {name} must be {kinds}, got {found.dtype}")
    if device is not None and found.device != device:
        raise InvalidArgument(f"{operation}: {name} must be on {device}, got {found.device}")
    return found


def positive(operation: str, name: str, value: object) -> int:
    number = integer(operation, name, value)
    if number < 1:
        raise InvalidArgument(f"{operation}: {name} must be at least 1, got {number}")
    return number


def expert_count(operation: str, name: str, value: object, ranks: int) -> int:
    number = positive(operation, name, value)
    if number % ranks:
        raise InvalidArgument(
            f"{operation}: {name} must be a multiple of the {ranks} ranks, got {number}"
        )
    return number


def ids_in_range(operation: str, ids: torch.Tensor, num_experts: int) -> None:
    """Waits for the device."""
    bad = ids[(ids < -1) | (ids >= num_experts)]
    if len(bad):
        raise InvalidArgument(
            f"{operation}: topk_idx must be from -1 to {num_experts - 1}, got {int(bad[0])}"
        )


def unsupported(operation: str, **arguments: object) -> None:
    """Refuses those that ask for something: all but None, False and 0."""
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, int) and value == 0):
            raise InvalidArgument(
                f"{operation}: {name} is not supported by tokenferry; leave it out"
            )
