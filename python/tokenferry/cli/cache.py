"""`tokenferry cache`."""

import logging
import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from tokenferry import _native
from tokenferry._arguments import size
from tokenferry._text import printable
from tokenferry.cli import output
from tokenferry.errors import InvalidArgument

app = typer.Typer(help="Run and inspect the KV cache that the engines of a host share.")

_Socket = Annotated[Path, typer.Option(help="The path of the server's Unix socket.")]
_COLUMNS = {
    "chunks": "Chunks",
    "stored_bytes": "Stored",
    "capacity_bytes": "Capacity",
    "leased_chunks": "Leased",
    "evicted_chunks": "Evicted",
    "unwritten_chunks": "Not taken",
    "errors": "Errors",
}


@app.command()
def serve(
    socket: _Socket,
    capacity: Annotated[str, typer.Option(help="Of the pool, such as 64GiB.")],
    mode: Annotated[str, typer.Option(help="The socket's permissions, in octal.")] = "600",
    disk: Annotated[
        Path | None, typer.Option(help="A folder that keeps all that is saved.")
    ] = None,
    disk_capacity: Annotated[
        str | None, typer.Option(help="Of that folder. By default half of the free space.")
    ] = None,
    remote: Annotated[
        str | None,
        typer.Option(help="The URL of a Valkey or Redis server.", envvar="TOKENFERRY_CACHE_REMOTE"),
    ] = None,
    quota: Annotated[
        list[str] | None,
        typer.Option(help="PSEUDONYM=SIZE: what a tenant may take of the pool. Once for each."),
    ] = None,
    numa_node: Annotated[
        int | None, typer.Option(help="Where to put the pool.", min=0, max=1023)
    ] = None,
    client_timeout: Annotated[
        float, typer.Option(help="Seconds of silence after which a client loses its hits.")
    ] = 10.0,
    metrics_port: Annotated[int | None, typer.Option(help="Serve Prometheus metrics.")] = None,
    metrics_address: Annotated[str, typer.Option(help="Where to serve them.")] = "127.0.0.1",
) -> None:
    """Hold the pool and the lower tiers for every store that has this socket as its `cache`."""
    from tokenferry._cache_server import serving  # Other commands start faster without it.

    operation = "cache serve"
    if not re.fullmatch("0?[0-7]{3}", mode):
        raise InvalidArgument(f"{operation}: --mode must be octal, such as 660, got {mode!r}")
    logging.basicConfig(format="tokenferry: %(message)s")
    with (
        _signals() as signals,
        serving(
            socket,
            mode=int(mode, 8),
            capacity=size(operation, "--capacity", capacity),
            disk=disk,
            disk_capacity=(
                None if disk_capacity is None else size(operation, "--disk-capacity", disk_capacity)
            ),
            remote=remote,
            quotas=dict(map(_quota, quota or [])),
            numa_node=-1 if numa_node is None else numa_node,
            client_timeout=client_timeout,
            metrics=None if metrics_port is None else (metrics_address, metrics_port),
        ) as server,
    ):
        tiers = server.report().tiers()
        line = f"Serving {socket}: a pool of {output.amount(tiers['pool']['capacity_bytes'])}"
        if "disk" in tiers:
            line += f"; the disk holds {output.amount(tiers['disk']['stored_bytes'])}"
        print(printable(line), flush=True)
        while not signals:
            time.sleep(0.05)


@contextmanager
def _signals() -> Iterator[list[int]]:
    """Collects the requests to stop, so that none cuts short the start or the last writes."""
    received: list[int] = []
    earlier = {
        number: signal.signal(number, lambda number, frame: received.append(number))
        for number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _quota(text: str) -> tuple[str, int]:
    tenant, equals, amount = printable(text).rpartition("=")
    if not equals:
        raise InvalidArgument(f"cache serve: --quota must be PSEUDONYM=SIZE, got {text!r}")
    return tenant, size("cache serve", "--quota", amount)


@app.command()
def stats(socket: _Socket, json: output.JsonFlag = False) -> None:
    """Show what a server holds, by tier, model and tenant."""
    from tokenferry._cache_server import figures_of

    figures = figures_of(_native.cache_report(os.fsencode(socket)))
    if json:
        output.print_json(figures)
        return
    rows = [
        (tier, *(_cell(name, values[name]) if name in values else "" for name in _COLUMNS))
        for tier, values in figures["tiers"].items()
    ]
    output.print_table(f"Clients: {figures['clients']}", ("Tier", *_COLUMNS.values()), rows)
    rows = [
        (
            *(held[name] or "unknown" for name in ("tier", "model", "tenant")),
            *(_cell(name, held[name]) for name in ("chunks", "stored_bytes")),
        )
        for held in figures["holdings"]
    ]
    if rows:
        output.print_table("Held", ("Tier", "Model", "Tenant", "Chunks", "Stored"), rows)


def _cell(name: str, value: int) -> str:
    return output.amount(value) if name.endswith("_bytes") else f"{value:,}"
