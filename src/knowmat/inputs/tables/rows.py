"""From the rows of a CSV file or a sheet, as texts, to samples."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

import torch

from knowmat.core.errors import InvalidInput, warn
from knowmat.core.sample import Content, Label, Sample, settled_labels
from knowmat.inputs.decoding import check_western
from knowmat.inputs.reading import Reading
from knowmat.inputs.tables.cells import (
    decimal_mark,
    is_value,
    label_value,
    looks_numeric,
    number,
    readings,
    trimmed,
    values,
)
from knowmat.inputs.tables.columns import features_and_label
from knowmat.inputs.tables.header import doubt_first_row, find_header, is_marked, repeats_header
from knowmat.inputs.tables.totals import SUMMED_COLUMNS, summary_rows

Row = tuple[int, list[str]]
"""A line number and the cells there."""

_SNIFFED_CELLS = 20_000
_JOINT = "\0"  # A row is kept as one string, in a tenth of the memory of its cells.


@dataclass(frozen=True)
class _Table:
    """How to read a row.

    Attributes:
        decimal: the decimal mark, or "" where the file does not show which it is.
        width: the number of cells in a row.
        written: how many most rows are written with, counting empty ones at the end.
        features: the positions of the cells that go to the model.
        columns: their names, where there is a header.
        label: the position of the label.
        classes: its values, if they are few.
    """

    path: Path
    decimal: str
    width: int
    written: int
    features: tuple[int, ...]
    columns: tuple[str, ...] | None
    label: int | None
    classes: frozenset[str]


def from_rows(
    given: Iterable[Row],
    path: Path,
    name: str,
    reading: Reading,
    delimiter: str = ",",
    guessed: bool = False,
) -> list[Sample]:
    """A sample for each row of numbers. A bad row fails alone, when it is read.

    `guessed` says that the text was only taken to be Windows-1252.
    """
    filled = (row for row in given if any(map(str.strip, row[1])))
    top = list(islice(filled, 20))
    widest = max((len(cells) for _, cells in top), default=1)
    top += islice(filled, max(0, _SNIFFED_CELLS // widest - 20))
    head = [(line, trimmed(cells)) for line, cells in top]
    header, first, width = find_header(head, reading.header)
    if header and guessed:
        check_western(dict(top)[first - 1], path)
    rows = [
        cells + [""] * (width - len(cells))
        for line, cells in head
        if line >= first and (not is_marked(cells) or any(map(looks_numeric, cells)))
    ]
    if not width or not rows:
        raise InvalidInput(
            f"{path} has no rows of numbers. Give one sample a row, under an optional header."
        )
    if header is None and reading.header is None:
        doubt_first_row(f"Line {first} of {path}", rows)
    columns = [[row[i] for row in rows] for i in range(width)]
    features, label = features_and_label(path, header, columns, reading)
    decimal = decimal_mark([cell for i in features for cell in columns[i]], delimiter)
    names = tuple(header[i] or f"column {i + 1}" for i in features) if header else None
    [(written, _)] = Counter(len(cells) for line, cells in top if line >= first).most_common(1)
    classes = frozenset(() if label is None else columns[label])
    few = classes if len(classes) <= 20 else frozenset()
    table = _Table(path, decimal, width, written, features, names, label, few)

    summed = [i for i in features if set(columns[i]) != {"0"}] or list(features)
    summed = summed[:SUMMED_COLUMNS]
    marks = [i for i in range(width) if i not in features or i == 0]
    body = _without_comments(table, (row for row in chain(top, filled) if row[0] >= first))
    records, kept = _body(path, body, header, sorted({*summed, *marks}))
    if not records:
        raise InvalidInput(f"Every row of {path} is a comment. Take the # from the samples.")
    if label is not None and guessed:
        split = (text.split(_JOINT) for _, text in records if not text.isascii())
        check_western((cells[label] for cells in split if label < len(cells)), path)
    summaries = summary_rows(
        [kept[i] for i in marks],
        [] if label is None else kept[label],
        [kept[i] for i in summed],
        partial(number, decimal=decimal),
        lambda row: f"Line {records[row][0]} of {path}",
    )
    chosen = [row for row in range(len(records)) if row not in summaries]
    cells = [kept[label][row] if label is not None else "" for row in chosen]
    return [
        Sample(f"{name}[{n}]", partial(_read, table, *records[row]), known, columns=names)
        for n, (row, known) in enumerate(zip(chosen, _labels(cells, table), strict=True))
    ]


def _without_comments(table: _Table, rows: Iterator[Row]) -> Iterator[Row]:
    """A row that starts with "# " is a sample if that is its id or label, and it has features."""
    doubtful = []
    for line, raw in rows:
        if not is_marked(raw) or (
            0 not in table.features
            and len(raw) > max(table.features)
            and any(is_value(raw[i].strip()) for i in table.features)
        ):
            yield line, raw
        elif any(map(looks_numeric, trimmed(raw))):
            doubtful.append(line)
    if doubtful:
        more = f", as are {len(doubtful) - 1:,} more" if len(doubtful) > 1 else ""
        warn(
            f"Line {doubtful[0]} of {table.path} starts with #, and is left out as a comment{more}."
        )


def _body(
    path: Path, rows: Iterator[Row], header: list[str] | None, wanted: list[int]
) -> tuple[list[tuple[int, str]], dict[int, list[str]]]:
    """The line number and text of each row of data, and the whole of the `wanted` columns."""
    records = []
    columns: dict[int, list[str]] = {i: [] for i in wanted}
    for line, raw in rows:
        if header and repeats_header(header, raw, f"Line {line} of {path}"):
            continue
        records.append((line, _JOINT.join(raw)))
        for i, cells in columns.items():
            cells.append("".join(trimmed(raw[i : i + 1])))
    return records, columns


def _labels(cells: list[str], table: _Table) -> list[Label | None]:
    distinct = list(set(cells))
    shown = {mark for found in map(readings, distinct) if len(found) == 1 for mark in found}
    decimal = shown.pop() if len(shown) == 1 else table.decimal
    meanings = {cell: label_value(cell, decimal) for cell in distinct}
    if "None" in meanings and any(isinstance(meaning, str) for meaning in meanings.values()):
        meanings["None"] = "None"  # A class, as beside "Mild" and "Severe".
    return settled_labels([meanings[cell] for cell in cells])


def _read(table: _Table, line: int, text: str) -> Content:
    raw = text.split(_JOINT)
    cells, place = trimmed(raw), f"Line {line} of {table.path}"
    # A stray delimiter can also push a number into a last column of remarks.
    pushed = (
        len(raw) > max(table.written, table.width)
        and len(cells) == table.width
        and table.width - 1 not in (*table.features, table.label)
        and looks_numeric(cells[-1])
    )
    if len(cells) > table.width or pushed:
        raise InvalidInput(
            f"{place} has {len(raw if pushed else cells)} cells where the others have "
            f"{table.width}. Look for a stray delimiter, or a decimal comma outside quotes."
        )
    cells += [""] * (table.width - len(cells))
    row = []
    for n, position in enumerate(table.features):
        cell = cells[position]
        options = values(cell, table.decimal)
        if len(options) != 1 or not math.isfinite(min(options)):
            column = repr(table.columns[n]) if table.columns else position + 1
            problem = "is not a finite number. Fill it in, in plain digits"
            if len(options) > 1:
                problem = (
                    f"could be {min(options):g} or {max(options):g}. Save the table with commas "
                    "between cells, decimal points and no thousands separators"
                )
            raise InvalidInput(f"{place}, column {column}: {cell[:40]!r} {problem}.")
        row.append(options.pop())
    unlabelled = table.label is not None and len(raw) <= table.label < table.written
    if unlabelled and (not table.classes or cells[len(raw) - 1] in table.classes):
        raise InvalidInput(
            f"{place} has {len(raw)} cells where the others have {table.width}, so its label may "
            "stand in a feature's place. Add the missing cell, even if it is empty."
        )
    return Content(torch.tensor(row, dtype=torch.float64), columns=table.columns)
