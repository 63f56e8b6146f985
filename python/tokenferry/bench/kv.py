"""Restore, save and lookup, beside their floors and a plain PyTorch restore."""

import array
import hashlib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from tokenferry import _native
from tokenferry.bench import floor
from tokenferry.bench.timing import Stage, Timing, require_memory
from tokenferry.errors import Error
from tokenferry.kv import KVStore

PAGE_TOKENS = 16
CHUNK_TOKENS = 256
LOOKUP_TOKENS = 2**20


@dataclass(frozen=True)
class Shape:
    layers: int
    tensors: int
    token: tuple[int, ...]


SHAPES = {"qwen2.5-7b": Shape(28, 2, (4, 128)), "mla-576": Shape(61, 1, (576,))}


@dataclass(frozen=True)
class Case:
    shape: str
    tokens: int
    bytes: int
    timings: dict[str, Timing]


def measure_transfers(name: str, size: int, device: torch.device, seconds: float) -> Case:
    """Moves at least `size` bytes of BF16 KV between the pool and shuffled pages."""
    shape = SHAPES[name]
    token_bytes = shape.layers * shape.tensors * math.prod(shape.token) * 2
    tokens = -(-size // (token_bytes * CHUNK_TOKENS)) * CHUNK_TOKENS
    size, count = tokens * token_bytes, tokens // PAGE_TOKENS
    require_memory(device, 3 * size, int((4.1 if device.type == "cuda" else 3.1) * size))

    page = (PAGE_TOKENS, *shape.token)
    host = torch.empty(
        (shape.layers, shape.tensors, count, *page),
        dtype=torch.bfloat16,
        pin_memory=device.type == "cuda",
    )
    pages = [[torch.empty_like(part, device=device).normal_() for part in layer] for layer in host]
    tensors = list(itertools.chain(*pages))
    saved_ids, loaded_ids = torch.randperm(count), torch.randperm(count)
    on_device = loaded_ids.to(device)
    for kept, tensor in zip(host.flatten(0, 1), tensors, strict=True):
        kept.copy_(tensor[saved_ids])
    sequence = np.arange(tokens, dtype=np.int32)
    tenants = map(str, itertools.count())

    # Room for two sequences: the one that is restored, and the one that the last save brought.
    with KVStore(pages, model=name, capacity=int(2.01 * size) + 2**20) as store:
        store.save(sequence, saved_ids).wait()
        with store.lookup(sequence) as lease:

            def restore() -> None:
                with store.lookup(sequence) as hit:
                    store.load(hit, loaded_ids).wait()

            def pytorch_restore() -> None:
                for kept, tensor in zip(host.flatten(0, 1), tensors, strict=True):
                    tensor.index_copy_(0, on_device, kept.to(device, non_blocking=True))

            def save() -> None:
                store.save(sequence, saved_ids, tenant=next(tenants)).wait()

            restore()
            if lease.tokens != tokens or not all(
                torch.equal(tensor[on_device].cpu(), kept)
                for kept, tensor in zip(host.flatten(0, 1), tensors, strict=True)
            ):
                raise Error(f"bench kv: the restored pages of {name} differ from the saved ones")
            candidates = _floors(host, device) | {
                "restore": restore,
                "pytorch_restore": pytorch_restore,
                "save": save,
            }
            return Case(name, tokens, size, Stage(device).compare(candidates, seconds))


def _floors(host: torch.Tensor, device: torch.device) -> dict[str, Callable[[], object]]:
    if device.type == "cpu":
        return {"copy": floor.memory_copy(host.nbytes, device, _native.threads())}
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
    with KVStore(pages, model="lookup", capacity="4MiB") as store:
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
