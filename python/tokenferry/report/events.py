"""Streams the events of a Chrome trace, plain or gzipped, as far as it is whole."""

import codecs
import gzip
import io
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ijson

from tokenferry import _native
from tokenferry.errors import InvalidArgument
from tokenferry.report.model import text

_BROKEN = (ijson.JSONError, ArithmeticError, ValueError, EOFError, zlib.error, gzip.BadGzipFile)
_HEADER = re.compile(
    r"host_name|distributedInfo(\.(rank|world_size|pg_count))?"
    r"|deviceProperties(\.item(\.(id|name))?)?"
)
CUT_SHORT = "is cut short"
_MOST_HEADER_TOKENS = 100_000
_STRING_BYTES, _EVENT_BYTES = 1 << 20, 4 << 20


class NotATrace(InvalidArgument):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"report: {text(path)} {reason}")
        self.reason = reason


class _PastLimit(ValueError):
    pass


class TraceFile:
    """`advance` hears how many bytes of the file have been read."""

    def __init__(self, path: Path, file: io.BufferedReader, advance: Callable[[int], None]) -> None:
        self.path = path
        self.header: dict[str, Any] = {}
        self.flaw: str | None = None
        """Why the events ended early."""
        self._file, self._advance = file, advance
        self._fault: Exception | None
        self._limits: _native.JsonLimits
        if not file.peek(1):
            raise NotATrace(path, "is empty")
        self._stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        try:
            self._rewind()
            self._prefix = self._read_header()
        except _PastLimit as limit:
            raise NotATrace(path, f"has {limit}") from None
        except _BROKEN as error:
            raise NotATrace(path, f"is not a trace in UTF-8 JSON: {_problem(error)}") from None

    def events(self, wide: bool = True) -> Iterator[Any]:
        """From the start. Without `wide` it is faster, but an id of 64 bits is a flaw."""
        count = 0
        try:
            self._rewind()
            for event in ijson.items(self, self._prefix, use_float=not wide):
                count += 1
                yield event
        except _PastLimit as limit:
            self.flaw = f"has {limit}" + f" after event {count:,}" * (count > 0)
        except _BROKEN as error:
            if isinstance(error, EOFError) or "premature EOF" in _problem(error):
                self.flaw = CUT_SHORT
            else:
                self.flaw = f"is damaged after event {count:,} ({_problem(error)})"

    def read(self, size: int) -> bytes:
        """Full blocks, since the parser scans a long string again with each. A fault is raised
        only after the text before it has been handed over."""
        self._advance(self._file.tell())
        block = bytearray()
        try:
            # `read` would lose what it had unpacked when a gzip stream breaks off.
            while not self._fault and (more := self._stream.read1(size - len(block))):
                block += more[: self._limits.feed(more)]
                if self._limits.problem:
                    self._fault = _PastLimit(self._limits.problem)
        except _BROKEN as error:
            self._fault = error
        if self._fault and size and not block:
            raise self._fault
        return bytes(block)

    def _rewind(self) -> None:
        self._fault = None
        self._limits = _native.JsonLimits(
            2, _STRING_BYTES, _EVENT_BYTES, _EVENT_BYTES, _EVENT_BYTES
        )
        self._stream.seek(0)
        if self._stream.read(3) != codecs.BOM_UTF8:
            self._stream.seek(0)

    def _read_header(self) -> str:
        """Keeps what precedes the events, and returns where they are."""
        builders: defaultdict[str, Any] = defaultdict(ijson.ObjectBuilder)
        kept = 0
        for prefix, token, value in ijson.parse(self):
            if token == "start_array" and prefix in ("", "traceEvents"):
                self.header = {key: made.value for key, made in builders.items()}
                return f"{prefix}.item".lstrip(".")
            if _HEADER.fullmatch(prefix) and (kept := kept + 1) <= _MOST_HEADER_TOKENS:
                short = value[:1000] if isinstance(value, str) else value
                builders[prefix.partition(".")[0]].event(token, short)
        raise ValueError("it has no list of traceEvents")


def _problem(error: BaseException) -> str:
    """The parser's first line. The others quote the file."""
    first = error.args[0] if error.args else ""
    message = first.decode(errors="replace") if isinstance(first, bytes) else str(error)
    return text(message.partition("\n")[0].rstrip("."))
