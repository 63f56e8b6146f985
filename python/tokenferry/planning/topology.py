"""Finds a topology by name, by path or by detection, and hands it to the engine."""

import os
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tokenferry import _native
from tokenferry.errors import InvalidArgument
from tokenferry.planning import detection
from tokenferry.planning.files import as_whole, read_text, shown

if TYPE_CHECKING:
    import torch

Description: TypeAlias = dict[str, Any]
"""The keys of a topology file. It is plain JSON data, so one rank can send it to the others."""

_PLATFORMS = Path(__file__).with_name("platforms")
_RATE: Description = {"gb_s": float, "efficiency": float, "latency_us": float, "shared_by": int}
_LINK = _RATE | {"row_ns": float, "staged": bool}
_KEYS: Description = {
    "base": str,
    "name": str,
    "assumed": list,
    "ranks_per_host": int,
    "full_mesh": bool,
    "one_fabric": bool,
    "pipelined": bool,
    "launch_us": float,
    "local": _LINK,
    "network": _LINK,
    "host_link": _RATE,
    "offload": {"name": str, "launch_us": float, "max_ranks": int},
    "fp8": bool,
    "max_ranks": int,
    "fitted": {"kernels": str, "ranks": range, "tokens": range, "row_bytes": range},
}
# These say what `plan` may be asked, and how far to trust it. The cost model does not take them.
_ABOUT = ("assumed", "fp8", "max_ranks", "fitted")
_MOST_DOTS = 200
_KINDS = {
    float: "a number",
    int: "a whole number",
    bool: "true or false",
    str: "text",
    list: "a list of texts",
    range: "two whole numbers, the least and the most",
}


def platforms() -> list[str]:
    return sorted(path.stem for path in _PLATFORMS.glob("*.toml"))


def describe(
    platform: str | os.PathLike[str] | None = None, *, device: "torch.device | None" = None
) -> Description:
    """A shipped platform, a TOML file, or for None this host; with `device`, only those like it."""
    if platform is None:
        return _on_base("platform", _detect(device))
    path = Path(platform)
    if isinstance(platform, str) and platform.lower() in platforms():
        path = _PLATFORMS / f"{platform.lower()}.toml"
    elif not path.exists():
        raise InvalidArgument(
            f"platform must be a TOML file or one of {', '.join(platforms())}, got {str(path)!r}"
        )
    operation = f"topology {os.fsencode(path).decode(errors='replace')}"
    text = read_text(operation, path, limit_kib=16)
    # tomllib takes quadratic time and memory in the parts of a dotted key.
    if any(line.count(".") > _MOST_DOTS for line in text.split("\n")):
        raise InvalidArgument(f"{operation}: a line must have at most {_MOST_DOTS} dots")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{operation}: is not valid TOML: {error}") from None
    _check_types(operation, table, _KEYS)
    name = os.fsencode(path.stem).decode(errors="replace")
    description = _on_base(operation, {"name": name} | table)
    bind(description, operation)
    if description.get("max_ranks", 1) < 1:
        raise InvalidArgument(
            f"{operation}: max_ranks must be at least 1, got {table['max_ranks']}"
        )
    return description


def bind(description: Description, operation: str = "topology") -> _native.Topology:
    """The engine's form of what `describe` returned."""

    def filled(target: Any, table: Description, prefix: str, required: tuple[str, ...]) -> Any:
        for key in required:
            if key not in table:
                raise InvalidArgument(f"{operation}: {prefix}{key} must be given")
        for key, value in table.items():
            if not prefix and key in _ABOUT:
                continue
            if key == "offload":
                value = filled(_native.Offload(), value, "offload.", ("name", "launch_us"))
            elif isinstance(value, dict):
                value = filled(_native.Link(), value, f"{key}.", ("gb_s",))
            setattr(target, key, value)
        return target

    required = ("ranks_per_host", "local", "network")
    topology: _native.Topology = filled(_native.Topology(), description, "", required)
    topology.check(operation)
    return topology


def _detect(device: "torch.device | None") -> Description:
    if device is None and "torch_npu" not in sys.modules and not find_spec("torch_npu"):
        return detection.detect(_native.cuda_info().gpus)
    from tokenferry.planning import accelerators  # PyTorch takes seconds to import.

    return accelerators.detect(device)


def _on_base(operation: str, table: Description) -> Description:
    """Fills in what a table leaves out from the platform that it names as its base."""
    if "base" not in table:
        return table
    if table["base"].lower() not in platforms():
        raise InvalidArgument(
            f"{operation}: base must be one of {', '.join(platforms())}, got {shown(table['base'])}"
        )
    merged = describe(table["base"])
    for key, value in table.items():
        if key != "base":
            merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
    return merged


def _check_types(operation: str, table: Description, keys: Description, prefix: str = "") -> None:
    """Also turns 12.0 into 12 where a whole number is wanted."""
    for key, value in table.items():
        kind = keys.get(key)
        if kind is None:
            raise InvalidArgument(
                f"{operation}: unknown key {shown(prefix + key)}; the keys here are "
                + ", ".join(keys)
            )
        if isinstance(kind, dict) and isinstance(value, dict):
            _check_types(operation, value, kind, f"{key}.")
            continue
        if kind is int and as_whole(value) is not None:
            value = table[key] = as_whole(value)
        fits = type(value) is kind or (type(value), kind) == (int, float)
        if kind is range and isinstance(value, list) and len(value) == 2:
            low, high = table[key] = [as_whole(bound) for bound in value]
            fits = low is not None and high is not None and 0 <= low <= high < 2**31
        if not fits or (kind is list and not all(isinstance(item, str) for item in value)):
            wanted = "a table" if isinstance(kind, dict) else _KINDS[kind]
            raise InvalidArgument(
                f"{operation}: {prefix}{key} must be {wanted}, got {shown(value)}"
            )
        if type(value) is int and value.bit_length() > 31:
            raise InvalidArgument(f"{operation}: {prefix}{key} must fit in 32 bits, and is larger")
