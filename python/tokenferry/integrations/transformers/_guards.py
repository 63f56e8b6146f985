"""Makes the usual training tools right on a spread model, or makes them stop.

A spread model's experts look like any other parameters, but each rank holds different ones. Tools
that take all parameters for replicas would overwrite them, average them or save only one rank's.
The hooks here are process-wide, since those tools may wrap any module around the model. They
ignore every model that is not spread.
"""

import inspect
from collections.abc import Iterable, Iterator
from functools import cache, partial, partialmethod
from itertools import chain
from types import FrameType
from typing import Any
from weakref import WeakSet, ref

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

from tokenferry.errors import InvalidArgument
from tokenferry.experts._ranks import position
from tokenferry.integrations.transformers import _state_dict
from tokenferry.integrations.transformers._state_dict import refusal

# Under these names, PEFT's wrappers hold the module that they adapt.
_ADAPTED = ("base_layer", "original_module")
_ADAPTER = (
    "spread_experts: an adapter on the experts would be trained and saved as if all ranks had the"
    " same experts. Merge it before the call, or adapt only other layers: PEFT takes"
    ' "all-linear", "gate_proj", "up_proj" and "down_proj" to include the experts'
)
_FSDP = "FSDP would mix the experts of different ranks, unless it is told to ignore them"

_guards: "WeakSet[Guard]" = WeakSet()
_replaced = WeakIdKeyDictionary()  # From a parameter of all experts to its module and name.


def before_spreading(
    model: nn.Module, experts: list[nn.Module], group: dist.ProcessGroup | None
) -> None:
    """While the `experts` modules of a loaded model still hold all experts."""
    if any(isinstance(weight, DTensor) for one in experts for weight in one.parameters()):
        raise refusal("the experts must have plain, loaded weights, but they are sharded already")
    if position(group)[1] == 1:
        return
    inside = {module for one in experts for module in one.modules()}
    for parent in model.modules():
        for name, child in parent.named_children():
            if name in _ADAPTED and not inside.isdisjoint(child.modules()):
                raise InvalidArgument(_ADAPTER)
    for module in experts:
        for name, weight in module.named_parameters(recurse=False):
            _replaced[weight] = (ref(module), name)


def guard_experts(
    model: nn.Module, experts: list[nn.Module], group: dist.ProcessGroup | None
) -> None:
    """Once the `experts` modules hold only this rank's experts, in a group of several ranks."""
    _install_hooks()
    blocks = {child: parent for parent in model.modules() for child in parent.children()}
    for module in experts:
        block = blocks.get(module, module)  # The model may be just the experts.
        block.register_forward_pre_hook(Guard(module, block, group).before_forward)
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and not set(experts).isdisjoint(part.modules()):
            vars(part)["save_pretrained"] = partial(_state_dict.save_pretrained, part)


def refuse_backward(y: torch.Tensor) -> torch.Tensor:
    """For the output of experts that may have moved. An optimiser would still hold the old ones."""

    def refuse(_: torch.Tensor) -> None:
        raise refusal("a model has no backward pass after rebalance(), or with elastic=True")

    y = y.detach().requires_grad_()
    y.register_hook(refuse)
    return y.clone()


class Guard:
    """Watches one layer's experts. The module's hooks keep it alive."""

    def __init__(
        self, module: nn.Module, block: nn.Module, group: dist.ProcessGroup | None
    ) -> None:
        self.module = module
        self.block = block
        self.group = group
        self._rank = position(group)
        self.checked: WeakSet[DistributedDataParallel] = WeakSet()
        self._averaged_by: ref[DistributedDataParallel] | None = None
        module.register_state_dict_pre_hook(self._refuse_fsdp)
        module.register_state_dict_pre_hook(_refuse_accelerate)
        module.register_load_state_dict_pre_hook(_refuse_accelerate)
        module.register_load_state_dict_pre_hook(_refuse_a_trainer_that_resumes)
        module.register_state_dict_pre_hook(_refuse_adapted_biases)
        module.register_state_dict_post_hook(partial(_state_dict.mark, self._rank))
        module.register_load_state_dict_pre_hook(partial(_state_dict.check_marks, self._rank))
        _guards.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the model is spread too, but no DDP wraps it yet."""
        vars(self).update(state, checked=WeakSet(), _averaged_by=None)
        _guards.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"checked": None, "_averaged_by": None}

    def before_forward(self, *_: object) -> None:
        self._refuse_fsdp()
        if not torch.is_grad_enabled():
            return
        _install_global_norm()
        _install_global_overflow()
        wrapper = DistributedDataParallel._get_active_ddp_module()
        if wrapper is not None and wrapper not in self.checked:
            if self.names_in(wrapper.module) - wrapper.parameters_to_ignore:
                raise refusal("DistributedDataParallel must wrap the model after the call")
            self.checked.add(wrapper)

    def names_in(self, root: nn.Module) -> set[str]:
        own = {id(tensor) for tensor in chain(self.module.parameters(), self.module.buffers())}
        named = chain(root.named_parameters(), root.named_buffers())
        return {name for name, tensor in named if id(tensor) in own}

    def average_with(self, wrapper: DistributedDataParallel) -> None:
        """An expert's gradient is the sum over the ranks' losses, and DDP's are the mean."""
        if self._averaged_by is None:
            for weight in filter(torch.is_floating_point, self.module.parameters()):
                trained = weight.requires_grad  # A frozen one takes no hook, and may thaw later.
                weight.requires_grad_().register_hook(partial(_average, ref(self)))
                weight.requires_grad_(trained)
        self._averaged_by = ref(wrapper)

    @property
    def divisor(self) -> int:
        return 1 if self._averaged_by is None or self._averaged_by() is None else self._rank[1]

    def _refuse_fsdp(self, *_: object) -> None:
        if vars(self.module).get("_is_fsdp_managed_module"):
            raise refusal(_FSDP)


def _average(guard: "ref[Guard]", gradient: torch.Tensor | None) -> torch.Tensor | None:
    alive = guard()
    return gradient if alive is None or gradient is None else gradient / alive.divisor


@cache
def _install_hooks() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_wrap)
    register_optimizer_step_pre_hook(_before_step)


def _on_wrap(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Runs whenever a module gets a child. DDP gets its own before it broadcasts any weight."""
    if name in _ADAPTED and child is not None:
        wrapped = set(child.modules())
        if any(not wrapped.isdisjoint(guard.module.modules()) for guard in _guards):
            raise InvalidArgument(_ADAPTER)
    if name == "module" and isinstance(parent, DistributedDataParallel) and child is not None:
        _hide_from_ddp(parent, child)


def _hide_from_ddp(wrapper: Any, model: nn.Module) -> None:
    theirs = set(dist.get_process_group_ranks(wrapper.process_group))
    for guard in list(_guards):
        names = guard.names_in(model)
        if names:
            guard.checked.add(wrapper)
        if names <= wrapper.parameters_to_ignore:
            continue  # A caller who hides the experts also scales their gradients.
        ours = set(dist.get_process_group_ranks(guard.group or dist.group.WORLD))
        if len(ours & theirs) == 1:
            continue  # DDP runs between replicas of this rank's experts.
        if ours != theirs:
            raise refusal(
                f"DistributedDataParallel must have the experts' ranks, {sorted(ours)}, got"
                f" {sorted(theirs)}"
            )
        _refuse_a_trainer_that_saves()
        # DDP writes a dot before the names of the root module's own parameters, in one place.
        wrapper.parameters_to_ignore |= names | {f".{name}" for name in names if "." not in name}
        guard.average_with(wrapper)
        left = [p for n, p in model.named_parameters() if n not in wrapper.parameters_to_ignore]
        if not any(weight.requires_grad for weight in left):
            raise refusal("only experts are trained, so DistributedDataParallel has nothing to do")


def _refuse_a_trainer_that_saves() -> None:
    """Its first checkpoint would be refused, hours later. It has no hook, so this finds it among
    the callers of DDP."""
    for trainer in _calling_trainers():
        if trainer.args.save_strategy != "no":
            raise refusal(
                "Trainer's checkpoints would hold only one rank's experts. Pass"
                ' save_strategy="no", and call spread.save_pretrained on every rank'
            )


def _refuse_a_trainer_that_resumes(*_: object) -> None:
    """It would skip the experts' weights, and give the optimiser the state of all experts."""
    if any(_calling_trainers()):
        raise refusal(
            "Trainer cannot give each rank its own experts from a checkpoint. Pass the checkpoint"
            " to load_spread, and train without resume_from_checkpoint"
        )


def _calling_trainers() -> Iterator[Any]:
    """Only those of a whole model. An adapter's checkpoints hold no expert."""
    for frame in _callers_in("transformers.trainer"):
        trainer = frame.f_locals.get("self")
        if trainer is not None and not hasattr(trainer.model, "peft_config"):
            yield trainer


def _refuse_accelerate(*_: object) -> None:
    """accelerate writes rank 0's state dict for all ranks, in safetensors, which drops the marks.
    Its own hooks need the `Accelerator`, and `save_model` has none."""
    for frame in _callers_in("accelerate.accelerator"):
        if (method := frame.f_code.co_name) in ("save_state", "load_state", "save_model"):
            raise refusal(
                f"accelerate's {method} would take rank 0's experts for every rank's. Let each rank"
                " torch.save its own state dicts, or call spread.save_pretrained on every rank"
            )


def _refuse_adapted_biases(experts: nn.Module, *_: object) -> None:
    """With `bias="all"`, PEFT trains and saves the biases of listed experts, and wraps none."""
    trained = (name for name, weight in experts.named_parameters() if weight.requires_grad)
    if any(name.endswith(".bias") for name in trained) and any(
        _callers_in("peft.utils.save_and_load")
    ):
        raise refusal("an adapter with bias=\"all\" would hold only this rank's experts' biases")


def _callers_in(module: str) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == module:
            yield frame


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    if type(optimizer).__name__ == "ZeroRedundancyOptimizer":  # Its import warns.
        own = {id(weight) for guard in _guards for weight in guard.module.parameters()}
        if any(id(weight) in own for weight in weights):
            raise refusal("ZeroRedundancyOptimizer would give all ranks the same experts")
    elif _replaced and any(_has_trained_successor(w) for w in weights if w in _replaced):
        raise refusal(
            "the optimiser was made before the call, so it would not update this rank's experts."
            " Make it afterwards"
        )


def _has_trained_successor(whole: nn.Parameter) -> bool:
    module, name = _replaced[whole]
    own = getattr(module(), name, whole)
    return own is not whole and own.grad is not None


@cache
def _install_global_overflow() -> None:
    """`GradScaler` has no hook. It looks for overflows only here, also for fused optimisers."""
    scaler: Any = torch.amp.GradScaler
    scaler._unscale_grads_ = partialmethod(_unscale, scaler._unscale_grads_)


def _unscale(
    scaler: Any,
    local_unscale: Any,
    optimizer: torch.optim.Optimizer,
    inv_scale: torch.Tensor,
    *rest: Any,
    **named: Any,
) -> Any:
    """After an overflow in one rank's experts, all ranks skip the step and lower the scale."""
    found = local_unscale(scaler, optimizer, inv_scale, *rest, **named)
    # By block, since an optimiser from before the call has the router but maybe no expert.
    group_of = {id(p): guard.group for guard in _guards for p in guard.block.parameters()}
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    groups = dict.fromkeys(group_of[id(one)] for one in weights if id(one) in group_of)
    if not groups:
        return found
    overflow = sum((one.to(inv_scale.device) for one in found.values()), inv_scale.new_zeros(()))
    for group in groups:
        dist.all_reduce(overflow, dist.ReduceOp.MAX, group)
    return {overflow.device: overflow.clamp(max=1)}


@cache
def _install_global_norm() -> None:
    """PyTorch's norm has no hook. `clip_grad_norm_` looks it up under the first of these names, and
    accelerate under the second."""
    local_norm = clip_grad._get_total_norm
    clip_grad._get_total_norm = partial(_total_norm, local_norm, True)
    nn.utils.get_total_norm = partial(_total_norm, local_norm, False)


def _total_norm(
    local_norm: Any,
    clipping: bool,
    tensors: Iterable[torch.Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *rest: Any,
    **named: Any,
) -> Any:
    """The norm of the whole model's gradients, with the same bits on all ranks."""
    gradients = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    group_of = {id(p.grad): guard.group for guard in _guards for p in guard.module.parameters()}
    groups = dict.fromkeys(group_of[id(one)] for one in gradients if id(one) in group_of)
    # A caller who asks for the norm of the experts alone combines the ranks' norms itself.
    if not groups or (not clipping and all(id(one) in group_of for one in gradients)):
        return local_norm(gradients, norm_type, error_if_nonfinite, *rest, **named)

    def norm(part: Iterable[torch.Tensor]) -> Any:
        # A rank may have no expert, and an empty tensor has no infinity norm.
        filled = [tensor for tensor in part if tensor.numel()]
        found = local_norm(filled, norm_type, False, *rest, **named)
        whole = found.full_tensor() if isinstance(found, DTensor) else found
        return whole.to(gradients[0].device, torch.float32)

    norms = [norm(one for one in gradients if id(one) not in group_of)]
    for group in groups:
        own = norm(one for one in gradients if id(one) in group_of and group_of[id(one)] is group)
        gathered = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
        dist.all_gather(gathered, own, group=group)
        norms += gathered
    return local_norm(norms, norm_type, error_if_nonfinite)
