"""Recognises Huawei's Ascend NPUs, which torch_npu adds to PyTorch as the device type "npu"."""

import re
import sys

import torch

# The chip names are those of torch_npu's NpuVariables.cpp. "Ascend910B" without a digit is of the
# first generation.
_PLATFORMS = {
    r"Ascend950": "ascend-950",
    r"Ascend910B\d": "ascend-910a2",
    r"Ascend910_93\d\d": "ascend-910a3",
}
_BASE_FORMATS = (0, 1, 2, 30, 35, 47)  # NCHW, NHWC, ND, NCDHW, NC and NCL.


def platform(device: torch.device) -> str | None:
    """The shipped platform that `device` belongs to. None for any other NPU or device."""
    if device.type != "npu":
        return None
    chip = torch.get_device_module(device).get_device_name(device)
    return next((name for pattern, name in _PLATFORMS.items() if re.match(pattern, chip)), None)


def has_own_host_link(device: torch.device) -> bool:
    """Whether `device` is an NPU whose transfers to the host share no link with another's."""
    return platform(device) == "ascend-950"


def index_widths(device: torch.device) -> tuple[int, ...]:
    """The bytes of the integers that `index_copy_` and `index_select` take, widest first."""
    return (4, 2) if device.type == "npu" else (8, 4, 2, 1)


def is_row_major(tensor: torch.Tensor) -> bool:
    """False for a tensor in one of an NPU's tiled formats, whose strides are not its memory's."""
    if tensor.device.type != "npu":
        return True
    return int(sys.modules["torch_npu"].get_npu_format(tensor)) in _BASE_FORMATS


def has_ccu(device: torch.device) -> bool:
    """Whether `device` has the co-processor on which HCCL can run an all-to-all."""
    return platform(device) == "ascend-950"


def has_fp8(device: torch.device) -> bool:
    return platform(device) == "ascend-950"


def has_bfloat16(device: torch.device) -> bool:
    return bool(torch.get_device_module(device).is_bf16_supported())


def devices() -> list[torch.device]:
    """The NPUs of this host. PyTorch imports torch_npu by itself where that is installed."""
    module = getattr(torch, "npu", None)
    count = module.device_count() if module is not None and module.is_available() else 0
    return [torch.device("npu", index) for index in range(count)]
