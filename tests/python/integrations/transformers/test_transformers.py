"""Spread experts and the stored cache, against the unchanged model."""

import copy
import gc
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from tiny_models import CACHE, MOE, assert_same, greedy, make_model, prompt

from tokenferry import InvalidArgument, PeerLost
from tokenferry.integrations.transformers import StoredCache, spread_experts


def expert_bytes(model):
    weights = [p for name, p in model.named_parameters() if ".experts." in name]
    return sum(weight.untyped_storage().nbytes() for weight in weights)


def spread_and_restore(rank, device):
    shares = []
    for name in MOE:
        plain, model = make_model(name).to(device), make_model(name)
        with (
            spread_experts(model) as spread,
            StoredCache(model, max_tokens=99, capacity="1MiB", chunk_tokens=8) as cache,
        ):
            model.to(device)
            shares.append(expert_bytes(model) / expert_bytes(plain))
            batch = prompt(rank, 2 * (5 + rank), device).view(2, -1)
            assert_same(model(batch).logits, plain(batch).logits)
            spread.serve()

            # Rank 0 has nothing to ask, and the others stop at different times.
            ids = prompt(rank, 30 * rank, device)
            for restored in (0, ids.shape[1] // 8 * 8) if rank > 0 else ():
                assert cache.restore(ids) == restored
                assert_same(greedy(model, ids, cache, 3 * rank), greedy(plain, ids, None, 3 * rank))
                cache.save(ids)
            spread.serve()
    return shares


def test_spread_models_answer_as_the_unchanged_ones(device):
    shares = torch.tensor(run_ranks(3, spread_and_restore, device))
    torch.testing.assert_close(shares.sum(0), torch.ones(len(MOE)))
    assert shares.max() <= 0.5


def train_with_a_shared_expert(rank, device):
    plain, model = make_model("deepseek_v3").to(device), make_model("deepseek_v3")
    block, order = model.model.layers[1].mlp, []
    block.shared_experts.down_proj.register_forward_hook(lambda *_: order.append("shared"))
    block.experts.act_fn.register_forward_hook(lambda *_: order.append("routed"))
    batches = [prompt(r, 20 + r, device) for r in range(2)]
    with spread_experts(model):
        model.to(device)
        with torch.no_grad():
            model(batches[rank])
        model(batches[rank], labels=batches[rank]).loss.backward()
    assert order == ["routed", "shared", "shared", "routed"]

    theirs = plain.model.layers[1].mlp
    plain(batches[rank], labels=batches[rank]).loss.backward()
    for name in ("gate.weight", "shared_experts.up_proj.weight"):
        assert_same(block.get_parameter(name).grad, theirs.get_parameter(name).grad)
    plain(batches[1 - rank], labels=batches[1 - rank]).loss.backward()
    assert_same(block.experts.down_proj.grad, theirs.experts.down_proj.grad.chunk(2)[rank])


def train_only_experts_with_checkpoints(rank):
    for name in ("deepseek_v3", "mixtral"):
        model = make_model(name).train()
        if name == "deepseek_v3":
            model.gradient_checkpointing_enable()
        with spread_experts(model, timeout=30):
            trained = [p for key, p in model.named_parameters() if ".experts." in key]
            model.requires_grad_(False)
            for weight in trained:
                weight.requires_grad_()
            # One token, the same on both ranks, leaves one of them without rows.
            model(prompt(0, 1, "cpu"), use_cache=False).logits.sum().backward()
        assert all(weight.grad is not None for weight in trained)


def test_a_rank_without_rows_takes_part_in_the_backward_pass():
    run_ranks(2, train_only_experts_with_checkpoints)


def test_a_shared_expert_runs_while_tokens_travel_and_gradients_match(device):
    run_ranks(2, train_with_a_shared_expert, device)


def break_off_a_pass(rank):
    plain, model = make_model("qwen3_moe"), make_model("qwen3_moe")
    ids = prompt(0, 9, "cpu")
    with spread_experts(model) as spread:
        if rank == 0:
            hook = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                model(ids)
            hook.remove()
            assert_same(model(ids).logits, plain(ids).logits)
        spread.serve()


def test_a_pass_that_breaks_off_does_not_put_ranks_on_different_layers():
    run_ranks(2, break_off_a_pass)


TIMEOUT = 2


def idle_between_requests(rank):
    plain, model = make_model("qwen3_moe"), make_model("qwen3_moe")
    ids = prompt(rank, 9, "cpu")
    expected = plain(ids).logits
    dist.barrier()
    with spread_experts(model, timeout=TIMEOUT) as spread:
        if rank == 0:
            time.sleep(1.25 * TIMEOUT)  # Before the ranks have first met,
            hook = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                model(ids)
            hook.remove()
            time.sleep(1.25 * TIMEOUT)  # and in the middle of the model.
        elif rank == 1:
            time.sleep(3 * TIMEOUT)  # It is idle while rank 0 asks.
        if rank < 2:
            assert_same(model(ids).logits, expected)
        spread.serve()

        # While no rank serves, an idle one adds no exchange, which would upset training.
        time.sleep(TIMEOUT / 3 * (rank == 0))
        model(ids).logits.sum().backward()
        dist.barrier()


def test_a_serving_rank_outwaits_ranks_that_are_idle():
    run_ranks(3, idle_between_requests)


def lose_the_asking_rank(rank, fate, asks_first):
    model = make_model("qwen3_moe")
    dist.barrier()
    with spread_experts(model, timeout=TIMEOUT if fate == signal.SIGSTOP else 600) as spread:
        if rank == 0:
            if asks_first:
                model(prompt(0, 3, "cpu"))
            time.sleep(0.7)
            os.kill(os.getpid(), fate)
        start = time.monotonic()
        with pytest.raises(PeerLost) as raised:
            spread.serve()
        assert raised.value.ranks == [0]
        assert time.monotonic() - start < 60


@pytest.mark.parametrize(
    ("fate", "asks_first"),
    [(signal.SIGKILL, False), (signal.SIGKILL, True), (signal.SIGSTOP, True)],
)
def test_a_serving_rank_notices_one_that_has_died_or_frozen(fate, asks_first):
    run_ranks(2, lose_the_asking_rank, fate, asks_first, lost=[0])


def leave_no_thread(rank):
    def threads():
        return [thread.name for thread in threading.enumerate()].count("tokenferry-keepalive")

    closed = spread_experts(make_model("mixtral"))
    dropped = spread_experts(make_model("mixtral"))
    model = make_model("mixtral")
    with spread_experts(model):
        copy.deepcopy(model)(prompt(rank, 3, "cpu"))
    assert threads() == 2
    closed.close()
    del dropped
    gc.collect()
    assert threads() == 0


def test_a_spread_model_that_is_closed_copied_or_dropped_leaves_no_thread():
    run_ranks(2, leave_no_thread)


def test_a_spread_model_can_be_cast(device):
    plain, model = (make_model("granite_moe") for _ in range(2))
    ids = prompt(0, 40, device)
    with spread_experts(model), torch.inference_mode():
        exact = plain.to(device)(ids).logits
        ours, theirs = (m.to(device, torch.bfloat16)(ids).logits for m in (model, plain))
    assert (ours - exact).abs().median() < 2 * (theirs - exact).abs().median()


def test_refuses_what_it_cannot_spread():
    with pytest.raises(InvalidArgument, match="LlamaForCausalLM has none"):
        spread_experts(make_model("llama"))
    model = make_model("mixtral")
    experts = model.model.layers[2].mlp.experts
    experts.scale = torch.nn.Parameter(torch.ones(2))
    with pytest.raises(InvalidArgument, match=r"layers\.2\.mlp\.experts must hold just"):
        spread_experts(model)
    del experts.scale
    spread_experts(model).close()
    with pytest.raises(InvalidArgument, match="spread already"):
        spread_experts(model)
    with pytest.raises(InvalidArgument, match="closed"):
        model(prompt(0, 3, "cpu"))


@pytest.mark.parametrize("name", [*MOE, "llama"])
def test_restored_context_answers_as_the_unchanged_model(device, name):
    model = make_model(name).to(device)
    first, second = prompt(0, 64, device), prompt(1, 50, device)
    with StoredCache(model, max_tokens=90, capacity="1MiB", chunk_tokens=16) as cache:
        for ids in (first, second):
            assert cache.restore(ids) == 0
            assert_same(greedy(model, ids, cache), greedy(model, ids))
            cache.save(ids)
        longer = torch.cat([first[:, :40], second[:, :20]], dim=1)
        # A hit on the whole prompt leaves its last token to be read.
        for ids, restored in ((first, 63), (longer, 32), (second, 48), (first[:, :1], 0)):
            assert cache.restore(ids) == cache.get_seq_length() == restored
            assert_same(greedy(model, ids, cache), greedy(model, ids))
        assert cache.restore(first, tenant="other") == 0
        assert cache.stats()["chunks"] == 7


def test_restored_kv_is_bit_for_bit_what_was_computed(device):
    model, ids = make_model("deepseek_v3").to(device, torch.bfloat16), prompt(0, 33, device)
    with StoredCache(model, max_tokens=40, capacity="1MiB", chunk_tokens=16) as cache:
        with torch.inference_mode():
            model(ids, **{CACHE: cache})
        computed = [
            t[:, :, :32].clone() for layer in cache.layers for t in (layer.keys, layer.values)
        ]
        cache.save(ids[0].tolist())
        cache.crop(-30)
        model(prompt(1, 35, device), **{CACHE: cache})
        assert cache.restore(ids) == 32
        model(ids[:, 32:], **{CACHE: cache})
        restored = [t[:, :, :32] for layer in cache.layers for t in (layer.keys, layer.values)]
        assert all(map(torch.equal, restored, computed))


def test_the_cache_refuses_what_it_cannot_hold():
    model = make_model("llama")
    cache = StoredCache(model, max_tokens=8, capacity="1MiB")
    for call, words in [
        (lambda: cache.save([1, 2]), "it is empty"),
        (lambda: cache.restore(range(9)), "max_tokens = 8, got 9 tokens"),
        (lambda: model(prompt(0, 9, "cpu"), **{CACHE: cache}), "max_tokens = 8, got 9 tokens"),
        (lambda: model(prompt(0, 4, "cpu").view(2, 2), **{CACHE: cache}), "size must be 1, got 2"),
        (lambda: StoredCache(model, max_tokens=0), "max_tokens must be positive"),
    ]:
        with pytest.raises(InvalidArgument, match=words):
            call()


@pytest.mark.usefixtures("kv_backend")
def test_a_context_outlives_the_cache_on_disk(device, tmp_path, key_file):
    model, ids = make_model(MOE[0]).to(device), prompt(0, 30, device)
    options = {"max_tokens": 99, "capacity": "1MiB", "chunk_tokens": 8, "key_file": key_file}
    with pytest.raises(InvalidArgument, match="needs name"):
        StoredCache(model, disk=tmp_path, **options)
    for name, restored in (("tiny@1", 0), ("tiny@1", 24), ("tiny@2", 0)):
        with StoredCache(model, disk=tmp_path, name=name, **options) as cache:
            assert cache.restore(ids) == restored
            assert_same(greedy(model, ids, cache), greedy(model, ids))
            cache.save(ids)
