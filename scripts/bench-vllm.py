#!/usr/bin/env python
"""Measures the connector in real vLLM servers, beside vLLM alone and the other offloaders.

The servers come from scripts/vllm-env.sh, run side by side on loopback (4 GiB each), and take
turns. One that does not start is reported with its reason. LMCache must be in that environment.
--model random:hybrid makes a Gated DeltaNet model. --footprint measures a windowed model instead.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from vllm_candidates import (
    BASELINE,
    Candidate,
    Setting,
    hardware,
    in_turn,
    manual,
    prose,
    start_all,
)

from tokenferry._text import printable
from tokenferry.bench.timing import Timing
from tokenferry.cli import output

TESTS = Path(__file__).resolve().parents[1] / "tests/python"
sys.path[:0] = [str(TESTS / "support"), str(TESTS / "integrations/vllm")]
import vllm_models  # noqa: E402
from vllm_server import Server, connector, fetch, free_port  # noqa: E402

POOL_GIB = 0.5
NEW_TOKENS = 16
USUAL = ["tokenferry", "tokenferry_disk", "lmcache", "lmcache_disk"]
USUAL += ["vllm_offloading", "vllm_simple_offloading"]
OTHERS = ["tokenferry_plain", "tokenferry_layerwise", "lmcache_engine_driven"]
HYBRID = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_hidden_layers": 4,
}
HYBRID |= {"hidden_size": 512, "intermediate_size": 1536, "max_position_embeddings": 2**16}
HYBRID |= {"head_dim": 256, "linear_num_key_heads": 8, "linear_num_value_heads": 8}
WINDOW = 1024


@dataclass
class Samples:
    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    cached: list[int] = field(default_factory=list)
    same_tokens: list[bool] = field(default_factory=list)  # As after a hit in vLLM's own cache.


def ask(
    candidate: Candidate, prompt: list[int], samples: Samples, wanted: list[int] | None
) -> list[int]:
    answer = candidate.stream(prompt, NEW_TOKENS)
    samples.seconds.append(answer.seconds)
    samples.cached.append(answer.cached)
    if wanted is not None:
        samples.same_tokens.append(answer.tokens == wanted)
    candidate.settle()
    return answer.tokens


class Bench:
    def __init__(self, options: argparse.Namespace, step: Callable[[str], None]) -> None:
        self._options, self._step = options, step
        self._random = np.random.default_rng(0)
        self._text: list[int] = []
        self._stored: list[tuple[list[int], dict[str, list[int]]]] = []
        self.running: list[Candidate] = []
        self.absent: dict[str, str] = {}
        self.cases: dict[str, dict[str, Samples]] = defaultdict(lambda: defaultdict(Samples))

    def start(self, candidates: list[Candidate]) -> None:
        """Each then serves and restores one prompt, so that no round pays for a first use."""
        self._step("Starting " + ", ".join(candidate.name for candidate in candidates))
        self.absent |= {name: error.reason for name, error in start_all(candidates).items()}
        for candidate in (each for each in candidates if each.name not in self.absent):
            self.running.append(candidate)
            prompt = self._prompt(512 + NEW_TOKENS)
            for _ in range(2):
                ask(candidate, prompt, Samples(), None)
                candidate.server.forget()

    def dropped(self) -> None:
        for turn in self._turns("A prompt that vLLM has dropped", self._options.rounds):
            # Whole chunks and a question, so that every cache has the same tokens to compute.
            prompt, own = self._prompt(self._options.tokens + NEW_TOKENS), {}
            for candidate in turn:
                name, samples = candidate.name, self.cases["dropped"]
                ask(candidate, prompt, Samples(), None)
                hit = samples["own_cache_hit"] if name == BASELINE else Samples()
                own[name] = ask(candidate, prompt, hit, None)
                candidate.server.forget()
                ask(candidate, prompt, samples[name], None if name == BASELINE else own[name])
                candidate.server.forget()
            self._stored.append((prompt, own))

    def restarted(self) -> None:
        durable = [candidate for candidate in self.running if candidate.name.endswith("disk")]
        for candidate in self.running[1:]:
            candidate.stop()
        del self.running[1:]
        self.start(durable)
        turns = self._turns("After a restart", len(self._stored) * bool(durable))
        for turn, (prompt, own) in zip(turns, self._stored, strict=False):
            for candidate in turn:
                name = candidate.name
                candidate.uncache_files()
                wanted = None if name == BASELINE else own[name]
                ask(candidate, prompt, self.cases["restarted"][name], wanted)

    def unrepeated(self) -> None:
        """A round ends when the saves have given all blocks back."""
        for turn in self._turns("Prompts that never repeat", 2 * self._options.rounds):
            prompts = [self._prompt(self._options.tokens // 8 + NEW_TOKENS) for _ in range(4)]
            for candidate in turn:
                samples = self.cases["unrepeated"][candidate.name]
                cpu, start = candidate.cpu_seconds(), time.perf_counter()
                candidate.server.client.completions.create(
                    model="model",
                    prompt=prompts,
                    max_tokens=NEW_TOKENS,
                    temperature=0,
                    extra_body={"ignore_eos": True},
                )
                candidate.server.drain()
                samples.seconds.append(time.perf_counter() - start)
                candidate.server.forget()
                candidate.settle()
                samples.cpu_seconds.append(candidate.cpu_seconds() - cpu)

    def _turns(self, title: str, rounds: int) -> Iterator[list[Candidate]]:
        for index in range(rounds):
            self._step(f"{title}: round {index + 1} of {rounds}")
            yield in_turn(self.running, index)

    def _prompt(self, length: int) -> list[int]:
        self._text = self._text or manual(self.running[0].server)
        return prose(self._text, length, self._random)


def footprint(tokens: int, folder: Path) -> None:
    """Five windowed layers to one full layer. These are counts, so one server runs at a time."""
    model = vllm_models.gemma(folder / "model", WINDOW, tokens + 256)
    usual = [f"--max-model-len={tokens + 256}", "--kv-cache-memory-bytes=256M", "--enforce-eager"]
    usual += ["--max-num-batched-tokens=2048", "--dtype=bfloat16"]
    offloaded = connector(capacity="256MiB")
    settings = {BASELINE: [], "tokenferry": offloaded}
    settings["tokenferry, hybrid manager off"] = [*offloaded, "--disable-hybrid-kv-cache-manager"]
    prompt = np.random.default_rng(0).integers(256, size=tokens + NEW_TOKENS).tolist()
    layer = json.loads((model / "config.json").read_text())
    least = (tokens + 5 * WINDOW) * 2 * layer["num_key_value_heads"] * layer["head_dim"] * 2
    rows, fits = [], []
    for name, arguments in settings.items():
        port, cells = free_port(), ("", "", "")
        variables = {"TOKENFERRY_METRICS_PORT": str(port)}
        with Server(model, folder / "log", *usual, *arguments, environment=variables) as server:
            size = re.findall(r"KV cache size: ([\d,]+) tokens", server.log.read_text())[0]
            fits.append(int(size.replace(",", "")))
            for _ in range(2 * bool(arguments)):
                server.forget()
                cached = server.complete(prompt, count=1).cached
            if arguments:
                time.sleep(1)  # The observer counts ten times a second.
                metrics = fetch(f"http://127.0.0.1:{port}/metrics", "GET")
                moved = float(re.findall(r'kv_bytes_total.*"load".* (\S+)', metrics)[0])
                cells = (f"{cached:,}", f"{moved:,.0f}", f"{moved / least:.3f}")
        rows.append((name, size, f"{fits[-1] / fits[0]:.3f}", *cells))
    header = ("", "Tokens that fit", "Of vLLM's", "Restored", "Bytes moved", "Of the least")
    output.print_table(f"Gemma 3, windows of {WINDOW}, a prompt of {tokens}", header, rows)


def spread(samples: list[float]) -> str:
    timing = Timing.of(samples)
    low, high = output.duration(timing.low), output.duration(timing.high)
    return f"{output.duration(timing.median)} ({low} to {high})"


def change(samples: list[float], baseline: list[float]) -> str:
    """Round by round, so that a drift in the machine's speed cancels."""
    ratio = Timing.of([a / b - 1 for a, b in zip(samples, baseline, strict=True)])
    return f"{ratio.median:+.1%} ({ratio.low:+.1%} to {ratio.high:+.1%})"


def report(bench: Bench) -> None:
    for case, title in (("dropped", "vLLM has dropped it"), ("restarted", "after a restart")):
        if not (found := bench.cases.get(case)):
            continue
        rows = [
            (
                name,
                spread(samples.seconds),
                f"{np.median(found[BASELINE].seconds) / np.median(samples.seconds):.1f} x",
                str(min(samples.cached)),
                f"{sum(same)} of {len(same)}" if (same := samples.same_tokens) else "",
            )
            for name, samples in found.items()
        ]
        header = ("", "Median (quartiles)", "Sooner", "Least cached", "Same tokens")
        output.print_table(f"First token of a long prompt, {title}", header, rows)
    alone = bench.cases["unrepeated"][BASELINE]
    rows = [
        (
            name,
            spread(samples.seconds),
            change(samples.seconds, alone.seconds) * (name != BASELINE),
            change(samples.cpu_seconds, alone.cpu_seconds) * (name != BASELINE),
        )
        for name, samples in bench.cases["unrepeated"].items()
    ]
    header = ("", "Median (quartiles)", "Slower by", "More CPU time")
    output.print_table("Four prompts that never repeat", header, rows)
    for name, reason in bench.absent.items():
        print(f"{name} did not start: {printable(reason)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096, help="of the long prompt")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--eager", action="store_true", help="do not compile the model")
    parser.add_argument("--only", nargs="+", choices=USUAL + OTHERS, default=USUAL)
    parser.add_argument("--footprint", action="store_true", help="tokens that fit, bytes moved")
    parser.add_argument("--json", type=Path, help="write every sample to this file too")
    options = parser.parse_args()
    if options.tokens < 2048 or options.tokens % 2048 or min(options.rounds, options.threads) < 1:
        parser.error("--tokens must be a multiple of 2048, and --rounds and --threads positive")

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if options.footprint:
            footprint(options.tokens, folder)
            return
        title = options.model
        if title == "random:hybrid":
            options.model = vllm_models.gated_delta_net(folder / "model", **HYBRID)
        names = dict.fromkeys([BASELINE, *options.only])
        arguments = [f"--max-model-len={options.tokens + 256}", "--kv-cache-memory-bytes=256M"]
        arguments += ["--enforce-eager"] * options.eager
        setting = Setting(options.model, options.threads, arguments, POOL_GIB)
        candidates = [Candidate(name, setting, folder / name) for name in names]
        for candidate in candidates:
            stack.callback(candidate.stop)
        bench = Bench(options, stack.enter_context(output.progress()))
        bench.start(candidates)
        bench.dropped()
        bench.unrepeated()
        bench.restarted()
    host = hardware(options.threads)
    print(f"{title}, {options.tokens} + {NEW_TOKENS} tokens; {host}\n")
    report(bench)
    if options.json:
        cases = {c: {n: asdict(s) for n, s in found.items()} for c, found in bench.cases.items()}
        options.json.write_text(json.dumps({"hardware": host, "absent": bench.absent} | cases))


if __name__ == "__main__":
    main()
