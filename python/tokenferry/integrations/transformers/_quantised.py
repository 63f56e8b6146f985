"""Experts that stay quantised, and run through their module's own arithmetic."""

from functools import partial
from typing import Any

import torch
from torch import nn

from tokenferry.errors import InvalidArgument
from tokenferry.experts._batch import Batch
from tokenferry.integrations.transformers._experts import BaseExperts, Exchange, rows_by_expert

_PROJECTIONS = ("gate_up_proj", "down_proj")


class _Quantised(BaseExperts):
    def keep(self, first: int, count: int) -> None:
        super().keep(first, count)
        self.module.num_experts = count

    def hold(self, experts: list[int], arrived: dict[int, list[torch.Tensor]]) -> None:
        super().hold(experts, arrived)
        self.module.num_experts = len(experts)

    def __call__(self, batch: Batch) -> torch.Tensor:
        """To the module, each row is a token that has chosen one local expert with weight 1."""
        if len(batch.x) == 0:
            return self._no_rows(batch)
        ids = torch.repeat_interleave(batch.counts.long(), output_size=len(batch.x)).unsqueeze(1)
        ones = batch.x.new_ones(ids.shape)
        out: torch.Tensor = type(self.module).forward(self.module, batch.x, ids, ones)
        return out.to(batch.x.dtype)


class Fp8Experts(_Quantised):
    """transformers' `FP8Experts`: weights and block scales, each stacked by expert."""

    def __init__(self, name: str, module: Any, model: nn.Module) -> None:
        super().__init__(name, module, len(module.down_proj), module.hidden_dim)
        if module.config._experts_implementation == "deepgemm_megamoe":
            raise InvalidArgument(
                "spread_experts: experts_implementation must not be deepgemm_megamoe, which"
                " exchanges the tokens itself"
            )
        self._model = model

    @property
    def weight(self) -> torch.Tensor:
        # The router and the scales may be FP32 in a 16-bit model. The embedding comes first.
        return next(w for w in self._model.parameters() if w.element_size() > 1)


class Mxfp4Experts(_Quantised):
    """gpt-oss's `Mxfp4GptOssExperts`. Once loaded, its weights are in a layout of Triton's, and are
    no parameters. Its block fuses routing with the experts, so this replaces the block's `forward`.
    """

    def __init__(self, name: str, module: Any, block: Any) -> None:
        super().__init__(name, module, module.num_experts, module.hidden_size)
        self._block = block

    @property
    def weight(self) -> torch.Tensor:
        weight: torch.Tensor = self._block.router.weight
        return weight

    @property
    def top_k(self) -> int:
        return int(self._block.router.top_k)

    def check_loaded(self) -> None:
        raise InvalidArgument(
            f"spread_experts: {self.name} is MXFP4, which cannot be divided once it is loaded;"
            " use load_spread"
        )

    def check_movable(self, operation: str, ranks: int) -> None:
        raise InvalidArgument(
            f"{operation}: {self.name} is MXFP4, whose experts cannot move once they are loaded"
        )

    def install(self, exchange: Exchange) -> None:
        self._block.forward = partial(self._run_block, exchange)

    def tensors(self) -> dict[str, torch.Tensor]:
        state = super().tensors()
        for projection in _PROJECTIONS:
            key = f"{self.name}.{projection}"
            state[f"{key}_blocks"], state[f"{key}_scales"] = self._published(projection)
        return state

    def __call__(self, batch: Batch) -> torch.Tensor:
        if len(batch.x) == 0 or batch.x.device.type == "cuda":
            return super().__call__(batch)
        # Elsewhere transformers has only a kernel for the whole block, router included.
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        packed = {projection: self._published(projection) for projection in _PROJECTIONS}

        def project(rows: torch.Tensor, projection: str, expert: int) -> torch.Tensor:
            blocks, scales = (tensor[expert : expert + 1] for tensor in packed[projection])
            weight = convert_moe_packed_tensors(blocks, scales, dtype=rows.dtype)[0]
            bias = getattr(self.module, f"{projection}_bias")[expert]
            return torch.addmm(bias.to(rows.dtype), rows, weight)

        limit, outs = self.module.limit, []
        for expert, rows in rows_by_expert(batch):
            both = project(rows, "gate_up_proj", expert)
            gate, up = both[:, ::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
            inner = (up + 1) * gate * torch.sigmoid(gate * self.module.alpha)
            outs.append(project(inner, "down_proj", expert))
        return torch.cat(outs)

    def _published(self, projection: str) -> tuple[torch.Tensor, torch.Tensor]:
        """The blocks and the scales, as a checkpoint has them."""
        from transformers.integrations.mxfp4 import Mxfp4ReverseDeserialize

        key = f"{self.name.rpartition('.')[2]}.{projection}"
        found = Mxfp4ReverseDeserialize(None).convert({}, self._block, f"{key}_blocks")
        return found[f"{key}_blocks"], found[f"{key}_scales"]

    def _run_block(
        self, exchange: Exchange, hidden_states: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits, scores, ids = self._block.router(hidden_states.reshape(-1, self.hidden))
        return exchange(hidden_states, ids, scores), logits
