"""The bytes that an all-to-all sent to each rank, from what the profiler noted of it."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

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


class Message(NamedTuple):
    """An even split stays one number, so that reading an event takes no longer than its text."""

    to_each: float
    """Bytes to each of all ranks."""
    to_some: dict[int, float]


def of_kernel(args: dict[str, Any], world: int | None) -> Message | None:
    """None where the trace does not say."""
    if "In msg nelems" not in args:
        return None
    size = whole(args["Group size"])
    ranks: Sequence[int] | None = _numbers(args.get("Process Group Ranks"))
    if not ranks and size == world and size <= _MOST_RANKS:
        ranks = range(size)
    total = quantity(args["In msg nelems"]) * _element(args["dtype"])
    return _split(total, _numbers(args.get("In split size")), ranks or [])


def of_operator(args: dict[str, Any], world: int) -> Message | None:
    """Of `c10d::alltoall_base_` in the default group. It needs `record_shapes`."""
    if not args.get("Concrete Inputs") or world > _MOST_RANKS:
        return None
    elements = quantity(math.prod(map(quantity, args["Input Dims"][1])))
    total = elements * _element(args["Input type"][1])
    return _split(total, _numbers(args["Concrete Inputs"][4]), range(world))


def _element(dtype: str) -> int:
    name = dtype.removeprefix("c10::").lower()
    return 1 if name.startswith("float8") else _SIZES.get(name, 0)


def _numbers(listed: Any) -> list[int] | None:
    """The profiler writes a list as text, and cuts a long one short."""
    if isinstance(listed, str) and re.fullmatch(r"\[[\d, ]*\]", listed):
        listed = json.loads(listed)
    return [whole(number) for number in listed] if isinstance(listed, list) else None


def _split(total: float, parts: list[int] | None, ranks: Sequence[int]) -> Message | None:
    if parts == [] and isinstance(ranks, range):
        return Message(total / len(ranks), {}) if total and ranks else None
    if parts == []:
        parts = [1] * len(ranks)
    if not (total and parts and len(parts) == len(ranks) and any(parts)):
        return None
    each = total / sum(parts)
    return Message(0, {rank: part * each for rank, part in zip(ranks, parts, strict=True)})
