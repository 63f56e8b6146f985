"""`doctor`'s minimums and warnings, against a made-up /proc and /sys."""

# ruff: noqa: F811 - Tests take the imported fixtures by name.

import contextlib
import json
import os
import resource
import shutil
import socket
from types import SimpleNamespace

import pytest
import torch
from fake_host import HOST, add_test, doctor, root  # noqa: F401 - Fixtures.
from hosts import needs_ucx
from in_process import refusal
from ranks import run_ranks

from tokenferry import _native
from tokenferry.cli import launch
from tokenferry.doctor import bug_report, examination, exposure, minimums


def test_it_says_why_a_gpu_lacks_the_native_back_end(doctor, monkeypatch):
    rank = launch.Rank(0, 1, torch.device("cuda"))
    info = SimpleNamespace(runtime_version=13000, driver_version=12080, gpus=[], problem="too old")
    monkeypatch.setattr(launch, "ranks", lambda *_, **__: contextlib.nullcontext(rank))
    monkeypatch.setattr(_native, "cuda_info", lambda: info)
    (warning,) = json.loads(doctor("--json").out)["warnings"]
    assert all(words in warning for words in ("torch back end", "too old", "driver 580 or later"))


@needs_ucx
def test_it_names_the_transport_between_hosts(doctor, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    report = json.loads(doctor("--json").out)
    assert report["versions"]["ucx"].startswith("1.")
    assert (report["network"]["transport"], report["network"]["ucx_devices"]) == ("ucx", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    printed = doctor().out
    assert all(words in printed for words in ("torch.distributed", "must name an interface"))


def test_it_shows_every_version_once(doctor):
    done = doctor("--json")
    assert done.status == 0
    assert [(c["name"], c["device"], c["version"]) for c in json.loads(done.out)["components"]] == [
        ("nvidia_driver", None, "570.86.15"),
        ("gpu_vbios", "0000:01:00.0", "96.00.9f.00.0d"),
        ("gpu_firmware", "0000:01:00.0", "570.86.15"),
        ("gpu_vbios", "0000:81:00.0", "96.00.74.00.01"),
        ("gpu_firmware", "0000:81:00.0", "N/A"),
        ("nic_firmware", "mlx5_0", "28.39.1002"),
        ("cpu_microcode", None, "0xa0011d1"),
        ("bios", None, "U46 v2.72"),
    ]


@pytest.mark.parametrize(
    ("setting", "results"),
    [
        ("nvidia_driver=570.86.15.0", [True]),
        ("nvidia-driver = 570.9", [True]),
        ("nvidia_driver=570.124", [False]),
        ("gpu_vbios=96.00.9F", [True, False]),
        ("gpu_vbios=96.00.a0", [False, False]),
        ("gpu_firmware=0", [True, False]),
        ("nic_firmware=28.39.999", [True]),
        ("cpu_microcode=0xa0011d1", [True]),
        ("cpu_microcode=a0011e0", [False]),
        ("bios=2.80", [False]),
        ("linux=6.8.0-100", [False]),
        ("linux=6.8.0-9", [True]),
        ("openssl=3.0.20", [False]),
        ("cuda_driver=12", [False]),
    ],
)
def test_versions_compare_by_number_and_an_unknown_one_fails(root, setting, results):
    software = {
        "linux": "6.8.0-90-generic",
        "openssl": "OpenSSL 3.0.19 27 Jan",
        "cuda_driver": None,
    }
    components = minimums.check(minimums.parse([setting], list(software)), software, root)
    assert [component.passed for component in components if component.minimum] == results


def test_a_minimum_decides_the_exit_status(doctor, root, monkeypatch):
    monkeypatch.setenv("TOKENFERRY_MINIMUMS", "nvidia_driver=570 openssl=3")
    done = doctor()
    assert (done.status, done.out.partition("Set-up")[0].count("passed")) == (0, 3)
    done = doctor("--minimum", "nvidia_driver=575")
    assert (done.status, done.out.count("FAILED")) == (1, 1)
    assert done.err.endswith("fails the minimum for nvidia_driver\n")
    shutil.rmtree(root / "proc/driver")
    done = doctor()
    assert (done.status, "not found" in done.out) == (1, True)


@pytest.mark.parametrize(
    "settings", [["driver=1"], ["bios"], ["bios="], ["bios=new"], ["bios=1,2"], ["bios=1"] * 2]
)
def test_a_bad_minimum_is_refused(settings):
    assert "--minimum must" in refusal("doctor", *(f"--minimum={one}" for one in settings))


def test_it_warns_of_loose_key_files(doctor, key_file, tmp_path):
    def warnings(path, option="--key-file"):
        done = doctor("--json", option, path)
        assert done.status == 0
        return "; ".join(json.loads(done.out)["warnings"])

    (folder := tmp_path / "keys").mkdir(0o755)
    shutil.copy(key_file, file := folder / "a\x1b\nkey")
    assert warnings(file) == ""
    for mode in (0o640, 0o602):
        file.chmod(mode)
        assert f"open to other users (mode {mode:o})" in warnings(file)
    assert "a\\x1b key is open" in doctor("--tls-key", file).out
    file.chmod(0o400)
    (tmp_path / "link").symlink_to(file)
    folder.chmod(0o775)
    assert "can be replaced" in warnings(tmp_path / "link")
    folder.chmod(0o1777)
    assert warnings(tmp_path / "link") == ""
    assert "cannot be checked: No such file" in warnings(folder / "absent")
    (tmp_path / "other").touch(0o600)
    assert "is empty" in warnings(tmp_path / "other")
    assert warnings(tmp_path / "other", "--tls-key") == ""
    if os.geteuid() == 0:
        os.chown(file, 4321, -1)
        assert "belongs to another user" in warnings(file)


@pytest.mark.parametrize(
    ("areas", "lockable", "warned"), [(1, 65536, 1), (0, 65536, 0), (1, resource.RLIM_INFINITY, 0)]
)
def test_it_warns_where_keys_can_reach_swap(tmp_path, monkeypatch, areas, lockable, warned):
    (tmp_path / "swaps").write_text("Filename Type Size\n" + "/swap.img file 8388604\n" * areas)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (lockable, lockable))
    assert len(list(exposure.of_swap(tmp_path / "swaps"))) == warned


def test_the_file_names_no_secret_and_no_site(doctor, key_file, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    monkeypatch.setenv("HCCL_BUFFSIZE", "200")
    monkeypatch.setenv("TOKENFERRY_PLATFORM", "/home/ann/site.toml")
    monkeypatch.setenv("LOGNAME", "ann")
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.corp.example")
    detail = (
        "c10::Error 507018 as ann on node7.corp.example [10.1.2.3]:29500 or fe80::1ff:fe23, with"
        f" hf_abcdefgh and {'5a' * 32}, at '/home/ann/x.py' and redis://u:pw@db/0"
    )
    monkeypatch.setattr(examination, "examine", lambda _, r, *__: add_test(r, False, detail))
    done = doctor("--key-file", key_file.with_name("absent"))
    assert (done.status, "attach tokenferry-doctor.json" in done.out) == (1, True)
    text = bug_report.DEFAULT.read_text()
    saved = json.loads(text)
    assert saved["self_tests"][0]["detail"] == (
        "c10::Error 507018 as <user> on <host> [<address>]:29500 or <address>, with"
        " <secret> and <hex>, at '<path>' and <url>"
    )
    assert saved["settings"]["HCCL_BUFFSIZE"] == "200"
    assert not any(word in text for word in ("absent", "/home", "node7", "HF_TOKEN"))


def test_the_file_tells_at_which_step_a_run_ended(doctor, monkeypatch):
    def examine(device, report, step, benchmark):
        add_test(report)
        step("the second case")
        raise MemoryError

    monkeypatch.setattr(examination, "examine", examine)
    assert doctor().status == 1
    saved = json.loads(bug_report.DEFAULT.read_text())
    assert (len(saved["self_tests"]), saved["unfinished"]) == (1, "the second case")


def test_only_a_file_that_was_asked_for_must_be_written(doctor, root):
    bug_report.DEFAULT.symlink_to(other := root / "proc/cpuinfo")
    done = doctor()
    assert (done.status, "cannot be written" in done.out, "attach" in done.out) == (0, True, False)
    assert "Writing" not in done.err
    assert other.read_text() == HOST["proc/cpuinfo"]
    assert "cannot be written" in refusal("doctor", "--output", root / "absent/report.json")


def cases_on_a_mock_npu(rank):
    import mock_npu

    mock_npu.install("Ascend950DT_9581")
    report = {"self_tests": [], "benchmarks": [], "benchmark_errors": []}
    examination.examine(torch.device("npu", 0), report, lambda *_, **__: None, benchmark=True)
    return report


@pytest.mark.slow
def test_the_cases_pass_on_a_mock_npu():
    report, _ = run_ranks(2, cases_on_a_mock_npu)
    assert report["benchmark_errors"] == []
    assert {"torch", "copy", "torch, plain"} <= {row["candidate"] for row in report["benchmarks"]}
    results = report["self_tests"]
    assert [result for result in results if not result["passed"]] == []
    assert {(result["device"], result["backend"]) for result in results} == {("npu", "torch")}
