"""Ways in which this host could give keys away."""

import os
import resource
import shlex
import stat
from collections.abc import Iterator
from pathlib import Path

from tokenferry import _native
from tokenferry._text import path_text
from tokenferry.errors import Error


def of_secret_file(path: Path) -> Iterator[str]:
    """Warns of everyone but this user and root who could read or replace the file."""
    name = path_text(path)
    try:
        status = path.stat()
        folders = {path.absolute().parent.resolve(), path.resolve().parent}  # A link has two.
        modes = {folder: folder.stat().st_mode for folder in sorted(folders)}
    except OSError as error:
        yield f"{name} cannot be checked: {error.strerror}"
        return
    if status.st_mode & 0o077:
        mode = stat.S_IMODE(status.st_mode)
        yield f"{name} is open to other users (mode {mode:03o}); run chmod 600 {shlex.quote(name)}"
    if status.st_uid not in (0, os.geteuid()):
        yield f"{name} belongs to another user ({status.st_uid})"
    for folder, mode in modes.items():
        if mode & 0o022 and not mode & stat.S_ISVTX:
            yield f"{name} can be replaced by other users, who may write to {path_text(folder)}"


def of_key_file(path: Path) -> Iterator[str]:
    yield from of_secret_file(path)
    try:
        if os.path.isfile(path):  # noqa: PTH113 - Unlike Path's, it never raises.
            _native.describe_key_file(os.fsencode(path))
    except Error as error:
        yield str(error).removeprefix("keys show: ")


def of_swap(swaps: Path = Path("/proc/swaps")) -> Iterator[str]:
    lockable = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    areas = swaps.read_bytes().splitlines()[1:] if swaps.exists() else []
    if areas and lockable != resource.RLIM_INFINITY:
        yield (
            f"swap is on and only {lockable // 1024} KiB can be locked, so keys and a CPU's pool"
            " may reach it; set ulimit -l unlimited, or turn swap off"
        )
