"""Figures go to standard output, and progress to standard error."""

import json
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.status import Status
from rich.table import Table
from rich.text import Text

from tokenferry._text import printable

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(title: str, header: Sequence[str] | None, rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_header=header is not None, show_edge=False)
    for name in header or [""] * len(rows[0]):
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    console.print(Text(printable(title), style="bold"), soft_wrap=True)
    console.print(table)
    console.print()


def say(sentences: str, lead: str = "", end: str = "\n") -> None:
    width = max(min(shutil.get_terminal_size().columns, 100), 40)
    lines = textwrap.wrap(
        sentences, width - len(lead), break_long_words=False, break_on_hyphens=False
    )
    print(lead + f"\n{' ' * len(lead)}".join(lines), end=end)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def amount(size: float) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20)):
        if size >= 2**power:
            return f"{size / 2**power:.1f} {unit}"
    return f"{size / 2**10:.1f} KiB"


@contextmanager
def native_output_to_stderr() -> Iterator[None]:
    """UCX, NCCL and PyTorch 2.10's Gloo log to standard output, which would spoil `--json`."""
    usual = sys.__stdout__
    if usual is None or sys.stdout is not usual:
        yield
        return
    usual.flush()
    with os.fdopen(os.dup(1), "w", 1, usual.encoding, usual.errors) as own, redirect_stdout(own):
        os.dup2(2, 1)
        try:
            yield
        finally:
            os.dup2(own.fileno(), 1)


@contextmanager
def progress(shown: bool = True) -> Iterator[Callable[[str], None]]:
    """Yields a function that names the current step: a spinner on a terminal, else a line each."""
    console = Console(stderr=True, quiet=not shown)
    if not (shown and console.is_terminal):
        yield lambda step: console.print(Text(printable(step) + " ..."), soft_wrap=True)
        return
    with Status("", console=console, refresh_per_second=2) as status:
        yield lambda step: status.update(Text(printable(step)))
