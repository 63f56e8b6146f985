"""Runs the conformance cases on each rank's device, with each back end that can drive it."""

import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from tokenferry._backends import choose_backend
from tokenferry.doctor import self_test_experts, self_test_kv
from tokenferry.experts._ranks import Ranks

_REPORT_BYTES = 600


@dataclass(frozen=True)
class Case:
    device: str
    backend: str
    part: str
    case: str
    check: Callable[[], str]
    """Returns a remark, or raises."""

    def run(self) -> dict[str, Any]:
        passed, detail = on_all_ranks(self.check)
        names = {name: getattr(self, name) for name in ("device", "backend", "part", "case")}
        return names | {"passed": passed, "detail": detail}


def on_all_ranks(check: Callable[[], str]) -> tuple[bool, str]:
    """Collective. Whether it passed, and rank 0's remark or the error of the first that failed."""
    try:
        passed, detail = True, check()
    except Exception as error:  # An unknown device may raise anything.
        passed, detail = False, f"{type(error).__name__}: {error}"
    # Cut between words: half of a secret would not be recognised, and so not be left out.
    text = textwrap.shorten(detail, _REPORT_BYTES - 1, break_on_hyphens=False)
    mine = (bytes([passed]) + text.encode("ascii", "replace")).ljust(_REPORT_BYTES)
    joined = Ranks(None, torch.device("cpu"), None).gather(mine)
    rank = min(range(len(joined) // _REPORT_BYTES), key=lambda n: joined[n * _REPORT_BYTES])
    report = joined[rank * _REPORT_BYTES :][:_REPORT_BYTES]
    passed, detail = bool(report[0]), report[1:].decode().strip()
    return passed, detail if passed else f"rank {rank}: {detail}"


def backends(device: torch.device) -> list[str]:
    return list(dict.fromkeys([choose_backend("doctor", "auto", device), "torch"]))


def cases(device: torch.device, collectives: dist.ProcessGroup | None) -> Iterator[Case]:
    """`collectives` is the group with the device's own, on which the torch back end sends rows."""
    for backend in backends(device):
        group = collectives if backend == "torch" else None
        for name, exchange in self_test_experts.CASES.items():
            yield Case(
                device.type, backend, "experts", name, partial(exchange, device, backend, group)
            )
        for name, store in self_test_kv.CASES.items():
            yield Case(device.type, backend, "kv", name, partial(store, device, backend))
