"""CSV tables, as people and spreadsheets write them. Each row is one sample."""

import csv
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path

import torch

from knowmat.core.errors import InvalidInput
from knowmat.core.sample import Content, Sample
from knowmat.inputs.texts import decoded

DESCRIPTION = "tables (.csv, .tsv)"
ITEM_TYPES = ()
SUFFIXES = frozenset({".csv", ".tsv"})
_LABELS = ("label", "labels", "target", "class", "y")
_IDS = ("id", "index", "name", "unnamed: 0")
_MISSING = ("NA", "N/A", "NaN", "nan", "null", "NULL", "None", "?")
_SNIFFED_CELLS = 20_000
_GROUPED = r"[1-9]\d{{0,2}}(?:[{0} '’]\d{{3}})+"
# By decimal mark. The other mark may then group thousands.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|{_GROUPED.format(other)})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    )
    for mark, other in ((".", ","), (",", "."))
}


@dataclass(frozen=True)
class _Table:
    """How to read a row.

    Attributes:
        decimal: the decimal mark, or "" where the file does not show which it is.
        width: the number of cells in a row.
        features: the positions of the cells that go to the model.
        columns: their names, where there is a header.
    """

    path: Path
    delimiter: str
    decimal: str
    width: int
    features: tuple[int, ...]
    columns: tuple[str, ...] | None


def from_file(path: Path, name: str, layout: str | None) -> list[Sample]:
    """A sample for each row of numbers. A bad row fails alone, when it is read."""
    lines = io.StringIO(decoded(path, fallback="cp1252")).readlines()
    delimiter = max(",;\t|", key=partial(_delimiter_score, lines))
    head = _head(lines, delimiter)
    header, first, width = _find_header(head)
    rows = [cells for line, cells in head if line >= first]
    if not width or not rows:
        raise InvalidInput(
            f"{path} has no rows of numbers. Give one sample a row, under an optional header."
        )
    features, label = _features_and_label(path, header, rows, width)
    decimal = _decimal_mark([row[i] for row in rows for i in features if i < len(row)], delimiter)
    columns = tuple(header[i] or f"column {i + 1}" for i in features) if header else None
    table = _Table(path, delimiter, decimal, width=width, features=features, columns=columns)
    samples: list[Sample] = []
    try:
        for line, text, cells in _records(lines, delimiter):
            if line < first or (
                header and _repeats_header(header, cells, f"Line {line} of {path}")
            ):
                continue
            known = _label(cells[label]) if label is not None and label < len(cells) else None
            read = partial(_read, table, line, text)
            samples.append(Sample(f"{name}[{len(samples)}]", read, known, columns=columns))
    except csv.Error as error:
        raise InvalidInput(f"Cannot read {path}: {error}. Look for an unclosed quote.") from None
    return samples


def check_columns(rows: Sequence[Sample], name: str, columns: Sequence[str]) -> None:
    """Refuse a table whose header differs from that of the row `name`: a model goes by position."""
    first_of_each_table = {id(row.columns): row for row in reversed(rows)}
    for row in first_of_each_table.values():
        pairs = zip_longest(row.columns or columns, columns, fillvalue="")
        for number, pair in enumerate(pairs, 1):
            if pair[0].casefold() != pair[1].casefold():
                new, old = (repr(column) if column else "absent" for column in pair)
                raise InvalidInput(
                    f"Feature {number} is {new} in {row.name} and {old} in {name}. Columns go to "
                    "the model by position, so give every table the same ones, in the same order."
                )


def _repeats_header(header: list[str], cells: list[str], place: str) -> bool:
    """Whether a row is the header again, as where files were joined end to end."""
    cells = _trimmed(cells)
    if cells != header and sorted(cells) == sorted(header) and not all(map(_readings, cells)):
        raise InvalidInput(
            f"{place} repeats the header in another order. Columns go to the model by position, "
            "so put those of the rows below it in the first header's order."
        )
    return cells == header


def _records(lines: list[str], delimiter: str) -> Iterator[tuple[int, str, list[str]]]:
    """(line number, text, cells) of each row that is neither blank nor a comment."""
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    for cells in reader:
        text = "".join(lines[start : reader.line_num])
        # NumPy's savetxt writes its header as a comment, so the first line is kept.
        if any(map(str.strip, cells)) and not (start and text.startswith("# ")):
            yield start + 1, text, cells
        start = reader.line_num


def _head(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """The first rows, from which the table's form is inferred."""
    widest = max((line.count(delimiter) for line in lines[:20]), default=0) + 1
    try:
        records = islice(_records(lines, delimiter), max(20, _SNIFFED_CELLS // widest))
        return [(line, _trimmed(cells)) for line, _, cells in records]
    except csv.Error:
        return []


def _delimiter_score(lines: list[str], delimiter: str) -> float:
    """How many characters of the first rows this delimiter makes into numbers.

    A comma can split "1,5;2,5" too, but then leaves "5;2".
    """
    cells = [cell for _, row in _head(lines[:50], delimiter) if len(row) > 1 for cell in row]
    return sum(len(cell) + 1 for cell in cells if _readings(cell))


def _trimmed(cells: list[str]) -> list[str]:
    cells = [" ".join(unicodedata.normalize("NFKC", cell).split()) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_header(head: list[tuple[int, list[str]]]) -> tuple[list[str] | None, int, int]:
    """The header if there is one, the line where the data start, and the table's width."""
    widths = Counter(len(cells) for _, cells in head if any(map(_readings, cells)))
    if not widths:
        return None, 0, 0
    width = max(widths, key=lambda n: (widths[n], n))
    used = sum(any(i < len(row) and row[i] for _, row in head) for i in range(width))
    filled = [[cell for cell in cells if cell] for _, cells in head]
    # Titles are narrower than the table. A header may lack one name: that of an index column.
    wide = [n for n, cells in enumerate(filled) if len(cells) >= max(used - 1, min(used, 2))]
    top = wide[0] if wide else 0
    if top + 1 in wide and len(filled[top]) < used and _is_header(filled[top + 1], []):
        top += 1
    if not _is_header(filled[top], filled[top + 1 :]):
        while top and all(map(_readings, filled[top - 1])):
            top -= 1  # A short row of data, which must be reported and not passed over.
        # Unquoted decimal commas make rows up to twice as wide as their header.
        if not top or 2 * len(filled[top - 1]) < width:
            return None, head[top][0], width
        top -= 1
    line, cells = head[top]
    return [cells[0].removeprefix("# "), *cells[1:]], line + 1, max(width, len(cells))


def _is_header(cells: list[str], below: list[list[str]]) -> bool:
    numbers = sum(bool(_readings(cell)) for cell in cells)
    if not numbers or 2 * (numbers + sum(cell in _MISSING for cell in cells)) < len(cells):
        return True
    return any(cell.lower() in _IDS + _LABELS for cell in cells) or _counts_columns(cells, below)


def _counts_columns(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row is the header 0, 1, 2, ... that pandas writes for unnamed columns."""
    if len(cells) < 2 or cells != [str(i) for i in range(len(cells))] or not below:
        return False
    return len(cells) > 8 or all(re.search("[.,]", "".join(row)) for row in below)


def _features_and_label(
    path: Path, header: list[str] | None, rows: list[list[str]], width: int
) -> tuple[tuple[int, ...], int | None]:
    """The positions of the features, and of the label."""
    names = [name.lower() for name in header or ()] + [""] * width
    filled = [i for i in range(width) if names[i] or any(i < len(row) and row[i] for row in rows)]
    labels = [i for i in filled if names[i] in _LABELS and (names[i] != "y" or "x" not in names)]
    ids = [i for i in filled if names[i] in _IDS or (header and i == 0 and not names[i])]
    features = tuple(i for i in filled if i not in labels + ids)
    for i in features:
        if header and i >= len(header):
            raise InvalidInput(
                f"The header of {path} names {len(header)} columns, but its rows have {width}. "
                "Name every column, and put quotes round numbers with a decimal comma."
            )
        cells = [row[i] for row in rows if i < len(row)]
        if not any(map(_readings, cells)):
            raise InvalidInput(
                f"Column {repr(header[i]) if header else i + 1} of {path} holds no numbers, but "
                f"{next(filter(None, cells), '')[:40]!r}. Encode it as the model expects, or head "
                "it 'label' or 'id' to keep it from the model."
            )
    if not features:
        raise InvalidInput(f"{path} has labels or ids but no features. Add their columns.")
    return features, labels[0] if labels else None


def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that can make a number of it."""
    cell = cell.replace("−", "-")
    return {
        mark: float(re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(",", "."))
        for mark, pattern in _NUMBER.items()
        if pattern.fullmatch(cell)
    }


def _decimal_mark(cells: list[str], delimiter: str) -> str:
    """The mark that settles "1,234" and "1.234": the one that the other cells use."""
    marks = {mark for found in map(_readings, cells) if len(found) == 1 for mark in found}
    if not marks and delimiter != ";" and not any("," in cell for cell in cells):
        return "."
    return marks.pop() if len(marks) == 1 else ""


def _label(cell: str) -> int | None:
    whole = re.fullmatch(r"\s*(\d{1,9})(?:[.,]0{1,2})?\s*", cell)
    return int(whole[1]) if whole else None


def _read(table: _Table, line: int, text: str) -> Content:
    cells = _trimmed(next(_records(io.StringIO(text).readlines(), table.delimiter))[2])
    place = f"Line {line} of {table.path}"
    if len(cells) > table.width:
        raise InvalidInput(
            f"{place} has {len(cells)} cells where the others have {table.width}. Look for a "
            "stray delimiter, or a decimal comma outside quotes."
        )
    cells += [""] * (table.width - len(cells))
    values = []
    for n, position in enumerate(table.features):
        cell = cells[position]
        found = _readings(cell)
        options = {found[table.decimal]} if table.decimal in found else set(found.values())
        if len(options) != 1 or not math.isfinite(min(options)):
            column = repr(table.columns[n]) if table.columns else position + 1
            problem = "is not a finite number. Fill it in"
            if len(options) > 1:
                problem = (
                    f"could be {min(options):g} or {max(options):g}. Save the table with commas "
                    "between cells, decimal points and no thousands separators"
                )
            raise InvalidInput(f"{place}, column {column}: {cell[:40]!r} {problem}.")
        values.append(options.pop())
    return Content(torch.tensor(values, dtype=torch.float64), columns=table.columns)
