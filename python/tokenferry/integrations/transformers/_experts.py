"""The experts modules of transformers: their weights, and their arithmetic on grouped rows."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from tokenferry.errors import InvalidArgument
from tokenferry.experts._batch import Batch


class Experts:
    """A module of transformers' experts interface, which stacks all experts along dimension 0."""

    def __init__(self, name: str, module: Any) -> None:
        self.module = module
        self._up = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
        self._names = [self._up, "down_proj"]
        if module.has_bias:
            self._names += [f"{self._up}_bias", "down_proj_bias"]
        parameters = dict(module.named_parameters())
        if set(parameters) != set(self._names) or getattr(module, "has_post_expert_norm", False):
            raise InvalidArgument(
                f"spread_experts: {name} must hold just {sorted(self._names)}, as unquantised"
                f" experts without a norm do, got {sorted(parameters)}"
            )
        for weight in parameters.values():
            if type(weight) is not nn.Parameter or weight.is_meta or weight.element_size() < 2:
                raise InvalidArgument(
                    f"spread_experts: {name} must have plain, loaded weights, got a"
                    f" {type(weight).__name__} of {weight.dtype} on {weight.device}"
                )
        self.count: int = module.down_proj.shape[0]
        self.hidden: int = module.down_proj.shape[2 if module.is_transposed else 1]

    @staticmethod
    def find(model: nn.Module) -> list["Experts"]:
        return [
            Experts(name, module)
            for name, module in model.named_modules()
            if hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")
        ]

    @property
    def weight(self) -> torch.Tensor:
        """A weight that tells the type and device as they are now."""
        weight: torch.Tensor = self.module.down_proj
        return weight

    def keep(self, first: int, count: int) -> None:
        """Frees all other experts."""
        for name in self._names:
            whole = getattr(self.module, name)
            if count < self.count:
                own = whole.detach()[first : first + count].clone()
                setattr(self.module, name, nn.Parameter(own, whole.requires_grad))

    def __call__(self, batch: Batch) -> torch.Tensor:
        if len(batch.x) == 0:
            # This rank takes part in a backward pass only if its result depends on the weights.
            nothing = (weight[:0].sum() for weight in self.module.parameters())
            return sum(nothing, batch.x) if torch.is_grad_enabled() else batch.x
        inner = self._project(batch.x, self._up, batch)
        gated = self._up == "gate_up_proj"
        inner = self.module._apply_gate(inner) if gated else self.module.act_fn(inner)
        return self._project(inner, "down_proj", batch)

    def _project(self, rows: torch.Tensor, name: str, batch: Batch) -> torch.Tensor:
        weight = getattr(self.module, name)
        weight = weight if self.module.is_transposed else weight.mT
        rows = rows.to(weight.dtype)
        # The grouped product takes only matrices whose rows are multiples of 16 bytes.
        if all(size * weight.element_size() % 16 == 0 for size in weight.shape[1:]):
            out = functional.grouped_mm(rows.contiguous(), weight, offs=batch.offsets[1:])
        else:
            bounds = pairwise(batch.offsets.tolist())
            out = torch.cat([rows[a:b] @ one for one, (a, b) in zip(weight, bounds, strict=True)])
        if self.module.has_bias:
            bias = getattr(self.module, f"{name}_bias")
            out += bias.repeat_interleave(batch.counts, dim=0, output_size=len(rows))
        return out.to(weight.dtype)
