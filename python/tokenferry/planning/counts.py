"""Reads the tokens that each expert got, for one layer or for each of a model's."""

import re
from pathlib import Path

from tokenferry.errors import InvalidArgument
from tokenferry.planning import count_dumps, count_tables
from tokenferry.planning.files import decoded, open_file, shown
from tokenferry.planning.placement import Counts

_JSON_MIB, _CSV_MIB = 64, 4
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*[\[{]")


def read_counts(path: Path, column: str | None = None, decimal: str | None = None) -> Counts:
    """`column` is a CSV column's name, or its position from 1, and `decimal` its decimal mark."""
    try:
        return _read(path, column, decimal)
    except OSError as error:
        raise InvalidArgument(f"counts {path}: cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise InvalidArgument(f"counts {path}: {error}") from None


def _read(path: Path, column: str | None, decimal: str | None) -> Counts:
    with open_file(path) as file:
        if file.peek(4).startswith(b"PK\x03\x04"):
            _refuse_csv_options(column, decimal)
            return count_dumps.from_torch(file)
        data = file.read((_JSON_MIB << 20) + 1)
    is_json = _JSON_START.match(data)
    if len(data) > (_JSON_MIB if is_json else _CSV_MIB) << 20:
        raise ValueError(f"must be at most {_CSV_MIB} MiB of CSV or {_JSON_MIB} MiB of JSON")
    if is_json:
        _refuse_csv_options(column, decimal)
        return count_dumps.from_json(data)
    return count_tables.from_csv(decoded(data), column, decimal)


def _refuse_csv_options(column: str | None, decimal: str | None) -> None:
    for name, value in (("--column", column), ("--decimal", decimal)):
        if value is not None:
            raise ValueError(f"{name} is for CSV, and this is not; got {shown(value)}")
