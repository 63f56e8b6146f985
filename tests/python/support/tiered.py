"""A small engine whose KV is a function of its tokens, so that any process can check a load."""

import numpy as np
import torch

from tokenferry import KVStore

PAGE, CHUNK = 4, 8  # Tokens.


def prompt(seed, chunks):
    return np.random.default_rng(seed).integers(0, 50_000, chunks * CHUNK)


def kv_of(tokens, layer, width):
    """BF16 of a few magnitudes, as 16-bit integers, from each token and all before it."""
    past = np.cumsum(np.asarray(tokens, np.uint64) * np.arange(1, len(tokens) + 1, dtype=np.uint64))
    places = np.arange(layer * width, (layer + 1) * width, dtype=np.uint64)
    mixed = (past[:, None] * np.uint64(40_503) + places) * np.uint64(0x9E3779B97F4A7C15)
    bits = (mixed >> np.uint64(48)).astype(np.uint16) & 0x81FF | 0x3E00
    return torch.from_numpy(bits.view(np.int16)).view(-1, PAGE, width)


class Engine:
    """`pool` is the number of chunks that the pool can hold unpacked."""

    def __init__(self, device="cpu", *, pool=64, pages=128, layers=3, width=128, **options):
        self.bits = torch.zeros(layers, pages, PAGE, width, dtype=torch.int16, device=device)
        self.chunk_bytes = layers * (CHUNK * width * 2 + 512)
        options = {"model": "m", "capacity": pool * self.chunk_bytes} | options
        self.store = KVStore(
            list(self.bits.view(torch.bfloat16)), page_tokens=PAGE, chunk_tokens=CHUNK, **options
        )

    def expected(self, tokens):
        layers, _, _, width = self.bits.shape
        return torch.stack([kv_of(tokens, n, width) for n in range(layers)]).to(self.bits.device)

    def start_save(self, tokens, first=0, **scope):
        ids = range(first, first + len(tokens) // PAGE)
        self.bits[:, ids.start : ids.stop] = self.expected(tokens)
        return self.store.save(tokens, ids, **scope)

    def save(self, tokens, first=0, **scope):
        self.start_save(tokens, first, **scope).wait()

    def found(self, tokens, **scope):
        with self.store.lookup(tokens, **scope) as hit:
            return hit.tokens // CHUNK

    def restore(self, tokens, first=0, **scope):
        """Loads what is found, checks every byte, and returns the number of chunks."""
        with self.store.lookup(tokens, **scope) as hit:
            ids = range(first, first + hit.tokens // PAGE)
            self.bits[:, ids.start : ids.stop] = -1
            self.store.load(hit, ids).wait()
        assert torch.equal(self.bits[:, ids.start : ids.stop], self.expected(tokens[: hit.tokens]))
        return hit.tokens // CHUNK

    def stat(self, name):
        return self.store.stats()[name]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.store.close()
