"""The physical floors: one plain copy."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch


def memory_copy(size: int, device: torch.device, threads: int) -> Callable[[], object]:
    """Copies `size` bytes within a device's memory; on the CPU by `memcpy`, split over threads."""
    if device.type != "cpu":
        source = torch.ones(size, dtype=torch.uint8, device=device)
        target = torch.empty_like(source)
        return lambda: target.copy_(source)
    # NumPy asks for huge pages, which makes this floor the harder one to reach.
    sources, targets = (np.array_split(np.ones(size, np.uint8), threads) for _ in range(2))
    if threads == 1 or size < 2**20:
        return lambda: list(map(np.copyto, targets, sources))
    pool = ThreadPoolExecutor(threads)
    return lambda: list(pool.map(np.copyto, targets, sources))


def write_then_read(size: int) -> Callable[[], object]:
    """What dispatch and combine must do one after the other, and a copy does at once."""
    words = np.ones(-(-size // 8), np.uint64)

    def both() -> object:
        words.view(np.uint8).fill(1)
        return np.bitwise_or.reduce(words)

    return both
