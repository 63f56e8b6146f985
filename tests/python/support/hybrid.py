"""A small engine with layer groups, whose pages are a function of the tokens before their end."""

import zlib

import numpy as np
import torch

from tokenferry import KVStore

CHUNK = 8  # Tokens.
PAGE_BYTES = 256
STATE_BYTES = np.r_[0:30, 32:116]  # The rest of a state's page is padding.


def prompt(seed, chunks):
    return np.random.default_rng(seed).integers(0, 50_000, chunks * CHUNK)


class Hybrid:
    """As under vLLM, the i-th layers of all groups are views of one buffer."""

    def __init__(self, groups, device="cpu", *, pages=256, page_tokens=2, **options):
        self.groups = groups
        self.page_tokens = [group.page_tokens or page_tokens for group in groups]
        depth = max(len(group.layers) for group in groups)
        self.memory = torch.zeros(depth, pages, PAGE_BYTES, dtype=torch.uint8, device=device)
        self.options = {"model": "m", "capacity": "4MiB", "page_tokens": page_tokens} | options
        self.store = None
        self.restart()

    def views(self):
        layers = {}
        for group in self.groups:
            for page, layer in zip(self.memory, group.layers, strict=False):
                layers[layer] = page.view(torch.bfloat16)
                if group.state:
                    convolution = layers[layer][:, :15].unflatten(1, (3, 5))
                    recurrent = page.view(torch.float32)[:, 8:29].unflatten(1, (7, 3))
                    layers[layer] = (convolution, recurrent.transpose(1, 2))
        return [layers[layer] for layer in sorted(layers)]

    def restart(self):
        if self.store is not None:
            self.store.close()
        self.store = KVStore(self.views(), chunk_tokens=CHUNK, groups=self.groups, **self.options)

    def needs(self, number, stop, start=0):
        """The positions of the pages that a restore takes of a group."""
        group, size = self.groups[number], self.page_tokens[number]
        if group.state:
            return range(stop // size - 1, stop // size) if start < stop else range(0)
        return range(max(start, stop - (group.window or stop)) // size, stop // size)

    def for_stops(self, tokens, *chunks):
        """What a save gives so that a restore can stop after each of these numbers of chunks."""
        return [
            {page for n in chunks for page in self.needs(number, n * CHUNK)}
            if group.window or group.state
            else range(len(tokens) // self.page_tokens[number])
            for number, group in enumerate(self.groups)
        ]

    def place(self, length, positions, order=None):
        """Page ids for each group, which are -1 but at `positions`."""
        free = iter(range(self.memory.shape[1]) if order is None else order)
        return [
            [next(free) if page in own else -1 for page in range(length // size)]
            for own, size in zip(positions, self.page_tokens, strict=True)
        ]

    def filled(self, tokens, page_ids):
        """The memory as it is once those pages hold what `tokens` lead to."""
        image = self.memory.cpu().numpy().copy()
        tokens = np.asarray(tokens, np.int64)
        places = np.arange(len(image) * PAGE_BYTES // 2, dtype=np.uint64).reshape(len(image), -1)
        for number, (group, ids) in enumerate(zip(self.groups, page_ids, strict=True)):
            used = STATE_BYTES if group.state else slice(None)
            for position, page in enumerate(ids):
                if page < 0:
                    continue
                past = zlib.crc32(tokens[: (position + 1) * self.page_tokens[number]], number)
                mixed = (places + np.uint64(past << 16)) * np.uint64(0x9E3779B97F4A7C15)
                bits = ((mixed >> np.uint64(48)) & 0x81FF | 0x3E00).astype(np.uint16).view(np.uint8)
                image[: len(group.layers), page, used] = bits[: len(group.layers), used]
        return torch.from_numpy(image).to(self.memory.device)

    def start_save(self, tokens, given=None, order=None, **scope):
        given = given or [range(len(tokens))] * len(self.groups)
        ids = self.place(len(tokens), given, order)
        self.memory.copy_(self.filled(tokens, ids))
        return self.store.save(tokens, ids, **scope)

    def save(self, tokens, *stops, **scope):
        """Gives what those stops need, in chunks; without any, all pages."""
        self.start_save(tokens, self.for_stops(tokens, *stops) if stops else None, **scope).wait()

    def ids_to_load(self, stop, start=0, order=None):
        needs = [self.needs(number, stop, start) for number in range(len(self.groups))]
        return self.place(stop, needs, order)

    def load(self, hit, tokens, start=0, stop=None, order=None):
        """Checks every byte of the memory."""
        ids = self.ids_to_load(hit.tokens if stop is None else stop, start, order)
        self.memory.fill_(7)
        expected = self.filled(tokens, ids)
        self.store.load(hit, ids, start=start, stop=stop).wait()
        assert torch.equal(self.memory, expected)

    def restore(self, tokens, **scope):
        """Returns the number of chunks."""
        with self.store.lookup(tokens, **scope) as hit:
            self.load(hit, tokens)
        return hit.tokens // CHUNK

    def stops(self, tokens, **scope):
        with self.store.lookup(tokens, **scope) as hit:
            return [stop // CHUNK for stop in hit.stops]

    def stat(self, name):
        return self.store.stats()[name]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.store.close()
