"""Spreads a model's experts over the ranks, after or while it loads."""

import os
import warnings
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from tokenferry import _native
from tokenferry._arguments import typed
from tokenferry.credentials import Credentials
from tokenferry.errors import InvalidArgument
from tokenferry.experts._arguments import _Setup
from tokenferry.experts._choices import check_algorithm
from tokenferry.experts._group import membership_of
from tokenferry.experts._ranks import position
from tokenferry.integrations.transformers._blocks import find_experts
from tokenferry.integrations.transformers._elastic import ElasticSpread
from tokenferry.integrations.transformers._guards import before_spreading
from tokenferry.integrations.transformers._loading import load_own_experts
from tokenferry.integrations.transformers._serving import SpreadExperts, patience


def spread_experts(
    model: nn.Module,
    group: dist.ProcessGroup | None = None,
    *,
    timeout: float | None = None,
    invariant: bool = False,
    algorithm: str = "auto",
    credentials: Credentials | None = None,
    wire_dtype: torch.dtype | None = None,
) -> SpreadExperts:
    """Leaves each rank only its own experts of a loaded MoE model.

    Every rank calls this on the same model. The model may be moved or cast afterwards, until its
    first forward pass. From then on a forward pass is collective, each rank with inputs of its own;
    a rank without any calls `serve()`. The other arguments are those of `ExpertGroup` and its
    `dispatch`. For a model that one rank cannot hold, use `load_spread`.
    """
    operation = "spread_experts"
    typed(operation, "model", model, nn.Module)
    if any(hasattr(module, "_tokenferry_spread") for module in model.modules()):
        raise InvalidArgument("spread_experts: the model's experts are spread already")
    layers = find_experts(operation, model)
    before_spreading(model, [layer.module for layer in layers], group)
    for layer in layers:
        layer.check_loaded()
    _check_options(operation, group, timeout, algorithm, wire_dtype)
    rank, ranks = position(group)
    for layer in layers:
        layer.keep(*_native.expert_run(layer.count, ranks, rank))
    options = {"invariant": invariant, "algorithm": algorithm, "credentials": credentials}
    return SpreadExperts(model, layers, group, timeout, wire_dtype, options)


def load_spread(
    name: str | os.PathLike[str],
    group: dist.ProcessGroup | None = None,
    timeout: float | None = None,
    elastic: bool = False,
    *,
    device: torch.device | str | int | None = None,
    invariant: bool | None = None,
    algorithm: str = "auto",
    credentials: Credentials | None = None,
    wire_dtype: torch.dtype | None = None,
    auto_class: Any = None,
    **from_pretrained_options: Any,
) -> SpreadExperts:
    """Loads a MoE checkpoint so that each rank reads only its own experts. It is collective.

    The result's `model` is as after `spread_experts`, which describes the other arguments. If any
    rank cannot load its part, all ranks raise.

    Args:
        name: A Hugging Face name or a folder.
        elastic: If a rank is lost, the others read its experts from the checkpoint and repeat the
            layer, and a restarted rank joins them. The model is then for inference.
        invariant: None is the same as `elastic`, so that a loss does not change the sums' rounding.
        device: Where this rank's weights go. None is PyTorch's current accelerator, or the CPU.
        auto_class: What loads the model. None is `AutoModelForCausalLM`.
        from_pretrained_options: Such as `dtype`, `revision` and `trust_remote_code`.
    """
    _check_options("load_spread", group, timeout, algorithm, wire_dtype)
    typed("load_spread", "elastic", elastic, bool)
    invariant = elastic if invariant is None else invariant
    options = {"invariant": invariant, "algorithm": algorithm, "credentials": credentials}
    load = partial(load_own_experts, name, group, device, auto_class, from_pretrained_options)
    if not elastic:
        model, layers, _ = load(None)
        return SpreadExperts(model, layers, group, timeout, wire_dtype, options)
    membership = membership_of(group, timeout, credentials=credentials)
    membership.enter(loading := object(), owner=loading)
    try:
        model, layers, checkpoint = load(membership)
        assert checkpoint is not None
        own = {"elastic": True, "_setup": _Setup(owner=loading)}
        arguments = (model, layers, group, timeout, wire_dtype, options | own)
        return ElasticSpread(membership, checkpoint, *arguments)
    finally:
        membership.leave(loading)


def _check_options(
    operation: str,
    group: dist.ProcessGroup | None,
    timeout: float | None,
    algorithm: str,
    wire_dtype: torch.dtype | None,
) -> None:
    """Groups are made in the first forward pass, which is late to learn of a mistake."""
    check_algorithm(algorithm)
    if wire_dtype not in (None, torch.float8_e4m3fn):
        raise InvalidArgument(
            f"{operation}: wire_dtype must be None or torch.float8_e4m3fn, got {wire_dtype!r}"
        )
    if not patience(group, timeout) > 0:
        raise InvalidArgument(f"{operation}: timeout must be positive, got {timeout}")
    if not dist.is_initialized() and group is None and os.environ.get("WORLD_SIZE", "1") != "1":
        warnings.warn(
            f"{operation}: WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group,"
            " so this rank keeps all experts. Call torch.distributed.init_process_group first",
            stacklevel=3,
        )
