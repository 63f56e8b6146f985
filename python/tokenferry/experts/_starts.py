"""What a rank prepares before a call starts, and how its peers learn that this has failed."""

from typing import Any, Protocol

import torch

from tokenferry.errors import InvalidArgument, PeerLost


class _Abandonable(Protocol):
    def abandon(self, why: str, /) -> None: ...


class AbandonOnFailure:
    """Ends the group if its block fails, as for lack of memory: the peers would otherwise wait for
    this rank's call until their timeout. A refused argument leaves the group usable."""

    __slots__ = ("_native", "_operation")

    def __init__(self, native: _Abandonable, operation: str) -> None:
        self._native = native
        self._operation = operation

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, InvalidArgument | PeerLost):
            self._native.abandon(f"{self._operation}: this rank raised {type(error).__name__}")


def is_matrix(rows: object) -> bool:
    """Whether PyTorch's operators take `rows` as a matrix. The engine refuses all else."""
    return (
        isinstance(rows, torch.Tensor)
        and rows.ndim == 2
        and rows.layout == torch.strided
        and not (rows.is_nested or rows.is_meta)
    )


def unit_stride(rows: Any) -> Any:
    """The engine takes any stride between rows, but a row must be contiguous."""
    if is_matrix(rows):
        return rows.resolve_neg() if rows.stride(1) == 1 else rows.contiguous()
    return rows


def by_slot(gradient: torch.Tensor, slots: torch.Tensor, top_k: int) -> torch.Tensor:
    """[rows, top_k], with each row's value in its slot's column: a token's rows add up to its."""
    columns = torch.arange(top_k, dtype=slots.dtype, device=slots.device)
    return torch.where(slots[:, None] == columns, gradient[:, None], 0)
