"""Ranks on several hosts."""

import os
import re
import signal
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ep_reference import (
    BACKENDS,
    check_round_trips,
    check_sum,
    make_tokens,
    random_options,
    run_experts,
)
from ep_scenarios import OPTIONS, check_everything
from hosts import both_transports, either_transport
from ranks import own_hosts, run_ranks

from tokenferry import (
    AccessDenied,
    Credentials,
    ExpertGroup,
    IntegrityError,
    InvalidArgument,
    PeerLost,
)
from tokenferry.cli.certs import certs
from tokenferry.experts import _Setup
from tokenferry.experts._links import GlooLink

ALGORITHMS = ("direct", "relay")


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    certs(folder / "ours", ["a", "b"])
    certs(folder / "theirs", ["a"])
    return folder


def credentials(pki, name="ours/a"):
    return Credentials(pki / f"{name}.pem", pki / f"{name}.key", pki / "ours/ca.pem", ["a"])


def on_host(rank, homes):
    """Needs no namespaces: ranks with different names reach each other only by the network."""
    return {"_setup": _Setup(host_name=homes[rank])}


def everything(rank, homes, device, pki, transport):
    # Each rank chooses how its own tokens travel, so the last round mixes the two.
    for algorithm, sealed in (("direct", False), ("relay", True), (ALGORITHMS[rank % 2], False)):
        more = {"algorithm": algorithm, "credentials": credentials(pki) if sealed else None}
        check_everything(rank, len(homes), device, more | on_host(rank, homes))
    if transport == "ucx":  # The torch back end has none.
        return
    for algorithm, proof in (("relay", None), (ALGORITHMS[rank % 2], credentials(pki))):
        more = {"algorithm": algorithm, "backend": "torch", "credentials": proof}
        check_everything(rank, len(homes), device, more | on_host(rank, homes))


@pytest.mark.parametrize("homes", ["ab", "abaca"])
@both_transports
def test_all_that_works_on_one_host(device, homes, pki, transport):
    run_ranks(len(homes), everything, homes, device, pki, transport)


def over_nccl(rank, pki):
    group = dist.new_group(backend="nccl")
    for backend in BACKENDS:
        check_everything(rank, 2, "cuda", {"group": group, "backend": backend})
    for proof in (None, credentials(pki)):
        more = {"group": group, "credentials": proof} | on_host(rank, "ab")
        check_everything(rank, 2, "cuda", more)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")
def test_over_nccl(pki):
    run_ranks(2, over_nccl, pki)


def random_cases(rank, device, backend):
    for seed in range(4):
        counts = [[(seed + call + 3 * r) % 7 * 5 for r in range(16)] for call in range(3)]
        options = random_options(seed) | {"algorithm": ALGORITHMS[seed % 2], "backend": backend}
        check_round_trips(rank, 16, device, options | {"num_experts": 61}, counts, seed, links=2)


@pytest.mark.parametrize("backend", ["native", pytest.param("torch", marks=pytest.mark.slow)])
@either_transport
def test_sixteen_ranks_on_four_uneven_hosts(backend):
    run_ranks(16, random_cases, "cpu", backend, hosts=[7, 1, 5, 3])


def network_rows(rank):
    """Every token goes to all experts of the other host. Returns the rows that left each host."""
    options = {"num_experts": 8, "hidden": 4096, "top_k": 4}
    x = torch.randn(64, 4096).bfloat16()
    ids = (torch.arange(4) + 4 * (rank < 2)).repeat(64, 1)
    rows = []
    for backend, algorithm in product(BACKENDS, ALGORITHMS):
        with ExpertGroup(device="cpu", backend=backend, algorithm=algorithm, **options) as group:
            group._native.choose([(0, algorithm == "relay", False)])  # Without packing.
            dist.barrier()
            before = own_hosts().sent_bytes()[rank // 2]
            dist.barrier()
            group.apply(x, ids, ids.float(), lambda batch: batch.x)
            dist.barrier()
            rows.append((own_hosts().sent_bytes()[rank // 2] - before) / x[0].nbytes)
    return rows


@either_transport
def test_a_token_crosses_once_for_each_rank_or_once_for_each_host():
    direct, relay = 2 * 64 * 2 * 2, 2 * 64 * 2
    for rows in run_ranks(4, network_rows, hosts=[2, 2]):
        assert rows == pytest.approx([direct, relay] * len(BACKENDS), rel=0.05)


def lose_a_host(rank, backend, fault, timeout):
    inputs = make_tokens(rank, 64, **OPTIONS).to("cpu")
    group = ExpertGroup(device="cpu", backend=backend, timeout=timeout, **OPTIONS)
    calls = []

    def experts(batch):
        calls.append(time.monotonic())
        if len(calls) == 6 and rank >= 2 and fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if len(calls) == 6 and rank == 2:
            own_hosts().cut(1)
        return batch.x

    def run():
        while True:
            group.apply(*inputs, experts, parts=4)

    with pytest.raises(PeerLost) as lost:
        run()
    waited = time.monotonic() - calls[-1]
    group.close()
    return lost.value.ranks, waited


@both_transports
def test_a_killed_host_is_named_without_waiting_for_the_timeout(backend):
    for ranks, waited in run_ranks(4, lose_a_host, backend, "kill", 100, hosts=[2, 2], lost=[2, 3])[
        :2
    ]:
        assert ranks in ([2], [3], [2, 3]) if backend == "native" else {2, 3} & set(ranks)
        assert waited < 50


@pytest.mark.parametrize("backend", ["native", pytest.param("torch", marks=pytest.mark.slow)])
@either_transport
def test_a_cut_link_ends_the_group_at_the_timeout(backend):
    for _, waited in run_ranks(4, lose_a_host, backend, "cut", 4, hosts=[2, 2]):
        assert waited < 8


def freeze_between_calls(rank):
    """Rank 2 would add up its host's replies, and so waits for rank 3 too."""
    inputs, timeout = make_tokens(rank, 8, **OPTIONS).to("cpu"), 100 if rank else 3
    with ExpertGroup(device="cpu", algorithm="relay", timeout=timeout, **OPTIONS) as group:
        batch = group.dispatch(*inputs)
        dist.barrier()
        if rank == 3:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(PeerLost, match="within 3 s") as lost:
            group.combine(batch.x, batch)
        return lost.value.ranks


def freeze_before_a_dispatch(rank):
    """Rank 2 waits for rank 3 while its first messages, of 224 KiB, are still on their way."""
    os.environ["TOKENFERRY_PLATFORM"] = "h100"  # No probe, which would widen TCP's windows.
    options = {"num_experts": 4, "hidden": 7168, "top_k": 4, "timeout": 100 if rank else 3}
    ids = torch.arange(4).repeat(16, 1)
    with ExpertGroup(device="cpu", algorithm="direct", **options) as group:
        dist.barrier()
        if rank == 3:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(PeerLost, match="within 3 s") as lost:
            group.dispatch(torch.randn(16, 7168).bfloat16(), ids, ids.float())
        return lost.value.ranks


@pytest.mark.parametrize("freeze", [freeze_between_calls, freeze_before_a_dispatch])
@either_transport
def test_a_frozen_rank_is_named_alone_at_the_timeout(freeze):
    assert run_ranks(4, freeze, hosts=[2, 2], lost=[1, 2, 3])[0] == [3]


def refusals(rank, pki):
    options = OPTIONS | {"device": "cpu"} | on_host(rank, "aab")
    for stranger, words in [
        (credentials(pki, "theirs/a"), "certificate of rank 2"),
        (credentials(pki, "ours/b"), "certificate of rank 2"),
        (None, "rank 2"),
    ]:
        proof = stranger if rank == 2 else credentials(pki)
        for backend in BACKENDS:
            with pytest.raises(AccessDenied, match=words):
                ExpertGroup(credentials=proof, backend=backend, **options)
    with pytest.raises(InvalidArgument, match="without credentials"):
        ExpertGroup(static=True, credentials=credentials(pki), **options)
    with pytest.raises(InvalidArgument, match="without credentials"):
        ExpertGroup(static=True, credentials=credentials(pki), device="cpu", **OPTIONS)
    with ExpertGroup(**options) as group:
        tokens = make_tokens(rank, 9, **OPTIONS)
        batch = group.dispatch(*tokens.to("cpu"))
        with pytest.raises(InvalidArgument, match="same calls in the same order"):
            group.combine(batch.x, batch) if rank else group.dispatch(*tokens.to("cpu"))
        check_sum(group.combine(run_experts(batch), batch), tokens, exact=False, links=2)


@both_transports
def test_refusals_reach_every_rank(pki):
    run_ranks(3, refusals, pki)


def altered(rank, pki):
    """Rank 1's link flips a bit of each message of rows, which are the only large ones."""
    options = {"num_experts": 2, "hidden": 4096, "top_k": 1, "dtype": torch.float32}
    options |= {"device": "cpu", "backend": "torch", "credentials": credentials(pki)}
    start = GlooLink.start

    def alter(link, sends, receives, stream):
        for _, message in sends:
            if rank == 1 and message.nbytes > 4 * 4096:
                message[-1] ^= 1
        start(link, sends, receives, stream)

    GlooLink.start = alter
    with ExpertGroup(**options, **on_host(rank, "ab")) as group:
        inputs = torch.ones(2, 4096), torch.full((2, 1), 1 - rank), torch.ones(2, 1)
        with pytest.raises((IntegrityError, PeerLost)) as error:
            group.apply(*inputs, lambda batch: batch.x)
        with pytest.raises(PeerLost, match="the group has ended"):
            group.check()
    return error.type, str(error.value)


def test_an_altered_row_ends_a_group_of_the_torch_backend(pki):
    (kind, message), (other, words) = run_ranks(2, altered, pki)
    assert (kind, other) == (IntegrityError, PeerLost)
    assert message.startswith("dispatch: a message from rank 1 fails its check")
    assert re.match(r"(dispatch|combine): rank 0 ", words)


def sealed_round_trip(rank, pki):
    tokens = make_tokens(rank, 9, **OPTIONS)
    options = OPTIONS | on_host(rank, "ab") | {"credentials": credentials(pki)}
    for backend in BACKENDS:
        with ExpertGroup(device="cpu", backend=backend, **options) as group:
            check_sum(group.apply(*tokens.to("cpu"), run_experts), tokens, exact=False, links=2)


@pytest.mark.slow
def test_a_host_seals_rows_with_aes(pki, tmp_path):
    """The ranks run with OpenSSL's only other cipher for records taken away."""
    shim = tmp_path / "no_chacha.so"
    compiler = [os.environ.get("CXX", "g++"), "-shared", "-fPIC", "-x", "c++", "-", "-o", shim]
    source = 'extern "C" void* EVP_chacha20_poly1305() { return nullptr; }'
    subprocess.run(compiler, input=source, text=True, check=True)
    program = (
        "import pathlib, sys, test_expert_hosts as t;"
        "t.run_ranks(2, t.sealed_round_trip, pathlib.Path(sys.argv[1]))"
    )
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    variables = os.environ | {"LD_PRELOAD": str(shim), "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", program, pki], env=variables, check=True)


def overheard(rank, pki):
    """Whether a capture of the link holds a piece of a row, and a weight."""
    options = {"num_experts": 2, "hidden": 512, "top_k": 1, "dtype": torch.float32}
    torch.manual_seed(0)
    x, weights = torch.randn(20, 512), torch.randn(20, 1)
    found = []
    for backend, proof in product(BACKENDS, (None, credentials(pki))):
        with ExpertGroup(device="cpu", backend=backend, credentials=proof, **options) as group:
            group._native.choose([(0, False, False)])  # Packing alone would hide them too.
            with own_hosts().capture(rank) as frames:
                dist.barrier()
                group.apply(x, torch.full((20, 1), 1 - rank), weights, lambda batch: batch.x)
                dist.barrier()
        assert len(frames) > 2 * x.nbytes
        slots = [bytes([n, 0, 0, 0]) + w.numpy().tobytes() for n, w in enumerate(weights)]
        pieces = [row[:4].numpy().tobytes() for row in x]
        found.append([any(secret in frames for secret in kind) for kind in (pieces, slots)])
    return found


@both_transports
def test_a_capture_shows_no_plain_row_and_no_routing(pki):
    assert run_ranks(2, overheard, pki, hosts=[1, 1]) == [[[True, True], [False, False]] * 2] * 2
