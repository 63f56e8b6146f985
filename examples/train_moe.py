"""Trains a small MoE on all ranks, beside the same model in plain PyTorch in one process:
torchrun --standalone --nproc-per-node 2 train_moe.py [--checkpoint]"""

import argparse
import os
from collections.abc import Callable

import torch
import torch.distributed as dist

# Imported later, as checkpointing does, this would keep the default group's threads alive until
# the interpreter ends, and they can then abort the process.
import torch.distributed.nn
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tokenferry

EXPERTS, HIDDEN, WIDTH, TOP_K, TOKENS = 8, 32, 64, 2, 512


class Model(nn.Module):
    """A shared projection, then a router and its experts. It keeps the experts in `held`."""

    def __init__(self, held: list[int]) -> None:
        super().__init__()
        torch.manual_seed(0)  # Every rank, and the plain run, starts from the same weights.
        self.project = nn.Linear(HIDDEN, HIDDEN)
        self.router = nn.Linear(HIDDEN, EXPERTS)
        self.up = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH)[held] / HIDDEN**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN)[held] / WIDTH**0.5)

    def expert(self, index: int, rows: Tensor) -> Tensor:
        return functional.silu(rows @ self.up[index]) @ self.down[index]

    def experts(self, batch: tokenferry.Batch) -> Tensor:
        runs = batch.x.split(batch.counts.tolist())
        return torch.cat([self.expert(index, rows) for index, rows in enumerate(runs)])

    def forward(self, x: Tensor, group: tokenferry.ExpertGroup | None) -> Tensor:
        h: Tensor = self.project(x)
        scores: Tensor = self.router(h)
        weights, ids = scores.softmax(1).topk(TOP_K)
        if group is not None:
            return h + group.apply(h, ids, weights, self.experts)
        every = torch.stack([self.expert(index, h) for index in range(EXPERTS)], 1)
        return h + (every.take_along_dim(ids[..., None], 1) * weights[..., None]).sum(1)


def examples(step: int, device: str) -> tuple[Tensor, Tensor]:
    """The tokens of all ranks together, and what the model should make of them."""
    teacher = torch.randn(HIDDEN, HIDDEN, generator=torch.Generator().manual_seed(0))
    x = torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(1 + step))
    return x.to(device), (x @ teacher / HIDDEN**0.5).abs().to(device)


def train(model: Model, backward: Callable[[int], float], steps: int) -> list[float]:
    # Unlike Adam, SGD would show a gradient of the wrong scale.
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    losses = []
    for step in range(steps):
        optimiser.zero_grad()
        losses.append(backward(step))
        optimiser.step()
    return losses


def train_plain(steps: int, device: str) -> list[float]:
    model = Model(list(range(EXPERTS))).to(device)

    def backward(step: int) -> float:
        x, wanted = examples(step, device)
        loss = functional.mse_loss(model(x, None), wanted)
        loss.backward()
        return loss.item()

    return train(model, backward, steps)


def train_on_ranks(
    group: tokenferry.ExpertGroup, steps: int, device: str, recompute: bool
) -> list[float]:
    model = Model(group.local_experts).to(device)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def backward(step: int) -> float:
        x, wanted = (whole.tensor_split(ranks)[rank] for whole in examples(step, device))
        y = checkpoint(model, x, group, use_reentrant=False) if recompute else model(x, group)
        # This rank's share of the mean over all tokens, so that the ranks' gradients add up.
        loss = functional.mse_loss(y, wanted, reduction="sum") / (TOKENS * HIDDEN)
        loss.backward()
        # An expert's gradient is already whole: the backward pass brought it every rank's rows.
        for shared in (*model.project.parameters(), *model.router.parameters()):
            assert shared.grad is not None
            dist.all_reduce(shared.grad)
        total = loss.detach()
        dist.all_reduce(total)
        return total.item()

    return train(model, backward, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--checkpoint", action="store_true", help="recompute the activations")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    device = "cpu"
    if torch.cuda.is_available():
        device = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
        torch.cuda.set_device(device)
    with tokenferry.ExpertGroup(
        num_experts=EXPERTS, hidden=HIDDEN, top_k=TOP_K, dtype=torch.float32, device=device
    ) as group:
        losses = train_on_ranks(group, options.steps, device, options.checkpoint)
    if dist.get_rank() == 0:
        print(f"step  loss on {dist.get_world_size()} ranks  in one process")
        for step, plain in enumerate(train_plain(options.steps, device)):
            if step % 5 == 0 or step == options.steps - 1:
                print(f"{step:4}  {losses[step]:15.6f}  {plain:14.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
