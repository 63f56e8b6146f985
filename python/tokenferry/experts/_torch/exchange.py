"""The part of each call that lies between its start and its finish. A worker runs it."""

import time
from dataclasses import dataclass

from torch import Tensor

from tokenferry import _native
from tokenferry.experts._ranks import Ranks
from tokenferry.experts._torch.device import Device, Event
from tokenferry.experts._torch.rows import Quantise, Route, Rows
from tokenferry.experts._torch.transports import DeviceTransport, HostTransport, SplitTransport


@dataclass(frozen=True, slots=True)
class Inputs:
    """A call's rows, which are ready at an event."""

    pending: _native.PendingCall
    planes: list[Tensor]
    ready: Event


@dataclass(frozen=True, slots=True)
class Received:
    """A pool for each plane. The device has finished filling them, and has left the inputs."""

    route: Route
    pools: list[Tensor]


@dataclass(slots=True)
class _Traffic:
    """Of one call."""

    sent_bytes: int = 0
    network_bytes: int = 0
    network_seconds: float = 0


class Exchange:
    def __init__(self, router: _native.Router, ranks: Ranks, device: Device, rows: Rows) -> None:
        self._router, self._ranks, self._device, self._rows = router, ranks, device, rows
        self._on_host = HostTransport(router, device)
        self.transport: HostTransport | DeviceTransport | SplitTransport = self._on_host
        self._own_host = next(members for members in router.hosts() if ranks.rank in members)
        self._far = sorted(set(range(ranks.size)) - set(self._own_host))
        self.network_bytes = 0
        self.buffer_bytes = 0
        """The most that one call has held."""

    def carry_on(self, transport: DeviceTransport, sealed: bool) -> None:
        """Leaves the rows to the device's back end, except those that must be sealed."""
        self.transport = transport
        if sealed and self._far:
            self.transport = SplitTransport(transport, self._on_host, self._own_host, self._device)

    def dispatch(
        self, load: Inputs, choices: tuple[Tensor, Tensor] | None, quantise: Quantise | None
    ) -> Received:
        """`choices` are the host's ids and weights, unless the call is routed already."""
        if choices is not None:
            self._device.reach(load.ready)
            self._router.route(load.pending, *choices)
        self._router.agree(load.pending)
        with self._device.beside(load.ready):
            planes = load.planes
            if quantise is not None:
                planes = [*quantise(planes[0])]
            return self._go_out(load, self._rows.route(load.pending.gather_plan), planes)

    def scatter(self, load: Inputs, route: Route) -> Received:
        self._router.agree(load.pending)
        with self._device.beside(load.ready):
            return self._go_out(load, route, load.planes)

    def combine(self, load: Inputs, route: Route, weighted: bool) -> Received:
        self._router.agree(load.pending)
        direction = route.gather_plan.back
        pools, traffic = [], _Traffic()
        with self._device.beside(load.ready):
            for number, plane in enumerate(load.planes):
                pool = self._device.buffer([direction.pool_rows, plane.shape[1]], plane.dtype)
                for hop in direction.hops:
                    if hop.rows is not None:
                        out = self._rows.gather(plane, route.indices[hop.rows])
                    else:
                        out = self._device.buffer([sum(hop.sent), plane.shape[1]], plane.dtype)
                        weighs = weighted and number == 0
                        self._rows.add_up(route, hop.sums, (plane, pool), weighs, out)
                    self._all_to_all(hop, out, pool, traffic)
                pools.append(pool)
            return self._arrived(load, Received(route, pools), traffic)

    def cancel(self) -> None:
        self.transport.cancel()
        self._ranks.cancel()

    def leave(self, cause: str) -> None:
        self._router.leave(cause)
        self.close(broken=bool(cause))

    def close(self, broken: bool) -> None:
        try:
            if broken:
                self.transport.cancel()
            self._router.close()
            self._ranks.disconnect()
        finally:
            self.transport.close()

    def _go_out(self, load: Inputs, route: Route, planes: list[Tensor]) -> Received:
        direction = route.gather_plan.out
        pools = [self._rows.pool(plane, direction.pool_rows) for plane in planes]
        traffic = _Traffic()
        for hop in direction.hops:
            assert hop.rows is not None
            for pool in pools:
                self._all_to_all(
                    hop, self._rows.gather(pool, route.indices[hop.rows]), pool, traffic
                )
        return self._arrived(load, Received(route, pools), traffic)

    def _all_to_all(self, hop: _native.Hop, out: Tensor, pool: Tensor, traffic: _Traffic) -> None:
        sent, received = hop.sent, hop.received
        start = time.perf_counter()
        self.transport.all_to_all(
            out, sent, pool[hop.first_row : hop.first_row + sum(received)], received
        )
        if any(sent[rank] or received[rank] for rank in self._far):
            traffic.network_seconds += time.perf_counter() - start
        traffic.network_bytes += sum(sent[rank] for rank in self._far) * out.shape[1] * out.itemsize
        traffic.sent_bytes += out.nbytes

    def _arrived(self, load: Inputs, arrived: Received, traffic: _Traffic) -> Received:
        self._device.reach(self._device.mark())
        held = traffic.sent_bytes + sum(pool.nbytes for pool in arrived.pools)
        self.buffer_bytes = max(self.buffer_bytes, held)
        self.network_bytes += traffic.network_bytes
        load.pending.arrived(
            arrived.route.gather_plan, traffic.network_seconds, traffic.network_bytes
        )
        return arrived
