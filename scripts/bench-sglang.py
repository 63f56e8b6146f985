#!/usr/bin/env python
"""Measures the first token of a long prompt in a real SGLang server with the linker.

The server comes from scripts/vllm-env.sh. Each prompt is computed, found in SGLang's own cache,
restored after that cache is flushed, and restored again by a restarted server.
"""

import argparse
import json
import os
import runpy
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from tokenferry import _native
from tokenferry.cli import output
from tokenferry.cli.bench_shared import describe_hardware

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests/python/support"))
from cache_server import CacheServer  # noqa: E402
from sglang_server import Server, linker  # noqa: E402

_VLLM = runpy.run_path(str(ROOT / "scripts/bench-vllm.py"))
Samples, spread, NEW_TOKENS = _VLLM["Samples"], _VLLM["spread"], _VLLM["NEW_TOKENS"]
BASELINE = "computed"


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path, tier: dict[str, object]) -> None:
        self._options, self._log, self._tier = options, folder / "log", tier
        self._random = np.random.default_rng(0)
        self._stored: list[tuple[list[int], list[int]]] = []
        self.cases = defaultdict(Samples)

    def first_server(self) -> None:
        with self._server() as server:
            text = "\n".join(path.read_text() for path in sorted(ROOT.glob("docs/**/*.md")))
            prose = json.loads(server.call("/tokenize", body={"prompt": text[:200_000]}))["tokens"]
            self._warm_up(server)
            for _ in range(self._options.rounds):
                # Whole chunks and a question, so that every hit leaves the same tokens to compute.
                rolled = np.roll(prose, self._random.integers(len(prose)))
                prompt = [*self._random.choice(prose, 8).tolist()]
                prompt += np.resize(rolled, self._options.tokens + NEW_TOKENS - 8).tolist()
                self._ask(server, prompt, BASELINE, None)
                own = self._ask(server, prompt, "in SGLang's own cache", None)
                server.forget()
                self._ask(server, prompt, "restored after a flush", own)
                server.forget()
                self._stored.append((prompt, own))

    def restarted_server(self) -> None:
        with self._server() as server:
            self._warm_up(server)
            for prompt, own in self._stored:
                self._ask(server, prompt, "restored after a restart", own)
                server.forget()

    def _server(self) -> Server:
        options = self._options
        arguments = [f"--max-total-tokens={2 * options.tokens}", *linker(**self._tier)]
        threads = {"OMP_NUM_THREADS": str(options.threads)}
        return Server(options.model, self._log, *arguments, environment=threads)

    def _warm_up(self, server: Server) -> None:
        """One prompt is saved and restored, so that no round pays for a first use."""
        prompt = self._random.integers(256, size=256 + NEW_TOKENS).tolist()
        for _ in range(2):
            server.complete(prompt, 2)
            server.forget()

    def _ask(
        self, server: Server, prompt: list[int], case: str, wanted: list[int] | None
    ) -> list[int]:
        """Times a request for one token, and then asks for more, which run on the same KV."""
        start = time.perf_counter()
        first = server.complete(prompt, 1)
        samples = self.cases[case]
        samples.seconds.append(time.perf_counter() - start)
        samples.cached.append(first.cached)
        if case == BASELINE:
            return first.tokens
        tokens = first.tokens + server.complete(prompt + first.tokens, NEW_TOKENS - 1).tokens
        if wanted is not None:
            samples.same_tokens.append(tokens == wanted)
        return tokens


def report(bench: Bench) -> None:
    computed = np.median(bench.cases[BASELINE].seconds)
    rows = [
        (
            name,
            spread(samples.seconds),
            f"{computed / np.median(samples.seconds):.1f} x",
            str(min(samples.cached)),
            f"{sum(same)} of {len(same)}" if (same := samples.same_tokens) else "",
        )
        for name, samples in bench.cases.items()
    ]
    header = ("", "Median (quartiles)", "Sooner", "Least cached", "Same tokens")
    output.print_table("First token of a long prompt", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048, help="of the long prompt")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--keep", choices=["cache", "disk"], default="cache", help="in a restart")
    parser.add_argument("--json", type=Path, help="write every sample to this file too")
    options = parser.parse_args()
    if options.tokens < 256 or options.tokens % 256 or min(options.rounds, options.threads) < 1:
        parser.error("--tokens must be a multiple of 256, and --rounds and --threads positive")

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _native.generate_key_file(os.fsencode(folder / "keys"))
        tier: dict[str, object] = {"key_file": folder / "keys"}
        if options.keep == "cache":
            tier["cache"] = stack.enter_context(CacheServer("1GiB")).socket
        else:
            tier |= {"capacity": "1GiB", "disk": folder / "kv", "disk_capacity": "8GiB"}
        bench, step = Bench(options, folder, tier), stack.enter_context(output.progress())
        step("The first server")
        bench.first_server()
        step("The restarted server")
        bench.restarted_server()
    hardware = describe_hardware(torch.device("cpu"), 1).rpartition(",")[0]
    hardware += f", threads: {options.threads}"
    print(f"{options.model}, {options.tokens} + {NEW_TOKENS} tokens, {options.keep}; {hardware}\n")
    report(bench)
    if options.json:
        cases = {name: asdict(samples) for name, samples in bench.cases.items()}
        options.json.write_text(json.dumps({"hardware": hardware} | cases))


if __name__ == "__main__":
    main()
