"""What DeepEP's calls return, in plain PyTorch on the CPU, from every rank's inputs."""

import subprocess
import sys
from dataclasses import replace

import torch
from ep_reference import expert_function, make_tokens

from tokenferry import ExpertGroup, _backends
from tokenferry.integrations.deep_ep import _groups

EXPERTS, HIDDEN, TOP_K, MOST_TOKENS = 6, 512, 4, 13


def make_everyone(ranks, seed, hidden=HIDDEN, dtype=torch.bfloat16):
    """Uneven, with a rank that has no tokens, repeated ids, and -1 whose weight is NaN."""
    sizes = {"num_experts": EXPERTS, "hidden": hidden, "top_k": TOP_K, "dtype": dtype}
    counts = [(MOST_TOKENS, 0, 5)[(seed + rank) % 3] for rank in range(ranks)]
    made = [make_tokens(10 * seed + rank, count, **sizes) for rank, count in enumerate(counts)]
    return [replace(t, ids=t.ids.long(), weights=t.weights.float()) for t in made]


def put_on_host(name):
    """In a rank's own process. Ranks with different names reach each other only by the network."""

    def make(group, _setup, **options):
        return ExpertGroup(group, _setup=replace(_setup, host_name=name), **options)

    _groups.ExpertGroup = make


def owned(ids, rank, ranks):
    return ids.div(EXPERTS // ranks, rounding_mode="floor") == rank


def arriving(everyone, planes, rank, ranks):
    """Normal mode's rows on `rank`, of a matrix that each rank has."""
    wanted = [owned(tokens.ids, rank, ranks).any(1) for tokens in everyone]
    return torch.cat([bits(plane)[mask] for plane, mask in zip(planes, wanted, strict=True)])


def bits(tensor):
    return tensor.cpu().view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def quantise(x, power_of_two=False):
    runs = x.float().unflatten(1, (-1, 128))
    scales = runs.abs().amax(2) / 448
    scales = scales.log2().ceil().exp2() if power_of_two else scales
    return (runs / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


def dequantise(values, scales):
    return (values.float().unflatten(-1, (-1, 128)) * scales[..., None]).flatten(-2).bfloat16()


def pack_exponents(scales):
    exponents = (scales.log2().long() + 127).unflatten(1, (-1, 4))
    return (exponents << torch.tensor([0, 8, 16, 24])).sum(2).int()


def local_experts(x, ids, weights, first):
    """What a framework computes between normal mode's dispatch and combine."""
    slots = zip(ids.T, weights.T, strict=True)
    return sum(w[:, None] * expert_function(x, i + first).float() for i, w in slots).to(x.dtype)


def padded_experts(x, first):
    """The same for low-latency mode."""
    ids = torch.arange(first, first + len(x), device=x.device).repeat_interleave(x.shape[1])
    return expert_function(x.flatten(0, 1), ids).view(x.shape)


def check_layer(y, own, roundings):
    weights = own.weights.masked_fill(own.ids < 0, 0).double()
    terms = torch.stack([expert_function(own.x, ids) for ids in own.ids.T], 1) * weights[..., None]
    bound = (roundings * torch.finfo(y.dtype).eps / 2 + 2**-20) * terms.abs().sum(1) + 2**-24
    assert (y.dtype, y.shape) == (own.x.dtype, own.x.shape)
    assert ((y.cpu() - terms.sum(1)).abs() <= bound).all()


def check_padded(got, counts, everyone, planes, rank):
    local = EXPERTS // len(everyone)
    assert got.shape == (local, len(everyone) * MOST_TOKENS, planes[0].shape[1])
    assert (got.dtype, counts.dtype, counts.shape) == (planes[0].dtype, torch.int32, (local,))
    ids, rows = torch.cat([t.ids for t in everyone]), torch.cat([bits(p) for p in planes])
    for expert, count in enumerate(counts.tolist()):
        wanted = (ids == rank * local + expert).any(1)
        assert torch.equal(bits(got)[expert, :count], rows[wanted])


def use_torch_backend():
    """In a rank's own process. Its device then stands for one without native kernels."""
    _backends._why_not_native = lambda device: "the test says so"


def install_apart(folder, *arguments):
    """Packages without their dependencies. Returns the folder, for a rank's `sys.path`."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*pip, *arguments], check=True)
    return str(folder)
