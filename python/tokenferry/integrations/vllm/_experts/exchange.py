"""Dispatch and combine in the shapes of vLLM's experts' kernels. It does not import vLLM."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tokenferry.errors import InvalidArgument
from tokenferry.experts import Batch, ExpertGroup
from tokenferry.integrations.vllm._experts.support import refusal

# A limit only: no memory is sized by it.
_MOST_TOKENS = 1 << 24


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
    """A row for each slot that names a local expert, as a token with a top-k of 1."""

    x: Tensor
    scales: Tensor | None
    ids: Tensor
    """[rows, 1]. With fixed shapes, the global id of an unused row is -1."""
    weights: Tensor
    group: ExpertGroup
    batch: Batch
    fixed: bool


class Exchange:
    """Serves all layers of one shape. Steps that a CUDA graph may hold go through a static group,
    and larger ones through a group whose batches have their true size."""

    def __init__(self, group: dist.ProcessGroup | None, graph_tokens: int, **options: Any) -> None:
        """`graph_tokens` is the most tokens that a rank sends in a graph, or 0 without graphs."""
        self.dynamic = ExpertGroup(group, max_tokens=_MOST_TOKENS, **options)
        self.static: ExpertGroup | None = None
        self.several_hosts = len(self.dynamic._native.hosts()) > 1
        self._graph_tokens = graph_tokens
        self._slots = sum(map(len, self.dynamic._native.hosts())) * options["top_k"]
        if graph_tokens:
            try:
                self.static = ExpertGroup(group, max_tokens=graph_tokens, static=True, **options)
            except InvalidArgument as error:
                raise refusal(
                    f"CUDA graphs here ({error}); pass -cc.cudagraph_mode=NONE"
                ) from error
        make = partial(torch.tensor, dtype=torch.int32, device=options["device"])
        local = self.dynamic.local_experts
        self._global_ids = make([*local, -1])
        self._local_ids = make([*range(len(local)), 0])
        self._row_numbers = make(range(graph_tokens * self._slots))
        no_experts = make([[-1] * options["top_k"]])
        zeros = no_experts.new_zeros((1, options["hidden"]), dtype=options["dtype"])
        self._idle_token = (zeros, no_experts, no_experts.float())

    def dispatch(
        self,
        x: Tensor,
        scales: Tensor | None,
        ids: Tensor,
        weights: Tensor,
        most_tokens: int,
        local_ids: bool,
    ) -> Arrived:
        """`most_tokens` is the most that any rank sends in this call. All ranks know it, and so
        choose the same group."""
        static = self.static if most_tokens <= self._graph_tokens else None
        if len(x) > most_tokens:
            raise refusal(f"a layer that has {len(x)} tokens in a step of {most_tokens}")
        group = static or self.dynamic
        batch = group.dispatch(x if scales is None else (x, scales), ids, weights)
        if static:
            # The experts' work follows the step's size, not that of the largest graph.
            numbers = self._row_numbers[: most_tokens * self._slots]
        else:
            numbers = torch.arange(len(batch.x), dtype=torch.int32, device=x.device)
        experts = torch.searchsorted(batch.offsets[1:], numbers, right=True, out_int32=True)
        names = (self._local_ids if local_ids else self._global_ids).index_select(0, experts)
        rows = len(numbers)
        return Arrived(
            batch.x[:rows],
            None if batch.scales is None else batch.scales[:rows],
            names.to(ids.dtype)[:, None],
            batch.weights[:rows, None],
            group,
            batch,
            static is not None,
        )

    def zero_unused(self, arrived: Arrived) -> None:
        """For experts that take one scale from all rows."""
        if arrived.fixed:
            unused = self._row_numbers[: len(arrived.x), None] >= arrived.batch.offsets[-1]
            arrived.x.masked_fill_(unused, 0)

    def combine(
        self, rows: Tensor, arrived: Arrived, weighted: bool, room: Tensor | None, wait: bool
    ) -> Callable[[], Tensor]:
        """Returns the function that gives the sums. `room` has as many rows as the batch, and may
        start with `rows`."""
        group, batch = arrived.group, arrived.batch
        if len(rows) < len(batch.x):
            room = rows.new_empty(batch.x.shape) if room is None else room
            if room.data_ptr() != rows.data_ptr():
                room[: len(rows)].copy_(rows)
            rows = room
        if not wait:
            return group.combine(rows, batch, weighted=weighted, wait=False).wait
        sums = group.combine(rows, batch, weighted=weighted)
        return lambda: sums

    def assert_no_rank_is_lost(self) -> None:
        """A replayed graph cannot raise, and vLLM would sample from its NaN. So this sends a token
        without experts, whose sum is 0 unless a rank is lost, and stops the device otherwise."""
        assert self.static is not None
        batch = self.static.dispatch(*self._idle_token)
        whole = self.static.combine(batch.x, batch)[0, 0] == 0
        torch._assert_async(whole, "tokenferry: a rank of the expert group is lost")
