"""What the scheduler and the workers tell each other, once a step."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Prefix:
    """Whole chunks from the start of a request, and what else decides their KV."""

    tokens: NDArray[np.int32]
    extra: dict[int, bytes]


@dataclass(frozen=True)
class Load:
    """Restores tokens `start` to `stop` of the hit that the lookup `lookup_id` holds."""

    request: str
    lookup_id: int
    pages: list[int]
    start: int
    stop: int


@dataclass(frozen=True)
class Save:
    prefix: Prefix
    pages: list[int]


@dataclass
class Plan:
    """From the scheduler to every worker. Lookups and saves go by id, loads by request."""

    reset: bool = False
    lookups: dict[int, Prefix] = field(default_factory=dict)
    releases: list[int] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    cancelled_loads: list[str] = field(default_factory=list)
    # Every worker has ended these, so ranks that replicate KV can pass the pages on in step.
    ended_loads: list[str] = field(default_factory=list)
    saves: dict[int, Save] = field(default_factory=dict)
    cancelled_saves: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass
class Report:
    """From the workers. Each names each lookup, load and save once, in whichever step it ends."""

    found: list[tuple[int, int]] = field(default_factory=list)  # (lookup id, tokens)
    loaded: list[str] = field(default_factory=list)
    damaged: list[tuple[str, list[int]]] = field(default_factory=list)  # (request, pages)
    saved: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __add__(self, other: "Report") -> "Report":
        return Report(**{name: mine + getattr(other, name) for name, mine in vars(self).items()})
