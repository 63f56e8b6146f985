"""Refuses, with the reason, a vLLM or a configuration that the plugin would serve wrongly."""

import inspect
from typing import Any

import torch

from tokenferry.credentials import Credentials
from tokenferry.errors import InvalidArgument

VARIABLE = "TOKENFERRY_VLLM_EXPERTS"
FACTORY = "make_moe_prepare_and_finalize_naive_dp_ep"

# The CPU's kernels ignore `expert_map`. These take top-k from the shape of their ids, so a row can
# have one local expert.
_CPU_KERNELS = {f"{maker}CPUUnquantizedExperts" for maker in ("", "X86", "Arm", "Power")}


def refusal(what: str) -> InvalidArgument:
    return InvalidArgument(f"{VARIABLE}: cannot serve {what}")


def check_hook(module: Any, factory: Any, base: type, own: type) -> None:
    """That `module` still calls its `FACTORY` as ours takes it, and that `own` fits its `base`."""
    theirs = getattr(module, FACTORY, None)
    caller = getattr(module, "maybe_make_prepare_finalize", None)
    if theirs is None or caller is None or FACTORY not in caller.__code__.co_names:
        raise refusal(f"this vLLM, which does not make its exchange with {FACTORY}")
    if missing := getattr(own, "__abstractmethods__", None):
        raise refusal(f"this vLLM, which also asks for {', '.join(sorted(missing))}")
    methods = [name for name, value in vars(own).items() if inspect.isfunction(value)]
    pairs = {name: (getattr(base, name, None), vars(own)[name]) for name in methods}
    for name, (expected, given) in (pairs | {FACTORY: (theirs, factory)}).items():
        if not name.startswith("_") and _parameters(expected) != _parameters(given):
            raise refusal(f"this vLLM, whose {name} does not take {', '.join(_parameters(given))}")


def check_modular(monolithic: bool) -> None:
    if monolithic:
        raise refusal(
            "a monolithic experts' kernel, which routes by itself; choose another with"
            " --moe-backend, such as triton, deep_gemm, cutlass or marlin"
        )


def check_config(config: Any, layer: Any) -> None:
    """`config` is a `VllmConfig`, and `layer` a `FusedMoEConfig`."""
    parallel = config.parallel_config
    reasons = {
        "data parallelism without --enable-expert-parallel": not layer.use_ep,
        "dual-batch overlap, whose two threads would share one exchange": parallel.use_ubatching,
        "--enable-elastic-ep, which changes the ranks under it": parallel.enable_elastic_ep,
        "prefill context parallelism": layer.pcp_size > 1,
        "LoRA, since a row would arrive without its adapter's number": layer.is_lora_enabled,
        "shared experts that AITER fuses with the others": layer.aiter_fmoe_shared_expert_enabled,
        "a compiled model on the CPU, where vLLM traces into the exchange; pass --enforce-eager": (
            torch.device(layer.device).type == "cpu" and bool(config.compilation_config.mode)
        ),
    }
    for reason, holds in reasons.items():
        if holds:
            raise refusal(reason)


def needs_local_ids(kernel: Any) -> bool:
    if torch.device(kernel.moe_config.device).type != "cpu":
        return False
    if getattr(kernel, "_use_zentorch", False):
        raise refusal("zentorch's kernel, which needs two experts for a row")
    if (name := type(kernel).__name__) not in _CPU_KERNELS:
        raise refusal(f"{name}; on the CPU it serves only experts that are not quantised")
    return True


def check_expert_map(expert_map: torch.Tensor | None, local: list[int], num_experts: int) -> None:
    """That vLLM has loaded the experts whose rows this rank gets. It waits for the device."""
    numbers = {expert: number for number, expert in enumerate(local)}
    expected = [numbers.get(expert, -1) for expert in range(num_experts)]
    if expert_map is None or expert_map.tolist() != expected:
        raise refusal("experts that are not placed on the ranks in contiguous runs")


def group_options(additional_config: object) -> dict[str, Any]:
    """The arguments for `ExpertGroup` in vLLM's `--additional-config`."""
    given = additional_config if isinstance(additional_config, dict) else {}
    options = given.get("tokenferry_experts", {})
    if not isinstance(options, dict) or options.keys() - {"algorithm", "credentials", "timeout"}:
        raise InvalidArgument(
            f"{VARIABLE}: tokenferry_experts may have algorithm, credentials and timeout,"
            f" got {options!r}"
        )
    if "credentials" not in options:
        return options
    try:
        return options | {"credentials": Credentials(**options["credentials"])}
    except TypeError as error:
        raise InvalidArgument(
            f"{VARIABLE}: credentials must have certificate, key, ca and allowed_names"
        ) from error


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters) if callable(function) else []
