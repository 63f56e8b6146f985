"""Turns a context file and a question into tokens."""

import io
from pathlib import Path
from typing import Any

from tokenferry._arguments import utf8
from tokenferry.errors import InvalidArgument
from tokenferry.planning.files import open_file

_MOST_CHARACTERS_A_TOKEN = 32
_MARKER = "\ue000"  # A private-use character, which no template holds.


def read_context(path: Path, max_tokens: int) -> str:
    limit = max_tokens * _MOST_CHARACTERS_A_TOKEN
    try:
        with io.TextIOWrapper(open_file(path), encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InvalidArgument(f"--context: {path} is not UTF-8 text; save it as UTF-8")
    if len(text) > limit:
        raise InvalidArgument(f"--context: {path} is far more than the model's {max_tokens} tokens")
    if not text.strip():
        raise InvalidArgument(f"--context: {path} is empty")
    return text.strip()


def tokenize(tokenizer: Any, context: str, question: str) -> tuple[list[int], list[int]]:
    """The tokens up to the end of the context, which no question changes, and the rest."""
    if not utf8("run", "--prompt", question).strip():
        raise InvalidArgument("--prompt must not be empty")

    def encode(text: str, *, from_user: bool) -> list[int]:
        # In the user's text, the spelling of a control token is only text.
        ids: list[int] = tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=from_user, verbose=False
        )
        return ids

    opening, closing = tokenizer.bos_token or "", "\n"
    if tokenizer.chat_template:
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": _MARKER}], tokenize=False, add_generation_prompt=True
        )
        opening, _, closing = chat.partition(_MARKER)
    return (
        encode(opening, from_user=False) + encode(context, from_user=True),
        encode(f"\n\n{question}", from_user=True) + encode(closing, from_user=False),
    )
