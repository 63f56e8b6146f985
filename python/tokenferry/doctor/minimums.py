"""Versions of drivers and firmware, and the least that an operator accepts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from tokenferry.errors import InvalidArgument

NAMES = ("nvidia_driver", "gpu_vbios", "gpu_firmware", "nic_firmware", "cpu_microcode", "bios")
_HEXADECIMAL = ("gpu_vbios", "cpu_microcode")


@dataclass(frozen=True)
class Component:
    name: str
    device: str | None
    version: str | None
    minimum: str | None
    passed: bool | None
    """None without a minimum. A version that is absent or cannot be read does not pass."""


def parse(settings: Sequence[str], software: Sequence[str]) -> dict[str, str]:
    """Each setting is NAME=VERSION, with a name from `NAMES` or `software`."""
    minimums = {}
    for setting in settings:
        name, _, version = (part.strip() for part in setting.partition("="))
        name = name.replace("-", "_")
        if name not in (*NAMES, *software):
            names = ", ".join((*NAMES, *software))
            raise InvalidArgument(f"--minimum must name one of {names}, got {setting!r}")
        if not re.fullmatch(_pattern(name), version):
            raise InvalidArgument(f"--minimum must be NAME=VERSION in numbers, got {setting!r}")
        if name in minimums:
            raise InvalidArgument(f"--minimum must name {name} once, got it twice")
        minimums[name] = version
    return minimums


def check(
    minimums: Mapping[str, str], software: Mapping[str, str | None], root: Path = Path("/")
) -> list[Component]:
    """All drivers and firmware that Linux shows under `root`, and whatever else has a minimum."""
    found = list(_installed(root))
    present = {name for name, _, _ in found}
    found += [(name, None, software.get(name)) for name in minimums if name not in present]
    return [
        Component(name, device, version, least, _meets(name, version, least) if least else None)
        for name, device, version in found
        for least in [minimums.get(name)]
    ]


def _installed(root: Path) -> Iterator[tuple[str, str | None, str | None]]:
    def read(path: Path, pattern: str = r"(\S.*)") -> list[str]:
        try:
            text = path.read_text(errors="replace")
        except OSError:
            return []
        return [value.strip() for value in re.findall(pattern, text, re.MULTILINE)]

    for version in read(root / "proc/driver/nvidia/version", r"^NVRM .*? (\d+\.[\d.]+)"):
        yield "nvidia_driver", None, version
    # Every GPU and adapter gets its row, so that one without a version cannot pass unseen.
    for gpu in sorted(root.glob("proc/driver/nvidia/gpus/*")):
        for name, label in (("gpu_vbios", "Video BIOS"), ("gpu_firmware", "GPU Firmware")):
            yield name, gpu.name, next(iter(read(gpu / "information", rf"^{label}:(.*)")), None)
    for adapter in sorted(root.glob("sys/class/infiniband/*")):
        yield "nic_firmware", adapter.name, next(iter(read(adapter / "fw_ver")), None)
    for version in sorted(set(read(root / "proc/cpuinfo", r"^microcode\s*:(.*)"))):
        yield "cpu_microcode", None, version
    for version in read(root / "sys/class/dmi/id/bios_version"):
        yield "bios", None, version


def _pattern(name: str) -> str:
    number = r"(?:0x)?[0-9a-fA-F]{1,16}" if name in _HEXADECIMAL else r"[0-9]{1,16}"
    return rf"{number}(?:[.-]{number})*"


def _numbers(name: str, text: str) -> list[int]:
    """Of the first dotted number in the text, or else of the first number."""
    if name in _HEXADECIMAL:  # Words such as N/A have hexadecimal digits too.
        runs = [text] if re.fullmatch(_pattern(name), text) else []
    else:
        runs = sorted(re.findall(_pattern(name), text), key=lambda run: "." not in run)
    base = 16 if name in _HEXADECIMAL else 10
    return [int(part, base) for part in re.split("[.-]", runs[0])] if runs else []


def _meets(name: str, version: str | None, minimum: str) -> bool:
    numbers = _numbers(name, version or "")
    pairs = zip_longest(numbers, _numbers(name, minimum), fillvalue=0)
    return bool(numbers) and next((have > need for have, need in pairs if have != need), True)
