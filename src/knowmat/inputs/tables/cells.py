"""What the text of a cell means: a number, under one decimal mark or the other, or a label."""

import re
import unicodedata
from collections.abc import Sequence

from knowmat.core.sample import Label

MISSING = ("NA", "N/A", "#N/A", "NaN", "nan", "null", "NULL", "None", "?")
TRUTH = {"true": 1.0, "false": 0.0}
_GROUPED = r"[1-9]\d{{0,2}}(?:[{0} '’]\d{{3}})+"
# By decimal mark. The other mark may then group thousands.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|{_GROUPED.format(other)})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    )
    for mark, other in ((".", ","), (",", "."))
}


def trimmed(cells: Sequence[str]) -> list[str]:
    """The cells in plain characters, without the empty ones at the end."""
    plain = [_plain(cell) for cell in cells]
    while plain and not plain[-1]:
        plain.pop()
    return plain


def _plain(cell: str) -> str:
    plain = " ".join(unicodedata.normalize("NFKC", cell).split())
    # Normalising also turns raised, lowered and circled digits into plain ones: 10² into 102.
    if not cell.isascii() and any(c.isnumeric() and not c.isdecimal() for c in cell):
        return cell.strip() if readings(plain) else plain
    return plain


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
        for mark, pattern in _NUMBER.items()
        if pattern.fullmatch(cell)
    }


def decimal_mark(cells: list[str], delimiter: str) -> str:
    """The mark that settles "1,234" and "1.234": the one that the other cells use."""
    marks = {mark for found in map(readings, cells) if len(found) == 1 for mark in found}
    if not marks and delimiter != ";" and not any("," in cell for cell in cells):
        return "."
    return marks.pop() if len(marks) == 1 else ""


def values(cell: str, decimal: str) -> set[float]:
    """What the cell can mean in a table with this decimal mark: no number, one, or two."""
    found = readings(cell)
    if not found and cell.lower() in TRUTH:
        return {TRUTH[cell.lower()]}
    return {found[decimal]} if decimal in found else set(found.values())


def number(cell: str, decimal: str) -> float | None:
    options = values(cell, decimal)
    return options.pop() if len(options) == 1 else None


def label_value(cell: str, decimal: str) -> Label | None:
    """The number in the cell, or else its text."""
    if re.fullmatch(r"[+-]?\d{1,30}", cell):
        return int(cell)
    value = number(cell, decimal) if readings(cell) else None
    return value if value is not None else None if cell in ("", *MISSING) else cell
