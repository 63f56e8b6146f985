"""`tokenferry keygen`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from tokenferry import _native
from tokenferry._text import path_text
from tokenferry.cli import keys


def keygen(
    file: Annotated[Path, typer.Argument(help="It must not exist yet.")],
    audit_log: keys.AuditLog = None,
) -> None:
    """Write a new administrator's key file that only its owner can read."""
    _native.generate_key_file(os.fsencode(file))
    print(f"Wrote {path_text(file)}")
    with keys.audited("generate", file, audit_log):
        pass  # The log's key comes from the file, so the log cannot be opened before it exists.
