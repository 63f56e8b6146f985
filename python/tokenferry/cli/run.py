"""`tokenferry run`: its options and its report."""

from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenferry._text import printable
from tokenferry.cli import launch, output
from tokenferry.errors import Error

if TYPE_CHECKING:
    from tokenferry.run.answering import Answer


class DtypeChoice(StrEnum):
    AUTO = "auto"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


def run(
    model: Annotated[str, typer.Option(help="A Hugging Face model: its name or its folder.")],
    context: Annotated[Path, typer.Option(help="A UTF-8 text file.", exists=True, dir_okay=False)],
    prompt: Annotated[str, typer.Option(help="The question about it.")],
    ranks: Annotated[
        int | None, typer.Option(min=1, max=64, help="Default: torchrun's, or 1.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 64,
    device: launch.DeviceOption = launch.DeviceChoice.AUTO,
    dtype: Annotated[
        DtypeChoice, typer.Option(help="auto is the model's own, or float32 where that is faster.")
    ] = DtypeChoice.AUTO,
    json: output.JsonFlag = False,
) -> None:
    """Answer with experts spread over ranks and the context restored from host memory."""
    with (
        launch.ranks(ranks, 1, device, any_device=True) as rank,
        output.progress(rank.index == 0) as step,
    ):
        try:
            from tokenferry.run import answering
        except ModuleNotFoundError as error:
            raise Error(f"run needs transformers: pip install transformers ({error})") from error
        job = answering.Job(model, context, prompt, max_new_tokens, dtype.value)
        answer = answering.answer(job, rank.device, step)
    if answer is None:
        return
    if json:
        output.print_json(asdict(answer))
    else:
        _print(answer)


def _print(answer: "Answer") -> None:
    print(f"\n{printable(answer.answer)}\n")
    experts = f"{answer.local_experts} of {answer.experts} on rank 0" if answer.experts else "none"
    restored = f"{answer.restored_tokens:,} of {answer.prompt_tokens:,} tokens"
    device = answer.device_name if answer.device != "cpu" else "CPU"
    rows = [
        ("Device", ", ".join(filter(None, [device, answer.instruction_set]))),
        ("Back end", answer.backend),
        ("Experts of a layer", experts),
        ("Restored from host memory", f"{restored}, {output.amount(answer.restored_bytes)}"),
        ("First token, cold", output.duration(answer.cold_seconds)),
        (
            "First token, restored",
            f"{output.duration(answer.restored_seconds)}"
            f" ({answer.cold_seconds / answer.restored_seconds:.1f} times as fast)",
        ),
        ("The two first tokens", "the same" if answer.same_first_token else "differ"),
    ]
    if answer.experts:
        share = f"{answer.exchange_share:.1%}, with the wait for other ranks' experts"
        rows.append(("Time in the exchange", share))
    where = f"{answer.ranks} rank{'s' * (answer.ranks > 1)} on {answer.device}, {answer.dtype}"
    output.print_table(f"{answer.model}, {where}", None, rows)
