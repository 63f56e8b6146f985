"""Runs a model's MoE layers through an ExpertGroup."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from tokenferry._arguments import integer
from tokenferry._closing import Closing
from tokenferry.errors import InvalidArgument
from tokenferry.experts import ExpertGroup
from tokenferry.experts._batch import Batch
from tokenferry.experts._ranks import Ranks, position
from tokenferry.integrations.transformers._experts import BaseExperts
from tokenferry.integrations.transformers._guards import (
    guard_experts,
    refuse_backward,
)
from tokenferry.integrations.transformers._keepalive import Announcements, Keepalive, through_store
from tokenferry.integrations.transformers._placement import ROW_WORDS, LayerPlacement
from tokenferry.integrations.transformers._saving import save_whole
from tokenferry.integrations.transformers._shared import SharedExpert
from tokenferry.integrations.transformers._together import Together

_LONGEST_KEEPALIVE_PERIOD = 10.0
_FP8_BLOCK = 128


class SpreadExperts(Closing):
    """What `spread_experts` and `load_spread` return. Also a context manager.

    `model` is the model.
    """

    def __init__(
        self,
        model: Any,
        layers: list[BaseExperts],
        group: dist.ProcessGroup | None,
        timeout: float | None,
        wire_dtype: torch.dtype | None,
        options: dict[str, Any],
    ) -> None:
        self.model = model
        self._layers = layers
        self._process_group = group
        self._top_k = layers[0].top_k
        self._wire_dtype = wire_dtype
        self._make_group = partial(
            ExpertGroup,
            group,
            top_k=self._top_k,
            max_tokens=(2**31 - 1) // self._top_k,
            timeout=timeout,
            **options,
        )
        self._groups: dict[tuple[int, int, torch.dtype, torch.device], ExpertGroup] = {}
        self._closed = False
        self._next = 0  # The layer that the ranks run next.
        self._serves = 0  # Calls of `serve()` that have returned.
        self._keepalive: Keepalive | None = None
        # For stopwatches. The exchange is what a step takes beyond the work in it.
        self._around_step: Callable[[], AbstractContextManager[object]] = nullcontext
        self._around_work: Callable[[], AbstractContextManager[object]] = nullcontext

        rank, self._ranks = position(group)
        self._placements = [LayerPlacement(layer, rank, self._ranks) for layer in layers]
        self._for_inference = False  # Once experts may have moved.

        several = self._ranks > 1
        if several:
            guard_experts(model, [layer.module for layer in layers], group)
            period = min(patience(group, timeout) / 4, _LONGEST_KEEPALIVE_PERIOD)
            announcements = self._announcements(group)
            self._keepalive = Keepalive(announcements, period, self._state, self._step_while_idle)
        for index, layer in enumerate(layers):
            overlaps = several and layer.overlaps_shared_expert
            shared = SharedExpert.of(model, layer.module) if overlaps else None
            layer.install(partial(self._forward, index, shared))
            layer.module._tokenferry_spread = True

    @property
    def members(self) -> list[int]:
        """The ranks that take part, as last agreed. Only with `elastic` can any be missing."""
        return list(range(self._ranks))

    @torch.no_grad()
    def serve(self) -> None:
        """Runs this rank's experts for the others, until every rank has called `serve()`.

        Ranks that may run different numbers of forward passes, as in `generate`, all end with it.
        It waits for as long as the others are alive, however long they are idle.
        """
        with self._exchanging():
            if self._keepalive is not None and not self._closed:
                self._keepalive.announce()
            while self._serve_step() or self._any_rank_goes_on(this_one=False):
                pass
            self._serves += 1

    @torch.no_grad()
    def rebalance(self, spare_slots: int = 0, max_moves: int | None = None) -> int:
        """Moves hot experts from rank to rank, by each layer's counts since the last call.

        It is collective, and first serves as `serve()` does, until all ranks have called it.
        Returns the number of moves, which is the same on all ranks. Afterwards the model has no
        backward pass. The arguments are those of `tokenferry.balance`, for each layer.
        """
        for name, value in (("spare_slots", spare_slots), ("max_moves", max_moves or 0)):
            if integer("rebalance", name, value) < 0:
                raise InvalidArgument(f"rebalance: {name} must be at least 0, got {value}")
        for one in self._placements:
            one.check(spare_slots)
        with self._exchanging():
            self.serve()
            self._for_inference = True
            return self._move_experts(spare_slots, max_moves)

    def _move_experts(self, spare_slots: int, max_moves: int | None) -> int:
        plans = [one.plan(self.members, spare_slots, max_moves) for one in self._placements]
        with ExitStack() as stack:

            @cache
            def carrier() -> ExpertGroup:
                shape: dict[str, Any] = {
                    "num_experts": self._ranks,
                    "hidden": ROW_WORDS,
                    "top_k": 1,
                }
                device = self._layers[0].weight.device
                return stack.enter_context(
                    self._make_group(**shape, dtype=torch.float32, device=device)
                )

            pairs = zip(self._placements, plans, strict=True)
            return sum(one.move(lists, carrier) for one, lists in pairs)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes an ordinary, whole checkpoint. It is collective, and all ranks must see `folder`.

        Each rank writes its own experts. A checkpoint that is in `folder` already is replaced only
        once the new one is complete.
        """
        with self._exchanging():
            self._check_ranks("save_pretrained")
            ranks = Ranks(self._process_group, self._layers[0].weight.device, None)
            save_whole(self.model, self._layers, Together("save_pretrained", ranks), folder)

    def close(self) -> None:
        """Leaves the group. The model cannot run afterwards."""
        if self._keepalive is not None:
            self._keepalive.stop()
        self._closed = True
        for group in self._groups.values():
            group.close()

    def _announcements(self, group: dist.ProcessGroup | None) -> Announcements:
        group = group or dist.group.WORLD
        assert group is not None
        return through_store(group)

    def _exchanging(self) -> AbstractContextManager[None]:
        return nullcontext() if self._keepalive is None else self._keepalive.paused()

    def _state(self) -> str:
        """The same on all ranks, once they have moved and cast their models."""
        weights = (layer.weight for layer in self._layers)
        return f"{self._serves} {sorted({f'{w.dtype} {w.device.type}' for w in weights})}"

    @torch.no_grad()
    def _step_while_idle(self) -> bool:
        device = self._layers[self._next].weight.device
        if device.type != "cpu":
            torch.get_device_module(device).set_device(device)  # Each thread has its own.
        if self._serve_step():
            return True
        self._any_rank_goes_on(this_one=True)
        return False

    def _serve_step(self) -> bool:
        """Whether any rank had a token."""
        return self._step(self._next, *self._no_choices(tokens=0)) is not None

    def _any_rank_goes_on(self, this_one: bool) -> bool:
        """A vote after a step without tokens: a rank that is idle, and not finished, sends one."""
        layer = self._next
        sent = self._step(layer, *self._no_choices(tokens=int(this_one))) is not None
        self._next = layer
        return sent

    def _forward(
        self,
        index: int,
        shared: SharedExpert | None,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
    ) -> torch.Tensor:
        if hidden_states.numel() == 0:
            return hidden_states  # The next call makes up for this layer.
        x = hidden_states.reshape(-1, hidden_states.shape[-1]).to(self._layers[index].weight.dtype)
        ids, weights = top_k_index.reshape(len(x), -1), top_k_weights.reshape(len(x), -1)
        without_gradient = self._for_inference and torch.is_grad_enabled()
        with self._exchanging(), torch.no_grad() if without_gradient else nullcontext():
            # A pass that was broken off, or that skips layers, must not meet the others at a
            # different layer. The one token keeps `serve()` from taking this rank for finished.
            while self._next != index and not _in_backward_pass():
                self._step(self._next, *self._no_choices(tokens=1))
            y = self._step(index, x, ids, weights, shared)
        assert y is not None
        if without_gradient:
            y = refuse_backward(y)
        return y.to(hidden_states.dtype).view(hidden_states.shape)

    def _step(
        self,
        index: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        shared: SharedExpert | None = None,
    ) -> torch.Tensor | None:
        """Runs a layer with all ranks, or returns None if no rank has a token."""
        layer = self._layers[index]
        group = self._group_for(layer)
        group_tokens = 0

        def experts(batch: Batch) -> torch.Tensor:
            nonlocal group_tokens
            route = batch._origin.route
            assert not isinstance(route, tuple)
            group_tokens += route.group_tokens
            with self._around_work():
                return layer(_dequantised(batch, x.dtype))

        def meanwhile() -> None:
            assert shared is not None
            with self._around_work():
                shared.run_early()

        with self._around_step():
            y = group.apply(
                x,
                ids,
                weights,
                experts,
                weighted=layer.weighted,
                wire_dtype=self._wire_dtype,
                placement=self._placements[index].placement,
                _meanwhile=meanwhile if shared else None,
            )
        self._placements[index].count(group.expert_counts(reset=True))
        if group_tokens == 0:
            return None
        if not _in_backward_pass():
            self._next = (index + 1) % len(self._layers)
        return y

    def _no_choices(self, tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        layer = self._layers[self._next]
        return (
            layer.weight.new_zeros(tokens, layer.hidden),
            layer.weight.new_full((tokens, self._top_k), -1, dtype=torch.int32),
            layer.weight.new_zeros(tokens, self._top_k),
        )

    def _group_for(self, layer: BaseExperts) -> ExpertGroup:
        """Layers of one shape share a group, and so its buffers."""
        if self._closed:
            raise InvalidArgument("spread_experts: the group is closed")
        weight = layer.weight
        key = (layer.count, layer.hidden, weight.dtype, weight.device)
        if key not in self._groups:
            self._groups[key] = self._new_group(layer)
        return self._groups[key]

    def _check_ranks(self, operation: str) -> None:
        """The default process group may have been made or destroyed since."""
        if (now := position(self._process_group)[1]) != self._ranks:
            raise InvalidArgument(
                f"{operation}: the experts were spread over a group of {self._ranks}, but the"
                f" process group now has {now} ranks. Call init_process_group before"
                " spread_experts or load_spread, and keep the group while you use the model"
            )

    def _new_group(self, layer: BaseExperts) -> ExpertGroup:
        self._check_ranks("spread_experts")
        form: dict[str, Any] = {"dtype": layer.weight.dtype, "device": layer.weight.device}
        return self._make_group(num_experts=layer.count, hidden=layer.hidden, **form)


def patience(group: dist.ProcessGroup | None, timeout: float | None) -> float:
    """Making a group waits on the process group, whose own timeout may be the shorter."""
    return min(Ranks(group, torch.device("cpu"), t).timeout for t in (timeout, None))


def _dequantised(batch: Batch, dtype: torch.dtype) -> Batch:
    if batch.scales is None:
        return batch
    scales = batch.scales.repeat_interleave(_FP8_BLOCK, dim=1)[:, : batch.x.shape[1]]
    return replace(batch, x=(batch.x.float() * scales).to(dtype), scales=None)


def _in_backward_pass() -> bool:
    """Checkpointing repeats layers there, last first, on all ranks alike."""
    return torch._C._current_graph_task_id() != -1
