#!/usr/bin/env python
"""Serves the same conversations with vLLM alone, with LMCache and with tokenferry.

Each user asks several questions about a document, and each prompt holds the earlier turns. Together
the conversations overflow vLLM's own cache, and fit either offloader's memory. The servers come
from scripts/vllm-env.sh, run side by side on loopback, and take turns. LMCache must be in that
environment. Each server's worker is in its scheduler's process, as it is with one GPU.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import serving_results
import torch
from vllm_candidates import (
    BASELINE,
    ROOT,
    Candidate,
    Setting,
    Streamed,
    hardware,
    in_turn,
    manual,
    prose,
    start_all,
)

from tokenferry import Error
from tokenferry._figures import check_target
from tokenferry.cli import output

sys.path.insert(0, str(ROOT / "tests/python/support"))
from vllm_server import plug_in

# Tokens, from the least to the most. A document has from 2/3 to 4/3 of --document.
QUESTION = (12, 36)
ANSWER = (8, 24)
# vLLM's block on a CPU. It is also both offloaders' chunk, which gives them their longest hits.
BLOCK_TOKENS = 128
# LMCache then starts a lookup when its request arrives, and needs fewer steps for the answer.
LMCACHE = {"lmcache.mp.eager_prefetch": True, "lmcache.mp.nonblocking_lookup_status": False}
# When vLLM's worker copies the KV, LMCache's load takes one step. When its server does, two.
OFFLOADERS = ["lmcache_engine_driven", "tokenferry"]
OTHERS = ["lmcache", "tokenferry_plain", "tokenferry_layerwise"]

# Without BF16 instructions, PyTorch multiplies BF16 matrices several times slower than float32
# ones, which would flatter any cache. Activations and KV stay in BF16.
FLOAT32_PRODUCTS = """
from types import SimpleNamespace

def install():
    from vllm.model_executor.layers import utils

    def dispatch(layer, remove_weight, usual=utils.dispatch_cpu_unquantized_gemm):
        usual(wide := SimpleNamespace(weight=layer.weight.float()), remove_weight=True)
        layer.cpu_linear = lambda x, weight, bias: wide.cpu_linear(
            x.float(), wide.weight, None if bias is None else bias.float()
        ).to(x.dtype)

    utils.dispatch_cpu_unquantized_gemm = dispatch
"""


@dataclass(frozen=True)
class Request:
    user: int
    turn: int
    prompt: list[int]
    answer_tokens: int


def conversations(text: list[int], options: argparse.Namespace, seed: int) -> list[Request]:
    """In the order of sending. Earlier answers are fixed text, so no prompt depends on a server."""
    users, turns = options.users, options.turns
    random = np.random.default_rng(seed)  # Apart, so that no length depends on the text.
    words = np.random.default_rng([seed, 1])

    def passage(least: int, most: int) -> list[int]:
        return prose(text, int(random.integers(least, most + 1)), words)

    history = [passage(options.document * 2 // 3, options.document * 4 // 3) for _ in range(users)]
    requests = []
    for turn in range(turns):
        for user in random.permutation(users).tolist():
            prompt, answer = history[user] + passage(*QUESTION), passage(*ANSWER)
            requests.append(Request(user, turn, prompt, len(answer)))
            history[user] = prompt + answer
    return requests


def serve(candidate: Candidate, requests: list[Request], concurrency: int) -> dict[str, Any]:
    """Keeps `concurrency` requests under way, but never two of one user. Raises if one fails."""

    def send(request: Request, earlier: Future[Streamed] | None) -> Streamed:
        if earlier is not None:
            earlier.result()
        return candidate.stream(request.prompt, request.answer_tokens)

    def counters() -> dict[str, float]:
        metric = candidate.server.metric
        return {
            "own_hits": metric("prompt_tokens_by_source_total", source="local_cache_hit"),
            "restored": metric("prompt_tokens_by_source_total", source="external_kv_transfer"),
            "computed": metric("prompt_tokens_by_source_total", source="local_compute"),
            "preemptions": metric("num_preemptions_total"),
            "cpu_seconds": candidate.cpu_seconds(),
        }

    before, start = counters(), time.perf_counter()
    latest: dict[int, Future[Streamed]] = {}
    with ThreadPoolExecutor(concurrency) as clients:
        sent = []
        for request in requests:
            latest[request.user] = clients.submit(send, request, latest.get(request.user))
            sent.append(latest[request.user])
        try:
            answers = [each.result() for each in sent]
        finally:
            clients.shutdown(wait=False, cancel_futures=True)
    seconds = time.perf_counter() - start
    candidate.settle()
    return {name: count - before[name] for name, count in counters().items()} | {
        "seconds": seconds,
        "requests": [
            {
                "user": request.user,
                "turn": request.turn,
                "prompt_tokens": len(request.prompt),
                "cached_tokens": answer.cached,
                "first_token_seconds": answer.seconds,
                "answer": answer.tokens,
            }
            for request, answer in zip(requests, answers, strict=True)
        ],
    }


def measure(
    options: argparse.Namespace, folder: Path, stack: ExitStack, step: Callable[[str], None]
) -> dict[str, Any]:
    longest = options.document * 4 // 3 + options.turns * (QUESTION[1] + ANSWER[1])
    arguments = [f"--max-model-len={longest + BLOCK_TOKENS}", f"--block-size={BLOCK_TOKENS}"]
    arguments += [f"--kv-cache-memory-bytes={options.vllm_mib * 2**20}", "--dtype=bfloat16"]
    arguments += ["--enforce-eager"]
    widened = not torch.cpu._is_avx512_bf16_supported()
    variables = plug_in(folder, "float32_products", FLOAT32_PRODUCTS) if widened else {}
    variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(options.worker_process))
    pool_gib = options.pool_mib / 1024
    setting = Setting(
        options.model, options.threads, arguments, pool_gib, BLOCK_TOKENS, variables, LMCACHE
    )
    names = dict.fromkeys([BASELINE, *options.only])
    candidates = [Candidate(name, setting, folder / name) for name in names]
    for candidate in candidates:
        stack.callback(candidate.stop)
    step("Starting " + ", ".join(names))
    for name, error in start_all(candidates).items():
        sys.exit(f"{name} did not start: {error.reason}")

    text = manual(candidates[0].server)
    first_use = prose(text, 2 * BLOCK_TOKENS + QUESTION[0], np.random.default_rng(0))
    for candidate in candidates * 2:  # So that no round pays for a first save or a first load.
        candidate.stream(first_use, ANSWER[0])
        candidate.settle()
        candidate.server.forget()
    rounds: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    for index in range(options.rounds):
        requests = conversations(text, options, index)
        for candidate in in_turn(candidates, index):
            step(f"Round {index + 1} of {options.rounds}: {candidate.name}")
            rounds[candidate.name].append(serve(candidate, requests, options.concurrency))
    chosen = {name: value for name, value in vars(options).items() if isinstance(value, int | str)}
    chosen |= {"hardware": hardware(options.threads), "float32_products": widened}
    return {"setting": chosen, "rounds": rounds}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("json", type=Path, help="the file for the raw results")
    parser.add_argument("--plot", type=Path, help="draw them into this picture")
    parser.add_argument("--redraw", action="store_true", help="read the results; start no server")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its name or folder"
    )
    parser.add_argument("--rounds", type=int, default=3, help="each with new users")
    parser.add_argument("--users", type=int, default=7, help="of a round")
    parser.add_argument("--turns", type=int, default=6, help="of a user")
    parser.add_argument("--document", type=int, default=640, help="its mean length in tokens")
    parser.add_argument("--concurrency", type=int, default=2, help="requests under way")
    parser.add_argument("--vllm-mib", type=int, default=64, help="vLLM's own cache")
    parser.add_argument("--pool-mib", type=int, default=1024, help="each offloader's memory")
    parser.add_argument("--threads", type=int, default=1, help="of each server's model")
    parser.add_argument(
        "--worker-process",
        action="store_true",
        help="run vLLM's worker apart from its scheduler, as with several GPUs",
    )
    parser.add_argument(
        "--only", nargs="+", choices=OFFLOADERS + OTHERS, default=OFFLOADERS, help="offloaders"
    )
    options = parser.parse_args()
    if min(value for value in vars(options).values() if type(value) is int) < 1:
        parser.error("every number must be positive")
    if options.turns < 2 or options.document < BLOCK_TOKENS:
        parser.error(f"--turns must be at least 2, and --document at least {BLOCK_TOKENS}")
    try:
        if options.plot:
            check_target(options.plot)
        options.json.open("r" if options.redraw else "a").close()
    except (Error, OSError) as error:
        parser.error(str(error))

    if not options.redraw:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            results = measure(options, folder, stack, stack.enter_context(output.progress()))
            options.json.write_text(json.dumps(results))
    results = json.loads(options.json.read_text())
    serving_results.report(results)
    if options.plot:
        serving_results.draw(results, options.plot)


if __name__ == "__main__":
    main()
