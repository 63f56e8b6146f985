"""Conformance cases of the exchange. Values are small whole numbers, so every sum is exact, and
what is expected is worked out on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from tokenferry.errors import Error
from tokenferry.experts import Batch, ExpertGroup
from tokenferry.experts._ranks import position

_EXPERTS, _HIDDEN, _TOP_K = 7, 520, 2
_Group = dist.ProcessGroup | None


def _tokens(rank: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Ids repeat, and some are -1. Counts differ between ranks."""
    seeded = partial(torch.randint, generator=torch.Generator().manual_seed(rank))
    count = 100 + 7 * rank
    x, ids = seeded(-4, 5, (count, _HIDDEN)), seeded(-1, _EXPERTS, (count, _TOP_K))
    return x.to(dtype), ids, seeded(1, 3, (count, _TOP_K)).float()


def _open(device: torch.device, backend: str, group: _Group, **options: Any) -> ExpertGroup:
    sizes: dict[str, Any] = {"num_experts": _EXPERTS, "hidden": _HIDDEN, "top_k": _TOP_K}
    return ExpertGroup(group, device=device, backend=backend, timeout=60, **sizes, **options)


def _scale_by_id(batch: Batch) -> torch.Tensor:
    factors = torch.tensor(batch.experts).repeat_interleave(batch.offsets.cpu().diff())
    return batch.x * factors[:, None].to(batch.x.dtype).to(batch.x.device)


def _require(found: torch.Tensor | None, expected: torch.Tensor, what: str) -> None:
    if found is None or not torch.equal(found.detach().cpu().float(), expected.float()):
        raise Error(f"{what} differ from PyTorch's")


def _row_order(device: torch.device, backend: str, group: _Group) -> str:
    rank, ranks = position(None)
    everyone = [_tokens(other, torch.bfloat16) for other in range(ranks)]
    x, ids, weights = (torch.cat(parts) for parts in zip(*everyone, strict=True))
    with _open(device, backend, group) as exchange:
        batch = exchange.dispatch(*(tensor.to(device) for tensor in everyone[rank]))
        exchange.combine(batch.x, batch)
        exchange.check()
        through_host = exchange.stats()["through_host"]
    slots = [(ids.flatten() == expert).nonzero().flatten() for expert in batch.experts]
    order = torch.cat([torch.empty(0, dtype=torch.int64), *slots])
    _require(batch.x, x[order // _TOP_K], "the rows")
    _require(batch.weights, weights.flatten()[order], "the weights")
    _require(batch.offsets, torch.tensor([0, *map(len, slots)]).cumsum(0), "the offsets")
    return f"rows cross in {'host' if through_host or device.type == 'cpu' else 'device'} memory"


def _sums(
    device: torch.device,
    backend: str,
    group: _Group,
    dtype: torch.dtype = torch.bfloat16,
    idle_rank: int | None = None,
    **options: Any,
) -> str:
    rank, _ = position(None)
    x, ids, weights = (t[:0] if rank == idle_rank else t for t in _tokens(rank, dtype))
    with _open(device, backend, group, dtype=dtype, **options) as exchange:
        y = exchange.apply(x.to(device), ids.to(device), weights.to(device), _scale_by_id)
        exchange.check()
    _require(y, x.float() * (weights * ids.clamp(min=0)).sum(1, keepdim=True), "the sums")
    return ""


def _gradients(device: torch.device, backend: str, group: _Group) -> str:
    x, ids, weights = _tokens(position(None)[0], torch.float32)
    leaves = [tensor.to(device, copy=True).requires_grad_() for tensor in (x, weights)]
    with _open(device, backend, group, dtype=torch.float32) as exchange:
        y = exchange.apply(leaves[0], ids.to(device), leaves[1], _scale_by_id)
        y.backward(torch.ones(y.shape).to(device))
        exchange.check()
    factors = ids.clamp(min=0)
    of_x = (weights * factors).sum(1, keepdim=True).expand_as(x)
    _require(leaves[0].grad, of_x, "the tokens' gradients")
    _require(leaves[1].grad, x.sum(1, keepdim=True) * factors, "the weights' gradients")
    return ""


CASES: dict[str, Callable[[torch.device, str, _Group], str]] = {
    "row order": _row_order,
    "sums": _sums,
    "a rank without tokens": partial(_sums, idle_rank=0),
    "FP16, invariant, aligned": partial(
        _sums, dtype=torch.float16, invariant=True, expert_alignment=8
    ),
    "gradients": _gradients,
}
