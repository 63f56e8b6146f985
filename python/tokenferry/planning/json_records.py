"""Reads JSON one record at a time, so that memory follows a record's size and not the file's."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenferry import _native
from tokenferry.planning.files import decoded, shown

MOST_RECORDS = 2_000_000
_MOST_VALUES = 10_000_000
_MOST_MEMBERS = 2_000_000
_BLANKS = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte order marks.


class Record(NamedTuple):
    value: Any
    text: str
    offset: int
    item: int
    """Its position from 1 in an outermost list, which then is what `offset` points at; or 0."""

    def where(self, noun: str) -> str:
        line = self.text.count("\n", 0, self.offset) + 1
        return f"{noun} {self.item} of the list at line {line}" if self.item else f"line {line}"


def records(data: bytes) -> Iterator[Record]:
    """Each outermost value, as in JSON Lines; of a list, each item. Raises ValueError."""
    text = decoded(data)
    limits = _native.JsonLimits(0, len(data), len(data), _MOST_VALUES, _MOST_MEMBERS)
    if (within := limits.feed(data)) < len(data):
        line = data.count(b"\n", 0, within) + 1
        raise ValueError(f"line {line} has {limits.problem}")
    del data
    try:
        for count, record in enumerate(_parsed(text), start=1):
            if count > MOST_RECORDS:
                raise ValueError(f"must have at most {MOST_RECORDS:,} records; take a part")
            if record is not None:
                yield record
    except json.JSONDecodeError as error:
        near = text[error.pos : error.pos + 80].partition("\n")[0].strip()
        got = f", got {shown(near)}" if near else ""
        raise ValueError(
            f"line {error.lineno} is not JSON ({error.msg.lower()}{got}); the file must be valid"
            " JSON or JSON Lines, with no title or comment"
        ) from None


def _parsed(text: str) -> Iterator[Record | None]:
    """None stands for the end of a list, so that empty lists count against the limit too."""

    def skip(at: int) -> int:
        blanks = _BLANKS.match(text, at)
        return blanks.end() if blanks else at

    decode = json.JSONDecoder().raw_decode
    at = 0
    while (start := skip(at)) < len(text):
        if text[start] != "[":
            value, at = decode(text, start)
            yield Record(value, text, start, 0)
            continue
        at, item = skip(start + 1), 0
        while not text.startswith("]", at):
            if item and not text.startswith(",", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
            value, end = decode(text, skip(at + 1) if item else at)
            at, item = skip(end), item + 1
            yield Record(value, text, start, item)
        at += 1
        yield None
