"""The servers that bench-vllm.py and bench-serving.py compare, and the text of their prompts."""

import json
import os
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from tokenferry.cli.bench_shared import describe_hardware

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests/python/support"))
from vllm_server import ENVIRONMENT, DidNotStart, Process, Server, connector, free_port  # noqa: E402

BASELINE = "no_connector"

# The client warns of the completions endpoint, which alone takes token ids.
warnings.filterwarnings("ignore", "deprecated", DeprecationWarning)


@dataclass(frozen=True)
class Setting:
    """What all candidates of a run get."""

    model: str | Path
    threads: int
    arguments: list[str]  # Of `vllm serve`.
    pool_gib: float  # An offloader's memory.
    chunk_tokens: int | None = None  # None leaves an offloader its default.
    variables: dict[str, str] = field(default_factory=dict)
    lmcache: dict[str, object] = field(default_factory=dict)  # Options of its connector.


@dataclass(frozen=True)
class Streamed:
    seconds: float  # To the first token, as the client sees it.
    tokens: list[int]
    cached: int


class Candidate:
    """A server, and LMCache's own beside it. What is in `folder` outlives a restart."""

    def __init__(self, name: str, setting: Setting, folder: Path) -> None:
        self.name, self._setting, self._folder = name, setting, folder
        self._processes: list[Process] = []
        folder.mkdir()

    def start(self) -> None:
        setting = self._setting
        variables = {"OMP_NUM_THREADS": str(setting.threads), "DO_NOT_TRACK": "1"}
        variables |= setting.variables
        arguments = list(setting.arguments)
        if self.name.startswith("tokenferry"):
            arguments += self._tokenferry()
        elif self.name.startswith("lmcache"):
            arguments += self._lmcache(variables)
        elif self.name != BASELINE:
            arguments.append(f"--kv-offloading-size={setting.pool_gib}")
            variables["VLLM_USE_SIMPLE_KV_OFFLOAD"] = str(int("simple" in self.name))
        self.server = Server(setting.model, self._folder / "log", *arguments, environment=variables)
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

    def stream(self, prompt: list[int], count: int) -> Streamed:
        start, times, tokens, cached = time.perf_counter(), [], [], 0
        for part in self.server.client.completions.create(
            model="model",
            prompt=prompt,
            max_tokens=count,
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
        if len(tokens) != count:
            raise RuntimeError(f"{self.name} answered with {len(tokens)} tokens of {count}")
        return Streamed(times[0], tokens, cached)

    def _tokenferry(self) -> list[str]:
        options: dict[str, object] = {"capacity": int(self._setting.pool_gib * 2**30)}
        if self._setting.chunk_tokens:
            options["chunk_tokens"] = self._setting.chunk_tokens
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
        setting, port, http = self._setting, free_port(), free_port()
        mode = "engine_driven" if self.name.endswith("engine_driven") else "lmcache_driven"
        variables["LMCACHE_MP_TRANSFER_MODE"] = mode
        command = [ENVIRONMENT / "bin/lmcache", "server", "--host=127.0.0.1", f"--port={port}"]
        command += ["--http-host=127.0.0.1", f"--http-port={http}", "--disable-observability"]
        command += [f"--l1-size-gb={setting.pool_gib}", "--no-l1-use-lazy"]
        command += ["--eviction-policy=LRU", f"--supported-transfer-mode={mode}"]
        if setting.chunk_tokens:
            command.append(f"--chunk-size={setting.chunk_tokens}")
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
                **setting.lmcache,
            },
        }
        return ["--kv-transfer-config", json.dumps(config)]


def start_all(candidates: list[Candidate]) -> dict[str, DidNotStart]:
    """Side by side. Returns the errors of those that did not start, by name."""
    errors: dict[str, DidNotStart] = {}
    for stage in (Candidate.start, lambda candidate: candidate.server.wait_for("/health")):
        for candidate in (each for each in candidates if each.name not in errors):
            try:
                stage(candidate)
            except DidNotStart as error:
                if candidate.name == BASELINE:
                    sys.exit(str(error))
                candidate.stop()
                errors[candidate.name] = error
    return errors


def in_turn(candidates: list[Candidate], round_index: int) -> list[Candidate]:
    """Each round begins with the next one, so that a drift in the machine's speed hits all."""
    first = round_index % len(candidates)
    return candidates[first:] + candidates[:first]


def manual(server: Server) -> list[int]:
    """The project's manual, in the server's tokens."""
    text = "\n".join(path.read_text() for path in sorted((ROOT / "docs").rglob("*.md")))
    return json.loads(server.call("/tokenize", body={"prompt": text}))["tokens"]


def prose(text: list[int], length: int, random: np.random.Generator) -> list[int]:
    """A passage of `text`, behind a few random tokens that make it new."""
    passage = np.resize(np.roll(text, random.integers(len(text))), length - 8)
    return [*random.choice(text, 8).tolist(), *passage.tolist()]


def hardware(threads: int) -> str:
    host = describe_hardware(torch.device("cpu"), 1).rpartition(",")[0]
    return f"{host}, threads a server: {threads}"
