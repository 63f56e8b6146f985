"""Shows a cache the forward passes that use it, and cuts a pass where the cache needs a state."""

import inspect
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from tokenferry.integrations.transformers._stored.inputs import Arguments, other_inputs


class Watcher:
    """The hooks hold nothing and find the cache among the arguments, so a model can be copied,
    pickled and used with other caches as before."""

    def _before(self, module: nn.Module, arguments: Arguments) -> Arguments:
        raise NotImplementedError

    def _after(self, module: nn.Module, output: Any) -> Any:
        """`output` is None if the pass has raised."""
        raise NotImplementedError


def watch(model: PreTrainedModel) -> None:
    """Inner models too, since a caller or a wrapper may skip the outer one."""
    for module in model.modules():
        if (
            isinstance(module, PreTrainedModel)
            and _before not in module._forward_pre_hooks.values()
        ):
            module.register_forward_pre_hook(_before, with_kwargs=True)
            module.register_forward_hook(_after, with_kwargs=True, always_call=True)


def _watcher(args: tuple[Any, ...], kwargs: Arguments) -> Watcher | None:
    for value in (*kwargs.values(), *args):
        if isinstance(value, Watcher):
            return value
    return None


def _before(module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    if (watcher := _watcher(args, kwargs)) is None:
        return None
    if args:
        names = inspect.signature(type(module).forward).parameters
        kwargs = dict(zip([*names][1:], args, strict=False)) | kwargs
    return (), watcher._before(module, kwargs)


def _after(module: nn.Module, args: tuple[Any, ...], kwargs: Arguments, output: Any) -> Any:
    watcher = _watcher(args, kwargs)
    return None if watcher is None else watcher._after(module, output)


def can_cut(module: nn.Module, arguments: Arguments, end: int) -> bool:
    """Whether all inputs are by token, and all outputs can be joined again."""
    mask = arguments.get("attention_mask")
    unjoinable = ("output_attentions", "output_router_logits")
    return (
        (mask is None or (isinstance(mask, torch.Tensor) and mask.shape == (1, end)))
        and not other_inputs(arguments)
        and arguments.get("labels") is None
        and not any(asked(module, arguments, name) for name in unjoinable)
        and asked(module, arguments, "return_dict")
    )


def asked(module: nn.Module, arguments: Arguments, option: str) -> bool:
    value = arguments.get(option)
    return bool(getattr(module.config, option, False) if value is None else value)


def cut(arguments: Arguments, first: int, last: int, end: int) -> Arguments:
    """For tokens `first` to `last` of a pass that ends at `end`."""
    piece = dict(arguments)
    for name, value in arguments.items():
        if not isinstance(value, torch.Tensor):
            continue
        if name == "attention_mask":
            piece[name] = value[:, :last]
        elif name == "inputs_embeds" or name.endswith(("_ids", "cache_position")):
            dim = 1 if name == "inputs_embeds" else -1
            piece[name] = value.narrow(dim, first - end, last - first)
    return piece


def join(pieces: list[Any]) -> Any:
    """The output of a decoder for a whole pass, from those for its pieces."""
    output = pieces[-1]
    for name, value in output.items():
        same = [piece[name] for piece in pieces]
        if isinstance(value, torch.Tensor):
            output[name] = torch.cat(same, 1)
        elif isinstance(value, tuple):
            output[name] = tuple(
                None if layer[0] is None else torch.cat(layer, 1)
                for layer in zip(*same, strict=True)
            )
    return output
