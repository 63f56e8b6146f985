"""Writes a spread model as an ordinary checkpoint, each rank its own experts.

Each MoE layer gets a shard, which all ranks write into. The files are made in a subfolder, and
moved up once they are complete; the index, without which nothing loads, moves last.
"""

import copy
import json
import os
import re
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from tokenferry._arguments import typed
from tokenferry.errors import Error, InvalidArgument
from tokenferry.integrations.transformers._experts import BaseExperts, local_state
from tokenferry.integrations.transformers._listed import ListedExperts
from tokenferry.integrations.transformers._shards import TYPE_NAMES, Stored, lay_out
from tokenferry.integrations.transformers._together import Together

_STAGING = ".tokenferry-saving"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")
# `from_pretrained` reads these in place of the new files, on top of them, or until they are there.
_OTHER_WEIGHTS = re.compile(
    rf"shard-\d{{5}}-{_SHARD.pattern}|pytorch_model\.bin(\.index\.json)?|adapter_config\.json"
)
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def save_whole(
    model: Any,
    layers: list[BaseExperts],
    together: Together,
    folder: str | os.PathLike[str],
    epoch: int = 0,
) -> None:
    """Each `epoch` of an elastic job has a subfolder of its own, and removes the earlier ones. A
    dropped rank changes `folder` only by renames to and from its subfolder, which then fail."""
    typed("save_pretrained", "the model", model, PreTrainedModel)
    quantiser = getattr(model, "hf_quantizer", None)
    method = quantiser and quantiser.quantization_config.quant_method
    if method not in (None, "fp8", "mxfp4"):
        raise InvalidArgument(
            f"save_pretrained: the model must be unquantised, FP8 or MXFP4, got {method}"
        )
    if any(hasattr(module, "peft_config") for module in model.modules()):
        raise InvalidArgument("save_pretrained: the model must have no adapters; merge them first")
    saver = _Saver(model, layers, together, Path(folder), epoch)
    try:
        saver.write()
    except Error:
        if together.rank == 0:
            shutil.rmtree(saver.staging, ignore_errors=True)
        raise
    together.run(lambda: saver.commit() if together.rank == 0 else None)


class _Saver:
    def __init__(
        self, model: Any, layers: list[BaseExperts], together: Together, folder: Path, epoch: int
    ) -> None:
        self._model, self._layers, self._together, self._folder = model, layers, together, folder
        self._first = together.rank == 0
        self._places: dict[str, Stored] = {}
        self._dense: list[dict[str, torch.Tensor]] = []
        self._shards = 0
        names = [_STAGING, *(f"{_STAGING}-{number + 1}" for number in range(epoch))]
        self._stagings = [folder / name for name in names]
        self.staging = self._stagings[-1]

    def write(self) -> None:
        run = self._together.run
        mark, dense_shards = run(lambda: self._begin() if self._first else None)[0]
        self._shards = dense_shards + len(self._layers)
        run(lambda: self._check_shared(mark))
        for index, layer in enumerate(self._layers):
            self._write_layer(layer, self._path(dense_shards + index))
        run(lambda: self._write_rest(mark) if self._first else None)

    def commit(self) -> None:
        index = self.staging / SAFE_WEIGHTS_INDEX_NAME
        files, replaced = set(self.staging.iterdir()) - {index}, self.staging / "replaced"
        replaced.mkdir()
        for name in (index.name, SAFE_WEIGHTS_NAME):
            if os.path.lexists(self._folder / name):
                (self._folder / name).rename(replaced / name)
        _sync(self._folder)
        for old in self._folder.iterdir():
            if _SHARD.fullmatch(old.name):
                old.rename(replaced / old.name)
        for file in files:
            file.replace(self._folder / file.name)
        _sync(self._folder)
        index.replace(self._folder / index.name)
        shutil.rmtree(self.staging)
        _sync(self._folder)

    def _begin(self) -> tuple[str, int]:
        """Returns the name of a file that only this save has, and the number of dense shards."""
        for staging in self._stagings:
            shutil.rmtree(staging, ignore_errors=True)
        self.staging.mkdir(parents=True)
        names = (file.name for file in self._folder.iterdir())
        if others := sorted(filter(_OTHER_WEIGHTS.fullmatch, names)):
            raise InvalidArgument(
                "save_pretrained: the folder must hold no weights in another format, which"
                f" from_pretrained could load, but {self._folder} has {others[0]}"
            )
        (self.staging / (mark := secrets.token_hex(8))).touch()
        routed = tuple(f"{layer.name}." for layer in self._layers)
        ignored = self._model._keys_to_ignore_on_save or ()
        state = {
            key: tensor
            for key, tensor in local_state(self._model).items()
            if not key.startswith(routed) and key not in ignored
        }
        state = remove_tied_weights_from_state_dict(state, self._model)
        state = revert_weight_conversion(self._model, state)
        shards = split_torch_state_dict_into_shards(state).filename_to_tensors.values()
        self._dense = [{key: state[key] for key in keys} for keys in shards]
        return mark, len(self._dense)

    def _check_shared(self, mark: str) -> None:
        if not (self.staging / mark).exists():
            raise InvalidArgument(
                "save_pretrained: all ranks must name one folder, on a file system that they"
                f" share, but {self._folder} is not rank 0's"
            )

    def _write_layer(self, layer: BaseExperts, path: Path) -> None:
        own: dict[str, torch.Tensor] = {}
        stacked: set[str] = set()

        def describe() -> dict[str, tuple[str, list[int]]]:
            published = revert_weight_conversion(self._model, layer.tensors()) if layer.own else {}
            for key, tensor in published.items():
                numbers = list(_NUMBER.finditer(key))
                if isinstance(layer, ListedExperts):
                    own[key] = tensor
                elif len(numbers) > len(_NUMBER.findall(f"{layer.name}.")):
                    last = numbers[-1]  # transformers has numbered this rank's experts from 0.
                    own[f"{key[: last.start()]}{layer.own[int(last[0])]}{key[last.end() :]}"] = (
                        tensor
                    )
                elif tensor.shape[:1] == (len(layer.own),):
                    own[key] = tensor
                    stacked.add(key)
                else:
                    raise InvalidArgument(
                        f"save_pretrained: {key} must be one expert, or stack them along dimension"
                        f" 0, got the shape {list(tensor.shape)}"
                    )
            return _describe(own) | {
                key: (TYPE_NAMES[own[key].dtype], [layer.count, *own[key].shape[1:]])
                for key in stacked
            }

        whole: dict[str, Any] = {}
        for rank, tensors in enumerate(self._together.run(describe)):
            if odd := [
                key for key in tensors if whole.setdefault(key, tensors[key]) != tensors[key]
            ]:
                raise InvalidArgument(
                    f"save_pretrained: {odd[0]} must have one type on all ranks, but rank {rank}"
                    f" has {tensors[odd[0]][0]} and another has {whole[odd[0]][0]}"
                )
        start, places = lay_out(path, whole)
        self._places |= places

        def write() -> None:
            for key, tensor in own.items():
                if key not in stacked:
                    places[key].write(tensor)
                    continue
                for slot, expert in enumerate(layer.own):  # Copies write the same bytes.
                    places[key].narrow(0, expert, 1).write(tensor[slot : slot + 1])
            _sync(path)

        self._together.run(lambda: path.write_bytes(start) if self._first else None)
        self._together.run(write)

    def _write_rest(self, mark: str) -> None:
        (self.staging / mark).unlink()
        for index, tensors in enumerate(self._dense):
            start, places = lay_out(self._path(index), _describe(tensors))
            self._path(index).write_bytes(start)
            for key, place in places.items():
                place.write(tensors[key])
            self._places |= places

        model, config = self._model, copy.deepcopy(self._model.config)
        config.dtype = str(model.dtype).removeprefix("torch.")
        config.architectures = [type(model).__name__]
        if model.is_remote_code():
            custom_object_save(model, self.staging, config=config)
        config.save_pretrained(self.staging)
        if model.can_generate():
            model.generation_config.save_pretrained(self.staging)
        for file in self.staging.iterdir():
            _sync(file)
        contents = {
            "metadata": {"total_size": sum(place.nbytes for place in self._places.values())},
            "weight_map": {key: place.path.name for key, place in self._places.items()},
        }
        index_file = self.staging / SAFE_WEIGHTS_INDEX_NAME
        index_file.write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n")
        _sync(index_file)

    def _path(self, shard: int) -> Path:
        return self.staging / f"model-{shard + 1:05}-of-{self._shards:05}.safetensors"


def _describe(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[str, list[int]]]:
    return {key: (TYPE_NAMES[tensor.dtype], list(tensor.shape)) for key, tensor in tensors.items()}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
