"""From the rows of a CSV file or a sheet, as texts, to samples."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from knowmat.core.errors import InvalidInput, warn
from knowmat.core.sample import Content, Numbers, Sample
from knowmat.inputs.reading import Reading
from knowmat.inputs.tables import cells as cell_text
from knowmat.inputs.tables.cells import looks_numeric, plain, trimmed
from knowmat.inputs.tables.columns import features_and_label
from knowmat.inputs.tables.comments import Comments, Layout
from knowmat.inputs.tables.header import Row, doubt_first_row, find_header, repeats_header
from knowmat.inputs.tables.totals import SUMMED_COLUMNS, and_more, summary_rows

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
        classes: its values in the first rows.
    """

    path: Path
    decimal: str
    width: int
    written: int
    features: tuple[int, ...]
    columns: tuple[str, ...] | None
    label: int | None
    classes: frozenset[str]

    @cached_property
    def features_of(self) -> Callable[[list[str]], Sequence[str]]:
        first, *others = self.features
        return itemgetter(*self.features) if others else itemgetter(slice(first, first + 1))


def from_rows(
    given: Iterable[Row],
    path: Path,
    name: str,
    reading: Reading,
    delimiter: str = ",",
    lines: Sequence[str] | None = None,
) -> list[Sample]:
    """A sample for each row of numbers. A bad row fails alone, when it is read.

    `lines` is the text that the rows were split from, if any.
    """
    filled = (row for row in given if any(map(str.strip, row[1])))
    top = list(islice(filled, 20))
    widest = max((len(cells) for _, cells in top), default=1)
    top += islice(filled, max(0, _SNIFFED_CELLS // widest - 20))
    head = [(line, trimmed(cells)) for line, cells in top]
    comments = Comments(path, head, lines, delimiter)
    header, first, width = find_header(comments.for_header(head), reading.header)
    likely = dict(comments.likely_samples([row for row in head if row[0] >= first]))
    rows = [cells + [""] * (width - len(cells)) for cells in likely.values()]
    if not width or not rows:
        raise InvalidInput(
            f"{path} has no rows of numbers. Give one sample a row, under an optional header."
        )
    if header is None and reading.header is None:
        doubt_first_row(f"Line {min(likely)} of {path}", rows)
    columns = [[row[i] for row in rows] for i in range(width)]
    features, label = features_and_label(path, header, columns, reading)
    numbers = [cell for i in features for cell in columns[i]]
    has_commas = delimiter == ";" or any("," in cell for cell in numbers)
    decimal = cell_text.decimal_mark(numbers, "" if has_commas else ".")
    names = tuple(header[i] or f"column {i + 1}" for i in features) if header else None
    [(written, _)] = Counter(len(cells) for line, cells in top if line in likely).most_common(1)
    classes = frozenset(() if label is None else columns[label])
    table = _Table(path, decimal, width, written, features, names, label, classes)

    summed = ([i for i in features if set(columns[i]) != {"0"}] or features)[:SUMMED_COLUMNS]
    marks = [i for i in range(width) if i not in features or i == 0]
    records, whole = [], {i: list[str]() for i in marks}
    # Among whole numbers, a sample may equal a header such as 0,1,2.
    may_be_sample = all(c.removeprefix("-").isdecimal() for c in (*(header or ()), *numbers))
    doubted = []
    below = (row for row in chain(top, filled) if row[0] >= first)
    layout = Layout(written, features, label, frozenset(columns[0]) - {""})
    for line, raw in comments.removed_from(below, layout):
        if header and repeats_header(header, raw, f"Line {line} of {path}"):
            if not may_be_sample:
                continue
            doubted.append(line)
        records.append((line, _JOINT.join(raw)))
        for i, cells in whole.items():
            cells.append(plain(raw[i]) if i < len(raw) else "")
    if doubted:
        warn(
            f"Line {doubted[0]} of {path}{and_more(doubted)} equals the header, and is read as a "
            "sample. If it is the header of a joined file, delete it."
        )
    if not records:
        raise InvalidInput(f"Every row of {path} is a comment. Take the # from the samples.")
    labels = [""] * len(records) if label is None else whole[label]
    summaries = summary_rows(
        [whole[i] for i in marks],
        labels,
        [_Column(records, i) for i in summed],
        partial(cell_text.number, decimal=decimal),
        lambda row: f"Line {records[row][0]} of {path}",
    )
    kept = [row for row in range(len(records)) if row not in summaries]
    known = cell_text.labels_of([labels[row] for row in kept], decimal)
    return [
        Sample(f"{name}[{n}]", _Row(table, *records[row]), known[n], columns=names)
        for n, row in enumerate(kept)
    ]


@dataclass(frozen=True)
class _Column(Sequence[str]):
    """Its cells are split from the rows only when they are asked for, as most never are."""

    records: list[tuple[int, str]]
    position: int

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, row: Any) -> Any:
        raw = self.records[row][1].split(_JOINT, self.position + 1)
        return plain(raw[self.position]) if self.position < len(raw) else ""


@dataclass(slots=True, eq=False)
class _Row(Numbers):
    table: _Table
    line: int
    text: str

    def __call__(self) -> Content:
        return _read(self.table, self.line, self.text)

    def numbers(self) -> np.ndarray | None:
        table, raw = self.table, self.text.split(_JOINT)
        if len(raw) != table.width:
            return None
        row = cell_text.plain_numbers(table.features_of(raw), table.decimal)
        return None if row is None else np.fromiter(row, np.float64, len(row))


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
        options = cell_text.values(cell, table.decimal)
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
    if unlabelled and (len(table.classes) > 20 or cells[len(raw) - 1] in table.classes):
        raise InvalidInput(
            f"{place} has {len(raw)} cells where the others have {table.width}, so its label may "
            "stand in a feature's place. Add the missing cell, even if it is empty."
        )
    return Content(torch.tensor(row, dtype=torch.float64), columns=table.columns)
