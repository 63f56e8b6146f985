"""Answers a prompt from a restored context. Rank 0 runs the model, the others only its experts."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tokenferry import _native
from tokenferry._backends import choose_backend
from tokenferry.errors import Error, InvalidArgument
from tokenferry.experts._ranks import position
from tokenferry.integrations.transformers import StoredCache, spread_experts
from tokenferry.integrations.transformers._experts import Experts
from tokenferry.planning.accelerators import device_name
from tokenferry.run import prompting

_CHUNK_TOKENS = 32
_PREFILL_TOKENS = 8192  # Bounds the activations of a long context.


@dataclass(frozen=True)
class Job:
    model: str
    context: Path
    prompt: str
    max_new_tokens: int
    dtype: str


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
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # cuDNN's attention builds a plan for each new length, which would swamp the timings.
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = _load(AutoConfig, job.model)
    asker = _Asker(job, config) if rank == 0 else None

    step(f"Loading {job.model}")
    model = _load(AutoModelForCausalLM, job.model, dtype=_dtype(job.dtype, device))
    dtype = str(model.dtype).removeprefix("torch.")
    backend = choose_backend("run", "auto", device)
    hardware = device_name(device), backend, _instruction_set(device)
    result = Answer(job.model, ranks, device.type, dtype, *hardware)
    layers = Experts.find(model)
    if not layers and ranks > 1:
        raise InvalidArgument(f"{job.model} has no experts to spread, so it needs --ranks 1")
    steps, work = _Stopwatch(device), _Stopwatch(device)
    spread = spread_experts(model) if layers else None
    model.to(device)
    if spread is not None:
        result.experts, result.local_experts = layers[0].count, len(layers[0].weight)
        spread._around_step, spread._around_work = steps.running, work.running
    if asker is not None:
        asker.ask(model, steps, work, result, step)
    if spread is not None:
        spread.serve()
        spread.close()
    return result if asker is not None else None


class _Asker:
    def __init__(self, job: Job, config: Any) -> None:
        self.max_new_tokens = job.max_new_tokens
        limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**20
        text = prompting.read_context(job.context, limit)
        self.tokenizer = _load(AutoTokenizer, job.model)
        self.context, question = prompting.tokenize(self.tokenizer, text, job.prompt)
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
        _next_token(model, probe, self.tokens[:_CHUNK_TOKENS])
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
                cold_token = _next_token(model, cache, self.tokens)
            step("Saving the context's KV, and dropping it")
            cache.save(self.context).wait()
            cache.reset()
            for _, part in cache._parts():
                for pages in part.pages():
                    pages.zero_()
            step("Restoring it, and answering")
            with restored.running():
                result.restored_tokens = cache.restore(self.tokens)
                new = [_next_token(model, cache, self.tokens[result.restored_tokens :])]
            ends = model.generation_config.eos_token_id
            ends = ends if isinstance(ends, list) else [ends]
            with rest.running():
                while new[-1] not in ends and len(new) < self.max_new_tokens:
                    new.append(_next_token(model, cache, new[-1:]))

        result.answer = self.tokenizer.decode(new, skip_special_tokens=True).strip()
        result.prompt_tokens = len(self.tokens)
        result.restored_bytes = _load_bytes(cache, result.restored_tokens)
        result.cold_seconds, result.restored_seconds = cold.seconds, restored.seconds
        result.same_first_token = cold_token == new[0]
        exchange = steps.seconds - work.seconds
        result.exchange_share = exchange / (cold.seconds + restored.seconds + rest.seconds)


def _next_token(model: Any, cache: StoredCache, tokens: list[int]) -> int:
    for part in torch.tensor([tokens], device=model.device).split(_PREFILL_TOKENS, dim=1):
        logits = model(part, use_cache=True, logits_to_keep=1, **cache.as_argument(model)).logits
    return int(logits[0, -1].argmax())


def _load_bytes(cache: StoredCache, tokens: int) -> int:
    return sum(part.load_bytes(tokens) for _, part in cache._parts())


def _instruction_set(device: torch.device) -> str | None:
    """Of the native back end's loops on the CPU, or of an NVIDIA GPU."""
    if device.type == "cpu":
        return _native.vector_set()
    if device.type == "cuda" and not torch.version.hip:
        return "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    return None


def _dtype(choice: str, device: torch.device) -> str:
    # Without AVX-512, PyTorch's 16-bit matrix products are many times slower than FP32 ones.
    slow = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return "float32" if choice == "auto" and slow else choice


def _load(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The hub, the parsers and the weight readers share no base class.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Error(f"--model: cannot load {name}: {cause}") from error
