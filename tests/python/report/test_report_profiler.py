"""`tokenferry report` on traces of the PyTorch profiler."""

import json
import random

import numpy as np
import pytest
import torch
from report_traces import advice, links, printed, report, span, write_profiled

from tokenferry.report.kernels import classify

SEND_RECV = "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)"
GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n"


def shares(figures, kind):
    return figures["time"][kind]["share"], figures["time"][kind]["exposed_share"]


@pytest.mark.parametrize(
    ("name", "collective", "kind"),
    [
        (SEND_RECV, "", "alltoall"),
        (SEND_RECV, "all_to_allv", "alltoall"),
        (SEND_RECV, "recv", "alltoall"),
        (SEND_RECV, "gather", "other_collectives"),
        ("ncclKernel_AllReduce_RING_LL_Sum_float(ncclWorkElem)", "", "other_collectives"),
        ("void deep_ep::internode_ll::dispatch<true, 7168>(void*)", "", "alltoall"),
        ("void dpsk::ep::internode::cached_notify<false>(int)", "", "alltoall"),
        ("void vllm::cross_device_reduce_1stage<__half, 8>(int)", "", "other_collectives"),
        ("triton_red_fused__to_copy_add_all_reduce_mean_mul_pow_rsqrt_0", "", "compute"),
        ("triton_poi_fused_all_to_all_single_index_3", "", "compute"),
        ("triton_spl_fused_all_gather_into_tensor_cumsum_2", "", "compute"),
        ("triton_all_reduce_kernel", "", "other_collectives"),
        ("gloo:all_to_all", "", "alltoall"),
        ("gloo:barrier", "", "other_collectives"),
        ("hcom_alltoallv__123_4_1", "", "alltoall"),
        ("hcom_allReduce__123_5_1", "", "other_collectives"),
        ("MoeDistributeDispatchV2", "", "alltoall"),
        ("MoeLowLatencyCombineV2", "", "alltoall"),
        ("CamMoeDispatchNormal", "", "alltoall"),
        ("EpDispatchIntraNodeKernel_bf16", "", "alltoall"),
        ("void mori::moe::EpCombineInterNodeV1Kernel<float>()", "", "alltoall"),
        ("void deep_ep::elastic::dispatch_impl<8>(int)", "", "alltoall"),
        ("void (anonymous namespace)::a2a_dispatch_send_kernel<1>(int)", "", "alltoall"),
        ("void uccl::internode_ll::combine<7168>(void*)", "", "alltoall"),
        ("nccl_ep_jit_ll_dispatch_kernel", "", "alltoall"),
        ("void nixl_ep::ep_kernels::dispatch<true>(void*)", "", "alltoall"),
        ("void mooncake::combine<7168>(void*)", "", "alltoall"),
        ("void tokenferry::ep::(anonymous namespace)::spread<8>(int)", "", "alltoall"),
        ("tokenferry::ep::sum_static(tokenferry::ep::SumArgs)", "", "alltoall"),
        ("tokenferry::fabric::raise_flag(tokenferry::kv::Piece)", "", "alltoall"),
        ("void tokenferry::device::run_grid<tokenferry::ep::Sum<2> >(int)", "", "alltoall"),
        ("void tokenferry::device::run_grid<tokenferry::record::Open<2> >()", "", "host_transfers"),
        ("tokenferry::kv::open_records(int)", "", "host_transfers"),
        ("nvjet_tst_128x256_64x4_2x1_v_bz_TNT", "", "compute"),
        ("void vllm::act_and_mul_kernel<c10::BFloat16>(int)", "", "compute"),
        ("fused_moe_kernel", "", "compute"),
        ("void acme::quantized_dispatch<8>(int)", "", "unknown"),
        ("broadcast_rows", "", "unknown"),
        ("MatmulAllReduce", "", "compute"),
        ("void cub::DeviceReduceByKeyKernel<cub::DispatchReduceByKey<long*>>(int)", "", "compute"),
        ("void flash::flash_fwd_splitkv_combine_kernel<alltoall>(int)", "", "compute"),
    ],
)
def test_kernels_are_told_apart(name, collective, kind):
    assert classify(name, collective).kind == kind


@pytest.mark.parametrize("seed", range(5))
def test_exposed_is_what_no_kernel_covers(tmp_path, seed):
    rng = random.Random(seed)
    names = {GEMM: "kernel", SEND_RECV: "kernel", "Memcpy HtoD (Pinned -> Device)": "gpu_memcpy"}
    covered = {name: np.zeros(10_000, bool) for name in names}
    events = [span("kernel", GEMM, ts, 0) for ts in (0, 10_000)]
    events.append(span("cpu_op", "aten::mm", -5000, 20_000))  # The host's work hides nothing.
    for _ in range(90):
        name, ts, dur = rng.choice(list(names)), rng.randrange(9_700), rng.randrange(300)
        covered[name][ts : ts + dur] = True
        events.append(span(names[name], name, ts, dur))
    figures = report(write_profiled(tmp_path / "trace.json", events))
    compute, rows, copies = covered.values()
    for kind, busy in {"alltoall": rows, "host_transfers": copies, "all": rows | copies}.items():
        assert shares(figures, kind) == pytest.approx((busy.mean(), (busy & ~compute).mean()))
    causes = {cause["kind"]: cause["exposed_share"] for cause in figures["causes"]}
    assert causes["alltoall"] == pytest.approx((rows & ~compute).mean())
    assert figures["compute_share"] == pytest.approx(compute.mean())


@pytest.mark.parametrize("numbered", [False, True])
def test_ranks_bytes_and_limits(tmp_path, numbered):
    about = {"Collective name": "all_to_allv", "In msg nelems": 4 * 10**6, "dtype": "BFloat16"}
    about |= {"In split size": "[1, 3]", "Group size": 2, "Process Group Ranks": "[0, 1]"}
    about["Comms Id"] = 2**64 - 1
    for rank, work in enumerate([100, 400]):
        events = []
        # With numbers, calls match although one rank began to record later.
        for call in range(rank * numbered, 4):
            ts, more = rank * 10**9 + 500 * call, {"Seq": call} if numbered else {}
            events.append(span("kernel", GEMM, ts, work))
            events.append(span("kernel", SEND_RECV, ts + work, 500 - work, **about | more))
        write_profiled(tmp_path / f"{rank}.json", events, rank, 2, "NVIDIA H800")
    figures = report(tmp_path)
    late = figures["waiting"]["straggler"]
    assert (late["rank"], late["calls"]) == ("1", 4 - numbered)
    assert late["caused_seconds"] == pytest.approx(300e-6 * (4 - numbered))
    assert "It computes for" in advice(figures, "waiting")
    assert figures["traffic"]["bytes"][0] == [8 * 10**6, 24 * 10**6]
    # Rank 0 sends 24 MB in 1,600 µs, of which it waits 300 in each call that both have traced.
    rates = {"0": 24e3 / (1600 - 300 * (4 - numbered)), "1": 20}
    assert links(figures)["local"]["rank_gb_s"] == pytest.approx(rates)
    waits = [rank["time"]["alltoall"]["waiting_seconds"] for rank in figures["ranks"]]
    assert waits == pytest.approx([300e-6 * (4 - numbered), 0])
    assert links(figures)["local"]["limit_gb_s"] == 200


def test_the_gain_is_bounded_by_the_compute_to_hide_behind(tmp_path):
    events = [span("kernel", GEMM, 0, 200), span("kernel", SEND_RECV, 200, 800)]
    figures = report(write_profiled(tmp_path / "trace.json", events))
    assert "at most 20.0% more of the time, for 1.25 times" in advice(figures, "overlap")


def test_pageable_copies_are_named(tmp_path):
    events = [
        span("Kernel", GEMM, 0, 500),
        span("Memcpy", "Memcpy HtoD (Pageable -> Device)", 500, 500, bytes=10**6),
        span("Memcpy", "Memcpy DtoD (Device -> Device)", 500, 500, bytes=10**9),
    ]
    figures = report(write_profiled(tmp_path / "trace.json", events, device="NVIDIA H100 PCIe"))
    (link,) = figures["links"]
    assert (link["link"], link["gb_s"], link["limit_gb_s"]) == ("to_device_pageable", 2, None)
    assert "Pin that memory" in advice(figures, "link")
    assert "50.0%" in advice(figures, "copies")


def test_one_device_hides_nothing_of_another(tmp_path):
    events = [span("kernel", GEMM, 0, 100), span("kernel", SEND_RECV, 100, 100)]
    events.append(span("kernel", GEMM, 0, 200, pid=1))
    ranks = report(write_profiled(tmp_path / "trace.json", events))["ranks"]
    exposed = {rank["rank"]: rank["time"]["all"]["exposed_share"] for rank in ranks}
    assert exposed == {"0 device 0": 0.5, "0 device 1": 0}


def test_on_a_cpu_only_the_programs_arithmetic_hides(tmp_path):
    shapes = {"Input Dims": [[8, 100], [8, 100]], "Input type": ["float", "float"]}
    shapes["Concrete Inputs"] = ["", "", "", "[]", "[6, 2]"]
    events = [
        span("cpu_op", "_AllToAllBackward", 0, 1000),
        span("cpu_op", "c10d::alltoall_base_", 0, 10, **shapes),
        span("user_annotation", "gloo:all_to_all", 10, 790, tid=1),
        span("cpu_op", "aten::copy_", 20, 100, tid=1),
        span("cpu_op", "aten::mm", 500, 200),
    ]
    figures = report(write_profiled(tmp_path / "trace.json", events, world=2))
    assert shares(figures, "alltoall") == pytest.approx((0.8, 0.6))
    assert figures["traffic"] == {"senders": [0], "receivers": [0, 1], "bytes": [[2400, 800]]}


def test_a_gpu_program_traced_without_its_gpu_says_so(tmp_path):
    events = [span("user_annotation", "nccl:all_to_all", 0, 10)]
    assert (
        "ProfilerActivity.CUDA" in report(write_profiled(tmp_path / "t.json", events))["notes"][0]
    )


def test_ascend_tasks(tmp_path):
    tasks = [
        ("aclnnMatmul", "0", 400, {"Task Type": "AI_CORE"}),
        ("hcom_alltoallv__1_0_1", "300.0", 700, {}),
        ("hcom_alltoallv__1_0_1", "300.0", 700, {"Task Type": "COMMUNICATION"}),
        ("HcclLaunchAicpuKernel", "300.0", 700, {"Task Type": "AI_CPU"}),
        ("EVENT_WAIT", "400", 600, {"Task Type": "EVENT_WAIT"}),
    ]
    events = [
        {"ph": "X", "name": name, "ts": ts, "dur": dur, "args": args}
        for name, ts, dur, args in tasks
    ]
    (tmp_path / "trace_view.json").write_text(json.dumps(events))
    figures = report(tmp_path)
    assert shares(figures, "alltoall") == pytest.approx((0.7, 0.6))
    assert [(cause["name"], cause["count"]) for cause in figures["causes"]] == [
        ("hcom_alltoallv", 1)
    ]


def test_a_trace_that_this_pytorch_writes(tmp_path):
    square = torch.ones(200, 200)
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        for _ in range(3):
            torch.mm(square, square)
            with torch.profiler.record_function("gloo:all_to_all"):
                sum(range(50_000))
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    known = sum(e.cpu_time_total for e in profile.function_events if e.name == "gloo:all_to_all")
    exposed = report(tmp_path)["time"]["alltoall"]["exposed_seconds"]
    assert exposed == pytest.approx(known / 1e6, rel=0.01)


def test_an_operator_that_waits_for_a_collective_hides_nothing(tmp_path):
    """A functional collective's result is waited for inside the first operator that uses it."""
    events = [
        span("cpu_op", "c10d::alltoall_base_", 0, 10),
        span("user_annotation", "gloo:all_to_all", 10, 790, tid=1),
        span("cpu_op", "aten::mul", 100, 900),
        span("cpu_op", "_c10d_functional::wait_tensor", 100, 700),
        span("cpu_op", "aten::mm", 200, 100, tid=2),
    ]
    figures = report(write_profiled(tmp_path / "trace.json", events))
    assert shares(figures, "alltoall") == pytest.approx((0.8, 0.7))
    assert figures["compute_share"] == pytest.approx(0.3)


@pytest.mark.parametrize("world", [1, 2])
def test_ranks_that_show_no_communication_say_so(tmp_path, world):
    path = write_profiled(tmp_path / "t.json", [span("cpu_op", "aten::mm", 0, 10)], world=world)
    assert any("observe()" in note for note in report(path)["notes"]) == (world > 1)


def test_cycles_of_one_rank_do_not_stand_for_other_ranks(tmp_path):
    for length in (10, 20):
        write_profiled(tmp_path / f"{length}.json", [span("kernel", SEND_RECV, 0, length)], world=2)
    several, missing = report(tmp_path)["notes"]
    assert "give one file of each rank" in several
    assert "1 of 2 ranks" in missing
    assert "2 traces for" in printed(tmp_path)


@pytest.mark.parametrize("length", [20, 600])
def test_a_large_share_of_unknown_kernels_is_named(tmp_path, length):
    events = [span("kernel", "void acme::shuffle<8>(int)", 0, length)]
    events.append(span("kernel", GEMM, length, 1000 - length))
    figures = report(write_profiled(tmp_path / "t.json", events))
    assert figures["compute_share"] == pytest.approx(1)
    assert figures["unknown_kernels"] == [["acme::shuffle", length / 1000]]
    assert ["acme::shuffle (60.0%)" in note for note in figures["notes"]] == [True] * (length > 20)


@pytest.mark.parametrize("released", [False, True])
def test_a_static_exchange_of_tokenferry_shows_its_waiting(tmp_path, released):
    grid = "void tokenferry::device::run_grid<tokenferry::ep::{}>(int)".format
    for rank, work in enumerate([100, 700]):
        events = [span("kernel", GEMM, 0, work)]
        if released:
            events.append(span("kernel", grid("Await"), work, 700 - work))
            events.append(span("kernel", grid("Sum<2>"), 700, 300))
        else:
            events.append(span("kernel", "void tokenferry::ep::sum_static<2>()", work, 1000 - work))
        write_profiled(tmp_path / f"{rank}.json", events, rank, 2)
    figures = report(tmp_path)
    times = [rank["time"]["alltoall"] for rank in figures["ranks"]]
    assert [time["waiting_share"] for time in times] == pytest.approx([0.6, 0])
    assert [time["moving_share"] for time in times] == pytest.approx([0.3, 0.3])
    assert (figures["waiting"]["straggler"]["rank"], figures["notes"]) == ("1", [])


def test_one_ranks_trace_does_not_pass_waiting_off_as_moving(tmp_path):
    path = write_profiled(tmp_path / "t.json", [span("kernel", SEND_RECV, 0, 10)])
    assert "includes any wait for slower ranks" in printed(path)
    write_profiled(path, [span("kernel", "tokenferry::ep::spread(int)", 0, 10)])
    assert "observe()" in report(path)["notes"][0]


def test_an_even_split_goes_to_every_rank(tmp_path):
    about = {"Collective name": "all_to_all", "In msg nelems": 30, "dtype": "Int"}
    about |= {"Group size": 3.0, "In split size": "[]"}
    events = [span("kernel", SEND_RECV, ts, 5, **about) for ts in (0, 10)]
    traffic = report(write_profiled(tmp_path / "t.json", events, 1.0, 3.0))["traffic"]
    assert (traffic["senders"], traffic["bytes"]) == ([1], [[80, 80, 80]])
