"""Times candidates in turn, so that a drift in the machine's speed falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from tokenferry import _native
from tokenferry.errors import InvalidArgument

Candidates = Mapping[str, Callable[[], object]]


@dataclass(frozen=True)
class Timing:
    """Seconds: the median of the rounds, and their first and third quartile."""

    median: float
    low: float
    high: float
    rounds: int

    @staticmethod
    def of(samples: list[float]) -> "Timing":
        low, high = np.percentile(samples, [25, 75])
        return Timing(statistics.median(samples), float(low), float(high), len(samples))


class Stage:
    """Where candidates run: one process here. A subclass lines up several."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Larger than any GPU's L2 cache.
        self._flush = torch.empty(
            0 if device.type == "cpu" else 2**28, dtype=torch.uint8, device=device
        )

    def line_up(self) -> None:
        """Returns on all ranks at once."""

    def slowest(self, seconds: list[float]) -> list[float]:
        return seconds

    def once(self, candidate: Callable[[], object]) -> float:
        self._flush.zero_()
        synchronize(self.device)
        self.line_up()
        start = time.perf_counter()
        candidate()
        synchronize(self.device)
        return time.perf_counter() - start

    def repeat(self, candidate: Callable[[], object], seconds: float) -> Timing:
        """For one too slow for five turns. Its first round counts only if it takes over 2 s."""
        first = self.once(candidate)
        samples = [first if first > 2 else self.once(candidate)]
        while sum(samples) < seconds and len(samples) < 200:
            samples.append(self.once(candidate))
        return Timing.of(samples)

    def compare(self, candidates: Candidates, seconds: float) -> dict[str, Timing]:
        """Gives each candidate about `seconds`, in five turns of at least one round.

        A turn starts with a round that is not counted, so that no candidate inherits another's
        caches or sleeping threads; one that takes over a second has no need of it.
        """
        turns = 5
        for candidate in candidates.values():
            candidate()
        costs = dict(
            zip(candidates, self.slowest([*map(self.once, candidates.values())]), strict=True)
        )
        samples: dict[str, list[float]] = {name: [] for name in candidates}
        rounds = {
            name: min(200, max(1, int(seconds / turns / cost))) for name, cost in costs.items()
        }
        for _ in range(turns):
            for name, candidate in candidates.items():
                if costs[name] < 1:
                    self.once(candidate)
                samples[name] += [self.once(candidate) for _ in range(rounds[name])]
        return {name: Timing.of(self.slowest(values)) for name, values in samples.items()}


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def require_memory(device: torch.device, device_bytes: int, host_bytes: int = 0) -> None:
    """Refuses a case that would end in the kernel's out-of-memory killer."""
    needs = [
        ("host", host_bytes + device_bytes * (device.type == "cpu"), _native.available_host_bytes())
    ]
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.empty_cache()
        kind = "GPU" if device.type == "cuda" else device.type.upper()
        needs.append((kind, device_bytes, module.mem_get_info(device)[0]))
    for kind, needed, free in needs:
        if needed > free:
            raise InvalidArgument(
                f"bench: this case needs {needed / 2**30:.1f} GiB of {kind} memory,"
                f" and {free / 2**30:.1f} GiB are free"
            )
