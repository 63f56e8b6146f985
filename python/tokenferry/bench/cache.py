"""A paged KV cache whose right contents are known without keeping a second copy."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from tokenferry._ascend import index_widths
from tokenferry.bench.sample import Sample
from tokenferry.errors import Error
from tokenferry.kv import KVStore

PAGE_TOKENS = 16
CHUNK_TOKENS = 256
# Room in a pool for a byte of KV, even if it does not pack.
POOL_SLACK = 1.15


@dataclass(frozen=True)
class Shape:
    layers: int
    tensors: int
    token: tuple[int, ...]

    @property
    def token_bytes(self) -> int:
        return self.layers * self.tensors * math.prod(self.token) * 2


QWEN = Shape(28, 2, (4, 128))
MLA = Shape(61, 1, (576,))


class Cache:
    """BF16 pages for `tokens` in the shuffled order `ids`, and then for `new_tokens` in order."""

    def __init__(
        self, shape: Shape, tokens: int, sample: Sample, device: torch.device, new_tokens: int = 0
    ) -> None:
        self.shape, self.tokens, self.device = shape, tokens, device
        self.bytes = tokens * shape.token_bytes
        self.sequence = np.arange(tokens, dtype=np.int32)
        self.ids = torch.randperm(tokens // PAGE_TOKENS)
        self.device_ids = self.ids.to(device)
        size = ((tokens + new_tokens) // PAGE_TOKENS, PAGE_TOKENS, *shape.token)
        self.pages = [
            [torch.zeros(size, dtype=torch.bfloat16, device=device) for _ in range(shape.tensors)]
            for _ in range(shape.layers)
        ]
        self.tensors = [tensor for layer in self.pages for tensor in layer]
        self._sample = sample

    def contents(self) -> Iterator[torch.Tensor]:
        """For each of `tensors`, its cached pages in the order of the tokens."""
        layers, tensors, token = self.shape.layers, self.shape.tensors, self.shape.token
        for index in range(layers * tensors):
            # Keys and values alternate: within a layer, or by layer where each has one tensor.
            depth, kind = index // tensors / layers, index % 2
            tiled = self._sample.tile((self.tokens, *token), depth, kind, self.device)
            yield tiled.view(-1, PAGE_TOKENS, *token)

    def clear(self) -> None:
        for tensor in self.tensors:
            tensor.zero_()

    def check(self, candidate: str) -> None:
        for tensor, wanted in zip(self.tensors, self.contents(), strict=True):
            if not torch.equal(words(tensor).index_select(0, self.device_ids), words(wanted)):
                raise Error(f"bench: the pages that {candidate} restored differ from those saved")

    def save_to(self, store: KVStore) -> None:
        """Saves from other pages than `ids`, so that a restore has to move each one."""
        ids = torch.randperm(len(self.ids))
        on_device = ids.to(self.device)
        for tensor, wanted in zip(self.tensors, self.contents(), strict=True):
            words(tensor).index_copy_(0, on_device, words(wanted))
        store.save(self.sequence, ids).wait()
        require_all_saved(store)

    def open_store(self, *, sealed: bool, sequences: int = 1, backend: str = "auto") -> KVStore:
        capacity = int(sequences * self.bytes * (POOL_SLACK if sealed else 1.005)) + 2**20
        return KVStore(
            self.pages, model="bench", capacity=capacity, pack=sealed, seal=sealed, backend=backend
        )


def words(pages: torch.Tensor) -> torch.Tensor:
    """A row of integers a page: it compares by bits, and PyTorch moves wide elements faster."""
    return pages.flatten(1).view(torch.int64 if 8 in index_widths(pages.device) else torch.int32)


def require_all_saved(store: KVStore) -> None:
    if skipped := store.stats()["skipped_chunks"]:
        raise Error(f"bench: the pool had no room for {skipped} chunks")
