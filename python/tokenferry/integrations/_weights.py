"""Tells one folder of weights from another without reading all of it."""

import hashlib
import json
import os
import secrets
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"}
_ADAPTER_CONFIG = "adapter_config.json"
_SAMPLE_BYTES = 512
_EVEN_SAMPLES = 4096
_LARGEST_HEADER = 100_000_000  # The limit of the safetensors format.


def weight_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    return sorted(file for file in path.iterdir() if file.suffix in _WEIGHTS and file.is_file())


def fingerprint(files: Iterable[Path]) -> str:
    """The same for a copy on another machine, and different once a tensor has been trained.

    It reads a sample of every tensor in a safetensors file, and evenly spread samples of others.
    """
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb", buffering=0) as opened:
            handle = opened.fileno()
            length = os.fstat(handle).st_size
            digest.update(length.to_bytes(8, "little"))
            even = range(0, length, max(_SAMPLE_BYTES, length // _EVEN_SAMPLES))
            for offset in _tensor_middles(handle, length) or even:
                digest.update(os.pread(handle, _SAMPLE_BYTES, offset))
    return digest.hexdigest()


def cached_folder(repository: str, file: str, revision: str | None = None) -> Path | None:
    """Where the Hugging Face cache has a repository. The folder is named after the commit."""
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repository, file, revision=revision)
    except ValueError:  # Not the name of a repository.
        return None
    return Path(found).parent if isinstance(found, str) else None


def public_settings(value: Any) -> Any:
    """Leaves out where a configuration was read from, and by which release."""
    if not isinstance(value, dict):
        return value
    return {
        str(key): public_settings(inner)
        for key, inner in value.items()
        if not str(key).startswith("_") and key != "transformers_version"
    }


class Adapters:
    """Names LoRA adapters by content: a name and a path can come back with other weights."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[object, str]] = {}

    def name(self, engine_id: Hashable, location: str) -> str | None:
        """None if the adapter's files cannot be read."""
        path = Path(location).expanduser()
        try:
            folder = path if path.is_dir() else cached_folder(location, _ADAPTER_CONFIG)
            if folder is None:
                return None
            files = [folder / _ADAPTER_CONFIG, *weight_files(folder)]
            stamp = [(file, file.stat().st_mtime_ns, file.stat().st_size) for file in files]
            known = self._known.get(engine_id)
            if known is None:
                known = stamp, fingerprint(files)
            elif known[0] != stamp:
                # The workers may have the old weights or the new, so share this KV with nobody.
                known = stamp, secrets.token_hex()
        except OSError:
            return None
        self._known[engine_id] = known
        return known[1]


def _tensor_middles(handle: int, length: int) -> list[int]:
    """Empty unless the file is in safetensors format."""
    header = int.from_bytes(os.pread(handle, 8, 0), "little")
    if header > min(length, _LARGEST_HEADER):
        return []
    try:
        entries = json.loads(os.pread(handle, header, 8))
        spans = [entry["data_offsets"] for name, entry in entries.items() if name != "__metadata__"]
        return sorted(8 + header + max(a, (a + b - _SAMPLE_BYTES) // 2) for a, b in spans)
    except (ValueError, KeyError, TypeError, AttributeError):
        return []
