"""What an observer costs."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from tokenferry import _native
from tokenferry._observe.observer import observe
from tokenferry.bench import sample
from tokenferry.bench.cache import QWEN, Cache
from tokenferry.bench.ep import RankStage, Shape, round_trip
from tokenferry.bench.timing import Stage, Timing

TOKENS, RESTORED_TOKENS = 128, 2048
# The observer's own thread works in bursts, which the median of single calls would leave out.
_TURN_SECONDS = 0.3


@dataclass(frozen=True)
class Cost:
    """`share` is the median of on / off - 1 over neighbouring turns."""

    timings: dict[str, Timing]
    share: float


def measure_round_trip(stage: RankStage, seconds: float, metrics: bool) -> Cost:
    shape = Shape(7168, 8, 256)
    inputs = shape.inputs(TOKENS, stage.device)
    with shape.group(stage, TOKENS) as group:
        return _in_turns(stage, lambda: round_trip(group, inputs), seconds, metrics)


def measure_restore(device: torch.device, seconds: float, metrics: bool) -> Cost:
    """A short one, plain and with a wait for each layer: where the hooks weigh most."""
    cache = Cache(QWEN, RESTORED_TOKENS, sample.noise(), device)

    def restore() -> None:
        with store.lookup(cache.sequence) as hit:
            transfer = store.load(hit, cache.ids)
        for layer in range(QWEN.layers):
            transfer.wait_layer(layer)
        transfer.wait()

    with cache.open_store(sealed=False) as store:
        cache.save_to(store)
        return _in_turns(Stage(device), restore, seconds, metrics)


def measure_hook() -> float:
    """Seconds, without an observer."""
    count = 10_000_000
    start = time.perf_counter()
    _native.run_hooks(count)
    return (time.perf_counter() - start) / count


def _in_turns(stage: Stage, call: Callable[[], object], seconds: float, metrics: bool) -> Cost:
    cost = stage.slowest([min(stage.once(call) for _ in range(5))])[0]
    calls = max(1, int(min(seconds, _TURN_SECONDS) / cost))
    port = 0 if metrics else None
    samples: dict[str, list[float]] = {"off": [], "on": []}
    with tempfile.TemporaryDirectory() as name:
        trace, log, keys = (Path(name) / file for file in ("trace.json", "audit.log", "keys"))
        _native.generate_key_file(os.fsencode(keys))

        def turn() -> None:
            for _ in range(calls):
                call()

        for pair in range(max(2, int(seconds / _TURN_SECONDS))):
            for state in sorted(samples, reverse=pair % 2 == 1):
                with observe(trace, log, keys, port) if state == "on" else nullcontext():
                    for _ in range(calls // 10 + 1):
                        call()
                    samples[state].append(stage.once(turn) / calls)
    off, on = (stage.slowest(values) for values in samples.values())
    share = statistics.median(a / b for a, b in zip(on, off, strict=True)) - 1
    return Cost({"off": Timing.of(off), "on": Timing.of(on)}, share)
