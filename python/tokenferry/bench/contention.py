"""What restores cost the matrix products that share their GPU."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from tokenferry.bench.timing import Timing

SIDE = 8192
_BATCH = 16
_TURNS = 5


@dataclass(frozen=True)
class Contention:
    """One product alone and beside restores, and one of those restores, which pay their share."""

    product_alone: Timing
    product_beside: Timing
    restore_beside: Timing

    @property
    def slowdown(self) -> float:
        return self.product_beside.median / self.product_alone.median - 1


def measure(restore: Callable[[], object], device: torch.device, seconds: float) -> Contention:
    """A round is a whole turn's mean, since a median would hide delays that come in bursts."""
    left, right, out = torch.randn(3, SIDE, SIDE, dtype=torch.bfloat16, device=device)
    turn = max(0.3, seconds / _TURNS)
    # A load starts behind the current stream's work, so it needs another stream than the products.
    aside = torch.cuda.Stream(device)

    def product() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(_BATCH):
            torch.mm(left, right, out=out)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / _BATCH

    def restores() -> float:
        start, count = time.perf_counter(), 0
        with torch.cuda.stream(aside):
            while count == 0 or time.perf_counter() - start < turn:
                restore()
                count += 1
        return (time.perf_counter() - start) / count

    def products_until(done: Callable[[], bool]) -> float:
        times = [product()]
        while not done():
            times.append(product())
        return statistics.mean(times[:-1] or times)  # The last batch outlived the other thread.

    alone, beside, restored = [], [], []
    with ThreadPoolExecutor(1) as thread:
        products_until(thread.submit(time.sleep, turn).done)  # Lets the clocks settle under load.
        for _ in range(_TURNS):
            alone.append(products_until(thread.submit(time.sleep, turn).done))
            running = thread.submit(restores)
            beside.append(products_until(running.done))
            restored.append(running.result())
    return Contention(Timing.of(alone), Timing.of(beside), Timing.of(restored))
