"""The file that `doctor` leaves for a bug report."""

import getpass
import json
import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenferry._text import path_text
from tokenferry.errors import Error

DEFAULT = Path("tokenferry-doctor.json")

# Any other variable might hold a secret.
_SETTINGS = (
    "TOKENFERRY_COPY_BYTES",
    "TOKENFERRY_PEER_ACCESS",
    "TOKENFERRY_PLATFORM",
    "TOKENFERRY_THREADS",
    "TOKENFERRY_TRANSPORT",
    "HCCL_BUFFSIZE",
    "HCCL_OP_EXPANSION_MODE",
    "TASK_QUEUE_ENABLE",
)
_SECRET_NAME = re.compile("TOKEN(?!FERRY)|KEY|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_PRIVATE = {
    "<url>": r"\w+://\S+",
    "<path>": r"(?<![\w>])(?:~|\.{0,2})/[^\s'\"]+",
    "<address>": r"\b\d{1,3}(?:\.\d{1,3}){3}\b|(?<![\w:])(?:[0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}\b",
    "<hex>": r"\b[0-9a-f]{32,}\b",
}


class BugReport:
    """A failure to write the default file costs only a warning; the user did not ask for it."""

    def __init__(self, path: Path | None) -> None:
        self.path = path or DEFAULT
        self.problem: str | None = None
        self._asked = path is not None

    def write(self, report: dict[str, Any], unfinished: str | None) -> None:
        """`unfinished` is the step that comes next, which a crash or a hang would leave there."""
        shared = {name: value for name, value in report.items() if name != "warnings"}
        shared |= {
            # The details name the site's folders, servers and tenants.
            "setup": [{"subject": f["subject"], "result": f["result"]} for f in report["setup"]],
            "self_tests": [t | {"detail": scrubbed(t["detail"])} for t in report["self_tests"]],
            "benchmark_errors": [*map(scrubbed, report["benchmark_errors"])],
            "no_gpu_because": scrubbed(report["no_gpu_because"] or "") or None,
            "network": report["network"]
            | {"no_ucx_because": scrubbed(report["network"]["no_ucx_because"] or "") or None},
            "settings": {n: scrubbed(os.environ[n]) for n in _SETTINGS if n in os.environ},
            "unfinished": unfinished,
        }
        # In a shared folder, someone may have left a link under the default name.
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | (0 if self._asked else os.O_NOFOLLOW)
        try:
            with os.fdopen(os.open(self.path, flags, 0o644), "w") as file:
                file.write(json.dumps(shared, indent=2) + "\n")
        except OSError as error:
            self.problem = f"{path_text(self.path)} cannot be written: {error.strerror}"
            if self._asked:
                raise Error(f"--output {self.problem}") from None


def scrubbed(text: str) -> str:
    """Another library's message, without what could name this site or let someone in."""
    words = {v: "<secret>" for n, v in os.environ.items() if _SECRET_NAME.search(n) and len(v) > 5}
    for word, mark in sorted(words.items(), key=lambda item: -len(item[0])):
        text = text.replace(word, mark)
    for mark, pattern in _PRIVATE.items():
        text = re.sub(pattern, mark, text, flags=re.IGNORECASE)
    names = {socket.gethostname().partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    for name, mark in names.items():
        if name:
            text = re.sub(rf"\b{re.escape(name)}\b(?:\.[\w-]+)*", mark, text)
    return text
