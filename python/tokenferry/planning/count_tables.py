"""Finds the counts in a CSV file: its header, its rows, and the columns that matter."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple, TypeAlias

from tokenferry.planning import count_cells
from tokenferry.planning.files import as_whole, shown
from tokenferry.planning.placement import Counts, check_size

_MOST_ROWS, _MOST_COLUMNS = 200_000, 20_000
_NUMBER = r"\+?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?"
_ID = re.compile(rf"(\D*?)({_NUMBER})", re.ASCII | re.IGNORECASE)
# Also a mistyped or missing count, which must not pass for a header.
_MEANT_AS_NUMBER = re.compile(r"[-+.]*\d|#[A-Z]+[/!?]|(nan|inf|n/?a|null|none|-)$", re.IGNORECASE)
_GROUPED = re.compile(r"(0|[1-9]\d{0,2}(,\d{2,3})*,\d{3}|[1-9]\d{0,2})(\.\d+)?")
_UNIT = re.compile(
    r"[-#%]?|[(\[].*[)\]]|(in )?(id|idx|index|no\.?|n|number|count|tokens?|pcs|units?)",
    re.IGNORECASE,
)
_JSON_LINE = re.compile(r'^[ \t]*(\[\s*\d[\d\s.,]*\][ \t\r]*$|\[\[|\{\s*")', re.MULTILINE)
_REMARK = re.compile(r"(?!layer|step)(\S+ |\W)[\d.]+", re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?(total|sum)\b", re.IGNORECASE)
_WITH_UNIT = r"( ?[(\[].*[)\]])?"
_COUNT_NAME = re.compile(
    rf"((num|n|tokens?)[ _-]?)?(counts?|tokens|load){_WITH_UNIT}", re.IGNORECASE
)
_ID_NAME = re.compile(rf"expert([ _-]?(id|idx|index))?{_WITH_UNIT}", re.IGNORECASE)
_LAYER_NAME = re.compile(rf"layer([ _-]?(id|idx|index))?{_WITH_UNIT}", re.IGNORECASE)


_Reader: TypeAlias = Callable[[Iterable[tuple[int, str]]], list[float]]


class _Row(NamedTuple):
    line: int
    cells: list[str]


def from_csv(text: str, column: str | None, decimal: str | None) -> Counts:
    if _JSON_LINE.search(text):
        raise ValueError("has text before its JSON; leave only the JSON")
    delimiter, rows = _rows(text)

    def counts(cells: Iterable[tuple[int, str]]) -> list[float]:
        return count_cells.counts(list(cells), delimiter, decimal)

    top = next((i for i, row in enumerate(rows) if _expert_columns(row.cells)), None)
    if top is not None and column is None:
        return _row_for_each_layer(rows[top], rows[top + 1 :], delimiter, counts)

    header, rows = _table(rows, delimiter, column)
    if len(rows) == 1 and column is None and not _named(header, _COUNT_NAME):
        _refuse_spaces(rows, range(len(rows[0].cells)))
        return counts((rows[0].line, cell) for cell in rows[0].cells)
    chosen, key, layer_key = _columns(header, rows, column)
    name = header[chosen] if header else ""
    if not _COUNT_NAME.fullmatch(name) and name.lower() != (column and column.lower()):
        _refuse_spaces(rows, [chosen])
    layers = {0: rows} if layer_key is None else _by_layer(rows, layer_key)
    check_size(len(layers), max(map(len, layers.values())))
    ordered = [row for own in layers.values() for row in _in_order(own, key)]
    read = iter(counts((line, cells[chosen]) for line, cells in ordered))
    found = {layer: list(islice(read, len(own))) for layer, own in layers.items()}
    first, *others = found
    if odd := [layer for layer in others if len(found[layer]) != len(found[first])]:
        raise ValueError(
            f"layer {odd[0]} must have a row for each of the {len(found[first])} experts of layer"
            f" {first}, got {len(found[odd[0]])}"
        )
    return found if others else found[first]


def _rows(text: str) -> tuple[str, list[_Row]]:
    """The delimiter, and the rows that are neither blank nor comments."""
    numbered = enumerate(io.StringIO(text, newline=None), start=1)
    lines = dict(islice(((n, line) for n, line in numbered if not line.isspace()), _MOST_ROWS + 1))
    if len(lines) > _MOST_ROWS:
        raise ValueError(f"must have at most {_MOST_ROWS:,} lines that are not blank")
    # That is how pandas writes a missing value of a lone column.
    header = next((n for n, line in lines.items() if _COUNT_NAME.fullmatch(line.strip())), 0)
    if missing := next((n for n, line in lines.items() if line == '""\n' and n > header), None):
        raise ValueError(f"line {missing}: a count is missing; write 0 for an idle expert")
    last = next((line for line in reversed(lines.values()) if re.search(r"\d", line)), "")
    delimiter = next((mark for mark in ";\t|" if mark in last.strip()), ",")
    reader = csv.reader(lines.values(), delimiter=delimiter, skipinitialspace=True, strict=True)
    numbers = list(lines)
    try:
        rows = [_Row(numbers[reader.line_num - 1], _trimmed(cells)) for cells in reader]
    except csv.Error as error:
        raise ValueError(f"line {numbers[reader.line_num - 1]} is not CSV: {error}") from None
    if wide := next((row for row in rows if len(row.cells) > _MOST_COLUMNS), None):
        raise ValueError(f"line {wide.line} must have at most {_MOST_COLUMNS:,} values")
    return delimiter, [row for row in rows if row.cells and not row.cells[0].startswith("# ")]


def _expert_columns(header: list[str]) -> list[int]:
    """Of a header such as "layer,0,1,2", in the experts' order. Empty for any other row."""
    if not _named(header, _LAYER_NAME) or _named(header, _ID_NAME) or _named(header, _COUNT_NAME):
        return []
    ids = sorted((found, i) for i, cell in enumerate(header) if (found := _id(cell)) is not None)
    numbered = len(ids) > 1 and ids[0][0] in (0, 1)
    if numbered and all(found == ids[0][0] + step for step, (found, _) in enumerate(ids)):
        return [column for _, column in ids]
    return []


def _row_for_each_layer(header: _Row, rows: list[_Row], delimiter: str, counts: _Reader) -> Counts:
    experts, key = _expert_columns(header.cells), _named(header.cells, _LAYER_NAME)[0]
    rows = [row for row in rows if not all(map(_UNIT.fullmatch, row.cells))]
    check_size(len(rows), len(experts))
    _check_rows([header, *rows], delimiter)
    layers = _by_layer(rows, key)
    if twice := next((own[1] for own in layers.values() if len(own) > 1), None):
        raise ValueError(f"line {twice.line} repeats layer {shown(twice.cells[key])}")
    read = iter(counts((row.line, row.cells[i]) for (row,) in layers.values() for i in experts))
    return {layer: list(islice(read, len(experts))) for layer in layers}


def _table(rows: list[_Row], delimiter: str, column: str | None) -> tuple[list[str], list[_Row]]:
    """The header, if there is one, and the rows of figures, without blank columns."""
    start = next((i for i in range(len(rows)) if _has_figures(rows, i)), None)
    if start is None:
        raise ValueError("must hold a number for each expert, and holds none")
    above, rows = rows[:start], rows[start:]
    if above and len(rows[0].cells) == 1 and _REMARK.fullmatch(above[-1].cells[0]):
        raise ValueError(
            f"line {above[-1].line} could be a title or a count, got"
            f" {shown(above[-1].cells[0])}; leave only the number, or add a header below it"
        )
    header = _header(above, column)
    if delimiter == "," and _is_one_grouped_column(header, rows, column):
        rows = [_Row(line, [",".join(cells)]) for line, cells in rows]
    _check_rows(rows, delimiter)
    width = len(rows[0].cells)
    if len(header) < width and column is None and _named(header, _COUNT_NAME):
        raise _uneven(rows[0], above[-1].line, len(header), delimiter)
    used = [i for i in range(width) if any(cells[i] for _, cells in rows)]
    header = [header[i] for i in used] if len(header) >= width else []
    return header, [_Row(line, [cells[i] for i in used]) for line, cells in rows]


def _has_figures(rows: list[_Row], at: int) -> bool:
    cells = rows[at].cells
    # The header that pandas gives columns without a name is ",0" or ",0,1".
    unnamed = at == 0 and cells == ["", *map(str, range(len(cells) - 1))]
    if unnamed and len(rows) > 1 and rows[1].cells[0]:
        return False
    # A spreadsheet may show 0 as a dash, so dashes alone are units only where an id would be.
    keyed = at > 0 and any(_named(rows[at - 1].cells, name) for name in (_ID_NAME, _LAYER_NAME))
    units = at > 0 and all(map(_UNIT.fullmatch, cells)) and (keyed or set(cells) - {"", "-"})
    return not units and any(map(_MEANT_AS_NUMBER.match, cells))


def _header(above: list[_Row], column: str | None) -> list[str]:
    """The last row above the figures, or the one before it if the last has units."""
    if len(above) < 2:
        return above[0].cells if above else []
    names, last = above[-2].cells, above[-1].cells
    known = any(_named(names, name) for name in (_ID_NAME, _COUNT_NAME, _LAYER_NAME))
    known = known or (column or "").lower() in {name.lower() for name in names if name}
    all_units = all(map(_UNIT.fullmatch, last))
    if len(names) < max(len(last), 2) or not (known or all_units) or _named(last, _ID_NAME):
        return last
    if len(last) < len(names) and not all_units:
        raise ValueError(
            f"line {above[-1].line} must have units or a count, got {shown(', '.join(last))}"
        )
    return names if known or not _named(last, _COUNT_NAME) else last


def _is_one_grouped_column(header: list[str], rows: list[_Row], column: str | None) -> bool:
    """Whether the commas are thousands separators that nobody quoted."""
    if len(header) > 1 or not all(_GROUPED.fullmatch(",".join(cells)) for _, cells in rows):
        return False
    if _named(header, _COUNT_NAME) or (header and header[0].lower() == (column or "").lower()):
        return True
    # With rows of one width, or numbered ones, the commas may as well separate columns.
    if len({len(cells) for _, cells in rows}) > 1:
        return bool(_misnumbered(rows, 0))
    looks_grouped = header or any(cells[-1].startswith("0") for _, cells in rows)
    if looks_grouped and column is None and len(rows) > 1 and len(rows[0].cells) > 1:
        raise _one_or_several(rows[0].line, ",".join(rows[0].cells))
    return False


def _refuse_spaces(rows: list[_Row], columns: Sequence[int]) -> None:
    """Spaces separate values as often as thousands, unless a header says that a cell is a count."""
    for line, cells in rows:
        if spaced := next((cells[i] for i in columns if re.search(r"\d \d", cells[i])), None):
            raise _one_or_several(line, spaced)


def _one_or_several(line: int, text: str) -> ValueError:
    return ValueError(
        f"line {line} could hold one count or several values, got {shown(text)}; separate values"
        " with commas, and name the columns in a header, such as count or expert,count"
    )


def _check_rows(rows: list[_Row], delimiter: str) -> None:
    for row in rows:
        if any(map(_TOTAL.match, row.cells)):
            raise ValueError(f"line {row.line} is a total, and no expert or layer; remove it")
        if len(row.cells) != len(rows[0].cells):
            raise _uneven(row, rows[0].line, len(rows[0].cells), delimiter)


def _uneven(row: _Row, line: int, width: int, delimiter: str) -> ValueError:
    return ValueError(
        f"line {row.line} must have as many values as line {line}, {width}, got"
        f" {shown(delimiter.join(row.cells))}; write 0 for an idle expert, and put a count that"
        " has commas in quotes"
    )


def _columns(
    header: list[str], rows: list[_Row], column: str | None
) -> tuple[int, int | None, int | None]:
    """Those of the counts, of the experts' ids and of the layers."""
    columns = range(len(rows[0].cells))
    named, keys, layers = (_named(header, name) for name in (_COUNT_NAME, _ID_NAME, _LAYER_NAME))
    if layers and not keys and len({cells[layers[0]] for _, cells in rows}) == len(rows):
        layers = []  # One count a layer leaves nothing to place within one: the rows are placed.
    if not keys and len(columns) > 1 and 0 not in named + layers and not _misnumbered(rows, 0):
        keys = [0]
    if column is not None:
        chosen = [i for i, name in enumerate(header) if name.lower() == column.lower()]
        chosen = chosen or [i for i in columns if str(i + 1) == column]
    else:
        others = sorted(set(columns) - {*keys, *layers})
        chosen = named or [i for i in others if _MEANT_AS_NUMBER.match(rows[0].cells[i])]
    if not chosen and column is None:
        raise ValueError("has no column of counts")
    if len(chosen) != 1:
        choices = shown(", ".join(header)) if header else f"1 to {len(columns)}"
        got = "" if column is None else f", got {shown(column)}"
        raise ValueError(
            f"--column must name the one column of counts among {choices}{got}; a table with a row"
            " for each layer needs the header layer,0,1,..."
        )
    key, layer = (next((i for i in some if i != chosen[0]), None) for some in (keys, layers))
    if layer is not None and len({cells[layer] for _, cells in rows}) == 1:
        layer = None
    return chosen[0], key, layer


def _named(header: list[str], name: re.Pattern[str]) -> list[int]:
    return [i for i, cell in enumerate(header) if name.fullmatch(cell)]


def _by_layer(rows: list[_Row], column: int) -> dict[int, list[_Row]]:
    layers = defaultdict(list)
    for row in rows:
        # Also a module's name, such as model.layers.3.mlp.
        name = re.fullmatch(r"\D*[^\d-](\d{1,9})\D*", row.cells[column])
        layer = as_whole(float(name[1]) if name else count_cells.number(row.cells[column], "."))
        if layer is None:
            raise ValueError(
                f"line {row.line}: a layer must have a number, got {shown(row.cells[column])}"
            )
        layers[layer].append(row)
    return dict(sorted(layers.items()))


def _in_order(rows: list[_Row], key: int | None) -> list[_Row]:
    if key is None:
        return rows
    if bad := _misnumbered(rows, key):
        raise ValueError(
            f"line {bad.line}: the experts must have each id from 0 to {len(rows) - 1} once, got"
            f" {shown(bad.cells[key])}; give a row for every expert, and for several layers a"
            " column named layer"
        )
    return sorted(rows, key=lambda row: _id(row.cells[key]) or 0)


def _trimmed(cells: Iterable[str]) -> list[str]:
    kept = [cell.strip() for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _id(cell: str) -> float | None:
    """The number in an id such as 3, 3.0, 1,024 or "expert_3"."""
    if found := _ID.fullmatch(cell):
        return float(found[2]) if found[1] != "-" else None
    return count_cells.number(cell, ".") or count_cells.number(cell, ",")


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
