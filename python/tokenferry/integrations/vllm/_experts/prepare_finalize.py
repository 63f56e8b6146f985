"""vLLM's interface around the experts' kernel, and the one name that the plugin replaces."""

from collections.abc import Callable
from typing import Any, ClassVar
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_ep_group, get_tp_group
from vllm.distributed.parallel_state import get_node_count
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reductions
from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input

from tokenferry.integrations.vllm._experts import support
from tokenferry.integrations.vllm._experts.exchange import Arrived, Exchange, Share
from tokenferry.integrations.vllm._logs import share_vllms_log

Prepared = tuple[Tensor, Tensor | None, None, Tensor, Tensor]

_log = init_logger("vllm.tokenferry")
_exchanges: WeakValueDictionary[tuple[object, ...], Exchange] = WeakValueDictionary()


def install() -> None:
    """vLLM's list of exchanges is closed, so this replaces its default, the all-gather."""
    base = mk.FusedMoEPrepareAndFinalizeModular
    support.check_hook(all2all_utils, _make, base, TokenferryPrepareAndFinalize)
    setattr(all2all_utils, support.FACTORY, _make)


def _make(
    use_monolithic: bool, is_sequence_parallel: bool = False, num_dispatchers: int = 1
) -> "TokenferryPrepareAndFinalize":
    support.check_modular(use_monolithic)
    return TokenferryPrepareAndFinalize(is_sequence_parallel, num_dispatchers)


def _exchange_for(layer: Any, by_slot: bool) -> Exchange:
    """Collective. vLLM is loading the model, so its KV cache leaves room for the buffers."""
    share_vllms_log()
    ranks = get_ep_group()
    # On one host the group serves only for set-up, and NCCL would take memory for that.
    group = ranks.cpu_group if get_node_count() == 1 else ranks.device_group
    shape = {
        "num_experts": layer.num_experts,
        "hidden": layer.hidden_dim,
        "top_k": layer.experts_per_token,
        "dtype": layer.in_dtype,
    }
    graph_tokens = -(-(layer.max_capture_size or 0) // get_tp_group().world_size)
    key = (group, by_slot, graph_tokens, *shape.values())
    if (exchange := _exchanges.get(key)) is None:
        config = get_current_vllm_config()
        support.check_config(config, layer)
        options = shape | support.group_options(config.additional_config)
        options["device"] = layer.device
        exchange = _exchanges[key] = Exchange(group, by_slot, graph_tokens, **options)
        _log.info(
            "tokenferry exchanges the tokens of %d experts between %d ranks, with fixed shapes up"
            " to %d tokens a rank",
            *(layer.num_experts, ranks.world_size, graph_tokens),
        )
    return exchange


class TokenferryPrepareAndFinalize(mk.FusedMoEPrepareAndFinalizeModular):
    """One for each layer."""

    _latest: ClassVar[tuple[ref[Any], ref["TokenferryPrepareAndFinalize"]] | None] = None
    """The forward pass and the layer of the latest dispatch."""

    def __init__(self, is_sequence_parallel: bool, num_dispatchers: int) -> None:
        super().__init__()
        tp = get_tp_group()
        self._share = Share() if is_sequence_parallel else Share(tp.rank_in_group, tp.world_size)
        self._num_dispatchers = num_dispatchers
        self._largest_step = 0
        self._ends_pass = True
        self._arrived: Arrived | None = None

    def post_init_setup(self, fused_experts: Any) -> None:
        self._kernel = fused_experts
        by_slot = support.needs_local_ids(fused_experts)
        self._exchange = _exchange_for(fused_experts.moe_config, by_slot)

    @property
    def activation_format(self) -> Any:
        return mk.FusedMoEActivationFormat.Standard

    def max_num_tokens_per_rank(self) -> None:
        return None

    def topk_indices_dtype(self) -> None:
        return None

    def num_dispatchers(self) -> int:
        return self._num_dispatchers

    def output_is_reduced(self) -> bool:
        """As for the all-gather, so that models and cached compilations see no difference."""
        return False

    def supports_async(self) -> bool:
        """Then the shared experts run beside combine. On one host, vLLM's own second stream serves
        better, since it runs them beside the whole layer."""
        return self._exchange.several_hosts

    def prepare(
        self,
        a1: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        num_experts: int,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        quant_config: Any,
        defer_input_quant: bool = False,
    ) -> Prepared:
        exchange, share = self._exchange, self._share
        if not self._largest_step:  # vLLM's first pass is never captured.
            support.check_expert_map(expert_map, exchange.local_experts, num_experts)
            support.needs_local_ids(self._kernel)  # It has now seen its weights.
        context = get_forward_context()
        self._note_order(context)
        step = context.dp_metadata
        most = share.most(max(step.get_chunk_sizes_across_dp_rank()) if step else len(a1))
        # vLLM sizes its experts' workspace while it warms up, and then forbids it to grow. So the
        # first step of each new size shows it the most rows that any routing could bring.
        pads, self._largest_step = most > self._largest_step, max(most, self._largest_step)
        if apply_router_weight_on_input:
            if topk_ids.shape[1] != 1:
                raise support.refusal("router weights on the input with a top-k above 1")
            a1 = a1 * topk_weights.to(a1.dtype)

        quantises = quant_config.quant_dtype is not None and not defer_input_quant
        early = quantises and _travels_quantised(quant_config)
        x, scales = _quantise(a1, quant_config) if early else (a1, None)
        self._arrived = arrived = exchange.dispatch(
            share.of(x),
            None if scales is None else share.of(scales),
            share.of(topk_ids),
            share.of(topk_weights),
            most,
            pads,
        )
        x, scales = arrived.x, arrived.scales
        if quant_config.quant_dtype is not None and not early:
            exchange.zero_unused(arrived)
            if quantises and len(x):
                x, scales = _quantise(x, quant_config)
        return x, scales, None, arrived.ids, arrived.weights

    def prepare_async(
        self,
        a1: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        num_experts: int,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        quant_config: Any,
        defer_input_quant: bool = False,
    ) -> Callable[[], Prepared]:
        """vLLM has no work to run beside a dispatch."""
        rest = (apply_router_weight_on_input, quant_config, defer_input_quant)
        prepared = self.prepare(a1, topk_weights, topk_ids, num_experts, expert_map, *rest)
        return lambda: prepared

    def finalize(
        self,
        output: Tensor,
        fused_expert_output: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        apply_router_weight_on_input: bool,
        weight_and_reduce_impl: Any,
    ) -> None:
        reduction = (weight_and_reduce_impl, apply_router_weight_on_input)
        self._combine(output, fused_expert_output, *reduction, wait=True)()

    def finalize_async(
        self,
        output: Tensor,
        fused_expert_output: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        apply_router_weight_on_input: bool,
        weight_and_reduce_impl: Any,
    ) -> Callable[[], None]:
        reduction = (weight_and_reduce_impl, apply_router_weight_on_input)
        return self._combine(output, fused_expert_output, *reduction, wait=False)

    def _combine(
        self, output: Tensor, rows: Tensor, reduction: Any, weighted: bool, wait: bool
    ) -> Callable[[], None]:
        arrived, self._arrived = self._arrived, None
        assert arrived is not None
        if isinstance(reduction, reductions.TopKWeightAndReduceDelegate):
            reduction = reductions.TopKWeightAndReduceContiguous()
        if len(rows):
            rows = reduction.apply(
                output=None,
                fused_expert_output=rows,
                topk_weights=arrived.weights,
                topk_ids=arrived.ids,
                apply_router_weight_on_input=weighted,
            )
        sums = self._exchange.combine(rows, arrived, wait)
        ends_pass = self._ends_pass

        def finish() -> None:
            y = sums()  # First, since the experts may have written their rows into `output`.
            if self._share.ranks > 1:
                output.zero_()
            self._share.of(output).copy_(y)
            if ends_pass and arrived.fixed:
                self._exchange.assert_no_rank_is_lost()
            elif ends_pass:  # On a GPU, a loss would otherwise raise only in the next pass.
                self._exchange.dynamic.check()

        return finish

    def _note_order(self, context: Any) -> None:
        """Finds the last layer of a pass. A loss lasts, so only that layer need look for one."""
        latest = TokenferryPrepareAndFinalize._latest
        before = latest[1]() if latest is not None and latest[0]() is context else None
        if before is not None and before is not self and before._exchange is self._exchange:
            before._ends_pass = False
        TokenferryPrepareAndFinalize._latest = (ref(context), ref(self))


def _travels_quantised(quant: Any) -> bool:
    """Whether the experts take rows in a format of `ExpertGroup`."""
    if quant.quant_dtype == torch.int8:
        return bool(quant.per_act_token_quant)
    blocks = quant.block_shape
    return bool(quant.quant_dtype == torch.float8_e4m3fn and blocks and blocks[1] == 128)


def _quantise(x: Tensor, quant: Any) -> tuple[Tensor, Tensor | None]:
    """By vLLM's own kernels, so that the experts get the values that they would on one rank."""
    values, scales = moe_kernel_quantize_input(
        x,
        quant.a1_gscale if quant.use_nvfp4_w4a4 else quant.a1_scale,
        quant_dtype=quant.quant_dtype,
        per_act_token_quant=quant.per_act_token_quant,
        block_shape=quant.block_shape,
        is_scale_swizzled=quant.quant_dtype == "nvfp4" and quant.is_scale_swizzled,
        mx_alignment=quant.mx_alignment,
    )
    return values, scales
