"""What must hold on one rank, one host and several hosts alike. `more` is further options."""

import pytest
import torch
from ep_reference import Tokens, check_batch, check_sum, make_tokens, quantise_to_int8, run_experts
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tokenferry import ExpertGroup, InvalidArgument

FP8 = torch.float8_e4m3fn
OPTIONS = {"num_experts": 11, "hidden": 200, "top_k": 4, "max_tokens": 300}


def uneven(ranks, seed=0, **options):
    """Every rank's tokens. Of several ranks, one has none."""
    counts = [(300, 0, 3, 41)[(rank + seed) % 4] if ranks > 1 else 41 for rank in range(ranks)]
    return [make_tokens(seed + r, count, **(OPTIONS | options)) for r, count in enumerate(counts)]


def assert_names(ranks, lost, backend):
    """Over Gloo, a rank that has left because of the loss may be named too."""
    assert ranks == [lost] if backend == "native" else lost in ranks


def check_parts(rank, ranks, device, more):
    own = uneven(ranks)[rank]
    with ExpertGroup(device=device, **OPTIONS, **more) as group:
        whole = group.apply(*own.to(device), run_experts, parts=1)
        check_sum(whole, own, exact=ranks == 1, links=2)
        for wanted in ([2] * ranks, [16] * ranks, [(5, 1, 2)[r % 3] for r in range(ranks)]):
            calls = []

            def experts(batch, calls=calls):
                calls.append(len(batch.x))
                return run_experts(batch)

            for context in (torch.no_grad, torch.enable_grad):
                with context():
                    y = group.apply(*own.to(device), experts, parts=wanted[rank])
                assert torch.equal(y, whole)
            assert len(calls) == 2 * max(wanted)


def check_handles(rank, ranks, device, more):
    """Four microbatches are under way at once. Each rank waits for them in its own order."""
    calls = [uneven(ranks, seed) for seed in range(4)]
    order = [(call + rank) % 4 for call in range(4)]
    with ExpertGroup(device=device, **OPTIONS, **more) as group:
        for _ in range(3):
            going = [group.dispatch(*call[rank].to(device), wait=False) for call in calls]
            group.dispatch(*calls[0][rank].to(device), wait=False)  # Nobody waits for this one.
            batches = {call: going[call].wait() for call in order}
            assert going[0].wait() is batches[0]
            coming = [
                group.combine(run_experts(batches[call]), batches[call], wait=False)
                for call in range(4)
            ]
            for call in order:
                check_batch(batches[call], calls[call], group.local_experts)
                check_sum(coming[call].wait(), calls[call][rank], exact=ranks == 1, links=2)


def quantise(x):
    runs = functional.pad(x.float(), (0, -x.shape[1] % 128)).unflatten(1, (-1, 128))
    scales = (runs.abs().amax(2) / 448).clamp(min=2**-126)
    return (runs / scales[..., None]).flatten(1)[:, : x.shape[1]].to(FP8), scales


def check_int8(rank, ranks, device, more, **options):
    check_fp8(rank, ranks, device, more, torch.int8, **options)


def check_fp8(rank, ranks, device, more, wire=FP8, **options):
    everyone = uneven(ranks, **options)
    everyone[0].x[1, :128] = 0
    quantised = [(quantise if wire == FP8 else quantise_to_int8)(tokens.x) for tokens in everyone]
    x, ids, weights = everyone[rank].to(device)
    with ExpertGroup(device=device, **(OPTIONS | options), **more) as group:
        given = tuple(tensor.to(device) for tensor in quantised[rank])
        for batch in (
            group.dispatch(x, ids, weights, wire_dtype=wire),
            group.dispatch(given, ids, weights, wait=False).wait(),
        ):
            assert batch.x.dtype == wire
            y = group.combine(x.new_ones(batch.x.shape), batch, weighted=False)
            assert torch.equal(y, (ids >= 0).sum(1, keepdim=True).expand_as(y).to(y.dtype))
            rows = batch.offsets[-1]
            batch.weights = batch.weights[:rows]
            for plane, arrived in enumerate((batch.x, batch.scales)):
                batch.x = arrived[:rows].view(torch.uint8)
                sent = [
                    Tokens(pair[plane].view(torch.uint8), tokens.ids, tokens.weights)
                    for pair, tokens in zip(quantised, everyone, strict=True)
                ]
                check_batch(batch, sent, group.local_experts, options.get("expert_alignment", 1))


class Layer(torch.nn.Module):
    """A router and experts in FP32, with every expert's matrix on every rank."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        experts, hidden = OPTIONS["num_experts"], OPTIONS["hidden"]
        self.router = torch.nn.Parameter(torch.randn(hidden, experts) / hidden**0.5)
        self.scales = torch.nn.Parameter(torch.randn(experts, hidden))
        self.to(device)

    def route(self, x):
        weights, ids = (x @ self.router).softmax(1).topk(OPTIONS["top_k"])
        return ids.masked_fill(weights < 0.08, -1), weights

    def experts(self, batch):
        rows = torch.arange(len(batch.x), dtype=torch.int32, device=batch.x.device)
        local = torch.bucketize(rows, batch.offsets[1:], right=True)
        ids = torch.tensor([*batch.experts, 0], device=rows.device)[local]
        return (batch.x * self.scales[ids] + self.scales[ids]).tanh()

    def plain(self, x):
        ids, weights = self.route(x)
        rows = (x[:, None] * self.scales[ids] + self.scales[ids]).tanh()
        return (rows * (weights * (ids >= 0))[..., None]).sum(1)


def check_layer(rank, ranks, device, layer, run, held):
    """`run(x)` must give the plain layer's output and gradients. `held` is this rank's experts."""
    inputs = [t.x.to(device).requires_grad_() for t in uneven(ranks, dtype=torch.float32)]
    losses = [layer.plain(x).square().sum() for x in inputs]
    x = inputs[rank]
    expected = torch.autograd.grad(losses[rank], (x, layer.router), retain_graph=True)
    scales = torch.autograd.grad(sum(losses), layer.scales)[0]
    layer.zero_grad()
    y = run(x)
    y.square().sum().backward()
    close = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(y, layer.plain(x), **close)
    torch.testing.assert_close((x.grad, layer.router.grad), expected, **close)
    if held:
        torch.testing.assert_close(layer.scales.grad[held], scales[held], **close)


def check_gradients(rank, ranks, device, more):
    layer = Layer(device)
    parts = 1 if more.get("static") else 3
    with ExpertGroup(device=device, dtype=torch.float32, **OPTIONS, **more) as group:

        def applied(x):
            return group.apply(x, *layer.route(x), layer.experts, parts=parts)

        def weighted_by_experts(x):
            batch = group.dispatch(x, *layer.route(x))
            rows = layer.experts(batch) * batch.weights[:, None]
            return group.combine(rows, batch, weighted=False)

        def microbatches(x):
            going = [group.dispatch(h, *layer.route(h), wait=False) for h in x.tensor_split(2)]
            batches = (handle.wait() for handle in going)
            coming = [group.combine(layer.experts(b), b, wait=False) for b in batches]
            return torch.cat([handle.wait() for handle in coming])

        for run in (
            applied,
            weighted_by_experts,
            microbatches,
            lambda x: checkpoint(applied, x, use_reentrant=False),
            lambda x: checkpoint(applied, x, use_reentrant=True),
        ):
            check_layer(rank, ranks, device, layer, run, group.local_experts)
        group.check()


def check_placement(rank, ranks, device, more):
    experts = OPTIONS["num_experts"]
    everyone = uneven(ranks)
    own = everyone[rank]
    dealt = [list(range(experts))[r::ranks][::-1] for r in range(ranks)]
    copied = [ids if 3 in ids else [*ids, 3] for ids in dealt]
    slots = torch.cat([tokens.ids.flatten() for tokens in everyone])
    with ExpertGroup(device=device, invariant=True, **OPTIONS, **more) as group:
        check_batch(group.dispatch(*own.to(device), placement=dealt), everyone, dealt[rank])
        batch = group.dispatch(*own.to(device), placement=copied)
        share = batch.counts[batch.experts.index(3)].item()
        assert abs(share - (slots == 3).sum().item() / ranks) < ranks
        check_sum(group.combine(run_experts(batch), batch), own, exact=True)
        y = group.apply(*own.to(device), run_experts, placement=copied, parts=2)
        check_sum(y, own, exact=True)
        counts = 3 * slots[slots >= 0].bincount(minlength=experts)
        assert group.expert_counts(reset=True) == counts.tolist()
        assert not any(group.expert_counts())
        if ranks > 1:
            x, ids, weights = own.to(device)
            with pytest.raises(InvalidArgument, match="copies of an expert has no gradient"):
                group.dispatch(x.clone().requires_grad_(), ids, weights, placement=copied)
            with pytest.raises(InvalidArgument, match="same placement"):
                group.apply(x, ids, weights, run_experts, placement=copied if rank else dealt)
            group.check()
    layer = Layer(device)
    with ExpertGroup(device=device, dtype=torch.float32, **OPTIONS, **more) as group:

        def placed(x):
            return group.apply(x, *layer.route(x), layer.experts, placement=dealt)

        check_layer(rank, ranks, device, layer, placed, dealt[rank])


def check_everything(rank, ranks, device, more):
    for check in (
        check_parts,
        check_handles,
        check_fp8,
        check_int8,
        check_gradients,
        check_placement,
    ):
        check(rank, ranks, device, more)
