"""Turns a context file and a conversation into tokens."""

import io
from collections.abc import Sequence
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


def tokenize(
    tokenizer: Any, context: str, question: str, earlier: Sequence[tuple[str, str]] = ()
) -> tuple[list[int], list[int]]:
    """The tokens up to the end of the context, which no question changes, and the rest.

    `earlier` holds the questions and answers so far. The context opens the first question.
    """
    if not utf8("run", "--prompt", question).strip():
        raise InvalidArgument("--prompt must not be empty")

    def encode(text: str, *, from_user: bool) -> list[int]:
        # In the user's text, the spelling of a control token is only text.
        ids: list[int] = tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=from_user, verbose=False
        )
        return ids

    questions = [*(asked for asked, _ in earlier), question]
    opening, *closings = _frame(tokenizer, [answer for _, answer in earlier]).split(_MARKER)
    if len(closings) != len(questions):
        raise InvalidArgument("--model: its chat template must show each question once")
    if context:
        questions[0] = f"\n\n{questions[0]}"
    rest = []
    for asked, closing in zip(questions, closings, strict=True):
        rest += encode(asked, from_user=True) + encode(closing, from_user=False)
    return encode(opening, from_user=False) + encode(context, from_user=True), rest


def _frame(tokenizer: Any, answers: list[str]) -> str:
    """The conversation as the model reads it, with a marker for each question."""
    answers = [answer.replace(_MARKER, "") for answer in answers]
    if not tokenizer.chat_template:
        turns = "".join(f"{_MARKER}\n{answer}\n\n" for answer in answers)
        return f"{tokenizer.bos_token or ''}{turns}{_MARKER}\n"
    messages = [{"role": "user", "content": _MARKER}]
    for answer in answers:
        messages += [{"role": "assistant", "content": answer}, messages[0]]
    return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
