"""What transfers and matrix products cost each other on one device."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from tokenferry.bench import clock
from tokenferry.bench.timing import Candidates, Timing

_BATCH = 16
_TURNS = 5


@dataclass(frozen=True)
class Contention:
    """A product of two `side`-square matrices: alone, beside restores, and beside plain copies.

    The last two fields are one restore and one copy beside the products.
    """

    side: int
    dtype: str
    product_alone: Timing
    product_beside: Timing
    product_beside_copy: Timing
    restore_beside: Timing
    copy_beside: Timing

    def ratios(self) -> dict[str, float]:
        alone = self.product_alone.median
        return {
            "product_slowdown": self.product_beside.median / alone - 1,
            "product_slowdown_by_copy": self.product_beside_copy.median / alone - 1,
            "sealed_restore_over_copy_beside_products": (
                self.copy_beside.median / self.restore_beside.median
            ),
        }


def measure(
    restore: Callable[[], object], copy: Callable[[], object], device: torch.device, seconds: float
) -> Contention:
    """A round is a whole turn's mean, since a median would hide delays that come in bursts."""
    on_gpu = device.type == "cuda"
    side, dtype = (8192, torch.bfloat16) if on_gpu else (256, torch.float32)
    left, right, out = torch.randn(3, side, side, dtype=dtype, device=device)
    turn = max(0.3 if on_gpu else 0.02, seconds / _TURNS)
    # A load starts behind the current stream's work, so it needs another stream than the products.
    streams = torch.get_device_module(device)
    aside = streams.Stream(device) if on_gpu else None

    def product() -> float:
        start = clock.stamp(device)
        for _ in range(_BATCH):
            torch.mm(left, right, out=out)
        return clock.between(start, clock.stamp(device)) / _BATCH

    def repeat(transfer: Callable[[], object]) -> float:
        start, count = time.perf_counter(), 0
        with streams.stream(aside):
            while count == 0 or time.perf_counter() - start < turn:
                transfer()
                if aside is not None:
                    aside.synchronize()
                count += 1
        return (time.perf_counter() - start) / count

    def products_until(done: Callable[[], bool]) -> float:
        times = [product()]
        while not done():
            times.append(product())
        return statistics.mean(times[:-1] or times)  # The last batch outlived the other thread.

    others: Candidates = {"nothing": lambda: time.sleep(turn), "restore": restore, "copy": copy}
    products: dict[str, list[float]] = {name: [] for name in others}
    transfers: dict[str, list[float]] = {name: [] for name in others}
    with ThreadPoolExecutor(1) as thread:
        products_until(thread.submit(time.sleep, turn).done)  # Lets the clocks settle under load.
        for _ in range(_TURNS):
            for name, other in others.items():
                running = thread.submit(repeat, other)
                products[name].append(products_until(running.done))
                transfers[name].append(running.result())
    return Contention(
        side,
        str(dtype).removeprefix("torch."),
        product_alone=Timing.of(products["nothing"]),
        product_beside=Timing.of(products["restore"]),
        product_beside_copy=Timing.of(products["copy"]),
        restore_beside=Timing.of(transfers["restore"]),
        copy_beside=Timing.of(transfers["copy"]),
    )
