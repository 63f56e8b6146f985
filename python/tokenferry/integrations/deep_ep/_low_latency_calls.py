"""The low-latency calls of `Buffer`."""

from collections.abc import Callable
from functools import cache

import torch

from tokenferry.errors import InvalidArgument
from tokenferry.experts import Rows
from tokenferry.integrations.deep_ep import _checks
from tokenferry.integrations.deep_ep._groups import Groups
from tokenferry.integrations.deep_ep._low_latency import Finish, Trip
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
        **others: object,
    ) -> tuple[Rows, torch.Tensor, Trip, EventOverlap, Hook]:
        """Returns rows [local experts, ranks * most tokens, hidden] (with `use_fp8`, a pair with
        their scales), how many of each expert's are valid, the handle, the event and the hook."""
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
        if use_fp8 and use_ue8m0 and (not round_scale or hidden % 512):
            raise InvalidArgument(
                f"{name}: use_ue8m0 needs round_scale=True and rows of a multiple of 512 values,"
                f" got round_scale={round_scale} and {hidden}"
            )
        room = groups.ranks * most
        native = groups.by_slot(name, x, num_experts, most * topk_idx.shape[1], room)
        if not x.is_cuda or len(groups.hosts) > 1:
            _checks.ids_in_range(name, topk_idx, num_experts)

        # On the caller's stream, which is then free to overwrite the inputs.
        trip = Trip(groups, native, x, topk_idx, (local, room, hidden))
        late = return_recv_hook and not trip.fixed
        beside = bool(async_finish or return_recv_hook)
        with self._streams.run(x.device, None, beside and not late) as (share, event):
            formats = (bool(use_fp8), bool(round_scale), bool(use_ue8m0))
            planes, counts, receive = trip.dispatch(share, *formats, beside)
            share(*planes, counts, totals)

            def finish() -> None:
                receive()
                if totals is not None:
                    totals.add_(counts)

            if not late:
                finish()
        rows = (planes[0], planes[1]) if use_fp8 else planes[0]
        return rows, counts, trip, *_waits(event, finish if late else None, return_recv_hook)

    def low_latency_combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: Trip,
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
        trip = self._own_trip(name, handle)
        if not trip.arrived:
            raise InvalidArgument(f"{name}: handle is not ready; call its dispatch's hook first")
        if zero_copy:
            if trip.staged is None:
                raise InvalidArgument(
                    f"{name}: zero_copy needs get_next_low_latency_combine_buffer(handle) first"
                )
            x = trip.staged
        device, slots, sums = trip.device, (trip.tokens, trip.top_k), (trip.tokens, trip.shape[2])
        _checks.tensor(name, "x", x, trip.shape, [trip.dtype], device)
        _checks.tensor(name, "topk_idx", topk_idx, slots, _checks.IDS, device)
        _checks.tensor(name, "topk_weights", topk_weights, slots, _checks.ROWS, device)
        y = x.new_empty(sums) if out is None else out
        _checks.tensor(name, "out", y, sums, [trip.dtype], device)

        weights = trip.slot_weights(topk_idx, topk_weights)
        late = return_recv_hook and not trip.fixed
        beside = bool(async_finish or return_recv_hook)
        with self._streams.run(device, None, beside and not late) as (share, event):
            finish = trip.combine(share, x, weights, y, beside)
            if not late:
                finish()
        return y, *_waits(event, finish if late else None, return_recv_hook)

    def get_next_low_latency_combine_buffer(self, handle: Trip) -> torch.Tensor:
        """Where the experts write their rows, for a combine with `zero_copy=True`."""
        trip = self._own_trip("get_next_low_latency_combine_buffer", handle)
        if trip.staged is None:
            trip.staged = torch.empty(trip.shape, dtype=trip.dtype, device=trip.device)
        return trip.staged

    def _own_trip(self, operation: str, handle: object) -> Trip:
        self._groups.require_open(operation)
        if not isinstance(handle, Trip) or handle.owner is not self._groups:
            raise InvalidArgument(
                f"{operation}: handle must come from this buffer's low_latency_dispatch"
            )
        return handle


def _one_way_to_wait(operation: str, async_finish: bool, return_recv_hook: bool) -> None:
    if async_finish and return_recv_hook:
        raise InvalidArgument(f"{operation}: async_finish and return_recv_hook exclude each other")


def _waits(event: EventOverlap, rest: Finish | None, hooked: bool) -> tuple[EventOverlap, Hook]:
    """On one host the whole call is queued already, and a hook only joins the streams. Between
    hosts the `rest` makes the host wait, so it is left to the hook."""
    if not hooked:
        return event, None
    return EventOverlap(), event.current_stream_wait if rest is None else cache(rest)
