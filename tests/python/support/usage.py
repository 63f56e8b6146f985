"""What this process holds."""

import re
from pathlib import Path

import pytest
import torch


def resident_bytes():
    """Without the pages of mapped files, which the kernel takes back when it likes."""
    sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    return 1024 * sum(int(sizes[kind]) for kind in ("RssAnon", "RssShmem", "VmSwap"))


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
    after = held()
    assert after == (pytest.approx(resident, abs=2 * 2**20), *rest), (resident, *rest, after)
