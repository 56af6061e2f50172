"""The text of a CSV table: its delimiter, and its rows."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from knowmat.core.errors import InvalidInput
from knowmat.core.sample import Sample
from knowmat.inputs.decoding import WESTERN, check_western, decoded
from knowmat.inputs.reading import Reading
from knowmat.inputs.tables.cells import NUMBERS, looks_numeric, plain, readings, trimmed
from knowmat.inputs.tables.header import MARK, Row, find_header, is_marked
from knowmat.inputs.tables.rows import from_rows

_NUMBER = "−?(?:{})".format("|".join(pattern.pattern for pattern in NUMBERS.values()))
_CELL = rf'\s*(?:{_NUMBER}|"{_NUMBER}")[^\S\t]*'
# A number that fills a cell, with the mark after it or before it. Quoted text is passed over.
_DELIMITED = re.compile(rf'^({_CELL})(?=([,;|\t]))|([,;|\t])({_CELL})(?=\3|$)|"[^"]*"')
_QUOTING_COMMENT = re.compile(r'\s*#[^"]* "')


def from_csv(data: bytes, path: Path, name: str, reading: Reading) -> list[Sample]:
    text, guessed = decoded(data, path, reading.encoding, WESTERN)
    lines = text.split("\n")
    delimiter = _delimiter_of(path, lines)
    samples = from_rows(_rows(path, lines, delimiter), path, name, reading, delimiter, lines)
    if samples and guessed:
        used = {*(samples[0].columns or ()), *(sample.label for sample in samples)}
        cells = (c for _, row in _rows(path, lines, delimiter) for c in row if not c.isascii())
        check_western((c for c in cells if {plain(c), MARK.sub("", plain(c))} & used), path)
    return samples


def _delimiter_of(path: Path, lines: list[str]) -> str:
    """Lines that start with # count only where the others do not show it: they may be comments."""
    unmarked = (n for n, line in enumerate(lines) if not line.lstrip().startswith("#"))
    first = list(islice(unmarked, 100))
    others = [lines[n] for n in first]
    if delimiter := _delimiter(others):
        return delimiter
    delimiter, text = _delimiter(lines[:100]), "".join(others)
    if delimiter and (delimiter in text or not re.search(r"\d", text)):
        return delimiter
    return _space_or_comma(path, lines[: max([99, *first]) + 1])


def _delimiter(lines: list[str]) -> str | None:
    """The sniffer sees a mark for each digit beside it. Titles and decimal commas mislead it."""
    found = (cell for line in lines for cell in _DELIMITED.findall(line[:5000].rstrip()))
    marks = "".join((a + b) * (1 + len((x + y).strip(' "'))) for x, a, b, y in found)
    sniffer = csv.Sniffer()
    sniffer.preferred = []
    return sniffer.sniff(2 * marks + ",").delimiter if marks else None  # The comma wins a tie.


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
    line = 1

    def ended() -> Iterator[str]:
        for number, text in enumerate([*lines, ""], 1):
            # A comment's quote opens no cell. But a cell of several lines may hold a #.
            if number == line and _QUOTING_COMMENT.match(text) and text.count('"') % 2:
                text = text.replace('"', "")
            yield f"{text}\n"

    reader = csv.reader(ended(), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if reader.line_num > line and (
                reader.line_num > len(lines) or _swallows_a_row(cells, delimiter)
            ):
                raise csv.Error("a quote runs on into the rows below")
            if delimiter == " " and cells and set(cells[0].lstrip()) == {"#"}:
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
