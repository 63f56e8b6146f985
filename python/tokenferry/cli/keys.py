"""`tokenferry keys`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import tokenferry
from tokenferry import _native
from tokenferry._text import path_text
from tokenferry.cli import output
from tokenferry.errors import AccessDenied, Error, InvalidArgument

app = typer.Typer(help="Issue, rotate and revoke keys.")

_Administrator = Annotated[Path, typer.Argument(help="The key file that keygen wrote.")]
_Tenants = Annotated[
    list[str] | None, typer.Option("--tenant", help="A tenant's exact name. Repeat it for more.")
]
AuditLog = Annotated[Path | None, typer.Option(help="Record the event in this audit log.")]


@app.command()
def issue(
    administrator: _Administrator,
    file: Annotated[Path, typer.Argument(help="New, or issued before for the same role.")],
    tenants: _Tenants = None,
    auditor: Annotated[bool, typer.Option("--auditor", help="Opens no KV.")] = False,
    audit_log: AuditLog = None,
) -> None:
    """Write a key file for a worker that serves the named tenants, or for an auditor."""
    if bool(tenants) == auditor:
        raise InvalidArgument("keys issue: give either --tenant or --auditor")
    with audited("issue auditor" if auditor else "issue worker", administrator, audit_log, tenants):
        _native.issue_key_file(os.fsencode(administrator), os.fsencode(file), tenants or None)
    role = "an auditor" if auditor else f"a worker of {_quoted(tenants or [])}"
    print(f"Wrote {path_text(file)} for {role}")


@app.command()
def rotate(
    administrator: _Administrator, tenants: _Tenants = None, audit_log: AuditLog = None
) -> None:
    """Add a sealing key for the named tenants, or for all. What is stored stays readable."""
    with audited("rotate", administrator, audit_log, tenants):
        _native.rotate_keys(os.fsencode(administrator), tenants or None)
    _changed("Rotated the keys of", tenants)


@app.command()
def replace(
    administrator: _Administrator,
    tenants: _Tenants = None,
    everyone: Annotated[bool, typer.Option("--all", help="All that are not revoked.")] = False,
    audit_log: AuditLog = None,
) -> None:
    """Give tenants fresh keys in place of all they had. What they have stored is lost."""
    if bool(tenants) == everyone:
        raise InvalidArgument("keys replace: give either --tenant or --all")
    with audited("replace", administrator, audit_log, tenants):
        _native.replace_keys(os.fsencode(administrator), tenants or None)
    _changed("Replaced the keys of", tenants)


@app.command()
def revoke(
    administrator: _Administrator, tenants: _Tenants = None, audit_log: AuditLog = None
) -> None:
    """Remove the named tenants' keys, and deny them new ones."""
    if not tenants:
        raise InvalidArgument("keys revoke: give --tenant")
    listed = {one.name for one in _native.describe_key_file(os.fsencode(administrator)).tenants}
    with audited("revoke", administrator, audit_log, tenants):
        _native.revoke_tenants(os.fsencode(administrator), tenants)
    _changed("Revoked", tenants)
    if None in listed and (derived := [t for t in tenants if os.fsencode(t) not in listed]):
        print(
            f"The keys of {_quoted(derived)} can still be derived from this file, by whoever"
            " edits it, until: tokenferry keys replace --all"
        )


@app.command()
def show(
    file: Annotated[Path, typer.Argument(help="A key file of any role.")],
    json: output.JsonFlag = False,
) -> None:
    """Show a key file's role, tenants and key ids, and no secret."""
    summary = _native.describe_key_file(os.fsencode(file))
    facts = {"role": summary.role.name, "ring": summary.ring, "generation": summary.generation}
    tenants: list[dict[str, Any]] = [
        {"name": None if one.name is None else _name(one.name), "key_ids": one.key_ids}
        for one in summary.tenants
    ]
    revoked = [_name(name) for name in summary.revoked]
    if json:
        output.print_json(facts | {"tenants": tenants, "revoked": revoked})
        return
    output.print_table(path_text(file), None, [(k, str(v)) for k, v in facts.items()])
    rows = [
        (
            "any other" if tenant["name"] is None else _quoted([tenant["name"]]),
            ", ".join(map(str, tenant["key_ids"])),
        )
        for tenant in tenants
    ] + [(_quoted([name]), "revoked") for name in revoked]
    if rows:
        output.print_table("Tenants", ("Name", "Sealing keys"), rows)


@contextmanager
def audited(
    action: str, key_file: Path, log: Path | None, tenants: Sequence[str] | None = None
) -> Iterator[None]:
    """Opens the log first, so that nothing changes if it cannot be written."""
    try:
        names = [tenant.encode() for tenant in tenants or ()]
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"--tenant must be valid text, got {error.object!r}") from None
    if log is None:
        yield
        return
    with tokenferry.observe(audit_log=log, key_file=key_file) as observer:
        try:
            yield
        except AccessDenied:
            _native.audit_key_event(f"{action} denied", names)
            raise
        _native.audit_key_event(action, names)
        try:
            observer.close()
        except Error as error:
            raise Error(f"{action}: it is done, but is not in the log: {error}") from error


def _name(encoded: bytes) -> str:
    return encoded.decode(errors="backslashreplace")


def _quoted(tenants: Sequence[str]) -> str:
    """On one line, and so that no name can pass for two or hide a character."""
    return ", ".join(map(repr, tenants))


def _changed(verb: str, tenants: Sequence[str] | None) -> None:
    print(f"{verb} {_quoted(tenants) if tenants else 'all tenants'}.")
    print(
        "Issue the workers' files again and reset or restart their stores: until then they"
        " use the old keys."
    )
