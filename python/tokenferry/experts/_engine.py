"""What an ExpertGroup needs of a back end."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from tokenferry import _native


class Route(Protocol):
    """Where the rows of one dispatch went."""

    @property
    def tokens(self) -> int: ...
    @property
    def group_tokens(self) -> int: ...
    @property
    def parts(self) -> int: ...


class Outcome(Protocol):
    @property
    def planes(self) -> list[torch.Tensor]: ...
    @property
    def route(self) -> Any: ...
    @property
    def weights(self) -> torch.Tensor: ...
    @property
    def offsets(self) -> torch.Tensor: ...
    @property
    def counts(self) -> torch.Tensor: ...
    @property
    def slots(self) -> torch.Tensor: ...


class Engine(Protocol):
    """One rank of a group; src/ep/engine.hpp describes the methods. A call and a route mean
    something only to the engine that made them."""

    def dispatch(
        self,
        inputs: tuple[Any, ...],
        fp8: bool = False,
        power_of_two: bool = False,
        with_slots: bool = False,
        zeroes_tail: bool = False,
        parts: int = 1,
        placement_map: _native.PlacementMap | None = None,
        deferred: bool = False,
        int8: bool = False,
    ) -> Any: ...
    def scatter(
        self,
        route: Any,
        planes: tuple[Any, ...],
        weighted: bool = False,
        extra: Any = None,
        any_rows: bool = False,
        deferred: bool = False,
    ) -> Any: ...
    def combine(
        self,
        route: Any,
        planes: tuple[Any, ...],
        weighted: bool = False,
        extra: Any = None,
        any_rows: bool = False,
        deferred: bool = False,
    ) -> Any: ...
    def finish(self, call: Any, /) -> Outcome: ...
    def map_placement(self, placement: Sequence[Sequence[int]], /) -> _native.PlacementMap: ...
    def parts(self, tokens: int, /) -> int: ...
    def choose(self, choices: Sequence[tuple[int, bool, bool]], /) -> None: ...
    def hosts(self) -> list[list[int]]: ...
    def expert_counts(self, reset: bool, /) -> list[int]: ...
    def abandon(self, why: str, /) -> None: ...
    def check(self) -> None: ...
    def stats(self) -> dict[str, int]: ...
    def close(self) -> None: ...
