#!/usr/bin/env python
"""Runs the compiled CUDA code on the tests' stand-in, and prints what can be counted of it.

Usage: cuda-check.py BUILD_FOLDER. It fails if a test does, or if a count is above its target.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tokenferry.integrations.deep_ep import Buffer, _checks

SOURCE = Path(__file__).resolve().parents[1] / "src"
NATIVE_LOW_LATENCY = "native kernels in a low-latency round trip with FP8"

Count = tuple[str, float, float]


def run_tests(tests: Path) -> tuple[list[Count], dict[str, bool]]:
    """Returns the counts that the tests print, and whether they executed each kernel."""
    for stale in tests.rglob("*.gcda"):
        stale.unlink()
    listing = tests / "kernels.txt"
    run = subprocess.run(
        [tests / "tokenferry_tests", "--gtest_filter=*Gpu*", "--gtest_brief=1"],
        env=os.environ | {"TOKENFERRY_KERNEL_LIST": str(listing)},
        stdout=subprocess.PIPE,
        text=True,
        timeout=1800,
    )
    if run.returncode != 0:
        sys.exit(f"{run.stdout}\ncuda-check: a test failed")
    print(run.stdout.splitlines()[-1])
    lines = re.findall(r"^count: (.+): (\d+) \(at most (\d+)\)$", run.stdout, re.MULTILINE)
    states = (line.split(" ", 1) for line in listing.read_text().splitlines())
    kernels = {name: state == "executed" for state, name in states if "::planted::" not in name}
    return [(what, int(value), int(target)) for what, value, target in lines], kernels


def host_lines(tests: Path, kernels: dict[str, bool]) -> dict[tuple[Path, int], bool]:
    """Whether each line in a `cuda` folder ran, less the stubs that nvcc makes for kernels."""
    ran: dict[tuple[Path, int], bool] = {}
    build = tests.parents[1]
    for entry in json.loads((build / "compile_commands.json").read_text()):
        compiled = re.search(r" -o (\S+/cuda_under_test\.dir/\S+)", entry["command"])
        if compiled is None:
            continue
        command = ["gcov", "-jt", compiled[1]]
        report = subprocess.check_output(command, cwd=entry["directory"], stderr=subprocess.DEVNULL)
        for file in json.loads(report)["files"]:
            path = (Path(entry["directory"]) / file["file"]).resolve()
            if path.parent.name != "cuda" or not path.is_relative_to(SOURCE):
                continue
            names = {one["name"]: one["demangled_name"] for one in file["functions"]}
            for line in file["lines"]:
                function = names.get(line.get("function_name"), "")
                if function.partition("(")[0] not in kernels and "__device_stub" not in function:
                    place = (path, line["line_number"])
                    ran[place] = ran.get(place, False) or line["count"] > 0
    return ran


class Kernels(TorchDispatchMode):
    """Notes the operators that would launch a kernel on a GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not op.is_view and "empty" not in op.name():
            self.names.append(op.name())
        return op(*args, **(kwargs or {}))


def pytorch_kernels() -> list[str]:
    """Of DeepEP's low-latency calls, on the CPU. Only there does Python check the ids' range."""
    buffer = Buffer(None)
    x = torch.randn(128, 512, dtype=torch.bfloat16)
    weights, ids = torch.rand(128, 16).topk(8)
    running = torch.zeros(16, dtype=torch.int32)
    outputs = torch.zeros(16, 128, 512, dtype=torch.bfloat16)
    with mock.patch.object(_checks, "ids_in_range"), Kernels() as kernels:
        *_, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, 128, 16, running, round_scale=True, use_ue8m0=True, return_recv_hook=True
        )
        hook()
        buffer.low_latency_combine(outputs, ids, weights, handle, return_recv_hook=True)[2]()
    buffer.destroy()
    return kernels.names


def main() -> None:
    tests = Path(sys.argv[1]).resolve() / "tests/cpp"
    if not (tests / "CMakeFiles/cuda_under_test.dir").is_dir():
        sys.exit("cuda-check: this build has no CUDA code; install nvcc 13 and build again")
    counts, kernels = run_tests(tests)
    native = next(value for what, value, _ in counts if what == NATIVE_LOW_LATENCY)
    operators = pytorch_kernels()
    idle = [name for name, executed in kernels.items() if not executed]
    lines = host_lines(tests, kernels)
    missed = sorted(place for place, ran in lines.items() if not ran)
    counts += [
        ("kernels in a low-latency round trip, PyTorch's included", native + len(operators), 5),
        (f"kernels that no test executes, of {len(kernels)}", len(idle), 0),
        (
            f"lines of CUDA host code that no test executes, of {len(lines)}",
            len(missed),
            len(lines) // 10,
        ),
    ]
    for what, value, target in counts:
        verdict = "" if value <= target else "  ABOVE ITS TARGET"
        print(f"{value:>7,}  at most {target:<7,} {what}{verdict}")
    if any(value > target for _, value, target in counts):
        print(*operators, *idle, *(f"{path}:{line}" for path, line in missed), sep="\n")
        sys.exit("cuda-check: a count is above its target")


if __name__ == "__main__":
    main()
