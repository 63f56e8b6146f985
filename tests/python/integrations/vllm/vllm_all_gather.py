"""A vLLM plug-in that makes its own all-gather exchange run on the CPU, as a baseline.

vLLM's CPU build lacks two collectives, and its CPU experts ignore `expert_map`. With the map
applied they take global ids, as the GPU's kernels do.
"""

import torch
import torch.distributed as dist

moved = [0]
"""The bytes that this rank has sent and received."""


def _trade(communicator, sent, sent_sizes, sizes):
    """One all-to-all, which Gloo has for parts of any size."""
    arrived = sent.new_empty((sum(sizes), *sent.shape[1:]))
    dist.all_to_all_single(arrived, sent, sizes, sent_sizes, group=communicator.device_group)
    rows = sum(sizes) + sum(sent_sizes) - 2 * sizes[communicator.rank_in_group]
    moved[0] += rows * sent.shape[1] * sent.itemsize
    return arrived


def _all_gatherv(self, tensors, dim=0, sizes=None):
    """All tensors in one message, as NCCL groups them."""
    planes = [tensor.contiguous().view(torch.uint8) for tensor in tensors]
    rows = torch.cat(planes, 1)
    arrived = _trade(self, rows.repeat(len(sizes), 1), [len(rows)] * len(sizes), sizes)
    parts = arrived.split([plane.shape[1] for plane in planes], 1)
    return [part.contiguous().view(t.dtype) for part, t in zip(parts, tensors, strict=True)]


def _reduce_scatterv(self, rows, dim=0, sizes=None):
    own = sizes[self.rank_in_group]
    arrived = _trade(self, rows.contiguous(), sizes, [own] * len(sizes))
    return arrived.unflatten(0, (len(sizes), own)).sum(0)


def apply_expert_map():
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    def apply(self, usual=CPUUnquantizedExperts.apply, **given):
        """Computes only the slots of local experts."""
        ids, x, output = given["topk_ids"], given["hidden_states"], given["output"]
        local = given["expert_map"][ids.long()]
        tokens, slots = ((local >= 0) & (ids >= 0)).nonzero(as_tuple=True)
        rows = x.new_empty(len(tokens), x.shape[1])
        given |= {"hidden_states": x[tokens], "output": rows}
        given["topk_ids"] = local[tokens, slots, None].to(ids.dtype)
        given["topk_weights"] = given["topk_weights"][tokens, slots, None]
        if len(rows):
            usual(self, **given)
        output.zero_().index_add_(0, tokens, rows)

    CPUUnquantizedExperts.apply = apply


def install():
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator.all_gatherv = _all_gatherv
    CpuCommunicator.reduce_scatterv = _reduce_scatterv
    apply_expert_map()
