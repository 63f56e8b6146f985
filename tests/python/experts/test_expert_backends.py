"""Which back end a group gets, and where the two must agree to the bit. The other expert tests run
on both."""

import gc
import json
import resource
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ep_reference import BACKENDS, make_tokens, random_options, run_experts
from ep_scenarios import FP8, OPTIONS
from hosts import either_transport
from ranks import run_ranks

from tokenferry import Error, ExpertGroup, InvalidArgument, PeerLost, _native, observe
from tokenferry._backends import _warn_once, choose_backend
from tokenferry.experts import _Setup
from tokenferry.experts._torch import transports
from tokenferry.experts._torch.device import Device
from tokenferry.experts._torch.rows import Rows


@pytest.mark.parametrize(
    ("hip", "runtime", "majors", "lack"),
    [
        (None, 13000, [9], None),
        ("7.0", 13000, [], "AMD GPUs"),
        (None, 0, [], "built without CUDA"),
        (None, 13000, [], "driver is too old"),
        (None, 13000, [7], "Ampere"),
    ],
)
def test_auto_is_native_where_that_can_run(monkeypatch, caplog, hip, runtime, majors, lack):
    monkeypatch.setattr(torch.version, "hip", hip)
    gpus = [SimpleNamespace(major=major) for major in majors]
    info = SimpleNamespace(runtime_version=runtime, gpus=gpus, problem="the driver is too old")
    monkeypatch.setattr(_native, "cuda_info", lambda: info)
    _warn_once.cache_clear()
    choose_backend("", "torch", torch.device("cuda"))
    assert not caplog.messages
    choose_backend("", "auto", torch.device("cuda"))
    found = [choose_backend("", "auto", torch.device(kind)) for kind in ("cpu", "cuda", "xpu")]
    assert found == ["native", "torch" if lack else "native", "torch"]
    assert [lack in message for message in caplog.messages] == [True] * bool(lack and not hip)
    if lack:
        with pytest.raises(InvalidArgument, match=f"'native' cannot run on 'cuda': .*{lack}"):
            choose_backend("ExpertGroup", "native", torch.device("cuda"))


def test_fp8_rows_reach_nccl_in_a_type_that_it_has(monkeypatch):
    def alltoall_base(landing, out, *sizes):
        assert out.dtype != torch.int16
        landing.copy_(out)
        return SimpleNamespace(is_completed=lambda: True, wait=lambda: None)

    monkeypatch.setattr(
        transports, "_backend", lambda *_: SimpleNamespace(alltoall_base=alltoall_base)
    )
    ranks = SimpleNamespace(rank=0, size=1, timeout=5)
    transport = transports.DeviceTransport(
        ranks, Device(torch.device("cpu"), 5), "nccl", offload=False
    )
    out, landing = torch.arange(12, dtype=torch.int16).view(2, 2, 3)
    transport.all_to_all(out, [2], landing, [2])
    assert torch.equal(landing, out)


def test_the_torch_backend_names_the_option_that_it_lacks():
    with pytest.raises(InvalidArgument, match="backend='torch' cannot honour static"):
        ExpertGroup(device="cpu", backend="torch", static=True, **OPTIONS)


def results_of(backend, device, tokens, options):
    x, ids, weights = tokens.to(device)
    with ExpertGroup(device=device, backend=backend, **options) as group:
        group._calls.power_of_two = True
        quantised = group.dispatch(x, ids, weights, wire_dtype=FP8)
        x = x.clone().requires_grad_()
        y = group.apply(x, ids, weights, run_experts, parts=1)
        y.backward(tokens.x.to(device))
        stats = group.stats()
    tensors = [quantised.x, quantised.scales, y.detach(), x.grad]
    bits = [tensor.cpu().view(torch.uint8).numpy().tobytes() for tensor in tensors]
    return bits, stats["replies_sent"], stats["replies_received"]


def compare(rank, device):
    for seed in range(6):
        options = random_options(seed) | {
            "num_experts": 23,
            "algorithm": ("direct", "relay")[(rank + seed) % 3 > 0],
            "_setup": _Setup(host_name="abab"[rank] if seed % 2 else "aaab"[rank]),
        }
        tokens = make_tokens(seed + rank, (60, 7, 0, 25)[(rank + seed) % 4], **options)
        native, by_torch = (results_of(backend, device, tokens, options) for backend in BACKENDS)
        assert native == by_torch, f"seed {seed}"


@either_transport
def test_both_give_the_same_bits_and_send_the_same_rows(device):
    run_ranks(4, compare, device)


def traced(rank, folder):
    tokens = make_tokens(rank, 30, **OPTIONS)
    more = {"algorithm": "relay", "_setup": _Setup(host_name="aab"[rank]), "hidden": 256}
    inputs = (torch.ones(30, 256, dtype=torch.bfloat16), tokens.ids, tokens.weights)
    told = []
    for backend in BACKENDS:
        with (
            observe(trace=folder / f"{backend}.json"),
            ExpertGroup(device="cpu", backend=backend, **(OPTIONS | more)) as group,
        ):
            group.apply(*inputs, run_experts, parts=2)
        events = json.loads((folder / f"{backend}.rank{rank}.json").read_text())
        calls = [event for event in events if event.get("cat") == "exchange"]
        assert all(call["dur"] > 0 for call in calls)
        assert sum(call["args"]["network_bytes"] for call in calls) > 0
        names = sorted(event["name"] for event in events if event.get("cat") == "exposed")
        life = [event for event in events if event.get("cat") == "group"]
        slots = [event["args"]["slots"] for event in life if event["name"] == "experts"]
        told.append(
            (
                sorted(
                    (c["name"], *map(c["args"].get, ("call", "tokens", "received"))) for c in calls
                ),
                names,
                {event["name"] for event in life},
                [sum(column) for column in zip(*slots, strict=True)],
            )
        )
    assert told[0] == told[1]
    return len(told[1][0])


@either_transport
def test_both_tell_an_observer_the_same(tmp_path):
    assert run_ranks(3, traced, tmp_path) == [4] * 3


def test_neither_dispatches_what_cannot_be_audited(backend, tmp_path, key_file):
    log, limits = tmp_path / "audit.log", resource.getrlimit(resource.RLIMIT_FSIZE)
    inputs = make_tokens(0, 5, **OPTIONS).to("cpu")

    def dispatch_for_a_while(group):
        for _ in range(2000):
            time.sleep(0.01)
            group.dispatch(*inputs)

    group, other = (ExpertGroup(device="cpu", backend=backend, **OPTIONS) for _ in range(2))
    with observe(audit_log=log, key_file=key_file), group:
        resource.setrlimit(resource.RLIMIT_FSIZE, (log.stat().st_size, limits[1]))
        try:
            other.close()  # An entry that finds no room.
            with pytest.raises(Error, match=r"dispatch: .*could not be audited"):
                dispatch_for_a_while(group)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def leave(rank):
    """Without `close`, and then with a device that fails on one rank."""
    options = OPTIONS | {"device": "cpu", "backend": "torch", "timeout": 100}
    inputs = make_tokens(rank, 9, **OPTIONS).to("cpu")
    before = threading.active_count()
    ExpertGroup(**options).apply(*inputs, run_experts)
    gc.collect()
    assert threading.active_count() == before

    def no_memory(*_):
        raise torch.OutOfMemoryError("no room")

    with ExpertGroup(**options) as group:
        if rank == 1:
            Rows.gather = no_memory
        words = "OutOfMemoryError: no room" if rank == 1 else "rank 1 exited or left"
        with pytest.raises(Error, match=f"dispatch: {words}"):
            group.dispatch(*inputs)
        with pytest.raises(PeerLost, match="the group has ended") as lost:
            group.check()
        dist.barrier()
    return lost.value.ranks


def test_a_torch_group_leaves_no_thread_and_no_rank_waiting():
    assert run_ranks(2, leave, group_timeout=50) == [[1], [1]]


@pytest.mark.slow
@pytest.mark.parametrize("command", [["bench", "ep"], ["tune"]])
def test_the_commands_take_a_backend(command):
    options = "--backend torch --device cpu --tokens 4 --hidden 64 --seconds 0 --json"
    line = [sys.executable, "-m", "tokenferry", *command, *options.split()]
    found = json.loads(subprocess.run(line, check=True, capture_output=True).stdout)
    assert (found["backend"], found["ranks"]) == ("torch", 2)
    assert all(timing["median"] > 0 for timing in found["cases"][0]["timings"].values())
