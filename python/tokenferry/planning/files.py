"""Opens and reads the files that users hand to the commands."""

import io
import os
import select
from pathlib import Path

from tokenferry.errors import InvalidArgument

_WRITER_PATIENCE_MS = 2000


def open_file(path: Path) -> io.BufferedReader:
    """It may be a pipe. A named one that has no writer after a short wait reads as empty."""
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    readable = select.poll()
    readable.register(file, select.POLLIN)
    readable.poll(_WRITER_PATIENCE_MS)
    os.set_blocking(file.fileno(), True)
    return file


def decoded(data: bytes) -> str:
    try:
        if b"\0" not in data:
            return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        pass
    raise ValueError("is not UTF-8 text; save it as UTF-8")


def read_text(operation: str, path: Path, limit_kib: int) -> str:
    try:
        with open_file(path) as file:
            data = file.read(limit_kib * 1024 + 1)
        if len(data) > limit_kib * 1024:
            raise ValueError(f"must be at most {limit_kib} KiB, and is larger")
        return decoded(data)
    except OSError as error:
        raise InvalidArgument(f"{operation}: cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise InvalidArgument(f"{operation}: {error}") from None


def as_whole(value: object) -> int | None:
    """12 for 12 or 12.0. A float from 2**53 up may have lost digits, so it gives None."""
    if type(value) is float and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value if type(value) is int else None


def shown(value: object) -> str:
    """A value from a file, short enough for a one-line message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
