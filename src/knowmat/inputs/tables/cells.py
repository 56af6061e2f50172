"""What the text of a cell means: a number, under one decimal mark or the other, or a label."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from knowmat.core.sample import Label, settled_labels

MISSING = ("NA", "N/A", "#N/A", "NaN", "nan", "null", "NULL", "None", "?")
TRUTH = {"true": 1.0, "false": 0.0}
_GROUPED = r"[1-9]\d{{0,2}}(?:[{0} '’]\d{{3}})+"
# By decimal mark. The other mark may then group thousands.
NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|{_GROUPED.format(other)})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    )
    for mark, other in ((",", "."), (".", ","))
}
# By decimal mark: the characters among which `float` and `NUMBERS` take the same texts.
_PLAIN = {mark: f"0123456789eE+- {mark}".encode() for mark in (",", ".", "")}
_PLAIN_TRUTH = {
    spelled: f"{value:.0f}"
    for word, value in TRUTH.items()
    for spelled in (word, word.title(), word.upper())
}


def plain(cell: str) -> str:
    """The cell in plain characters."""
    if cell.isascii():
        return " ".join(cell.split())
    text = " ".join(unicodedata.normalize("NFKC", cell).split())
    # Normalising also turns raised, lowered and circled digits into plain ones: 10² into 102.
    if any(c.isnumeric() and not c.isdecimal() for c in cell):
        return cell.strip() if readings(text) else text
    return text


def trimmed(cells: Iterable[str]) -> list[str]:
    """The cells in plain characters, without the empty ones at the end."""
    texts = list(map(plain, cells))
    while texts and not texts[-1]:
        texts.pop()
    return texts


def looks_numeric(cell: str) -> bool:
    """Whether the cell is a number, or like 10² is meant for one."""
    return bool(readings(unicodedata.normalize("NFKC", cell)))


def is_value(cell: str) -> bool:
    """Whether the cell is a number, a truth value, or stands for a missing one."""
    return looks_numeric(cell) or cell.lower() in (*TRUTH, *map(str.lower, MISSING))


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that can make a number of it."""
    cell = cell.replace("−", "-")
    return {
        mark: float(re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(",", "."))
        for mark, pattern in NUMBERS.items()
        if pattern.fullmatch(cell)
    }


def decimal_mark(cells: Iterable[str], otherwise: str) -> str:
    """The mark that settles "1,234" and "1.234": the one that the other cells use, if only one."""
    marks = {mark for found in map(readings, cells) if len(found) == 1 for mark in found}
    return "" if len(marks) > 1 else min(marks, default=otherwise)


def values(cell: str, decimal: str) -> set[float]:
    """What the cell can mean in a table with this decimal mark: no number, one, or two."""
    found = readings(cell)
    if not found and cell.lower() in TRUTH:
        return {TRUTH[cell.lower()]}
    return {found[decimal]} if decimal in found else set(found.values())


def plain_numbers(cells: Sequence[str], decimal: str) -> list[float] | None:
    """Their `values`, quickly, if each is a truth value or a number in its simplest spelling."""
    if not _is_plain(cells, decimal):
        cells = [_PLAIN_TRUTH.get(cell, cell) for cell in cells]
        if not _is_plain(cells, decimal):
            return None
    if decimal == ",":
        cells = [cell.replace(",", ".") for cell in cells]
    try:
        return list(map(float, cells))
    except ValueError:
        return None


def _is_plain(cells: Sequence[str], decimal: str) -> bool:
    return not "".join(cells).encode("ascii", "replace").translate(None, _PLAIN[decimal])


def number(cell: str, decimal: str) -> float | None:
    if " " not in cell and (found := plain_numbers([cell], decimal)):
        return found[0]
    options = values(cell, decimal)
    return options.pop() if len(options) == 1 else None


def labels_of(cells: list[str], decimal: str) -> list[Label | None]:
    """The number in each cell of a label column, or else its text."""
    decimal = decimal_mark(set(cells), decimal) or decimal
    meanings = {cell: _label(cell, decimal) for cell in set(cells)}
    if any(isinstance(meaning, str) for meaning in meanings.values()):
        meanings["None"] = "None"  # A class, as beside "Mild" and "Severe".
    return settled_labels([meanings[cell] for cell in cells])


def _label(cell: str, decimal: str) -> Label | None:
    if re.fullmatch(r"[+-]?\d{1,30}", cell):
        return int(cell)
    value = number(cell, decimal) if readings(cell) else None
    return value if value is not None else None if cell in ("", *MISSING) else cell
