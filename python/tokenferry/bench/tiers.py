"""Restores from the disk and the remote tier, beside plain reads of as many bytes."""

import mmap
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tokenferry import _native
from tokenferry.bench.cache import CHUNK_TOKENS, POOL_SLACK, QWEN, Cache
from tokenferry.bench.sample import Sample
from tokenferry.bench.timing import Stage, Timing, require_memory
from tokenferry.errors import Error, InvalidArgument
from tokenferry.kv import KVStore

_BLOCK = 2**20
_NAMES = "tokenferry:*"


@dataclass(frozen=True)
class Case:
    """`rate_over_floor` is the tier's restore over the rate that it is held against."""

    bytes: int
    stored_bytes: int
    timings: dict[str, Timing]
    rate_over_floor: float


class _Cold:
    """A restore by a store that has just started, so that its pool holds nothing."""

    def __init__(self, cache: Cache, options: dict[str, Any]) -> None:
        capacity = int(cache.bytes * POOL_SLACK) + 2**20
        self._cache = cache
        self._open = partial(KVStore, cache.pages, capacity=capacity, **options)
        self.store = self._open()

    def restart(self) -> None:
        self.store.close()
        self.store = self._open()

    def __call__(self) -> None:
        with self.store.lookup(self._cache.sequence) as hit:
            if hit.tokens != self._cache.tokens:
                raise Error("bench tiers: the tier has lost chunks; is it large enough?")
            self.store.load(hit, self._cache.ids).wait()


class _ColdStage(Stage):
    def once(self, candidate: Callable[[], object]) -> float:
        if isinstance(candidate, _Cold):
            candidate.restart()
        return super().once(candidate)


def make_cache(size: int, sample: Sample, device: torch.device) -> Cache:
    tokens = -(-size // (QWEN.token_bytes * CHUNK_TOKENS)) * CHUNK_TOKENS
    require_memory(device, tokens * QWEN.token_bytes, 3 * tokens * QWEN.token_bytes)
    return Cache(QWEN, tokens, sample, device)


@contextmanager
def _filled(cache: Cache, **tier: Any) -> Iterator[_Cold]:
    """Its keys are new, so it meets nothing that the tier holds already."""
    with tempfile.TemporaryDirectory() as folder:
        key_file = Path(folder) / "keys"
        _native.generate_key_file(os.fsencode(key_file))
        cold = _Cold(cache, {"model": "bench", "key_file": key_file, **tier})
        try:
            cache.save_to(cold.store)
            if not cold.store.flush():
                raise Error("bench tiers: the tier did not take every chunk")
            cold.restart()
            cache.clear()
            cold()
            cache.check("the tier")
            yield cold
        finally:
            cold.store.close()


def _pool_restore(cache: Cache, stack: ExitStack) -> Callable[[], object]:
    store = stack.enter_context(cache.open_store(sealed=True))
    cache.save_to(store)
    return lambda: store.load(store.lookup(cache.sequence), cache.ids).wait()


def measure_disk(cache: Cache, parent: Path, seconds: float) -> Case:
    """The floor is the slower of a restore from the pool and the faster of two plain reads."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
        cold = stack.enter_context(_filled(cache, disk=folder))
        stored = cold.store.stats()["stored_bytes"]
        files = sorted(folder.glob("tokenferry-data-*"))
        candidates: dict[str, Callable[[], object]] = {
            "read": partial(_read, files, 0),
            "direct_read": partial(_read, files, os.O_DIRECT),
            "pool_restore": _pool_restore(cache, stack),
            "disk_restore": cold,
        }
        timings = _ColdStage(cache.device).compare(candidates, seconds)
    read = min(timings["read"].median, timings["direct_read"].median)
    floor = max(read, timings["pool_restore"].median)
    return Case(cache.bytes, stored, timings, floor / timings["disk_restore"].median)


def _read(files: list[Path], flags: int) -> None:
    with mmap.mmap(-1, 8 * _BLOCK) as buffer:
        for path in files:
            with os.fdopen(os.open(path, os.O_RDONLY | flags), "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                while file.readinto(buffer):
                    pass


def measure_remote(cache: Cache, url: str, seconds: float) -> Case:
    """The floor is the faster of one thread and four that get values of a megabyte. They have the
    tier's own settings, which are faster than the client's defaults. It deletes what it wrote."""
    from tokenferry._remote import Remote

    with ExitStack() as stack:
        remote = Remote(url)
        stack.callback(remote.close)
        try:
            client = remote.client()
        except Exception as error:
            raise Error(f"bench tiers: {error}") from None
        if next(client.scan_iter(_NAMES, count=1000), None) is not None:
            raise InvalidArgument(
                "bench tiers: --remote holds a cache, which this would displace; name an empty one"
            )
        stack.callback(lambda: [client.unlink(name) for name in client.scan_iter(_NAMES, 1000)])
        cold = stack.enter_context(_filled(cache, remote=url))
        stored = cold.store.stats()["stored_bytes"]
        names = [f"tokenferry:bench:{index}" for index in range(-(-stored // _BLOCK))]
        for index, name in enumerate(names):
            client.set(name, secrets.token_bytes(min(_BLOCK, stored - index * _BLOCK)))
        pool_restore = _pool_restore(cache, stack)
        threads = stack.enter_context(ThreadPoolExecutor(4))

        def get(name: str) -> None:
            client.get(name)

        candidates: dict[str, Callable[[], object]] = {
            "client": lambda: list(map(get, names)),
            "client_4_threads": lambda: list(threads.map(get, names)),
            "pool_restore": pool_restore,
            "remote_restore": cold,
        }
        timings = _ColdStage(cache.device).compare(candidates, seconds)
    floor = min(timings["client"].median, timings["client_4_threads"].median)
    return Case(cache.bytes, stored, timings, floor / timings["remote_restore"].median)


def measure_opening(chunks: int, parent: Path) -> dict[str, Timing]:
    """A chunk here is one record, the worst case: the index has an entry for each chunk."""
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        pages = [torch.zeros(128, 16, dtype=torch.uint8)]
        options: dict[str, Any] = {"model": "bench", "seal": False, "capacity": "1MiB"}
        open_store = partial(KVStore, pages, page_tokens=1, chunk_tokens=1, disk=folder, **options)
        with open_store() as store:
            for first in range(0, chunks, 128):
                tokens = np.arange(first, min(chunks, first + 128))
                store.save(tokens, range(128))
        stage, index = Stage(torch.device("cpu")), [Path(folder) / "tokenferry-index"]
        stores: list[KVStore] = []
        reads, opens = [], []
        for _ in range(5):
            reads.append(stage.once(partial(_read, index, 0)))
            _forget(index[0])
            opens.append(stage.once(lambda: stores.append(open_store())))
            with stores.pop() as store:
                if (held := store.stats()["disk_chunks"]) != chunks:
                    raise Error(f"bench tiers: the disk holds {held} of {chunks} chunks")
    return {"read_index": Timing.of(reads), "open": Timing.of(opens)}


def _forget(path: Path) -> None:
    """Drops a file from the page cache."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
