"""Keeps KV cache in host memory, and restores it layer by layer."""

import os
from collections.abc import Mapping, Sequence
from typing import Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from tokenferry import _native
from tokenferry._arguments import integer, integers, size, typed, utf8
from tokenferry.errors import InvalidArgument

_Integers: TypeAlias = Sequence[int] | NDArray[np.integer] | torch.Tensor
_Pages: TypeAlias = Sequence[torch.Tensor | Sequence[torch.Tensor]]
_Extra: TypeAlias = bytes | Mapping[int, bytes]


class Hit:
    """A cached prefix, which cannot be evicted until it is released. Also a context manager."""

    def __init__(self, native: _native.Hit) -> None:
        self._native = native

    @property
    def tokens(self) -> int:
        """The length of the prefix, in whole chunks. 0 is a miss."""
        return self._native.tokens()

    def release(self) -> None:
        """Loads that have been started keep their chunks until they end."""
        self._native.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class Transfer:
    """A save or load in progress. Dropping it does not stop it.

    After `wait()`, `cancel()` or a true `done()`, the device has left the pages.
    """

    def __init__(self, native: _native.Transfer) -> None:
        self._native = native

    def wait_layer(self, layer: int) -> None:
        """The current stream waits for one layer; the host, only until that layer is queued."""
        self._native.wait_layer(integer("wait_layer", "layer", layer))

    def wait(self) -> None:
        """Blocks until the transfer has ended, and raises what went wrong in it.

        Only this raises `IntegrityError`, so call it before using what was computed from a load.
        """
        self._native.wait()

    def done(self) -> bool:
        """Whether `wait()` would return or raise at once."""
        return self._native.done()

    def cancel(self) -> None:
        """Stops early. A save that it stops stores nothing; a load leaves pages partly written."""
        self._native.cancel()


class KVStore:
    """A pool of host memory for the KV cache of one device. Any thread may call any method.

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
        key_file: From `tokenferry keygen`. Without one the keys are random, and die with the store.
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
        key_file: str | os.PathLike[str] | None = None,
    ) -> None:
        operation = "KVStore"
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
            if not isinstance(key_file, str | os.PathLike) or b"\0" in os.fsencode(key_file):
                raise InvalidArgument(
                    f"KVStore: key_file must be a path, got {type(key_file).__name__}"
                )
            options.set_key_file(os.fsencode(key_file))
        self._native = _native.KVStore(_layers(operation, pages), options)

    def save(
        self,
        tokens: _Integers,
        page_ids: _Integers,
        *,
        tenant: str = "default",
        extra: _Extra = b"",
    ) -> Transfer:
        """Saves the whole chunks that the store lacks, behind the work on the current stream.

        If the pool cannot hold them all, it keeps a prefix that fits.

        Args:
            tokens: The sequence from its start.
            page_ids: `page_ids[i]` holds the i-th page of `tokens`.
            tenant: Tenants never find each other's chunks.
            extra: What else decides the KV: bytes (an adapter), or {token position: bytes} for what
                starts partway (an image).
        """
        return Transfer(
            self._native.save(
                integers("save", "tokens", tokens),
                integers("save", "page_ids", page_ids),
                utf8("save", "tenant", tenant),
                _positioned("save", extra),
            )
        )

    def lookup(self, tokens: _Integers, *, tenant: str = "default", extra: _Extra = b"") -> Hit:
        """Finds and leases the longest cached prefix of `tokens`. Arguments are as in `save`."""
        return Hit(
            self._native.lookup(
                integers("lookup", "tokens", tokens),
                utf8("lookup", "tenant", tenant),
                _positioned("lookup", extra),
            )
        )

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
            )
        )

    def flush(self) -> None:
        """Waits for every save so far, and raises if one has failed."""
        self._native.flush()

    def rebind(self, pages: _Pages) -> None:
        """Waits for all transfers, then uses other pages of the same layout on the same device."""
        self._native.rebind(_layers("rebind", pages))

    def reset(self) -> None:
        """Waits for all transfers, then forgets everything. Earlier hits cannot be loaded."""
        self._native.reset()

    def stats(self) -> dict[str, int]:
        """`pool_bytes`, the `raw_bytes` of KV in the pool and the `stored_bytes` that it takes,
        `staging_bytes` of device memory, `chunks`, `leased_chunks`, `pinned` (0 or 1), and since
        creation or `reset`: `saved_chunks`, `skipped_chunks` (no room), `evicted_chunks`,
        `lookup_tokens` and `hit_tokens`."""
        return self._native.stats()

    def close(self) -> None:
        """Waits for all transfers and frees the pool."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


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
