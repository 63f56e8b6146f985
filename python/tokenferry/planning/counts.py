"""Reads the tokens that each expert got, from a JSON list or a CSV column."""

import csv
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tokenferry import _native
from tokenferry.errors import InvalidArgument
from tokenferry.planning.files import read_text, shown

_NUMBER = re.compile(r"\+?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
# Also a mistyped or missing count, which must not pass for a header.
_MEANT_AS_NUMBER = re.compile(r"[-+.]*\d|#[A-Z]+[/!?]|(nan|inf|n/?a|null|none|-)$", re.IGNORECASE)
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_COUNT_NAME = re.compile(r"((num|n|tokens?)[ _-]?)?(counts?|tokens|load)", re.IGNORECASE)
_REMARK = re.compile(r"(?!layer|step)(\S+ |\W)[\d.]+", re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?(total|sum)\b", re.IGNORECASE)
_ID_NAME = re.compile(r"expert([ _-]?(id|idx|index))?", re.IGNORECASE)


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_counts(path: Path, column: str | None = None) -> list[float]:
    """`column` is a CSV column's name, or its position from 1."""
    operation = f"counts {path}"
    text = read_text(operation, path, limit_kib=1024)
    try:
        if not text.lstrip().startswith(("[", "{")):
            if re.search(r"^\s*\[\s*\d[\d\s.,]*\]\s*$", text, re.MULTILINE):
                raise ValueError("has text before its JSON list; leave only the list")
            return _from_csv(text, column)
        if column is not None:
            raise ValueError(f"--column is for CSV, and this is JSON; got {shown(column)}")
        return _from_json(text)
    except (ValueError, csv.Error) as error:
        raise InvalidArgument(f"{operation}: {error}") from None


def _from_json(text: str) -> list[float]:
    try:
        values = json.loads(text, parse_int=float)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    if not isinstance(values, list):
        raise ValueError("must be a list with a number for each expert, got a JSON object")
    for expert, value in enumerate(values):
        if not isinstance(value, float):
            raise ValueError(f"the count of expert {expert} must be a number, got {shown(value)}")
    return values


def _from_csv(text: str, column: str | None) -> list[float]:
    header, rows = _table(text)
    named = [i for i, name in enumerate(header) if _COUNT_NAME.fullmatch(name)]
    if len(rows) == 1 and column is None and not named:
        return [_count(rows[0].line, cell) for cell in rows[0].cells]

    columns = range(len(rows[0].cells))
    keys = [i for i, name in enumerate(header) if _ID_NAME.fullmatch(name)]
    if not keys and len(columns) > 1 and 0 not in named and not _misnumbered(rows, 0):
        keys = [0]
    if column is not None:
        chosen = [i for i, name in enumerate(header) if name.lower() == column.lower()]
        chosen = chosen or [i for i in columns if str(i + 1) == column]
    else:
        chosen = named or [
            i for i in columns if i not in keys and _MEANT_AS_NUMBER.match(rows[0].cells[i])
        ]
    if not chosen and column is None:
        raise ValueError("has no column of counts")
    if len(chosen) != 1:
        choices = shown(", ".join(header)) if header else f"1 to {len(columns)}"
        got = "" if column is None else f", got {shown(column)}"
        raise ValueError(f"--column must name the one column of counts among {choices}{got}")

    counts = [_count(line, cells[chosen[0]]) for line, cells in rows]
    if not keys or keys[0] == chosen[0]:
        return counts
    if bad := _misnumbered(rows, keys[0]):
        raise ValueError(
            f"line {bad.line}: the experts must have each id from 0 to {len(rows) - 1} once, got"
            f" {shown(bad.cells[keys[0]])}; give one layer, with a row for every expert"
        )
    ids = [_id(cells[keys[0]]) for _, cells in rows]
    return [count for _, count in sorted(zip(ids, counts, strict=True))]


def _table(text: str) -> tuple[list[str], list[_Row]]:
    """The header, if there is one, and the rows of figures, without blank rows and columns."""
    lines = list(io.StringIO(text, newline=None))
    most = _native.MAX_BALANCED_EXPERTS
    if len(lines) > 2 * most + 100:  # Leaves room for titles, and for a blank row after each.
        raise ValueError(f"the number of counts must be from 1 to {most}, got {len(lines)} lines")
    if '""\n' in lines:  # How pandas writes a missing value of a lone column.
        line = lines.index('""\n') + 1
        raise ValueError(f"line {line}: a count is missing; write 0 for an idle expert")
    last = next((line for line in reversed(lines) if re.search(r"\d", line)), "")
    delimiter = next((mark for mark in ";\t" if mark in last.strip()), ",")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = [_Row(reader.line_num, _trimmed(cells)) for cells in reader]
    rows = [row for row in rows if row.cells and not row.cells[0].startswith("# ")]
    start = next(
        (
            i
            for i, (_, cells) in enumerate(rows)
            # The header that pandas gives a series without a name is ",0".
            if any(map(_MEANT_AS_NUMBER.match, cells)) and not (i == 0 and _unnamed(rows))
        ),
        None,
    )
    if start is None:
        raise ValueError("must hold a number for each expert, and holds none")
    if start and len(rows[start].cells) == 1 and _REMARK.fullmatch(rows[start - 1].cells[0]):
        raise ValueError(
            f"line {rows[start - 1].line} could be a title or a count, got"
            f" {shown(rows[start - 1].cells[0])}; leave only the number, or add a header below it"
        )
    header, rows = rows[start - 1].cells if start else [], rows[start:]
    width = len(rows[0].cells)
    for line, cells in rows:
        if any(map(_TOTAL.match, cells)):
            raise ValueError(f"line {line} is a total, and each row must be an expert; remove it")
        if len(cells) != width:
            raise ValueError(
                f"line {line} must have as many values as line {rows[0].line}, {width}, got"
                f" {shown(delimiter.join(cells))}; write counts without thousands separators"
            )
    if len(header) == 1 < width and _COUNT_NAME.fullmatch(header[0]):
        raise ValueError(
            f"line {rows[0].line} must have one value, as its header does, got"
            f" {shown(delimiter.join(rows[0].cells))}; write counts without thousands separators"
        )
    used = [i for i in range(width) if any(cells[i] for _, cells in rows)]
    header = [header[i] for i in used] if len(header) >= width else []
    return header, [_Row(line, [cells[i] for i in used]) for line, cells in rows]


def _trimmed(cells: Iterable[str]) -> list[str]:
    kept = [cell.strip() for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _unnamed(rows: list[_Row]) -> bool:
    return rows[0].cells == ["", "0"] and len(rows) > 1 and rows[1].cells[0] != ""


def _id(cell: str) -> float | None:
    """The number in an id such as 3 or "expert_3"."""
    found = re.fullmatch(rf"(\D*?)({_NUMBER.pattern})", cell, _NUMBER.flags)
    return float(found[2]) if found and found[1] != "-" else None


def _misnumbered(rows: list[_Row], column: int) -> _Row | None:
    """The first row that keeps a column from numbering the rows, from 0 or from 1, in any order."""
    ids = [_id(cells[column]) for _, cells in rows]
    first = 0 if 0 in ids else 1
    unused: set[float | None] = set(range(first, first + len(rows)))
    for row, found in zip(rows, ids, strict=True):
        if found not in unused:
            return row
        unused.remove(found)
    return None


def _count(line: int, cell: str) -> float:
    if not _NUMBER.fullmatch(cell) or _THOUSANDS_OR_DECIMALS.fullmatch(cell):
        raise ValueError(
            f"line {line}: a count must be a number from 0 up, with nothing that could be a"
            f" thousands separator, got {shown(cell)}"
        )
    return float(cell)
