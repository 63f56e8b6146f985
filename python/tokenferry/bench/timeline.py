"""When the experts worked and when rows travelled, in one run of a layer."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from tokenferry.bench import layer
from tokenferry.bench.clock import Stamp, between, stamp
from tokenferry.bench.layer import Party
from tokenferry.bench.peers import Team
from tokenferry.bench.timing import synchronize
from tokenferry.experts._batch import Batch
from tokenferry.experts._links import Parts

_RUNS = 5


@dataclass(frozen=True)
class Span:
    kind: str
    """One of "experts", "dispatch" and "combine"."""
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """Seconds from the start of the layer, on this rank."""

    spans: list[Span]
    seconds: float
    on_the_wire: bool
    """Whether a call's span is its rows' time on the network. Copies within a host cannot be seen
    from here, so there it runs from the call's start until its result has been taken."""


def record(team: Team, parts: int | None) -> dict[str, Timeline]:
    """Of "serial" and "pipelined", which take turns: each one's run of median length."""
    schedules: dict[str, Callable[[Party], torch.Tensor]] = {
        "serial": layer.serial,
        "pipelined": partial(layer.applied, parts=parts),
    }
    turns = [{name: _run(team, one) for name, one in schedules.items()} for _ in range(_RUNS)]
    return {
        name: sorted((turn[name] for turn in turns), key=lambda run: run.seconds)[_RUNS // 2]
        for name in schedules
    }


def _run(team: Team, schedule: Callable[[Party], torch.Tensor]) -> Timeline:
    device, own = team.stage.device, team.own
    calls = _TimedCalls(own.group._calls, device)
    # The link's times are the host's, which a GPU's events cannot be set beside.
    link = _TimedLink(team.ranks.link) if team.ranks.link and device.type == "cpu" else None
    worked: list[tuple[str, list[Stamp]]] = []

    class Timed(Party):
        def work(self, batch: Batch) -> torch.Tensor:
            begun = stamp(device)
            rows = super().work(batch)
            worked.append(("experts", [begun, stamp(device)]))
            return rows

    timed = Timed(**vars(own))
    with _swapped(own.group, "_calls", calls), _swapped(team.ranks, "link", link):
        synchronize(device)
        team.stage.line_up()
        start = stamp(device)
        team.run(lambda party: schedule(timed if party is own else party))
        seconds = between(start, stamp(device))

    def spans(stamped: list[tuple[str, list[Stamp]]]) -> list[Span]:
        return [Span(kind, between(start, a), between(start, b)) for kind, (a, b) in stamped]

    moved = spans(calls.stamped)
    if link:
        moved = [
            replace(call, start=between(start, flight[0]), end=between(start, flight[1]))
            for call, flight in zip(moved, link.flights(), strict=True)
            if flight
        ]
    return Timeline(spans(worked) + moved, seconds, link is not None)


class _TimedCalls:
    """Stands in for a group's `Calls`."""

    def __init__(self, calls: object, device: torch.device) -> None:
        self._calls = calls
        self._device = device
        self.stamped: list[tuple[str, list[Stamp]]] = []

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._calls, name)
        return partial(self._begin, name, found) if name in ("dispatch", "combine") else found

    def _begin(self, kind: str, call: Any, *given: object, **named: object) -> Callable[[], object]:
        stamps = [stamp(self._device)]
        self.stamped.append((kind, stamps))
        finish = call(*given, **named)

        def timed() -> object:
            result = finish()
            stamps.append(stamp(self._device))
            return result

        return timed


class _TimedLink:
    """Stands in for a link, whose transfers end in the order in which they began."""

    def __init__(self, link: Any) -> None:
        self._link = link
        self._begun: list[tuple[float, list[int]]] = []
        self._ended: list[float] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)

    def start(self, sends: Parts, receives: Parts, stream: int) -> None:
        self._begun.append((time.perf_counter(), [len(part) for _, part in sends + receives]))
        self._link.start(sends, receives, stream)

    def finish(self) -> None:
        self._link.finish()
        self._ended.append(time.perf_counter())

    def flights(self) -> list[tuple[float, float] | None]:
        """For each call, when its rows began and ended to cross, if any did. A call opens with a
        exchange of headers, which has the same sizes every time."""
        headers = [at for at, (_, sizes) in enumerate(self._begun) if sizes == self._begun[0][1]]
        return [
            (self._begun[header + 1][0], self._ended[end - 1]) if end > header + 1 else None
            for header, end in pairwise([*headers, len(self._begun)])
        ]


@contextmanager
def _swapped(owner: object, name: str, stand_in: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, stand_in or before)
    try:
        yield
    finally:
        setattr(owner, name, before)
