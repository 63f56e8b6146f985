"""`tokenferry doctor`."""

import os
from collections.abc import Callable
from contextlib import ExitStack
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
from tokenferry.doctor import (
    bug_report,
    configuration,
    examination,
    exposure,
    frameworks,
    inventory,
    minimums,
    tiers,
)
from tokenferry.errors import Error


def doctor(
    config: Annotated[
        str | None,
        typer.Option(
            metavar="JSON|FILE",
            help="Try vLLM's --kv-transfer-config or SGLang's linker config, and what it names.",
        ),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="No self-tests, benchmark or import of a framework.")
    ] = False,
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
    """Check the frameworks and a connector's set-up, show devices, versions and limits, test and
    time each back end that is present, and write a file for a bug report."""
    # In a server's environment, the trials would replace its trace and compete for its audit log.
    for name in ("TRACE", "AUDIT_LOG", "METRICS_PORT"):
        os.environ.pop(f"TOKENFERRY_{name}", None)
    cuda = _native.cuda_info()
    versions = inventory.versions(cuda)
    components = minimums.check(minimums.parse(minimum or [], list(versions)), versions)
    report: dict[str, Any] = {
        "versions": versions,
        "components": [asdict(component) for component in components],
        "host": inventory.host(),
        "network": inventory.network(),
        "gpus": [inventory.gpu(gpu) for gpu in cuda.gpus],
        "no_gpu_because": cuda.problem or None,
        "accelerator": inventory.accelerator(launch.other_accelerator(launch.DeviceChoice.AUTO)),
        "setup": [],
        "ranks": None,
        "self_tests": [],
        "benchmarks": [],
        "benchmark_errors": [],
    }
    saved = bug_report.BugReport(file)
    if quick:
        device = launch.other_accelerator(launch.DeviceChoice.AUTO) or torch.device(
            "cuda" if torch.cuda.is_available() else "cpu"
        )
        _check_setup(report, None if config is None else configuration.read(config), None)
        saved.write(report, None)
    else:
        rank = _examine(report, saved, config, benchmark)
        if rank.index > 0:
            return
        device = rank.device
    report["warnings"] = [
        *(warning for path in key_file or [] for warning in exposure.of_key_file(path)),
        *(warning for path in tls_key or [] for warning in exposure.of_secret_file(path)),
        *exposure.of_swap(),
        *filter(None, [saved.problem, fallback_warning(device)]),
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
    failed += [f"the check of {f['subject']}" for f in report["setup"] if f["result"] == "failed"]
    failed += ["the benchmark" for _ in report["benchmark_errors"]]
    failed += [f"the minimum for {one.name}" for one in components if one.passed is False]
    if failed:
        raise Error(f"doctor: this host fails {', '.join(dict.fromkeys(failed))}")


def _examine(
    report: dict[str, Any], saved: bug_report.BugReport, config: str | None, benchmark: bool
) -> launch.Rank:
    # A rank for each device, and two at least, so that the tests cross process bounds and links.
    count = max(2, default_ranks(launch.DeviceChoice.AUTO, any_device=True))
    with ExitStack() as stack:
        with launch.ranks(None, count, launch.DeviceChoice.AUTO, any_device=True) as rank:
            show = stack.enter_context(output.progress(rank.index == 0))

            def step(name: str | None, shown: bool = True) -> None:
                if rank.index == 0:
                    saved.write(report, name)
                if name and shown:
                    show(name)

            # One rank reads it, since it may be a pipe.
            given = configuration.read(config) if config is not None and rank.index == 0 else None
            report["ranks"] = rank.count
            step("Starting", shown=False)
            if not saved.problem:
                show(f"Writing {path_text(saved.path)}, which also tells of a crash")
            for device in dict.fromkeys([torch.device("cpu"), rank.device]):
                examination.examine(device, report, step, benchmark)
        if rank.index == 0:  # Once the ranks have parted, so that none waits for an import.
            _check_setup(report, given, step)
        step(None)
    return rank


def _check_setup(
    report: dict[str, Any], given: dict[str, Any] | None, step: Callable[[str], None] | None
) -> None:
    found = configuration.Configuration() if given is None else configuration.check(given)
    findings = [*frameworks.check(report["versions"], found.engine, given, step), *found.findings]
    for options in found.stores:
        findings += tiers.check(options)
    report["setup"] = [asdict(finding) for finding in findings]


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
    known = {name: value for name, value in report["network"].items() if value is not None}
    output.print_table("Between hosts", None, rows(known, ""))
    for index, gpu in enumerate(report["gpus"]):
        output.print_table(f"cuda:{index}", None, rows(gpu, "not known"))
    if report["accelerator"]:
        output.print_table("Accelerator", None, rows(report["accelerator"], "not known"))
    elif report["no_gpu_because"]:
        print(f"No GPU: {report['no_gpu_because']}\n")
    if report["self_tests"]:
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
    findings = [
        (found["subject"], found["result"].replace("failed", "FAILED"), found["detail"])
        for found in report["setup"]
    ]
    output.print_table("Set-up", ("Check", "Result", "Detail"), findings)
    for error in report["benchmark_errors"]:
        print("The benchmark FAILED:", printable(error))
    for warning in report["warnings"]:
        print("Warning:", printable(" ".join(warning.splitlines())))
