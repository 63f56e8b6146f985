"""Keeps KV cache in host memory, on disk and on a server, and restores it layer by layer."""

import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import count
from multiprocessing.util import Finalize
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from tokenferry import _native
from tokenferry._arguments import integer, path, size, typed, utf8
from tokenferry._backends import choose_backend
from tokenferry._closing import Closing
from tokenferry._observe import registry
from tokenferry._observe.environment import observe_if_asked
from tokenferry.errors import AccessDenied, InvalidArgument
from tokenferry.kv._groups import LayerGroup, add_groups, ids_by_group
from tokenferry.kv._pages import Layers, PageBinding, Snapshot
from tokenferry.kv._quotas import Quota, set_quotas
from tokenferry.kv._sequences import integers
from tokenferry.kv._teardown import close_dropped, close_store, log_faults
from tokenferry.kv._torch.backend import TorchBackend
from tokenferry.kv._transfer import Hit, Transfer

if TYPE_CHECKING:
    from tokenferry._remote import Remote

_Integers: TypeAlias = Sequence[int] | NDArray[np.integer] | torch.Tensor
_Pages: TypeAlias = Sequence[torch.Tensor | Sequence[torch.Tensor]]
_Extra: TypeAlias = bytes | Mapping[int, bytes]

_numbers = count()


class KVStore(Closing):
    """A pool of host memory for the KV cache of one device, with an optional disk and remote tier
    below it. Any thread may call any method.

    A fault in a lower tier costs only misses. It is counted in `stats`, and logged to the logger
    "tokenferry" by the next call. Ctrl-C ends any wait, and the transfers go on.

    Args:
        pages: One entry a layer: a tensor, or a tuple of tensors, with pages along dimension 0 and
            any strides. If one gets new memory between transfers, the store follows it.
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
        short_loads_pass: A short load runs beside much longer ones that were started before it,
            and not behind them. Loads that are under way together must then share no page.
        groups: For a model with windowed or recurrent layers. `save` and `load` then take a list of
            page ids for each group.
        cache: The socket of `tokenferry cache serve`, whose pool and tiers the store then shares
            with others. `capacity` is not used, and a sealed store needs `key_file`. While no
            server answers, lookups miss and saves are skipped.
    """

    _moves_kv = True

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
        short_loads_pass: bool = False,
        groups: Sequence[LayerGroup] | None = None,
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        operation = "KVStore"
        if self._moves_kv:  # Or a scheduler would compete for its worker's audit log.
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
        options.short_loads_pass = typed(operation, "short_loads_pass", short_loads_pass, bool)
        if key_file is not None:
            options.set_key_file(path(operation, "key_file", key_file))
        if disk is not None:
            options.set_disk(path(operation, "disk", disk))
        if cache is not None:
            cache = os.fsdecode(path(operation, "cache", cache))
            options.set_cache(os.fsencode(cache))
        options.moves_kv = self._moves_kv
        if disk_capacity is not None:
            options.disk_capacity = size(operation, "disk_capacity", disk_capacity)
        if quotas is not None:
            set_quotas(options, quotas)
        self._grouped = groups is not None
        if groups is not None:
            add_groups(options, groups)
        snapshot = Snapshot(operation, pages)
        layers = snapshot.aliases
        device = next((t.device for layer in layers for t in layer), torch.device("cpu"))
        self._backend = choose_backend(operation, backend, device)
        self._tiered = disk is not None or remote is not None or cache is not None
        if cache is not None and remote is not None:  # Before it connects.
            raise InvalidArgument(
                "KVStore: a store with cache has no tiers of its own; give disk and remote to the"
                " server"
            )
        self._remote = None if remote is None else _connect(remote, options)
        movers = 2 + self._tiered + short_loads_pass
        self._driver = TorchBackend(device, movers) if self._backend == "torch" else None
        describe = _as_they_are if self._driver is None else self._driver.describe
        try:
            if self._driver is not None:
                options.workers = self._driver.native
            self._native = _native.KVStore(describe(operation, layers), options)
            self._pages = PageBinding(self._native, snapshot, describe)
        except BaseException:
            if self._driver is not None:
                self._driver.close()
            raise
        if self._remote is not None:
            try:
                self._remote.start()
            except BaseException:
                close_store(self._native, self._pages, self._remote, self._driver)
                raise
        if self._tiered or self._driver is not None:
            # A store that is dropped, or still open at exit, finishes its writes first.
            # Unlike weakref's, this also runs in a forked worker, and never for a parent's store.
            parts = (self._native, self._pages, self._remote, self._driver)
            Finalize(self, close_dropped, parts, exitpriority=1)
        # With `cache`, all that decides the chunks' keys and formats.
        self._identity = (
            {"model": model, "shard": tuple(shard), "seal": seal, "pack": pack, "cache": cache}
            | {"page_tokens": page_tokens, "chunk_tokens": chunk_tokens, "groups": deepcopy(groups)}
            | {"key_file": None if key_file is None else Path(os.fsdecode(key_file)).absolute()},
            [[(tensor.dtype, tuple(tensor.shape[1:])) for tensor in layer] for layer in layers],
        )
        if self._moves_kv:
            registry.stores[self] = next(_numbers)
        self._log()

    @property
    def backend(self) -> str:
        """The back end in use: "native" or "torch"."""
        return self._backend

    def save(
        self,
        tokens: _Integers,
        page_ids: _Integers | Sequence[_Integers],
        *,
        tenant: str = "default",
        extra: _Extra = b"",
    ) -> Transfer:
        """Saves the whole chunks that the store lacks, behind the work on the current stream.

        If the pool cannot hold them all, it keeps a prefix that fits. The lower tiers take all, in
        the background; a save that the pool cannot hold ends once they have it.

        Args:
            tokens: The sequence from its start.
            page_ids: `page_ids[i]` holds the i-th page of `tokens`. With groups, such a list for
                each; in a window or state group, -1 is a page that the caller does not have.
            tenant: Tenants never find each other's chunks.
            extra: What else decides the KV: bytes (an adapter), or {token position: bytes} for what
                starts partway (an image).
        """
        self._log()
        return Transfer(
            self._native.save(
                integers("save", "tokens", tokens),
                ids_by_group("save", page_ids, self._grouped),
                utf8("save", "tenant", tenant),
                _positioned("save", extra),
                self._ready("save"),
            ),
            self._pages,
            self._driver,
            loads=False,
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

    def pin(
        self, tokens: _Integers, seconds: float, *, tenant: str = "default", extra: _Extra = b""
    ) -> int:
        """Keeps the prefix of `tokens` that the pool holds from eviction for `seconds`, at most
        3600, and returns the tokens pinned. Other arguments are as in `save`.

        Wait for the save first. Pins take at most half of the pool, so it may pin less, or nothing.
        With `cache`, a pin outlives this store.
        """
        if isinstance(seconds, bool) or not isinstance(seconds, Real):
            raise InvalidArgument(f"pin: seconds must be a number, got {type(seconds).__name__}")
        pinned = self._native.pin(
            integers("pin", "tokens", tokens),
            float(min(max(seconds, -1e300), 1e300)),
            utf8("pin", "tenant", tenant),
            _positioned("pin", extra),
        )
        self._log()
        return pinned

    def load(
        self,
        hit: Hit,
        page_ids: _Integers | Sequence[_Integers],
        *,
        start: int | Sequence[int] = 0,
        stop: int | None = None,
    ) -> Transfer:
        """Restores a hit layer by layer, behind the work on the current stream.

        Args:
            hit: From this store's `lookup`. It may be released as soon as this returns.
            page_ids: As in `save`. Only those from `start` to `stop` are read, and of a window or
                state group only those that a restore at `stop` needs.
            start: A token position on a page bound. With groups, it may be a list of one for each.
            stop: One such position. None is the end of the hit. With a window or state, one of
                `hit.stops`.
        """
        listed = start if self._grouped and isinstance(start, list | tuple) else []
        starts = [integer("load", "start", position) for position in listed]
        return Transfer(
            self._native.load(
                typed("load", "hit", hit, Hit)._native,
                ids_by_group("load", page_ids, self._grouped),
                min(starts) if starts else integer("load", "start", start),
                None if stop is None else integer("load", "stop", stop),
                self._ready("load"),
                starts,
            ),
            self._pages,
            self._driver,
            loads=True,
        )

    def flush(self) -> bool:
        """Waits for every save so far, whatever its tenant's rate, raises if one has failed, and
        makes them durable in the lower tiers. False if a tier has lost a chunk, or failed to take
        one, since the last call."""
        self._pages.stop_if_moved()
        whole = self._native.flush()
        self._log()
        return whole

    def rebind(self, pages: _Pages) -> None:
        """Waits for all transfers, then uses other pages of the same layout on the same device."""
        self._pages.rebind(pages)

    def reset(self) -> None:
        """Waits for all transfers, then forgets everything, on disk too. Earlier hits cannot be
        loaded. A remote tier or a cache server keeps its chunks for others; this store no longer
        shares any.

        It also reads `key_file` again, so a tenant that is revoked there is refused from then on.
        """
        self._pages.stop_if_moved()
        try:
            self._native.reset()
        finally:
            log_faults(self._native)

    def drop(self, tenant: str, *, unattributed: bool = False) -> dict[str, int]:
        """Waits for all transfers, then erases a tenant's KV in the pool and the lower tiers. The
        tenant needs no keys. Returns the `pool_chunks` and `pool_bytes` erased, and the same for
        `disk` and `remote`. Raises `Error` if any of that KV may stay.

        Args:
            tenant: Its earlier hits cannot be loaded, and its pins end.
            unattributed: Also erases all chunks that release 0.1.0 stored, which name no tenant.
        """
        self._pages.stop_if_moved()
        try:
            return self._native.drop(
                utf8("drop", "tenant", tenant), typed("drop", "unattributed", unattributed, bool)
            )
        finally:
            self._log()

    def stats(self) -> dict[str, int]:
        """`pool_bytes`, the `raw_bytes` of KV in the pool and the `stored_bytes` that it takes,
        `staging_bytes` of device memory, `chunks`, `leased_chunks`, `pinned` (0 or 1), and since
        creation or `reset`: `saved_chunks`, `skipped_chunks` (no room), `evicted_chunks`,
        `lookup_tokens` and `hit_tokens`.

        A lower tier adds, behind `disk_` or `remote_`: `written_chunks`, `unwritten_chunks`,
        `loaded_chunks` and `errors`; the disk also `chunks`, `bytes`, `capacity_bytes` and
        `evicted_chunks`.

        With `cache`, the figures of the pool and the tiers are the whole server's, and `connected`
        (0 or 1) says whether it answers."""
        self._log()
        stats = self._native.stats()
        if self._driver is not None and self._driver.link.pool_is_pinned:
            stats["pinned"] = stats.get("connected", 1)
        return stats

    def close(self) -> None:
        """Waits for all transfers, flushes and frees the pool."""
        close_store(self._native, self._pages, self._remote, self._driver)

    def _ready(self, operation: str) -> object:
        """Prepares for a transfer. The torch back end gets the event behind which it starts."""
        if self._driver is not None:
            self._driver.link.refuse_capture(operation)
        self._pages.follow(operation)
        return None if self._driver is None else self._driver.link.mark()

    def _log(self) -> None:
        if self._tiered:
            log_faults(self._native)


def _connect(url: str, options: _native.KVStoreOptions) -> "Remote":
    from tokenferry._remote import Remote  # Its client is optional.

    try:
        remote = Remote(typed("KVStore", "remote", url, str), options.seal)
    except AccessDenied:
        _native.audit_refusal("KVStore", "the remote tier's password or certificate")
        raise
    options.remote = remote.queue
    return remote


def _as_they_are(operation: str, layers: Layers) -> Sequence[Sequence[object]]:
    return layers


def _positioned(operation: str, extra: _Extra) -> dict[int, bytes]:
    return {
        integer(operation, "a position in extra", position): typed(operation, "extra", value, bytes)
        for position, value in (extra if isinstance(extra, Mapping) else {0: extra}).items()
    }
