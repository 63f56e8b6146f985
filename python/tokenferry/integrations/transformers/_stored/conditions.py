"""What in a model, beside its input, decides the KV: precision, weights, rotary frequencies."""

import hashlib
import logging
import secrets
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

UNREPEATABLE = "dynamic"


class Precision(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    autocast: torch.dtype | None

    def __str__(self) -> str:
        autocast = f" with autocast to {self.autocast}" if self.autocast else ""
        return f"{self.dtype} on {self.device}{autocast}"


def precision_of(model: PreTrainedModel) -> Precision:
    kind = model.device.type
    on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return Precision(model.dtype, model.device, torch.get_autocast_dtype(kind) if on else None)


class Conditions(NamedTuple):
    precision: Precision
    weights: str
    rotary: str
    own_numbering: bool
    """The model numbers the tokens itself, and not from 0."""

    def key(self) -> bytes:
        """Empty in the plain case. The store's own key has the type of the KV."""
        numbering = "own" if self.own_numbering else ""
        fields = (str(self.precision.autocast or ""), self.weights, self.rotary, numbering)
        return f"\0StoredCache 1 {','.join(fields)}\0".encode() if any(fields) else b""

    def change_to(self, other: "Conditions") -> str:
        if self.precision != other.precision:
            return f"is of {self.precision}, but the model now runs in {other.precision}"
        if self.weights != other.weights:
            return "is of other weights or adapters than the model now has"
        if self.rotary != other.rotary:
            return "has other rotary frequencies than the model uses at this length"
        return "has its positions numbered otherwise than this pass"


class Rotary:
    """Rotary scaling that depends on where a pass ends, and so changes the KV of early tokens."""

    def __init__(self, config: Any) -> None:
        parameters = getattr(config, "rope_parameters", None) or {}
        kinds = [p for p in (parameters, *parameters.values()) if isinstance(p, dict)]
        self._switches = sorted(
            {
                kind["original_max_position_embeddings"]
                for kind in kinds
                if kind.get("rope_type") == "longrope" or "long_mscale" in kind
            }
        )
        dynamic = any("dynamic" in kind.get("rope_type", "") for kind in kinds)
        self._limit = config.max_position_embeddings if dynamic else None

    def at(self, end: int) -> str:
        # From its limit on, dynamic scaling depends on the longest of the earlier requests too.
        if self._limit is not None and end >= self._limit:
            return UNREPEATABLE
        return f"from {self.first(end)}" if self._switches else ""

    def first(self, end: int) -> int:
        """The shortest pass with the same frequencies as one that ends at `end`."""
        if self._limit is not None and end >= self._limit:
            return end
        return max((switch + 1 for switch in self._switches if switch < end), default=1)


class Weights:
    """Names the active PEFT adapters by their content, and notices when other weights change."""

    def __init__(self) -> None:
        self._versions = WeakIdKeyDictionary()
        self._digests = WeakIdKeyDictionary()
        self._adapted: list[Any] = []
        self._setting: object = None
        self._edition = self._name = ""
        self.dropout = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Weights":
        return self  # A copy of a cache is for the same model.

    def name(self, model: nn.Module, thorough: bool) -> str:
        """A walk over the model would slow each decoding step, so those look at one layer."""
        if thorough or self._setting != [_setting(layer) for layer in self._adapted[:1]]:
            self._walk(model)
        return self._name

    def _walk(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self.dropout = any(module.training and _drops(module) for module in modules)
        adapted = [module for module in modules if hasattr(type(module), "adapter_layer_names")]
        changed = bool(self._adapted) and not adapted  # They may have been merged for good.
        own = {id(p) for layer in adapted for _, p in _adapter_weights(layer)}
        for module in modules:
            for parameter in module._parameters.values():
                if parameter is not None and id(parameter) not in own:
                    version = _version(parameter)
                    if self._versions.setdefault(parameter, version) != version:
                        self._versions[parameter], changed = version, True
        if changed:
            self._edition = secrets.token_hex(16)
            logging.getLogger("tokenferry").warning(
                "StoredCache: the model's weights have changed, so earlier KV is no longer found"
            )
        self._adapted, self._setting = adapted, [_setting(layer) for layer in adapted[:1]]
        self._name = self._edition + self._adapters(model)

    def _adapters(self, model: nn.Module) -> str:
        if not self._adapted:
            return ""
        names = {module: name for name, module in model.named_modules()}
        found = [
            (names[layer], getattr(layer, "scaling", {}).get(adapter), self._digest(weight))
            for layer in self._adapted
            for adapter, weight in _adapter_weights(layer)
            if adapter in _setting(layer)
        ]
        return hashlib.sha256(repr(found).encode()).hexdigest() if found else ""

    def _digest(self, weight: torch.Tensor) -> str:
        version = (_version(weight), weight.data_ptr())
        if self._digests.get(weight, (None,))[0] != version:
            data = weight.detach().reshape(-1).view(torch.uint8).numpy(force=True)
            self._digests[weight] = version, hashlib.sha256(data.data).hexdigest()
        return str(self._digests[weight][1])


def _setting(layer: Any) -> list[str]:
    """The adapters that shape a PEFT layer's output."""
    return [] if layer.disable_adapters else list(layer.merged_adapters or layer.active_adapters)


def _adapter_weights(layer: Any) -> list[tuple[str, torch.Tensor]]:
    return [
        (name.partition(".")[0], weight)
        for field in layer.adapter_layer_names
        for name, weight in attrgetter(field)(layer).named_parameters()
    ]


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _drops(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    fields = vars(module).items()
    return any("dropout" in name and isinstance(p, float) and p > 0 for name, p in fields)
