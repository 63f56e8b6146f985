"""torchtitan's own DeepEP dispatcher: forward and backward, and its layout for CUDA graphs."""

import sys

import pytest
import torch
import torch.distributed as dist
from deep_ep_reference import install_apart
from ranks import run_ranks
from torch.distributed.device_mesh import DeviceMesh

from tokenferry.integrations.deep_ep import ElasticBuffer, install

RELEASES = ["torchtitan==0.4.0", "spmd_types==0.3.1", "torch_remat==0.2.2"]
RANKS, EXPERTS, HIDDEN, TOP_K = 2, 8, 32, 3


def make_dispatcher(device, folder):
    install()
    sys.path.append(folder)
    from torchtitan.distributed.deepep import deepep
    from torchtitan.distributed.spmd_types import set_spmd_meshes
    from torchtitan.models.common.moe.token_dispatcher import DeepEPTokenDispatcher

    # It registers its two operators only for CUDA.
    deepep._lib.impl("dispatch", deepep._dispatch_op_impl, "CPU")
    deepep._lib.impl("combine", deepep._combine_op_impl, "CPU")
    mesh = DeviceMesh.from_group(dist.group.WORLD, device, mesh_dim_names=("ep",))
    set_spmd_meshes(dense_mesh=mesh, sparse_mesh=mesh, dense_sp_enabled=False)
    sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_dim": HIDDEN}
    dispatcher = DeepEPTokenDispatcher.Config(
        **sizes, num_max_tokens_per_rank=32, cuda_graph_compatible=True
    ).build()
    dispatcher.init_buffer()
    assert isinstance(deepep._buffer, ElasticBuffer)
    return dispatcher


def dispatched(dispatcher, x, router, matrices):
    scores, ids = (x @ router).softmax(1).topk(TOP_K)
    rows, counts, state = dispatcher.dispatch(x, scores, ids, None)
    *runs, unused = rows.split([*counts.tolist(), len(rows) - int(counts.sum())])
    assert (len(unused) == 0) == torch.is_grad_enabled()
    local = matrices.chunk(RANKS)[dist.get_rank()]
    out = [(run @ matrix).tanh() for run, matrix in zip(runs, local, strict=True)]
    return dispatcher.combine(torch.cat([*out, torch.full_like(unused, torch.nan)]), state, x)


def dense(x, router, matrices):
    scores, ids = (x @ router).softmax(1).topk(TOP_K)
    weights = scores.new_zeros(len(x), EXPERTS).scatter(1, ids, scores)
    return (weights.T[..., None] * (x @ matrices).tanh()).sum(0)


def trains_and_generates(rank, device, folder):
    dispatcher = make_dispatcher(device, folder)
    for tokens in (19, 5):
        torch.manual_seed(tokens)
        weights = (torch.randn(HIDDEN, EXPERTS) / 4, torch.randn(EXPERTS, HIDDEN, HIDDEN) / 4)
        x = torch.randn(RANKS, tokens, HIDDEN)[rank]
        leaves = [tensor.to(device).requires_grad_() for tensor in (x, *weights)]
        results = []
        for y in (dispatched(dispatcher, *leaves), dense(*leaves)):
            results.append([y, *torch.autograd.grad(y.square().sum(), leaves)])
            dist.all_reduce(results[-1][-1])  # An expert learns from the tokens of all ranks.
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        with torch.no_grad():
            torch.testing.assert_close(dispatched(dispatcher, *leaves), dense(*leaves))


@pytest.mark.slow
def test_the_dispatcher_matches_a_dense_layer(device, tmp_path):
    run_ranks(RANKS, trains_and_generates, device, install_apart(tmp_path, *RELEASES))
