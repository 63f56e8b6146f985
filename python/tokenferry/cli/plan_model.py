"""`tokenferry plan --model`: memory and exchange time for a range of rank counts."""

from collections.abc import Callable
from math import ceil
from typing import TYPE_CHECKING, Any

from tokenferry import _native
from tokenferry._text import printable
from tokenferry.cli import output

if TYPE_CHECKING:
    from tokenferry.planning.models import Model

# Published sizes. Those of the other platforms vary, or are not known.
_MEMORY_GIB = {"h100": 80, "h800": 80, "h20": 96, "ascend-910a3": 64}
_USABLE = 0.9
_MOST_RANKS = 256


def device_memory(platform: str | None) -> int | None:
    if platform is None:
        return min((gpu.memory_bytes for gpu in _native.cuda_info().gpus), default=None)
    return _MEMORY_GIB.get(platform.lower(), 0) * 2**30 or None


def usual_ranks(experts: int, most: int) -> list[int]:
    return [2**power for power in range(17) if 2**power <= min(experts, most, _MOST_RANKS)]


def figures(
    model: "Model",
    counts: list[int],
    exchange: Callable[[int], dict[str, Any]],
    *,
    tokens: int,
    context: int,
    memory: int | None,
) -> dict[str, Any]:
    """`exchange` gives what `plan` says of a number of ranks."""
    sequence = model.cache.sequence_bytes(context)
    # The batch that the experts read, and the one that they write.
    rows = 2 * tokens * model.top_k * model.hidden * model.element_bytes
    plans: list[dict[str, Any]] = []
    for ranks in counts:
        plan, held = exchange(ranks), ceil(model.experts / ranks)
        chosen = next(c for c in plan["candidates"] if c["algorithm"] == plan["chosen"])
        weights = model.shared_bytes + held * model.expert_bytes
        room = None if memory is None else max(int(memory * _USABLE) - weights - rows, 0)
        layer_us = chosen["dispatch_us"] + chosen["combine_us"] if ranks > 1 else 0
        plans.append(
            plan
            | {"experts_a_rank": held, "weight_bytes": weights, "kv_room_bytes": room}
            | {"sequences": None if room is None else room // sequence}
            | {"fits": None if room is None else room >= sequence}
            | {"layer_us": round(layer_us, 3), "step_us": round(layer_us * model.expert_layers, 3)}
        )
    assumed = [
        "each rank has its own experts, all other weights, and its own sequences, with no tensor or"
        " pipeline parallelism",
        f"KV has {8 * model.element_bytes} bits, and routing is even",
        *model.assumed,
    ]
    if memory is not None:
        assumed.append(
            f"{1 - _USABLE:.0%} of the memory goes to other activations and to buffers, and"
            f" {output.amount(rows)} to the experts' rows"
        )
    described = {k: v for k, v in vars(model).items() if k not in ("cache", "assumed")}
    return {
        "modelled": True,
        "platform": plans[0]["platform"],
        "model": described | {"kv_token_bytes": model.cache.token_bytes},
        "tokens": tokens,
        "context": context,
        "sequence_bytes": sequence,
        "row_bytes": rows,
        "memory_bytes": memory,
        "plans": plans,
        "assumed": assumed + plans[0]["assumed"],
    }


def show(report: dict[str, Any]) -> None:
    model, plans, memory = report["model"], report["plans"], report["memory_bytes"]
    weights = model["shared_bytes"] + model["experts"] * model["expert_bytes"]
    words = f"{model['family']}: {model['parameters']:,} parameters in {output.amount(weights)}"
    words += f" ({model['quantisation'] or str(8 * model['element_bytes']) + ' bits'})."
    words += f" {model['expert_layers']} layers of H {model['hidden']} route to the top"
    words += f" {model['top_k']} of {model['experts']} experts"
    words += f" in {model['top_groups']} of {model['groups']} groups" * (model["groups"] > 1)
    words += f". A sequence of {report['context']:,} tokens caches"
    output.say(f"{words} {output.amount(report['sequence_bytes'])}.", end="\n\n")
    rows = []
    for plan in plans:
        row = [f"{plan['ranks']:,}", output.amount(plan["weight_bytes"])]
        if memory is not None:
            fitting = [output.amount(plan["kv_room_bytes"]), f"{plan['sequences']:,}"]
            row += fitting if plan["fits"] else ["too little", "0"]
        times = [output.duration(plan[key] / 1e6) for key in ("layer_us", "step_us")]
        mark = " *" * bool(plan["outside_fitted_range"])
        rows.append(row + ([plan["chosen"] + mark, *times] if plan["ranks"] > 1 else [""] * 3))
    title = f"Modelled, not measured: a rank of {report['platform']}"
    title += f" with {output.amount(memory)}" if memory else ""
    header = ("Ranks", "Weights", *["KV room", "Sequences"] * bool(memory))
    header += ("Exchange", "A layer", "All layers")
    output.print_table(f"{title}, {report['tokens']:,} tokens a step", header, rows)
    if memory is None:
        print("Give --memory, that of one device, to see what fits.")
    elif fit := [plan["ranks"] for plan in plans if plan["fits"]]:
        print(f"Of these, the fewest ranks that fit: {min(fit):,}")
    else:
        print("None of these fits.")
    if any(plan["outside_fitted_range"] for plan in plans if plan["ranks"] > 1):
        print("* Outside the fitted range, so the times may be far off.")
    for note in filter(
        None, [plans[0]["constants"], *(f"Assumed: {n}" for n in report["assumed"])]
    ):
        print(printable(note))
