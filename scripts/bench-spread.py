#!/usr/bin/env python
"""Measures `load_spread` on the CPU beside transformers' own expert parallelism.

    scripts/bench-spread.py memory    # a rank's peak while it loads, and loading under a limit
    scripts/bench-spread.py decode    # tokens a second, beside "all_reduce"

The model has Qwen3-30B-A3B's layers with random BF16 weights, in a temporary folder. It needs
accelerate, and 1.2 GiB of disk for each layer, and about twice that of memory.
"""

import argparse
import gc
import json
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.distributed import DistributedConfig

from tokenferry.integrations.transformers import load_spread

GIB = 2**30


def write_checkpoint(folder: Path, layers: int) -> tuple[int, int]:
    """Returns the bytes of the dense weights and of the experts. It holds one layer at a time."""
    config = Qwen3MoeConfig(
        vocab_size=8192,
        hidden_size=2048,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        dtype=torch.bfloat16,
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shapes = revert_weight_conversion(model, model.state_dict())
    noise = torch.randn(2**25).mul_(0.02).bfloat16()

    def weight(like: torch.Tensor) -> torch.Tensor:
        start = int(torch.randint(len(noise) - like.numel(), ()))
        return (noise[start : start + like.numel()].view(like.shape) + (like.ndim == 1)).clone()

    files = {}
    for key in shapes:
        layer = re.search(r"layers\.(\d+)", key)
        files[key] = f"model-{layer[1] if layer else 'rest'}.safetensors"
    for file in set(files.values()):
        save_file({k: weight(shapes[k]) for k in shapes if files[k] == file}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    experts = sum(tensor.nbytes for key, tensor in shapes.items() if ".experts." in key)
    return sum(tensor.nbytes for tensor in shapes.values()) - experts, experts


def status(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def peak_while(work: Callable[[], Any]) -> tuple[Any, int]:
    """The result, and the most anonymous memory that the work added, sampled each millisecond."""
    before = peak = status("RssAnon")
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, status("RssAnon"))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    result = work()
    done.set()
    watcher.join()
    return result, max(peak, status("RssAnon")) - before


def load_with_transformers(folder: str) -> Any:
    ranks = dist.get_world_size()
    plan = DistributedConfig(
        tp_size=ranks, tp_plan={}, ep_size=ranks, ep_implementation="all_reduce"
    )
    return AutoModelForCausalLM.from_pretrained(folder, distributed_config=plan)


def generate(model: Any, count: int) -> list[int]:
    ids = torch.arange(4).unsqueeze(0)
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    tokens: list[int] = model.generate(ids, do_sample=False, **lengths)[0, 4:].tolist()
    return tokens


def memory_rank(folder: str, limit: int) -> dict[str, Any]:
    """transformers goes second, when the allocator's heap is warm, which can only favour it."""
    stock_limit = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + limit, stock_limit[1]))
    spread, ours = peak_while(lambda: load_spread(folder, device="cpu"))
    with spread:
        tokens = generate(spread.model, 2)
    resource.setrlimit(resource.RLIMIT_DATA, stock_limit)
    del spread
    gc.collect()
    model, theirs = peak_while(lambda: load_with_transformers(folder))
    return {"ours": ours, "theirs": theirs, "same": tokens == generate(model, 2)}


def decode_rank(folder: str, tokens: int, rounds: int) -> dict[str, list[float]]:
    """One sequence. Under "all_reduce" every rank runs it; under tokenferry only rank 0 does."""
    theirs, spread = load_with_transformers(folder), load_spread(folder, device="cpu")

    def ours() -> None:
        if dist.get_rank() == 0:
            generate(spread.model, tokens)
        spread.serve()

    ways = {"all_reduce": lambda: generate(theirs, tokens), "tokenferry": ours}
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1 + rounds):
        for name, way in ways.items():
            dist.barrier()
            start = time.perf_counter()
            way()
            rates[name].append(tokens / (time.perf_counter() - start))
    spread.close()
    return {name: found[1:] for name, found in rates.items()}


def on_ranks(ranks: int, function: Callable[..., Any], folder: Path, *arguments: int) -> list[Any]:
    line = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    call = json.dumps([function.__name__, str(folder), *arguments])
    subprocess.run([*line, f"--nproc-per-node={ranks}", __file__, "rank", call], check=True)
    return [json.loads((folder / f"rank-{rank}").read_text()) for rank in range(ranks)]


def as_rank(name: str, folder: str, *arguments: int) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.device("meta"):  # Imports all that building a model does.
        AutoModelForCausalLM.from_config(Qwen3MoeConfig(num_hidden_layers=1))
    dist.init_process_group("gloo")
    result = globals()[name](folder, *arguments)
    Path(folder, f"rank-{dist.get_rank()}").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["memory", "decode"])
    parser.add_argument("--layers", type=int, help="4 for memory, 2 for decode")
    parser.add_argument("--ranks", type=int, nargs="+", help="2 and 4 for memory, 2 for decode")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tokenferry-") as name:
        folder, memory = Path(name), given.what == "memory"
        with ProcessPoolExecutor(1) as writer:  # Its heap stays large, so it must end.
            layers = given.layers or (4 if memory else 2)
            dense, experts = writer.submit(write_checkpoint, folder, layers).result()
        print(f"Checkpoint: {dense / GIB:.2f} GiB dense, {experts / GIB:.2f} GiB of experts")
        for ranks in given.ranks or ([2, 4] if memory else [2]):
            if not memory:
                rates = on_ranks(ranks, decode_rank, folder, given.tokens, given.rounds)[0]
                for way, found in rates.items():
                    print(
                        f"{ranks} ranks, {way}: median {statistics.median(found):.1f} tokens/s"
                        f" ({min(found):.1f} to {max(found):.1f})"
                    )
                continue
            share = dense + experts // ranks
            limit = share + (dense + experts - share) // 2
            results = on_ranks(ranks, memory_rank, folder, limit)
            ours, theirs = (max(r[key] for r in results) for key in ("ours", "theirs"))
            same = "the same" if all(r["same"] for r in results) else "different"
            print(
                f"{ranks} ranks, {share / GIB:.2f} GiB of weights each: peak of load_spread"
                f" {ours / GIB:.2f} GiB ({ours / share:.2f} times), of transformers"
                f" {theirs / GIB:.2f} GiB ({theirs / share:.2f} times). load_spread answered within"
                f" {limit / GIB:.2f} GiB over the imports (RLIMIT_DATA), with {same} tokens",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:
        as_rank(*json.loads(sys.argv[2]))
    else:
        main()
