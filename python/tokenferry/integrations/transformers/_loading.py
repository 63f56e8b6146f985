"""Runs `from_pretrained` with only this rank's experts, in the model and in the checkpoint.

transformers' own sharded loading needs experts that divide evenly, in a module with a plan. So this
steps in at one point: after the model is built on the meta device, and before any weight is read.
"""

import fcntl
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel, dynamic_module_utils
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from tokenferry import _native
from tokenferry._backends import usable_device
from tokenferry.errors import Error, InvalidArgument
from tokenferry.experts._elastic.membership import Membership
from tokenferry.experts._ranks import Ranks, position
from tokenferry.integrations.transformers._blocks import find_experts
from tokenferry.integrations.transformers._experts import BaseExperts
from tokenferry.integrations.transformers._listed import ListedExperts
from tokenferry.integrations.transformers._rereading import Checkpoint, Routed
from tokenferry.integrations.transformers._shards import TYPE_NAMES, Stored, open_shard
from tokenferry.integrations.transformers._together import Together

_REFUSED = (
    "device_map",
    "distributed_config",
    "tp_plan",
    "tp_size",
    "gguf_file",
    "state_dict",
    "output_loading_info",
    "ignore_mismatched_sizes",
)
_HUB_COMMIT = re.compile(r"/snapshots/([0-9a-f]{40})/")
_stepping_in = threading.Lock()


def load_own_experts(
    name: str | os.PathLike[str],
    group: dist.ProcessGroup | None,
    device: torch.device | str | int | None,
    auto_class: Any,
    options: dict[str, Any],
    membership: Membership | None,
) -> tuple[Any, list[BaseExperts], Checkpoint | None]:
    """With a `membership`, also returns what reads further experts later."""
    if refused := [option for option in _REFUSED if options.get(option) not in (None, False)]:
        raise InvalidArgument(
            f"load_spread: {refused[0]} must not be given, since load_spread places and checks the"
            " weights itself; pass device to choose where they go"
        )
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    device = usable_device("load_spread", device)
    if device.type != "cpu" and device.index is None:  # Loading threads have no current device.
        device = torch.device(device.type, torch.get_device_module(device).current_device())
    ranks: Ranks | None = Ranks(group, device, None)
    if membership is not None:  # A restarted rank loads alone, while the others serve.
        ranks = membership.patient_ranks() if membership.view else None
    together = Together("load_spread", ranks)
    loader = _Loader(together, position(group), device, rereads=membership is not None)

    def load() -> None:
        with _stepping_in_with(loader.load_weights), loader.until_built:
            if options.get("trust_remote_code"):
                loader.until_built.enter_context(importing_model_code())
            model = (auto_class or AutoModelForCausalLM).from_pretrained(name, **options)
        if model is not loader.model:
            raise InvalidArgument(f"load_spread: {name} must be a whole checkpoint of one model")
        nn.Module.to(model, device)  # Buffers that no checkpoint holds are still on the CPU.
        if loader.checkpoint is not None:
            for layer in loader.layers:
                layer.check_movable("load_spread", position(group)[1])
            loader.checkpoint.check(loader.layers[0])

    together.run(load)
    return loader.model, loader.layers, loader.checkpoint


@contextmanager
def importing_model_code() -> Iterator[None]:
    """One process at a time. transformers copies a model's code into a folder that all share, and
    would import a file that another rank is still writing."""
    folder = Path(dynamic_module_utils.HF_MODULES_CACHE)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "tokenferry.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def _stepping_in_with(load_weights: Callable[..., Any]) -> Iterator[None]:
    """Other threads that load a model meanwhile are not affected."""
    thread = threading.current_thread()
    with _stepping_in:
        stock = PreTrainedModel._load_pretrained_model

        def choose(*arguments: Any, **named: Any) -> Any:
            if threading.current_thread() is thread:
                return load_weights(stock, *arguments, **named)
            return stock(*arguments, **named)

        PreTrainedModel._load_pretrained_model = staticmethod(choose)  # type: ignore[method-assign]
        try:
            yield
        finally:
            PreTrainedModel._load_pretrained_model = staticmethod(stock)  # type: ignore[method-assign]


class _Loader:
    def __init__(
        self, together: Together, place: tuple[int, int], device: torch.device, rereads: bool
    ) -> None:
        self._together, self._device, self._rereads = together, device, rereads
        self._rank, self._ranks = place
        self.checkpoint: Checkpoint | None = None
        self.model: Any = None
        self.layers: list[BaseExperts] = []
        self.until_built = ExitStack()

    def load_weights(self, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if self.model is not None:  # transformers loads an adapter after its base model.
            raise InvalidArgument(
                "load_spread: name must be a whole model, but it has an adapter. Load the base"
                " model, and then call PeftModel.from_pretrained(spread.model, adapter)"
            )
        return self._load_own(stock, *arguments, **named)

    def _load_own(
        self, stock: Callable[..., Any], model: Any, state_dict: Any, files: Any, config: Any
    ) -> Any:
        self.until_built.close()
        self.model, self.layers = model, find_experts("load_spread", model)
        checkpoint: dict[str, Any] = {}

        def open_shards() -> list[str]:
            for file in files:
                checkpoint.update(open_shard(Path(file).absolute()))
            for key, file in (config.sharded_metadata or {}).get("weight_map", {}).items():
                if key not in checkpoint:
                    raise Error(f"the shard {file} lacks {key}, which the index places there")
            return _HUB_COMMIT.findall(str(files[0]))

        opened = self._together.run(open_shards)  # No rank reads for minutes if another cannot.
        if len(commits := {commit for found in opened for commit in found[-1:]}) > 1:
            raise Error(f"the ranks must load one commit, got {sorted(commits)}; pass revision")
        own, routed, merging = self._sort(checkpoint, config.weight_mapping or [])

        def load(device: torch.device, into: Any, tensors: dict[str, Any]) -> Any:
            operations = [converter.operations for converter in merging]
            for converter in merging:
                converter.operations = [_ExpertByExpert(converter.operations)]
            try:
                return stock(into, tensors, files, replace(config, device_map={"": device}))
            finally:
                for converter, stock_operations in zip(merging, operations, strict=True):
                    converter.operations = stock_operations  # A save reverses them.

        if self._rereads:
            on_host = partial(load, torch.device("cpu"))
            paths = [Path(file).absolute() for file in files]  # The program may change folder.
            self.checkpoint = Checkpoint(model, paths, on_host, routed)
        for layer in self.layers:
            first, count = _native.expert_run(layer.count, self._ranks, self._rank)
            layer.keep(first, count)
            for key, source, expert in routed[layer.name]:
                if expert is None:
                    own[key] = source.narrow(0, first, count)
                elif expert in layer.own:
                    own[key] = source
        info, offloaded = load(self._device, model, own)
        self._check_complete(info)
        return info, offloaded

    def _sort(
        self, checkpoint: dict[str, Any], transforms: list[Any]
    ) -> tuple[dict[str, Any], dict[str, list[Routed]], list[Any]]:
        """The dense tensors, those of each layer's experts, and the converters that stack single
        experts."""
        whole = self.model.state_dict()
        routed: dict[str, list[Routed]] = {layer.name: [] for layer in self.layers}
        renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, WeightConverter)]
        by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
        layers = {layer.name: layer for layer in self.layers}
        prefix = self.model.base_model_prefix
        own, merging = {}, {}
        for key, tensor in checkpoint.items():
            target, pattern = rename_source_key(key, renamings, converters, prefix, whole)
            if target not in whole and key in whole:  # As transformers does.
                target, pattern = key, None
            parents = (target[: dot.start()] for dot in re.finditer(r"\.", target))
            layer = next((layers[parent] for parent in parents if parent in layers), None)
            if layer is None or target not in whole:
                shared = isinstance(tensor, Stored) and self._device.type == "cpu"
                own[key] = replace(tensor, mapped=True) if shared else tensor
            elif isinstance(layer, ListedExperts):
                expert = int(target.removeprefix(layer.name).split(".")[1])
                routed[layer.name].append(Routed(key, tensor, expert))
            elif pattern is not None and "*" in pattern:
                expert = int(re.findall(r"\.(\d+)(?=\.)", key)[-1])
                if expert >= layer.count:
                    raise InvalidArgument(_cannot_divide(key, layer))
                merging[id(by_pattern[pattern])] = by_pattern[pattern]
                routed[layer.name].append(Routed(key, _Unread(tensor), expert))
            elif tensor.shape[:1] == (layer.count,):
                routed[layer.name].append(Routed(key, tensor, None))
            else:
                raise InvalidArgument(_cannot_divide(key, layer))
        return own, routed, list(merging.values())

    def _check_complete(self, info: Any) -> None:
        """transformers would fill a missing weight with random numbers, other ones on each rank."""
        for layer in self.layers:
            for name, weight in list(layer.module.named_parameters()) if not layer.own else ():
                if weight.is_meta:
                    empty = torch.empty_like(weight, device=self._device)
                    setattr(layer.module, name, nn.Parameter(empty, weight.requires_grad))
                    info.missing_keys.discard(f"{layer.name}.{name}")
        for key, problem in info.conversion_errors.items():
            raise Error(f"cannot convert the checkpoint's tensors for {key}:\n{problem}")
        missing = set(info.missing_keys)
        for tied in self.model.all_tied_weights_keys.items():
            if not info.missing_keys.issuperset(tied):
                missing -= set(tied)
        for pattern in self.model._keys_to_ignore_on_load_missing or ():
            missing = {key for key in missing if not re.search(pattern, key)}
        missing |= {key for key, *_ in info.mismatched_keys}
        if missing:
            raise Error(
                f"the checkpoint lacks {min(missing)}, or has it in another shape"
                f" ({len(missing)} such weights)"
            )


def _cannot_divide(key: str, layer: BaseExperts) -> str:
    return (
        f"load_spread: {key} must be one of {layer.count} experts, or stack them along dimension 0;"
        " load such a model whole, and call spread_experts"
    )


@dataclass(frozen=True)
class _Unread:
    """One expert's tensor. transformers' threads would read all of them ahead, so this only notes
    their `tensor[...].to(device, dtype)`, and `_ExpertByExpert` reads."""

    source: Stored | torch.Tensor
    device: Any = None
    dtype: torch.dtype | None = None

    def get_dtype(self) -> str:
        return TYPE_NAMES[self.source.dtype]

    def get_shape(self) -> list[int]:
        return list(self.source.shape)

    def __getitem__(self, index: Any) -> "_Unread":
        assert index is ...
        return self

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> "_Unread":
        return _Unread(self.source, device, dtype)

    def read(self) -> torch.Tensor:
        return self.source[...].to(device=self.device, dtype=self.dtype)


class _ExpertByExpert:
    """Runs a converter's operations on one expert at a time. On a whole layer they would hold it up
    to three times: in pieces, stacked, and with gate and up joined."""

    def __init__(self, operations: list[Any]) -> None:
        self._operations = operations
        # A quantiser looks for this, to leave the types of the tensors that it will dequantise.
        quantisers = (getattr(operation, "hf_quantizer", None) for operation in operations)
        self.hf_quantizer = next(filter(None, quantisers), None)

    def __deepcopy__(self, memo: object) -> "_ExpertByExpert":
        return self  # transformers copies a converter for each key.

    @torch.no_grad()
    def convert(self, inputs: dict[str, list[Any]], **options: Any) -> dict[str, torch.Tensor]:
        experts = list(zip(*inputs.values(), strict=True))
        stacked: dict[str, torch.Tensor] = {}
        for index, parts in enumerate(experts):
            one: dict[str, Any] = {
                pattern: [part.read() if isinstance(part, _Unread) else part]
                for pattern, part in zip(inputs, parts, strict=True)
            }
            for operation in self._operations:
                one = operation.convert(one, **options)
            for target, tensor in one.items():
                if index == 0:
                    stacked[target] = tensor.new_empty(len(experts), *tensor.shape[1:])
                stacked[target][index] = tensor.squeeze(0)
        return stacked
