"""The expert plugin's exchange and refusals, without vLLM."""

import sys
from abc import ABC, abstractmethod
from importlib.metadata import entry_points
from types import SimpleNamespace

import ep_reference
import pytest
import torch
import torch.distributed as dist
from hosts import either_transport
from ranks import run_ranks

from tokenferry import Credentials, InvalidArgument, PeerLost
from tokenferry.experts import _Setup
from tokenferry.integrations.vllm._experts import support
from tokenferry.integrations.vllm._experts.exchange import Exchange, Share

SHAPE = {"num_experts": 7, "hidden": 128, "top_k": 3, "dtype": torch.float32}


def make_tokens(seed, count, **shape):
    """All ranks' routers give weights of one type."""
    tokens = ep_reference.make_tokens(seed, count, **shape)
    tokens.weights = tokens.weights.float()
    return tokens


def layer(exchange, x, ids, weights, most, pads=False, wait=True):
    """Expert e multiplies a row by e + 1."""
    got = exchange.dispatch(x, None, ids, weights, most, pads)
    exchange.zero_unused(got)
    first, last = exchange.local_experts[0], exchange.local_experts[-1]
    experts = got.ids + first * exchange._by_slot
    factors = torch.where(
        (experts >= first) & (experts <= last), (experts + 1) * got.weights.float(), 0
    )
    return got, exchange.combine(got.x * factors.sum(1, keepdim=True), got, wait)()


def expected(x, ids, weights):
    return x * ((ids + 1) * weights.float().masked_fill(ids < 0, 0)).sum(1, keepdim=True)


def steps(rank, device):
    by_slot = Exchange(None, True, 0, device=device, **SHAPE)
    exchange = Exchange(None, False, 8, device=device, **SHAPE)
    local = torch.tensor(exchange.local_experts)
    for seed, sizes in enumerate([(3, 1, 2), (8, 8, 8), (9, 0, 1), (1, 1, 50)]):
        everyone = [make_tokens(3 * seed + r, size, **SHAPE) for r, size in enumerate(sizes)]
        all_ids = torch.cat([tokens.ids for tokens in everyone])
        wanted, most = torch.isin(all_ids, local), max(sizes)
        x, ids, weights = everyone[rank].to(device)
        got, y = layer(by_slot, x, ids, weights, most)
        torch.testing.assert_close(y, expected(x, ids, weights))
        assert got.ids.shape == got.weights.shape == (wanted.sum(), 1)
        for pads in (False, True):
            got, y = layer(exchange, x, ids, weights, most, pads, wait=pads)
            torch.testing.assert_close(y, expected(x, ids, weights))
            used = int(wanted.any(1).sum())
            assert got.fixed == (most <= 8)
            assert len(got.x) == (3 * most if got.fixed or pads else used)
            assert (got.ids.dtype, got.weights.dtype) == (ids.dtype, weights.dtype)
            assert got.ids[:used].tolist() == all_ids[wanted.any(1)].tolist()
            assert set(got.ids[used:].flatten().tolist()) <= set(range(7)) - set(local.tolist())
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


def between_hosts(rank, device):
    setup = _Setup(host_name="ab"[rank])
    exchange = Exchange(None, False, 0, device=device, _setup=setup, **SHAPE)
    assert exchange.several_hosts
    tokens = make_tokens(rank, 5 + rank, **SHAPE).to(device)
    torch.testing.assert_close(layer(exchange, *tokens, 6, wait=False)[1], expected(*tokens))


@either_transport
def test_a_combine_between_hosts_can_be_waited_for_later(device):
    run_ranks(2, torch_inference, between_hosts, device)


def lose_a_rank(rank):
    exchange = Exchange(None, False, 8, device="cpu", **SHAPE)
    exchange.assert_no_rank_is_lost()
    dist.barrier()
    if rank == 1:
        return exchange.static.close()
    with pytest.raises(PeerLost):
        exchange.assert_no_rank_is_lost()
    return None


def test_a_lost_rank_stops_the_step():
    run_ranks(2, lose_a_rank)


def test_sums_that_a_replay_has_spoilt_stop_the_step(monkeypatch):
    exchange = Exchange(None, False, 8, device="cpu", **SHAPE)
    engine = exchange.static._native

    def finish(call):
        outcome = engine.finish(call)
        outcome.planes[0].fill_(torch.nan)
        return outcome

    spoilt = SimpleNamespace(dispatch=engine.dispatch, combine=engine.combine, finish=finish)
    monkeypatch.setattr(exchange, "static", SimpleNamespace(_native=spoilt))
    with pytest.raises(RuntimeError, match="a rank of the expert group is lost"):
        exchange.assert_no_rank_is_lost()


def test_loading_makes_no_tensor_that_sleep_mode_would_discard():
    exchange = Exchange(None, False, 8, device="cpu", **SHAPE)
    assert "_tables" not in vars(exchange)
    assert not any(isinstance(value, torch.Tensor | tuple) for value in vars(exchange).values())
    tokens = make_tokens(0, 4, **SHAPE).to("cpu")
    torch.testing.assert_close(layer(exchange, *tokens, 4)[1], expected(*tokens))


def replay(rank):
    exchange = Exchange(None, False, 8, device="cuda", **SHAPE)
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
        Exchange(None, False, 8, device="cpu", backend="torch", **SHAPE)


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
    def kernel(name, device="cpu", **fields):
        return type(name, (), fields | {"moe_config": SimpleNamespace(device=device)})()

    assert support.needs_local_ids(kernel("X86CPUUnquantizedExperts"))
    assert not support.needs_local_ids(kernel("TritonExperts", "cuda"))
    support.check_expert_map(torch.tensor([-1, -1, 0, 1]), [2, 3], 4)
    for why, check, arguments in [
        ("CPUExpertsInt8", support.needs_local_ids, [kernel("CPUExpertsInt8")]),
        ("zentorch", support.needs_local_ids, [kernel("CPUUnquantizedExperts", _use_zentorch=1)]),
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
