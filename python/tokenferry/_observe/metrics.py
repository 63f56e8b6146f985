"""Serves the engine's counters to Prometheus. They are read when it asks, and cost nothing else."""

import errno
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tokenferry import _native
from tokenferry._observe.ports import PortInUse
from tokenferry._observe.registry import stores
from tokenferry.errors import Error, InvalidArgument

# The labels are in the order of src/observe/tallies.cpp.
_COUNTERS = {
    "calls": ("Calls that have ended.", ["operation"]),
    "exposed_seconds": ("Time in which the caller did nothing else.", ["operation"]),
    "rank_wait_seconds": ("Time spent waiting for the last rank to make a call.", []),
    "link_bytes": ("Bytes over a link.", ["link"]),
    "link_seconds": ("The time that those bytes took.", ["link"]),
    "kv_bytes": ("KV saved and loaded, before packing.", ["operation", "tenant"]),
    "lookup_tokens": ("Tokens looked up.", ["tenant"]),
    "hit_tokens": ("Tokens found.", ["tenant"]),
    "refusals": ("Failures of integrity and of access.", ["kind"]),
    "alerts": ("Alerts raised.", ["kind"]),
    "audit_entries": ("Entries written to the audit log.", []),
    "audit_lost": ("Entries that the audit log has lost.", []),
    "events_dropped": ("Events lost to a backlog.", []),
}
# Prometheus sees no increase in a series that first appears with the event.
_FROM_ZERO = [
    *(("refusals", kind) for kind in ("access", "integrity")),
    *(("alerts", kind) for kind in ("spike", "slow_link", "straggler", "access", "integrity")),
    *(("alerts", kind) for kind in ("audit", "trace")),
    ("audit_lost",),
    ("events_dropped",),
]
# For each, the keys of `KVStore.stats` by tier.
_OF_STORES = {
    "capacity_bytes": ("The size of the pool.", {"pool": "pool_bytes"}),
    "stored_bytes": ("What a tier holds.", {"pool": "stored_bytes", "disk": "disk_bytes"}),
    "evicted_chunks_total": (
        "Chunks evicted.",
        {"pool": "evicted_chunks", "disk": "disk_evicted_chunks"},
    ),
    "unwritten_chunks_total": (
        "Chunks that a tier could not take.",
        {
            "pool": "skipped_chunks",
            "disk": "disk_unwritten_chunks",
            "remote": "remote_unwritten_chunks",
        },
    ),
    "tier_errors_total": ("Faults of a tier.", {"disk": "disk_errors", "remote": "remote_errors"}),
}


class Exporter(Collector):
    def __init__(self, address: str, port: int) -> None:
        if not 0 <= port <= 65535:
            raise InvalidArgument(f"observe: metrics_port must be from 0 to 65535, got {port}")
        if not address.strip():
            raise InvalidArgument("observe: metrics_address must not be empty")
        self.source: _native.Observer | None = None
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        try:
            self._server, _ = start_http_server(port, address, registry)
        except (OSError, UnicodeError) as error:
            kind = PortInUse if getattr(error, "errno", None) == errno.EADDRINUSE else Error
            raise kind(
                f"observe: cannot serve metrics on {address!r}, port {port}: {error}"
            ) from None
        self.port: int = self._server.server_port

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def close_in_child(self) -> None:
        """A forked child's copy of the socket would keep the port after its parent has let go."""
        self._server.socket.close()

    def collect(self) -> Iterator[Metric]:
        values = dict.fromkeys(_FROM_ZERO, 0.0)
        if self.source is not None:
            values |= {tuple(series): value for series, value in self.source.counters()}
        for name, (meaning, labels) in _COUNTERS.items():
            family = CounterMetricFamily(f"tokenferry_{name}", meaning, labels=labels)
            for series, value in values.items():
                if series[0] == name:
                    family.add_metric(series[1:], value)
            yield family
        yield from _of_stores()


def _of_stores() -> Iterator[Metric]:
    stats = {}
    for reference in stores.keyrefs():
        try:
            if (store := reference()) is not None:
                stats[str(stores[store])] = store.stats()
        except InvalidArgument:  # It is closed.
            continue
    for name, (meaning, keys) in _OF_STORES.items():
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"tokenferry_{name}", meaning, labels=["store", "tier"])
        for number, figures in stats.items():
            for tier, key in keys.items():
                if key in figures:
                    family.add_metric([number, tier], figures[key])
        yield family
