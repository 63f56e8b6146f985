"""Drives the plugin through vLLM's `FusedMoEKernel` on four ranks, in vLLM's environment.

It takes the paths that only a GPU server reaches: quantised rows, fixed shapes, rows that the
plugin weights, tensor parallelism without sequence parallelism, and the asynchronous combine.
It also runs vLLM's own `deepep_v2` exchange over `ElasticBuffer`.
Plain PyTorch stands in for the GPU's kernels, and for the server's state.
"""

import itertools
import multiprocessing
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reductions
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map
from vllm.plugins import load_general_plugins

from tokenferry.integrations import deep_ep
from tokenferry.integrations.vllm._experts import prepare_finalize as plugin
from tokenferry.integrations.vllm._experts import support

RANKS, TP, EXPERTS, HIDDEN = 4, 2, 10, 256
FP8 = torch.float8_e4m3fn
QUANTISATIONS = {
    "none": FusedMoEQuantConfig.make(),
    "blocks": FusedMoEQuantConfig.make(FP8, block_shape=[128, 128]),
    "tokens": FusedMoEQuantConfig.make(torch.int8, per_act_token_quant=True),
    "tensor": FusedMoEQuantConfig.make(FP8),
}


def quantise(x, _, quant_dtype, per_act_token_quant, block_shape, **__):
    run = block_shape[1] if block_shape else HIDDEN if per_act_token_quant else x.numel()
    x = x.float()
    scales = x.reshape(-1, run).abs().amax(1, keepdim=True).clamp(min=1e-9) / 127
    values = (x.reshape(-1, run) / scales).round().to(quant_dtype).view(x.shape)
    return values, scales.view(len(x), -1) if run <= HIDDEN else scales.view(1, 1)


def dequantise(x, scales):
    if scales is None:
        return x
    return x.float() * scales.repeat_interleave(HIDDEN // scales.shape[1], 1)


class Experts:
    """Expert e multiplies a row by e + 1."""

    expects_unquantized_inputs, a2_scale = False, None

    def __init__(self, layer, quant_config, reduces):
        self.moe_config, self.quant_config, self._reduces = layer, quant_config, reduces
        self.rows_seen = []

    def moe_problem_size(self, x, w1, w2, ids):
        return len(w1), len(x), HIDDEN, HIDDEN, ids.shape[1]

    def workspace_dtype(self, dtype):
        return dtype

    def workspace_shapes(self, rows, _, width, top_k, *__):
        self.rows_seen.append(rows)
        return (0,), (0,), (rows, width) if self._reduces else (rows, top_k, width)

    def finalize_weight_and_reduce_impl(self):
        if self._reduces:
            return reductions.TopKWeightAndReduceNoOP()
        return reductions.TopKWeightAndReduceDelegate()

    def apply(self, output, hidden_states, topk_weights, topk_ids, a1q_scale, **given):
        assert hidden_states.dtype == (self.quant_config.quant_dtype or output.dtype)
        local = (topk_ids >= 0) & (given["expert_map"][topk_ids.long()] >= 0)
        rows = dequantise(hidden_states, a1q_scale)[:, None] * (topk_ids + 1)[..., None]
        rows = torch.where(local[..., None], rows, 0)
        if self._reduces and not given["apply_router_weight_on_input"]:
            rows = rows * topk_weights[..., None]
        output.copy_(rows.sum(1) if self._reduces else rows)


@dataclass
class Pass:
    dp_metadata: object


def check(rank, tp_group, name, top_k, sequence_parallel, reduces, asynchronous, tokens):
    """Two layers, for two passes."""
    layer = SimpleNamespace(num_experts=EXPERTS, hidden_dim=HIDDEN, experts_per_token=top_k)
    vars(layer).update(in_dtype=torch.float32, device="cpu", max_capture_size=16)
    layer.moe_parallel_config = None
    quant, kernels = QUANTISATIONS[name], []
    for _ in range(2):
        made = getattr(all2all_utils, support.FACTORY)(False, sequence_parallel, RANKS)
        made.post_init_setup(experts := Experts(layer, quant, reduces))
        kernels.append(mk.FusedMoEKernelModularImpl(made, experts))
    exchange = made._exchange
    exchange.several_hosts = asynchronous
    local, expert_map, _ = determine_expert_map(RANKS, rank, EXPERTS)

    owner = rank if sequence_parallel else rank // TP
    sizes = [tokens, 1, 1, 3] if sequence_parallel else [tokens, 1]
    torch.manual_seed(owner)
    x, weights = torch.randn(sizes[owner], HIDDEN), torch.rand(sizes[owner], top_k)
    ids = torch.randint(-1, EXPERTS, weights.shape, dtype=torch.int32)
    on_input = top_k == 1
    seen = x * weights if on_input else x
    if name in ("blocks", "tokens"):
        seen = dequantise(*plugin._quantise(seen, quant))
    expected = seen * ((ids + 1) * (1 if on_input else weights)).sum(1, keepdim=True)

    for number in range(2):
        step = Pass(SimpleNamespace(get_chunk_sizes_across_dp_rank=lambda: sizes))
        guard = exchange.assert_no_rank_is_lost
        with (
            patch.object(plugin, "get_forward_context", return_value=step),
            patch.object(exchange, "assert_no_rank_is_lost", wraps=guard) as guarded,
        ):
            for kernel in kernels:
                matrices = torch.empty(local, 0, 0)
                more = {"expert_map": expert_map, "apply_router_weight_on_input": on_input}
                more["global_num_experts"] = EXPERTS
                y = kernel.apply(x, matrices, matrices, ids, weights, **more)
                if not sequence_parallel:
                    dist.all_reduce(y, group=tp_group)
                error = 0.07 * expected.abs().max() if name == "tensor" else 1e-4
                torch.testing.assert_close(y, expected, rtol=1e-5, atol=float(error))
        assert guarded.call_count == (2 - number if tokens <= 8 else 0)
    # vLLM locks its workspace after the first passes, so they must show the most rows.
    assert experts.rows_seen[0] == RANKS * (tokens if sequence_parallel else -(-tokens // TP))
    assert max(experts.rows_seen) == experts.rows_seen[0]
    assert tokens <= 8 or experts.rows_seen[-1] < experts.rows_seen[0]
    exchange.static.check()
    return exchange


def check_deep_ep(rank, name, graphs):
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_v2

    def global_ids(ids, tokens_so_far, first, _):
        unused = torch.arange(len(ids))[:, None] >= tokens_so_far[-1]
        return torch.where((ids < 0) | unused, -1, ids + first)

    sizes, quant = torch.tensor([5, 1, 3, 7]), QUANTISATIONS[name]
    step = Pass(SimpleNamespace(num_tokens_across_dp_cpu=sizes))
    deepep_v2.get_forward_context = lambda: step
    deepep_v2.moe_kernel_quantize_input = (
        quantise if quant.quant_dtype else lambda x, *_, **__: (x, None)
    )
    deepep_v2._globalize_recv_topk_idx = global_ids
    buffer = deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=64, hidden=HIDDEN)
    theirs = deepep_v2.DeepEPV2PrepareAndFinalize(
        buffer, RANKS, RANKS, 2 * rank, 2 * RANKS, 3, use_cudagraph=graphs
    )
    layer = SimpleNamespace(moe_parallel_config=None)
    kernel = mk.FusedMoEKernelModularImpl(theirs, Experts(layer, quant, reduces=True))
    local, expert_map, _ = determine_expert_map(RANKS, rank, 2 * RANKS)
    x = torch.randn(sizes[rank], HIDDEN, dtype=torch.bfloat16)
    weights, ids = torch.rand(len(x), 2 * RANKS).topk(3)
    matrices = torch.empty(local, 0, 0)
    more = {"expert_map": expert_map, "global_num_experts": 2 * RANKS}
    y = kernel.apply(x, matrices, matrices, ids, weights, **more)
    seen = dequantise(*plugin._quantise(x, quant)) if quant.quant_dtype else x
    expected = seen * ((ids + 1) * weights).sum(1, keepdim=True)
    torch.testing.assert_close(y.float(), expected, rtol=0.02, atol=0)
    buffer.check()


def main(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    tp_group, _ = dist.new_subgroups(TP)
    everyone = SimpleNamespace(cpu_group=dist.group.WORLD, world_size=RANKS)
    plugin.get_ep_group, plugin.get_node_count = lambda: everyone, lambda: 1
    plugin.get_tp_group = lambda: SimpleNamespace(rank_in_group=rank % TP, world_size=TP)
    options = {"tokenferry_experts": {"timeout": 60}}
    plugin.get_current_vllm_config = lambda: SimpleNamespace(additional_config=options)
    plugin.moe_kernel_quantize_input = quantise
    support.check_config = lambda config, layer: None
    support.needs_local_ids = lambda kernel: False
    reductions.ops = SimpleNamespace(moe_sum=lambda rows, out: torch.sum(rows, 1, out=out))
    mk.current_platform = SimpleNamespace(is_cpu=lambda: False, is_rocm=lambda: False)
    mk.current_workspace_manager = lambda: SimpleNamespace(
        get_simultaneous=lambda *parts: [torch.empty(shape, dtype=kind) for shape, kind in parts]
    )
    both = (False, True)
    cases = itertools.product(QUANTISATIONS, (1, 3), both, both, both, (5, 40))
    with torch.inference_mode():
        exchanges = {check(rank, tp_group, *case) for case in cases}
        for case in itertools.product(("none", "blocks"), both):
            check_deep_ep(rank, *case)
    assert len(exchanges) == 2, "layers of one shape share their buffers"
    dist.barrier()


if __name__ == "__main__":
    load_general_plugins()
    deep_ep.install()
    with tempfile.TemporaryDirectory() as folder:
        make = multiprocessing.get_context("fork").Process
        ranks = [make(target=main, args=(rank, folder)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    assert [process.exitcode for process in ranks] == [0] * RANKS
