"""Describes a host whose devices only PyTorch can see. The rest of the planner does without it."""

from typing import Any

import torch

from tokenferry import _ascend, _native
from tokenferry.planning import detection


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    names = getattr(torch.get_device_module(device), "get_device_name", None)
    return str(names(device)) if names else device.type


def detect(device: torch.device | None) -> dict[str, Any]:
    """For ranks on devices like this one; for None, on the host's NPUs, GPUs or else CPUs."""
    device = device or next(iter(_ascend.devices()), None)
    gpus = _native.cuda_info().gpus if device is None or device.type == "cuda" else []
    if gpus or device is None or device.type == "cpu":
        return detection.detect(gpus)
    count = torch.get_device_module(device).device_count()
    found = {"name": f"{count} x {device_name(device)}", "ranks_per_host": count}
    if base := _ascend.platform(device):
        note = f"the NPUs and their hosts are joined as in platform {base}, going by their name"
        # The back end makes the two hops of a relay in turn.
        return found | {"base": base, "pipelined": False, "assumed": [note]}
    return found | detection.unknown_cards(count)
