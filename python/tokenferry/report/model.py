"""What is kept of a trace, whichever program wrote it."""

from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from tokenferry.planning.files import as_whole
from tokenferry.report.spans import Floats, Spans, union

ALLTOALL, TRANSFERS, COLLECTIVES = "alltoall", "host_transfers", "other_collectives"
KINDS = {ALLTOALL: "AllToAll", TRANSFERS: "Host transfers", COLLECTIVES: "Other collectives"}
TIERS = ("pool", "disk", "remote")

MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What reading an event raises when a field is missing or is of another type."""

MOST_SERIES = 4096
"""Of one trace: groups, or kinds of communication kernel in each group on each device."""


class TooVaried(Exception):
    """A trace has more of something than any real one, and each would cost time and memory."""


def quantity(value: Any) -> float:
    number = float(value)
    if not 0 <= number < 1e19:
        raise ValueError("not a quantity")
    return number


def whole(value: Any) -> int:
    return int(quantity(value))


def count_in(value: Any) -> int | None:
    """A rank or a number of ranks, as 12 or 12.0. None for anything else."""
    count = as_whole(float(value) if isinstance(value, Decimal) else value)
    return count if count is not None and 0 <= count < 2**31 else None


def text(value: object) -> str:
    """A name from a file as one short line, with nothing that a terminal would act on."""
    name = str(value)
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name[:200])
    return shown + "..." * (len(name) > 200)


@dataclass
class Flow:
    """What one rank moved over one link, and the time that the link was at it."""

    bytes: float = 0
    us: float = 0
    count: int = 0

    def add(self, size: float, us: float, count: int = 1) -> None:
        self.bytes += size
        self.us += us
        self.count += count


@dataclass(frozen=True)
class Calls:
    """One rank's part in a series of collective calls, in order."""

    numbers: Floats | None
    """Alike on all ranks. None where only their order tells the calls apart."""
    starts: Floats
    """When it began to wait."""
    waits: Floats
    """From each start to a moment that all ranks share: the last one's start, or else the end."""
    exact: bool
    """Whether that moment is the last one's start."""
    lags: Floats | None = None
    """On a GPU: how long after that moment of the hosts its device had its rows ready."""
    network: Floats | None = None
    """The time of the network stage."""
    combines: Floats | None = None
    """1 for a combine, and 0 for a dispatch."""


@dataclass
class Group:
    """An ExpertGroup, as one of its ranks saw it."""

    rank: int | None = None
    hosts: list[list[int]] = field(default_factory=list)
    through_host: bool = False
    received: list[float] = field(default_factory=list)
    slots: list[float] = field(default_factory=list)
    rank_slots: list[float] = field(default_factory=list)
    placed: bool = False
    dispatches: int = 0
    tokens: float = 0


@dataclass
class Served:
    """Where prompts' KV came from, by an engine's requests or by a store's loads."""

    counts: Counter[str] = field(default_factory=Counter)
    restore_us: "dict[str, array[float]]" = field(
        default_factory=lambda: {tier: array("d") for tier in TIERS}
    )
    """By the slowest tier that each restore read."""
    prefills: "array[float]" = field(default_factory=lambda: array("d"))
    """The start, the end and the computed tokens of one after another."""


@dataclass
class Process:
    """One rank on one device. Times count from the start of its own recording."""

    path: Path
    profiled: bool
    """Whether the PyTorch profiler wrote the trace."""
    rank: int | None = None
    label: str = ""
    host: str = ""
    device: str = ""
    world: int | None = None
    neighbours: int | None = None
    """The ranks of its host, itself included."""
    length: float = 0
    busy: dict[str, Spans] = field(default_factory=dict)
    exposed: dict[str, Spans] = field(default_factory=dict)
    waiting: Spans = field(default_factory=union)
    """The part of the exposed AllToAll in which another rank had still to come."""
    compute: Spans | None = None
    unknown: dict[str, float] = field(default_factory=dict)
    """The time of kernels that count as compute only because nothing is known of them."""
    causes: dict[tuple[str, str], tuple[int, float]] = field(default_factory=dict)
    """Count and exposed time, by kind and name."""
    calls: dict[tuple[str, str], Calls] = field(default_factory=dict)
    flows: defaultdict[str, Flow] = field(default_factory=lambda: defaultdict(Flow))
    sent: dict[int, float] = field(default_factory=dict)
    """Bytes to each rank. A tokenferry trace has them in its groups."""
    groups: dict[str, Group] = field(default_factory=dict)
    cache: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    tenants: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    requests: Served = field(default_factory=Served)
    loads: Served = field(default_factory=Served)
    incidents: Counter[tuple[str, str]] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    complete: bool = True
