"""Takes tokens to their experts and back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist

from tokenferry import _native
from tokenferry._arguments import integer, typed
from tokenferry._ranks import Ranks
from tokenferry.errors import Error, InvalidArgument


@dataclass(eq=False, slots=True)
class Batch:
    """The rows that one dispatch brought to this rank."""

    x: torch.Tensor
    """[rows, hidden], grouped by local expert; within one, by (source rank, token, slot)."""
    experts: list[int]
    """The global ids of those experts, in that order."""
    offsets: torch.Tensor
    """int32 [len(experts) + 1]: expert i has rows offsets[i]:offsets[i + 1], with any padding."""
    counts: torch.Tensor
    """int32 [len(experts)]: each expert's rows without the padding."""
    weights: torch.Tensor
    """float32 [rows], for experts that apply the weight themselves."""
    _group_tokens: int = field(repr=False)
    _route: _native.Route = field(repr=False)


class ExpertGroup:
    """Dispatch and combine between the ranks of one host.

    Making a group, `dispatch`, `combine` and `apply` are collective: all ranks call them in the
    same order.

    Args:
        group: A `torch.distributed` group. None is the default one, or one rank if there is none.
            It is used only until the constructor returns.
        num_experts: Of the whole layer.
        hidden: The length of a row.
        top_k: Slots of a token, up to 32.
        max_tokens: The most that one rank passes to one call. No memory is sized by it.
        dtype: Of the rows: bfloat16, float16 or float32.
        device: "cpu" or a CUDA device.
        timeout: Seconds to wait for other ranks. None is the timeout of `group`.
        invariant: Rows return singly, so that combine gives the same bits for any number of ranks.
        expert_alignment: Pads each expert's rows with zeros to a multiple of this.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        num_experts: int,
        hidden: int,
        top_k: int,
        max_tokens: int = 4096,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int = "cuda",
        timeout: float | timedelta | None = None,
        invariant: bool = False,
        expert_alignment: int = 1,
    ) -> None:
        operation = "ExpertGroup"
        options = _native.ExpertGroupOptions()
        options.num_experts = integer(operation, "num_experts", num_experts)
        options.hidden = integer(operation, "hidden", hidden)
        options.top_k = integer(operation, "top_k", top_k)
        options.max_tokens = integer(operation, "max_tokens", max_tokens)
        options.expert_alignment = integer(operation, "expert_alignment", expert_alignment)
        options.invariant = typed(operation, "invariant", invariant, bool)
        like = torch.empty(
            0, dtype=typed(operation, "dtype", dtype, torch.dtype), device=_usable(device)
        )
        ranks = Ranks(group, like.device, timeout)
        options.timeout_seconds = ranks.timeout
        self._native = _native.ExpertGroup(options, like, ranks.rank, ranks.size, ranks.gather)
        self._local_experts = self._native.local_experts()

    @property
    def local_experts(self) -> list[int]:
        """This rank's global expert ids. Ranks hold contiguous runs, the longer ones first."""
        return self._local_experts.copy()

    def dispatch(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> Batch:
        """Sends each token to the ranks of its experts, once to each.

        Args:
            x: [T, hidden]. T may differ between ranks, and may be 0.
            topk_ids: [T, top_k], int32 or int64. -1 means no expert; repeats are separate rows.
            topk_weights: [T, top_k], floating.
        """
        rows, offsets, counts, weights, group_tokens, route = self._native.dispatch(
            _unit_stride(x), topk_ids, topk_weights
        )
        rows = _without_gradient(rows, x)
        weights = _without_gradient(weights, topk_weights)
        return Batch(rows, self.local_experts, offsets, counts, weights, group_tokens, route)

    def combine(
        self, expert_out: torch.Tensor, batch: Batch, *, weighted: bool = True
    ) -> torch.Tensor:
        """Returns [T, hidden]: for each token, the sum over its slots of weight * that row.

        Args:
            expert_out: One row for each of `batch.x`.
            batch: From this group's `dispatch`. Open batches may be combined in any order that all
                ranks share.
            weighted: False adds the rows as they are.
        """
        route = typed("combine", "batch", batch, Batch)._route
        weighted = typed("combine", "weighted", weighted, bool)
        y = self._native.combine(_unit_stride(expert_out), route, weighted)
        return _without_gradient(y, expert_out if expert_out.requires_grad else batch.weights)

    def apply(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        experts: Callable[[Batch], torch.Tensor],
        *,
        weighted: bool = True,
    ) -> torch.Tensor:
        """Dispatches, calls `experts(batch)` for the output rows, and combines.

        `experts` must treat each row on its own: it may be called for several parts of the tokens.
        """
        if not callable(experts):
            raise InvalidArgument(f"apply: experts must be callable, got {type(experts).__name__}")
        typed("apply", "weighted", weighted, bool)
        batch = self.dispatch(x, topk_ids, topk_weights)
        return self.combine(experts(batch), batch, weighted=weighted)

    def check(self) -> None:
        """Waits for the device, and raises if it failed or the group has ended."""
        self._native.check()

    def stats(self) -> dict[str, int]:
        """This rank's `buffer_bytes`, its `replies_sent` and `replies_received` (rows that combine
        has moved between ranks), and `through_host` (1 if rows cross in host memory)."""
        return self._native.stats()

    def close(self) -> None:
        """Leaves the group and frees its buffers. Results stay valid."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _usable(device: torch.device | str | int) -> torch.device:
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise InvalidArgument(f"ExpertGroup: device must be 'cpu' or a CUDA device, got {device!r}")
    if parsed.type == "cuda" and (parsed.index or 0) >= torch.cuda.device_count():
        raise InvalidArgument(
            f"ExpertGroup: device is '{parsed}', but PyTorch sees {torch.cuda.device_count()} GPUs;"
            " pass device='cpu' to run without one"
        )
    return parsed


def _unit_stride(rows: torch.Tensor) -> torch.Tensor:
    """The engine takes any stride between rows, but a row must be contiguous."""
    if isinstance(rows, torch.Tensor) and rows.ndim == 2 and rows.layout == torch.strided:
        return rows.resolve_neg() if rows.stride(1) == 1 else rows.contiguous()
    return rows


class _NoGradient(torch.autograd.Function):
    """Fails a backward pass. A result cut off from its input would train wrongly in silence."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise Error("backward: dispatch and combine are not differentiable")


def _without_gradient(result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if source.requires_grad and torch.is_grad_enabled():
        result = _NoGradient.apply(result, source)
    return result
