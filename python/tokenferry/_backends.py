"""Which back end drives a device: the native one, or the one made of PyTorch's operators."""

import logging
from functools import cache

import torch

from tokenferry import _native
from tokenferry.errors import InvalidArgument

BACKENDS = ("auto", "native", "torch")


def usable_device(operation: str, device: torch.device | str | int) -> torch.device:
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        count = 1 if parsed.type == "cpu" else getattr(torch, parsed.type).device_count()
    except (RuntimeError, TypeError, AttributeError):
        raise InvalidArgument(
            f"{operation}: device must be 'cpu' or an accelerator that PyTorch knows,"
            f" got {device!r}"
        ) from None
    if parsed.type != "cpu" and (parsed.index or 0) >= count:
        kind = "GPUs" if parsed.type == "cuda" else "of those"
        raise InvalidArgument(
            f"{operation}: device is '{parsed}', but PyTorch sees {count} {kind};"
            " pass device='cpu' to run without one"
        )
    return parsed


def choose_backend(operation: str, backend: object, device: torch.device) -> str:
    """Returns "native" or "torch"."""
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise InvalidArgument(
            f"{operation}: backend must be 'auto', 'native' or 'torch', got {backend!r}"
        )
    lack = None if backend == "torch" else _why_not_native(device)
    if backend == "native" and lack:
        raise InvalidArgument(f"{operation}: backend='native' cannot run on '{device}': {lack}")
    if lack and (warning := fallback_warning(device)):
        _warn_once(warning)
    return "torch" if backend == "torch" or lack else "native"


def fallback_warning(device: torch.device) -> str | None:
    """For an NVIDIA GPU that cannot have the native back end. Other devices have no choice."""
    if device.type != "cuda" or torch.version.hip or not (lack := _why_not_native(device)):
        return None
    return (
        f"backend='auto' is using the slower torch back end on CUDA, not the native one: {lack}."
        " Pass backend='torch' to accept that without this warning"
    )


@cache
def _warn_once(warning: str) -> None:
    logging.getLogger("tokenferry").warning("%s", warning)


def _why_not_native(device: torch.device) -> str | None:
    """The reason, and the remedy where there is one."""
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        return "it is for the CPU and CUDA"
    if torch.version.hip:
        return "this PyTorch drives AMD GPUs"
    cuda = _native.cuda_info()
    if not cuda.runtime_version:
        return (
            "tokenferry was built without CUDA; install it again with nvcc 13 and"
            " TOKENFERRY_CUDA=ON"
        )
    if not cuda.gpus:
        return (
            f"it needs a driver for CUDA 13, and finds no GPU ({cuda.problem}); install NVIDIA's"
            " driver 580 or later, or its cuda-compat package"
        )
    # All of them count, so that the ranks of a host choose alike.
    if min(gpu.major for gpu in cuda.gpus) < 8:
        return "it needs Ampere or later GPUs; hide the older ones with CUDA_VISIBLE_DEVICES"
    return None
