"""One rank's part in an MoE layer, and the schedules that `bench overlap` compares."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tokenferry.bench.layer_experts import Experts
from tokenferry.errors import Error
from tokenferry.experts import ExpertGroup, _Setup
from tokenferry.experts._batch import Batch, Handle

Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Shape:
    tokens: int
    hidden: int
    top_k: int
    experts: int

    def group(self, device: torch.device, ranks: object, static: bool = False) -> ExpertGroup:
        return ExpertGroup(
            num_experts=self.experts,
            hidden=self.hidden,
            top_k=self.top_k,
            max_tokens=self.tokens,
            device=device,
            static=static,
            _setup=_Setup(ranks=ranks),
        )

    def inputs(self, device: torch.device, seed: int) -> Inputs:
        """Uniform routing, with weights that add up to 1: a bare round trip returns the tokens."""
        torch.manual_seed(seed)
        x = torch.randn(self.tokens, self.hidden, device=device).bfloat16()
        scores, ids = torch.rand(self.tokens, self.experts, device=device).topk(self.top_k)
        return x, ids, scores.softmax(1)


@dataclass
class Party:
    """Without `experts`, rows go back as they came."""

    group: ExpertGroup
    inputs: Inputs
    experts: Experts | None = None
    pace: Callable[[], None] = lambda: None
    """Follows each step. A loopback peer waits here for the measured rank's."""

    def up(self, batch: Batch) -> torch.Tensor:
        rows = self.experts.up(batch) if self.experts else batch.x
        self.pace()
        return rows

    def down(self, rows: torch.Tensor, batch: Batch) -> torch.Tensor:
        rows = self.experts.down(rows, batch) if self.experts else rows
        self.pace()
        return rows

    def work(self, batch: Batch) -> torch.Tensor:
        return self.down(self.up(batch), batch)


def exchange(party: Party, layers: int = 1) -> torch.Tensor:
    x, ids, weights = party.inputs
    for _ in range(layers):
        batch = party.group.dispatch(x, ids, weights)
        x = party.group.combine(batch.x, batch)
    return x


def serial(party: Party, layers: int = 1) -> torch.Tensor:
    x, ids, weights = party.inputs
    for _ in range(layers):
        batch = party.group.dispatch(x, ids, weights)
        x = party.group.combine(party.work(batch), batch)
    return x


def applied(party: Party, parts: int | None) -> torch.Tensor:
    return party.group.apply(*party.inputs, party.work, parts=parts)


def microbatches(party: Party, layers: int) -> torch.Tensor:
    """The two halves of the tokens take turns at the experts. One's combine travels beside the
    other's first product, and its dispatch to the next layer beside the second."""
    group = party.group
    xs, ids, weights = (tensor.tensor_split(2) for tensor in party.inputs)
    going = [group.dispatch(xs[half], ids[half], weights[half], wait=False) for half in (0, 1)]
    coming: dict[int, Handle[torch.Tensor]] = {}
    for turn in range(2 * layers):
        half, other = turn % 2, 1 - turn % 2
        batch = going[half].wait()
        rows = party.up(batch)
        if 0 < turn < 2 * layers - 1:
            x = coming.pop(other).wait()
            going[other] = group.dispatch(x, ids[other], weights[other], wait=False)
        coming[half] = group.combine(party.down(rows, batch), batch, wait=False)
    return torch.cat([coming[half].wait() for half in (0, 1)])


def require_close(name: str, got: torch.Tensor, wanted: torch.Tensor, share: float = 0.02) -> None:
    """Row by row, so that one misplaced row shows, and against no less than a typical row."""
    norms = wanted.float().norm(dim=1)
    limits = share * norms.clamp(min=norms.mean())
    if got.shape != wanted.shape or not ((got.float() - wanted).norm(dim=1) <= limits).all():
        raise Error(f"bench overlap: {name} gave a wrong result")
