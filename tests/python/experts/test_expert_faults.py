"""Several processes: ranks that die, freeze or disagree."""

import os
import re
import signal
import stat
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ep_reference import BACKENDS, check_sum, make_tokens, run_experts
from ep_scenarios import assert_names
from hosts import both_transports
from ranks import run_ranks
from usage import open_files

from tokenferry import ExpertGroup, InvalidArgument, PeerLost
from tokenferry.experts import _Setup

OPTIONS = {"num_experts": 6, "hidden": 256, "top_k": 2, "invariant": True}


def round_trip(group, device, count=8):
    tokens = make_tokens(count, count, **OPTIONS)
    check_sum(group.apply(*tokens.to(device), run_experts), tokens, exact=True)


def lose_rank_one(rank, device, backend, fatal, moment, timeout):
    group = ExpertGroup(device=device, backend=backend, timeout=timeout, **OPTIONS)
    round_trip(group, device)
    inputs = make_tokens(rank, 64, **OPTIONS).to(device)

    def experts(batch):
        if rank == 1 and moment == "between":
            os.kill(os.getpid(), fatal)
        return batch.x

    if rank == 1 and moment == "anywhere":
        threading.Timer(0.2, os.kill, (os.getpid(), fatal)).start()
    try:
        while True:
            start = time.monotonic()
            group.apply(*inputs, experts)
    except PeerLost as error:
        waited, lost = time.monotonic() - start, error
    for call in (group.check, lambda: group.dispatch(*inputs)):
        with pytest.raises(PeerLost, match="the group has ended") as again:
            call()
        assert again.value.ranks == lost.ranks
    group.close()
    assert torch.ones(3, device=device).sum() == 3
    return lost.ranks, str(lost), waited


@pytest.mark.parametrize("moment", ["between", "anywhere"])
def test_a_killed_rank_is_named_without_waiting_for_the_timeout(device, backend, moment):
    first, _, last = run_ranks(
        3, lose_rank_one, device, backend, signal.SIGKILL, moment, 100, lost=[1]
    )
    for ranks, message, waited in (first, last):
        assert_names(ranks, 1, backend)
        assert re.search(r"ranks? (0, )?1", message)
        assert waited < 50


@pytest.mark.parametrize(
    ("backend", "moment"),
    [
        ("native", "between"),
        ("native", "anywhere"),
        ("torch", "between"),
        pytest.param("torch", "anywhere", marks=pytest.mark.slow),
    ],
)
def test_a_frozen_rank_is_named_at_the_timeout(device, backend, moment):
    timeout = 3 if device == "cpu" else 8
    first, _, last = run_ranks(
        3, lose_rank_one, device, backend, signal.SIGSTOP, moment, timeout, lost=[1]
    )
    for ranks, message, waited in (first, last):
        if backend == "native":
            assert ranks == [1]
            assert f"rank 1 did not arrive within {timeout} s" in message
        assert waited < 2 * timeout
    # Over Gloo, the first rank to give up is all that the other one sees.
    assert any(1 in ranks and f"within {timeout} s" in why for ranks, why, _ in (first, last))


def wait_for_an_absent_rank(rank, joins):
    if rank == 1 and not joins:
        return None
    options = OPTIONS | {"device": "cpu"}
    group = ExpertGroup(**options) if joins else None
    if rank == 1:
        time.sleep(600)
    with pytest.raises(PeerLost, match="within 4 s") as lost:
        round_trip(group or ExpertGroup(**options), "cpu")
    return lost.value.ranks


@pytest.mark.parametrize("joins", [False, True])
def test_the_default_timeout_is_the_process_groups(joins):
    assert run_ranks(2, wait_for_an_absent_rank, joins, lost=[1], group_timeout=4) == [[1], None]


def interrupt_a_wait(rank, backend, hosts, closes):
    setup = _Setup(host_name=str(rank % hosts))
    group = ExpertGroup(device="cpu", backend=backend, timeout=100, _setup=setup, **OPTIONS)

    def shut_down(*_):
        with pytest.raises(InvalidArgument, match="may only close"):
            group.stats()
        group.close()

    if rank == 0:
        signal.signal(signal.SIGINT, shut_down if closes else signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(PeerLost if closes else KeyboardInterrupt):
            round_trip(group, "cpu")
    dist.barrier()
    with pytest.raises(PeerLost) as lost:
        round_trip(group, "cpu")
    group.close()
    return lost.value.ranks


@pytest.mark.parametrize(("backend", "hosts"), [("native", 1), ("native", 2), ("torch", 1)])
@pytest.mark.parametrize("closes", [False, True])
@both_transports
def test_a_signal_ends_a_wait(backend, hosts, closes):
    assert run_ranks(2, interrupt_a_wait, backend, hosts, closes, group_timeout=50) == [[0], [0]]


def disagree(rank, device, backend):
    options = OPTIONS | {"backend": backend}
    other = BACKENDS[backend == "native"]
    for name, value, shown in [
        ("num_experts", 7, "num_experts=6 and rank 1 has num_experts=7"),
        ("backend", other, f"backend={backend} and rank 1 has backend={other}"),
        ("hidden", 128, "hidden=256 and rank 1 has hidden=128"),
        ("top_k", 3, "top_k=2 and rank 1 has top_k=3"),
        ("dtype", torch.float16, "dtype=bfloat16 and rank 1 has dtype=float16"),
        ("invariant", False, "invariant=True and rank 1 has invariant=False"),
        ("expert_alignment", 8, "expert_alignment=1 and rank 1 has expert_alignment=8"),
    ]:
        with pytest.raises(InvalidArgument, match=f"rank 0 has {shown}"):
            ExpertGroup(device=device, **(options | ({name: value} if rank == 1 else {})))

    with ExpertGroup(device=device, **options) as group:
        x, ids, weights = make_tokens(0, 4, **OPTIONS).to(device)
        batch = group.dispatch(x, ids, weights)
        calls = [lambda: group.combine(batch.x, batch), lambda: group.dispatch(x, ids, weights)]
        with pytest.raises(InvalidArgument, match=r"rank 0 called combine .* 1 called dispatch"):
            calls[rank]()
        if rank == 1:
            with pytest.raises(InvalidArgument, match="topk_ids must be from -1 to 5"):
                group.dispatch(x, ids + 9, weights)
        round_trip(group, device)


def test_ranks_that_disagree_are_told_how_and_can_go_on(device, backend):
    run_ranks(2, disagree, device, backend)


def shared_files():
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [link for link in links if "tokenferry" in str(link.readlink())]


def crash_with_open_windows(rank):
    group = ExpertGroup(device="cpu", **OPTIONS)
    round_trip(group, "cpu")
    files = [link.stat() for link in shared_files()]
    assert len(files) == 3
    assert {(stat.S_IMODE(file.st_mode), file.st_nlink) for file in files} == {(0o600, 0)}
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(PeerLost):
        round_trip(group, "cpu")
    group.close()
    return shared_files(), "memfd:tokenferry" in Path("/proc/self/maps").read_text()


def test_shared_memory_is_private_and_a_crash_leaves_none():
    assert run_ranks(2, crash_with_open_windows, lost=[1]) == [([], False), None]


def open_as_another_user(rank):
    with ExpertGroup(device="cpu", **OPTIONS) as group:
        round_trip(group, "cpu")
        paths = [Path(f"/proc/{os.getpid()}/fd/{link.name}") for link in shared_files()]
        assert all(path.read_bytes() for path in paths)
        os.seteuid(65534)
        for path in paths:
            with pytest.raises(PermissionError):
                path.read_bytes()
        return len(paths)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_cannot_open_shared_memory():
    assert run_ranks(2, open_as_another_user) == [3, 3]


def make_many_groups(rank, device, backend):
    counts = set()
    for count in range(1, 12):
        with ExpertGroup(device=device, backend=backend, **OPTIONS) as group:
            round_trip(group, device, count)
            round_trip(group, device, 20 * count)
        counts.add((open_files(), threading.active_count()))
    return len(counts)


def test_closed_groups_hold_no_files(device, backend):
    assert run_ranks(2, make_many_groups, device, backend) == [1, 1]
