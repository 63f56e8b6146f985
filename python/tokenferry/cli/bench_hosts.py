"""What the commands that can span hosts share."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tokenferry import _native
from tokenferry.bench.ep import RankStage
from tokenferry.cli.bench_shared import describe_hardware
from tokenferry.cli.launch import DeviceChoice, other_accelerator
from tokenferry.credentials import Credentials
from tokenferry.errors import InvalidArgument


class Algorithm(StrEnum):
    AUTO = "auto"
    DIRECT = "direct"
    RELAY = "relay"


class Backend(StrEnum):
    AUTO = "auto"
    NATIVE = "native"
    TORCH = "torch"


def _file(text: str) -> Any:
    return typer.Option(help=text, exists=True, dir_okay=False, rich_help_panel="Credentials")


RanksOption = Annotated[
    int | None, typer.Option(min=1, max=64, help="Default: torchrun's, one a GPU, or 2 on the CPU.")
]
AlgorithmOption = Annotated[Algorithm, typer.Option(help="Between hosts.")]
BackendOption = Annotated[Backend, typer.Option(help="auto is native where that can run.")]
CertificateOption = Annotated[Path | None, _file("This host's, to seal what leaves it.")]
KeyOption = Annotated[Path | None, _file("The certificate's private key.")]
AuthorityOption = Annotated[Path | None, _file("The authorities to trust.")]
AllowOption = Annotated[
    list[str] | None,
    typer.Option(help="A peer's DNS name; repeatable.", rich_help_panel="Credentials"),
]


def credentials(
    certificate: Path | None, key: Path | None, ca: Path | None, allow: list[str] | None
) -> Credentials | None:
    if certificate and key and ca and allow:
        return Credentials(certificate, key, ca, allow)
    if certificate or key or ca or allow:
        raise InvalidArgument("--certificate, --key, --ca and --allow must be given together")
    return None


def default_ranks(device: DeviceChoice, any_device: bool = False) -> int:
    if any_device and (other := other_accelerator(device)):
        return int(torch.get_device_module(other).device_count())
    return (device != DeviceChoice.CPU and len(_native.cuda_info().gpus)) or 2


@dataclass(frozen=True)
class Cluster:
    hardware: str
    """Of this host."""
    ranks: int
    hosts: list[int]
    backend: str

    @staticmethod
    def of(stage: RankStage) -> "Cluster":
        hosts = [len(members) for members in stage.hosts]
        return Cluster(
            describe_hardware(stage.device, len(stage.own_host)), sum(hosts), hosts, stage.backend
        )

    @property
    def where(self) -> str:
        spread = f" on {len(self.hosts)} hosts" * (len(self.hosts) > 1)
        return f"{self.ranks} ranks{spread}" + ", torch back end" * (self.backend == "torch")
