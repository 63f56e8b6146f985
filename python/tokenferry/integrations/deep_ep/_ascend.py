"""`Buffer` on an NPU, where SGLang expects the layouts of sgl-kernel-npu's DeepEP.

In both modes there is a row for each slot, sorted by expert and without gaps. Quantised rows are
INT8, with one scale for each. Combine applies the router's weights in normal mode too.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenferry.errors import InvalidArgument
from tokenferry.experts._calls import unit_stride
from tokenferry.experts._engine import Outcome
from tokenferry.integrations.deep_ep._groups import Groups
from tokenferry.integrations.deep_ep._low_latency import Padded, SlotHandle
from tokenferry.integrations.deep_ep._normal import Planes, Routing


def wants_int8(operation: str, x: Tensor, quant_mode: object) -> bool:
    if quant_mode is not None and x.device.type != "npu":
        raise InvalidArgument(f"{operation}: quant_mode is only for an NPU, but x is on {x.device}")
    if quant_mode not in (None, "bf16", "int8"):
        raise InvalidArgument(
            f"{operation}: quant_mode must be None, 'bf16' or 'int8', got {quant_mode!r}"
        )
    return quant_mode == "int8"


@dataclass(frozen=True, eq=False)
class AscendRouting(Routing):
    def scatter(self, planes: Planes, beside: bool) -> Planes:
        raise InvalidArgument("dispatch: handle is not supported on an NPU; use ElasticBuffer")

    def combine(self, planes: Planes, beside: bool) -> Planes:
        rows = (unit_stride(planes["x"]),)
        call = self.native.combine(self.route, rows, weighted=True, deferred=beside)
        return {"x": self.native.finish(call).planes[0]}


def dispatch(
    groups: Groups, planes: Planes, num_experts: int, alignment: int, int8: bool, beside: bool
) -> tuple[Planes, list[int], AscendRouting]:
    """Normal mode. Also returns the rows of each local expert."""
    if "scales" in planes or "topk_idx" not in planes:
        raise InvalidArgument("dispatch: on an NPU, x must be one tensor and topk_idx is required")
    x, ids = planes["x"], planes["topk_idx"]
    native = groups.for_rows("dispatch", x, num_experts, ids.shape[1], expert_alignment=alignment)
    inputs = (unit_stride(x), None, ids, planes["topk_weights"])
    out = native.finish(native.dispatch(inputs, deferred=beside, int8=int8))
    got = {"x": out.planes[0]} | ({"scales": out.planes[1][:, 0]} if int8 else {})
    counts = [count + -count % alignment for count in out.counts.tolist()]
    return got, counts, AscendRouting(groups, native, out.route, x.device, len(got["x"]))


class AscendHandle(SlotHandle):
    """Low-latency mode. `shape` is [most rows, hidden]."""

    def empty(
        self, quantised: bool, packs_scales: bool, local: int, totals: Tensor | None
    ) -> Padded:
        rows = torch.empty(
            self.shape, dtype=torch.int8 if quantised else self.dtype, device=self.device
        )
        scales = rows.new_empty(len(rows), dtype=torch.float32) if quantised else None
        return Padded(rows, scales, rows.new_empty(local, dtype=torch.int64), totals)

    def _place(self, got: Outcome, out: Padded) -> None:
        self._used = len(got.planes[0])
        out.rows[: self._used].copy_(got.planes[0])
        if out.scales is not None:
            out.scales[: self._used].copy_(got.planes[1][:, 0])

    def _collect(self, x: Tensor) -> Tensor:
        return unit_stride(x[: self._used])  # type: ignore[no-any-return]
