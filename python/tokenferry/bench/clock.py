"""Timestamps of the work that a stream does, which on the CPU is the thread's own."""

import time

import torch

Stamp = torch.cuda.Event | float


def stamp(device: torch.device) -> Stamp:
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def between(start: Stamp, end: Stamp) -> float:
    """Seconds. It waits for the stream to pass `end`."""
    if isinstance(start, float):
        assert isinstance(end, float)
        return end - start
    assert not isinstance(end, float)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
