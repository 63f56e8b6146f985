"""The expert plugin's exchange and refusals, without vLLM."""

import sys
from abc import ABC, abstractmethod
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ep_reference import make_tokens
from ranks import run_ranks

from tokenferry import Credentials, InvalidArgument, PeerLost
from tokenferry.integrations.vllm._experts import support
from tokenferry.integrations.vllm._experts.exchange import Exchange, Share

SHAPE = {"num_experts": 7, "hidden": 128, "top_k": 3, "dtype": torch.float32}


def layer(exchange, x, ids, weights, most, local_ids=False, wait=True):
    """Expert e multiplies a row by e + 1."""
    got = exchange.dispatch(x, None, ids, weights, most, local_ids)
    exchange.zero_unused(got)
    experts = got.ids + exchange.dynamic.local_experts[0] * local_ids
    return got, exchange.combine(got.x * (experts + 1), got, True, None, wait)()


def expected(x, ids, weights):
    return x * ((ids + 1) * weights.float().masked_fill(ids < 0, 0)).sum(1, keepdim=True)


def steps(rank, device):
    exchange = Exchange(None, 8, device=device, **SHAPE)
    local = exchange.dynamic.local_experts
    for seed, sizes in enumerate([(3, 1, 2), (8, 8, 8), (9, 0, 1), (1, 1, 50)]):
        x, ids, weights = make_tokens(3 * seed + rank, sizes[rank], **SHAPE).to(device)
        for local_ids in (False, True):
            got, y = layer(exchange, x, ids, weights, max(sizes), local_ids, wait=local_ids)
            torch.testing.assert_close(y, expected(x, ids, weights))
            used = int(got.batch.offsets[-1])
            assert got.fixed == (max(sizes) <= 8)
            assert len(got.x) == (max(sizes) * 9 if got.fixed else used)
            assert (got.ids.dtype, got.ids.shape) == (ids.dtype, got.weights.shape)
            assert set(got.ids[used:, 0].tolist()) <= {0 if local_ids else -1}
            assert set(got.ids[:used, 0].tolist()) <= set(range(len(local)) if local_ids else local)
            assert not got.x[used:].any()
    with pytest.raises(InvalidArgument, match="a layer that has 2 tokens in a step of 1"):
        layer(exchange, *make_tokens(0, 2, **SHAPE).to(device), 1)

    # Three tensor-parallel ranks with the same tokens.
    tokens, share = make_tokens(0, 8, **SHAPE).to(device), Share(rank, 3)
    y = torch.zeros_like(tokens[0])
    share.of(y).copy_(layer(exchange, *map(share.of, tokens), share.most(8))[1])
    dist.all_reduce(y := y.cpu())
    torch.testing.assert_close(y, expected(*tokens).cpu())
    exchange.assert_no_rank_is_lost()
    exchange.static.check()


def test_steps_of_each_size_give_the_sums_of_a_dense_layer(device):
    run_ranks(3, torch_inference, steps, device)


def torch_inference(rank, function, *arguments):
    with torch.inference_mode():
        return function(rank, *arguments)


def lose_a_rank(rank):
    exchange = Exchange(None, 8, device="cpu", **SHAPE)
    exchange.assert_no_rank_is_lost()
    dist.barrier()
    if rank == 1:
        return exchange.static.close()
    with pytest.raises(PeerLost):
        exchange.assert_no_rank_is_lost()
    return None


def test_a_lost_rank_stops_the_step():
    run_ranks(2, lose_a_rank)


def replay(rank):
    exchange = Exchange(None, 8, device="cuda", **SHAPE)
    inputs = make_tokens(rank, 4, **SHAPE).to("cuda")
    layer(exchange, *inputs, 4)
    exchange.assert_no_rank_is_lost()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        _, y = layer(exchange, *inputs, 4)
        exchange.assert_no_rank_is_lost()
    for seed in range(1, 4):
        fresh = make_tokens(2 * seed + rank, 4, **SHAPE).to("cuda")
        for tensor, values in zip(inputs, fresh, strict=True):
            tensor.copy_(values)
        graph.replay()
        torch.testing.assert_close(y, expected(*fresh))
        large = make_tokens(seed, 20, **SHAPE).to("cuda")
        torch.testing.assert_close(layer(exchange, *large, 20)[1], expected(*large))
    exchange.static.check()


@pytest.mark.gpu
def test_replays_take_turns_with_large_steps():
    run_ranks(2, torch_inference, replay)


def test_graphs_are_refused_where_shapes_cannot_be_fixed():
    with pytest.raises(InvalidArgument, match=r"CUDA graphs here .* pass -cc.cudagraph_mode=NONE"):
        Exchange(None, 8, device="cpu", backend="torch", **SHAPE)


def test_the_plugin_touches_nothing_unless_it_is_asked_for(monkeypatch):
    (entry,) = entry_points(group="vllm.general_plugins", name="tokenferry_experts")
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.delenv(support.VARIABLE, raising=False)
    entry.load()()
    for value, why in (("yes", "must be 0 or 1, got 'yes'"), ("1", "cannot serve this vLLM")):
        monkeypatch.setenv(support.VARIABLE, value)
        with pytest.raises(InvalidArgument, match=why):
            entry.load()()


def test_a_vllm_that_has_changed_is_refused():
    def module(parameters="a, b", called=support.FACTORY):
        names = {}
        exec(f"def {support.FACTORY}({parameters}): pass", names)
        exec(f"def maybe_make_prepare_finalize(): {called}()", names)
        return SimpleNamespace(**names)

    class Base(ABC):
        @abstractmethod
        def prepare(self, x): ...

    class Own(Base):
        def prepare(self, x): ...

    class Other(Base):
        def prepare(self, x, more): ...

    support.check_hook(module(), lambda a, b: None, Base, Own)
    for theirs, own, why in [
        (SimpleNamespace(), Own, "does not make its exchange with"),
        (module(called="another"), Own, "does not make its exchange with"),
        (module("a, b, c"), Own, f"whose {support.FACTORY} does not take a, b"),
        (module(), Other, "whose prepare does not take self, x, more"),
        (module(), Base, "also asks for prepare"),
    ]:
        with pytest.raises(InvalidArgument, match=why):
            support.check_hook(theirs, lambda a, b: None, Base, own)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"use_ep": False}, "without --enable-expert-parallel"),
        ({"use_ubatching": True}, "dual-batch overlap"),
        ({"enable_elastic_ep": True}, "--enable-elastic-ep"),
        ({"pcp_size": 2}, "context parallelism"),
        ({"is_lora_enabled": True}, "LoRA"),
        ({"aiter_fmoe_shared_expert_enabled": True}, "AITER"),
        ({"device": "cpu"}, "pass --enforce-eager"),
    ],
)
def test_a_configuration_is_refused_by_name(change, why):
    one = SimpleNamespace(use_ep=True, use_ubatching=False, enable_elastic_ep=False, pcp_size=1)
    vars(one).update(is_lora_enabled=False, aiter_fmoe_shared_expert_enabled=False, device="cuda")
    config = SimpleNamespace(parallel_config=one, compilation_config=SimpleNamespace(mode=3))
    support.check_config(config, one)
    vars(one).update(change)
    with pytest.raises(InvalidArgument, match=why):
        support.check_config(config, one)


def test_kernels_and_placements_that_would_misread_the_rows_are_refused():
    def kernel(name, **fields):
        return type(name, (), fields)()

    assert support.takes_local_ids(kernel("X86CPUUnquantizedExperts"))
    assert not support.takes_local_ids(kernel("TritonExperts"))
    support.check_expert_map(torch.tensor([-1, -1, 0, 1]), [2, 3], 4)
    for why, check, arguments in [
        (
            "TrtLlmNvFp4ExpertsModular",
            support.takes_local_ids,
            [kernel("TrtLlmNvFp4ExpertsModular")],
        ),
        ("zentorch", support.takes_local_ids, [kernel("CPUUnquantizedExperts", _use_zentorch=1)]),
        ("monolithic", support.check_modular, [True]),
        ("contiguous runs", support.check_expert_map, [torch.tensor([-1, 0, -1, 1]), [2, 3], 4]),
    ]:
        with pytest.raises(InvalidArgument, match=why):
            check(*arguments)


def test_options_come_from_the_additional_config():
    files = {"certificate": "c", "key": "k", "ca": "a", "allowed_names": ["ranks"]}
    given = {"other": 1, "tokenferry_experts": {"timeout": 5, "credentials": files}}
    assert support.group_options(given) == {"timeout": 5, "credentials": Credentials(**files)}
    assert support.group_options({}) == {}
    for options, why in [({"static": True}, "may have"), ({"credentials": {}}, "must have")]:
        with pytest.raises(InvalidArgument, match=why):
            support.group_options({"tokenferry_experts": options})
