"""Tells one folder of weights from another without reading all of it."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"}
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
