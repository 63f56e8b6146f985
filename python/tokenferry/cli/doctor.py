"""`tokenferry doctor`."""

from dataclasses import asdict
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tokenferry import _native
from tokenferry._backends import fallback_warning
from tokenferry._text import path_text, printable
from tokenferry.cli import launch, output
from tokenferry.cli.bench_hosts import default_ranks
from tokenferry.doctor import bug_report, examination, exposure, inventory, minimums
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
    file: Annotated[
        Path | None,
        typer.Option(
            "--output",
            dir_okay=False,
            help=f"The file for a bug report. Default: {bug_report.DEFAULT}.",
        ),
    ] = None,
    benchmark: Annotated[bool, typer.Option(help="Time each back end for a moment.")] = True,
    json: output.JsonFlag = False,
) -> None:
    """Show devices, links, versions and limits, test and time each back end that is present, and
    write a file for a bug report."""
    cuda = _native.cuda_info()
    versions = inventory.versions(cuda)
    components = minimums.check(minimums.parse(minimum or [], list(versions)), versions)
    report: dict[str, Any] = {
        "versions": versions,
        "components": [asdict(component) for component in components],
        "host": inventory.host(),
        "gpus": [inventory.gpu(gpu) for gpu in cuda.gpus],
        "no_gpu_because": cuda.problem or None,
        "accelerator": inventory.accelerator(launch.other_accelerator(launch.DeviceChoice.AUTO)),
        "ranks": None,
        "self_tests": [],
        "benchmarks": [],
        "benchmark_errors": [],
    }
    saved = bug_report.BugReport(file)
    # A rank for each device, and two at least, so that the tests cross process bounds and links.
    count = max(2, default_ranks(launch.DeviceChoice.AUTO, any_device=True))
    with (
        launch.ranks(None, count, launch.DeviceChoice.AUTO, any_device=True) as rank,
        output.progress(rank.index == 0) as show,
    ):

        def step(name: str | None, shown: bool = True) -> None:
            if rank.index == 0:
                saved.write(report, name)
            if name and shown:
                show(name)

        report["ranks"] = rank.count
        step("Starting", shown=False)
        if not saved.problem:
            show(f"Writing {path_text(saved.path)}, which also tells of a crash")
        for device in dict.fromkeys([torch.device("cpu"), rank.device]):
            examination.examine(device, report, step, benchmark)
        step(None)
    if rank.index > 0:
        return
    report["warnings"] = [
        *(warning for path in key_file or [] for warning in exposure.of_key_file(path)),
        *(warning for path in tls_key or [] for warning in exposure.of_secret_file(path)),
        *exposure.of_swap(),
        *filter(None, [saved.problem, fallback_warning(rank.device)]),
    ]
    if cuda.gpus and not torch.cuda.is_available():
        report["warnings"].append("PyTorch sees no GPU, so none was tested; is it a CPU build?")
    if json:
        output.print_json(report)
    else:
        _print(report)
        if not saved.problem:
            print(f"For a bug report, attach {path_text(saved.path)}")
    failed = [
        f"the {test['part']} test of the {test['backend']} back end on {test['device']}"
        for test in report["self_tests"]
        if not test["passed"]
    ]
    failed += ["the benchmark" for _ in report["benchmark_errors"]]
    failed += [f"the minimum for {one.name}" for one in components if one.passed is False]
    if failed:
        raise Error(f"doctor: this host fails {', '.join(dict.fromkeys(failed))}")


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
    if report["accelerator"]:
        output.print_table("Accelerator", None, rows(report["accelerator"], "not known"))
    elif report["no_gpu_because"]:
        print(f"No GPU: {report['no_gpu_because']}\n")
    output.print_table(
        "Self-tests",
        ("Device", "Back end", "Case", "Result", "Detail"),
        [
            (
                test["device"],
                test["backend"],
                f"{test['part']}: {test['case']}",
                "passed" if test["passed"] else "FAILED",
                test["detail"],
            )
            for test in report["self_tests"]
        ],
    )
    for (device, case), timed in groupby(report["benchmarks"], itemgetter("device", "case")):
        times = [(row["candidate"], output.duration(row["seconds"])) for row in timed]
        output.print_table(f"{device}: {case}", None, times)
    for error in report["benchmark_errors"]:
        print("The benchmark FAILED:", printable(error))
    for warning in report["warnings"]:
        print("Warning:", printable(" ".join(warning.splitlines())))
