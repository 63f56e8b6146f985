"""Recognises Huawei's Ascend NPUs, which torch_npu adds to PyTorch as the device type "npu"."""

import re

import torch

# The chip names are those of torch_npu's NpuVariables.cpp. "Ascend910B" without a digit is of the
# first generation.
_PLATFORMS = {
    r"Ascend950": "ascend-950",
    r"Ascend910B\d": "ascend-910a2",
    r"Ascend910_93\d\d": "ascend-910a3",
}


def platform(device: torch.device) -> str | None:
    """The shipped platform that `device` belongs to. None for any other NPU or device."""
    if device.type != "npu":
        return None
    chip = torch.get_device_module(device).get_device_name(device)
    return next((name for pattern, name in _PLATFORMS.items() if re.match(pattern, chip)), None)


def has_own_host_link(device: torch.device) -> bool:
    """Whether `device` is an NPU whose transfers to the host share no link with another's."""
    return platform(device) == "ascend-950"


def has_ccu(device: torch.device) -> bool:
    """Whether `device` has the co-processor on which HCCL can run an all-to-all."""
    return platform(device) == "ascend-950"


def has_fp8(device: torch.device) -> bool:
    return platform(device) == "ascend-950"
