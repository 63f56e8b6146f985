#!/usr/bin/env python
"""Times `tokenferry report` on a large trace of each kind, beside the JSON parser alone.

It fails if a report takes a minute a GB or 2 GB of memory, or misses the exposed share by 2 points.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TextIO

from tokenferry.cli import output

RANKS = 8
PARSE = """
import ijson, sys
for _ in ijson.items(open(sys.argv[1], "rb"), sys.argv[2]):
    pass
"""


class Cost(NamedTuple):
    wall: float
    cpu: float
    memory: int
    printed: bytes


def recorded(file: TextIO, size: float) -> float:
    """One rank's calls, each with a part that work hides. Returns the exposed share."""
    origin, now, exposed, call, written = 1_800_000_000_000_000, 0, 0, 0, 0
    hosts = [list(range(RANKS // 2)), list(range(RANKS // 2, RANKS))]
    group = {"group": "5f0c9a11d2e4b876", "rank": 0, "hosts": hosts, "device": "cuda:0"}
    about = {"ph": "M", "name": "tokenferry", "args": {"version": 1, "rank": 0, "host": "a"}}
    join = {"ph": "i", "cat": "group", "name": "join", "ts": origin, "args": group}
    file.write(f"[{json.dumps(about)},\n{json.dumps(join)},\n")
    received = ",".join(["917504"] * RANKS)

    def span(cat: str, name: str, start: int, length: int, args: str = "") -> str:
        return (
            f'{{"ph":"X","cat":"{cat}","name":"{name}","pid":0,"tid":1,'
            f'"ts":{origin + start}.125,"dur":{length}.000{args}}},\n'
        )

    while written < size:
        call += 1
        name = "dispatch" if call % 2 else "combine"
        hidden, waited = random.randrange(100, 300), random.randrange(20, 100)
        args = (
            f',"args":{{"group":"{group["group"]}","call":{call},"tokens":128,'
            f'"received":[{received}],"network_bytes":2752512,"waited_us":{waited}.500,'
            '"network_us":71.250,"local_us":24.750}'
        )
        written += file.write(
            span("exchange", name, now, 10 + hidden + waited, args)
            + span("exposed", f"{name} start", now, 10)
            + span("exposed", f"{name} finish", now + 10 + hidden, waited)
        )
        now += hidden + waited + 110
        exposed += 10 + waited
    file.write(f'{{"ph":"i","cat":"observer","name":"stop","ts":{origin + now}}}]\n')
    return exposed / now


def profiled(file: TextIO, size: float) -> float:
    """Only kernels, without arguments: far more events that count than a real trace has."""
    origin, now, exposed, written = 7_000_000_000_000, 0, 0, 0
    file.write('{"schemaVersion":1,"traceEvents":[\n')

    def kernel(name: str, stream: int, start: int, length: int) -> str:
        return (
            f'{{"ph":"X","cat":"kernel","name":"{name}","pid":0,"tid":{stream},'
            f'"ts":{origin + start}.125,"dur":{length}.000}},\n'
        )

    while written < size:
        tail = random.randrange(20, 100)
        written += file.write(
            kernel("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n", 7, now, 90)
            + kernel("void at::native::vectorized_elementwise_kernel<4>(int)", 7, now + 92, 8)
            + kernel(
                "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)", 9, now + 50, 50 + tail
            )
        )
        now += 105 + tail
        exposed += 2 + tail
    file.write('{"ph":"i","name":"Record Window End"}]}\n')
    return exposed / now


def measure(*arguments: str | Path) -> Cost:
    with tempfile.TemporaryFile() as printed:
        start = time.perf_counter()
        child = subprocess.Popen([sys.executable, *arguments], stdout=printed)
        _, status, usage = os.wait4(child.pid, 0)
        wall, child.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if child.returncode:
            sys.exit(f"a command ended with status {child.returncode}")
        printed.seek(0)
        return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, printed.read())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gb", type=float, default=1, help="of each trace, in the temporary folder"
    )
    gigabytes = parser.parse_args().gb
    random.seed(0)
    kinds: dict[str, tuple[Callable[[TextIO, float], float], str]] = {
        "tokenferry": (recorded, "item"),
        "profiler": (profiled, "traceEvents.item"),
    }
    rows, met = [], True
    for kind, (write, prefix) in kinds.items():
        with tempfile.TemporaryDirectory() as folder:
            trace, picture = Path(folder, "trace.json"), Path(folder, "report.png")
            print(f"Writing the {kind} trace ...", file=sys.stderr)
            with trace.open("w") as file:
                known = write(file, gigabytes * 1e9)
            floor = measure("-c", PARSE, trace, prefix)
            cost = measure("-m", "tokenferry", "report", trace, "--json", "--plot", picture)
        found = json.loads(cost.printed)["time"]["all"]["exposed_share"]
        met &= (
            cost.wall < 60 * max(gigabytes, 1) and cost.memory < 2e9 and abs(found - known) < 0.02
        )
        for name, one, share in (
            ("parser", floor, ""),
            ("report", cost, f"{found:.2%}, {known:.2%}"),
        ):
            figures = (f"{one.wall:.1f} s", f"{one.cpu:.1f} s", f"{one.memory / 1e6:,.0f} MB")
            rows.append((kind, name, *figures, share))
    header = ("Trace", "", "Wall", "CPU", "Memory", "Exposed: found, known")
    output.print_table(f"Traces of {gigabytes:g} GB; report with --plot", header, rows)
    sys.exit(0 if met else "a target is missed")


if __name__ == "__main__":
    main()
