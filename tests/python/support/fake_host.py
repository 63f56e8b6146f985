"""Fixtures that run `doctor` against a made-up /proc and /sys."""

import contextlib
import functools

import pytest
import torch
from in_process import attempt

from tokenferry.cli import launch
from tokenferry.doctor import examination, exposure, frameworks, minimums

GPU = "Model: \t\t NVIDIA H100\nVideo BIOS: \t {}\nBus Type: \t PCIe\nGPU Firmware: \t {}\n"
HOST = {
    "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64"
    "  570.86.15  Release Build  (builder@host)\nGCC version:  gcc version 12.3.0\n",
    "proc/driver/nvidia/gpus/0000:01:00.0/information": GPU.format("96.00.9f.00.0d", "570.86.15"),
    "proc/driver/nvidia/gpus/0000:81:00.0/information": GPU.format("96.00.74.00.01", "N/A"),
    "sys/class/infiniband/mlx5_0/fw_ver": "28.39.1002\n",
    "sys/class/dmi/id/bios_version": "U46 v2.72\n",
    "proc/cpuinfo": "processor\t: 0\nmicrocode\t: 0xa0011d1\n\n" * 2,
}


def add_test(report, passed=True, detail=""):
    names = {"device": "cpu", "backend": "torch", "part": "kv", "case": "plain"}
    report["self_tests"].append(names | {"passed": passed, "detail": detail})


@pytest.fixture
def root(tmp_path):
    for name, text in HOST.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.fixture
def doctor(root, monkeypatch):
    """The command on that host, without its ranks and their self-tests."""
    rank = launch.Rank(0, 1, torch.device("cpu"))
    monkeypatch.chdir(root)
    monkeypatch.setattr(launch, "ranks", lambda *_, **__: contextlib.nullcontext(rank))
    monkeypatch.setattr(examination, "examine", lambda _, report, *__: add_test(report))
    monkeypatch.setattr(minimums, "check", functools.partial(minimums.check, root=root))
    monkeypatch.setattr(frameworks, "probe", lambda *_: None)
    monkeypatch.setattr(exposure, "of_swap", list)
    for name in ("TOKENFERRY_MINIMUMS", "TOKENFERRY_KEY_FILE"):
        monkeypatch.delenv(name, raising=False)
    return functools.partial(attempt, "doctor")
