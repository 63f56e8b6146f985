"""The one line with which a command fails."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from tokenferry._text import printable

LAUNCH_FOLDER = "_TOKENFERRY_LAUNCH_FOLDER"
"""The environment variable that tells a rank the folder of the command that started it."""


def report_failure(message: str) -> None:
    """Prints one line. Of ranks started here, the first to fail leaves it for their parent."""
    line = "tokenferry: " + printable(" ".join(message.split()))
    if LAUNCH_FOLDER not in os.environ:
        print(line, file=sys.stderr)
        return
    path = Path(os.environ[LAUNCH_FOLDER]) / "failure"
    with suppress(FileExistsError), path.open("x") as file:
        file.write(line)
