"""Counts in JSON or in a file of `torch.save`: plain arrays, and the dumps of SGLang and vLLM."""

import pickletools
import re
import zipfile
import zlib
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tokenferry.planning import json_records
from tokenferry.planning.files import shown
from tokenferry.planning.placement import Counts, check_size

_TORCH_MIB = 512
_MOST_ELEMENTS = 2**27
_MOST_PICKLE_BYTES = 1 << 20
_MOST_RECORDS = 100_000
_TENSOR_PARTS = re.compile(
    r"torch\._utils _rebuild_tensor_v2|torch [A-Za-z0-9]+Storage|collections OrderedDict"
)
# vLLM counts by physical slot, and its map gives each slot's expert.
_SLOT_LOADS = ("expert_load", "expert_load_window", "expert_load_pass")
_SLOT_MAPS = ("p2l_map", "physical_to_logical_map")


def from_json(data: bytes) -> Counts:
    """One list; or objects, each a dump, which are added up."""
    rows: list[Any] = []
    total, list_at = None, None
    for count, record in enumerate(json_records.records(data), start=1):
        value = record.value
        try:
            if count > _MOST_RECORDS:
                raise ValueError(f"a file of counts may have {_MOST_RECORDS:,} items or lines")
            if not isinstance(value, dict) and list_at not in (None, record.offset):
                raise ValueError("is a second list; put the layers' lists into one list")
            if isinstance(value, dict):
                # vLLM's file starts with a record that describes the model.
                if value.get("record_type", "eplb_load_stats") == "eplb_load_stats":
                    total = _added(total, _of_dump(value))
            elif isinstance(value, list):
                rows.append(_array("the counts", value))
            elif type(value) in (int, float) and record.item:
                rows.append(value)
            else:
                raise ValueError(
                    f"the count of expert {len(rows)} must be a number, got {shown(value)}"
                )
        except ValueError as error:
            raise ValueError(f"{record.where('item')}: {error}") from None
        list_at = record.offset if rows else None
    if rows and total is not None:
        raise ValueError("must hold either a list of counts or dumps, and holds both")
    if total is None and not rows:
        raise ValueError("must hold a number for each expert, and holds none")
    return _listed(_over_steps(_array("the counts", rows)) if total is None else total)


def from_torch(file: IO[bytes]) -> Counts:
    _check_archive(file)
    import torch  # It takes seconds, and no other file of counts needs it.

    def plain(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.numel() > _MOST_ELEMENTS:  # A stride of 0 lets a small file claim any shape.
            raise ValueError(f"a tensor must have at most {_MOST_ELEMENTS:,} elements")
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)

    try:
        file.seek(0)
        content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise any type.
        raise ValueError(f"cannot be loaded by PyTorch: {shown(str(error))}") from None
    if not isinstance(content, dict):
        content = {"logical_count": content}
    wanted = {
        key: content[key] for key in ("logical_count", *_SLOT_LOADS, *_SLOT_MAPS) if key in content
    }
    if not all(isinstance(value, torch.Tensor) for value in wanted.values()):
        raise ValueError("must hold its counts as a tensor")
    return _listed(_of_dump(content | {key: plain(value) for key, value in wanted.items()}))


def _check_archive(file: IO[bytes]) -> None:
    """`weights_only` runs no code, but it would still build a bytearray or tensor of any size."""
    try:
        archive = zipfile.ZipFile(file)
        pickles = [entry for entry in archive.infolist() if entry.filename.lower().endswith(".pkl")]
        if sum(entry.file_size for entry in archive.infolist()) > _TORCH_MIB << 20:
            raise ValueError(f"must unpack to at most {_TORCH_MIB} MiB")
        if len(pickles) != 1:
            raise ValueError("is a zip file, but not one of torch.save; save a spreadsheet as CSV")
        if pickles[0].file_size > _MOST_PICKLE_BYTES:
            raise ValueError("has over 1 MiB of objects; in SGLang, record in the mode stat")
        with archive.open(pickles[0]) as member:
            program = member.read(_MOST_PICKLE_BYTES)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"is a damaged zip file, or a pipe: {error}") from None
    for operation, name, _ in pickletools.genops(program):
        if operation.name == "GLOBAL" and not _TENSOR_PARTS.fullmatch(str(name)):
            raise ValueError(f"must hold only tensors and plain values, got {shown(name)}")


def _of_dump(dump: dict[Any, Any]) -> NDArray[Any]:
    if "logical_count" in dump:
        return _over_steps(_array("logical_count", dump["logical_count"]))
    loads, experts = (_first(dump, keys) for keys in (_SLOT_LOADS, _SLOT_MAPS))
    if loads is None:
        if "last_physical_to_logical_map" in dump:
            raise ValueError("is SGLang's dump of single passes; record in the mode stat")
        keys = [key for key in dump if isinstance(key, str)]
        raise ValueError(
            "an object must have SGLang's logical_count or vLLM's expert_load, by layer and"
            f" expert; got the keys {shown(keys)}"
        )
    if experts is None:
        raise ValueError(f"{loads} counts by slot, so it needs {' or '.join(_SLOT_MAPS)} beside it")
    slots, ids = _over_steps(_array(loads, dump[loads])), _array(experts, dump[experts])
    if ids.shape != slots.shape:
        raise ValueError(
            f"{experts} must have the shape {list(slots.shape)} of {loads}, got {list(ids.shape)}"
        )
    if (ids % 1).any() or ids.max() >= ids.shape[-1]:
        raise ValueError(f"{experts} must hold an expert's id for each of {ids.shape[-1]} slots")
    width = int(ids.max()) + 1
    layers = zip(np.atleast_2d(ids).astype(np.intp), np.atleast_2d(slots), strict=True)
    return np.array([np.bincount(own, weights, width) for own, weights in layers])


def _first(dump: dict[Any, Any], keys: Iterable[str]) -> str | None:
    return next((key for key in keys if key in dump), None)


def _array(name: str, value: Any) -> NDArray[Any]:
    """Checks the types itself, since NumPy would widen all items to the longest text."""
    if not isinstance(value, np.ndarray):
        _check_numbers(name, value)
        try:
            value = np.array(value, np.float64)
        except OverflowError:
            raise ValueError(f"{name} must be finite numbers") from None
        except ValueError:
            raise ValueError(f"{name} must have as many experts in each layer") from None
    array: NDArray[Any] = value
    if array.dtype.kind not in "iuf" or not 1 <= array.ndim <= 3 or not array.size:
        raise ValueError(
            f"{name} must be numbers by expert, by layer and expert, or by step, layer and expert;"
            f" got {array.dtype} of the shape {list(array.shape)}"
        )
    if not 0 <= array.min() <= float(array.max()) < 1e300:
        at = np.unravel_index(np.argmin((array >= 0) & np.isfinite(array)), array.shape)
        raise ValueError(f"{name} of expert {at[-1]} must be from 0 up and finite, got {array[at]}")
    return array


def _check_numbers(name: str, value: Any) -> None:
    items = value if isinstance(value, list) else [value]
    if not set(map(type, items)) <= {int, float, np.ndarray}:
        for item in items:
            if isinstance(item, list):
                _check_numbers(name, item)
            elif type(item) not in (int, float, np.ndarray):
                raise ValueError(f"{name} must be numbers, got {shown(item)}")


def _over_steps(array: NDArray[Any]) -> NDArray[Any]:
    check_size(array.shape[-2] if array.ndim > 1 else 1, array.shape[-1])
    summed: NDArray[Any] = array.sum(0, np.float64) if array.ndim == 3 else array.astype(np.float64)
    return summed


def _added(total: NDArray[Any] | None, more: NDArray[Any]) -> NDArray[Any]:
    if total is not None and total.shape != more.shape:
        raise ValueError(
            f"must have the shape {list(total.shape)} of the dumps before, got {list(more.shape)}"
        )
    return more if total is None else total + more


def _listed(array: NDArray[Any]) -> Counts:
    counts: list[Any] = array.tolist()
    return counts if array.ndim == 1 else dict(enumerate(counts))
