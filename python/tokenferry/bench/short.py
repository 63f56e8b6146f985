"""A few seconds' worth of the benchmarks, to show whether a machine is roughly as it should be."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from tokenferry import _native
from tokenferry.bench import floor
from tokenferry.bench.cache import PAGE_TOKENS, POOL_SLACK, require_all_saved
from tokenferry.bench.ep import RankStage, round_trip
from tokenferry.bench.ep_baselines import torch_round_trip
from tokenferry.bench.timing import Stage, Timing
from tokenferry.experts import ExpertGroup
from tokenferry.kv import KVStore

_SECONDS = 0.05
_TOKENS, _HIDDEN, _TOP_K = 128, 2048, 8
_LAYERS, _WIDTH = 8, 512


def exchange(stage: RankStage, backends: Sequence[str]) -> list[dict[str, Any]]:
    """Collective. A round trip with each back end, beside PyTorch's plain path if that can run."""
    experts, device = 8 * dist.get_world_size(), stage.device
    scores, chosen = torch.rand(_TOKENS, experts).topk(_TOP_K)
    x, ids = torch.randn(_TOKENS, _HIDDEN).bfloat16().to(device), chosen.to(device)
    inputs = (x, ids, scores.softmax(1).to(device))
    candidates: dict[str, Callable[[], object]] = {}
    baseline = partial(torch_round_trip, *inputs, experts, stage.baseline_group)
    if stage.baseline and _runs(stage, baseline):
        candidates[stage.baseline] = baseline
    with ExitStack() as stack:
        for backend in backends:
            group = ExpertGroup(
                stage.baseline_group if backend == "torch" else None,
                num_experts=experts,
                hidden=_HIDDEN,
                top_k=_TOP_K,
                device=device,
                backend=backend,
                timeout=60,
            )
            candidates[backend] = partial(round_trip, stack.enter_context(group), inputs)
        timings = stage.compare(candidates, _SECONDS)
    return _rows(device, f"round trip of {_TOKENS} tokens of {_HIDDEN}, top-{_TOP_K}", timings)


def restore(device: torch.device, backends: Sequence[str]) -> list[dict[str, Any]]:
    """Into shuffled pages with each back end, beside one copy of as many bytes."""
    size = 2**25 if device.type == "cpu" else 2**28
    count = size // (_LAYERS * PAGE_TOKENS * _WIDTH * 2)
    values = torch.randn(count, PAGE_TOKENS, _WIDTH).bfloat16()
    pages = [values.to(device, copy=True) for _ in range(_LAYERS)]
    tokens, ids = torch.arange(count * PAGE_TOKENS), torch.randperm(count)

    def load(store: KVStore) -> None:
        with store.lookup(tokens) as hit:
            store.load(hit, ids).wait()

    candidates = {"copy": _copy(size, device)}
    with ExitStack() as stack:
        for backend in backends:
            for name, sealed in (("plain", False), ("packed and sealed", True)):
                store = KVStore(
                    pages,
                    model="bench",
                    capacity=int(size * POOL_SLACK),
                    pack=sealed,
                    seal=sealed,
                    backend=backend,
                )
                stack.enter_context(store).save(tokens, range(count)).wait()
                require_all_saved(store)
                candidates[f"{backend}, {name}"] = partial(load, store)
        timings = Stage(device).compare(candidates, _SECONDS)
    return _rows(device, f"restore of {size >> 20} MiB of normal noise", timings)


def _runs(stage: RankStage, baseline: Callable[[], object]) -> bool:
    """It needs operators that a device may lack and that tokenferry does without."""
    try:
        baseline()
    except RuntimeError:
        return not stage.total(1)
    return not stage.total(0)


def _copy(size: int, device: torch.device) -> Callable[[], object]:
    if device.type == "cpu":
        return floor.memory_copy(size, device, _native.threads())
    host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    return partial(torch.empty_like(host, device=device).copy_, host, non_blocking=True)


def _rows(device: torch.device, case: str, timings: dict[str, Timing]) -> list[dict[str, Any]]:
    return [
        {"device": device.type, "case": case, "candidate": name, "seconds": timing.median}
        for name, timing in timings.items()
    ]
