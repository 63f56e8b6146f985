"""Restore, save and lookup, beside their floors and a plain PyTorch restore."""

import array
import hashlib
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from tokenferry import _native
from tokenferry.bench import contention, floor, openssl
from tokenferry.bench.cache import (
    CHUNK_TOKENS,
    MLA,
    PAGE_TOKENS,
    QWEN,
    Cache,
    require_all_saved,
    words,
)
from tokenferry.bench.sample import Sample
from tokenferry.bench.timing import Stage, Timing, require_memory
from tokenferry.errors import Error
from tokenferry.kv import KVStore

LOOKUP_TOKENS = 2**20
SHAPES = {"qwen2.5-7b": QWEN, "mla-576": MLA}

# Each figure is the rate of the first candidate over that of the second, where both ran.
RATIOS = {
    "restore_over_copy": ("restore", "copy"),
    "sealed_restore_over_copy": ("sealed_restore", "copy"),
    "sealed_save_over_copy_to_host": ("sealed_save", "copy_to_host"),
    "sealed_restore_over_openssl": ("sealed_restore", "openssl_decrypt"),
}


@dataclass(frozen=True)
class Case:
    """`stored_bytes` and `staging_bytes` are those of the packed and sealed store."""

    shape: str
    tokens: int
    bytes: int
    stored_bytes: int
    staging_bytes: int
    timings: dict[str, Timing]
    products: contention.Contention | None

    def ratios(self) -> dict[str, float]:
        ratios = {"raw_over_stored": self.bytes / self.stored_bytes}
        for name, (ours, baseline) in RATIOS.items():
            if baseline in self.timings:
                ratios[name] = self.timings[baseline].median / self.timings[ours].median
        return ratios | (self.products.ratios() if self.products else {})


def measure_transfers(
    name: str, size: int, sample: Sample, device: torch.device, seconds: float, backend: str
) -> Case:
    """Moves at least `size` bytes of BF16 KV between each store's pool and shuffled pages."""
    shape, on_gpu = SHAPES[name], device.type != "cpu"
    tokens = -(-size // (shape.token_bytes * CHUNK_TOKENS)) * CHUNK_TOKENS
    size = tokens * shape.token_bytes
    # The host holds two pools of two sequences, and PyTorch's copy, which pinning may double.
    # The floors take one more on a GPU, and four on the CPU.
    require_memory(device, int(2.2 * size) + 2**30 * on_gpu, int((6.4 if on_gpu else 8.4) * size))

    cache = Cache(shape, tokens, sample, device)
    host = torch.empty(
        (len(cache.tensors), *cache.tensors[0].shape), dtype=torch.bfloat16, pin_memory=on_gpu
    )
    for kept, content in zip(host, cache.contents(), strict=True):
        kept.copy_(content)
    tenants = map(str, itertools.count())

    def restore(store: KVStore) -> None:
        with store.lookup(cache.sequence) as hit:
            store.load(hit, cache.ids).wait()

    order = cache.device_ids.argsort()  # PyTorch's gather is faster than its scatter.

    def pytorch_restore() -> None:
        for kept, tensor in zip(host, cache.tensors, strict=True):
            arrived = words(kept.to(device, non_blocking=True))
            torch.index_select(arrived, 0, order, out=words(tensor))

    def save(store: KVStore) -> None:
        store.save(cache.sequence, cache.ids, tenant=next(tenants)).wait()

    with ExitStack() as stack:
        # Room for two sequences: the one that is restored, and the one that the last save brought.
        plain = stack.enter_context(cache.open_store(sealed=False, sequences=2, backend=backend))
        sealed = stack.enter_context(cache.open_store(sealed=True, sequences=2, backend=backend))
        for label, store in (("the plain store", plain), ("the sealed store", sealed)):
            cache.save_to(store)
            stack.enter_context(store.lookup(cache.sequence))
            cache.clear()
            restore(store)
            cache.check(label)
        stored = sealed.stats()["stored_bytes"]

        candidates = _floors(host, device)
        candidates |= {
            "restore": partial(restore, plain),
            "sealed_restore": partial(restore, sealed),
            "pytorch_restore": pytorch_restore,
            "save": partial(save, plain),
            "sealed_save": partial(save, sealed),
        }
        timings = Stage(device).compare(candidates, seconds)
        for store in (plain, sealed):
            require_all_saved(store)  # A save that skips chunks would look fast.
        products = None
        if device.type in ("cpu", "cuda"):
            products = contention.measure(
                candidates["sealed_restore"], candidates["copy"], device, seconds
            )
        return Case(name, tokens, size, stored, sealed.stats()["staging_bytes"], timings, products)


def _floors(host: torch.Tensor, device: torch.device) -> dict[str, Callable[[], object]]:
    if device.type == "cpu":
        return {
            "copy": floor.memory_copy(host.nbytes, device, _native.threads()),
            "openssl_decrypt": openssl.decryption(host.nbytes, _native.threads()),
        }
    plain = host.to(device)
    return {
        "copy": lambda: plain.copy_(host, non_blocking=True),
        "copy_to_host": lambda: host.copy_(plain, non_blocking=True),
    }


def measure_lookup(seconds: float) -> dict[str, Timing]:
    """A hit on 1M tokens in each form, beside SHA-256 over them as int32."""
    narrow = np.random.default_rng(0).integers(150_000, size=LOOKUP_TOKENS, dtype=np.int32)
    wide, listed = torch.from_numpy(narrow).long(), narrow.tolist()
    pages = [torch.zeros(LOOKUP_TOKENS // PAGE_TOKENS, PAGE_TOKENS, dtype=torch.uint8)]
    with KVStore(pages, model="lookup", capacity="32MiB") as store:
        store.save(narrow, torch.arange(len(pages[0]))).wait()
        if store.lookup(listed).tokens != LOOKUP_TOKENS:
            raise Error("bench kv: the lookup missed tokens that were saved")
        candidates: dict[str, Callable[[], object]] = {
            "sha256": lambda: hashlib.sha256(narrow.data).digest(),
            "lookup_int32": lambda: store.lookup(narrow).release(),
            "lookup_int64": lambda: store.lookup(wide).release(),
            "lookup_list": lambda: store.lookup(listed).release(),
            "sha256_of_list": lambda: hashlib.sha256(array.array("i", listed)).digest(),
        }
        return Stage(torch.device("cpu")).compare(candidates, min(seconds, 1))
