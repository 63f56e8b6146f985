"""Reads the counts in a table's cells, as people and spreadsheets write numbers."""

import re
from collections.abc import Sequence

from tokenferry.planning.files import shown


def _pattern(decimal: str) -> re.Pattern[str]:
    marks = "," if decimal == "." else "."
    # Groups of three digits, or in India of two and then three, with one mark throughout.
    grouped = (
        rf"[1-9]\d{{0,2}}(?P<mark>[{marks}'_ \u00a0\u2009\u202f\u2019])(\d{{2,3}}(?P=mark))*\d{{3}}"
    )
    return re.compile(
        rf"\+?(?P<whole>{grouped}|\d+|(?=[{decimal}]\d))"
        rf"([{decimal}](?P<part>\d*))?(?P<power>e[-+]?\d+)?(\s*tokens?)?",
        re.ASCII | re.IGNORECASE,
    )


_PATTERNS = {decimal: _pattern(decimal) for decimal in ".,"}


def number(cell: str, decimal: str) -> float | None:
    if not (found := _PATTERNS[decimal].fullmatch(cell)):
        return None
    whole = found["whole"].replace(found["mark"] or " ", "")
    return float(f"0{whole}.{found['part'] or 0}{found['power'] or ''}")


def counts(cells: Sequence[tuple[int, str]], delimiter: str, decimal: str | None) -> list[float]:
    """`cells` have their lines. All share one decimal mark, so one cell can settle it for all."""
    readings = {mark: [number(cell, mark) for _, cell in cells] for mark in decimal or ".,"}
    fitting = [values for values in readings.values() if None not in values]
    if not fitting:
        mark = max(readings, key=lambda mark: readings[mark].index(None))
        line, cell = cells[readings[mark].index(None)]
        raise ValueError(
            f"line {line}: a count must be a number from 0 up, with {mark!r} as the decimal mark of"
            f" all, got {shown(cell)}"
        )
    for (line, cell), one, other in zip(cells, fitting[0], fitting[-1], strict=True):
        # Where the comma is the decimal mark, spreadsheets put semicolons between values.
        if one != other and ("." in cell or delimiter == ";"):
            raise ValueError(
                f"line {line}: a count must be clear, got {shown(cell)}, which is {one:g} with"
                f" --decimal . and {other:g} with --decimal ,"
            )
    return [value or 0.0 for value in fitting[0]]
