"""Dispatch and combine in the shapes of vLLM's experts' kernels. It does not import vLLM."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tokenferry import _native
from tokenferry.errors import InvalidArgument
from tokenferry.experts import ExpertGroup
from tokenferry.experts._engine import Engine, Outcome
from tokenferry.experts._ranks import position
from tokenferry.experts._starts import unit_stride
from tokenferry.integrations.vllm._experts.support import refusal

# A limit only: no memory is sized by it.
_MOST_TOKENS = 1 << 24
# Ids travel with this added, so that 0 can mark an unused row and 1 a slot without an expert.
_ID_BIAS = 2


@dataclass(frozen=True, slots=True)
class Share:
    """Tensor-parallel ranks that hold the same tokens each send a share of them. The all-reduce
    that vLLM runs after the layer then joins the shares."""

    rank: int = 0
    ranks: int = 1

    def of(self, rows: Tensor) -> Tensor:
        return rows if self.ranks == 1 else rows[self.rank :: self.ranks]

    def most(self, tokens: int) -> int:
        return -(-tokens // self.ranks)


@dataclass(frozen=True, slots=True)
class Arrived:
    """The tokens for this rank's experts, and what combine needs."""

    x: Tensor
    scales: Tensor | None
    ids: Tensor
    weights: Tensor
    engine: Engine
    outcome: Outcome
    fixed: bool = False


@dataclass(frozen=True, slots=True)
class _Tables:
    """`owners` and `ids` are indexed by an id as it travels."""

    owners: Tensor
    ids: Tensor
    idle_token: tuple[Tensor, None, Tensor, Tensor]


class Exchange:
    """Serves all layers of one shape, in one of two layouts.

    By token, a token arrives once with its global ids. These are the all-gather's rows, less those
    that need no local expert, so all kernels take them and none needs more memory. By slot, each
    slot arrives as a token with one local id, for kernels that cannot skip another rank's expert.
    """

    def __init__(
        self, group: dist.ProcessGroup | None, by_slot: bool, graph_tokens: int, **options: Any
    ) -> None:
        """Steps of up to `graph_tokens` a rank go through a static group, as a graph needs."""
        self._rank, self._ranks = position(group)
        experts, self._by_slot, self._graph_tokens = options["num_experts"], by_slot, graph_tokens
        runs = [_native.expert_run(experts, self._ranks, other) for other in range(self._ranks)]
        first, count = runs[self._rank]
        self.local_experts = list(range(first, first + count))
        if not by_slot:
            options["num_experts"] = self._ranks
        self.dynamic = ExpertGroup(group, max_tokens=_MOST_TOKENS, **options)
        self.several_hosts = len(self.dynamic._native.hosts()) > 1
        self.static: ExpertGroup | None = None
        if graph_tokens and not by_slot:
            options.update(max_tokens=graph_tokens, max_rows=self._ranks * graph_tokens)
            try:
                self.static = ExpertGroup(group, static=True, **options)
            except InvalidArgument as error:
                remedy = "pass -cc.cudagraph_mode=NONE"
                raise refusal(f"CUDA graphs here ({error}); {remedy}") from error
        self._runs, self._options = runs, options

    @cached_property
    def _tables(self) -> _Tables:
        """Made in the first pass, since vLLM's sleep mode discards what is made during the load."""
        options, experts = self._options, sum(count for _, count in self._runs)
        make = partial(torch.tensor, dtype=torch.int32, device=options["device"])
        owners = [rank for rank, (_, count) in enumerate(self._runs) for _ in range(count)]
        # An unused row names another rank's expert. With -1, some kernels would leave rubbish in
        # its place and then take a scale over all rows.
        first, count = self._runs[self._rank]
        elsewhere = (first + count) % experts if count < experts else -1
        no_experts = make([[-1] * options["top_k"]])
        zeros = no_experts.new_zeros((1, options["hidden"]), dtype=options["dtype"])
        idle_token = (zeros, None, no_experts, no_experts.float())
        return _Tables(make([-1, -1, *owners]), make([elsewhere, *range(-1, experts)]), idle_token)

    def dispatch(
        self,
        x: Tensor,
        scales: Tensor | None,
        ids: Tensor,
        weights: Tensor,
        most_tokens: int,
        pads: bool = False,
    ) -> Arrived:
        """`most_tokens` is the most that any rank sends in this call. All ranks know it, and so
        choose the same group. By token, `pads` asks for as many rows as could have arrived."""
        if len(x) > most_tokens:
            raise refusal(f"a layer that has {len(x)} tokens in a step of {most_tokens}")
        if self._by_slot:
            engine = self.dynamic._native
            out = _send(engine, x, scales, ids, weights)
            local = torch.repeat_interleave(out.counts, output_size=len(out.weights))
            slots = (local.to(ids.dtype)[:, None], out.weights[:, None])
            return Arrived(out.planes[0], _scales_of(out.planes), *slots, engine, out)

        static = self.static if most_tokens <= self._graph_tokens else None
        engine, top_k = (static or self.dynamic)._native, ids.shape[1]
        biased = ids.int() + _ID_BIAS
        owners = self._tables.owners[biased]
        owners.masked_fill_((owners[:, :, None] == owners[:, None, :]).tril(-1).any(2), -1)
        out = _send(engine, x, scales, owners, weights)
        words = torch.cat([biased, unit_stride(weights.float()).view(torch.int32)], 1)
        words = engine.finish(engine.scatter(out.route, (words,), any_rows=True)).planes[0]
        planes, rows = [*out.planes, words], self._ranks * most_tokens
        if static:  # The experts' work follows the step's size, not that of the largest graph.
            planes = [plane[:rows] for plane in planes]
        elif pads:
            planes = [_padded(plane, rows) for plane in planes]
        *planes, words = planes
        slots = (
            self._tables.ids[words[:, :top_k]].to(ids.dtype),
            words[:, top_k:].contiguous().view(torch.float32).to(weights.dtype),
        )
        return Arrived(planes[0], _scales_of(planes), *slots, engine, out, static is not None)

    def zero_unused(self, arrived: Arrived) -> None:
        """For experts that take one scale from all rows."""
        if arrived.fixed:
            numbers = torch.arange(len(arrived.x), device=arrived.x.device)
            arrived.x.masked_fill_(numbers[:, None] >= arrived.outcome.offsets[-1], 0)

    def combine(self, rows: Tensor, arrived: Arrived, wait: bool) -> Callable[[], Tensor]:
        """Adds up `rows`, which are weighted already. Returns the function that gives the sums."""
        engine, needed = arrived.engine, len(arrived.outcome.weights)
        if len(rows) < needed:
            room = rows.new_empty(needed, rows.shape[1])
            room[: len(rows)].copy_(rows)
            rows = room
        planes = (unit_stride(rows[:needed]),)
        call = engine.combine(arrived.outcome.route, planes, deferred=not wait)
        return lambda: engine.finish(call).planes[0]

    def assert_no_rank_is_lost(self) -> None:
        """A replayed graph cannot raise, and vLLM would sample from its NaN. So this sends a token
        without experts, whose sum is 0 unless a rank is lost, and stops the device otherwise."""
        assert self.static is not None
        engine = self.static._native
        out = _send(engine, *self._tables.idle_token)
        sums = engine.finish(engine.combine(out.route, (out.planes[0],))).planes[0]
        torch._assert_async(sums[0, 0] == 0, "tokenferry: a rank of the expert group is lost")


def _send(
    engine: Engine, x: Tensor, scales: Tensor | None, ids: Tensor, weights: Tensor
) -> Outcome:
    inputs = (unit_stride(x), unit_stride(scales), ids, weights)
    fp8, int8 = x.dtype == torch.float8_e4m3fn, x.dtype == torch.int8
    return engine.finish(engine.dispatch(inputs, fp8, int8=int8))


def _scales_of(planes: list[Tensor]) -> Tensor | None:
    return planes[1] if len(planes) > 1 else None


def _padded(plane: Tensor, rows: int) -> Tensor:
    padded = plane.new_zeros(rows, plane.shape[1])
    padded[: len(plane)].copy_(plane)
    return padded
