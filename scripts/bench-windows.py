#!/usr/bin/env python
"""Compares the memory and prefill time of `StoredCache` with the stock cache's, on a small Gemma 3.

The model has random weights, and five windowed layers to one full layer. Memory is that of all the
tensors that a cache keeps alive, without the host pool. It is the larger of two counts: after the
prompt and 16 decoding steps, and after a save, a restore and those steps again.
"""

import argparse
import gc
import statistics
import time
from types import FunctionType, ModuleType

import torch
from transformers import DynamicCache, Gemma3ForCausalLM, Gemma3TextConfig

from tokenferry.integrations.transformers import StoredCache

STEPS = 16


def tensor_bytes(cache: object) -> int:
    seen, pending, storages = {id(cache)}, [cache], {}
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif not isinstance(item, type | ModuleType | FunctionType):
            pending += [other for other in gc.get_referents(item) if id(other) not in seen]
            seen.update(map(id, pending))
    return sum(storages.values())


def read(model: Gemma3ForCausalLM, argument: dict, ids: torch.Tensor, piece: int) -> float:
    start = time.perf_counter()
    for part in ids.split(piece, 1):
        logits = model(part, logits_to_keep=1, **argument).logits
    logits.cpu()
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--piece", type=int, default=512, help="tokens in a pass, when in pieces")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    tokens = arguments.tokens

    config = Gemma3TextConfig(
        vocab_size=1024,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=6,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        sliding_window=arguments.window,
    )
    model = Gemma3ForCausalLM(config).eval().to(arguments.device)
    ids = torch.randint(1024, (1, tokens + STEPS), device=arguments.device)
    options = {"max_tokens": tokens + STEPS, "capacity": "256MiB"}
    caches = {
        "Stock DynamicCache": DynamicCache(config=config),
        "StoredCache": StoredCache(model, **options),
        "StoredCache, trim_windows": StoredCache(model, trim_windows=True, **options),
    }
    (keyword,) = caches["StoredCache"].as_argument(model)

    seconds = {name: {tokens: [], arguments.piece: []} for name in caches}
    for _ in range(arguments.repeats):
        for name, cache in caches.items():
            for piece, times in seconds[name].items():
                if isinstance(cache, StoredCache):
                    cache.restore(ids[:, :tokens])
                else:
                    cache = caches[name] = DynamicCache(config=config)
                times.append(read(model, {keyword: cache}, ids[:, :tokens], piece))

    rows = {}
    for name, cache in caches.items():
        read(model, {keyword: cache}, ids[:, tokens:], 1)
        memory = tensor_bytes(cache)
        if isinstance(cache, StoredCache):
            cache.save(ids).wait()
            memory = max(memory, tensor_bytes(cache))
            restored = cache.restore(ids)
            assert restored >= tokens - 256
            read(model, {keyword: cache}, ids[:, restored:], 1)
            memory = max(memory, tensor_bytes(cache))
            cache.close()
        rows[name] = [memory / 2**20, *(1e3 * statistics.median(t) for t in seconds[name].values())]

    print(f"{tokens:,} tokens, a window of {arguments.window}, median of {arguments.repeats}\n")
    print(f"| Cache | Memory, MiB | One pass, ms | Passes of {arguments.piece}, ms |")
    print("|---|---|---|---|")
    for name, row in rows.items():
        pairs = zip(row, rows["Stock DynamicCache"], strict=True)
        print(f"| {name} |", *(f"{own:.1f} ({own / stock:.2f}x) |" for own, stock in pairs))


if __name__ == "__main__":
    main()
