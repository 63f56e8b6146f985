"""A round trip of dispatch and combine, beside its floor and its baselines."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from tokenferry import _native
from tokenferry.bench import ep_baselines, floor
from tokenferry.bench.timing import Stage, Timing, require_memory
from tokenferry.errors import Error
from tokenferry.experts import ExpertGroup


@dataclass(frozen=True)
class Shape:
    hidden: int
    top_k: int
    experts: int


@dataclass(frozen=True)
class Case:
    tokens: int
    timings: dict[str, Timing]
    buffer_bytes: int
    traffic_bytes: int
    """Of the rows that rank 0 sends and receives in one dispatch, a row for each (token, rank)."""


class RankStage(Stage):
    """Starts all ranks together, and counts the slowest."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # An empty dispatch lines ranks up within microseconds; Gloo's barrier takes hundreds.
        self._barrier = ExpertGroup(
            num_experts=1, hidden=1, top_k=1, dtype=torch.float32, device="cpu"
        )
        self._nothing = (torch.empty(0, 1), torch.empty(0, 1, dtype=torch.int32), torch.empty(0, 1))

    def line_up(self) -> None:
        # Twice: the first may have to wake a rank that slept.
        self._barrier.dispatch(*self._nothing)
        self._barrier.dispatch(*self._nothing)

    def slowest(self, seconds: list[float]) -> list[float]:
        values = torch.tensor(seconds, dtype=torch.float64)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.tolist()


class ExchangeBench:
    def __init__(self, shape: Shape, device: torch.device, mpi: Any) -> None:
        self._shape = shape
        self._device = device
        self._mpi = mpi
        self._ranks = dist.get_world_size()
        self._stage = RankStage(device)
        self._baseline: str | None = "pytorch"
        self._group: Any = None
        if self._ranks > 1 and device.type == "cpu":
            self._baseline = "pytorch_gloo"
        elif self._ranks > 1:
            # NCCL refuses two ranks on one GPU.
            self._baseline = "pytorch_nccl" if torch.cuda.device_count() >= self._ranks else None
            self._group = dist.new_group(backend="nccl") if self._baseline else None

    def measure(self, tokens: int, seconds: float) -> Case:
        shape, device = self._shape, self._device
        row_bytes = 2 * shape.hidden
        sharing = (
            self._ranks if device.type == "cpu" else -(-self._ranks // torch.cuda.device_count())
        )
        dist.barrier()
        require_memory(device, sharing * 11 * (shape.top_k + 1) * tokens * row_bytes)
        dist.barrier()
        torch.manual_seed(dist.get_rank())
        x = torch.randn(tokens, shape.hidden, device=device).bfloat16()
        scores, ids = torch.rand(tokens, shape.experts, device=device).topk(shape.top_k)
        weights = scores.softmax(1)

        with ExpertGroup(
            num_experts=shape.experts,
            hidden=shape.hidden,
            top_k=shape.top_k,
            max_tokens=tokens,
            device=device,
        ) as group:

            def round_trip() -> torch.Tensor:
                batch = group.dispatch(x, ids, weights)
                return group.combine(batch.x, batch)

            trips: dict[str, Callable[[], torch.Tensor]] = {"tokenferry": round_trip}
            if self._baseline:
                trips[self._baseline] = lambda: ep_baselines.torch_round_trip(
                    x, ids, weights, shape.experts, self._group
                )
            for name, trip in trips.items():  # The weights add up to 1.
                if not torch.allclose(trip(), x, rtol=0.05, atol=0.01):
                    raise Error(f"bench ep: {name} gave a wrong result at {tokens} tokens")
            moved = group.stats()

            size = (shape.top_k + 1) * tokens * row_bytes
            candidates: dict[str, Callable[[], object]] = {
                "floor": floor.memory_copy(size, device, _native.threads(self._ranks)),
                **trips,
            }
            if device.type == "cpu" and _native.threads(self._ranks) == 1:
                candidates["write_then_read"] = floor.write_then_read(
                    shape.top_k * tokens * row_bytes
                )
            if self._mpi is not None:
                candidates["mpi_alltoallv"] = ep_baselines.bare_alltoallv(
                    self._mpi, ids, shape.experts, row_bytes
                )
            timings = self._stage.compare(candidates, seconds)
            traffic = (moved["replies_sent"] + moved["replies_received"]) * row_bytes
            return Case(tokens, timings, group.stats()["buffer_bytes"], traffic)
