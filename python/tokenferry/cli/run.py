"""`tokenferry run`: its options, its chat and its report."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from enum import StrEnum
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import torch
import typer

from tokenferry._backends import usable_device
from tokenferry._text import printable
from tokenferry.cli import launch, output
from tokenferry.errors import Error, InvalidArgument

if TYPE_CHECKING:
    from tokenferry.run.answering import Answer
    from tokenferry.run.chatting import Chat


class DtypeChoice(StrEnum):
    AUTO = "auto"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


def run(
    model: Annotated[str, typer.Option(help="A Hugging Face model: its name or its folder.")],
    context: Annotated[
        Path | None, typer.Option(help="A UTF-8 text file.", exists=True, dir_okay=False)
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(help="One question. Default: a chat, a line for each question.")
    ] = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, max=64, help="Default: torchrun's, or 1.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest answer. Default: 1024, or 64 if timed.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=2, help="The longest chat. Default: the context and 8192.")
    ] = None,
    disk: Annotated[
        Path | None, typer.Option(help="A folder that keeps KV between runs.", file_okay=False)
    ] = None,
    disk_capacity: Annotated[
        str | None, typer.Option(help="Such as 20GiB. Default: half of the free space.")
    ] = None,
    key_file: Annotated[
        Path | None,
        typer.Option(
            envvar="TOKENFERRY_KEY_FILE", help="Seals --disk. Default: one made on first use."
        ),
    ] = None,
    device: Annotated[
        str, typer.Option(help="Any that PyTorch knows. auto is an accelerator, if there is one.")
    ] = "auto",
    dtype: Annotated[
        DtypeChoice, typer.Option(help="auto is the model's own, or float32 where that is faster.")
    ] = DtypeChoice.AUTO,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run Python code that comes with the model.")
    ] = False,
    json: output.JsonFlag = False,
) -> None:
    """Chat with a model whose experts are spread over ranks, and keep its context's KV."""
    timed = context is not None and prompt is not None and disk is None
    if disk_capacity is not None and disk is None:
        raise InvalidArgument("--disk-capacity needs --disk")
    named = None if device in list(launch.DeviceChoice) else usable_device("--device", device)
    choice = launch.DeviceChoice.CPU if named else launch.DeviceChoice(device)
    with launch.ranks(ranks, 1, choice, any_device=True) as rank:
        try:
            from tokenferry.run import answering, chatting, loading
        except ModuleNotFoundError as error:
            raise Error(f"run needs transformers: pip install transformers ({error})") from error
        own = rank.device if named is None else _take(named, rank.index)
        longest = max_new_tokens or (64 if timed else 1024)
        job = loading.Job(
            model, context, prompt, longest, dtype.value, max_tokens, trust_remote_code
        )
        if not timed:
            with ExitStack() as stack:
                with output.progress(rank.index == 0) as step:
                    tier = chatting.Disk(disk, disk_capacity, key_file) if disk else None
                    chat = stack.enter_context(chatting.start(job, tier, own, step))
                if chat is not None:
                    _converse(chat, prompt, json)
            return
        with output.progress(rank.index == 0) as step:
            answer = answering.answer(job, own, step)
    if answer is None:
        return
    if json:
        output.print_json(asdict(answer))
    else:
        _print(answer)


def _take(device: torch.device, rank: int) -> torch.device:
    """Without an index, the ranks of a host take its devices in turn."""
    if device.type == "cpu":
        return torch.device("cpu")
    module = torch.get_device_module(device)
    if device.index is None:
        local_rank = int(os.environ.get("LOCAL_RANK", rank))
        device = torch.device(device.type, local_rank % module.device_count())
    if module.device_count() > 1:  # A kind of which there is only ever one has no such call.
        module.set_device(device)
    return device


def _converse(chat: "Chat", prompt: str | None, as_json: bool) -> None:
    def show(text: str) -> None:
        if not as_json:
            print(printable(text), end="", flush=True)

    for question in _questions() if prompt is None else [prompt]:
        turn = chat.ask(question, show)
        print(dumps(asdict(turn)) if as_json else "", flush=True)
        if turn.cut_off and not as_json:
            print(f"(cut off after {turn.new_tokens:,} tokens)", file=sys.stderr)


def _questions() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("\n> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
            line.encode()
        except UnicodeError:
            raise InvalidArgument("the questions must be UTF-8 text") from None
        if not line:
            return
        if line.strip():
            yield line.strip()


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
