"""The file in which `tokenferry tune` keeps its winners. docs/reference/formats.md describes it."""

import fcntl
import json
import os
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

from tokenferry.errors import Error, InvalidArgument
from tokenferry.planning.choices import Choice, Setting
from tokenferry.planning.files import as_whole, read_text, shown

_VERSION = 1


def path() -> Path:
    if given := os.environ.get("TOKENFERRY_TUNING"):
        return Path(given)
    # Unlike `Path.home`, this does not raise for a user who has no home, as in some containers.
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "tokenferry", "tuning.json")


def find(setting: Setting) -> list[Choice] | None:
    entry = _entry(setting)
    return [Choice(**choice) for choice in entry["choices"]] if entry else None


def find_offload(setting: Setting) -> bool | None:
    """Whether the CCU won, if it was measured."""
    offload: bool | None = _entry(setting).get("offload")
    return offload


def _entry(setting: Setting) -> dict[str, Any]:
    return next((entry for entry in _read(path()) if entry["setting"] == asdict(setting)), {})


def keep(setting: Setting, choices: list[Choice], offload: bool | None = None) -> None:
    """Replaces the entry for `setting`. A reader sees the old file or the new one."""
    target = Path(os.path.realpath(path()))
    draft = target.with_name(f"{target.name}.new")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Hosts may share the folder, and two shapes may be tuned at once.
        with target.with_name(f"{target.name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            entries = [entry for entry in _read(target) if entry["setting"] != asdict(setting)]
            entries.append({"setting": asdict(setting), "choices": [c._asdict() for c in choices]})
            if offload is not None:
                entries[-1]["offload"] = offload
            with draft.open("w") as file:
                print(json.dumps({"version": _VERSION, "entries": entries}, indent=2), file=file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise Error(f"{_name(target)}: cannot be written: {error.strerror}") from None


def _name(file: Path) -> str:
    return f"tuning file {os.fsencode(file).decode(errors='replace')}"


def _read(file: Path) -> list[dict[str, Any]]:
    def damaged(cause: str) -> InvalidArgument:
        return InvalidArgument(f"{_name(file)}: {cause}; delete it, and run `tokenferry tune`")

    # Unlike `Path.exists`, this does not raise for a home that the user may not enter.
    if not os.path.exists(file):  # noqa: PTH110
        return []
    text = read_text(_name(file), file, limit_kib=4096)
    try:
        content = json.loads(text, parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise damaged(f"is not valid JSON: {error}") from None
    version = content.get("version") if isinstance(content, dict) else None
    if version != _VERSION:
        raise damaged(f"must have version {_VERSION}, got {shown(version)}")
    entries = content.get("entries")
    if not isinstance(entries, list):
        raise damaged(f"entries must be a list, got {shown(entries)}")
    for number, entry in enumerate(entries, start=1):
        if not _is_entry(entry):
            raise damaged(
                f"entry {number} must have a setting, and choices by rising tokens from 0"
            )
        if not isinstance(entry.get("offload", False), bool):
            raise damaged(f"offload in entry {number} must be true or false")
    return entries


def _number(text: str) -> float:
    whole = as_whole(float(text))
    return float(text) if whole is None else whole


def _is_entry(entry: object) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("setting"), dict):
        return False
    choices = entry.get("choices")
    if not isinstance(choices, list) or not choices or not all(map(_is_choice, choices)):
        return False
    starts = [choice["tokens"] for choice in choices]
    return starts[0] == 0 and all(a < b < 2**63 for a, b in pairwise(starts))


def _is_choice(choice: object) -> bool:
    kinds = {"tokens": int, "relay": bool, "pack": bool}
    return isinstance(choice, dict) and {key: type(v) for key, v in choice.items()} == kinds
