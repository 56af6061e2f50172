"""The text of a CSV table: which delimiter it has, and its rows as pandas splits them."""

import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from knowmat.core.errors import InvalidInput
from knowmat.core.sample import Sample
from knowmat.inputs.reading import Reading
from knowmat.inputs.tables.cells import readings, trimmed
from knowmat.inputs.tables.header import Head, find_header
from knowmat.inputs.tables.rows import Row, from_rows
from knowmat.inputs.texts import decoded

_CELLS_AT_ONCE = 2_000_000


def from_csv(data: bytes, path: Path, name: str, reading: Reading) -> list[Sample]:
    text = decoded(data, path, reading.encoding, or_windows=True)
    # NumPy's savetxt writes its header as a comment, so the first line is kept.
    text = re.sub(r"\n# .*", "\n", text)
    delimiter = _delimiter(path, "\n".join(text.split("\n", 200)[:200]))
    return from_rows(_rows(path, text, delimiter), path, name, reading, delimiter)


def _rows(path: Path, text: str, delimiter: str, count: int | None = None) -> Iterator[Row]:
    """The first `count` rows, or all, with every cell as it is written."""
    import pandas

    # pandas takes the width from the first line, so a title would set it. An empty row goes first.
    unquoted = re.sub(r'"[^"]*"', "", text) if '"' in text else ""
    widest = max(line.count(delimiter) for part in (text, unquoted) for line in part.split("\n"))
    empty = delimiter.join(['""'] * (widest + 2))
    line = 0
    try:
        for chunk in pandas.read_csv(
            io.BytesIO(f"{empty}\n{text}".encode()),
            sep=delimiter,
            header=None,
            names=range(widest + 2),  # Or pandas 2 takes the width from each chunk's first line.
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            nrows=count,
            chunksize=max(50, _CELLS_AT_ONCE // (widest + 1)),
        ):
            for cells in chunk.to_numpy().tolist():
                yield line, cells
                line += 1 + "".join(cells).count("\n")
    except pandas.errors.ParserError as error:
        message = f"Cannot read {path}: {str(error).strip()}. Look for an unclosed quote."
        raise InvalidInput(message) from None


def _head(path: Path, text: str, delimiter: str) -> Head:
    """The first rows that this delimiter gives, if it splits any."""
    try:
        rows = list(_rows(path, text, delimiter, count=51)) if delimiter in text else []
    except InvalidInput:
        return []
    return [(line, cells) for line, raw in rows if (cells := trimmed(raw))]


def _score(head: Head) -> int:
    """How many characters are in numbers. A comma splits "1,5;2,5" too, but leaves "5;2"."""
    return sum(len(cell) + 1 for _, row in head if len(row) > 1 for cell in row if readings(cell))


def _delimiter(path: Path, text: str) -> str:
    """The delimiter that makes most numbers. A space must split the rows and the header alike."""
    head = partial(_head, path, text)
    scores = {delimiter: _score(head(delimiter)) for delimiter in ",;\t|"}
    best = max(scores, key=scores.__getitem__)
    if scores[best]:
        return best
    spaced = head(" ")
    header, first, width = find_header(spaced, None)
    rows = {line: cells for line, cells in spaced if line >= first}
    if width < 2 or not rows or (header and len(header) != width):
        return best
    if not all(readings(" ".join(cells)) for cells in rows.values()):
        return " "
    if all(len(cells) == width for cells in rows.values()):
        raise InvalidInput(
            f"Line {min(rows)} of {path}, {' '.join(rows[min(rows)])[:40]!r}, could be one number "
            f"or {width}. Put commas between cells, and no spaces inside numbers."
        )
    return best
