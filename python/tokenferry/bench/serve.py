"""What saves cost an engine whose prompts never repeat, so that they never pay back."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from tokenferry.bench.cache import CHUNK_TOKENS, PAGE_TOKENS
from tokenferry.bench.timing import Stage, Timing, require_memory
from tokenferry.bench.vllm_blocks import Blocks, Request
from tokenferry.bench.vllm_engine import Engine, Scheduled
from tokenferry.integrations.vllm._layout import Layout
from tokenferry.integrations.vllm._options import Options
from tokenferry.integrations.vllm._pages import Pages
from tokenferry.integrations.vllm._scheduler import Scheduler, Setting
from tokenferry.integrations.vllm._scopes import Scopes
from tokenferry.integrations.vllm._worker import Role, Worker

BASELINE = "no_connector"


@dataclass(frozen=True)
class Workload:
    layers: int
    hidden: int
    mlp: int
    kv_heads: int
    head: int
    requests: int
    prompt_tokens: int
    new_tokens: int
    step_tokens: int

    @property
    def token_bytes(self) -> int:
        return self.layers * self.kv_heads * 2 * self.head * 2

    @property
    def blocks(self) -> int:
        return self.requests * -(-(self.prompt_tokens + self.new_tokens) // PAGE_TOKENS)


FULL = Workload(28, 3584, 18944, 4, 128, 12, 4096, 16, 8192)  # Qwen2.5-7B.
SMALL = Workload(4, 512, 2048, 1, 64, 2, 512, 4, 512)


@dataclass(frozen=True)
class Result:
    timings: dict[str, Timing]
    # For each candidate, the share of the prompts' chunks that reached its pool.
    saved: dict[str, float]


class _Model:
    """A decoder's matrix products and KV writes, with one set of random weights for all layers.
    It has no attention, which would only give the saves more time to hide in."""

    def __init__(self, work: Workload, device: torch.device) -> None:
        random = torch.Generator(device).manual_seed(0)

        def weight(rows: int, columns: int) -> torch.Tensor:
            empty = torch.empty(rows, columns, dtype=torch.bfloat16, device=device)
            return empty.normal_(std=columns**-0.5, generator=random)

        slot = work.kv_heads, 2 * work.head
        self._inputs = weight(work.step_tokens, work.hidden)
        self._qkv = weight(work.hidden + slot[0] * slot[1], work.hidden)
        self._out = weight(work.hidden, work.hidden)
        self._gate_up = weight(2 * work.mlp, work.hidden)
        self._down = weight(work.hidden, work.mlp)
        # vLLM's usual layout on CUDA: [layer, block, token, head, K and V], seen head first.
        self._memory = self._out.new_zeros(work.layers, work.blocks, PAGE_TOKENS, *slot)
        self.caches = {f"layers.{n}": layer.transpose(1, 2) for n, layer in enumerate(self._memory)}
        self._last_step: torch.cuda.Event | None = None

    def forward(self, batch: list[Scheduled], waits: list[Callable[[str], None]]) -> list[int]:
        slots = torch.cat([_slots(entry) for entry in batch])
        if self._memory.is_cuda:
            slots = slots.pin_memory().to(self._memory.device, non_blocking=True)
        x = self._inputs[: len(slots)].clone()
        hidden = x.shape[1]
        for name, layer in zip(self.caches, self._memory, strict=True):
            qkv = F.linear(F.rms_norm(x, [hidden]), self._qkv)
            layer.flatten(0, 1).flatten(1).index_copy_(0, slots, qkv[:, hidden:])
            for wait in waits:
                wait(name)
            x.addmm_(qkv[:, :hidden], self._out.T)
            gate, up = F.linear(F.rms_norm(x, [hidden]), self._gate_up).chunk(2, 1)
            x.addmm_(F.silu(gate).mul_(up), self._down.T)
        if x.is_cuda:  # The host stays one step ahead, as with asynchronous scheduling.
            previous, self._last_step = self._last_step, torch.cuda.Event()
            self._last_step.record()
            if previous is not None:
                previous.synchronize()
        return [0] * len(batch)


def measure(work: Workload, device: torch.device, seconds: float) -> Result:
    """A round serves the requests, and ends when the last save has."""
    size = work.blocks * PAGE_TOKENS * work.token_bytes
    weights = 2 * work.hidden * (3 * work.hidden + 3 * work.mlp)
    require_memory(device, size + weights + 8 * work.step_tokens * work.mlp, 2 * size)
    model = _Model(work, device)
    random = np.random.default_rng(0)
    engines = {
        name: Engine(Blocks(work.blocks, PAGE_TOKENS), model.forward, work.step_tokens, ahead=True)
        for name in (BASELINE, "plain", "packed_sealed")
    }
    rounds = dict.fromkeys(engines, 0)

    def serve(name: str) -> None:
        rounds[name] += 1
        prompts = random.integers(2**17, size=(work.requests, work.prompt_tokens)).tolist()
        for index, prompt in enumerate(prompts):
            engines[name].add(Request(str(index), prompt, work.new_tokens))
        engines[name].run()

    with ExitStack() as stack:
        stores, layout = {}, Layout.uniform(PAGE_TOKENS)
        for name, sealed in (("plain", False), ("packed_sealed", True)):
            # Room for about one round, so that saves evict as they do in a long-running engine.
            options = Options(capacity=size, pack=sealed, seal=sealed)
            worker = Worker(Pages(model.caches, work.blocks, layout), "bench", options, Role())
            stack.callback(worker.close)
            assert worker.store is not None
            stores[name], engine = worker.store, engines[name]
            setting = Setting(layout, CHUNK_TOKENS)
            engine.scheduler = Scheduler(setting, engine.blocks, Scopes(), worker.find)
            engine.workers = [worker]
        timings = Stage(device).compare({name: partial(serve, name) for name in engines}, seconds)
        chunks = work.requests * (work.prompt_tokens // CHUNK_TOKENS)
        saved = {n: s.stats()["saved_chunks"] / (rounds[n] * chunks) for n, s in stores.items()}
    return Result(timings, saved)


def _slots(entry: Scheduled) -> torch.Tensor:
    positions = np.arange(entry.start, entry.stop)
    pages = np.array(entry.tables[0])[positions // PAGE_TOKENS]
    return torch.from_numpy(pages * PAGE_TOKENS + positions % PAGE_TOKENS)
