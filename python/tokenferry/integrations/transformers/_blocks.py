"""Finds a model's routed experts, in each of the forms in which they are published."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from tokenferry.errors import InvalidArgument
from tokenferry.experts._batch import Batch
from tokenferry.integrations.transformers._experts import (
    BaseExperts,
    Exchange,
    Experts,
    grouped_product,
    has_interface,
)
from tokenferry.integrations.transformers._listed import ListedExperts
from tokenferry.integrations.transformers._quantised import Fp8Experts, Mxfp4Experts


class NoExperts(InvalidArgument):
    """The model has no experts in a form that is known here."""


def find_experts(operation: str, model: nn.Module) -> list[BaseExperts]:
    """In the model's order. The weights may still be on the meta device."""
    layers: list[BaseExperts] = (
        [Experts("", model)] if has_interface(model) else list(_find(model, "", model))
    )
    if not layers:
        raise NoExperts(
            f"{operation}: the model must have layers that use transformers' experts interface, or"
            f" an nn.ModuleList named experts, and {type(model).__name__} has none"
        )
    if len(slots := {layer.top_k for layer in layers}) > 1:
        raise InvalidArgument(f"{operation}: all layers must have one top-k, got {sorted(slots)}")
    return layers


def _find(model: nn.Module, prefix: str, block: nn.Module) -> Iterator[BaseExperts]:
    for key, module in block.named_children():
        # By name, since importing these classes would load their models and kernels.
        name, kind = prefix + key, type(module).__name__
        if kind == "FP8Experts":
            yield Fp8Experts(name, module, model)
        elif kind == "Mxfp4GptOssExperts":
            yield Mxfp4Experts(name, module, block)
        elif kind == "Llama4TextExperts" and not has_interface(module):
            yield Llama4Experts(name, module, block)
        elif has_interface(module):
            yield Experts(name, module)
        elif key == "experts" and isinstance(module, nn.ModuleList) and len(module) > 0:
            yield ListedExperts(name, module, block, model)
        else:
            yield from _find(model, f"{name}.", module)


class Llama4Experts(BaseExperts):
    """Llama 4 weights an expert's input, not its output. Its own block gives every token to every
    expert, mostly with a weight of zero, so this replaces the block's `forward`."""

    weighted = False
    overlaps_shared_expert = False

    def __init__(self, name: str, module: Any, block: Any) -> None:
        super().__init__(name, module, len(module.down_proj), module.hidden_size)
        self._block = block

    @property
    def weight(self) -> torch.Tensor:
        weight: torch.Tensor = self.module.down_proj
        return weight

    @property
    def top_k(self) -> int:
        return int(self._block.top_k)

    def install(self, exchange: Exchange) -> None:
        self._block.forward = partial(self._run_block, exchange)

    def __call__(self, batch: Batch) -> torch.Tensor:
        rows = batch.x * batch.weights.unsqueeze(1).to(batch.x.dtype)
        if len(rows) == 0:
            return rows + self._no_rows(batch)
        gate, up = grouped_product(rows, self.module.gate_up_proj, batch).chunk(2, dim=-1)
        out = grouped_product(up * self.module.act_fn(gate), self.module.down_proj, batch)
        return out.to(batch.x.dtype)

    def _run_block(
        self, exchange: Exchange, hidden_states: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        x = hidden_states.reshape(-1, self.hidden)
        scores, logits = self._block.router(x)
        ids = logits.topk(self.top_k, dim=1).indices
        return self._block.shared_expert(x) + exchange(x, ids, scores.gather(1, ids)), logits
