"""Dispatch and combine in plain PyTorch, on the CPU, from every rank's inputs."""

import random
from dataclasses import dataclass

import torch

import tokenferry

BACKENDS = ["native", "torch"]
"""For tests that run both in one launch of their ranks. Others take the `backend` fixture."""
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@dataclass
class Tokens:
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor

    def to(self, device):
        return self.x.to(device), self.ids.to(device), self.weights.to(device)


def make_tokens(seed, count, *, num_experts, hidden, top_k, dtype=torch.bfloat16, **_):
    """With repeated ids, and with -1 whose weight is NaN."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(num_experts, (count, top_k), generator=generator)
    weights = torch.randn(count, top_k, generator=generator)
    unused = torch.rand(count, top_k, generator=generator) < 0.2
    return Tokens(
        torch.randn(count, hidden, generator=generator).to(dtype),
        ids.masked_fill(unused, -1).to([torch.int32, torch.int64][seed % 2]),
        weights.masked_fill(unused, torch.nan).to([*DTYPES, torch.float64][seed % 4]),
    )


def random_options(seed):
    choose = random.Random(seed).choice
    return {
        "num_experts": choose([1, 2, 5, 16, 61, 256]),
        "hidden": choose([1, 7, 64, 200, 2880]),
        "top_k": choose([1, 2, 6, 8, 32]),
        "dtype": choose(DTYPES),
        "invariant": choose([False, True]),
        "expert_alignment": choose([1, 1, 8]),
    }


def strided(tensor, kind):
    """The same values, with a gap between rows (1), transposed (2) or off alignment (3)."""
    rows, columns = tensor.shape
    if kind == 2:
        return tensor.T.contiguous().T
    room = tensor.new_empty(rows, columns + 8 * kind)
    return room[:, kind // 3 :][:, :columns].copy_(tensor)


def quantise_to_int8(x):
    scales = (x.float().abs().amax(1, keepdim=True) / 127).clamp(min=2**-126)
    return (x.float() / scales).round().to(torch.int8), scales


def expert_function(rows, experts):
    return rows * (1 + experts % 5)[:, None].to(rows.dtype)


def run_experts(batch):
    ids = torch.tensor(batch.experts, dtype=torch.int64, device=batch.x.device)
    return expert_function(batch.x, ids.repeat_interleave(batch.offsets.diff()))


def check_batch(batch, everyone, experts, alignment=1):
    x = torch.cat([tokens.x for tokens in everyone])
    ids = torch.cat([tokens.ids.long() for tokens in everyone])
    weights = torch.cat([tokens.weights.float() for tokens in everyone])
    rows, row_weights, counts, offsets = [x[:0]], [weights.flatten()[:0]], [], [0]
    for expert in experts:
        token, slot = (ids == expert).nonzero(as_tuple=True)
        padding = -len(token) % alignment
        rows += [x[token], x.new_zeros(padding, x.shape[1])]
        row_weights += [weights[token, slot], torch.zeros(padding)]
        counts.append(len(token))
        offsets.append(offsets[-1] + len(token) + padding)
    assert batch.experts == experts
    assert (batch.offsets.dtype, batch.offsets.device) == (torch.int32, batch.x.device)
    assert (batch.offsets.tolist(), batch.counts.tolist()) == (offsets, counts)
    assert torch.equal(batch.x.cpu(), torch.cat(rows))
    assert torch.equal(batch.weights.cpu(), torch.cat(row_weights))


def check_sum(y, own, *, exact, weighted=True, links=1):
    """`exact` is for one rank or `invariant`. Otherwise the manual's error bound must hold."""
    total = torch.zeros(own.x.shape)
    precise, magnitude = total.double(), total.double()
    for ids, weights in zip(own.ids.T, own.weights.float().T, strict=True):
        weight = (weights if weighted else torch.ones_like(weights)).masked_fill(ids < 0, 0)[
            :, None
        ]
        rows = expert_function(own.x, ids)
        total += weight * rows.float()
        precise += weight.double() * rows.double()
        magnitude += (weight.double() * rows.double()).abs()
    assert (y.dtype, y.shape) == (own.x.dtype, own.x.shape)
    if exact:
        assert torch.equal(y.cpu(), total.to(y.dtype))
    else:
        top_k, limits = own.ids.shape[1], torch.finfo(y.dtype)
        bound = ((links + 1) * limits.eps / 2 + (top_k + 1) * 2**-24) * magnitude + (
            top_k + 1
        ) * limits.tiny * limits.eps
        assert ((y.cpu().double() - precise).abs() <= bound).all()


def check_round_trips(rank, ranks, device, options, token_counts, seed=0, links=1):
    """Opens a batch for each list in `token_counts`, then combines them in a shuffled order."""
    experts = torch.arange(options["num_experts"]).tensor_split(ranks)[rank].tolist()
    exact = ranks == 1 or options.get("invariant", False)
    with tokenferry.ExpertGroup(device=device, **options) as group:
        assert group.local_experts == experts
        opened = []
        for call, counts in enumerate(token_counts):
            everyone = [
                make_tokens(seed + 100 * call + r, count, **options)
                for r, count in enumerate(counts)
            ]
            inputs = [strided(t, (seed + call + rank) % 4) for t in everyone[rank].to(device)]
            opened.append((group.dispatch(*inputs), everyone, call % 3 != 1))
        random.Random(seed).shuffle(opened)
        results = [
            group.combine(strided(run_experts(batch), (seed + rank) % 4), batch, weighted=weighted)
            for batch, _, weighted in opened
        ]
        group.check()
    for y, (batch, everyone, weighted) in zip(results, opened, strict=True):
        check_batch(batch, everyone, experts, options.get("expert_alignment", 1))
        check_sum(y, everyone[rank], exact=exact, weighted=weighted, links=links)
