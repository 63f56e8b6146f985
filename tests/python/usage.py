"""What this process holds."""

import os
from pathlib import Path

import pytest
import torch


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


def assert_flat(call, device, calls=10_000):
    """Memory and files are the same after `calls` calls, each given its number, as before."""

    def held():
        on_device = torch.cuda.memory_reserved() if device == "cuda" else 0
        return resident_bytes(), on_device, open_files()

    for number in range(500):
        call(number)
    resident, *rest = held()
    for number in range(500, 500 + calls):
        call(number)
    # Allocators round, so this allows 200 bytes a call.
    assert held() == (pytest.approx(resident, abs=2 * 2**20), *rest)
