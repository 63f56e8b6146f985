"""Reads a trace of requests in Mooncake's format."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tokenferry import _native
from tokenferry.errors import InvalidArgument
from tokenferry.planning.files import shown

MOST_MIB = 128
_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # Files that were joined keep their byte order marks.


class Requests(NamedTuple):
    ids: list[int]  # The whole blocks of one prompt after another.
    lengths: list[int]  # How many each prompt has.


def read_requests(path: Path, block_tokens: int) -> Requests:
    """In the order of their timestamps, where all have one."""
    try:
        return _requests(_text(path), block_tokens)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidArgument(f"trace {path}: is a damaged gzip file: {error}") from None
    except OSError as error:
        raise InvalidArgument(f"trace {path}: cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise InvalidArgument(f"trace {path}: {error}") from None


def _text(path: Path) -> str:
    most = MOST_MIB << 20
    with path.open("rb") as file:
        packed = file.peek(2).startswith(b"\x1f\x8b")
        data = (gzip.GzipFile(fileobj=file) if packed else file).read(most + 1)
    if len(data) > most:
        raise ValueError(f"must be at most {MOST_MIB} MiB of text, and is larger; take a part")
    try:
        if b"\0" not in data:
            return data.decode()
    except UnicodeDecodeError:
        pass
    raise ValueError("is not UTF-8 text; save it as UTF-8, plain or with gzip")


def _requests(text: str, block_tokens: int) -> Requests:
    numbers: dict[int | str, int] = {}
    times: list[Any] = []
    prompts: list[list[int]] = []
    blocks = 0
    for start, item, request in _values(text):
        try:
            ids = _whole_blocks(request, block_tokens)
        except ValueError as error:
            line = text.count("\n", 0, start) + 1
            where = f"request {item} of the list at line {line}" if item else f"line {line}"
            raise ValueError(f"{where}: {error}") from None
        blocks += len(ids)
        if blocks > _native.MAX_REPLAYED_CHUNKS:
            raise ValueError(
                f"must have at most {_native.MAX_REPLAYED_CHUNKS:,} blocks; take a part"
            )
        times.append(request.get("timestamp"))
        prompts.append([numbers.setdefault(one, len(numbers)) for one in ids])
    if not prompts:
        raise ValueError("holds no requests")
    if not blocks:
        raise ValueError(f"holds no prompt with a whole block of {block_tokens} tokens")
    if None not in times:
        prompts = [prompts[i] for i in sorted(range(len(times)), key=times.__getitem__)]
    return Requests([one for ids in prompts for one in ids], [len(ids) for ids in prompts])


def _values(text: str) -> Iterator[tuple[int, int, Any]]:
    """Each JSON value with its offset, and its position from 1 if it is an item of a list."""
    decoder = json.JSONDecoder()
    end = 0
    while found := _NOT_BLANK.search(text, end):
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            near = text[error.pos : error.pos + 80].partition("\n")[0].strip()
            raise ValueError(
                f"line {error.lineno} is not JSON ({error.msg.lower()}"
                f"{f', got {shown(near)}' if near else ''}); a trace has a request on each line"
                " and no title"
            ) from None
        except RecursionError:
            raise ValueError("is nested too deeply to be a trace") from None
        for item, one in enumerate(value, 1) if isinstance(value, list) else [(0, value)]:
            yield found.start(), item, one


def _whole_blocks(request: Any, block_tokens: int) -> list[int | str]:
    if not isinstance(request, dict) or "hash_ids" not in request:
        raise ValueError(f'a request must be an object with "hash_ids", got {shown(request)}')
    ids = request["hash_ids"]
    if not isinstance(ids, list):
        raise ValueError(f"hash_ids must be a list, got {shown(ids)}")
    if not set(map(type, ids)) <= {int, str}:
        wrong = next(one for one in ids if type(one) not in (int, str))
        raise ValueError(f"hash_ids must be integers or strings, got {shown(wrong)}")
    time = request.get("timestamp")
    if time is not None and (type(time) not in (int, float) or time != time):
        raise ValueError(f"timestamp must be a number, got {shown(time)}")
    tokens: Any = request.get("input_length")
    if type(tokens) not in (int, float) or not tokens >= 0 or tokens % 1 != 0:
        raise ValueError(f"input_length must be a whole number from 0 up, got {shown(tokens)}")
    whole, rest = divmod(int(tokens), block_tokens)
    if len(ids) not in (whole, whole + bool(rest)):
        raise ValueError(
            f"{len(ids)} hash_ids do not fit an input_length of {shown(tokens)} in blocks of"
            f" {block_tokens} tokens; give the trace's block size with --block-tokens"
        )
    return ids[:whole]
