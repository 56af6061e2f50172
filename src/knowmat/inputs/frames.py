"""Tables that pandas opens: compressed CSV, Parquet, Excel workbooks and a `DataFrame`."""

import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from knowmat.core.errors import InvalidInput, KnowmatError, warn
from knowmat.core.sample import Content, Numbers, Sample, settled_labels, unreadable
from knowmat.inputs.decoding import MAX_FILE_BYTES, check_size
from knowmat.inputs.reading import Reading
from knowmat.inputs.tables.cells import looks_numeric, plain
from knowmat.inputs.tables.columns import features_and_label
from knowmat.inputs.tables.delimited import from_csv
from knowmat.inputs.tables.header import Row
from knowmat.inputs.tables.rows import from_rows
from knowmat.inputs.tables.totals import SUMMED_COLUMNS, summary_rows

DESCRIPTION = "other tables (.csv.gz, .parquet, .xlsx)"
ITEM_TYPES = ()
_PARQUET, _WORKBOOKS = (".parquet", ".pq"), (".xlsx", ".xlsm")
SUFFIXES = frozenset(
    {*_PARQUET, *_WORKBOOKS}
    | {f".{table}.{packing}" for table in ("csv", "tsv") for packing in ("gz", "bz2", "xz", "zip")}
)
_SNIFFED_ROWS = 50


def from_file(path: Path, name: str, reading: Reading) -> list[Sample]:
    import pandas
    from pandas.io.common import get_handle

    with _opening(path):
        check_size(path.stat().st_size, path)
        if path.suffix.lower() in _PARQUET:
            return from_frame(pandas.read_parquet(path), reading, str(path), name)
        if path.suffix.lower() in _WORKBOOKS:
            with pandas.ExcelFile(path) as book:
                return _from_workbook(book, path, name, reading)
        with get_handle(path, "rb", compression="infer", is_text=False) as unpacked:
            data = unpacked.handle.read(MAX_FILE_BYTES + 1)
    check_size(len(data), path)
    return from_csv(data, path, name, reading)


def rows_by_sheet(path: Path) -> list[list[Row]]:
    """The cells of a workbook as texts, or those of a Parquet file below its header."""
    import pandas

    with _opening(path):
        check_size(path.stat().st_size, path)
        if path.suffix.lower() in _PARQUET:
            frame = pandas.read_parquet(path).astype(object).fillna("")
            rows = [list(frame.columns), *frame.to_numpy().tolist()]
            return [[(line, list(map(_text, row))) for line, row in enumerate(rows, 1)]]
        with pandas.ExcelFile(path) as book:
            return [_sheet_rows(book, title) for title in book.sheet_names]


def is_frame(value: Any) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def from_frame(
    frame: Any, reading: Reading, place: str = "the DataFrame", name: str = ""
) -> list[Sample]:
    """A sample for each row, by position. The index is left out. A bad row fails alone."""
    if not len(frame):
        raise InvalidInput(f"There are no rows in {place}. Give one sample a row.")
    header = [plain(str(column)) for column in frame.columns]
    columns = [frame.iloc[:, i] for i in range(len(header))]
    # The first rows, and for each column the first that is filled.
    shown = sorted({*range(min(len(frame), _SNIFFED_ROWS)), *frame.notna().to_numpy().argmax(0)})
    head = [_texts(column.iloc[shown]) for column in columns]
    features, label = features_and_label(place, header, head, reading)
    numbers = np.stack([_numbers(columns[i]) for i in features], axis=1)
    # The numbers 0, 1, 2, ... are what pandas calls columns that have no names.
    named = list(frame.columns) != list(range(len(header)))
    names = tuple(header[i] or f"column {i + 1}" for i in features) if named else None

    marks = [frame.index, *(c for i, c in enumerate(columns) if i not in features or i == 0)]
    marks = [column for column in marks if column.dtype.kind not in "biuf"]
    summaries = summary_rows(
        [_texts(column) for column in marks],
        _texts(columns[label]) if marks and label is not None else [],
        [column.tolist() for column in numbers.T[numbers.any(axis=0)][:SUMMED_COLUMNS]]
        or [[0.0] * len(frame)],
        lambda value: value if math.isfinite(value) else None,
        lambda row: f"Row {row} of {place}",
    )
    rows = [row for row in range(len(frame)) if row not in summaries]
    labels: list[Any] = [None] * len(rows)
    if label is not None:
        given = columns[label].iloc[rows].astype(object)
        labels = settled_labels(given.where(given.notna(), None).tolist())
    return [
        Sample(
            f"{name}[{n}]" if name else str(n),
            _FrameRow(numbers[row], names, row, place),
            labels[n],
            columns=names,
        )
        for n, row in enumerate(rows)
    ]


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        yield
    except (KnowmatError, Warning):
        raise
    except ImportError:
        raise KnowmatError(
            f"{path} needs pyarrow (for Parquet) or openpyxl (for Excel). In a clone of knowmat, "
            'run: pip install ".[tables]"'
        ) from None
    except Exception as error:  # Each engine under pandas has its own errors for a damaged file.
        raise unreadable(path, error) from error


def _from_workbook(book: Any, path: Path, name: str, reading: Reading) -> list[Sample]:
    """The chosen sheet, or else the first that holds numbers. Hidden sheets come last."""
    titles = book.sheet_names
    hidden = {
        sheet.title
        for sheet in getattr(book.book, "worksheets", ())
        if sheet.sheet_state != "visible"
    }
    rows = cache(partial(_sheet_rows, book))
    tables = (
        title
        for title in sorted(titles, key=hidden.__contains__)
        if any(looks_numeric(cell.strip()) for _, cells in rows(title) for cell in cells)
    )
    title = usual = next(tables, titles[0])
    if reading.sheet is not None:
        title = _chosen_sheet(path, titles, str(reading.sheet))
    elif others := [repr(other) for other in titles if other != title and rows(other)]:
        warn(
            f"{path} has {len(others) + 1} sheets, and only {title!r} is read. Choose it, or "
            f"{' or '.join(others[:8])}, with --sheet (sheet= in Python)."
        )
    # Several sheets can then go into one store. Stores of format 1 hold the first, hidden or not.
    unnamed = title in (usual, next(filter(rows, titles), None))
    return from_rows(rows(title), path, name if unnamed else f"{name}/{title}", reading)


def _chosen_sheet(path: Path, titles: list[str], chosen: str) -> str:
    by_number = {str(number): title for number, title in enumerate(titles, 1)}
    known = by_number | {title.strip().casefold(): title for title in titles}
    if (title := known.get(chosen.strip().casefold())) is None:
        raise InvalidInput(
            f"{path} has no sheet {chosen!r}. Give --sheet one of {', '.join(map(repr, titles))}, "
            f"or a number from 1 to {len(titles)}."
        )
    return title


def _sheet_rows(book: Any, title: str) -> list[Row]:
    """A sheet as texts, since it has titles, blank rows and totals as a CSV file does."""
    import pandas

    sheet = pandas.read_excel(book, title, header=None, dtype=object, na_filter=False)
    rows = sheet.to_numpy().tolist()
    return [(line, [_text(value) for value in row]) for line, row in enumerate(rows, 1)]


def _text(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    text = str(value)
    # A fourth decimal keeps the number 1.234 from being taken for thousands.
    return f"{text}0" if isinstance(value, float) and re.search(r"\.\d{3}$", text) else text


def _texts(column: Any) -> list[str]:
    return [_text(value).strip() for value in column.tolist()]


def _numbers(column: Any) -> np.ndarray:
    """A column in float64, with NaN wherever it holds something else."""
    import pandas

    return pandas.to_numeric(column, errors="coerce").to_numpy("float64", na_value=np.nan)


@dataclass(slots=True, eq=False)
class _FrameRow(Numbers):
    values: np.ndarray
    names: tuple[str, ...] | None
    row: int
    place: str

    def __call__(self) -> Content:
        if not np.isfinite(self.values).all():
            n = int(np.isfinite(self.values).argmin())
            raise InvalidInput(
                f"Row {self.row} of {self.place}, column "
                f"{repr(self.names[n]) if self.names else n}: it is empty or not a finite number. "
                "Fill it in."
            )
        return Content(torch.tensor(self.values), columns=self.names)

    def numbers(self) -> np.ndarray:
        return self.values
