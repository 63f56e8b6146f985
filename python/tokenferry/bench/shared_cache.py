"""Restores and looks up through a cache server, beside a store with a pool of its own."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from tokenferry import _native
from tokenferry.bench.cache import CHUNK_TOKENS, POOL_SLACK, QWEN, Cache, Shape
from tokenferry.bench.sample import Sample
from tokenferry.bench.timing import Stage, Timing, require_memory
from tokenferry.errors import Error
from tokenferry.kv import KVStore

LOOKUP_TOKENS = 32_768


@dataclass(frozen=True)
class Case:
    bytes: int
    own: Timing
    server: Timing


@contextmanager
def stores_for(cache: Cache, sealed: bool) -> Iterator[dict[str, KVStore]]:
    """A store with its own pool and one of a new server. Both hold all of `cache`."""
    # One save may take half of a server's pool.
    capacity = 2 * (int(cache.bytes * POOL_SLACK) + 2**22)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _native.generate_key_file(os.fsencode(folder / "keys"))
        command = [sys.executable, "-m", "tokenferry", "cache", "serve"]
        command += ["--socket", str(folder / "socket"), "--capacity", str(capacity)]
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(server.terminate)
        if server.stdout is None or not server.stdout.readline():
            raise Error("bench cache: the server did not start")
        open_store = partial(
            KVStore, cache.pages, model="bench", pack=sealed, seal=sealed, key_file=folder / "keys"
        )
        stores = {
            "own": stack.enter_context(open_store(capacity=capacity // 2)),
            "server": stack.enter_context(open_store(cache=folder / "socket")),
        }
        for store in stores.values():
            cache.save_to(store)
        yield stores


def restore(cache: Cache, store: KVStore) -> None:
    with store.lookup(cache.sequence) as hit:
        store.load(hit, cache.ids, stop=cache.tokens).wait()


def measure_restores(
    size: int, sample: Sample, device: torch.device, seconds: float
) -> dict[str, Case]:
    tokens = max(1, size // QWEN.token_bytes // CHUNK_TOKENS) * CHUNK_TOKENS
    size = tokens * QWEN.token_bytes
    require_memory(device, size, int(3 * size * POOL_SLACK))
    cache, cases = Cache(QWEN, tokens, sample, device), {}
    for name, sealed in (("plain", False), ("packed and sealed", True)):
        with stores_for(cache, sealed) as stores:
            restores = {kind: partial(restore, cache, store) for kind, store in stores.items()}
            for kind, one in restores.items():
                cache.clear()
                one()
                cache.check(f"the {kind} pool")
            cases[name] = Case(size, **Stage(device).compare(restores, seconds))
    return cases


def measure_lookups(sample: Sample, seconds: float) -> Case:
    """A lookup's cost depends on the layers and the tokens, so the pages can be narrow."""
    device = torch.device("cpu")
    cache = Cache(Shape(QWEN.layers, 1, (16,)), LOOKUP_TOKENS, sample, device)

    def look_up(store: KVStore) -> None:
        with store.lookup(cache.sequence) as hit:
            if hit.tokens != LOOKUP_TOKENS:
                raise Error(f"bench cache: a lookup found only {hit.tokens} tokens")

    with stores_for(cache, sealed=True) as stores:
        lookups = {kind: partial(look_up, store) for kind, store in stores.items()}
        return Case(cache.bytes, **Stage(device).compare(lookups, seconds))
