"""Answers one prompt, and times its first token with the context read and with it restored."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from tokenferry import _native
from tokenferry._backends import choose_backend
from tokenferry.errors import InvalidArgument
from tokenferry.experts._ranks import position
from tokenferry.integrations.transformers import StoredCache
from tokenferry.planning.accelerators import device_name
from tokenferry.run import prompting
from tokenferry.run.loading import Job, Reader, end_tokens, next_token, serving

_CHUNK_TOKENS = 32


@dataclass
class Answer:
    model: str
    ranks: int
    device: str
    dtype: str
    device_name: str
    backend: str
    instruction_set: str | None
    experts: int = 0
    local_experts: int = 0
    answer: str = ""
    prompt_tokens: int = 0
    restored_tokens: int = 0
    restored_bytes: int = 0
    cold_seconds: float = 0.0
    restored_seconds: float = 0.0
    same_first_token: bool = False
    exchange_share: float = 0.0


class _Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        self._catch_up()
        start = time.perf_counter()
        yield
        self._catch_up()
        self.seconds += time.perf_counter() - start

    def _catch_up(self) -> None:
        # The model's stream alone: a restore goes on beside it.
        if self.device.type != "cpu":
            torch.get_device_module(self.device).current_stream(self.device).synchronize()


def answer(job: Job, device: torch.device, step: Callable[[str], None]) -> Answer | None:
    """Collective. The answer and its figures on rank 0, and None elsewhere."""
    rank, ranks = position(None)
    asker = _Asker(job, Reader(job)) if rank == 0 else None
    with serving(job, device, step) as (model, spread):
        if asker is None:
            return None
        dtype = str(model.dtype).removeprefix("torch.")
        backend = choose_backend("run", "auto", device)
        hardware = device_name(device), backend, _instruction_set(device)
        result = Answer(job.model, ranks, device.type, dtype, *hardware)
        steps, work = _Stopwatch(device), _Stopwatch(device)
        if spread is not None:
            layer = spread._layers[0]
            result.experts, result.local_experts = layer.count, len(layer.own)
            spread._around_step, spread._around_work = steps.running, work.running
        asker.ask(model, steps, work, result, step)
        return result


class _Asker:
    def __init__(self, job: Job, reader: Reader) -> None:
        assert job.prompt is not None
        self.max_new_tokens, self.tokenizer, limit = (
            job.max_new_tokens,
            reader.tokenizer,
            reader.limit,
        )
        self.context, question = prompting.tokenize(self.tokenizer, reader.context, job.prompt)
        self.tokens = self.context + question
        if len(self.tokens) + job.max_new_tokens > limit:
            raise InvalidArgument(
                f"{job.model} takes {limit} tokens, but the context and prompt have"
                f" {len(self.tokens)}, and --max-new-tokens adds {job.max_new_tokens}"
            )

    @torch.inference_mode()
    def ask(
        self,
        model: Any,
        steps: _Stopwatch,
        work: _Stopwatch,
        result: Answer,
        step: Callable[[str], None],
    ) -> None:
        # A first, short pass joins the ranks and loads the kernels, and shows the KV's size.
        probe = StoredCache(model, max_tokens=len(self.tokens[:_CHUNK_TOKENS]))
        next_token(model, probe, self.tokens[:_CHUNK_TOKENS])
        chunk_tokens = math.lcm(_CHUNK_TOKENS, *(r.group_size for r in probe._compressed.values()))
        saved_bytes = _load_bytes(probe, len(self.context)) + _load_bytes(probe, chunk_tokens)
        steps.seconds = work.seconds = 0.0

        cold, restored, rest = (_Stopwatch(steps.device) for _ in range(3))
        with StoredCache(
            model,
            max_tokens=len(self.tokens) + self.max_new_tokens,
            capacity=int(saved_bytes * 1.1) + 2**20,
            chunk_tokens=chunk_tokens,
        ) as cache:
            step(f"Reading {len(self.tokens):,} tokens")
            cache.restore(self.context)  # A miss, which tells it where a state will be wanted.
            with cold.running():
                cold_token = next_token(model, cache, self.tokens)
            step("Saving the context's KV, and dropping it")
            cache.save(self.context).wait()
            cache.reset()
            for _, part in cache._parts():
                for pages in part.pages():
                    pages.zero_()
            step("Restoring it, and answering")
            with restored.running():
                result.restored_tokens = cache.restore(self.tokens)
                new = [next_token(model, cache, self.tokens[result.restored_tokens :])]
            ends = end_tokens(model)
            with rest.running():
                while new[-1] not in ends and len(new) < self.max_new_tokens:
                    new.append(next_token(model, cache, new[-1:]))

        result.answer = self.tokenizer.decode(new, skip_special_tokens=True).strip()
        result.prompt_tokens = len(self.tokens)
        result.restored_bytes = _load_bytes(cache, result.restored_tokens)
        result.cold_seconds, result.restored_seconds = cold.seconds, restored.seconds
        result.same_first_token = cold_token == new[0]
        exchange = steps.seconds - work.seconds
        result.exchange_share = exchange / (cold.seconds + restored.seconds + rest.seconds)


def _load_bytes(cache: StoredCache, tokens: int) -> int:
    return sum(part.load_bytes(tokens) for _, part in cache._parts())


def _instruction_set(device: torch.device) -> str | None:
    """Of the native back end's loops on the CPU, or of an NVIDIA GPU."""
    if device.type == "cpu":
        return _native.vector_set()
    if device.type == "cuda" and not torch.version.hip:
        return "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    return None
