"""Describes this host as a topology file would, and lists what it had to assume."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenferry import _native

# By GPU name. Cards that say PCIe or NVL have NVLink for pairs at most.
_SHIPPED = {"H100": "h100", "H200": "h100", "H800": "h800", "H20": "h20"}
_LAUNCH_US = 40
_MEMORY_GB_S = 12
_PCIE_GB_S = 24
_ETHERNET_GB_S = 1.25
_TCP_LATENCY_US = 200
_RDMA_LATENCY_US = 5


def unknown_cards(count: int, sysfs: Path = Path("/sys")) -> dict[str, Any]:
    """The links of a host with accelerators of which nothing else is known."""
    found = _any_host()
    found |= {"local": {"gb_s": _PCIE_GB_S}, "host_link": {"gb_s": _PCIE_GB_S}}
    found["assumed"].append(f"the devices reach each other over PCIe, at {_PCIE_GB_S} GB/s")
    _add_network(found, count, sysfs)
    return found


def _any_host() -> dict[str, Any]:
    note = f"every host is like this one, and a hop takes {_LAUNCH_US} µs"
    # The engine takes the network stage and the local stage in turn.
    return {"pipelined": False, "launch_us": _LAUNCH_US, "assumed": [note]}


def detect(gpus: Sequence[_native.GpuInfo], sysfs: Path = Path("/sys")) -> dict[str, Any]:
    found = _any_host()
    if gpus:
        _add_gpus(found, gpus, sysfs)
    else:
        found |= {"name": "CPU host", "ranks_per_host": _native.threads()}
        found["local"] = {"gb_s": _MEMORY_GB_S}
        found["assumed"].append(f"a rank for each core, copying memory at {_MEMORY_GB_S} GB/s")
    _add_network(found, len(gpus), sysfs)
    return found


def _add_gpus(found: dict[str, Any], gpus: Sequence[_native.GpuInfo], sysfs: Path) -> None:
    name = gpus[0].name
    found |= {"name": f"{len(gpus)} x {name}", "ranks_per_host": len(gpus)}
    card = sysfs / "bus/pci/devices" / gpus[0].pci_address.lower()
    # A transfer carries one bit a lane. Framing and headers take about a quarter of that.
    pcie = _number(card / "max_link_speed") * _number(card / "current_link_width") / 8 * 0.75
    if pcie:
        found["assumed"].append(f"PCIe carries {pcie:g} GB/s, three quarters of its signal rate")
    else:
        pcie = _PCIE_GB_S
        found["assumed"].append(f"PCIe carries {pcie} GB/s; its rate could not be read")
    found["host_link"] = {"gb_s": pcie}

    words = re.split(r"[\s-]+", name.upper())
    base = next((_SHIPPED[word] for word in words if word in _SHIPPED), None)
    peers = all(len(gpu.peers) == len(gpus) - 1 for gpu in gpus)
    if base and peers and not {"PCIE", "NVL"} & set(words):
        found["base"] = base
        found["assumed"].append(f"the GPUs are joined as in platform {base}, going by their name")
    else:
        found["local"] = {"gb_s": pcie, "staged": not peers}
        path = "reach each other over PCIe" if peers else "have no peer access, and use host memory"
        found["assumed"].append(f"the GPUs {path}")


def _add_network(found: dict[str, Any], gpus: int, sysfs: Path) -> None:
    ports = [
        rate
        for port in sysfs.glob("class/infiniband/*/ports/*")
        if "ACTIVE" in kernel_text(port / "state") and (rate := _number(port / "rate") / 8)
    ]
    if gpus and ports:
        # Slower ports beside the fastest are for storage and management.
        rate, count = max(ports), ports.count(max(ports))
        link = {"gb_s": rate, "latency_us": _RDMA_LATENCY_US, "shared_by": -(-gpus // count)}
        note = f"the GPUs share {count} RDMA ports of {rate:g} GB/s evenly"
    else:
        # Bridges and veth pairs claim a speed whatever lies behind them, so hardware comes first.
        cards = [
            ((card / "device").exists(), rate, card.name)
            for card in sysfs.glob("class/net/*")
            if kernel_text(card / "operstate") == "up" and (rate := _number(card / "speed") / 8000)
        ]
        _, rate, name = max(cards, default=(False, _ETHERNET_GB_S, ""))
        link = {"gb_s": rate, "latency_us": _TCP_LATENCY_US, "shared_by": 0, "staged": gpus > 0}
        which = name or "one interface (none states its speed)"
        note = f"a host's ranks share {which} at {rate * 8:g} Gbit/s"
    found["network"] = link | {"efficiency": 0.9}
    found["assumed"].append(
        f"{note}, reach 90% of that, and are {link['latency_us']} µs from other hosts"
    )


def kernel_text(path: Path) -> str:
    """The text of a file in /sys or /proc, or "" if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:  # Virtual devices have the file, and refuse to be read.
        return ""


def _number(path: Path) -> float:
    """The number that a file starts with; 0 where it is missing, negative or "Unknown"."""
    found = re.match(r"\d+(\.\d+)?", kernel_text(path))
    return float(found[0]) if found else 0
