"""Runs a block's shared expert early, while the routed tokens travel."""

from typing import Any

import torch
from torch import nn

SHARED_NAMES = ("shared_experts", "shared_expert", "shared_mlp")


class SharedExpert:
    """Stands in for the module's `forward`. Blocks call it in many ways, so it runs early only once
    a pass has shown that the block gives it its own input, after the routed experts."""

    def __init__(self, block: nn.Module, module: nn.Module) -> None:
        self._forward = module.forward
        self._input: object = None
        self._routed = False
        self._follows = False
        self._result: torch.Tensor | None = None
        module.forward = self._take
        block.register_forward_pre_hook(lambda _, inputs: self._start(*inputs[:1]))
        block.register_forward_hook(lambda *_: self._start(), always_call=True)

    @staticmethod
    def of(model: nn.Module, experts: nn.Module) -> "SharedExpert | None":
        block = next((m for m in model.modules() if experts in m.children()), None)
        for name in SHARED_NAMES:
            if block is not None and isinstance(module := getattr(block, name, None), nn.Module):
                return SharedExpert(block, module)
        return None

    def run_early(self) -> None:
        self._routed = True
        if self._follows and self._input is not None:
            self._result = self._forward(self._input)

    def _start(self, given: object = None) -> None:
        self._input, self._routed, self._result = given, False, None

    def _take(self, *inputs: Any, **named: Any) -> Any:
        result, self._result = self._result, None
        follows = self._routed and not named and len(inputs) == 1 and inputs[0] is self._input
        # Checkpointing repeats a pass with gradients, and needs the same order then.
        if self._routed and not torch.is_grad_enabled():
            self._follows = follows
        return result if follows and result is not None else self._forward(*inputs, **named)
