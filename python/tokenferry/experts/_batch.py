"""What the calls of an ExpertGroup return."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch

from tokenferry.experts._engine import Route

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Batch:
    """The rows that one dispatch brought to this rank."""

    x: torch.Tensor
    """[rows, hidden], grouped by local expert; within one, by (source rank, token, slot)."""
    experts: list[int]
    """The global ids of those experts, in that order."""
    offsets: torch.Tensor
    """int32 [len(experts) + 1]: expert i has rows offsets[i]:offsets[i + 1], with any padding."""
    counts: torch.Tensor
    """int32 [len(experts)]: each expert's rows without the padding."""
    weights: torch.Tensor
    """float32 [rows], for experts that apply the weight themselves."""
    scales: torch.Tensor | None
    """With FP8 rows, float32 [rows, ceil(hidden / 128)]: a value is `x` times its run's scale.
    With INT8 rows, float32 [rows, 1]."""
    _origin: "Origin" = field(repr=False)


@dataclass(eq=False, slots=True)
class Origin:
    """What combine needs of a dispatch. The caller may free or replace a batch's own fields."""

    group: int
    route: Route | tuple[torch.Tensor, torch.Tensor]
    """In a static group, its tensors: those can pass through a compiled graph."""
    weights: torch.Tensor | None = None
    """The batch's, if they need a gradient."""
    tie: torch.Tensor | None = None
    """Makes combine depend on the dispatch, also on a rank whose experts ignore their rows."""
    has_copies: bool = False
    call: int = 0
    """The dispatch's number in its group's `Order`."""


class Handle(Generic[T]):
    """A call that is under way. Its inputs must not change until `wait` has returned."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish
        self._result: list[T] = []

    def wait(self) -> T:
        """The call's result, for use on the current stream. It may be asked for again."""
        if self._finish is not None:
            self._result = [self._finish()]
            self._finish = None
        return self._result[0]
