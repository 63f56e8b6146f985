#!/usr/bin/env python
"""Counts the hits of the KV index and of LRU, on traces and on generated traffic.

It fails if at any capacity the index is more than one point behind. Counts are the same on every
machine.
"""

import argparse
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from tokenferry import InvalidArgument, _native
from tokenferry.cli import output
from tokenferry.planning.requests import read_requests

BLOCK_TOKENS = 512
REQUESTS = 12_000
WORKING_SET = 500  # In prompts.

Prompts = Iterator[list[int]]


def document(number: int) -> list[int]:
    """4 to 28 chunks, which no other document shares."""
    return [number] * (4 + number * 7 % 25)


def zipf_prefixes(rng: random.Random) -> Prompts:
    """A popular document, and then a question that is never asked again."""
    weights = [1 / rank for rank in range(1, 10 * WORKING_SET + 1)]
    for request, number in enumerate(rng.choices(range(len(weights)), weights, k=REQUESTS)):
        yield document(number) + [len(weights) + request] * rng.randint(0, 4)


def cyclic_scan(_: random.Random) -> Prompts:
    return (document(request % WORKING_SET) for request in range(REQUESTS))


def shifting_working_set(rng: random.Random) -> Prompts:
    for request in range(REQUESTS):
        yield document(request // (4 * WORKING_SET) * WORKING_SET + rng.randrange(WORKING_SET))


def used_twice(pause: Callable[[], float]) -> Prompts:
    uses = [(at, number) for number in range(REQUESTS // 2) for at in (number, number + pause())]
    return (document(number) for _, number in sorted(uses))


GENERATED: dict[str, Callable[[random.Random], Prompts]] = {
    "Zipf prefixes": zipf_prefixes,
    "Cyclic scan": cyclic_scan,
    "Shifting working set": shifting_working_set,
    "Used twice, fixed pause": lambda _: used_twice(lambda: WORKING_SET / 2),
    "Used twice, random pause": lambda rng: used_twice(lambda: rng.expovariate(2 / WORKING_SET)),
}


def traffic(traces: list[Path], seed: int) -> Iterator[tuple[str, _native.Replay]]:
    for trace in traces:
        requests = read_requests([trace], BLOCK_TOKENS)
        yield trace.name, _native.Replay(requests.ids, requests.lengths)
    for name, generate in GENERATED.items():
        prompts = list(generate(random.Random(seed)))
        yield name, _native.Replay(list(itertools.chain(*prompts)), list(map(len, prompts)))


def capacities(distinct: int, steps: int) -> list[int]:
    """In chunks, at equal ratios from one to all."""
    return sorted({round(distinct ** (step / steps)) for step in range(steps + 1)})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, help="Mooncake's, in blocks of 512 tokens")
    parser.add_argument("--steps", type=int, default=100, help="capacities for each (default 100)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, got {options.steps}")

    rows = []
    passed = True
    with output.progress() as step:
        for name, replay in traffic(options.traces, options.seed):
            step(name)
            leads = [
                (100 * (replay.hits(room) - replay.lru_hits(room)) / replay.chunks, room)
                for room in capacities(replay.distinct_chunks, options.steps)
            ]
            passed &= min(leads)[0] >= -1
            ends = (f"{lead:+.2f} at {room:,}" for lead, room in (min(leads), max(leads)))
            rows.append((name, f"{replay.chunks:,}", *ends))
    title = "Hit share less LRU's in points, at a capacity in chunks"
    output.print_table(title, ("Traffic", "Chunks", "Worst", "Best"), rows)
    return 0 if passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InvalidArgument as error:
        sys.exit(str(error))
