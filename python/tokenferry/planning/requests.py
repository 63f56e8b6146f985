"""Reads traces of requests: Mooncake's, kv-cache-tester's conversations, and OpenAI's."""

import gzip
import zlib
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tokenferry import _native
from tokenferry.errors import InvalidArgument
from tokenferry.planning import json_records, openai_log
from tokenferry.planning.files import as_whole, open_file, shown

MOST_MIB = 128
_USUAL_BLOCK_TOKENS = 512
_USUAL_CHUNK_TOKENS = 256
_MOST_PROMPT_BLOCKS = 1_000_000


class Requests(NamedTuple):
    ids: NDArray[np.int32]  # The whole blocks of one prompt after another.
    lengths: list[int]  # How many each prompt has.
    block_tokens: int
    log: openai_log.Log | None  # If they are OpenAI's.


def read_requests(
    paths: Sequence[Path],
    block_tokens: int | None = None,
    model: str | None = None,
    media_tokens: int = 0,
    advance: Callable[[int], None] = lambda _: None,
) -> Requests:
    """In the order of their times, where all have one. A folder stands for its JSON files.
    `advance` hears how many prompts have been tokenised."""
    trace = _Trace(block_tokens, openai_log.Log(model, media_tokens), advance)
    try:
        for given in paths:
            path = given
            for path in _files(given):
                trace.read(path)
        path = paths[0]
        return trace.finish()
    except InvalidArgument:  # Of the model, and of no file.
        raise
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidArgument(f"trace {path}: is a damaged gzip file: {error}") from None
    except OSError as error:
        raise InvalidArgument(f"trace {path}: cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise InvalidArgument(f"trace {path}: {error}") from None


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    endings = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
    if files := sorted(f for f in path.iterdir() if f.name.endswith(endings) and f.is_file()):
        return files
    raise ValueError("is a folder without a .json or .jsonl file")


class _Trace:
    def __init__(
        self, block_tokens: int | None, log: openai_log.Log, advance: Callable[[int], None]
    ) -> None:
        self._log, self._advance = log, advance
        self._logged: bool | None = None
        self._block_tokens = block_tokens
        self._room = MOST_MIB << 20
        self._ids = array("i")
        self._lengths: list[int] = []
        self._times: list[float | None] = []
        self._numbers: dict[object, int] = {}
        self._scopes = 0

    def read(self, path: Path) -> None:
        for record in json_records.records(self._bytes(path)):
            try:
                self._add(record.value, 0, 0)
            except InvalidArgument:
                raise
            except ValueError as error:
                raise ValueError(f"{record.where('request')}: {error}") from None

    def finish(self) -> Requests:
        block_tokens = self._block_tokens or _USUAL_BLOCK_TOKENS
        if not self._lengths:
            raise ValueError("holds no requests")
        if not self._ids:
            raise ValueError(f"holds no prompt with a whole block of {block_tokens} tokens")
        ids, lengths = np.asarray(self._ids, np.int32), np.array(self._lengths)
        if None not in self._times:
            order = np.argsort(np.array(self._times), kind="stable")
            ends, lengths = lengths.cumsum()[order], lengths[order]
            ids = ids[np.repeat(ends - lengths.cumsum(), lengths) + np.arange(len(ids))]
        return Requests(ids, lengths.tolist(), block_tokens, self._log if self._logged else None)

    def _bytes(self, path: Path) -> bytes:
        with open_file(path) as file:
            packed = file.peek(2).startswith(b"\x1f\x8b")
            data = (gzip.GzipFile(fileobj=file) if packed else file).read(self._room + 1)
        self._room -= len(data)
        if self._room < 0:
            raise ValueError(f"the traces must be at most {MOST_MIB} MiB of text; take a part")
        return data

    def _add(self, entry: Any, scope: int, since: float, sharing: bool = False) -> None:
        """An entry is a request, or a conversation, which may hold its sub-agents' conversations.

        Ids mean the same within a `scope`, and times count from `since`. With `sharing`, a
        conversation stays in the scope of the one around it.
        """
        hashed = isinstance(entry, dict) and ("hash_ids" in entry or "requests" in entry)
        if not hashed and not (isinstance(entry, dict) and openai_log.is_request(entry)):
            raise ValueError(
                'a request must be an object with "hash_ids", "messages", "prompt" or "body", or a'
                f' conversation with "requests", got {shown(entry)}'
            )
        time = _time(entry)
        if "hash_ids" in entry or not hashed:
            self._add_request(entry, scope, None if time is None else since + time)
            return
        if not isinstance(entry["requests"], list):
            raise ValueError(f"requests must be a list, got {shown(entry['requests'])}")
        if "block_size" in entry:
            self._agree_on_blocks(entry["block_size"])
        reach = entry.get("hash_id_scope")
        if reach not in (None, "per_context", "local", "global"):
            raise ValueError(
                f"hash_id_scope must be per_context, local or global, got {shown(reach)}"
            )
        if reach == "global":
            scope = 0
        elif not sharing:
            scope = self._scopes = self._scopes + 1
        for position, inner in enumerate(entry["requests"], start=1):
            try:
                self._add(
                    inner, scope, since + (time or 0), sharing or reach in ("local", "global")
                )
            except ValueError as error:
                raise ValueError(f"item {position} of requests: {error}") from None

    def _agree_on_blocks(self, given: object) -> None:
        size = as_whole(given)
        if size is None or not 1 <= size < 2**31:
            raise ValueError(f"block_size must be a whole number from 1 up, got {shown(given)}")
        if self._block_tokens not in (None, size):
            raise ValueError(
                f"block_size must be {self._block_tokens}, as --block-tokens or the earlier"
                f" requests have it, got {size}"
            )
        self._block_tokens = size

    def _add_request(self, request: dict[str, Any], scope: int, time: float | None) -> None:
        logged = "hash_ids" not in request
        if self._logged not in (None, logged):
            raise ValueError('the requests must all have "hash_ids", or all be OpenAI\'s')
        self._logged = logged
        usual = _USUAL_CHUNK_TOKENS if logged else _USUAL_BLOCK_TOKENS
        self._block_tokens = self._block_tokens or usual
        if not logged:
            self._add_prompt(_whole_blocks(request, self._block_tokens), scope, time)
            return
        for ids in self._log.blocks(request, self._block_tokens):
            self._add_prompt(ids, 0, time)
            self._advance(len(self._lengths))

    def _add_prompt(self, ids: list[Any], scope: int, time: float | None) -> None:
        if len(self._ids) + len(ids) > _native.MAX_REPLAYED_CHUNKS:
            raise ValueError(
                f"the traces must have at most {_native.MAX_REPLAYED_CHUNKS:,} blocks; take a part"
            )
        if len(self._lengths) == json_records.MOST_RECORDS:
            raise ValueError(
                f"the traces must have at most {json_records.MOST_RECORDS:,} requests; take a part"
            )
        # Blocks match only if all before them do, so the first can carry the scope for all.
        if ids and scope:
            ids[0] = (scope, ids[0])
        # A small id stands for itself, and any other gets a negative number.
        numbers = self._numbers
        self._ids.extend(
            one if type(one) is int and 0 <= one < 2**31 else numbers.setdefault(one, ~len(numbers))
            for one in ids
        )
        self._lengths.append(len(ids))
        self._times.append(time)


def _time(entry: dict[str, Any]) -> float | None:
    key = "timestamp" if "timestamp" in entry else "t"
    time: Any = entry.get(key)
    if isinstance(time, str) and not time.replace(".", "").isdecimal():
        with suppress(ValueError):
            moment = datetime.fromisoformat(time)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if time is not None and (type(time) not in (int, float) or not abs(time) < 1e300):
        raise ValueError(f"{key} must be a number or an ISO 8601 time, got {shown(time)}")
    return cast(float | None, time)


def _whole_blocks(request: dict[str, Any], block_tokens: int) -> list[Any]:
    ids = request["hash_ids"]
    if not isinstance(ids, list):
        raise ValueError(f"hash_ids must be a list, got {shown(ids)}")
    if len(ids) > _MOST_PROMPT_BLOCKS:
        raise ValueError(
            f"a prompt must have at most {_MOST_PROMPT_BLOCKS:,} blocks, got {len(ids):,}"
        )
    if not set(map(type, ids)) <= {int, str}:
        for position, one in enumerate(ids):
            ids[position] = one if type(one) is str else as_whole(one)
            if ids[position] is None:
                raise ValueError(f"hash_ids must be integers or strings, got {shown(one)}")
    key = "in" if "in" in request and "input_length" not in request else "input_length"
    tokens = as_whole(request.get(key))
    if tokens is None or tokens < 0:
        raise ValueError(f"{key} must be a whole number from 0 up, got {shown(request.get(key))}")
    whole, rest = divmod(tokens, block_tokens)
    if len(ids) not in (whole, whole + bool(rest)):
        raise ValueError(
            f"{len(ids)} hash_ids do not fit a prompt of {shown(tokens)} tokens in blocks of"
            f" {block_tokens}; give the trace's block size with --block-tokens"
        )
    del ids[whole:]
    return ids
