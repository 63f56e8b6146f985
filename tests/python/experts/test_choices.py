"""What `algorithm="auto"` chooses, and the tuning file that overrules it."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hosts import either_transport
from ranks import own_hosts, run_ranks

from tokenferry import Error, ExpertGroup, InvalidArgument, _native
from tokenferry.experts import _choices, _Setup
from tokenferry.experts._ranks import Ranks
from tokenferry.planning import topology, tuning
from tokenferry.planning.choices import Choice, Setting, combined, pack_from, relay_from

SETTING = Setting([2, 2], "cpu", "gloo", False, 8, 1024, 4, "bfloat16", False)
DEEPSEEK = replace(SETTING, hosts=[8] * 8, experts=256, hidden=7168, top_k=8)
WINNERS = [Choice(0, False, False), Choice(33, True, True)]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENFERRY_TUNING", str(tmp_path / "made/tuning.json"))
    return tmp_path / "made/tuning.json"


def ethernet(gb_s, latency_us):
    network = {"gb_s": gb_s, "latency_us": latency_us, "shared_by": 0}
    return topology.bind({"ranks_per_host": 2, "local": {"gb_s": 12}, "network": network})


@pytest.mark.parametrize("algorithm", ["fastest", "", None, 1, ["auto"]])
def test_an_unknown_algorithm_is_refused(algorithm):
    with pytest.raises(InvalidArgument, match="algorithm must be 'auto', 'direct' or 'relay'"):
        ExpertGroup(num_experts=2, hidden=2, top_k=1, device="cpu", algorithm=algorithm)


def test_one_host_reads_no_file(file, monkeypatch):
    file.parent.mkdir()
    file.write_text("damaged")
    monkeypatch.setenv("TOKENFERRY_PLATFORM", "none")
    with ExpertGroup(num_experts=2, hidden=2, top_k=1, device="cpu") as group:
        assert group.local_experts == [0, 1]


def test_relaying_starts_where_the_model_changes_its_mind():
    h800 = topology.bind(topology.describe("h800"))
    start = relay_from(h800, DEEPSEEK)
    around = [_native.choose(h800, DEEPSEEK.hosts, DEEPSEEK.workload(start + n)) for n in (-1, 0)]
    assert around == [_native.Algorithm.direct, _native.Algorithm.relay]
    assert relay_from(topology.bind(topology.describe("ascend-910a3")), DEEPSEEK) is None
    assert relay_from(h800, replace(DEEPSEEK, hosts=[1, 1], experts=2)) is None


def test_packing_needs_bfloat16_a_slow_link_and_enough_tokens():
    near, far = (pack_from(ethernet(0.125, us), SETTING, True, 2.4) for us in (100, 1000))
    assert near > 1
    assert far == pytest.approx(10 * near, rel=0.1)
    assert pack_from(ethernet(12.5, 100), SETTING, True, 2.4) is None
    assert pack_from(ethernet(0.125, 100), replace(SETTING, dtype="float16"), True, 2.4) is None


@pytest.mark.parametrize(
    ("relay", "pack", "wanted"),
    [
        (None, [None, 4], [(0, "direct")]),
        (0, [2, 9], [(0, "relay"), (9, "relay_packed")]),
        (5, [2, 9], [(0, "direct"), (2, "direct_packed"), (5, "relay"), (9, "relay_packed")]),
    ],
)
def test_thresholds_become_rising_choices(relay, pack, wanted):
    assert [(choice.tokens, choice.name) for choice in combined(relay, pack)] == wanted


def test_an_entry_replaces_only_its_own(file):
    others = [replace(SETTING, hidden=hidden) for hidden in range(1, 9)]
    assert tuning.find(SETTING) is None
    tuning.keep(SETTING, WINNERS[:1])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(tuning.keep, others, [WINNERS[:1]] * 8))
    tuning.keep(SETTING, WINNERS)
    assert [tuning.find(one) for one in (SETTING, *others)] == [WINNERS] + [WINNERS[:1]] * 8
    assert len(json.loads(file.read_text())["entries"]) == 9


def test_a_failed_write_leaves_the_old_file(file, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    tuning.keep(SETTING, WINNERS)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Error, match=r"tuning\.json: cannot be written: No space"):
        tuning.keep(SETTING, WINNERS[:1])
    assert tuning.find(SETTING) == WINNERS


def test_a_file_of_version_1_opens(file):
    file.parent.mkdir()
    file.write_text(
        """{"version": 1, "entries": [{
            "setting": {"hosts": [2, 2], "device": "cpu", "link": "gloo", "sealed": false,
                "experts": 8, "hidden": 1024, "top_k": 4, "dtype": "bfloat16", "invariant": false},
            "choices": [{"tokens": 0, "relay": false, "pack": false},
                {"tokens": 33, "relay": true, "pack": true}]}]}"""
    )
    assert tuning.find(SETTING) == WINNERS


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("{", "", "not valid JSON"),
        ('"version": 1', '"version": 2', "version 1, got 2"),
        ('"entries"', '"rows"', "entries must be a list"),
        ('"setting"', '"key"', "entry 1"),
        ('"tokens": 0', '"tokens": 1', "entry 1"),
        ('"tokens": 33', '"tokens": -1', "entry 1"),
        ('"tokens": 33', f'"tokens": {2**64}', "entry 1"),
        ('"relay": true', '"relay": "yes"', "entry 1"),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(file, old, new, words):
    tuning.keep(SETTING, WINNERS)
    file.write_text(damaged := file.read_text().replace(old, new, 1))
    for call in (lambda: tuning.find(SETTING), lambda: tuning.keep(SETTING, WINNERS)):
        with pytest.raises(InvalidArgument, match=words) as refusal:
            call()
        assert str(file) in str(refusal.value)
    assert file.read_text() == damaged


def rows_sent(rank, tokens, algorithm="auto"):
    """For each token, which needs both ranks of the other host."""
    options = {"num_experts": 8, "hidden": 1024, "top_k": 4, "algorithm": algorithm}
    x = torch.randn(tokens, 1024).bfloat16()
    ids = (torch.arange(4) + 4 * (rank < 2)).repeat(tokens, 1)
    with ExpertGroup(device="cpu", _setup=_Setup(host_name="aabb"[rank]), **options) as group:
        batch = group.dispatch(x, ids, torch.full((tokens, 4), 0.25))
        sent = group.stats()["network_bytes"]
        assert torch.equal(group.combine(batch.x, batch), x)
    return sent / x.nbytes


def follow(rank, folder):
    os.environ["TOKENFERRY_TUNING"] = str(folder / f"{rank}.json")
    sent = {}
    for platform in ("ascend-910a3", folder / "slow.toml"):
        os.environ["TOKENFERRY_PLATFORM"] = str(platform)
        sent[Path(platform).stem] = rows_sent(rank, 64)
    sent["told"] = rows_sent(rank, 64, "direct")
    link = "ucx" if os.environ["TOKENFERRY_TRANSPORT"] == "ucx" else "gloo"
    tuning.keep(replace(SETTING, link=link), [Choice(0, True, False), Choice(65, False, False)])
    sent |= {"tuned 64": rows_sent(rank, 64), "tuned 65": rows_sent(rank, 65)}

    del os.environ["TOKENFERRY_PLATFORM"]
    if rank == 3:  # It alone wants the probe.
        tuning.path().unlink()
    rows_sent(rank, 8)
    if rank == 3:
        tuning.path().write_text("[")
    with pytest.raises(InvalidArgument, match=r"on rank 3: tuning file .*3\.json"):
        rows_sent(rank, 8)
    if rank == 1:
        os.environ["TOKENFERRY_PLATFORM"] = "abacus"
    with pytest.raises(InvalidArgument, match=r"on rank 1: TOKENFERRY_PLATFORM: .* 'abacus'"):
        rows_sent(rank, 8, "relay")
    return sent


@either_transport
def test_groups_follow_the_platform_and_the_file_and_fail_together(tmp_path):
    (tmp_path / "slow.toml").write_text('base = "h800"\nnetwork = { gb_s = 0.01 }')
    wanted = {"ascend-910a3": 2, "slow": 0.7, "told": 1.4, "tuned 64": 1, "tuned 65": 2}
    assert run_ranks(4, follow, tmp_path) == [pytest.approx(wanted, rel=0.1)] * 4


def probed(rank):
    ranks = Ranks(None, torch.device("cpu"), 60)
    policy = os.sched_getscheduler(0)
    ranks.connect()
    assert os.sched_getscheduler(0) == policy
    before = own_hosts().sent_bytes()[0]
    link = _choices.probe(ranks, [[0, 1], [2]], torch.device("cpu"))
    return link.gb_s, link.latency_us, own_hosts().sent_bytes()[0] - before


def test_all_ranks_get_one_answer_from_a_probe_that_outlasts_the_burst():
    found = run_ranks(3, probed, hosts=[2, 1], rate="100mbit")
    assert len({one[:2] for one in found}) == 1
    assert found[0][2] > 4 * 256 * 1024
