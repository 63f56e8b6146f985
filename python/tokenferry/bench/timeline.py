"""When the experts worked and when rows travelled, in one run of a layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from tokenferry import _native
from tokenferry.bench import layer
from tokenferry.bench.clock import Stamp, between, stamp
from tokenferry.bench.layer import Party
from tokenferry.bench.peers import Team
from tokenferry.bench.timing import synchronize
from tokenferry.experts._batch import Batch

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
    worked: list[tuple[str, list[Stamp]]] = []

    class Timed(Party):
        def work(self, batch: Batch) -> torch.Tensor:
            begun = stamp(device)
            rows = super().work(batch)
            worked.append(("experts", [begun, stamp(device)]))
            return rows

    timed = Timed(**vars(own))
    with _swapped(own.group, "_calls", calls):
        synchronize(device)
        team.stage.line_up()
        start = stamp(device)
        team.run(lambda party: schedule(timed if party is own else party))
        seconds = between(start, stamp(device))

    def spans(stamped: list[tuple[str, list[Stamp]]]) -> list[Span]:
        return [Span(kind, between(start, a), between(start, b)) for kind, (a, b) in stamped]

    moved = spans(calls.stamped)
    engine = own.group._native
    # The network's times are the host's, which a GPU's events cannot be set beside.
    flights = []
    if isinstance(engine, _native.ExpertGroup) and device.type == "cpu":
        flights = engine.flights()[-len(moved) :]
    if flights:
        moved = [
            replace(call, start=between(start, flight[0]), end=between(start, flight[1]))
            for call, flight in zip(moved, flights, strict=True)
        ]
    return Timeline(spans(worked) + moved, seconds, bool(flights))


class _TimedCalls:
    """Stands in for a group's `Calls`."""

    def __init__(self, calls: object, device: torch.device) -> None:
        self._calls = calls
        self._device = device
        self.stamped: list[tuple[str, list[Stamp]]] = []

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._calls, name)
        if name in ("dispatch_plain", "combine_plain"):
            return partial(self._whole, name.removesuffix("_plain"), found)
        return partial(self._begin, name, found) if name in ("dispatch", "combine") else found

    def _whole(self, kind: str, call: Any, *given: object) -> object:
        return self._begin(kind, lambda: partial(call, *given))()

    def _begin(self, kind: str, call: Any, *given: object, **named: object) -> Callable[[], object]:
        stamps = [stamp(self._device)]
        self.stamped.append((kind, stamps))
        finish = call(*given, **named)

        def timed() -> object:
            result = finish()
            stamps.append(stamp(self._device))
            return result

        return timed


@contextmanager
def _swapped(owner: object, name: str, stand_in: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        setattr(owner, name, before)
