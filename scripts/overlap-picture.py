#!/usr/bin/env python
"""Draws docs/images/overlap.png from two CPU ranks, each on a test host with a shaped link.

It needs the test dependencies, iproute2 and the right to make network namespaces.
"""

import argparse
import sys
from pathlib import Path

import pytest
import torch

from tokenferry import Error
from tokenferry._figures import check_target
from tokenferry.bench import overlap, peers, plot, timeline
from tokenferry.bench.layer import Shape
from tokenferry.cli.bench_shared import describe_hardware

ROOT = Path(__file__).resolve().parents[1]
CPU = torch.device("cpu")


def measure(rank: int, shape: Shape) -> tuple[overlap.Applied, dict[str, timeline.Timeline], str]:
    with torch.no_grad(), peers.team(shape, CPU) as team:
        result = overlap.measure_apply(team, None, seconds=0)
        return result, timeline.record(team, None), describe_hardware(CPU, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "docs/images/overlap.png")
    parser.add_argument("--tokens", type=int, default=768, help="of a rank")
    parser.add_argument("--mbit", type=int, default=250, help="the rate at which each host sends")
    options = parser.parse_args()
    if options.tokens < 1 or options.mbit < 1:
        sys.exit("--tokens and --mbit must be at least 1")
    sys.path.insert(0, str(ROOT / "tests/python/support"))
    from ranks import run_ranks

    shape = Shape(options.tokens, hidden=7168, top_k=8, experts=16)
    hosts = {"hosts": [1, 1], "rate": f"{options.mbit}mbit"}
    try:
        check_target(options.out)
        ranks = run_ranks(2, measure, shape, variables={"TOKENFERRY_THREADS": "1"}, **hosts)
    except (Error, pytest.skip.Exception) as error:
        sys.exit(str(error))
    result, runs, hardware = ranks[0]
    subtitle = (
        f"Rank 0 of two CPU ranks ({hardware}) in network namespaces, on a link shaped to"
        f" {options.mbit:,} Mbit/s.\n{shape.tokens:,} tokens a rank, H {shape.hidden},"
        f" top-{shape.top_k} of {shape.experts}, BF16 rows, FP32 experts {result.width} wide."
    )
    plot.draw_timelines(options.out, "An MoE layer hides its exchange", subtitle, runs)
    for name, timing in result.timings.items():
        print(f"{name}: {timing.median * 1e3:.0f} ms")
    print(f"hidden share: {result.share:.0%} in {result.parts} parts; wrote {options.out}")


if __name__ == "__main__":
    main()
