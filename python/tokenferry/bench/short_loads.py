"""How long a one-chunk load takes when a long load has started just before it."""

import time

import numpy as np
import torch

from tokenferry.bench.cache import CHUNK_TOKENS, PAGE_TOKENS, POOL_SLACK, QWEN, Cache
from tokenferry.bench.sample import Sample
from tokenferry.bench.timing import Timing
from tokenferry.kv import KVStore

TARGET = 10
"""The most that `short_loads_pass` may take, in multiples of `alone`."""
_ROUNDS = 9


def measure(tokens: int, sample: Sample, device: torch.device, backend: str) -> dict[str, Timing]:
    """Packed and sealed, behind a load of `tokens`: alone, in order, and with the option."""
    cache = Cache(QWEN, tokens, sample, device, new_tokens=CHUNK_TOKENS)
    timings = {}
    for name, passes in (("in_order", False), ("short_loads_pass", True)):
        with KVStore(
            cache.pages,
            model="bench",
            capacity=int(cache.bytes * POOL_SLACK) + 2**20,
            backend=backend,
            short_loads_pass=passes,
        ) as store:
            cache.save_to(store)
            if not passes:
                timings["alone"] = _time_short_load(store, cache, behind_long=False)
            timings[name] = _time_short_load(store, cache, behind_long=True)
            cache.check(name)
    return timings


def _time_short_load(store: KVStore, cache: Cache, behind_long: bool) -> Timing:
    spare_ids = np.arange(cache.tokens // PAGE_TOKENS, (cache.tokens + CHUNK_TOKENS) // PAGE_TOKENS)
    samples = []
    with store.lookup(cache.sequence) as hit:
        for _ in range(1 + _ROUNDS):
            long = store.load(hit, cache.ids, stop=None if behind_long else 0)
            time.sleep(0.002)  # So that it is under way. `wait_layer` would hold the stream too.
            start = time.perf_counter()
            store.load(hit, spare_ids, stop=CHUNK_TOKENS).wait()
            samples.append(time.perf_counter() - start)
            long.wait()
    return Timing.of(samples[1:])
