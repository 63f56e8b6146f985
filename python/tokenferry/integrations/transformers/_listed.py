"""Experts in an `nn.ModuleList`, which their block calls one by one, as openPangu's does."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from tokenferry.errors import InvalidArgument
from tokenferry.experts._batch import Batch
from tokenferry.integrations.transformers._experts import BaseExperts, Exchange, rows_by_expert
from tokenferry.integrations.transformers._shared import SHARED_NAMES


class RemoteExpert(nn.Module):
    """Holds the place of an expert that another rank has."""

    def add_empty_weight(self, path: str, weight: nn.Parameter) -> None:
        *parents, name = path.split(".")
        module: nn.Module = self
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, nn.Module())
            module = module.get_submodule(parent)
        module.register_parameter(name, weight)


class ListedExperts(BaseExperts):
    """Each such block routes in its own way, inside its `forward`. So the block runs twice: the
    first run only notes which rows it gives to which expert. These rows cross in one exchange, and
    in the second run each expert hands back its results."""

    overlaps_shared_expert = False

    def __init__(self, name: str, module: nn.ModuleList, block: nn.Module, model: Any) -> None:
        config = getattr(model, "config", None)
        hidden = getattr(config and config.get_text_config(), "hidden_size", None)
        if not isinstance(hidden, int):
            raise InvalidArgument("spread_experts: the model's config must have hidden_size")
        if not all(isinstance(expert, nn.Module) for expert in module):
            raise InvalidArgument(f"spread_experts: {name} must hold every expert, but has gaps")
        super().__init__(name, module, len(module), hidden)
        self._block, self._model = block, model
        kinds = {(type(e), *(w.shape for w in _tensors(e))) for e in module}
        self._alike = len(kinds) == 1
        self._forwards: list[Callable[[torch.Tensor], torch.Tensor]] = []
        self._trained: dict[str, bool] = {}  # For each weight of an expert, its `requires_grad`.
        self._calls: list[tuple[int, torch.Tensor]] | None = None
        self._results: list[torch.Tensor] | None = None

    @property
    def weight(self) -> torch.Tensor:
        # A rank may have no expert, and a router may be FP32 in a 16-bit model.
        return next(w for w in self._model.parameters() if w.element_size() > 1)  # type: ignore[no-any-return]

    @property
    def top_k(self) -> int:
        return 1

    def keep(self, first: int, count: int) -> None:
        self.own = range(first, first + count)
        self._trained = {name: w.requires_grad for name, w in self.module[0].named_parameters()}
        for index in set(range(self.count)) - set(self.own):
            self.module[index] = RemoteExpert()

    def check_movable(self, operation: str, ranks: int) -> None:
        if not self._alike or self.count < ranks:  # A new expert is made after one that is there.
            raise InvalidArgument(
                f"{operation}: {self.name} must hold experts of one class and shape, and at least"
                f" one for each of {ranks} ranks"
            )

    def weights_of(self, expert: int) -> list[torch.Tensor]:
        return [tensor.detach() for tensor in _tensors(self.module[expert])]

    def outline(self) -> list[torch.Tensor]:
        return [tensor.to("meta") for tensor in self.weights_of(self.own[0])]

    def _replace(self, experts: list[int], arrived: dict[int, list[torch.Tensor]]) -> None:
        pattern, made = self.module[self.own[0]], {}
        forwards = dict(zip(self.own, self._forwards, strict=True))
        for expert in set(experts) - set(self.own):
            # `deepcopy` takes what it finds here for the copies of those objects.
            copies: dict[int, Any] = {id(pattern.forward): None}
            if (config := getattr(pattern, "config", None)) is not None:
                copies[id(config)] = config
            for old, weight in zip(_tensors(pattern), arrived[expert], strict=True):
                new = torch.empty_like(old).copy_(weight)
                is_parameter = isinstance(old, nn.Parameter)
                copies[id(old)] = nn.Parameter(new, old.requires_grad) if is_parameter else new
            made[expert], forwards[expert] = copy.deepcopy((pattern, self._forwards[0]), copies)
        made |= {expert: RemoteExpert() for expert in set(self.own) - set(experts)}
        for expert, module in made.items():
            module.forward = partial(self._call_expert, expert)
            self.module[expert] = module
        self._forwards = [forwards[expert] for expert in experts]

    def install(self, exchange: Exchange) -> None:
        if not self.own:
            # As with stacked experts, a rank without any has empty weights. It then takes the same
            # steps as the others in the backward pass, in clipping and in each refusal.
            for name, trained in self._trained.items():
                empty = nn.Parameter(self.weight.new_empty(0), trained)
                self.module[0].add_empty_weight(name, empty)
        self._forwards = [self.module[index].forward for index in self.own]
        for index, expert in enumerate(self.module):
            expert.forward = partial(self._call_expert, index)
        for name in SHARED_NAMES:
            if isinstance(shared := getattr(self._block, name, None), nn.Module):
                shared.forward = partial(self._call_shared, shared.forward)
        self._block.forward = partial(self._run_block, self._block.forward, exchange)

    def __call__(self, batch: Batch) -> torch.Tensor:
        outs = [self._forwards[index](rows) for index, rows in rows_by_expert(batch)]
        if not outs:
            return self._no_rows(batch)
        return torch.cat(outs).to(batch.x.dtype)

    def _run_block(
        self, forward: Callable[..., Any], exchange: Exchange, *inputs: Any, **named: Any
    ) -> Any:
        calls: list[tuple[int, torch.Tensor]] = []
        self._calls = calls
        try:
            forward(*inputs, **named)
            self._results = self._exchange(exchange, calls) if calls else []
            sent, self._calls = calls, []
            out = forward(*inputs, **named)
            if not _same(sent, self._calls):
                raise self._not_repeatable()
            return out
        finally:
            self._calls = self._results = None

    def _exchange(
        self, exchange: Exchange, calls: list[tuple[int, torch.Tensor]]
    ) -> list[torch.Tensor]:
        x = torch.cat([rows for _, rows in calls])
        sizes = [len(rows) for _, rows in calls]
        ids = torch.tensor([index for index, _ in calls]).repeat_interleave(torch.tensor(sizes))
        y = exchange(x, ids.to(x.device), x.new_ones(len(x)))
        return [part.clone() for part in y.split(sizes)]  # Blocks scale them in place.

    def _call_expert(self, index: int, x: torch.Tensor) -> torch.Tensor:
        if self._calls is None:
            raise InvalidArgument(
                f"spread_experts: only the forward of its block may call {self.name}.{index}"
            )
        if x.shape[-1] != self.hidden:
            raise InvalidArgument(
                f"spread_experts: {self.name} must take rows of hidden_size = {self.hidden},"
                f" got {x.shape[-1]}"
            )
        if x.numel() == 0:
            return torch.zeros_like(x)
        self._calls.append((index, x.reshape(-1, self.hidden)))
        if self._results is None:
            return torch.zeros_like(x)
        turn = len(self._calls) - 1
        if turn >= len(self._results) or self._results[turn].numel() != x.numel():
            raise self._not_repeatable()
        return self._results[turn].view(x.shape)

    def _call_shared(self, forward: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
        """The first run's result is thrown away, so it skips the shared expert."""
        if self._calls is not None and self._results is None and len(inputs) == 1:
            return torch.zeros_like(inputs[0])
        return forward(*inputs, **named)

    def _not_repeatable(self) -> InvalidArgument:
        return InvalidArgument(
            f"spread_experts: the block of {self.name} must give its experts the same rows each"
            " time that it runs on one input, so without noise or dropout"
        )


def _tensors(expert: nn.Module) -> list[torch.Tensor]:
    return [*expert.parameters(), *expert.buffers()]


def _same(first: list[tuple[int, torch.Tensor]], second: list[tuple[int, torch.Tensor]]) -> bool:
    if [index for index, _ in first] != [index for index, _ in second]:
        return False
    if not first:
        return True
    a, b = (torch.cat([rows.detach() for _, rows in calls]) for calls in (first, second))
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))  # As bytes, for a NaN's sake.
