"""`tokenferry keygen`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from tokenferry import _native
from tokenferry.cli import output


def keygen(file: Annotated[Path, typer.Argument(help="It must not exist yet.")]) -> None:
    """Write a new key file that only its owner can read."""
    _native.generate_key_file(os.fsencode(file))
    print(f"Wrote {output.printable(os.fsencode(file).decode(errors='replace'))}")
