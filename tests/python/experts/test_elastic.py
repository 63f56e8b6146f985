"""An `ExpertGroup` that goes on without a rank."""

import re
import socket
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from elastic_job import Job, strike
from paths import ROOT

import tokenferry
from tokenferry import AccessDenied, Credentials, ExpertGroup, InvalidArgument, PeerLost
from tokenferry.cli.certs import certs
from tokenferry.experts._elastic.group import deal
from tokenferry.experts._elastic.partition import largest_side
from tokenferry.experts._elastic.store import open_keys

SHAPE = {"num_experts": 7, "hidden": 16, "top_k": 3, "dtype": torch.float32}
LAYERS = torch.randn(3, 7, 16, generator=torch.Generator().manual_seed(0))


def make(device="cpu", timeout=60, **options):
    return ExpertGroup(**SHAPE, device=device, timeout=timeout, elastic=True, **options)


def layer(ep, rank, step, meanwhile=lambda: None, device="cpu", **options):
    """Checks one call. Each step has other weights, so ranks that are a step apart fail."""
    random = torch.Generator().manual_seed(100 * step + rank)
    x, weights = torch.randn(9, 16, generator=random), torch.rand(9, 3, generator=random)
    ids, scales = torch.randint(7, (9, 3), generator=random), LAYERS[step % 3]

    def experts(batch):
        assert "placement" in options or batch.experts == ep.local_experts
        meanwhile()
        return batch.x * scales.to(device)[batch.experts].repeat_interleave(batch.counts, 0)

    y = ep.apply(x.to(device), ids.to(device), weights.to(device), experts, **options)
    torch.testing.assert_close(y.cpu(), x * (scales[ids] * weights[..., None]).sum(1))


def work(rank, faults, steps=6, **options):
    """`faults` has a rank's (step, kind). Returns the members after each recovery."""
    at, kind = faults.get(rank, (None, None))
    step, seen = 0, []
    with make(**options) as ep:
        while step < steps:
            try:
                fault = (lambda: strike(kind)) if step == at else (lambda: None)
                layer(ep, rank, step, fault, options.get("device", "cpu"))
                step += 1
            except PeerLost:
                step = ep.recover(step)
                seen.append(ep.members)
    return seen


def with_options(rank, faults, options):
    return work(rank, faults, **options)


@pytest.mark.parametrize(("hosts", "store"), [(None, "tcp"), ([1, 2], "file")])
def test_the_group_goes_on_without_rank_0_and_then_without_another(hosts, store, backend, device):
    with Job(3, hosts, store, stall=1.5) as job:
        faults = {0: (1, "kill"), 2: (3, "kill")}
        job.start(with_options, faults, {"backend": backend, "device": device})
        assert job.result(1) == [[1, 2], [1]]


def errors_name_the_jobs_ranks(rank):
    with make() as ep, ExpertGroup(**SHAPE, device="cpu", elastic=True) as other:
        batch = ep.dispatch(torch.ones(1, 16), torch.tensor([[0, 3, 6]]), torch.ones(1, 3))
        for step, lost in enumerate((0, 2)):
            dying = (lambda: strike("kill")) if rank == lost else (lambda: None)
            with pytest.raises(PeerLost, match=f"rank {lost}") as raised:
                layer(other, rank, step, dying)
            assert raised.value.ranks == [lost]
            for group in (ep, other):  # Until the recovery, nothing runs.
                with pytest.raises(PeerLost, match=r"call recover\(\)"):
                    layer(group, rank, step)
            assert (ep if rank == 1 else other).recover(5 + rank) == 6
            with pytest.raises(InvalidArgument, match="batch must come from"):
                ep.combine(batch.x, batch)
            assert other.expert_counts() == [0] * 7

            # A placement keeps its list for each rank, and copies stand in for a lost one.
            layer(other, rank, step, placement=[[0, 1], range(7), [2, 3]])
            with pytest.raises(InvalidArgument, match="expert 0 has none"):
                layer(other, rank, step, placement=[[0], range(1, 7), [2]])
            layer(ep, rank, step)
        return ep.local_experts


def test_two_groups_recover_as_one_and_errors_name_the_jobs_ranks():
    with Job(3) as job:
        job.start(errors_name_the_jobs_ranks)
        assert job.result(1) == [3, 4, 0, 2, 5, 6, 1]


def test_a_frozen_rank_that_wakes_is_told_that_it_was_dropped():
    with Job(3, stall=0.5) as job:
        job.start(with_options, {1: (2, "freeze")}, {"timeout": 3})
        assert job.result(0) == job.result(2) == [[0, 2]]
        job.wake(1)
        told = job.result(1)
        assert (type(told), told.ranks) == (PeerLost, [1])
        assert "this rank was dropped, and ranks [0, 2] went on" in str(told)


def makes_groups_in_turn(rank):
    for step in range(2):
        with make() as ep:
            layer(ep, rank, step)
        time.sleep(0.5 * rank)  # Rank 0 is at its next group, while rank 1 has none open.
    return True


def test_a_rank_between_two_groups_is_not_lost():
    with Job(2) as job:
        job.start(makes_groups_in_turn)
        assert job.result(0) is job.result(1) is True


def waits_for_a_void_handle(rank):
    with make() as ep:
        layer(ep, rank, 0)
        if rank == 2:
            strike("kill")
        ids = torch.tensor([[0, 3, 6]])
        handle = ep.dispatch(torch.ones(1, 16), ids, torch.ones(1, 3), wait=False)
        ep.recover()
        with pytest.raises(InvalidArgument, match="void"):
            handle.wait()
        layer(ep, rank, 1)
        return ep.members


def test_a_handle_from_before_a_recovery_is_refused_and_starts_no_other():
    with Job(3) as job:
        job.start(waits_for_a_void_handle)
        assert job.result(0) == job.result(1) == [0, 1]


def dies_in_recovery(rank):
    connect, calls = ExpertGroup._connect, []

    def second_is_the_last(self, ranks):
        calls.append(ranks.size)
        if rank == 1 and len(calls) == 2:
            strike("kill")
        return connect(self, ranks)

    ExpertGroup._connect = second_is_the_last
    return work(rank, {0: (1, "kill")}), calls


def test_a_second_loss_during_a_recovery():
    with Job(4) as job:
        job.start(dies_in_recovery)
        assert job.result(2) == job.result(3) == ([[2, 3]], [4, 3, 2])


def until_told(rank, folder, timeout, credentials=None):
    """Leaves a file for each membership, and works until the file "end" is there."""
    step, end = 0, torch.zeros(0, 16)
    with make(timeout=timeout, credentials=credentials) as ep:
        while not len(end):
            try:
                layer(ep, rank, step)
                (folder / f"{rank} in {ep.members}").touch()
                ids = torch.arange(-1, 8).clamp(max=6).view(3, 3)[: 3 * (folder / "end").exists()]
                end = ep.dispatch(torch.ones(len(ids), 16), ids, torch.ones(len(ids), 3)).x
                step += 1
                time.sleep(0.02)
            except PeerLost:
                step = ep.recover(step)
        return ep.members, step


@pytest.mark.parametrize(
    ("hosts", "store", "cut", "left"),
    [
        ([1, 1], "file", 0, [0]),  # Both sides reach the store, which decides.
        pytest.param([1, 1, 1], "file", 0, [1, 2], marks=pytest.mark.slow),
        pytest.param([1, 2], "file", 1, [1, 2], marks=pytest.mark.slow),
        pytest.param([1, 1], "tcp", 0, [1], marks=pytest.mark.slow),  # Only one side does.
    ],
)
def test_one_side_goes_on_after_a_cut(hosts, store, cut, left):
    with Job(sum(hosts), hosts, store, stall=1) as job:
        job.start(until_told, job.folder, 2)
        job.expect_mark(0, list(range(job.size)))
        job.hosts.cut(cut)
        job.expect_mark(left[0], left)
        for rank in set(range(job.size)) - set(left):
            assert re.search("was dropped|store is out of reach", str(job.result(rank)))
        (job.folder / "end").touch()
        assert [job.result(rank)[0] for rank in left] == [left] * len(left)


@pytest.mark.parametrize("hosts", [None, pytest.param([1, 2], marks=pytest.mark.slow)])
def test_a_restarted_rank_joins_only_with_good_credentials(tmp_path, hosts):
    for name in ("ours", "theirs"):
        certs(tmp_path / name, ["host"])
    good = Credentials(
        *(tmp_path / "ours" / f for f in ("host.pem", "host.key", "ca.pem")), ["host"]
    )
    bad = replace(good, certificate=tmp_path / "theirs/host.pem", key=tmp_path / "theirs/host.key")
    with Job(3, hosts, "tcp", stall=1.5) as job:
        job.start(until_told, job.folder, 60, good)
        job.expect_mark(1, [0, 1, 2])
        job.kill(0)
        job.expect_mark(1, [1, 2])
        job.start(until_told, job.folder, 60, bad, ranks=[0])
        assert isinstance(job.result(0), AccessDenied)
        job.expect_mark(1, [1, 2])
        job.start(until_told, job.folder, 60, None, ranks=[0])
        assert "credentials" in str(job.result(0))
        job.expect_mark(1, [1, 2])
        job.start(until_told, job.folder, 60, good, ranks=[0])
        job.expect_mark(0, [0, 1, 2])
        (job.folder / "end").touch()
        members, step = job.result(0)
        assert job.result(1) == job.result(2) == ([0, 1, 2], step) == (members, step)

        job.start(until_told, job.folder, 60, good, ranks=[0])  # The job is over.
        assert "no rank has let this one join" in str(job.result(0))


def keeps_a_rank_waiting(rank, folder):
    """Rank 1 admits nobody, as in a save. Making an engine outlasts a heartbeat."""
    connect, step = ExpertGroup._connect, 0
    ExpertGroup._connect = lambda *arguments: time.sleep(0.3) or connect(*arguments)
    with make() as ep:
        membership = ep._elastic.membership
        membership.admits = rank != 1
        while (epoch := membership.view.epoch if membership.view else 0) < 8:
            try:
                layer(ep, rank, step)
                (folder / f"{rank} in {ep.members}").touch()
                if epoch >= 2:
                    return ep.members
                step += 1
                time.sleep(0.02)
            except PeerLost:
                step = ep.recover(step)
    return "no call got through"


def test_a_rank_that_must_wait_to_join_does_not_keep_the_others_recovering():
    with Job(3) as job:
        job.start(keeps_a_rank_waiting, job.folder)
        job.expect_mark(2, [0, 1, 2])
        job.kill(0)
        job.expect_mark(2, [1, 2])
        job.start(keeps_a_rank_waiting, job.folder, ranks=[0])
        assert job.result(1) == job.result(2) == [1, 2]


def guides_loop(rank):
    code = re.search(r"## A bare group.*?```python\n(.*?)```", GUIDE.read_text(), re.S)[1]
    x, ids, weights = torch.ones(2, 16), torch.tensor([[0, 3, 6]] * 2), torch.ones(2, 3)

    def run_experts(batch, scales):
        if rank == 0 and torch.equal(scales[0], LAYERS[1, 0]):
            strike("kill")
        return batch.x * scales.repeat_interleave(batch.counts, 0)

    scope = {"tokenferry": tokenferry, "shape": SHAPE | {"device": "cpu"}, "layers": 3, "x": x}
    scope |= {"route": lambda layer, x: (ids, weights), "run_experts": run_experts}
    exec(code, scope | {"load": lambda experts: LAYERS[:, experts], "out": (out := [])})
    torch.testing.assert_close(out[0], x * LAYERS[:, [0, 3, 6]].sum(1).prod(0))
    return True


GUIDE = ROOT / "docs/guides/elastic.md"


def test_the_guides_loop():
    with Job(2) as job:
        job.start(guides_loop)
        assert job.result(1) is True


def test_one_rank_alone_and_refusals():
    with make() as ep:
        assert (ep.recover(4), ep.members) == (4, [0])
        layer(ep, 0, 0)
    for call in (ep.recover, ep.check, ep.stats, lambda: layer(ep, 0, 0)):
        with pytest.raises(InvalidArgument, match="closed"):
            call()
    with pytest.raises(InvalidArgument, match="excludes static"):
        make(static=True)
    with ExpertGroup(**SHAPE, device="cpu") as plain:
        assert plain.members == [0]
        with pytest.raises(InvalidArgument, match="elastic=True"):
            plain.recover()


def test_a_store_inside_a_rank_is_warned_of():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, 1, True, master_listen_fd=listener.detach())
    with pytest.warns(UserWarning, match="store runs inside this rank"):
        keys = open_keys(dist.PrefixStore("job", store), 60)
    assert (keys.claim("key", b"first"), keys.claim("key", b"second")) == (b"first", b"first")


def test_survivors_keep_their_experts_and_the_largest_side_is_chosen():
    once, twice = deal(12, 4, [1]), deal(12, 4, [1, 3])
    assert once == [[0, 1, 2, 3], [], [6, 7, 8, 4], [9, 10, 11, 5]]
    assert [held[:4] for held in twice] == [once[0], [], once[2], []]
    assert sorted(twice[0] + twice[2]) == list(range(12))

    links = {frozenset(pair) for pair in ((1, 2), (3, 4), (2, 3))}
    assert largest_side({0: 3, 1: 1, 2: 1, 3: 2, 4: 2}, links) == {3, 4}
    assert largest_side({0: 1, 1: 1}, set()) == {0}
