"""Keeps KV cache in host memory, on disk and on a server, and restores it layer by layer."""

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from tokenferry import _native
from tokenferry._arguments import integer, path, size, typed, utf8
from tokenferry._engines import choose_backend
from tokenferry._observe import observer
from tokenferry._observe.environment import observe_if_asked
from tokenferry._sequences import integers
from tokenferry._torch_kv.crew import Crew
from tokenferry.errors import AccessDenied, InvalidArgument
from tokenferry.transfer import Hit, Transfer

if TYPE_CHECKING:
    from tokenferry._remote import Remote

_Integers: TypeAlias = Sequence[int] | NDArray[np.integer] | torch.Tensor
_Pages: TypeAlias = Sequence[torch.Tensor | Sequence[torch.Tensor]]
_Extra: TypeAlias = bytes | Mapping[int, bytes]

_numbers = count()


@dataclass(frozen=True)
class Quota:
    """What one tenant may take of a store. Each is bytes, or text such as "8GiB"."""

    pool: int | str | None = None
    """Of the host pool. Beyond it the tenant's own least recently used chunks make room."""
    rate: int | str | None = None
    """Of KV a second, in saves and loads together. Beyond it the tenant's transfers wait."""


class KVStore:
    """A pool of host memory for the KV cache of one device, with an optional disk and remote tier
    below it. Any thread may call any method.

    A fault in a lower tier costs only misses. It is counted in `stats`, and logged to the logger
    "tokenferry" by the next call.

    Args:
        pages: One entry a layer: a tensor, or a tuple of tensors, with pages along dimension 0 and
            any strides.
        model: Names the weights, such as "name@revision".
        shard: (index, count) of this rank's part of the KV. KV that ranks replicate is (0, 1).
        page_tokens: Tokens in a page.
        chunk_tokens: Tokens in a chunk, the unit that is saved and found. A multiple of the former.
        capacity: The size of the pool: bytes, or text such as "64GiB". It is allocated at once.
        pack: Packs BF16 without loss, so that more fits the pool and fewer bytes cross the link.
        seal: Encrypts and authenticates each record on the device.
        disk: A folder that keeps all that is saved, across restarts. One store uses it at a time.
        disk_capacity: The most that the folder takes. By default half of the free space.
        remote: The URL of a Valkey or Redis server, or of one node of a cluster.
        key_file: From `tokenferry keygen`. Without one the keys are random, and die with the store,
            so a sealed disk or remote tier needs one.
        quotas: By tenant. Other tenants have no limit.
        backend: "native" is for the CPU and CUDA. "torch" drives any device through PyTorch, and
            packs and seals on the host. "auto" is "native" where that can run.
    """

    def __init__(
        self,
        pages: _Pages,
        *,
        model: str,
        shard: tuple[int, int] = (0, 1),
        page_tokens: int = 16,
        chunk_tokens: int = 256,
        capacity: int | str = "4GiB",
        pack: bool = True,
        seal: bool = True,
        disk: str | os.PathLike[str] | None = None,
        disk_capacity: int | str | None = None,
        remote: str | None = None,
        key_file: str | os.PathLike[str] | None = None,
        quotas: Mapping[str, Quota] | None = None,
        backend: str = "auto",
    ) -> None:
        operation = "KVStore"
        observe_if_asked()
        if not isinstance(shard, tuple | list) or len(shard) != 2:
            raise InvalidArgument(f"KVStore: shard must be (index, count), got {shard!r}")
        options = _native.KVStoreOptions()
        options.model = utf8(operation, "model", model).decode()
        options.shard_index, options.shard_count = (integer(operation, "shard", n) for n in shard)
        options.page_tokens = integer(operation, "page_tokens", page_tokens)
        options.chunk_tokens = integer(operation, "chunk_tokens", chunk_tokens)
        options.capacity = size(operation, "capacity", capacity)
        options.pack = typed(operation, "pack", pack, bool)
        options.seal = typed(operation, "seal", seal, bool)
        if key_file is not None:
            options.set_key_file(path(operation, "key_file", key_file))
        if disk is not None:
            options.set_disk(path(operation, "disk", disk))
        if disk_capacity is not None:
            options.disk_capacity = size(operation, "disk_capacity", disk_capacity)
        if quotas is not None:
            _set_quotas(options, quotas)
        layers = _layers(operation, pages)
        device = next((t.device for layer in layers for t in layer), torch.device("cpu"))
        self._backend = choose_backend(operation, backend, device)
        self._tiered = disk is not None or remote is not None
        self._remote = None if remote is None else _connect(remote, options)
        self._crew = Crew(device, self._tiered) if self._backend == "torch" else None
        try:
            if self._crew is not None:
                options.set_porters(self._crew.native)
            self._native = _native.KVStore(self._described(operation, layers), options)
        except BaseException:
            if self._crew is not None:
                self._crew.close()
            raise
        if self._remote is not None:
            try:
                self._remote.start()
            except BaseException:
                _close(self._native, self._remote, self._crew)
                raise
        if self._tiered or self._crew is not None:
            # A store that is dropped, or still open at exit, finishes its writes first.
            # Unlike weakref's, this also runs in a forked worker, and never for a parent's store.
            Finalize(self, _close_dropped, (self._native, self._remote, self._crew), exitpriority=1)
        observer.stores[self] = next(_numbers)
        self._log()

    @property
    def backend(self) -> str:
        """The back end in use: "native" or "torch"."""
        return self._backend

    def save(
        self,
        tokens: _Integers,
        page_ids: _Integers,
        *,
        tenant: str = "default",
        extra: _Extra = b"",
    ) -> Transfer:
        """Saves the whole chunks that the store lacks, behind the work on the current stream.

        If the pool cannot hold them all, it keeps a prefix that fits. The lower tiers take all, in
        the background.

        Args:
            tokens: The sequence from its start.
            page_ids: `page_ids[i]` holds the i-th page of `tokens`.
            tenant: Tenants never find each other's chunks.
            extra: What else decides the KV: bytes (an adapter), or {token position: bytes} for what
                starts partway (an image).
        """
        self._log()
        return Transfer(
            self._native.save(
                integers("save", "tokens", tokens),
                integers("save", "page_ids", page_ids),
                utf8("save", "tenant", tenant),
                _positioned("save", extra),
                self._ready(),
            ),
            self._crew,
        )

    def lookup(self, tokens: _Integers, *, tenant: str = "default", extra: _Extra = b"") -> Hit:
        """Finds and leases the longest cached prefix of `tokens`. Arguments are as in `save`.

        With a remote tier it waits for the server, up to that tier's timeout.
        """
        found = self._native.lookup(
            integers("lookup", "tokens", tokens),
            utf8("lookup", "tenant", tenant),
            _positioned("lookup", extra),
        )
        self._log()
        return Hit(found)

    def load(
        self, hit: Hit, page_ids: _Integers, *, start: int = 0, stop: int | None = None
    ) -> Transfer:
        """Restores a hit layer by layer, behind the work on the current stream.

        Args:
            hit: From this store's `lookup`. It may be released as soon as this returns.
            page_ids: As in `save`. Only those from `start` to `stop` are read.
            start: A token position on a page bound.
            stop: Likewise. None is the end of the hit.
        """
        return Transfer(
            self._native.load(
                typed("load", "hit", hit, Hit)._native,
                integers("load", "page_ids", page_ids),
                integer("load", "start", start),
                None if stop is None else integer("load", "stop", stop),
                self._ready(),
            ),
            self._crew,
        )

    def flush(self) -> bool:
        """Waits for every save so far, raises if one has failed, and makes them durable in the
        lower tiers. False if a tier has failed to take a chunk since the last call."""
        whole = self._native.flush()
        self._log()
        return whole

    def rebind(self, pages: _Pages) -> None:
        """Waits for all transfers, then uses other pages of the same layout on the same device."""
        self._native.rebind(self._described("rebind", _layers("rebind", pages)))

    def reset(self) -> None:
        """Waits for all transfers, then forgets everything, on disk too. Earlier hits cannot be
        loaded. A remote tier keeps its values for others; this store no longer shares any."""
        self._native.reset()

    def stats(self) -> dict[str, int]:
        """`pool_bytes`, the `raw_bytes` of KV in the pool and the `stored_bytes` that it takes,
        `staging_bytes` of device memory, `chunks`, `leased_chunks`, `pinned` (0 or 1), and since
        creation or `reset`: `saved_chunks`, `skipped_chunks` (no room), `evicted_chunks`,
        `lookup_tokens` and `hit_tokens`.

        A lower tier adds, behind `disk_` or `remote_`: `written_chunks`, `unwritten_chunks`,
        `loaded_chunks` and `errors`; the disk also `chunks`, `bytes` and `evicted_chunks`."""
        self._log()
        stats = self._native.stats()
        if self._crew is not None and self._crew.link.pool_is_pinned:
            stats["pinned"] = 1
        return stats

    def close(self) -> None:
        """Waits for all transfers, flushes and frees the pool."""
        _close(self._native, self._remote, self._crew)

    def _described(
        self, operation: str, layers: list[list[torch.Tensor]]
    ) -> Sequence[Sequence[object]]:
        return layers if self._crew is None else self._crew.describe(operation, layers)

    def _ready(self) -> object:
        return None if self._crew is None else self._crew.link.mark()

    def _log(self) -> None:
        if self._tiered:
            _log_faults(self._native)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _set_quotas(options: _native.KVStoreOptions, quotas: Mapping[str, Quota]) -> None:
    if not isinstance(quotas, Mapping):
        raise InvalidArgument(f"KVStore: quotas must be a dict, got {type(quotas).__name__}")
    for tenant, given in quotas.items():
        quota = typed("KVStore", "each of quotas", given, Quota)
        pool, rate = (
            None if value is None else size("KVStore", f"a quota's {name}", value)
            for name, value in (("pool", quota.pool), ("rate", quota.rate))
        )
        options.set_quota(utf8("KVStore", "a tenant in quotas", tenant), pool, rate)


def _connect(url: str, options: _native.KVStoreOptions) -> "Remote":
    from tokenferry._remote import Remote  # Its client is optional.

    try:
        remote = Remote(typed("KVStore", "remote", url, str), options.seal)
    except AccessDenied:
        _native.audit_refusal("KVStore", "the remote tier's password or certificate")
        raise
    options.remote = remote.queue
    return remote


def _log_faults(store: _native.KVStore) -> None:
    for line in store.take_warnings():
        logging.getLogger("tokenferry").warning("%s", line.decode(errors="replace"))


def _close(store: _native.KVStore, remote: "Remote | None", crew: Crew | None) -> None:
    try:
        store.close()
    finally:
        _log_faults(store)
        if remote is not None:
            remote.close()
        if crew is not None:
            crew.close()


def _close_dropped(store: _native.KVStore, remote: "Remote | None", crew: Crew | None) -> None:
    if crew is not None and crew.is_calling():
        # The collector runs on any thread, and this one would wait for itself.
        threading.Thread(target=_close, args=(store, remote, crew), daemon=False).start()
    else:
        _close(store, remote, crew)


def _layers(operation: str, pages: _Pages) -> list[list[torch.Tensor]]:
    if not isinstance(pages, Sequence) or isinstance(pages, str | bytes):
        raise InvalidArgument(
            f"{operation}: pages must be a list with one entry a layer, got {type(pages).__name__}"
        )
    return [
        [
            # An alias keeps the memory alive even if the caller points its own tensor elsewhere.
            typed(operation, f"pages[{index}]", tensor, torch.Tensor).detach()
            for tensor in (layer if isinstance(layer, tuple | list) else [layer])
        ]
        for index, layer in enumerate(pages)
    ]


def _positioned(operation: str, extra: _Extra) -> dict[int, bytes]:
    return {
        integer(operation, "a position in extra", position): typed(operation, "extra", value, bytes)
        for position, value in (extra if isinstance(extra, Mapping) else {0: extra}).items()
    }
