"""One MoE layer over all ranks: torchrun --standalone --nproc-per-node 2 moe_layer.py"""

import os
from itertools import pairwise

import torch
import torch.distributed as dist

import tokenferry

EXPERTS, HIDDEN, TOP_K = 16, 256, 4

dist.init_process_group("gloo")  # Only for the ranks to meet; the rows do not go through it.
device = "cpu"
if torch.cuda.is_available():
    device = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"

torch.manual_seed(0)
matrices = torch.randn(EXPERTS, HIDDEN, HIDDEN, device=device) / HIDDEN**0.5
x = torch.randn(100 + dist.get_rank(), HIDDEN, device=device)  # Ranks may differ in their tokens.
weights, ids = torch.randn(len(x), EXPERTS, device=device).softmax(1).topk(TOP_K)


def experts(batch: tokenferry.Batch) -> torch.Tensor:
    out = torch.empty_like(batch.x)
    for expert, (begin, end) in zip(batch.experts, pairwise(batch.offsets.tolist()), strict=True):
        out[begin:end] = batch.x[begin:end] @ matrices[expert]
    return out


with tokenferry.ExpertGroup(
    num_experts=EXPERTS, hidden=HIDDEN, top_k=TOP_K, dtype=x.dtype, device=device
) as group:
    y = group.apply(x, ids, weights, experts)

expected = torch.einsum("tk,th,tkho->to", weights, x, matrices[ids])
torch.testing.assert_close(y, expected, rtol=1e-4, atol=1e-4)
print(f"rank {dist.get_rank()} ran experts {group.local_experts}, and its result is right")
dist.destroy_process_group()
