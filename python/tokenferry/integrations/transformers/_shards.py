"""Reads and writes parts of the tensors in a checkpoint's files.

The safetensors library maps a whole file, which counts against a process's memory limit, and it
writes a file only from tensors that one process holds whole.
"""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from tokenferry.errors import Error

_TYPES: dict[str, torch.dtype] = {**str_to_torch_dtype, "F8_E8M0": torch.float8_e8m0fnu}
TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_LONGEST_HEADER = 100_000_000  # The format's limit.


@dataclass(frozen=True)
class Stored:
    """A tensor in a safetensors file. To transformers it looks like a slice of that library's."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def get_dtype(self) -> str:
        return TYPE_NAMES[self.dtype]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def narrow(self, dim: int, start: int, length: int) -> "Stored":
        assert dim == 0
        skipped = start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, offset=self.offset + skipped, shape=(length, *self.shape[1:]))

    def __getitem__(self, index: Any) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(_bytes(tensor)) != self.nbytes:
                raise Error(f"the shard {self.path} is cut short")
        return tensor[index]

    def write(self, tensor: torch.Tensor) -> None:
        assert (tensor.dtype, tensor.shape) == (self.dtype, self.shape)
        # Not opened for reading, so that NFS sends only these bytes of a page that ranks share.
        with os.fdopen(os.open(self.path, os.O_WRONLY), "wb") as file:
            file.seek(self.offset)
            file.write(_bytes(tensor.cpu().contiguous()))


def open_shard(path: Path) -> Mapping[str, Stored | torch.Tensor]:
    """Reads no weight yet. Raises if the file is missing or incomplete."""
    try:
        if path.suffix != ".safetensors":
            return load_state_dict(str(path))  # PyTorch maps the file.
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, _LONGEST_HEADER)))
        header.pop("__metadata__", None)
        tensors, end = {}, 8 + length
        for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            first, last = (8 + length + offset for offset in entry["data_offsets"])
            tensors[key] = Stored(path, first, _TYPES[entry["dtype"]], tuple(entry["shape"]))
            if first != end or last != first + tensors[key].nbytes:
                raise ValueError(f"{key} is out of place")
            end = last
        if (size := path.stat().st_size) != end:
            raise ValueError(f"it has {size} bytes, and should have {end}")
        return tensors
    except FileNotFoundError:
        raise Error(f"the shard {path} is missing") from None
    except Exception as error:  # The parsers share no base class.
        raise Error(f"the shard {path} is cut short or damaged: {error}") from error


def lay_out(
    path: Path, tensors: Mapping[str, tuple[str, Sequence[int]]]
) -> tuple[bytes, dict[str, Stored]]:
    """The start of a file for tensors of these type names and shapes, and the place of each."""
    places, end = {}, 0
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    # The widest types go first, which aligns every tensor.
    for key in sorted(tensors, key=lambda key: (-_TYPES[tensors[key][0]].itemsize, key)):
        name, shape = tensors[key]
        places[key] = Stored(path, end, _TYPES[name], tuple(shape))
        offsets = [end, end := end + places[key].nbytes]
        header[key] = {"dtype": name, "shape": list(shape), "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = len(text).to_bytes(8, "little") + text
    return start, {key: replace(p, offset=len(start) + p.offset) for key, p in places.items()}


def _bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data
