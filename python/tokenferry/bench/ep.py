"""A round trip of dispatch and combine, beside its floor and its baselines."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from tokenferry import _native
from tokenferry._backends import choose_backend
from tokenferry.bench import ep_baselines, floor
from tokenferry.bench.timing import Candidates, Stage, Timing, require_memory
from tokenferry.credentials import Credentials
from tokenferry.errors import Error
from tokenferry.experts import ExpertGroup

Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Shape:
    hidden: int
    top_k: int
    experts: int

    def inputs(
        self, tokens: int, device: torch.device, dtype: torch.dtype = torch.bfloat16
    ) -> Inputs:
        """Normal rows, evenly routed. A token's weights add up to 1."""
        torch.manual_seed(dist.get_rank())
        x = torch.randn(tokens, self.hidden, device=device).to(dtype)
        scores, ids = torch.rand(tokens, self.experts, device=device).topk(self.top_k)
        return x, ids, scores.softmax(1)

    def group(self, stage: "RankStage", tokens: int, **options: Any) -> ExpertGroup:
        return ExpertGroup(
            stage.network,
            backend=stage.backend,
            num_experts=self.experts,
            hidden=self.hidden,
            top_k=self.top_k,
            max_tokens=tokens,
            device=stage.device,
            **options,
        )


@dataclass(frozen=True)
class Case:
    tokens: int
    timings: dict[str, Timing]
    buffer_bytes: int
    traffic_bytes: int
    """Of the rows that rank 0 sends and receives in one dispatch, a row for each (token, rank)."""
    network_bytes: dict[str, int]
    """What all ranks send to other hosts in a round trip. Empty on one host."""


class RankStage(Stage):
    """Starts all ranks together, and counts the slowest."""

    def __init__(self, device: torch.device, backend: str = "auto") -> None:
        super().__init__(device)
        self.backend = choose_backend("bench", backend, device)
        # An empty dispatch lines ranks up within microseconds; Gloo's barrier takes hundreds.
        self._barrier = ExpertGroup(
            num_experts=1, hidden=1, top_k=1, dtype=torch.float32, device="cpu", algorithm="direct"
        )
        self._nothing = (torch.empty(0, 1), torch.empty(0, 1, dtype=torch.int32), torch.empty(0, 1))
        self.hosts = self._barrier._native.hosts()
        self.own_host = next(members for members in self.hosts if dist.get_rank() in members)
        self.sharing = len(self.own_host)
        """How many ranks use this one's memory."""
        self.baseline: str | None = "pytorch"
        """The name of PyTorch's path, which runs on `baseline_group`. None if it cannot run."""
        self.baseline_group: Any = None
        if device.type != "cpu":
            self.sharing = -(-self.sharing // torch.get_device_module(device).device_count())
        if dist.get_world_size() > 1 and device.type == "cpu":
            self.baseline = "pytorch_gloo"
        elif dist.get_world_size() > 1:
            # NCCL and HCCL refuse two ranks on one device.
            name = dist.get_default_backend_for_device(device)
            self.baseline = f"pytorch_{name}" if self.slowest([self.sharing]) == [1] else None
            self.baseline_group = dist.new_group(backend=name) if self.baseline else None
        on_collectives = len(self.hosts) > 1 or self.backend == "torch"
        self.network = self.baseline_group if on_collectives else None
        """The group for tokenferry, whose rows then travel on the baseline's kind of link."""

    def line_up(self) -> None:
        # Twice: the first may have to wake a rank that slept.
        self._barrier.dispatch(*self._nothing)
        self._barrier.dispatch(*self._nothing)

    def slowest(self, seconds: list[float]) -> list[float]:
        values = torch.tensor(seconds, dtype=torch.float64)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.tolist()

    def total(self, value: float) -> float:
        values = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(values)
        return values.item()

    def require_memory(self, own_bytes: int) -> None:
        """All ranks look before any allocates."""
        dist.barrier()
        require_memory(self.device, self.sharing * own_bytes)
        dist.barrier()

    def in_turns(self, candidates: Candidates, turns: int) -> dict[str, Timing]:
        """One round each in every turn, for candidates that are warm and too slow for `compare`."""
        rounds = [[*map(self.once, candidates.values())] for _ in range(turns)]
        samples = zip(candidates, zip(*rounds, strict=True), strict=True)
        return {name: Timing.of(self.slowest([*values])) for name, values in samples}


def round_trip(group: ExpertGroup, inputs: Inputs) -> torch.Tensor:
    batch = group.dispatch(*inputs)
    return group.combine(batch.x, batch)


def check_round_trip(name: str, y: torch.Tensor, x: torch.Tensor) -> None:
    if not torch.allclose(y, x, rtol=0.05, atol=0.01):
        raise Error(f"{name} gave a wrong result at {len(x)} tokens")


class ExchangeBench:
    """With `credentials`, a sealed group runs beside the plain one."""

    def __init__(
        self,
        shape: Shape,
        device: torch.device,
        mpi: Any,
        algorithm: str = "auto",
        credentials: Credentials | None = None,
        backend: str = "auto",
    ) -> None:
        self.stage = RankStage(device, backend)
        self._shape = shape
        self._mpi = mpi
        self._algorithm = algorithm
        self._credentials: dict[str, Credentials | None] = {"tokenferry": None}
        if credentials is not None:
            self._credentials["tokenferry_sealed"] = credentials

    def measure(self, tokens: int, seconds: float) -> Case:
        shape, stage = self._shape, self.stage
        row_bytes = 2 * shape.hidden
        size = (shape.top_k + 1) * tokens * row_bytes
        stage.require_memory((9 + 2 * len(self._credentials)) * size)
        inputs = x, ids, _ = shape.inputs(tokens, stage.device)

        with ExitStack() as stack:
            groups = {
                name: stack.enter_context(
                    shape.group(stage, tokens, algorithm=self._algorithm, credentials=proof)
                )
                for name, proof in self._credentials.items()
            }
            trips: dict[str, Callable[[], torch.Tensor]] = {
                name: partial(round_trip, group, inputs) for name, group in groups.items()
            }
            if stage.baseline:
                trips[stage.baseline] = partial(
                    ep_baselines.torch_round_trip, *inputs, shape.experts, stage.baseline_group
                )
            before = {name: group.stats()["network_bytes"] for name, group in groups.items()}
            for name, trip in trips.items():
                check_round_trip(f"bench ep: {name}", trip(), x)
            moved = groups["tokenferry"].stats()
            sent = {name: groups[name].stats()["network_bytes"] - before[name] for name in groups}
            if stage.baseline:
                owners = ids.cpu() // (shape.experts // dist.get_world_size())
                away = torch.isin(owners, torch.tensor(stage.own_host), invert=True)
                sent[stage.baseline] = 2 * int(away.sum()) * row_bytes
            network = {name: int(stage.total(sent[name])) for name in sent if len(stage.hosts) > 1}

            threads = _native.threads(len(stage.own_host))
            candidates: dict[str, Callable[[], object]] = {
                "floor": floor.memory_copy(size, stage.device, threads),
                **trips,
            }
            # Hosts may differ in their threads, and all ranks must run the same candidates.
            if stage.device.type == "cpu" and stage.slowest([threads]) == [1]:
                candidates["write_then_read"] = floor.write_then_read(
                    shape.top_k * tokens * row_bytes
                )
            if self._mpi is not None:
                candidates["mpi_alltoallv"] = ep_baselines.bare_alltoallv(
                    self._mpi, ids, shape.experts, row_bytes
                )
            timings = stage.compare(candidates, seconds)
            traffic = (moved["replies_sent"] + moved["replies_received"]) * row_bytes
            buffers = groups["tokenferry"].stats()["buffer_bytes"]
            return Case(tokens, timings, buffers, traffic, network)
