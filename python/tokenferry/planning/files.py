"""Reads the small text files that people write for the planner."""

from pathlib import Path

from tokenferry.errors import InvalidArgument


def read_text(operation: str, path: Path, limit_kib: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit_kib * 1024 + 1)
    except OSError as error:
        raise InvalidArgument(f"{operation}: cannot be read: {error.strerror}") from None
    if len(data) > limit_kib * 1024:
        raise InvalidArgument(f"{operation}: must be at most {limit_kib} KiB, and is larger")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InvalidArgument(f"{operation}: is not UTF-8 text; save it as UTF-8")
    return text


def shown(value: object) -> str:
    """A value from a file, short enough for a one-line message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
