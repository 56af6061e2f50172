"""A table of pairs of texts: the columns clean and corrupt, and perhaps target and against."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from knowmat.core.errors import InvalidInput, warn
from knowmat.inputs.decoding import WESTERN, check_western, decoded, file_bytes
from knowmat.inputs.frames import rows_by_sheet
from knowmat.inputs.tables.header import Row
from knowmat.inputs.texts import as_seen

_COLUMNS = {
    "clean": "clean",
    "corrupt": "corrupt|corrupted",
    "target": "target|correct|answer|label",
    "against": "against|incorrect|wrong|foil|distractor",
}
_INDEX = r"[ _](token[ _])?(id|idx|index)"  # Ends the name of a column of indices.
_NEEDED = {"clean", "corrupt"}
_BINARY = (".xlsx", ".xlsm", ".parquet", ".pq")


@dataclass(frozen=True)
class TextPair:
    """One row, which messages call `place`. An answer keeps one space before it."""

    place: str
    clean: str
    corrupt: str
    target: str | None = None
    against: str | None = None


def text_pairs(path: Path, encoding: str | None = None) -> list[TextPair]:
    """Titles above the header, blank rows and other columns are passed over."""
    is_guessed = False
    if path.suffix.lower() in _BINARY:
        tables: Iterator[list[Row]] = iter(rows_by_sheet(path))
    else:
        text, is_guessed = decoded(file_bytes(path), path, encoding, WESTERN)
        tables = (
            list(_rows(text, delimiter, path))
            for delimiter in ",;\t|"
            if _has_header(text, delimiter)
        )
    for rows in tables:
        if (
            start := next((n for n, (_, row) in enumerate(rows) if _places(row, path)), None)
        ) is not None:
            found = list(_pairs(rows[start][1], rows[start + 1 :], path))
            if not found:
                raise InvalidInput(f"{path} has no rows below its header. Write one pair in each.")
            if is_guessed:
                check_western(
                    (f"{p.clean} {p.corrupt} {p.target} {p.against}" for p in found), path
                )
            return found
    raise InvalidInput(
        f"{path} has no header with the columns clean and corrupt. Start it with the line "
        "clean,corrupt,target,against and write one pair of texts in each row."
    )


def _has_header(text: str, delimiter: str) -> bool:
    lines = (line.replace('"', "").split(delimiter) for line in text.split("\n", 100)[:100])
    return any({_column(cell) for cell in cells} >= _NEEDED for cells in lines)


def _name(cell: str) -> str:
    return as_seen(cell).strip().lstrip("# ").casefold()


def _column(cell: str) -> str | None:
    name = re.sub(rf"([ _](text|prompt|token)|{_INDEX})?s?$", "", _name(cell))
    return next((own for own, names in _COLUMNS.items() if re.fullmatch(names, name)), None)


def _places(header: list[str], path: Path) -> dict[str, int]:
    """Empty if the row is no header."""
    names = [_column(cell) for cell in header]
    if not set(names) >= _NEEDED:
        return {}
    if twice := [name for name in _COLUMNS if names.count(name) > 1]:
        raise InvalidInput(f"{path} has two columns for {twice[0]}. Rename or delete one.")
    return {name: place for place, name in enumerate(names) if name}


def _rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    """A space before a quote only parts the cells. Any other may start an answer."""
    is_spaced = re.search(rf'(?im)^.*clean"? *{re.escape(delimiter)} ', text) is not None
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=is_spaced, strict=not is_spaced
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(
            f"Cannot read line {line} of {path}: {error}. Put double quotes round a whole text, "
            "and write a quote inside it twice."
        ) from None


def _pairs(header: list[str], rows: list[Row], path: Path) -> Iterator[TextPair]:
    places = _places(header, path)
    width = max(place for place, cell in enumerate(header) if cell.strip()) + 1
    others = [
        cell for place, cell in enumerate(header) if cell.strip() and place not in places.values()
    ]
    if others and (missing := [name for name in _COLUMNS if name not in places]):
        warn(f"{path} has no column {missing[0]}. Its column {others[-1][:40]!r} is not read.")
    for line, row in rows:
        filled = [cell for cell in row if as_seen(cell).strip()]
        if (
            not filled
            or _places(row, path)
            or (len(filled) == 1 and row[0].lstrip().startswith("#"))
        ):
            continue
        place = f"Line {line} of {path}"
        if any(cell.strip() for cell in row[width:]):
            raise InvalidInput(
                f"{place} has more cells than the header. Put double quotes round a text that "
                "holds the mark between cells."
            )
        cells = {name: as_seen(row[at]) if at < len(row) else "" for name, at in places.items()}
        if empty := [name for name, cell in cells.items() if not cell.strip()]:
            raise InvalidInput(f"{place} has no {empty[0]}. Fill it in, or delete the row.")
        own = {n: c.lstrip() if n in _NEEDED else re.sub(r"^\s+", " ", c) for n, c in cells.items()}
        for name, at in places.items():
            if name not in _NEEDED and re.search(f"{_INDEX}s?$", _name(header[at])):
                own[name] = f"#{own[name].strip()}"
            elif name in _NEEDED and row[at].endswith(" ") and own.get("target", "")[:1].isdigit():
                own[name] += " "  # Many tokenizers put no space into a number's token.
        yield TextPair(place, **own)
