"""The text of a CSV table: its delimiter, and its rows."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from knowmat.core.errors import InvalidInput
from knowmat.core.sample import Sample
from knowmat.inputs.decoding import UNICODE, WINDOWS, decoded, encoding_of
from knowmat.inputs.reading import Reading
from knowmat.inputs.tables.cells import looks_numeric, readings, trimmed
from knowmat.inputs.tables.header import find_header, is_marked
from knowmat.inputs.tables.rows import Row, from_rows

_DELIMITERS = "\t;|,"  # The comma comes last: beside any other, it is part of a number.
_PIECE = re.compile(rf'(?:"[^"]*"|[^{_DELIMITERS}])+')


def from_csv(data: bytes, path: Path, name: str, reading: Reading) -> list[Sample]:
    encoding = reading.encoding or encoding_of(data, (*UNICODE, WINDOWS))
    lines = decoded(data, path, encoding).split("\n")
    delimiter = _delimiter(lines[:200]) or _space_or_comma(path, lines[:200])
    guessed = encoding == WINDOWS and not reading.encoding
    return from_rows(_rows(path, lines, delimiter), path, name, reading, delimiter, guessed)


def _delimiter(lines: list[str]) -> str | None:
    """The delimiter of a typical row of numbers. A title or a ragged row would stop the sniffer."""
    shapes = [shape for shape in map(_shape, lines) if "0" in shape][-20:]
    shapes.sort(key=lambda shape: shape.count("0"))
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        return sniffer.sniff(shapes[len(shapes) * 2 // 3], _DELIMITERS).delimiter
    except (csv.Error, IndexError):
        return None


def _shape(line: str) -> str:
    """The line with 0 for each number, and x for each run of words and their punctuation."""
    line = re.sub(r"(?<=[,;|])\t+", "", line.rstrip())
    shape = _PIECE.sub(lambda piece: "0" if looks_numeric(piece[0].strip(' "')) else "x", line)
    return re.sub(r"x[^0]*x", "x", shape)


def _space_or_comma(path: Path, lines: list[str]) -> str:
    """Whether spaces divide cells or thousands. They must split the rows and the header alike."""
    rows = _rows(path, [line for line in lines if line.count('"') % 2 == 0], " ")
    spaced = [(line, cells) for line, raw in rows if (cells := trimmed(raw))]
    header, first, width = find_header(spaced, None)
    data = {line: cells for line, cells in spaced if line >= first and not is_marked(cells)}
    if width < 2 or not data or (header and len(header) != width):
        return ","
    if not all(readings(" ".join(cells)) for cells in data.values()):
        return " "
    if all(len(cells) == width for cells in data.values()):
        raise InvalidInput(
            f"Line {min(data)} of {path}, {' '.join(data[min(data)])[:40]!r}, could be one number "
            f"or {width}. Put commas between cells, and no spaces inside numbers."
        )
    return ","


def _rows(path: Path, lines: list[str], delimiter: str) -> Iterator[Row]:
    """Every row, with each cell as it is written."""
    ended = (f"{line}\n" for line in [*lines, ""])
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line and (
                reader.line_num > len(lines) or _swallows_a_row(cells, delimiter)
            ):
                raise csv.Error("a quote runs on into the rows below")
            if delimiter == " " and cells[:1] == ["#"]:
                cells[:2] = [" ".join(cells[:2])]
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(
            f"Cannot read line {line} of {path}: {error}. Look for an unclosed quote."
        ) from None


def _swallows_a_row(cells: list[str], delimiter: str) -> bool:
    """Whether a cell of several lines holds a row, as between two ditto marks."""
    inner = [line.split(delimiter) for cell in cells for line in cell.split("\n")[1:]]
    numbers = sum(map(looks_numeric, trimmed(cells)))
    return delimiter != " " and any(
        len(row) >= len(cells) and sum(map(looks_numeric, trimmed(row))) >= max(numbers, 1)
        for row in inner
    )
