"""Turns the tokens that each expert got into a placement."""

import json
import numbers
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tokenferry import _native
from tokenferry.errors import InvalidArgument
from tokenferry.planning.files import read_text, shown

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

Counts: TypeAlias = list[float] | dict[int, list[float]]
"""A count for each expert, or such a list for each layer's number."""

# The search has a fixed budget for each layer, so this bounds a command's time.
_MOST_LAYERS = 256
_LARGEST_PLACEMENTS_KIB = 16 << 10


def balance(
    counts: "Sequence[float] | NDArray[Any] | torch.Tensor",
    ranks: int,
    spare_slots: int = 0,
    current: Sequence[Sequence[int]] | None = None,
    max_moves: int | None = None,
    *,
    ranks_per_host: int | Sequence[int] | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    top_k: int | None = None,
) -> list[list[int]]:
    """The expert ids for each rank that even out `counts`, the tokens that each expert got.

    `spare_slots` extra copies are added over all ranks, and an expert's tokens split evenly among
    its copies. No rank holds an expert twice, and ranks' numbers of experts differ by at most one.
    The same arguments give the same placement on every rank.

    With `current`, the placement in use, only the experts that pay are moved: none while the
    hottest rank is within 1.02 of the mean, and at most `max_moves`. A move is an expert that a
    rank must load. The others keep their positions in their ranks' lists, unless a list shrinks.

    If a token picks its `top_k` experts in `top_groups` of `groups` contiguous groups, pass those
    three and `ranks_per_host`, one number or one for each host. Each group then stays on one host
    where that saves traffic.
    """
    routing = (groups, top_groups, top_k)
    return place(counts, ranks, spare_slots, ranks_per_host, routing, current, max_moves).placement


def place(
    counts: Any,
    ranks: object,
    spare_slots: object,
    ranks_per_host: object,
    routing: tuple[Any, ...],
    current: object = None,
    max_moves: object = None,
) -> _native.Balanced:
    """`routing` is (groups, top_groups, top_k)."""
    groups, top_groups, top_k = routing
    if _whole("groups", groups) > 1 and any(v is None for v in (top_groups, top_k, ranks_per_host)):
        raise InvalidArgument(
            f"balance: groups = {groups} needs top_groups, top_k and ranks_per_host too, which"
            " decide whether keeping a group on one host saves traffic"
        )
    return _native.balance(
        _numbers(counts),
        fill_hosts("balance", ranks, ranks_per_host),
        _whole("spare_slots", spare_slots),
        1 if top_k is None else _whole("top_k", top_k),
        _whole("groups", groups),
        1 if top_groups is None else _whole("top_groups", top_groups),
        None if current is None else _id_lists(current),
        None if max_moves is None else _whole("max_moves", max_moves),
    )


def read_placements(path: Path, layers: list[int], by_layer: bool) -> dict[int, list[list[int]]]:
    """The placement of each of `layers`, from what `tokenferry balance --json` has printed."""
    text = read_text(f"balance: {path}", path, _LARGEST_PLACEMENTS_KIB)
    try:
        printed = json.loads(text)
        found = {one["layer"]: one for one in printed["layers"]} if by_layer else {0: printed}
        placements = {layer: found[layer]["placement"] for layer in layers}
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InvalidArgument(
            f"balance: {path} must be the output of --json for counts of the same layers"
        ) from None
    return {layer: _id_lists(placement) for layer, placement in placements.items()}


def check_size(layers: int, experts: int) -> None:
    """Of a file of counts. Raises ValueError, to which its reader adds the file's name."""
    for name, count, most in (
        ("layers", layers, _MOST_LAYERS),
        ("experts", experts, _native.MAX_BALANCED_EXPERTS),
    ):
        if not 1 <= count <= most:
            raise ValueError(f"the number of {name} must be from 1 to {most}, got {count}")


def fill_hosts(operation: str, ranks: object, ranks_per_host: object) -> list[int]:
    """The ranks of each host. One number fills hosts in turn, and None is a single host."""
    total = _whole("ranks", ranks, operation)
    if not 1 <= total <= _native.MAX_RANKS:
        raise InvalidArgument(
            f"{operation}: ranks must be from 1 to {_native.MAX_RANKS}, got {total}"
        )
    if isinstance(ranks_per_host, Sequence):
        hosts = [_whole("ranks_per_host", size, operation) for size in ranks_per_host]
        if sum(hosts) != total:
            raise InvalidArgument(
                f"{operation}: ranks_per_host must add up to the {total} ranks, got {shown(hosts)}"
            )
        return hosts
    size = total if ranks_per_host is None else _whole("ranks_per_host", ranks_per_host, operation)
    if size < 1:
        raise InvalidArgument(f"{operation}: ranks_per_host must be at least 1, got {size}")
    return [min(size, total - first) for first in range(0, total, size)]


def _whole(name: str, value: Any, operation: str = "balance") -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number.bit_length() > 31:
        raise InvalidArgument(
            f"{operation}: {name} must be a 32-bit whole number, got {shown(value)}"
        )
    return number


def _id_lists(current: Any) -> list[list[int]]:
    try:
        lists = [ids.tolist() if hasattr(ids, "tolist") else ids for ids in current]
        return [[_whole("an id in current", expert) for expert in ids] for ids in lists]
    except TypeError:
        raise InvalidArgument(
            f"balance: current must be a list of expert ids for each rank, got {shown(current)}"
        ) from None


def _numbers(counts: Any) -> list[float]:
    if getattr(counts, "ndim", 1) != 1:
        raise InvalidArgument(
            f"balance: counts must have one dimension, got shape {list(counts.shape)}"
        )
    if isinstance(counts, str | bytes) or not (
        isinstance(counts, Sequence) or hasattr(counts, "tolist")
    ):
        raise InvalidArgument(
            f"balance: counts must be a list, array or tensor, got {type(counts).__name__}"
        )
    if not 1 <= len(counts) <= _native.MAX_BALANCED_EXPERTS:
        raise InvalidArgument(
            f"balance: the number of counts must be from 1 to {_native.MAX_BALANCED_EXPERTS},"
            f" got {len(counts)}"
        )
    values: list[Any] = counts.tolist() if hasattr(counts, "tolist") else counts
    for expert, value in enumerate(values):
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not real or abs(value) > 1e300:
            raise InvalidArgument(
                f"balance: the count of expert {expert} must be a finite number, got {shown(value)}"
            )
    return [float(value) for value in values]
