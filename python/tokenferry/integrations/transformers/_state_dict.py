"""Keeps a spread model's state dict, which has one rank's experts, from passing for the whole.

Keys and shapes are the module's own, so a rank can save and load its state dict as any other.
The experts' tensors are marked with the rank that they came from.
"""

from typing import Any, NoReturn

import torch
from torch import nn

from tokenferry.errors import InvalidArgument

_MARK = "_tokenferry_rank"
_COPIES = {
    getattr(torch.Tensor, name)
    for name in ("clone", "contiguous", "cpu", "cuda", "detach", "to", "float", "bfloat16", "half")
} | {torch.clone}


def refusal(problem: str) -> InvalidArgument:
    return InvalidArgument(
        f"spread_experts: {problem}. For transformers' own sharded training, load the model with"
        ' DistributedConfig(ep_implementation="tokenferry") in place of spread_experts: see'
        " docs/guides/training.md"
    )


class OwnExperts(torch.Tensor):
    """A marked tensor. Its copies are marked too, and what is computed from it is plain."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            out = func(*args, **(kwargs or {}))
        # `async_save` stages a tensor by `new_empty([])` and `set_`, or by `copy_` into a new one.
        staging = func is torch.Tensor.new_empty and out.ndim == 0
        if (func in _COPIES or staging) and args and isinstance(args[0], cls):
            return _marked(out, getattr(args[0], _MARK))
        if func is torch.Tensor.copy_ and type(out) is torch.Tensor and _is_fresh(out):
            out.__class__ = cls
            setattr(out, _MARK, getattr(args[1], _MARK))
        return out

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A plain tensor with the mark, which `torch.load` opens without tokenferry."""
        plain = self.as_subclass(torch.Tensor)
        setattr(plain, _MARK, getattr(self, _MARK))
        return plain.__reduce_ex__(protocol)

    def __create_write_items__(self, *_: object) -> NoReturn:
        # Describing the shard would not be enough: the optimiser's state for it is a plain tensor.
        raise refusal(
            "torch.distributed.checkpoint would keep only one rank's experts. Let each rank"
            " torch.save its own state dicts"
        )

    __create_chunk_list__ = __create_write_items__


def _is_fresh(tensor: torch.Tensor) -> bool:
    """Not a view of a larger tensor, into which a caller gathers all ranks' experts."""
    return tensor.untyped_storage().nbytes() == tensor.nbytes


def _marked(tensor: torch.Tensor, rank: tuple[int, ...]) -> torch.Tensor:
    marked = tensor.as_subclass(OwnExperts)
    setattr(marked, _MARK, rank)
    return marked


def _origin(rank: tuple[int, int], module: nn.Module) -> tuple[int, ...]:
    """Once experts have moved, the rank no longer tells which they are."""
    moved = vars(module).get("_tokenferry_experts")
    return rank if moved is None else (*rank, len(moved), *moved)


def mark(
    rank: tuple[int, int], module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any
) -> None:
    """After an experts module's `state_dict`. `rank` is this rank and the number of ranks."""
    for key, value in state.items():
        if key.startswith(prefix) and type(value) is torch.Tensor:
            state[key] = _marked(value, _origin(rank, module))


def check_marks(
    rank: tuple[int, int], module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any
) -> None:
    """Before an experts module's `load_state_dict`, which gives it a copy of the dict."""
    for key, value in state.items():
        if key.startswith(prefix) and hasattr(value, _MARK):
            if (origin := tuple(getattr(value, _MARK)))[:2] != rank:
                raise refusal(
                    f"{key} holds the experts of rank {origin[0]} of {origin[1]}, and this is"
                    f" rank {rank[0]} of {rank[1]}. Each rank must load its own state dict"
                )
            if origin != _origin(rank, module):
                raise InvalidArgument(
                    f"load_state_dict: {key} holds other experts than this rank has now, since"
                    " experts have moved. Use spread.save_pretrained and load_spread"
                )
            state[key] = value.as_subclass(torch.Tensor)


def save_pretrained(model: Any, *arguments: Any, **named: Any) -> Any:
    """Stands in for the model's method. An adapter, or a state dict that the caller has gathered,
    holds no rank's own experts and may be saved."""
    given = named.get("state_dict", arguments[2] if len(arguments) > 2 else None)
    partial = given is None or any(hasattr(value, _MARK) for value in given.values())
    if partial and not getattr(model, "_hf_peft_config_loaded", False):
        raise refusal(
            "model.save_pretrained would write only this rank's experts. Call"
            " spread.save_pretrained on every rank"
        )
    return type(model).save_pretrained(model, *arguments, **named)
