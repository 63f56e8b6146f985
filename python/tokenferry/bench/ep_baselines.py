"""What a round trip costs without tokenferry."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist


def torch_round_trip(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    num_experts: int,
    group: dist.ProcessGroup | None,
    run_experts: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
) -> torch.Tensor:
    """The usual PyTorch path: sort, `all_to_all_single` of a row for each (token, expert), group by
    expert, and the reverse with a weighted sum. Ranks hold equal shares of the experts.

    `run_experts` takes the grouped rows and the number of them for each of this rank's experts.
    """
    ranks = dist.get_world_size(group)
    tokens, top_k = ids.shape
    order = ids.flatten().argsort(stable=True)
    counts = torch.bincount(ids.flatten(), minlength=num_experts)
    rows = x.index_select(0, order // top_k)
    if ranks > 1:
        arrived_counts = torch.empty_like(counts)
        dist.all_to_all_single(arrived_counts, counts, group=group)
        sent, received = torch.stack([counts, arrived_counts]).view(2, ranks, -1).sum(2).tolist()
        arrived = rows.new_empty(sum(received), x.shape[1])
        dist.all_to_all_single(arrived, rows, received, sent, group=group)
        experts = torch.arange(num_experts // ranks, device=x.device).repeat(ranks)
        by_expert = experts.repeat_interleave(arrived_counts, output_size=len(arrived)).argsort(
            stable=True
        )
        grouped = arrived.index_select(0, by_expert)
        if run_experts is not None:
            grouped = run_experts(grouped, arrived_counts.view(ranks, -1).sum(0))
        arrived.index_copy_(0, by_expert, grouped)
        dist.all_to_all_single(rows, arrived, sent, received, group=group)
    elif run_experts is not None:
        rows = run_experts(rows, counts)
    by_slot = rows.index_select(0, order.argsort()).view(tokens, top_k, -1)
    return torch.bmm(weights.to(x.dtype).unsqueeze(1), by_slot).squeeze(1)


def bare_alltoallv(
    world: Any, ids: torch.Tensor, num_experts: int, row_bytes: int
) -> Callable[[], None]:
    """Two `MPI_Alltoallv` of K * T rows between buffers that exist: no sorting and no sum."""
    from mpi4py import MPI

    owners = ids.flatten().numpy() // (num_experts // world.size)
    sent = np.bincount(owners, minlength=world.size)
    received = np.empty_like(sent)
    world.Alltoall(sent, received)
    row = MPI.BYTE.Create_contiguous(row_bytes).Commit()
    out, back = (
        [np.ones(counts.sum() * row_bytes, np.uint8), counts.tolist(), row]
        for counts in (sent, received)
    )

    def round_trip() -> None:
        world.Alltoallv(out, back)
        world.Alltoallv(back, out)

    return round_trip
