"""Checks the tokens and page ids that a caller passes."""

import numpy as np
import torch
from numpy.typing import NDArray

from tokenferry.errors import InvalidArgument


def integers(operation: str, name: str, values: object) -> list[int] | NDArray[np.integer]:
    """A list, or a contiguous int32 or int64 array; it copies only what is neither."""
    if isinstance(values, list):
        return values
    if isinstance(values, tuple | range):
        return list(values)
    if not isinstance(values, np.ndarray | torch.Tensor):
        raise InvalidArgument(
            f"{operation}: {name} must be a list, array or tensor, got {type(values).__name__}"
        )
    if values.ndim != 1:
        raise InvalidArgument(
            f"{operation}: {name} must have one dimension, got shape {list(values.shape)}"
        )
    if len(values) == 0:
        return []
    if isinstance(values, torch.Tensor) and not (values.is_floating_point() or values.is_meta):
        values = values.numpy(force=True)
    if isinstance(values, torch.Tensor) or values.dtype.kind not in "iu":
        raise InvalidArgument(f"{operation}: {name} must hold whole numbers, got {values.dtype}")
    if not np.can_cast(values.dtype, np.int64):
        listed: list[int] = values.tolist()
        return listed
    return np.ascontiguousarray(values, np.int32 if values.dtype == np.int32 else np.int64)
