"""The torch back end on a mock of torch_npu. None of this has met an NPU."""

import json
import os
import time
from dataclasses import asdict

import mock_npu
import pytest
import torch
import torch.distributed as dist
from ep_reference import check_round_trips, check_sum, make_tokens, random_options, run_experts
from ep_scenarios import FP8, OPTIONS, check_everything, check_parts
from mock_npu import ProcessGroupHCCL
from ranks import run_ranks

from tokenferry import Credentials, ExpertGroup, IntegrityError, InvalidArgument, PeerLost, _ascend
from tokenferry.bench.ep import RankStage, Shape
from tokenferry.bench.timing import Timing
from tokenferry.bench.tune import Case, Tuner
from tokenferry.cli.certs import certs
from tokenferry.experts import _Setup
from tokenferry.experts._ranks import Ranks
from tokenferry.planning import topology, tuning

CHIPS = {
    "Ascend950PR_9599": "ascend-950",
    "Ascend950DT_9581": "ascend-950",
    "Ascend910B2C": "ascend-910a2",
    "Ascend910B4-1": "ascend-910a2",
    "Ascend910_9382": "ascend-910a3",
    "Ascend910B": None,
    "Ascend310P3": None,
}
CCU = {"hccl_op_expansion_mode": 6}


def hccl_config(group, **more):
    """What a new group asks of HCCL."""
    with ExpertGroup(group, device="npu", **(OPTIONS | more)) as made:
        assert (made.backend, made.stats()["through_host"]) == ("torch", 0)
    assert ProcessGroupHCCL.made[-1].state == "shut down"
    assert "TORCH_HCCL_BLOCKING_WAIT" not in os.environ
    return ProcessGroupHCCL.made[-1].options.hccl_config


def everything(rank):
    hccl = mock_npu.install("Ascend950DT_9581")
    relayed = {"algorithm": "relay", "_setup": _Setup(host_name="aab"[rank])}
    check_everything(rank, 3, "npu", {"group": hccl} | relayed)
    check_parts(rank, 3, "npu", {})  # The default group has only Gloo, so rows cross the host.
    for seed in range(4):
        options = random_options(seed) | {"group": hccl}
        check_round_trips(rank, 3, "npu", options, [[5, 0, 9], [0, 0, 0]], seed)

    options = OPTIONS | {"hidden": 131, "expert_alignment": 4, "group": hccl}
    x, ids, weights = make_tokens(rank, 9, **options).to("npu")
    with ExpertGroup(device="npu", **options) as group:
        group.apply(x, ids, weights.requires_grad_(), run_experts).sum().backward()
        group._calls.power_of_two = True
        assert group.dispatch(x, ids, weights, wire_dtype=FP8).x.shape[1] == 131
        with pytest.raises(InvalidArgument, match=r"topk_ids must be .* on npu:0, got .* on cpu"):
            group.dispatch(x, ids.cpu(), weights)
        # The host does not wait for these ids, so every rank hears of the bad one.
        with pytest.raises(InvalidArgument, match="topk_ids must"):
            group.dispatch(x, ids + 99 * (rank == 1), weights, wait=False).wait()
        group.check()
    return mock_npu.issued


def test_everything_runs_on_the_operators_and_types_that_torch_npu_has():
    """The mock refuses any other. These show that it saw each kind of step."""
    issued = set().union(*run_ranks(3, everything))
    assert issued >= {"index_select", "add_", "sum", "masked_fill_", "bitwise_and", "where", "amin"}


def sealed(rank, pki):
    hccl = mock_npu.install("Ascend950DT_9581")
    homes, carried = "aba", set()
    all_to_all = ProcessGroupHCCL.alltoall_base

    def note_peers(backend, receive, out, received, sent, options):
        if out.shape[1] > 1:  # Not the exchange that connects them.
            carried.update(homes[peer] for peer in range(3) if sent[peer] or received[peer])
        return all_to_all(backend, receive, out, received, sent, options)

    ProcessGroupHCCL.alltoall_base = note_peers
    more = {
        "group": hccl,
        "algorithm": ("direct", "relay")[rank % 2],
        "credentials": Credentials(pki / "a.pem", pki / "a.key", pki / "ca.pem", ["a"]),
        "_setup": _Setup(host_name=homes[rank]),
    }
    check_everything(rank, 3, "npu", more)
    with ExpertGroup(device="npu", **OPTIONS, **more) as group:
        assert group.stats()["through_host"] == 1
    return carried


def test_with_credentials_hccl_carries_only_the_rows_that_stay_on_a_host(tmp_path):
    certs(tmp_path, ["a"])
    assert run_ranks(3, sealed, tmp_path) == [{"a"}, set(), {"a"}]


def misled(rank, pki):
    """The handshake's first message is not authenticated. Here it says that all share one host."""
    hccl = mock_npu.install("Ascend950DT_9581")
    gather = Ranks.gather

    def echo(ranks, mine):
        joined = gather(ranks, mine)
        return mine * ranks.size if mine.startswith(b"version=") else joined

    Ranks.gather = echo
    proof = Credentials(pki / "a.pem", pki / "a.key", pki / "ca.pem", ["a"])
    with pytest.raises(IntegrityError, match=f"rank {1 - rank} is on another host"):
        ExpertGroup(
            hccl, device="npu", credentials=proof, _setup=_Setup(host_name="ab"[rank]), **OPTIONS
        )


def test_an_altered_handshake_cannot_pass_another_host_off_as_this_one(tmp_path):
    certs(tmp_path, ["a"])
    run_ranks(2, misled, tmp_path)


def recognise(rank):
    hccl = mock_npu.install("Ascend950DT_9581", count=4)
    npu = torch.device("npu", 0)
    for chip, platform in CHIPS.items():
        mock_npu.set_chip(chip)
        assert _ascend.platform(npu) == platform
        assert _ascend.has_own_host_link(npu) == (platform == "ascend-950")
        assert hccl_config(hccl, dtype=torch.float16) == (CCU if platform == "ascend-950" else {})
        found = topology.describe()
        topology.bind(found)
        assert (found["name"], found["ranks_per_host"]) == (f"4 x {chip}", 4)
        if platform:
            shipped = topology.describe(platform)
            assert (found["local"], found["network"]) == (shipped["local"], shipped["network"])

    mock_npu.set_chip("Ascend910B")
    with pytest.raises(InvalidArgument, match="dtype is bfloat16, which npu:0 lacks"):
        ExpertGroup(device="npu", **OPTIONS)
    mock_npu.set_chip("Ascend910B3")
    with pytest.raises(InvalidArgument, match="backend='native' cannot run on 'npu:0'"):
        ExpertGroup(device="npu", backend="native", **OPTIONS)
    with pytest.raises(InvalidArgument, match="device is 'npu:4', but PyTorch sees 4"):
        ExpertGroup(device="npu:4", **OPTIONS)
    tokens = make_tokens(rank, 5, **OPTIONS)
    with ExpertGroup(hccl, device="npu", **OPTIONS) as group:
        with pytest.raises(InvalidArgument, match="wire_dtype needs FP8, which npu:0 lacks"):
            group.dispatch(*tokens.to("npu"), wire_dtype=FP8)
        assert group.dispatch(*tokens.to("npu"), wire_dtype=torch.int8).x.dtype == torch.int8
        check_sum(group.apply(*tokens.to("npu"), run_experts), tokens, exact=False)

    # One rank is enough to keep all from asking for the CCU.
    mock_npu.set_chip(["Ascend950DT_9581", "Ascend910B3"][rank])
    assert hccl_config(hccl) == {}
    mock_npu.set_chip("Ascend950DT_9581")
    if rank == 1:
        os.environ["HCCL_OP_EXPANSION_MODE"] = "AIV"
    assert hccl_config(hccl) == {}


def test_each_chip_gets_its_topology_and_only_the_950_the_ccu():
    run_ranks(2, recognise)


def test_no_other_device_is_taken_for_an_npu():
    assert not _ascend.devices()
    assert not _ascend.has_own_host_link(torch.device("cpu"))


def tune(rank):
    hccl = mock_npu.install("Ascend910B3")
    npu, shape = torch.device("npu", 0), Shape(hidden=16, top_k=2, experts=4)
    options = {"num_experts": 4, "hidden": 16, "top_k": 2}
    stage = RankStage(npu)
    tuner = Tuner(stage, shape, 4)
    cases = [tuner.measure(4, seconds=0)]
    assert (list(cases[0].timings), tuner.keep(cases)) == (["direct"], [])
    tuner.close()

    mock_npu.set_chip("Ascend950DT_9581")
    tuner = Tuner(stage, shape, 4)
    assert [made.options.hccl_config for made in ProcessGroupHCCL.made[-2:]] == [{}, CCU]
    case = tuner.measure(4, seconds=0)
    assert (list(case.timings), case.auto) == (["direct", "direct_ccu"], "direct_ccu")

    def with_times(tokens, default, ccu):
        times = {"direct": Timing.of([default]), "direct_ccu": Timing.of([ccu])}
        return Case(tokens, times, "", "", 1)

    for large, wins in ((2.9, True), (3.1, False)):
        assert tuner.keep([with_times(1, 3, 1), with_times(4, 1, large)])
        assert hccl_config(hccl, **options) == (CCU if wins else {})
    assert hccl_config(hccl, **(options | {"hidden": 32})) == CCU
    tuner.close()

    content = json.loads(tuning.path().read_text())
    setting = asdict(tuner.setting)
    choices = [{"tokens": 0, "relay": False, "pack": False}]
    assert setting["link"] == "torch/hccl"
    entry = {"setting": setting, "choices": choices}
    assert content == {"version": 1, "entries": [entry | {"offload": False}]}
    os.environ["TOKENFERRY_TUNING"] += str(rank)
    tuning.path().write_text(json.dumps({"version": 1, "entries": [entry]}))
    assert hccl_config(hccl, **options) == CCU
    if rank == 1:
        tuning.path().write_text(json.dumps({"version": 1, "entries": [entry | {"offload": 6}]}))
    with pytest.raises(InvalidArgument, match=r"on rank 1: .* offload in entry 1 must be true or"):
        hccl_config(hccl, **options)


def test_tune_compares_the_ccu_with_the_default_mode_and_groups_follow_it():
    run_ranks(2, tune)


def stall(rank):
    hccl = mock_npu.install("Ascend910_9382")
    group = ExpertGroup(hccl, device="npu", timeout=2, **OPTIONS)
    if rank == 1:  # It has traded notes, and then its device stops.
        ProcessGroupHCCL.alltoall_base = lambda *_: time.sleep(600)
    dist.barrier()
    with pytest.raises(PeerLost, match="dispatch: rank 1 did not answer within 2 s") as lost:
        group.dispatch(*make_tokens(rank, 9, **OPTIONS).to("npu"))
    return lost.value.ranks, ProcessGroupHCCL.made[-1].state


def test_a_collective_that_never_ends_is_aborted_at_the_timeout():
    assert run_ranks(2, stall, lost=[1]) == [([1], "aborted"), None]
