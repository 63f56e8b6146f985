"""Reads a model's configuration from a file, a folder or the Hub. None of the model's code runs."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenferry._text import path_text
from tokenferry.errors import Error, InvalidArgument
from tokenferry.planning.files import read_text

_MOST_KIB = 16 * 1024  # A quantised model may list each of its layers.


def require_transformers(operation: str) -> None:
    if find_spec("transformers") is None:
        raise Error(
            f"{operation}: --model needs transformers: pip install 'tokenferry[transformers]'"
        )


def is_local(model: str) -> bool:
    """A mistyped path must not be taken for a name on the Hub."""
    like_a_path = model.startswith((".", "/", "~")) or model.endswith(".json")
    return like_a_path or model.count("/") > 1 or os.path.exists(model)  # noqa: PTH110


def read_configuration(operation: str, model: str) -> dict[str, Any]:
    """With `quantization_config` filled in where a quantiser keeps it in a file of its own."""
    origin = f"{operation}: --model {path_text(Path(model))}"
    if is_local(model):
        file = Path(model) / "config.json" if Path(model).is_dir() else Path(model)
        origin = f"{operation}: --model {path_text(file)}"
    else:
        file = _download(origin, model, "config.json")
    table = _object(origin, file)

    def beside(name: str) -> Path | None:
        if is_local(model):
            return path if (path := file.with_name(name)).is_file() else None
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return _download(origin, model, name)
        except InvalidArgument as error:
            if isinstance(error.__cause__, EntryNotFoundError):
                return None
            raise

    if not table.get("quantization_config") and file.name == "config.json":
        if path := beside("hf_quant_config.json"):
            described = _object(f"{origin}: {path.name}", path).get("quantization")
            table["quantization_config"] = {"quant_method": "modelopt", "quantization": described}
        elif beside("quant_model_description.json"):
            table["quantization_config"] = {"quant_method": "ascend"}
    return table


def first_line(error: BaseException) -> str:
    """Of another library's message, which may go on to list every model."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def _download(origin: str, model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:  # Its HTTP client's errors have no common base with its own.
        raise InvalidArgument(
            f"{origin} is no file or folder, and the Hub gave no {name}: {first_line(error)}"
        ) from error


def _special_float(table: dict[str, Any]) -> object:
    """transformers writes infinity as an object."""
    return float(table["__float__"]) if table.keys() == {"__float__"} else table


def _object(origin: str, file: Path) -> dict[str, Any]:
    text = read_text(origin, file, _MOST_KIB)
    try:
        table = json.loads(text, object_hook=_special_float)
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidArgument(f"{origin}: is not JSON: {first_line(error)}") from None
    if not isinstance(table, dict):
        raise InvalidArgument(f"{origin}: must be a JSON object, got a {type(table).__name__}")
    return table
