"""Tries the memory, keys, folder and servers that a connector's options name, and nothing else.

The trials use a real store, so they refuse what an engine would. They leave nothing behind, and
never open the engine's own files with it: a store would trim them to its capacity.
"""

import fcntl
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch

from tokenferry import _native
from tokenferry._cache_server import figures_of
from tokenferry._text import path_text
from tokenferry.doctor import exposure
from tokenferry.doctor.findings import Finding
from tokenferry.errors import Error
from tokenferry.integrations._options import EngineOptions
from tokenferry.kv import KVStore

_TOKENS = 16
_INDEX, _INDEX_HEADER_BYTES = "tokenferry-index", 64
_RUNNING = "which is as it should be if this server is running already"


def check(options: EngineOptions) -> Iterator[Finding]:
    if options.cache is None:
        yield from _caught("pool", _pool, options)
    keys = list(_caught("keys", _keys, options))
    yield from keys
    if any(finding.result == "failed" for finding in keys):
        # The servers can still be tried. A disk's files cannot, without the keys that wrote them.
        options = replace(options, key_file=None, seal=False, tenant_from=None, tenants=None)
        if options.disk is not None:
            yield Finding("disk", "warning", "not tried, until the keys pass")
            options = replace(options, disk=None, disk_capacity=None)
    for subject, trial in (("disk", _disk), ("remote", _remote), ("cache", _cache)):
        if getattr(options, subject) is not None:
            yield from _caught(subject, trial, options)


def _caught(
    subject: str, trial: Callable[[EngineOptions], Iterator[Finding]], options: EngineOptions
) -> Iterator[Finding]:
    try:
        yield from trial(options)
    except (Error, OSError, ValueError) as error:
        cause = str(error)
        for operation in ("KVStore", "cache stats", options.OPERATION):
            cause = cause.removeprefix(f"{operation}: ")
        yield Finding(subject, "failed", cause.removeprefix(f"{subject}: "))


def _pool(options: EngineOptions) -> Iterator[Finding]:
    quotas = options.served().quotas_of_a_rank(options.OPERATION, 1).values()
    if (reserved := sum(int(quota.reserved or 0) for quota in quotas)) > options.capacity:
        raise Error(f"the tenants reserve {_amount(reserved)}, which is more than capacity")
    if any(
        quota.pool is not None and int(quota.reserved or 0) > int(quota.pool) for quota in quotas
    ):
        raise Error("a tenant's reserved bytes must not exceed its pool")
    capacity, room = _amount(options.capacity), _native.available_host_bytes()
    if options.capacity > room:
        raise Error(f"capacity is {capacity}, and only {_amount(room)} is available now")
    yield Finding("pool", "passed", f"{capacity} for each engine, of {_amount(room)} available")


def _keys(options: EngineOptions) -> Iterator[Finding]:
    quotas = options.served().quotas_of_a_rank(options.OPERATION, 1)
    own: dict[str, Any]
    with tempfile.TemporaryDirectory() as folder:
        if options.cache is None:
            own = {"quotas": {name: replace(q, reserved=None) for name, q in quotas.items()}}
        else:  # A store judges its quotas for a cache server even where none answers.
            own = {"quotas": quotas, "cache": Path(folder) / "socket"}
        with _store(options, **own) as (store, _):
            options.served().require_keys(options.OPERATION, store)
    if options.key_file is None:
        return
    warnings = list(exposure.of_secret_file(Path(options.key_file)))
    yield from (Finding("keys", "warning", warning) for warning in warnings)
    if not warnings:
        whose = ", and has keys for each tenant that is served" * bool(quotas)
        yield Finding("keys", "passed", f"{path_text(Path(options.key_file))} opens{whose}")


def _disk(options: EngineOptions) -> Iterator[Finding]:
    folder = Path(options.disk or "").absolute()
    name = path_text(folder)
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise Error(f"{path_text(existing)} must be a folder")
    indexes = sorted(
        [*folder.glob(f"engine-*/{_INDEX}"), *folder.glob(f"engine-*/shard-*/{_INDEX}")]
    )
    try:
        scratch = tempfile.TemporaryDirectory(prefix="tokenferry-doctor-", dir=existing)
    except OSError as error:
        raise Error(f"{path_text(existing)} cannot be written: {error.strerror}") from None
    with scratch as trial:
        _write_and_read(options, Path(trial) / "new")
        for number, index in enumerate(indexes):
            _judge_header(options, index, Path(trial) / str(number))
    held = sum(file.stat().st_size for index in indexes for file in index.parent.glob("*-data-*"))
    free = shutil.disk_usage(existing).free
    state = f"holds {_amount(held)}" if indexes else "is new"
    yield Finding("disk", "passed", f"{name} {state}, with {_amount(free)} free; a trial came back")
    if options.disk_capacity is not None and options.disk_capacity > free + held:
        words = f"disk_capacity is {_amount(options.disk_capacity)}, so the disk will fill up first"
        yield Finding("disk", "warning", words)
    if (options.disk or "").startswith(("~", "$")):
        yield Finding("disk", "warning", f"{options.disk} is taken as it stands, and not expanded")


def _write_and_read(options: EngineOptions, folder: Path) -> None:
    tenant = _a_tenant(options)
    tokens, page = list(range(_TOKENS)), torch.randn(1, _TOKENS, 64).bfloat16()
    tier: dict[str, Any] = {"disk": folder, "disk_capacity": "16MiB"}
    with _store(options, page, **tier) as (store, faults):
        store.save(tokens, [0], tenant=tenant).wait()
        if not store.flush():
            store.stats()  # A call logs the faults.
            raise Error(f"a trial could not be written: {'; '.join(faults())}")
    with _store(options, back := torch.zeros_like(page), **tier) as (store, _):
        with store.lookup(tokens, tenant=tenant) as hit:
            if hit.tokens:
                store.load(hit, [0]).wait()
        if not torch.equal(back, page):
            raise Error("a trial was written, and did not come back")


def _a_tenant(options: EngineOptions) -> str:
    if (served := options.served().quotas) or options.key_file is None:
        return next(iter(served or ["default"]))
    keys = _native.describe_key_file(os.fsencode(options.key_file))
    names = [tenant.name.decode() for tenant in keys.tenants if tenant.name is not None]
    return next((name for name in names if name.encode() not in keys.revoked), "default")


def _judge_header(options: EngineOptions, index: Path, trial: Path) -> None:
    """A store that opens a copy of the header tells whether it would take the folder."""
    with index.open("r+b") as file:
        header = file.read(_INDEX_HEADER_BYTES)
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"{path_text(index.parent)} is in use by a store, {_RUNNING}") from None
    trial.mkdir()
    (trial / _INDEX).write_bytes(header)
    try:
        with _store(options, disk=trial, disk_capacity="16MiB"):
            pass
    except Error as error:
        raise Error(str(error).replace(f"disk {trial}", path_text(index.parent))) from None


def _remote(options: EngineOptions) -> Iterator[Finding]:
    url = options.for_store(options.chunk_tokens or _TOKENS, (0, 1), 0)["remote"]
    with _store(options, remote=url) as (store, faults):
        remote = store._remote
        assert remote is not None
        if not remote._reached:
            cause = "; ".join(faults()).replace(" (it costs only misses)", "")
            raise Error(f"the server does not answer: {cause.removeprefix('remote tier: ')}")
        if problems := faults():
            yield Finding("remote", "warning", "; ".join(problems).removeprefix("remote tier: "))
            return
        memory: Any = {}
        begun = time.perf_counter()
        store.lookup(list(range(_TOKENS)), tenant=_a_tenant(options)).release()
        took = time.perf_counter() - begun
        with suppress(Exception):  # A proxy or a user may lack the command.
            memory = remote.client().info("memory")
    words = f"the server takes reads and writes; a lookup took {took * 1e3:.1f} ms"
    yield Finding("remote", "passed", words)
    if memory.get("maxmemory") == 0 or memory.get("maxmemory_policy") == "noeviction":
        words = "the server never evicts; set maxmemory, and maxmemory-policy allkeys-lru"
        yield Finding("remote", "warning", words)


def _cache(options: EngineOptions) -> Iterator[Finding]:
    figures = figures_of(_native.cache_report(os.fsencode(options.cache or "")))
    pool, tiers = figures["tiers"]["pool"], figures["tiers"]
    words = f"the server answers; its pool holds {_amount(pool['stored_bytes'])} of"
    words += f" {_amount(pool['capacity_bytes'])}; tiers: {', '.join(tiers)}"
    yield Finding("cache", "passed", f"{words}; clients: {figures['clients']}")
    for tier, values in tiers.items():
        if values.get("errors"):
            words = f"its {tier} tier has had {values['errors']:,} faults; its log has the causes"
            yield Finding("cache", "warning", words)


@contextmanager
def _store(
    options: EngineOptions, page: torch.Tensor | None = None, **tiers: Any
) -> Iterator[tuple[KVStore, Callable[[], list[str]]]]:
    """A store of one page, and a function that lists the warnings that it has logged."""
    log, heard = logging.getLogger("tokenferry"), BufferingHandler(capacity=1000)
    log.addHandler(heard)
    try:
        with (
            KVStore(
                [torch.zeros(1, _TOKENS, 64).bfloat16() if page is None else page],
                model="tokenferry doctor",
                page_tokens=_TOKENS,
                chunk_tokens=_TOKENS,
                capacity="4MiB",
                pack=options.pack,
                seal=options.seal,
                key_file=options.key_file,
                **tiers,
            ) as store,
        ):
            yield store, lambda: [record.getMessage() for record in heard.buffer]
    finally:
        log.removeHandler(heard)


def _amount(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
