"""Reads single experts from the checkpoint of a model that is running."""

import copy
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from tokenferry.errors import Error, InvalidArgument
from tokenferry.integrations.transformers._blocks import find_experts
from tokenferry.integrations.transformers._experts import BaseExperts
from tokenferry.integrations.transformers._listed import ListedExperts
from tokenferry.integrations.transformers._shards import Stored, open_shard

_SAMPLE_BYTES = 1024


class Routed(NamedTuple):
    """A tensor of the checkpoint that belongs to a layer's experts."""

    key: str
    source: Any
    expert: int | None
    """None if it stacks all of them."""


@dataclass
class Checkpoint:
    """transformers converts the experts again, into a copy of the model on the meta device.

    `load(model, tensors)` is its loading step, whose first result says what was amiss.
    """

    model: nn.Module
    files: list[Path]
    load: Callable[[nn.Module, dict[str, Any]], Any]
    routed: dict[str, list[Routed]]
    """By the layer's name."""

    def __post_init__(self) -> None:
        self.model = copy.deepcopy(self.model)
        self._layers = {layer.name: layer for layer in find_experts("load_spread", self.model)}
        self._stamps = list(map(_stamp, self.files))

    def fingerprint(self) -> str:
        """Of each tensor's name and first bytes, also of the experts that this rank never reads."""
        digest = hashlib.sha256()
        for path in self.files:
            with path.open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                for key, tensor in sorted(open_shard(path).items()):
                    size = min(tensor.nbytes, _SAMPLE_BYTES)
                    if isinstance(tensor, Stored):
                        sample = os.pread(file.fileno(), size, tensor.offset)
                    else:
                        sample = bits(tensor)[:size].numpy().tobytes()
                    digest.update(key.encode() + sample)
        return digest.hexdigest()

    def read(self, name: str, experts: list[int]) -> dict[int, list[torch.Tensor]]:
        """As `weights_of` gives them, in host memory."""
        if not experts:
            return {}
        layer, experts = self._layers[name], sorted(experts)
        tensors = {}
        try:
            for key, source, expert in self.routed[name]:
                if expert is None:
                    tensors[key] = torch.cat([source.narrow(0, e, 1)[...] for e in experts])
                elif expert in experts:
                    tensors[key] = source
            _make_room(layer, experts)
            problems = self.load(self.model, tensors)[0].conversion_errors
            found = {expert: layer.weights_of(expert) for expert in experts}
            changed = list(map(_stamp, self.files)) != self._stamps
        except OSError as error:
            raise Error(f"load_spread: cannot read lost experts: {error}") from error
        finally:
            for module in _modules(layer, experts):
                module.to_empty(device="meta")
        if changed:
            raise Error("load_spread: cannot read lost experts, since the checkpoint has changed")
        if problems or any(weight.is_meta for weights in found.values() for weight in weights):
            raise Error(f"load_spread: cannot read experts {experts} of {name}: {problems}")
        return found

    def check(self, layer: BaseExperts) -> None:
        """Refuses now a model whose loading does more to the weights than `read` does."""
        for expert, again in self.read(layer.name, list(layer.own[:1])).items():
            for loaded, read in zip(layer.weights_of(expert), again, strict=True):
                if loaded.dtype != read.dtype or not torch.equal(bits(loaded), bits(read)):
                    raise InvalidArgument(
                        f"load_spread: elastic=True cannot read the experts of {layer.name} again,"
                        " since transformers changes them after it has loaded them"
                    )


def _make_room(layer: BaseExperts, experts: list[int]) -> None:
    layer.own = experts
    if not isinstance(layer, ListedExperts):
        for name, old in list(layer.module.named_parameters()):
            new = old.new_empty(len(experts), *old.shape[1:])
            setattr(layer.module, name, nn.Parameter(new, old.requires_grad))


def _modules(layer: BaseExperts, experts: list[int]) -> list[nn.Module]:
    listed = isinstance(layer, ListedExperts)
    return [layer.module[expert] for expert in experts] if listed else [layer.module]


def _stamp(path: Path) -> tuple[int, int]:
    found = path.stat()
    return found.st_size, found.st_mtime_ns


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().reshape(-1).view(torch.uint8)
