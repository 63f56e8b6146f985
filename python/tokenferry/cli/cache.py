"""`tokenferry cache`."""

import logging
import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import typer

import tokenferry
from tokenferry import _native
from tokenferry._arguments import size, utf8
from tokenferry._text import printable
from tokenferry.cli import output
from tokenferry.errors import Error, InvalidArgument

app = typer.Typer(help="Run, inspect and erase the KV cache that the engines of a host share.")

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
    reserve: Annotated[
        list[str] | None,
        typer.Option(help="PSEUDONYM=SIZE: what others cannot evict of a tenant. Once for each."),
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
            quotas=dict(_share("--quota", text) for text in quota or []),
            reserved=dict(_share("--reserve", text) for text in reserve or []),
            numa_node=-1 if numa_node is None else numa_node,
            client_timeout=client_timeout,
            metrics=None if metrics_port is None else (metrics_address, metrics_port),
        ) as server,
    ):
        tiers = server.report().tiers()
        line = f"Serving {socket}: a pool of {output.amount(tiers['pool']['capacity_bytes'])}"
        if "disk" in tiers:
            line += f"; the disk holds {output.amount(tiers['disk']['stored_bytes'])}"
            line += f" of {output.amount(tiers['disk']['capacity_bytes'])}"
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


def _share(option: str, text: str) -> tuple[str, int]:
    tenant, equals, amount = printable(text).rpartition("=")
    if not equals:
        raise InvalidArgument(f"cache serve: {option} must be PSEUDONYM=SIZE, got {text!r}")
    return tenant, size("cache serve", option, amount)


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


@app.command()
def drop(
    tenant: Annotated[str, typer.Option(help="Its exact name. It may have been revoked.")],
    key_file: Annotated[Path | None, typer.Option(help="Any key file of the ring.")] = None,
    keyless: Annotated[
        bool, typer.Option("--no-key-file", help="For stores that have no key file.")
    ] = False,
    socket: Annotated[Path | None, typer.Option(help="Of a running server.")] = None,
    disk: Annotated[Path | None, typer.Option(help="A stopped store's or server's.")] = None,
    remote: Annotated[str | None, typer.Option(help="The URL of a Valkey or Redis server.")] = None,
    unattributed: Annotated[
        bool, typer.Option("--unattributed", help="Also erase all chunks that name no tenant.")
    ] = False,
    audit_log: Annotated[
        Path | None,
        typer.Option(help="Record it in this audit log.", envvar="TOKENFERRY_AUDIT_LOG"),
    ] = None,
    json: output.JsonFlag = False,
) -> None:
    """Erase a tenant's KV in every tier of a server, or in the tiers of a stopped store."""
    operation = "cache drop"
    if socket is None and remote is None:
        remote = os.environ.get("TOKENFERRY_CACHE_REMOTE") or None
    if (socket is None) == (disk is None and remote is None):
        raise InvalidArgument(f"{operation}: give either --socket, or --disk, --remote or both")
    if (key_file is None) != keyless:
        raise InvalidArgument(f"{operation}: give either --key-file or --no-key-file")
    name = utf8(operation, "--tenant", tenant)
    logging.basicConfig(format="tokenferry: %(message)s")
    with ExitStack() as stack:
        if audit_log is not None:  # First, so that nothing is erased if it cannot be written.
            stack.enter_context(tokenferry.observe(audit_log=audit_log, key_file=key_file))
        client = None
        if remote is not None:
            from tokenferry._remote import Remote  # Its client is optional.

            client = Remote(remote)
            stack.callback(client.close)
            client.start()
        counts, shortfall = _native.cache_drop(
            _encoded(socket),
            _encoded(disk),
            None if client is None else client.queue,
            name,
            _encoded(key_file),
            unattributed,
        )
        if json:
            output.print_json(counts | {"complete": not shortfall})
        else:
            columns = ("chunks", "bytes")
            rows = [
                (tier, *(_cell(f"_{column}", counts[f"{tier}_{column}"]) for column in columns))
                for tier in ("pool", "disk", "remote")
                if f"{tier}_chunks" in counts
            ]
            output.print_table("Erased", ("Tier", "Chunks", "Stored"), rows)
    if shortfall:
        cause = shortfall.decode(errors="replace")
        raise Error(f"{operation}: some of the tenant's KV may stay: {cause}")


def _encoded(path: Path | None) -> bytes | None:
    return None if path is None else os.fsencode(path)


def _cell(name: str, value: int) -> str:
    return output.amount(value) if name.endswith("_bytes") else f"{value:,}"
