"""Reads and writes parts of the tensors in a checkpoint's files.

The safetensors library maps a whole file, which counts against a process's memory limit, and it
writes a file only from tensors that one process holds whole.
"""

import ctypes
import json
import math
import mmap
import os
import weakref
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

# Python's own mmap keeps a descriptor open for each mapping, and a model has thousands of tensors.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


@dataclass(frozen=True)
class Stored:
    """A tensor in a safetensors file. To transformers it looks like a slice of that library's."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    mapped: bool = False
    """A read maps the tensor copy-on-write, so that the ranks of a host share its pages."""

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
        if self.mapped and self.nbytes and self.offset % self.dtype.itemsize == 0:
            return self._map()[index]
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

    def _map(self) -> torch.Tensor:
        lead = self.offset % mmap.PAGESIZE
        length, access = lead + self.nbytes, mmap.PROT_READ | mmap.PROT_WRITE
        with self.path.open("rb") as file:
            if os.fstat(file.fileno()).st_size < self.offset + self.nbytes:
                raise Error(f"the shard {self.path} is cut short")
            start = self.offset - lead
            address = _libc.mmap(None, length, access, mmap.MAP_PRIVATE, file.fileno(), start)
        if address == -1:
            raise Error(f"cannot map the shard {self.path}: {os.strerror(ctypes.get_errno())}")
        memory = (ctypes.c_char * self.nbytes).from_address(address + lead)
        weakref.finalize(memory, _libc.munmap, address, length).atexit = False
        return torch.frombuffer(memory, dtype=self.dtype).view(self.shape)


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
