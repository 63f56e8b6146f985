"""`tokenferry report` on tokenferry's own traces."""

import random
import socket
from types import SimpleNamespace

import matplotlib.colors
import matplotlib.image
import numpy as np
import pytest
import torch
from ranks import run_ranks
from report_traces import advice, links, mark, printed, report, span, write_ranks, write_recorded

import tokenferry
from tokenferry import _native
from tokenferry.report import loading, waiting


def punctual(call, rank):
    return 0


def third_is_late(call, rank):
    return 400 if rank == 2 else 0


def load(ts, dur, name="load", **args):
    sizes = {"bytes": 4 * 10**7, "stored_bytes": 3 * 10**7, "device": "cuda:0", "tenant": "a"}
    return span("transfer", name, ts, dur, **sizes | args)


@pytest.mark.parametrize("seed", range(5))
def test_shares_are_those_of_a_count_of_each_microsecond(tmp_path, seed):
    rng, events = random.Random(seed), []
    covered = {key: np.zeros(10_000, bool) for key in ("exchange", "finish", "transfer", "wait")}
    for call in range(120):
        key, ts, dur = rng.choice(list(covered)), rng.randrange(9_700), rng.randrange(300)
        covered[key][ts : ts + dur] = True
        events.append(
            {
                "exchange": span("exchange", "combine", ts, dur, group="g", call=call),
                "finish": span("exposed", "combine finish", ts, dur),
                "transfer": load(ts, dur),
                "wait": span("exposed", "load wait", ts, dur),
            }[key]
        )
    time = report(write_recorded(tmp_path / "run.json", events, 10_000))["time"]
    exchange, finish, transfer, wait = covered.values()
    expected = {
        "alltoall": (exchange | finish, finish),
        "host_transfers": (transfer | wait, wait),
        "all": (exchange | finish | transfer | wait, finish | wait),
    }
    for kind, (busy, exposed) in expected.items():
        assert time[kind]["share"] == pytest.approx(busy.mean())
        assert time[kind]["exposed_share"] == pytest.approx(exposed.mean())


@pytest.mark.parametrize("static", [False, True])
def test_the_late_rank_is_found_whatever_the_clocks_say(tmp_path, static):
    figures = report(write_ranks(tmp_path, third_is_late, static=static))
    late = figures["waiting"]["straggler"]
    assert (late["rank"], late["last_in"], late["calls"]) == ("2", 10, 10)
    assert late["caused_share"] == pytest.approx(0.4)
    assert figures["waiting"]["estimated"] == static
    exposed = [rank["time"]["all"]["exposed_share"] for rank in figures["ranks"]]
    assert exposed == pytest.approx([0.5, 0.5, 0.1, 0.5])
    moving = [rank["time"]["all"]["moving_share"] for rank in figures["ranks"]]
    assert moving == pytest.approx([0.1] * 4)
    assert "10.0% is exposed communication, and 30.0% waiting" in printed(tmp_path)
    assert advice(report(tmp_path, "--platform", "h100"), "link") == ""
    assert figures["next"][0]["text"].startswith("Look at rank 2")
    assert "The others wait for rank 2, for 40.0%" in printed(tmp_path)


def test_ranks_that_take_turns_are_not_blamed(tmp_path):
    figures = report(write_ranks(tmp_path, lambda call, rank: 400 * (call % 4 == rank)))
    assert figures["waiting"]["straggler"] is None
    assert "take turns" in advice(figures, "waiting")


@pytest.mark.parametrize(("delay", "late"), [(0, None), (70, "1")])
def test_a_steady_delay_shows_through_noise_three_times_its_size(tmp_path, delay, late):
    rng = random.Random(1)
    arrivals = [(rng.gauss(0, 210), rng.gauss(delay, 210)) for _ in range(400)]
    arrivals[0] = (15_000, 0) if delay else (0, 0)  # The other rank's warm-up.
    for rank in range(2):
        calls = [
            span(
                "exchange", "combine", 2000 * n, 1, group="g", call=n, waited_us=max(at) - at[rank]
            )
            for n, at in enumerate(arrivals)
        ]
        write_recorded(tmp_path / f"{rank}.json", calls, 800_000, rank)
    found = report(tmp_path)["waiting"]["straggler"]
    assert (found and found["rank"]) == late


def test_one_stall_is_told_from_a_slow_rank(tmp_path):
    figures = report(write_ranks(tmp_path, lambda call, rank: 800 * (call == rank == 1)))
    assert "Rank 1 stalled once, for 0.8 ms" in advice(figures, "waiting")


def test_a_rank_without_a_trace_gets_the_blame(tmp_path):
    write_ranks(tmp_path, third_is_late)
    (tmp_path / "run.rank2.json").write_bytes(b"")
    figures = report(tmp_path / "run.json")
    assert figures["waiting"]["straggler"] is None
    assert figures["waiting"]["untraced_share"] == pytest.approx(0.4)
    assert "other ranks' traces" in advice(figures, "waiting")
    assert "run.rank2.json is left out" in figures["notes"][0]
    assert "3 of 4 ranks" in figures["notes"][1]


def test_a_late_rank_with_more_tokens_is_told_so(tmp_path):
    figures = report(write_ranks(tmp_path, third_is_late, tokens=[500, 500, 2000, 500]))
    assert "2,000 tokens a dispatch, and they have 500" in advice(figures, "waiting")


def test_hot_experts_are_counted_once_and_balanced(tmp_path):
    slots = [10, 10, 10, 10, 80, 20, 10, 10]
    figures = report(write_ranks(tmp_path, third_is_late, slots=slots))
    (group,) = figures["experts"]
    assert group["slots"] == [10 * count for count in slots]
    assert group["hot"][0] == {"expert": 4, "share": 0.5, "over_mean": 4}
    assert (group["hottest_rank"], group["contiguous_hottest_over_mean"]) == ("2", 2.5)
    assert group["balanced_hottest_over_mean"] < 1.2
    assert "hottest experts" in advice(figures, "waiting")
    assert "2.50 times the mean" in advice(figures, "balance")


def test_balancing_is_not_offered_against_a_wait_for_another_rank(tmp_path):
    figures = report(write_ranks(tmp_path, third_is_late, slots=[80, 20, 10, 10, 10, 10, 10, 10]))
    assert "Neither its tokens nor its experts" in advice(figures, "waiting")
    assert advice(figures, "balance") == ""


def test_ranks_are_aligned_by_their_calls(tmp_path):
    for rank, (start, waited) in enumerate([(100, 400), (5000, 0)]):
        call = span("exchange", "combine", start, 500, group="g", call=7, waited_us=waited)
        write_recorded(tmp_path / f"{rank}.json", [call], 9000, rank, clock=rank * 10**12)
    run = loading.load(loading.find([tmp_path]), lambda step: None)
    assert waiting.offsets(run.processes, 0, 0) == [0, -4500]


def test_links_and_traffic(tmp_path):
    figures = report(write_ranks(tmp_path, punctual), "--platform", "h800")
    assert figures["traffic"]["bytes"] == [[(sender + 1) * 10**7] * 4 for sender in range(4)]
    local, network = links(figures)["local"], links(figures)["network"]
    assert local["rank_gb_s"] == pytest.approx({"0": 80, "1": 40, "2": 160, "3": 120})
    assert (local["gb_s"], local["limit_gb_s"]) == pytest.approx((100, 200))
    assert (network["gb_s"], network["share_of_limit"]) == pytest.approx((40, 0.8))
    assert "80% of its limit, so send fewer bytes" in advice(figures, "link")
    assert "wait=False" in advice(figures, "overlap")


def test_limits_of_a_mesh_and_of_a_shared_card(tmp_path):
    platform = tmp_path / "ours.toml"
    platform.write_text('base = "ascend-950"\nnetwork = { gb_s = 30, shared_by = 0 }')
    write_ranks(tmp_path, punctual, hosts=((0, 2, 4), (1, 3, 5)))
    found = links(report(tmp_path, "--platform", platform))
    assert (found["local"]["limit_gb_s"], found["network"]["limit_gb_s"]) == (96, 10)
    assert "A rate is above its limit" in " ".join(
        printed(tmp_path, "--platform", platform).split()
    )


def test_only_a_trace_of_this_host_gets_its_limits(tmp_path, monkeypatch):
    gpu = SimpleNamespace(name="Some GPU", pci_address="none", peers=[])
    monkeypatch.setattr(_native, "cuda_info", lambda: SimpleNamespace(gpus=[gpu]))

    def limit(host, device):
        path = write_recorded(
            tmp_path / "run.json", [load(0, 1000, device=device)], 2000, host=host
        )
        return links(report(path))["to_device"]["limit_gb_s"]

    assert limit(socket.gethostname(), "cuda:0") == 24
    assert limit(socket.gethostname(), "cpu") is None
    assert limit("elsewhere", "cuda:0") is None
    assert "No limits are known" in printed(tmp_path)


def test_a_group_of_some_ranks_is_shown_by_their_own_numbers(tmp_path):
    for inner, rank in enumerate([5, 3]):
        events = [
            mark("group", "join", 0, group="g", rank=inner, hosts=[[0, 1]], device="cpu"),
            span("exchange", "combine", 0, 10, group="g", call=1, received=[rank, 10 * rank]),
        ]
        write_recorded(tmp_path / f"{rank}.json", events, 100, rank)
    traffic = report(tmp_path)["traffic"]
    assert traffic == {"senders": [3, 5], "receivers": [3, 5], "bytes": [[30, 50], [3, 5]]}


@pytest.mark.parametrize(("device", "link"), [("cpu", "local"), ("cuda:0", "staged")])
def test_only_gpus_take_a_detour_through_host_memory(tmp_path, device, link):
    events = [
        mark(
            "group", "join", 0, group="g", rank=0, hosts=[[0, 1]], device=device, through_host=True
        ),
        span("exchange", "combine", 0, 10, group="g", call=1, received=[9, 9], local_us=5),
    ]
    assert list(links(report(write_recorded(tmp_path / "run.json", events, 100)))) == [link]


def test_transfers_by_link_and_tenant(tmp_path):
    events = [
        load(0, 1000),
        span("exposed", "load wait", 200, 800),
        load(1000, 3000, "save", tenant="b"),
        load(4000, 5000, disk_bytes=10**7),
        span("exposed", "load wait", 5000, 4000),
        load(9000, 1, error="IntegrityError"),
        span("exposed", "lookup", 9500, 10, tokens=400, hit_tokens=100),
    ]
    path = write_recorded(tmp_path / "run.json", events, 10_000, dropped=3)
    figures = report(path, "--platform", "h100")
    rates = {name: (link["gb_s"], link["limit_gb_s"]) for name, link in links(figures).items()}
    assert rates == {"to_device": (30, 47.5), "to_host": (10, 47.5), "disk": (6, None)}
    assert figures["cache"]["hit_share"] == 0.25
    assert figures["cache"]["tenants"] == [["a", 6 * 10**7], ["b", 3 * 10**7]]
    assert figures["incidents"][0]["kind"] == "load failed"
    assert "48.0% of the time" in advice(figures, "cache")
    assert advice(figures, "link").startswith("Loads from disk")
    assert "lost 3 events" in figures["notes"][0]


def test_a_trace_that_observe_writes(tmp_path):
    x, ids = torch.ones(6, 8), torch.tensor([[0, 3]] * 6)
    with (
        tokenferry.observe(trace=tmp_path / "run.json"),
        tokenferry.ExpertGroup(num_experts=4, hidden=8, top_k=2, dtype=x.dtype, device="cpu") as ep,
        tokenferry.KVStore([torch.ones(16, 16, 8)], model="m", capacity="1MiB") as store,
    ):
        batch = ep.dispatch(x, ids, torch.ones(6, 2))
        ep.combine(batch.x, batch)
        store.save(list(range(256)), list(range(16))).wait()
        with store.lookup(list(range(512))) as hit:
            store.load(hit, list(range(16))).wait()
    figures = report(tmp_path)
    assert figures["notes"] == []
    assert figures["experts"][0]["slots"] == [6, 0, 0, 6]
    assert (figures["cache"]["bytes"], figures["cache"]["hit_share"]) == (2 * 256 * 8 * 4, 0.5)
    assert all(time["share"] >= time["exposed_share"] > 0 for time in figures["time"].values())


def test_a_long_start_is_set_apart(tmp_path):
    events = [span("exposed", "combine finish", ts, 100) for ts in (99_000, 99_900)]
    text = " ".join(printed(write_recorded(tmp_path / "run.json", events, 100_000)).split())
    assert "1% of the recording, and 20.0% of that is exposed" in text
    assert "Try next" in text


def test_an_idle_recording_has_nothing_to_try(tmp_path):
    assert "Nothing to try" in printed(write_recorded(tmp_path / "run.json", [], 1000))


def write_pair(folder, call):
    """Three like calls of two GPU ranks. `call(rank)` gives the length, exposed part and args."""
    for rank in range(2):
        length, (begin, end), args = call(rank)
        events = [mark("group", "join", 0, group="g", rank=rank, hosts=[[0, 1]], device="cuda:0")]
        for ts in (0, 1000, 2000):
            events += [
                span("exchange", "combine", ts + 1000 - length, length, group="g", call=ts, **args),
                span("exposed", "combine finish", ts + begin, end - begin),
            ]
        write_recorded(folder / f"{rank}.json", events, 3000, rank, clock=rank * 10**9)
    return folder


def test_a_device_that_waits_after_the_hosts_have_met_blames_no_link(tmp_path):
    def call(rank):
        lag = (100, 900)[rank]  # The hosts trade at 0, and rank 1's experts end at 900.
        args = {"received": [10**7] * 2, "waited_us": 0, "traded_us": 0, "lag_us": lag}
        return 1000 - lag, (lag, 1000), args | {"local_us": 1000 - lag}

    figures = report(write_pair(tmp_path, call), "--platform", "h800")
    assert links(figures)["local"]["rank_gb_s"] == pytest.approx({"0": 100, "1": 100})
    time = figures["ranks"][0]["time"]["all"]
    assert (time["waiting_share"], time["moving_share"]) == pytest.approx((0.8, 0.1))
    assert "rank 1" in advice(figures, "waiting")
    assert "its experts take longer" in advice(figures, "waiting")
    assert advice(figures, "link") == ""


def test_waiting_behind_other_work_is_not_exposed(tmp_path):
    def call(rank):
        return (1000, 100)[rank], (900, 1000), {"waited_us": (900, 0)[rank]}

    figures = report(write_pair(tmp_path, call))
    assert figures["waiting"]["waited_share"] == pytest.approx(0.45)
    assert figures["time"]["all"]["waiting_share"] == 0
    assert advice(figures, "waiting") == ""


@pytest.mark.parametrize(("size", "us", "blamed"), [(10**7, 900, True), (10**6, 100, False)])
def test_a_link_is_slow_only_if_its_rank_takes_longer(tmp_path, size, us, blamed):
    def call(rank):
        args = {"received": [size if rank else 10**7] * 2, "local_us": us if rank else 100}
        return 1000, (0, 1000), args | {"waited_us": 0}

    assert ("rank 1 gets" in advice(report(write_pair(tmp_path, call)), "link")) == blamed


def dispatch_to_hot_experts(rank, folder):
    x, ids = torch.ones(8, 8), torch.tensor([[0, 1]] * 8)
    for backend in ("native", "torch"):
        for name, placement in (("plain", None), ("placed", [[0, 2], [1, 3]])):
            options = {"num_experts": 4, "hidden": 8, "top_k": 2, "backend": backend}
            with (
                tokenferry.observe(trace=folder / f"{backend}-{name}.json"),
                tokenferry.ExpertGroup(**options, dtype=x.dtype, device="cpu") as ep,
            ):
                batch = ep.dispatch(x, ids, torch.ones(8, 2), placement=placement)
                ep.combine(batch.x, batch)


def test_a_run_that_is_balanced_is_not_told_to_balance(tmp_path):
    run_ranks(2, dispatch_to_hot_experts, tmp_path)
    for backend in ("native", "torch"):
        plain, placed = (report(tmp_path / f"{backend}-{n}.json") for n in ("plain", "placed"))
        for figures, expected in ((plain, (False, 2, 2)), (placed, (True, 1, 2))):
            keys = ("placed", "hottest_over_mean", "contiguous_hottest_over_mean")
            assert tuple(figures["experts"][0][key] for key in keys) == expected
        assert not any("balance" in step["text"] for step in placed["next"])


def test_the_picture_shows_waiting_in_its_own_colour(tmp_path):
    def yellow(arrival):
        printed(write_ranks(tmp_path, arrival), "--plot", tmp_path / "picture.png")
        pixels = matplotlib.image.imread(tmp_path / "picture.png")[..., :3]
        return (abs(pixels - matplotlib.colors.to_rgb("#f0c808")).max(axis=-1) < 0.02).mean()

    assert yellow(punctual) == 0
    assert yellow(third_is_late) > 0.01
