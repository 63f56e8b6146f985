"""Finds UCX for the engine, which loads it when a group first spans hosts."""

from importlib.util import find_spec
from pathlib import Path

from tokenferry import _native


def wheel_library() -> str:
    """The library of PyPI's `libucx` package, or "" to leave the search to the dynamic loader."""
    spec = find_spec("libucx")
    if spec is None or spec.origin is None:
        return ""
    return str(Path(spec.origin).with_name("lib") / "libucp.so.0")


def offer(tuning: _native.Tuning, keep_nccl: bool) -> None:
    """With `keep_nccl`, only TOKENFERRY_TRANSPORT gives the group UCX."""
    tuning.ucx = _native.UcxUse.never if keep_nccl else _native.UcxUse.if_present
    tuning.ucx_library = wheel_library()
