#!/usr/bin/env python3
"""Holds the spike alert against a Mooncake-format trace: bench-alerts.py TRACE

The trace is one tenant's, who moves Qwen2.5-7B's KV for each prompt. It runs as it is, and then
once for each minute from the third on, with every request of that minute made ten times."""

import json
import statistics
import sys
from pathlib import Path

from tokenferry import _native
from tokenferry.bench.cache import QWEN

requests = map(json.loads, Path(sys.argv[1]).read_text().splitlines())
moves = sorted((r["timestamp"] / 1000, r["input_length"] * QWEN.token_bytes) for r in requests)
print(f"False alarms in {moves[-1][0] / 60:.0f} minutes: {len(_native.spike_times(moves))}")
delays = []
for start in range(180, int(moves[-1][0]) - 60, 60):
    spiked = [move for move in moves for _ in range(10 if start <= move[0] < start + 60 else 1)]
    later = [time - start for time in _native.spike_times(spiked) if time >= start]
    delays.append(min(later, default=float("inf")))
print(
    f"{len(delays)} spikes were caught after {statistics.median(delays):.0f} s at the median,"
    f" and {max(delays):.0f} s at worst"
)
