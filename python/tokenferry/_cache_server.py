"""Runs the cache that the engines of a host share. It imports no PyTorch."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from resource import RLIMIT_NOFILE, getrlimit, setrlimit
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from tokenferry import _native
from tokenferry._arguments import path
from tokenferry._observe.metrics import Exporter
from tokenferry.errors import Error

_OPERATION = "cache serve"
# Of each tier that has the figure.
_GAUGES = {
    "capacity_bytes": "The size of a tier.",
    "stored_bytes": "What a tier holds.",
    "reserved_bytes": "Room that saves under way have taken.",
    "leased_chunks": "Chunks that cannot be evicted now.",
}
_COUNTERS = {
    "evicted_chunks": "Chunks evicted.",
    "written_chunks": "Chunks written to a lower tier.",
    "unwritten_chunks": "Chunks that a tier could not take.",
    "loaded_chunks": "Chunks read from a lower tier.",
    "errors": "Faults of a lower tier.",
}


@contextmanager
def serving(
    socket: Path,
    *,
    mode: int,
    capacity: int,
    disk: Path | None,
    disk_capacity: int | None,
    remote: str | None,
    quotas: Mapping[str, int],
    reserved: Mapping[str, int],
    numa_node: int,
    client_timeout: float,
    metrics: tuple[str, int] | None,
) -> Iterator[_native.CacheServer]:
    """Clients can connect within the block. At its end the tiers get all that was saved."""
    setrlimit(RLIMIT_NOFILE, (getrlimit(RLIMIT_NOFILE)[1],) * 2)  # A client has several sockets.
    with ExitStack() as stack:
        try:
            exporter = None if metrics is None else _Exporter(*metrics)
            if exporter is not None:
                stack.callback(exporter.close)
            client = None
            if remote is not None:
                from tokenferry._remote import Remote  # Its client is optional.

                client = Remote(remote)
                stack.callback(client.close)
                client.start()
            address = path(_OPERATION, "--socket", socket)
            with suppress(OSError):  # The server then says why it cannot use the path.
                socket.parent.mkdir(0o750, parents=True)
            server = _native.CacheServer(
                address,
                mode,
                capacity,
                None if disk is None else path(_OPERATION, "--disk", disk),
                disk_capacity,
                None if client is None else client.queue,
                dict(quotas),
                dict(reserved),
                numa_node,
                client_timeout,
            )
        except Error as error:  # These parts also serve a store, and name it in their errors.
            cause = str(error).removeprefix("KVStore: ").removeprefix("observe: ")
            raise type(error)(f"{_OPERATION}: {cause.removeprefix(f'{_OPERATION}: ')}") from None
        if exporter is not None:
            exporter.server = server
        try:
            yield server
        finally:
            whole = server.close()
        if not whole:
            raise Error(f"{_OPERATION}: a tier did not take all that was saved; the log says why")


def figures_of(report: _native.CacheReport) -> dict[str, Any]:
    """What `cache stats --json` prints."""
    holdings = [
        {
            "tier": held.tier.decode(errors="replace"),
            "model": held.model.decode(errors="replace") or None,
            "tenant": held.tenant.decode(errors="replace") or None,
            "chunks": held.chunks,
            "stored_bytes": held.stored_bytes,
        }
        for held in report.holdings
    ]
    tiers = report.tiers()
    order = ["pool", *(name for name in tiers if name != "pool")]
    return {
        "clients": report.clients,
        "tiers": {name: tiers[name] for name in order},
        "holdings": sorted(holdings, key=lambda held: held["tier"] != "pool"),
    }


class _Exporter(Exporter):
    server: _native.CacheServer | None = None

    def collect(self) -> Iterator[Metric]:
        if self.server is None:
            return
        figures = figures_of(self.server.report())
        yield GaugeMetricFamily("tokenferry_cache_clients", "Stores joined.", figures["clients"])
        for kind, names in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, meaning in names.items():
                family = kind(f"tokenferry_cache_{name}", meaning, labels=["tier"])
                for tier, values in figures["tiers"].items():
                    if name in values:
                        family.add_metric([tier], values[name])
                yield family
        labels = ["tier", "model", "tenant"]
        held = GaugeMetricFamily("tokenferry_cache_held_bytes", "By owner.", labels=labels)
        for holding in figures["holdings"]:
            held.add_metric([holding[label] or "" for label in labels], holding["stored_bytes"])
        yield held
