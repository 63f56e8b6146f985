"""What the scheduler and the workers tell each other, once a step."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokenferry.integrations._tenants import DEFAULT
from tokenferry.kv._lookup_client import Description

PageIds = list[list[int]]  # A block table for each group of the layout. -1 is no block.


@dataclass(frozen=True)
class Prefix:
    """Whole chunks from the start of a request, and what else decides their KV."""

    tokens: NDArray[np.int32]
    extra: dict[int, bytes]
    tenant: str = DEFAULT
    awaited: bool = False  # A prefill server has promised it.


@dataclass(frozen=True)
class Found:
    """The answer to a lookup."""

    tokens: int = 0
    # Where a load may end, if a window or a state limits that. Otherwise, at any block bound.
    stops: frozenset[int] | None = None
    shared: int = 0  # How far the full layers alone match.
    pooled: int = 0  # The longest load that needs no lower tier.
    final: bool = False  # Asking again is useless: the tenant has no keys, or no server answers.

    def __and__(self, other: "Found") -> "Found":
        """What two ranks both have."""
        tokens, shared = min(self.tokens, other.tokens), min(self.shared, other.shared)
        pooled, final = min(self.pooled, other.pooled), self.final or other.final
        limits = [found.stops for found in (self, other) if found.stops is not None]
        if not limits:
            return Found(tokens, None, shared, pooled, final)
        stops = frozenset(stop for stop in limits[0] & limits[-1] if stop <= tokens)
        return Found(max(stops, default=0), stops, shared, pooled, final)

    def within(self, most: int) -> int:
        """The longest load that ends by `most`, which is a block bound."""
        if self.stops is None:
            return min(self.tokens, most)
        return max((stop for stop in self.stops if stop <= most), default=0)


@dataclass(frozen=True)
class Load:
    """Restores tokens `start` to `stop` of the hit that the lookup `lookup_id` holds."""

    request: str
    lookup_id: int
    pages: PageIds
    start: int
    stop: int


@dataclass(frozen=True)
class Save:
    prefix: Prefix
    pages: PageIds
    pin: tuple[int, float] | None = None  # Tokens to pin afterwards, and for how many seconds.


@dataclass(frozen=True)
class Restore:
    """A rank's load that has succeeded."""

    request: str
    seconds: float
    tokens: dict[str, int]  # By tier.


@dataclass(frozen=True)
class Status:
    """Of a rank's store. With a cache server, the bytes are that server's."""

    shard: int
    capacity_bytes: dict[str, int]  # By tier.
    stored_bytes: dict[str, int]
    fits: int  # Tokens, in the largest of those tiers.
    remote: bool  # Whether a lookup may wait for the network.
    connected: bool | None  # None without a cache server.


@dataclass(frozen=True)
class Span:
    """A stage of a request, for the trace."""

    name: str
    begin: float
    end: float
    counts: dict[str, int]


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
    spans: list[Span] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass
class Report:
    """From the workers. Each names each lookup, load and save once, in whichever step it ends."""

    found: list[tuple[int, Found]] = field(default_factory=list)  # By lookup id.
    loaded: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    saved: list[int] = field(default_factory=list)
    unsaved: list[int] = field(default_factory=list)  # Those of `saved` that have failed.
    restores: list[Restore] = field(default_factory=list)
    # These two come with a worker's first step, and then after a change or a reset.
    statuses: list[Status] = field(default_factory=list)
    descriptions: list[Description] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __add__(self, other: "Report") -> "Report":
        return Report(**{name: mine + getattr(other, name) for name, mine in vars(self).items()})
