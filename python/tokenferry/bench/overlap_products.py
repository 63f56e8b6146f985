"""What rows in flight cost the matrix products beside them."""

import statistics
from dataclasses import dataclass
from functools import partial

import torch

from tokenferry.bench.clock import Stamp, between, stamp
from tokenferry.bench.layer import Party
from tokenferry.bench.peers import Team
from tokenferry.bench.timing import Timing, synchronize

DISPATCHES = 8


@dataclass(frozen=True)
class Slowdown:
    side: int
    products: int
    """In a round."""
    timings: dict[str, Timing]
    """Of one product, "alone" and "beside"."""
    flight_seconds: float
    """How long rows are still on their way after the last dispatch has begun."""

    @property
    def slowdown(self) -> float:
        return self.timings["beside"].median / self.timings["alone"].median - 1

    @property
    def covered(self) -> float:
        """The share of a round's products that the flight spans."""
        return min(1.0, self.flight_seconds / (self.products * self.timings["alone"].median))


def measure(team: Team, seconds: float) -> Slowdown:
    """Several dispatches begin, and then come as many products as fit in their flight. The kernels
    that pack and group rows run before and after those, and count against the hidden share."""
    stage, device = team.stage, team.stage.device
    on_gpu = device.type == "cuda"

    def agreed(samples: list[float]) -> float:
        return statistics.median(stage.slowest(samples))

    def line_up() -> None:
        synchronize(device)
        stage.line_up()

    def flight() -> float:
        line_up()
        start, last, after = team.run(partial(_fly, device=device))
        return max(0.0, between(start, last) - between(last, after))

    def alone(products: _Products) -> float:
        line_up()
        products.lead_in()
        return products.seconds_each(products.run())

    def beside(products: _Products) -> float:
        def program(party: Party) -> list[Stamp]:
            measured = party is team.own
            if measured:
                products.lead_in()
            handles = [party.group.dispatch(*party.inputs, wait=False) for _ in range(DISPATCHES)]
            stamps = products.run() if measured else []
            party.pace()
            while handles:
                handles.pop().wait()
            return stamps

        line_up()
        return products.seconds_each(team.run(program))

    in_flight = agreed([flight() for _ in range(5)][2:])  # The first ones grow the buffers.
    for side in (8192, 4096, 2048) if on_gpu else (1024, 512):
        products = _Products(side, device)
        each = agreed([alone(products) for _ in range(3)])
        if each <= in_flight:
            break
    products.count = max(1, int(in_flight / each))
    cost = agreed([stage.once(partial(beside, products))])
    rounds = [
        (alone(products), beside(products)) for _ in range(min(200, max(5, int(seconds / cost))))
    ]
    timings = {
        name: Timing.of(stage.slowest([one[index] for one in rounds]))
        for index, name in enumerate(("alone", "beside"))
    }
    return Slowdown(side, products.count, timings, in_flight)


def _fly(party: Party, device: torch.device) -> list[Stamp]:
    """Waits for the last dispatch, then for one that has landed, which takes only its kernels."""
    handles = [party.group.dispatch(*party.inputs, wait=False) for _ in range(DISPATCHES)]
    stamps = [stamp(device)]
    for _ in range(2):
        handles.pop().wait()
        stamps.append(stamp(device))
    while handles:
        handles.pop().wait()
    return stamps


class _Products:
    def __init__(self, side: int, device: torch.device) -> None:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self._left, self._right, self._out = torch.randn(3, side, side, dtype=dtype, device=device)
        self._device = device
        self.count = 1

    def lead_in(self) -> None:
        """Lets the host run ahead of a GPU, so that no launch is timed."""
        torch.mm(self._left, self._right, out=self._out)

    def run(self) -> list[Stamp]:
        start = stamp(self._device)
        for _ in range(self.count):
            torch.mm(self._left, self._right, out=self._out)
        return [start, stamp(self._device)]

    def seconds_each(self, stamps: list[Stamp]) -> float:
        return between(*stamps) / self.count
