"""Makes `import deep_ep` find this package."""

import os
import sys
from pathlib import Path

from tokenferry.errors import Error

# A folder, because an entry in `sys.modules` would not reach workers that are started afresh.
FOLDER = Path(__file__).resolve().parent / "_alias"


def install() -> None:
    """Makes `import deep_ep` resolve to tokenferry, here and in the processes started from here.

    Call it before importing the framework. It puts one folder first in `sys.path` and `PYTHONPATH`,
    so it also hides an installed DeepEP. A second call changes nothing.
    """
    loaded = sys.modules.get("deep_ep")
    origin = getattr(loaded, "__file__", None)
    if loaded is not None and not (origin and Path(origin).resolve().is_relative_to(FOLDER)):
        raise Error(f"install: must come before deep_ep is imported, but found {loaded!r}")
    sys.path[:] = _led_by_folder(sys.path)
    inherited = os.environ.get("PYTHONPATH")
    entries = inherited.split(os.pathsep) if inherited else []
    os.environ["PYTHONPATH"] = os.pathsep.join(_led_by_folder(entries))


def _led_by_folder(entries: list[str]) -> list[str]:
    return [str(FOLDER), *(entry for entry in entries if entry != str(FOLDER))]
