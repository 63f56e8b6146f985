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
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch

from tokenferry._text import printable
from tokenferry.bench.timing import Timing
from tokenferry.cli import output
from tokenferry.cli.bench_shared import describe_hardware

TESTS = Path(__file__).resolve().parents[1] / "tests/python"
sys.path[:0] = [str(TESTS / "support"), str(TESTS / "integrations/vllm")]
import vllm_models  # noqa: E402
from vllm_server import ENVIRONMENT, DidNotStart, Process, Server, connector, fetch, free_port  # noqa: E402

DOCS = Path(__file__).resolve().parents[1] / "docs"
BASELINE = "no_connector"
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


class Candidate:
    """A server, and LMCache's own beside it. What is in `folder` outlives a restart."""

    def __init__(self, name: str, options: argparse.Namespace, folder: Path) -> None:
        self.name, self._options, self._folder = name, options, folder
        self._processes: list[Process] = []
        folder.mkdir()

    def start(self) -> None:
        options = self._options
        variables = {"OMP_NUM_THREADS": str(options.threads), "DO_NOT_TRACK": "1"}
        arguments = [f"--max-model-len={options.tokens + 256}", "--kv-cache-memory-bytes=256M"]
        arguments += ["--enforce-eager"] * options.eager
        if self.name.startswith("tokenferry"):
            arguments += self._tokenferry()
        elif self.name.startswith("lmcache"):
            arguments += self._lmcache(variables)
        elif self.name != BASELINE:
            arguments.append(f"--kv-offloading-size={POOL_GIB}")
            variables["VLLM_USE_SIMPLE_KV_OFFLOAD"] = str(int("simple" in self.name))
        self.server = Server(options.model, self._folder / "log", *arguments, environment=variables)
        self._processes.append(self.server)

    def stop(self) -> None:
        while self._processes:
            self._processes.pop().stop()

    def uncache_files(self) -> None:
        for path in (self._folder / "kv").rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def cpu_seconds(self) -> float:
        sessions, ticks = {process.session for process in self._processes}, 0
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                fields = path.read_text().rpartition(")")[2].split()
                ticks += (int(fields[11]) + int(fields[12])) * (int(fields[3]) in sessions)
        return ticks / os.sysconf("SC_CLK_TCK")

    def settle(self) -> None:
        """Until it is idle, so that its background work does not fall into another's turn."""
        for _ in range(50):
            before = self.cpu_seconds()
            time.sleep(0.1)
            if self.cpu_seconds() - before < 0.015:
                return

    def ask(self, prompt: list[int], samples: Samples, wanted: list[int] | None) -> list[int]:
        """Times the first token as a streaming client sees it, and returns all of them."""
        start, times, tokens, cached = time.perf_counter(), [], [], 0
        for part in self.server.client.completions.create(
            model="model",
            prompt=prompt,
            max_tokens=NEW_TOKENS,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True, "return_token_ids": True},
        ):
            if part.choices:
                times.append(time.perf_counter() - start)
                tokens += part.choices[0].token_ids
            if part.usage and part.usage.prompt_tokens_details:
                cached = part.usage.prompt_tokens_details.cached_tokens
        samples.seconds.append(times[0])
        samples.cached.append(cached)
        if wanted is not None:
            samples.same_tokens.append(tokens == wanted)
        self.settle()
        return tokens

    def _tokenferry(self) -> list[str]:
        options: dict[str, object] = {"capacity": int(POOL_GIB * 2**30)}
        if self.name.endswith("plain"):
            options |= {"pack": False, "seal": False}
        if self.name.endswith("disk"):
            keys = self._folder / "keys"
            if not keys.exists():
                command = [sys.executable, "-m", "tokenferry", "keygen", keys]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            options |= {"disk": self._folder / "kv", "disk_capacity": "8GiB", "key_file": keys}
        return connector(layerwise=self.name.endswith("layerwise"), **options)

    def _lmcache(self, variables: dict[str, str]) -> list[str]:
        if not (ENVIRONMENT / "bin/lmcache").exists():
            raise DidNotStart(f"LMCache is not installed in {ENVIRONMENT}")
        port, http = free_port(), free_port()
        mode = "engine_driven" if self.name.endswith("engine_driven") else "lmcache_driven"
        variables["LMCACHE_MP_TRANSFER_MODE"] = mode
        command = [ENVIRONMENT / "bin/lmcache", "server", "--host=127.0.0.1", f"--port={port}"]
        command += ["--http-host=127.0.0.1", f"--http-port={http}", "--disable-observability"]
        command += [f"--l1-size-gb={POOL_GIB}", "--no-l1-use-lazy", "--eviction-policy=LRU"]
        command += [f"--supported-transfer-mode={mode}"]
        if mode == "engine_driven":  # Or it would send the KV through a socket.
            command.append(f"--shm-name=lmcache-{port}")
        if self.name.endswith("disk"):
            disk = {"type": "fs", "base_path": str(self._folder / "kv")}
            command += ["--l2-adapter", json.dumps(disk)]
        self._processes.append(Process(command, self._folder / "lmcache-log", variables, http))
        self._processes[-1].wait_for("/healthcheck")
        config = {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {
                "lmcache.mp.host": "tcp://127.0.0.1",
                "lmcache.mp.port": port,
            },
        }
        return ["--kv-transfer-config", json.dumps(config)]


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
        for stage in (Candidate.start, lambda candidate: candidate.server.wait_for("/health")):
            for candidate in (each for each in candidates if each.name not in self.absent):
                try:
                    stage(candidate)
                except DidNotStart as error:
                    if candidate.name == BASELINE:
                        sys.exit(str(error))
                    candidate.stop()
                    self.absent[candidate.name] = error.reason
        for candidate in (each for each in candidates if each.name not in self.absent):
            self.running.append(candidate)
            prompt = self._prompt(512 + NEW_TOKENS)
            for _ in range(2):
                candidate.ask(prompt, Samples(), None)
                candidate.server.forget()

    def dropped(self) -> None:
        for turn in self._turns("A prompt that vLLM has dropped", self._options.rounds):
            # Whole chunks and a question, so that every cache has the same tokens to compute.
            prompt, own = self._prompt(self._options.tokens + NEW_TOKENS), {}
            for candidate in turn:
                name, samples = candidate.name, self.cases["dropped"]
                candidate.ask(prompt, Samples(), None)
                hit = samples["own_cache_hit"] if name == BASELINE else Samples()
                own[name] = candidate.ask(prompt, hit, None)
                candidate.server.forget()
                candidate.ask(prompt, samples[name], None if name == BASELINE else own[name])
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
                candidate.ask(prompt, self.cases["restarted"][name], wanted)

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
            first = index % len(self.running)
            yield self.running[first:] + self.running[:first]

    def _prompt(self, length: int) -> list[int]:
        """Prose, behind a few random tokens that make it new."""
        if not self._text:
            text = "\n".join(path.read_text() for path in sorted(DOCS.rglob("*.md")))
            answer = self.running[0].server.call("/tokenize", body={"prompt": text})
            self._text = json.loads(answer)["tokens"]
        prose = np.resize(np.roll(self._text, self._random.integers(len(self._text))), length - 8)
        return [*self._random.choice(self._text, 8).tolist(), *prose.tolist()]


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

    # The client warns of the completions endpoint, which alone takes token ids.
    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if options.footprint:
            footprint(options.tokens, folder)
            return
        title = options.model
        if title == "random:hybrid":
            options.model = vllm_models.gated_delta_net(folder / "model", **HYBRID)
        names = dict.fromkeys([BASELINE, *options.only])
        candidates = [Candidate(name, options, folder / name) for name in names]
        for candidate in candidates:
            stack.callback(candidate.stop)
        bench = Bench(options, stack.enter_context(output.progress()))
        bench.start(candidates)
        bench.dropped()
        bench.unrepeated()
        bench.restarted()
    hardware = describe_hardware(torch.device("cpu"), 1).rpartition(",")[0]
    hardware += f", threads a server: {options.threads}"
    print(f"{title}, {options.tokens} + {NEW_TOKENS} tokens; {hardware}\n")
    report(bench)
    if options.json:
        cases = {c: {n: asdict(s) for n, s in found.items()} for c, found in bench.cases.items()}
        options.json.write_text(json.dumps({"hardware": hardware, "absent": bench.absent} | cases))


if __name__ == "__main__":
    main()
