"""`tokenferry certs`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from tokenferry import _native
from tokenferry._text import path_text


def certs(
    folder: Annotated[Path, typer.Argument(help="It is made if it is missing.")],
    names: Annotated[list[str], typer.Argument(help="A DNS name for each host or rank.")],
) -> None:
    """Write a new certificate authority, and a certificate and key for each name, for a trial."""
    _native.generate_certificates(os.fsencode(folder), [os.fsencode(name) for name in names])
    for name in ["ca", *names]:
        stem = path_text(folder / name)
        print(f"Wrote {stem}.pem and {stem}.key")
