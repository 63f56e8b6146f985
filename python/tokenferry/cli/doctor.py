"""`tokenferry doctor`."""

import platform
import resource
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tokenferry import _native
from tokenferry.cli import exposure, launch, minimums, output, self_test
from tokenferry.errors import Error


def doctor(
    minimum: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VERSION",
            envvar="TOKENFERRY_MINIMUMS",
            help=f"Fail below this version of {', '.join(minimums.NAMES)}, or any under Versions.",
        ),
    ] = None,
    key_file: Annotated[
        list[Path] | None,
        typer.Option(
            envvar="TOKENFERRY_KEY_FILE",
            readable=False,
            help="Warn if others can read or replace this key file.",
        ),
    ] = None,
    tls_key: Annotated[
        list[Path] | None,
        typer.Option(readable=False, help="The same for a certificate's private key."),
    ] = None,
    json: output.JsonFlag = False,
) -> None:
    """Show devices, links, versions and limits, and test each back end that is present."""
    cuda = _native.cuda_info()
    versions = _versions(cuda)
    components = minimums.check(minimums.parse(minimum or [], list(versions)), versions)
    tests = []
    # A rank for each GPU, and two at least, so that the tests cross real process bounds and links.
    with (
        launch.ranks(None, max(2, len(cuda.gpus)), launch.DeviceChoice.CPU) as rank,
        output.progress(rank.index == 0) as step,
    ):
        for device in ["cpu", f"cuda:{rank.index % len(cuda.gpus)}"] if cuda.gpus else ["cpu"]:
            step(f"Testing {torch.device(device).type} on {rank.count} ranks")
            tests += self_test.run(device, rank.count)
    if rank.index > 0:
        return
    report: dict[str, Any] = {
        "versions": versions,
        "components": [asdict(component) for component in components],
        "host": _host(),
        "gpus": [_gpu(gpu) for gpu in cuda.gpus],
        "no_gpu_because": cuda.problem or None,
        "self_tests": tests,
        "warnings": [
            *(warning for path in key_file or [] for warning in exposure.of_key_file(path)),
            *(warning for path in tls_key or [] for warning in exposure.of_secret_file(path)),
            *exposure.of_swap(),
        ],
    }
    if json:
        output.print_json(report)
    else:
        _print(report)
    failed = [f"the {test['backend']} {test['part']} test" for test in tests if not test["passed"]]
    failed += [f"the minimum for {one.name}" for one in components if one.passed is False]
    if failed:
        raise Error(f"doctor: this host fails {', '.join(dict.fromkeys(failed))}")


def _versions(cuda: _native.CudaInfo) -> dict[str, str | None]:
    def dotted(number: int) -> str | None:
        return f"{number // 1000}.{number % 1000 // 10}" if number else None

    return {
        "tokenferry": _native.version(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": next(
            (d.version for d in metadata.distributions(name="transformers")), None
        ),
        "openssl": _native.openssl_version(),
        "cuda_runtime": dotted(cuda.runtime_version),
        "cuda_driver": dotted(cuda.driver_version),
        "linux": platform.release(),
    }


def _host() -> dict[str, Any]:
    lockable = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return {
        "vectors": _native.vector_set(),
        "threads": _native.threads(),
        "numa_nodes": len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))) or 1,
        "huge_pages": _read("/sys/kernel/mm/transparent_hugepage/enabled"),
        "available_bytes": _native.available_host_bytes(),
        "lockable_bytes": None if lockable == resource.RLIM_INFINITY else lockable,
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    }


def _gpu(gpu: _native.GpuInfo) -> dict[str, Any]:
    folder = f"/sys/bus/pci/devices/{gpu.pci_address}"
    speed, width = _read(f"{folder}/max_link_speed"), _read(f"{folder}/current_link_width")
    return {
        "name": gpu.name,
        "capability": f"{gpu.major}.{gpu.minor}",
        "memory_bytes": gpu.memory_bytes,
        "numa_node": gpu.numa_node if gpu.numa_node >= 0 else None,
        "host_link": f"{speed} x{width}" if speed else None,
        "peers": gpu.peers,
    }


def _read(path: str) -> str | None:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return None


def _print(report: dict[str, Any]) -> None:
    def rows(values: dict[str, Any], absent: str) -> list[tuple[str, str]]:
        return [
            (
                name.removesuffix("_bytes").replace("_", " ")
                + " memory" * name.endswith("le_bytes"),
                absent
                if value is None
                else output.amount(value)
                if "_bytes" in name
                else str(value),
            )
            for name, value in values.items()
        ]

    output.print_table("Versions", None, rows(report["versions"], "none"))
    if report["components"]:
        output.print_table(
            "Drivers, firmware and minimums",
            ("Name", "Device", "Version", "Minimum", "Result"),
            [
                (
                    component["name"],
                    component["device"] or "",
                    component["version"] or "not found",
                    component["minimum"] or "",
                    {None: "", True: "passed", False: "FAILED"}[component["passed"]],
                )
                for component in report["components"]
            ],
        )
    output.print_table("Host", None, rows(report["host"], "no limit or not known"))
    for index, gpu in enumerate(report["gpus"]):
        output.print_table(f"cuda:{index}", None, rows(gpu, "not known"))
    if report["no_gpu_because"]:
        print(f"No GPU: {report['no_gpu_because']}\n")
    output.print_table(
        "Self-tests",
        ("Back end", "Part", "Result", "Detail"),
        [
            (
                test["backend"],
                test["part"],
                "passed" if test["passed"] else "FAILED",
                test["detail"],
            )
            for test in report["self_tests"]
        ],
    )
    for warning in report["warnings"]:
        print("Warning:", output.printable(" ".join(warning.splitlines())))
