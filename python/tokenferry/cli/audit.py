"""`tokenferry audit`."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tokenferry import _native
from tokenferry._text import printable
from tokenferry.cli import output

app = typer.Typer(help="Check an audit log, and read its pseudonyms.")

_KeyFile = Annotated[Path, typer.Option(help="Any key file of the ring, such as an auditor's.")]


class Tolerable(StrEnum):
    UNCLOSED = "unclosed"
    PRUNED = "pruned"
    GAP = "gap"


@app.command()
def verify(
    log: Annotated[Path, typer.Argument(help="LOG.1, LOG.2 and so on are read before it.")],
    key_file: _KeyFile,
    allow: Annotated[
        list[Tolerable] | None,
        typer.Option(help="Report this, but do not fail for it. It may be given again."),
    ] = None,
    json: output.JsonFlag = False,
) -> None:
    """Find lines that were edited, removed or reordered, and runs without their closing entry."""
    with output.progress() as step:
        step("Checking the chain")
        verdict = _native.verify_audit(os.fsencode(log), os.fsencode(key_file))
    findings = [
        {
            "kind": f.kind,
            "file": f.file.decode(errors="replace"),
            "line": f.line,
            "message": f.message,
        }
        for f in verdict.findings
    ]
    sound = all(finding["kind"] in (allow or []) for finding in findings)
    if json:
        counts = {"files": verdict.files, "entries": verdict.entries, "last": verdict.last}
        output.print_json({"sound": sound, **counts, "findings": findings})
    else:
        for finding in findings:
            print(printable("{file}:{line}: {kind}: {message}".format_map(finding)))
        print(
            f"{'Sound' if sound else 'NOT sound'}. True entries: {verdict.entries:,};"
            f" files: {verdict.files}; the last number: {verdict.last}"
        )
    if not sound:
        raise typer.Exit(1)


@app.command()
def pseudonym(tenant: str, key_file: _KeyFile) -> None:
    """Print the name under which the log knows a tenant."""
    print(_native.audit_pseudonym(os.fsencode(tenant), os.fsencode(key_file)))
