"""Makes text from files and models safe to print."""

import os
import re


def printable(text: str) -> str:
    """Shows control characters, so that a file or a model cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def path_text(path: os.PathLike[str]) -> str:
    return printable(os.fsencode(path).decode(errors="replace"))
