"""Megatron-Core's own flex dispatcher, forward and backward."""

import sys
import typing
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import typing_extensions
from deep_ep_reference import install_apart
from ranks import run_ranks

from tokenferry.integrations.deep_ep import Buffer, ElasticBuffer, install

RELEASE = "megatron-core==0.21.0"
RANKS, EXPERTS, HIDDEN, TOP_K = 2, 8, 32, 3


def make_dispatcher(rank, folder, backend):
    install()
    sys.path.append(folder)
    typing.override = typing_extensions.override  # All that these modules need of Python 3.12.
    if not hasattr(torch.jit, "script"):  # Megatron names it on import; new PyTorch lacks it.
        torch.jit.script = lambda function: function
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe.token_dispatcher import MoEFlexTokenDispatcher

    config = TransformerConfig(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=1,
        add_bias_linear=False,
        num_moe_experts=EXPERTS,
        moe_router_topk=TOP_K,
        expert_model_parallel_size=RANKS,
        moe_token_dispatcher_type="flex",
        moe_flex_dispatcher_backend=backend,
    )
    alone, _ = dist.new_subgroups(1)
    groups = SimpleNamespace(ep=dist.group.WORLD, tp_ep=dist.group.WORLD, expt_tp=alone)
    local = torch.arange(EXPERTS).chunk(RANKS)[rank].tolist()
    return MoEFlexTokenDispatcher(len(local), local, config, groups)


def choose(x, router):
    scores = (x.flatten(0, 1) @ router).softmax(1)
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(1, scores.topk(TOP_K).indices, True)
    return chosen, scores * chosen


def dispatched(dispatcher, x, router, matrices, beside):
    rows, probs = dispatcher.dispatch_preprocess(x, *choose(x, router))
    rows, probs = dispatcher.token_dispatch(rows, probs, beside, beside)
    rows, counts, probs = dispatcher.dispatch_postprocess(rows, probs)
    runs = zip(rows.split(counts.tolist()), dispatcher.local_expert_indices, strict=True)
    rows = torch.cat([(run @ matrices[expert]).tanh() for run, expert in runs]) * probs[:, None]
    rows = dispatcher.token_combine(dispatcher.combine_preprocess(rows), beside, beside)
    return dispatcher.combine_postprocess(rows)


def dense(x, router, matrices):
    rows = (x.flatten(0, 1) @ matrices).tanh()
    return (choose(x, router)[1].T[..., None] * rows).sum(0).view(x.shape)


def trains(rank, device, folder, backend):
    if device == "cpu":  # Megatron starts NCCL with an all-reduce of a zero on the GPU.
        zeros = torch.zeros
        torch.zeros = lambda *size, device=None, **more: zeros(*size, **more)
    dispatcher = make_dispatcher(rank, folder, backend)
    for beside in (False, True):
        torch.manual_seed(beside)
        router, matrices = (
            torch.randn(HIDDEN, EXPERTS) / 4,
            torch.randn(EXPERTS, HIDDEN, HIDDEN) / 4,
        )
        x = [torch.randn(5 + 3 * source, 2, HIDDEN) for source in range(RANKS)][rank]
        leaves = [tensor.to(device).requires_grad_() for tensor in (x, router, matrices)]
        results = []
        for y in (dispatched(dispatcher, *leaves, beside), dense(*leaves)):
            results.append([y, *torch.autograd.grad(y.square().sum(), leaves)])
            dist.all_reduce(results[-1][-1])  # An expert learns from the tokens of all ranks.
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    calls = sys.modules["megatron.core.transformer.moe.fused_a2a"]
    return type(calls._buffer or calls._elastic_buffer)


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    return install_apart(folder, "--python-version=3.12", "--ignore-requires-python", RELEASE)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "kind"), [("deepep", Buffer), ("deepepv2", ElasticBuffer)])
def test_the_flex_dispatcher_matches_a_dense_layer(device, megatron, backend, kind):
    used = run_ranks(
        RANKS, trains, device, megatron, backend, variables={"TORCHDYNAMO_DISABLE": "1"}
    )
    assert used == [kind] * RANKS
