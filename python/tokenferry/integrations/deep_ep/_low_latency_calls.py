"""The low-latency calls of `Buffer`."""

from collections.abc import Callable
from functools import cache

import torch

from tokenferry.errors import InvalidArgument
from tokenferry.experts import Rows
from tokenferry.experts._starts import AbandonOnFailure
from tokenferry.integrations.deep_ep import _ascend, _checks
from tokenferry.integrations.deep_ep._groups import Groups
from tokenferry.integrations.deep_ep._low_latency import (
    Finish,
    LowLatencyHandle,
    PaddedHandle,
    SlotHandle,
)
from tokenferry.integrations.deep_ep._streams import EventOverlap, Streams

Hook = Callable[[], None] | None


class LowLatencyCalls:
    _groups: Groups
    _streams: Streams

    def low_latency_dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        dispatch_wait_recv_cost_stats: torch.Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        topk_weights: torch.Tensor | None = None,
        quant_mode: str | None = None,
        **others: object,
    ) -> tuple[Rows, torch.Tensor, LowLatencyHandle[object], EventOverlap, Hook]:
        """Returns rows [local experts, ranks * most tokens, hidden] (with `use_fp8`, a pair with
        their scales), how many of each expert's are valid, the handle, the event and the hook.
        On an NPU, rows are one matrix without gaps, and `use_fp8` means INT8. `topk_weights` is not
        read: those of the combine count."""
        name, groups = "low_latency_dispatch", self._groups
        _checks.unsupported(
            name, dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats, **others
        )
        _one_way_to_wait(name, async_finish, return_recv_hook)
        tokens, hidden = _checks.tensor(name, "x", x, (None, None), _checks.ROWS).shape
        _checks.tensor(name, "topk_idx", topk_idx, (tokens, None), _checks.IDS, x.device)
        limit = "num_max_dispatch_tokens_per_rank"
        most = _checks.positive(name, limit, num_max_dispatch_tokens_per_rank)
        if tokens > most:
            raise InvalidArgument(
                f"{name}: x must have at most {limit} = {most} rows, got {tokens}"
            )
        local = _checks.expert_count(name, "num_experts", num_experts, groups.ranks) // groups.ranks
        totals = cumulative_local_expert_recv_stats
        if totals is not None:
            stats = "cumulative_local_expert_recv_stats"
            _checks.tensor(name, stats, totals, (local,), _checks.IDS, x.device)
        on_npu, int8 = x.device.type == "npu", _ascend.wants_int8(name, x, quant_mode)
        quantised = bool(use_fp8) if quant_mode is None else int8
        if on_npu:
            _checks.unsupported(name, use_ue8m0=use_ue8m0)
        if use_fp8 and use_ue8m0 and (not round_scale or hidden % 512):
            raise InvalidArgument(
                f"{name}: use_ue8m0 needs round_scale=True and rows of a multiple of 512 values,"
                f" got round_scale={round_scale} and {hidden}"
            )
        room, top_k = groups.ranks * most, topk_idx.shape[1]
        shape = (local, room, hidden)
        handle: LowLatencyHandle[object]
        if on_npu:
            by_slot = groups.by_slot(name, x, num_experts, most * top_k)
            handle = _ascend.AscendHandle(
                groups, by_slot, x, topk_idx, (room * min(top_k, local), hidden)
            )
        elif padded := groups.padded(name, x, num_experts, top_k, most):
            handle = PaddedHandle(groups, padded, x, topk_idx, shape)
        else:
            by_slot = groups.by_slot(name, x, num_experts, most * top_k)
            handle = SlotHandle(groups, by_slot, x, topk_idx, shape)
        with AbandonOnFailure(groups, name):
            if not (x.is_cuda and isinstance(handle, PaddedHandle)):
                _checks.ids_in_range(name, topk_idx, num_experts)
            out = handle.empty(quantised, bool(use_ue8m0), local, totals)

            # On the caller's stream, which is then free to overwrite the inputs.
            finish = handle.dispatch(x.detach(), topk_idx, out, bool(round_scale))
        rows, scales = out.rows, out.scales
        used = (rows, scales, out.counts, totals)
        waits = self._finish(x.device, finish, used, async_finish, return_recv_hook)
        if scales is None:
            return rows, out.counts, handle, *waits
        return (rows, scales if on_npu else scales.mT), out.counts, handle, *waits

    def low_latency_combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: LowLatencyHandle[object],
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: torch.Tensor | None = None,
        combine_wait_recv_cost_stats: torch.Tensor | None = None,
        **others: object,
    ) -> tuple[torch.Tensor, EventOverlap, Hook]:
        """Returns each token's weighted sum, the event and the hook. `x` must not change until the
        event or the hook has been waited for."""
        name = "low_latency_combine"
        _checks.unsupported(
            name,
            use_logfmt=use_logfmt,
            combine_wait_recv_cost_stats=combine_wait_recv_cost_stats,
            **others,
        )
        _one_way_to_wait(name, async_finish, return_recv_hook)
        self._require_own(name, handle)
        if handle.route is None:
            raise InvalidArgument(f"{name}: handle is not ready; call its dispatch's hook first")
        if zero_copy:
            if handle.staged is None:
                raise InvalidArgument(
                    f"{name}: zero_copy needs get_next_low_latency_combine_buffer(handle) first"
                )
            x = handle.staged
        device, slots, sums = (
            handle.device,
            (handle.tokens, handle.top_k),
            (handle.tokens, handle.shape[-1]),
        )
        _checks.tensor(name, "x", x, handle.shape, [handle.dtype], device)
        _checks.tensor(name, "topk_idx", topk_idx, slots, _checks.IDS, device)
        _checks.tensor(name, "topk_weights", topk_weights, slots, _checks.ROWS, device)
        with AbandonOnFailure(self._groups, name):
            y = x.new_empty(sums) if out is None else out
            _checks.tensor(name, "out", y, sums, [handle.dtype], device)

            finish = handle.combine(x.detach(), topk_idx, topk_weights.detach(), y)
        return y, *self._finish(device, finish, (x, y), async_finish, return_recv_hook)

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle[object]) -> torch.Tensor:
        """Where the experts write their rows, for a combine with `zero_copy=True`."""
        self._require_own("get_next_low_latency_combine_buffer", handle)
        if handle.staged is None:
            handle.staged = torch.empty(handle.shape, dtype=handle.dtype, device=handle.device)
        return handle.staged

    def _require_own(self, operation: str, handle: object) -> None:
        self._groups.require_open(operation)
        if not isinstance(handle, LowLatencyHandle) or handle.owner is not self._groups:
            raise InvalidArgument(
                f"{operation}: handle must come from this buffer's low_latency_dispatch"
            )

    def _finish(
        self,
        device: torch.device,
        finish: Finish,
        used: tuple[torch.Tensor | None, ...],
        async_finish: bool,
        hooked: bool,
    ) -> tuple[EventOverlap, Hook]:
        """Leaves `finish` to the hook, so that nothing runs until then, or else queues it. On one
        host's CPUs nothing would travel meanwhile."""
        if hooked and (device.type != "cpu" or len(self._groups.hosts) > 1):
            return EventOverlap(), cache(torch.no_grad()(finish))
        with self._streams.run(device, None, bool(async_finish)) as (share, event):
            share(*used, finish)
            finish()
        return event, (lambda: None) if hooked else None


def _one_way_to_wait(operation: str, async_finish: bool, return_recv_hook: bool) -> None:
    if async_finish and return_recv_hook:
        raise InvalidArgument(f"{operation}: async_finish and return_recv_hook exclude each other")
