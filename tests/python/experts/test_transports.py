"""What carries rows between hosts: how it is chosen, where it listens, and how it ends."""

import ctypes
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ep_reference import check_sum, make_tokens, run_experts
from ep_scenarios import OPTIONS
from hosts import INTERFACE, both_transports, needs_ucx
from ranks import own_hosts, run_ranks
from usage import open_files, resident_bytes

from tokenferry import Credentials, ExpertGroup, IntegrityError, InvalidArgument, PeerLost, _ucx
from tokenferry.cli.certs import certs
from tokenferry.experts import _Setup
from tokenferry.experts._ranks import Ranks


def apart(rank, **more):
    return ExpertGroup(device="cpu", _setup=_Setup(host_name=str(rank)), **OPTIONS, **more)


def transport_of(rank, beside_nccl=False, **more):
    ranks = Ranks(None, torch.device("cpu"), 60)
    ranks.has_nccl = beside_nccl and rank == 0
    setup = _Setup(host_name=str(rank), ranks=ranks)
    with ExpertGroup(device="cpu", _setup=setup, **OPTIONS, **more) as group:
        tokens = make_tokens(rank, 5, **OPTIONS)
        if more.get("static"):  # `run_experts` takes no padding.
            group.dispatch(*tokens.to("cpu"))
        else:
            check_sum(group.apply(*tokens.to("cpu"), run_experts), tokens, exact=False, links=2)
        return ranks.link_name


def choose(rank, pki):
    def variable(value):
        os.environ["TOKENFERRY_TRANSPORT"] = value

    proof = Credentials(pki / "a.pem", pki / "a.key", pki / "ca.pem", ["a"])
    library = _ucx.wheel_library
    if rank == 1:
        _ucx.wheel_library = lambda: str(pki / "absent.so")
    assert transport_of(rank) == "gloo"
    variable(("ucx", "auto")[rank])
    with pytest.raises(
        InvalidArgument, match=r"=ucx needs UCX on every rank, but on rank 1: .*abs"
    ):
        apart(rank)
    _ucx.wheel_library = library
    variable("")
    assert transport_of(rank) == "ucx"
    assert transport_of(rank, credentials=proof) == "gloo"
    assert transport_of(rank, beside_nccl=True) != "ucx"
    os.environ["UCX_TLS"] = "self"  # It would reach no peer, were it obeyed.
    assert transport_of(rank, beside_nccl=True, static=True) == "ucx"
    del os.environ["UCX_TLS"]
    variable("ucx")
    assert transport_of(rank, beside_nccl=True) == "ucx"
    assert transport_of(rank, credentials=proof) == "ucx"
    variable(("auto", "collective")[rank])
    assert transport_of(rank) == "gloo"
    variable(("auto", "tcp")[rank])
    with pytest.raises(InvalidArgument, match=r"on rank 1: TOKENFERRY_TRANSPORT: .* got 'tcp'"):
        apart(rank)
    caught = int(Path("/proc/self/status").read_text().split("SigCgt:")[1].split()[0], 16)
    assert not caught & 1 << signal.SIGHUP - 1


@needs_ucx
def test_all_ranks_choose_alike(tmp_path):
    certs(tmp_path, ["a"])
    run_ranks(2, choose, tmp_path)


def listeners():
    table = subprocess.check_output(["ss", "-Hltn"], text=True)
    return {line.split()[3] for line in table.splitlines()}


def listen(rank):
    spare = [f"link add spare{rank} type veth peer name other", f"link set spare{rank} up"]
    for line in (*spare, "link set other up", f"address add 10.78.0.1/24 dev spare{rank}"):
        subprocess.run(["ip", *line.split()], check=True)
    before = listeners()
    os.environ["UCX_NET_DEVICES"] = "all"
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = INTERFACE
        with ExpertGroup(device="cpu", **OPTIONS):
            (new,) = listeners() - before
            assert new.startswith(f"{own_hosts().address(rank)}:")
        assert listeners() == before
        del os.environ[variable]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with pytest.raises(InvalidArgument, match="the job's interface is the loopback"):
        ExpertGroup(device="cpu", **OPTIONS)


@needs_ucx
def test_ucx_listens_only_on_the_jobs_interface_and_until_the_group_closes():
    run_ranks(2, listen, hosts=[1, 1], variables={"TOKENFERRY_TRANSPORT": "ucx"})


def filtered(rank):
    """UCX's interface has a route to the peer, but its packets go nowhere."""
    for line in (
        "link add spare type veth peer name other",
        "link set spare up",
        "link set other up",
        f"address add 10.78.0.{1 + rank}/24 dev spare",
        f"neighbour add 10.78.0.{2 - rank} lladdr 02:00:00:00:00:01 dev spare",
    ):
        subprocess.run(["ip", *line.split()], check=True)
    os.environ["UCX_NET_DEVICES"] = "spare"
    with ExpertGroup(device="cpu", timeout=4, **OPTIONS) as group:
        assert group._native.ucx_link() is None
        tokens = make_tokens(rank, 5, **OPTIONS)
        check_sum(group.apply(*tokens.to("cpu"), run_experts), tokens, exact=False, links=2)
    os.environ["TOKENFERRY_TRANSPORT"] = "ucx"
    with pytest.raises(InvalidArgument, match="on rank 0: rank 1 did not answer within 2 s"):
        ExpertGroup(device="cpu", timeout=4, **OPTIONS)


@needs_ucx
def test_a_group_does_without_ucx_if_its_port_is_filtered():
    run_ranks(2, filtered, hosts=[1, 1], variables={"TOKENFERRY_TRANSPORT": "auto"})


def short_messages(rank):
    """Rank 1 sends one byte in place of a part, and then of a call's first message."""
    inputs = make_tokens(rank, 5, **OPTIONS).to("cpu")
    room = torch.zeros(2, dtype=torch.uint8)
    for words, receive in (
        ("must fit its room", lambda group: group._native.ucx_link().swap([], [(1, room)])),
        ("must be those that its header announces", lambda group: group.dispatch(*inputs)),
    ):
        with apart(rank) as group:
            group.dispatch(*inputs)
            if rank == 1:
                group._native.ucx_link().swap([(0, room[:1])], [])
            else:
                with pytest.raises(IntegrityError, match=f"from rank 1 {words}"):
                    receive(group)
            dist.barrier()


@needs_ucx
def test_a_short_message_is_refused():
    run_ranks(2, short_messages, variables={"TOKENFERRY_TRANSPORT": "ucx"})


def hold_the_gil(rank):
    """Rank 1 starts its call only once rank 0 has begun to hold the GIL."""
    inputs = make_tokens(rank, 300, **OPTIONS | {"hidden": 4096}).to("cpu")
    setup = _Setup(host_name=str(rank))
    with ExpertGroup(device="cpu", _setup=setup, **OPTIONS | {"hidden": 4096}) as group:
        dist.barrier()
        time.sleep(0.1 * rank)
        handle = group.dispatch(*inputs, wait=False)
        ctypes.PyDLL(None).sleep(3)
        released = time.monotonic()
        handle.wait()
        return released - group._native.flights()[-1][1]


@needs_ucx
def test_rows_arrive_while_the_gil_is_held():
    assert min(run_ranks(2, hold_the_gil)) > 0.1


def small_calls(rank):
    # So that a message fits one segment.
    subprocess.run(["ip", "link", "set", INTERFACE, "mtu", "9000"], check=True)
    tokens = make_tokens(rank, 4, **OPTIONS)
    with ExpertGroup(device="cpu", algorithm="relay", **OPTIONS) as group:
        for _ in range(5):
            group.apply(*tokens.to("cpu"), run_experts)
        dist.barrier()
        before = segments_sent()
        for _ in range(50):
            group.apply(*tokens.to("cpu"), run_experts)
        return segments_sent() - before


def segments_sent():
    """Those that carry data, on this host."""
    lines = Path("/proc/thread-self/net/netstat").read_text().splitlines()
    return int(dict(zip(lines[0].split(), lines[1].split(), strict=True))["TCPOrigDataSent"])


@needs_ucx
def test_a_small_call_is_one_message_each_way():
    for segments in run_ranks(2, small_calls, hosts=[1, 1]):
        assert segments == pytest.approx(100, abs=3)


def leave_at_once(rank):
    """Rank 1 gets nothing back, so it closes while its replies are still on the slow link."""
    x = torch.randn(48 * (1 - rank), 8192).bfloat16()
    options = {"num_experts": 2, "hidden": 8192, "top_k": 1}
    os.environ["TOKENFERRY_PLATFORM"] = "h100"  # No probe.
    with ExpertGroup(device="cpu", **options) as group:
        ids = torch.ones(len(x), 1, dtype=torch.int32)
        return torch.equal(group.apply(x, ids, ids.float(), lambda batch: batch.x), x)


@both_transports
def test_a_rank_may_close_as_soon_as_it_has_its_result():
    assert run_ranks(2, leave_at_once, hosts=[1, 1], rate="10mbit") == [True, True]


def lose_again_and_again(rank):
    inputs = make_tokens(rank, 300, **OPTIONS).to("cpu")
    held = []
    for turn in range(10):
        group = apart(rank, static=turn % 2 == 1)
        group.dispatch(*inputs)
        dist.barrier()
        if rank != turn % 3:
            with pytest.raises(PeerLost):
                group.dispatch(*inputs)
        group.close()
        del group
        held.append((open_files(), len(list(Path("/proc/self/task").iterdir())), resident_bytes()))
    assert held[-1][:2] == held[3][:2]
    assert held[-1][2] - held[3][2] < 4 << 20


@both_transports
def test_closing_after_a_loss_leaks_nothing():
    run_ranks(3, lose_again_and_again)
