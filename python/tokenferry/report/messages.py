"""The bytes that an all-to-all sent to each rank, from what the profiler noted of it."""

import json
import math
import re
from typing import Any

from tokenferry.report.model import quantity, whole

_MOST_RANKS = 65536
# Kernels name a scalar type, and operators a C++ type.
_SIZES = {
    name: size
    for size, names in {
        1: ("byte", "char", "bool", "signed char", "unsigned char"),
        2: ("half", "bfloat16", "short", "short int"),
        4: ("float", "int"),
        8: ("double", "long", "long int"),
    }.items()
    for name in names
}


def of_kernel(args: dict[str, Any], world: int | None) -> dict[int, float]:
    """Empty where the trace does not say."""
    if "In msg nelems" not in args:
        return {}
    size = whole(args["Group size"])
    ranks = _numbers(args.get("Process Group Ranks"))
    if not ranks and size == world and size <= _MOST_RANKS:
        ranks = list(range(size))
    total = quantity(args["In msg nelems"]) * _element(args["dtype"])
    return _split(total, _numbers(args.get("In split size")), ranks or [])


def of_operator(args: dict[str, Any], world: int) -> dict[int, float]:
    """Of `c10d::alltoall_base_` in the default group. It needs `record_shapes`."""
    if not args.get("Concrete Inputs") or world > _MOST_RANKS:
        return {}
    total = quantity(math.prod(map(whole, args["Input Dims"][1]))) * _element(args["Input type"][1])
    return _split(total, _numbers(args["Concrete Inputs"][4]), list(range(world)))


def _element(dtype: str) -> int:
    name = dtype.removeprefix("c10::").lower()
    return 1 if name.startswith("float8") else _SIZES.get(name, 0)


def _numbers(listed: Any) -> list[int] | None:
    """The profiler writes a list as text, and cuts a long one short."""
    if isinstance(listed, str) and re.fullmatch(r"\[[\d, ]*\]", listed):
        listed = json.loads(listed)
    return [whole(number) for number in listed] if isinstance(listed, list) else None


def _split(total: float, parts: list[int] | None, ranks: list[int]) -> dict[int, float]:
    if parts == []:
        parts = [1] * len(ranks)
    if not (total and parts and len(parts) == len(ranks) and any(parts)):
        return {}
    each = total / sum(parts)
    return {rank: part * each for rank, part in zip(ranks, parts, strict=True)}
