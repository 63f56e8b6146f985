"""Topologies, the cost model, expert placement, and their two commands."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import published
import pytest
import torch
from in_process import answer

import tokenferry
from tokenferry import InvalidArgument
from tokenferry.planning import detection, topology
from tokenferry.planning.counts import read_counts

OWN = "ranks_per_host = 2\n[local]\ngb_s = 10\n[network]\ngb_s = 0.125\nshared_by = 0\n"


@pytest.fixture
def command():
    return lambda line: answer(*line.split())


@pytest.fixture
def saved(tmp_path):
    def save(content, name="file"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def test_the_model_is_within_a_quarter_of_the_published_figures():
    # Like for like, and with the merged rows that `plan` assumes by default.
    rows = published.comparisons() + published.comparisons(per_expert=False)
    misses = {row[:3] for row in rows if max(map(abs, row.errors)) > 0.25}
    assert misses == {("ascend-910a3", "GB/s", 128)}  # The manual says why.


@pytest.mark.parametrize("routing", ["", "--groups 8 --top-groups 4"])
@pytest.mark.parametrize("ranks", [32, 64])
def test_the_winner_on_h800_loses_on_ascend_910a3(command, ranks, routing):
    line = f"plan --ranks {ranks} --tokens 4096 --wire-dtype int8 {routing} --json --platform"
    h800, ascend = command(f"{line} h800"), command(f"{line} ascend-910a3")
    assert (h800["chosen"], ascend["chosen"]) == ("relay", "direct")
    assert h800["candidates"][0]["combine_limit"] == "network"
    direct, relay = ascend["candidates"]
    assert relay["dispatch_limit"] == "engine"
    assert relay["dispatch_us"] > direct["dispatch_us"]


def test_grouped_routing_changes_the_bytes_between_hosts(command):
    def rows(routing):
        report = command(
            f"plan --platform h800 --ranks 64 --tokens 1 --hidden 500 {routing} --json"
        )
        return report["candidates"][1]["combine_network_bytes"] / 1000

    assert (rows("--groups 8 --top-groups 4"), rows("--groups 8")) == (3.5, 7)
    assert 3.5 < rows("") < 7


@pytest.mark.parametrize("platform", topology.platforms())
def test_plan_marks_its_figures_as_modelled(command, platform):
    printed = command(f"plan --platform {platform} --ranks 20")
    assert printed.startswith(f"Modelled, not measured: {platform}, 20 ranks")
    assert ("on the CCU" in printed) == (platform == "ascend-950")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("ascend-910a3 --ranks 16 --wire-dtype fp8", "has no FP8"),
        ("ascend-910a2 --ranks 16 --wire-dtype fp8", "has no FP8"),
        ("ascend-910a3 --ranks 769", "one pod of ascend-910a3 has at most 768 ranks"),
        ("ascend-950 --ranks 16384", "at most 8,192 ranks"),
        ("H800 --ranks 64 --ranks-per-host 64", "a host of h800 has at most 8 ranks"),
    ],
)
def test_plan_refuses_what_the_platform_lacks(command, options, words):
    assert words in command(f"plan --platform {options}")


def test_a_file_inherits_its_bases_limits_and_may_change_them(command, saved):
    line = "plan --ranks 1024 --wire-dtype fp8 --json --platform"
    base = 'base = "ascend-910a3"\n'
    assert "has no FP8" in command(f"{line} {saved(base)}")
    changed = saved(base + "fp8 = true\nmax_ranks = 1024.0\nranks_per_host = 32.0")
    assert command(f"{line} {changed}")["hosts"] == 32
    own = command(f"{line} {saved(OWN)}")
    assert (own["constants"], own["outside_fitted_range"]) == (None, [])


@pytest.mark.parametrize("platform", topology.platforms())
def test_a_wider_row_takes_longer_and_a_narrow_one_is_outside_the_fit(command, platform):
    line = f"plan --platform {platform} --ranks 16 --hidden"
    times = [command(f"{line} {h} --json")["candidates"][0]["combine_us"] for h in (128, 7680)]
    assert times[1] > 1.1 * times[0]
    printed = command(f"{line} 128")
    assert "may be far off: 256 bytes a row, where the fit had 7,168 to 14,336" in printed
    assert "fitted to other libraries' kernels" in printed


def test_the_fitted_ranges_are_those_of_the_published_figures(command):
    for platform in {name for name, _ in published.FIGURES}:
        ranks = [
            n for (name, _), rows in published.FIGURES.items() if name == platform for n in rows
        ]
        assert topology.describe(platform)["fitted"]["ranks"] == [min(ranks), max(ranks)]
    line = "plan --platform h800 --wire-dtype fp8 --json --ranks"
    assert command(f"{line} 64")["outside_fitted_range"] == []
    assert command(f"{line} 512 --tokens 1")["outside_fitted_range"] == [
        "512 ranks, where the fit had 8 to 256",
        "1 tokens a rank, where the fit had 128 to 4,096",
    ]


def test_plan_answers_for_1024_ranks_without_importing_torch():
    line = "-X importtime -m tokenferry plan --platform h100 --ranks 1024 --json"
    done = subprocess.run([sys.executable, *line.split()], capture_output=True, text=True)
    assert json.loads(done.stdout)["hosts"] == 128
    assert " torch\n" not in done.stderr


def test_a_topology_file_reads_the_same_however_it_was_saved(saved):
    plain = topology.describe(saved(OWN))
    assert topology.describe(saved("\ufeff" + OWN.replace("\n", "\r\n"))) == plain
    assert topology.bind(json.loads(json.dumps(plain))).network.gb_s == 0.125
    changed = topology.bind(topology.describe(saved('base = "h800"\nnetwork.gb_s = 25')))
    assert (changed.network.gb_s, changed.network.efficiency, changed.local.gb_s) == (25, 0.9, 200)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (OWN + "latency = 1", "unknown key 'network.latency'; the keys here are gb_s"),
        (OWN.replace("10", '"10 GB/s"'), "local.gb_s must be a number, got '10 GB/s'"),
        (OWN.replace("= 2", "= true"), "ranks_per_host must be a whole number"),
        (OWN.replace("= 2", "= 9999999999"), "must fit in 32 bits"),
        (OWN.replace("10", "nan"), "local.gb_s must be from"),
        (OWN.replace("gb_s = 10", ""), "local.gb_s must be given"),
        (OWN.replace("0.125", "0,125"), "not valid TOML.*line 5"),
        (OWN + "staged = true", "needs a host_link"),
        (OWN.replace("= 2", "= 2.5"), "ranks_per_host must be a whole number"),
        ("fitted.ranks = [8, 4]", "fitted.ranks must be two whole numbers"),
        pytest.param("a." * 8000 + "a = 1", "at most 200 dots", id="dotted"),
        ('base = "h900"', "base must be one of"),
        (OWN.encode("utf-16"), "not UTF-8"),
        pytest.param("#" * 20_000, "at most 16 KiB", id="long"),
    ],
)
def test_a_bad_topology_file_names_the_cause(saved, content, words):
    with pytest.raises(InvalidArgument, match=words):
        topology.describe(saved(content))


def test_detection_reads_the_links_and_says_what_it_assumed(saved, tmp_path):
    def detect(name, count, peers=True):
        gpu = SimpleNamespace(name=name, pci_address="0:A", peers=[0] * (count - 1) * peers)
        return detection.detect([gpu] * count, tmp_path)

    assert "none states its speed" in detect("", 0)["assumed"][-1]
    files = {"net/eth0/speed": "1000", "net/eth0/device": "", "net/veth0/speed": "10000"}
    files |= {"net/eth0/operstate": "up", "net/veth0/operstate": "up"}
    for port, rate in enumerate((400, 400, 100)):
        files[f"infiniband/mlx{port}/ports/1/rate"] = f"{rate} Gb/sec (4X)"
        files[f"infiniband/mlx{port}/ports/1/state"] = "4: ACTIVE"
    for name, content in files.items():
        saved(content + "\n", f"class/{name}")
    saved("32.0 GT/s PCIe\n", "bus/pci/devices/0:a/max_link_speed")
    saved("16\n", "bus/pci/devices/0:a/current_link_width")

    network = topology.bind(detect("", 0)).network
    assert (network.gb_s, network.shared_by) == (0.125, 0)
    found = detect("NVIDIA H20-3e", 8)
    assert (found["base"], found["network"]["gb_s"], found["network"]["shared_by"]) == (
        "h20",
        50,
        4,
    )
    local = topology.bind(detect("NVIDIA H100 PCIe", 4, peers=False)).local
    assert (local.gb_s, local.staged) == (48, True)
    assert topology.bind(topology.describe()).ranks_per_host >= 1


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff [30, 1200.0,\r\n5]",
        "30\r1200\r5",
        "30, 1.2e+03, 5",
        "\ufeffLayer 3, May\r\n\r\nexpert;tokens;\r\n0;30;\r\n;;\r\n1;1200;\r\n2;5;\r\n",
        '"id"\t"hits"\n1\t"30"\n2\t1200\n3\t5',
        "0.0e+00,3.0e+01\n1.0e+00,1.2e+03\n2.0e+00,5.0e+00",
        ",0\n0,30\n1,1200\n2,5",
        ",layer,expert,count\n0,7,e1,1200\n1,7,e0,30\n2,7,e2,5",
    ],
)
def test_counts_read_the_same_however_they_were_saved(saved, content):
    assert read_counts(saved(content)) == [30, 1200, 5]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("e;n\n0;30\n1;1.200", "line 3: a count must be"),
        ("3O\n1200", "got '3O'"),
        ("about 30\n1200", "line 1 could be a title or a count"),
        ('count\n30\n""\n5', "line 3: a count is missing"),
        ("NaN\n1200", "got 'NaN'"),
        ("expert,count\n0,30\n2,5", "line 3: the experts must have each id from 0 to 1 once"),
        ("name,count\ne0,30\ne1,5\nTotal,35", "line 4 is a total"),
        ("a,b\n30,7\n5,9", "--column must name"),
        ("count\n", "holds none"),
        ("[30, null]", "expert 1 must be a number, got None"),
        ("[30, -5]", "expert 1 must be from 0"),
        ("[30, 5", "line 1 is not JSON"),
        pytest.param("1\n" * 20_000, "from 1 to 16384", id="many"),
        pytest.param("1\n" * 2_100_000, "at most 4 MiB", id="long"),
    ],
)
def test_a_bad_count_file_names_the_cause(command, saved, content, words):
    assert words in command(f"balance {saved(content)} --ranks 2")


def test_the_balance_command_agrees_with_the_function(command, saved):
    path = saved("a,b\n1,90\n7,10\n3,30\n3,30")
    report = command(f"balance {path} --ranks 2 --column b --spare-slots 2 --json")
    assert (report["loads"], report["contiguous_hottest_over_mean"]) == ([80, 80], 1.25)
    for kind in (list, np.array, torch.tensor):
        assert tokenferry.balance(kind([90, 10, 30, 30]), 2, spare_slots=2) == report["placement"]
    kept = tokenferry.balance([1] * 8, 4, ranks_per_host=2, groups=2, top_groups=1, top_k=2)
    assert sorted(kept[0] + kept[1]) == [0, 1, 2, 3]


def test_both_commands_draw(command, saved, tmp_path):
    for line in ("plan --platform h800 --ranks 16", f"balance {saved('[3, 1, 2]')} --ranks 2"):
        command(f"{line} --plot {tmp_path}/{line[:4]}.svg")
        assert "<svg" in (tmp_path / f"{line[:4]}.svg").read_text()


@pytest.mark.parametrize(
    ("counts", "options", "words"),
    [
        (torch.ones(2, 2), {}, "one dimension"),
        ({0: 1}, {}, "got dict"),
        ([1, "2"], {}, "expert 1 must be a finite number"),
        ([1, 2], {"spare_slots": 3}, "at most 2, with which every rank holds every expert"),
        ([1, 2], {"spare_slots": 1.0}, "whole number"),
        ([1, 2], {"ranks_per_host": [1, 2]}, "add up to the 2 ranks"),
        ([1, 2], {"groups": 2}, "needs top_groups"),
    ],
)
def test_balance_refuses_bad_arguments(counts, options, words):
    with pytest.raises(InvalidArgument, match=words):
        tokenferry.balance(counts, 2, **options)
