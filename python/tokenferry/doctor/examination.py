"""What `doctor` does with one device on every rank: the self-tests, then a short benchmark."""

from typing import Any, Protocol

import torch
import torch.distributed as dist

from tokenferry.bench import short
from tokenferry.bench.ep import RankStage
from tokenferry.doctor import self_test


class Step(Protocol):
    """Hears of what comes next."""

    def __call__(self, name: str, shown: bool = True) -> None: ...


def examine(device: torch.device, report: dict[str, Any], step: Step, benchmark: bool) -> None:
    """Collective. Each result is added to `report` before the next step starts."""
    step(f"Testing {device.type} on {dist.get_world_size()} ranks")
    stage = RankStage(device)
    failed = set()
    for case in self_test.cases(device, stage.baseline_group):
        step(f"{case.device}, {case.backend} back end, {case.part}: {case.case}", shown=False)
        report["self_tests"].append(result := case.run())
        if not result["passed"]:
            failed.add((case.backend, case.part))
    if not benchmark:
        return

    def sound(part: str) -> list[str]:
        return [name for name in self_test.backends(device) if (name, part) not in failed]

    def measure_exchange() -> str:
        report["benchmarks"] += short.exchange(stage, sound("experts"))
        return ""

    def measure_restore() -> str:
        if dist.get_rank() == 0:  # Alone, since ranks may share a device or a link.
            report["benchmarks"] += short.restore(device, sound("kv"))
        return ""

    step(f"Timing {device.type}")
    for part, measure in (("experts", measure_exchange), ("kv", measure_restore)):
        passed, detail = self_test.on_all_ranks(measure) if sound(part) else (True, "")
        if not passed:
            report["benchmark_errors"].append(f"{device.type}, {part}: {detail}")
