"""The experts modules of transformers: their weights, and their arithmetic on grouped rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from tokenferry.errors import InvalidArgument
from tokenferry.experts._batch import Batch

Exchange = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes hidden states, expert ids and weights, and returns the experts' weighted sum."""

# What configurations call the number of experts that a token chooses.
_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


class BaseExperts(ABC):
    """One layer's routed experts. By default each parameter stacks them along dimension 0."""

    weighted = True
    """False if the experts apply the routing weights themselves."""
    overlaps_shared_expert = True

    def __init__(self, name: str, module: Any, count: int, hidden: int) -> None:
        self.name, self.module, self.count, self.hidden = name, module, count, hidden
        self.own: Sequence[int] = range(count)

    @property
    @abstractmethod
    def weight(self) -> torch.Tensor:
        """A weight that tells the rows' type and device as they are now."""

    @abstractmethod
    def __call__(self, batch: Batch) -> torch.Tensor:
        """Runs this rank's experts."""

    @property
    def top_k(self) -> int:
        config = self.module.config
        top_k = next((getattr(config, n) for n in _TOP_K_NAMES if hasattr(config, n)), None)
        if not isinstance(top_k, int):
            raise InvalidArgument(
                f"spread_experts: the model's config must have one of {_TOP_K_NAMES}"
            )
        return top_k

    def check_loaded(self) -> None:
        for weight in self.module.parameters():
            if type(weight) is not nn.Parameter or weight.is_meta:
                raise InvalidArgument(
                    f"spread_experts: {self.name} must have plain, loaded weights, got a"
                    f" {type(weight).__name__} of {weight.dtype} on {weight.device}"
                )

    def keep(self, first: int, count: int) -> None:
        """Frees all other experts. It also works on the meta device, before the weights load."""
        self.own = range(first, first + count)
        for name, whole in list(self.module.named_parameters()) if count < self.count else ():
            own = whole.detach()[first : first + count].clone()
            setattr(self.module, name, nn.Parameter(own, whole.requires_grad))

    def check_movable(self, operation: str, ranks: int) -> None:
        """Refuses experts that `hold` cannot replace. All ranks come to the same verdict."""
        if any(type(weight) is not nn.Parameter for weight in self.module.parameters()):
            raise InvalidArgument(f"{operation}: {self.name} must have plain weights")

    def weights_of(self, expert: int) -> list[torch.Tensor]:
        """Of one of this rank's experts."""
        return [weight.detach()[self.own.index(expert)] for weight in self.module.parameters()]

    def outline(self) -> list[torch.Tensor]:
        """Like `weights_of` for any expert, on the meta device."""
        return [w.new_empty(w.shape[1:], device="meta") for w in self.module.parameters()]

    def hold(self, experts: list[int], arrived: dict[int, list[torch.Tensor]]) -> None:
        """Makes `experts` this rank's, in that order, or raises and changes nothing. `arrived` has
        the `weights_of` those that it lacks."""
        with torch.inference_mode(False), torch.no_grad():
            self._replace(experts, arrived)
        self.own = experts
        self.module._tokenferry_experts = tuple(experts)

    def _replace(self, experts: list[int], arrived: dict[int, list[torch.Tensor]]) -> None:
        sources = [arrived.get(expert) or self.weights_of(expert) for expert in experts]
        stacks = {}
        for index, (name, old) in enumerate(self.module.named_parameters()):
            new = old.new_empty(len(experts), *old.shape[1:])
            for slot, weights in zip(new, sources, strict=True):
                slot.copy_(weights[index])
            stacks[name] = nn.Parameter(new, old.requires_grad)
        for name, stack in stacks.items():
            setattr(self.module, name, stack)

    def install(self, exchange: Exchange) -> None:
        """Makes the model call `exchange` in place of these experts."""
        self.module.forward = exchange

    def tensors(self) -> dict[str, torch.Tensor]:
        """This rank's part of the model's state dict."""
        return local_state(self.module, self.name)

    def _no_rows(self, batch: Batch) -> torch.Tensor:
        # This rank takes part in a backward pass only if its result depends on the weights.
        nothing = (w.flatten()[:0].sum() for w in self.module.parameters() if w.requires_grad)
        return sum(nothing, batch.x) if torch.is_grad_enabled() else batch.x


class Experts(BaseExperts):
    """An unquantised module of transformers' experts interface."""

    def __init__(self, name: str, module: Any) -> None:
        self._up = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
        names = [self._up, "down_proj"]
        if module.has_bias:
            names += [f"{self._up}_bias", "down_proj_bias"]
        parameters = dict(module.named_parameters())
        if (
            set(parameters) != set(names)
            or getattr(module, "has_post_expert_norm", False)
            or module.down_proj.element_size() < 2
        ):
            raise InvalidArgument(
                f"spread_experts: {name} must hold just {sorted(names)}, in 16 bits or more and"
                f" without a norm, or be block-scaled FP8 or MXFP4, got {sorted(parameters)}"
            )
        shape = module.down_proj.shape
        super().__init__(name, module, shape[0], shape[2 if module.is_transposed else 1])

    @staticmethod
    def find(model: nn.Module) -> list["Experts"]:
        return [Experts(name, m) for name, m in model.named_modules() if has_interface(m)]

    @property
    def weight(self) -> torch.Tensor:
        weight: torch.Tensor = self.module.down_proj
        return weight

    def __call__(self, batch: Batch) -> torch.Tensor:
        if len(batch.x) == 0:
            return self._no_rows(batch)
        inner = self._project(batch.x, self._up, batch)
        gated = self._up == "gate_up_proj"
        inner = self.module._apply_gate(inner) if gated else self.module.act_fn(inner)
        return self._project(inner, "down_proj", batch)

    def _project(self, rows: torch.Tensor, name: str, batch: Batch) -> torch.Tensor:
        weight = getattr(self.module, name)
        out = grouped_product(rows, weight if self.module.is_transposed else weight.mT, batch)
        if self.module.has_bias:
            bias = getattr(self.module, f"{name}_bias")
            out += bias.repeat_interleave(batch.counts, dim=0, output_size=len(rows))
        return out.to(weight.dtype)


def has_interface(module: nn.Module) -> bool:
    """Whether transformers' `use_experts_implementation` has decorated the module's class."""
    return hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")


def grouped_product(rows: torch.Tensor, weight: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Multiplies each expert's rows by its matrix in `weight`, which is [experts, in, out]."""
    rows = rows.to(weight.dtype)
    # PyTorch's grouped product takes only matrices whose rows are multiples of 16 bytes.
    if all(size * weight.element_size() % 16 == 0 for size in weight.shape[1:]):
        return functional.grouped_mm(rows.contiguous(), weight, offs=batch.offsets[1:])
    bounds = pairwise(batch.offsets.tolist())
    return torch.cat([rows[a:b] @ one for one, (a, b) in zip(weight, bounds, strict=True)])


def rows_by_expert(batch: Batch) -> list[tuple[int, torch.Tensor]]:
    """The local index and the rows of each expert that has any."""
    bounds = enumerate(pairwise(batch.offsets.tolist()))
    return [(index, batch.x[a:b]) for index, (a, b) in bounds if a < b]


def local_state(module: nn.Module, name: str = "") -> dict[str, torch.Tensor]:
    """`state_dict()` without its hooks: the tensors as this rank holds them."""
    state: dict[str, torch.Tensor] = {}
    for path, child in module.named_modules(prefix=name, remove_duplicate=False):
        child._save_to_state_dict(state, f"{path}." if path else "", keep_vars=False)
    return state
