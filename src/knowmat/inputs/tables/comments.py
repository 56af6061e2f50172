"""Telling a comment from a header or a sample that also starts with #."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path

from knowmat.core.errors import InvalidInput, warn
from knowmat.inputs.tables.cells import is_value, looks_numeric, plain, trimmed
from knowmat.inputs.tables.header import MARK, Row, is_marked, names_a_role
from knowmat.inputs.tables.totals import and_more

# A number, a colour, or a spreadsheet's error.
_NO_COMMENT = re.compile(r"#(\d+|[\dA-Fa-f]{6}|[\dA-Fa-f]{8}|N/A|[A-Z/0]+[!?])")


class _Is(Enum):
    """What a line is taken for. The user is warned about a likely one."""

    SAMPLE = auto()
    LIKELY_SAMPLE = auto()
    SAMPLE_IF_ALL_ARE_MARKED = auto()
    UNDECIDED = auto()
    LIKELY_COMMENT = auto()
    COMMENT = auto()


@dataclass(frozen=True)
class Layout:
    """What a sample looks like.

    Attributes:
        written: how many cells most rows are written with.
        firsts: the cells that the first samples start with, but for empty ones.
    """

    written: int
    features: tuple[int, ...]
    label: int | None
    firsts: frozenset[str]

    @cached_property
    def all_marked(self) -> bool:
        return all(is_marked([cell]) for cell in self.firsts)

    @cached_property
    def most_have_hash(self) -> bool:
        return 2 * sum(cell.startswith("#") for cell in self.firsts) > len(self.firsts)

    @cached_property
    def numbered(self) -> bool:
        """Whether samples start with a number. Rows with # may have a comment among them."""
        numbers = [looks_numeric(_without_hash(cell)) for cell in self.firsts]
        return 2 * sum(numbers) > len(numbers) if self.most_have_hash else all(numbers)

    def filled(self, cells: list[str]) -> list[bool]:
        """Whether each feature has a value. It is empty where the # would be in a feature."""
        if 0 in self.features or len(cells) <= max(self.features):
            return []
        return [is_value(plain(cells[i])) for i in self.features]


class Comments:
    """The comments of one table. `head` is its first rows; a sheet has no `lines` of text."""

    def __init__(
        self, path: Path, head: list[Row], lines: Sequence[str] | None, delimiter: str
    ) -> None:
        self._path, self._lines, self._delimiter = path, lines, delimiter
        data = [row for row in head if _has_number(row[1])]
        unmarked = [self._is_spaced(line) for line, cells in data if not self._has_hash(cells)]
        spaced = sum(self._is_spaced(line) for line, _ in data)
        self._rows_are_spaced = any(unmarked) if unmarked else 2 * spaced >= len(data)

    def for_header(self, head: list[Row]) -> list[Row]:
        """`head`, less the comments that could be mistaken for the header or the first sample."""
        head = [row for row in head if not (self._is_prose(*row) and _is_setting(row[1]))]
        top = next((n for n, row in enumerate(head) if not self._has_hash(row[1])), 0)
        if not top:
            return head
        above, cells = head[:top], head[top][1]
        if not any(map(is_value, cells)) and len(cells) >= max(len(row) for _, row in head[top:]):
            return head[top:]
        # NumPy writes a header as a comment, perhaps among others. Only one of them can be it.
        names = [row for row in above if len(row[1]) == len(cells) and not _has_number(row[1])]
        if header := [row for row in names if names_a_role(row[1])] or names:
            return [row for row in head if row not in names or row == header[-1]]
        return head

    def likely_samples(self, rows: list[Row]) -> list[Row]:
        """The rows that show what the columns hold."""
        rows = [
            (line, cells)
            for line, cells in rows
            if not self._has_hash(cells) or (_has_number(cells) and not self._is_prose(line, cells))
        ]
        sure = [row for row in rows if not is_marked(row[1]) or self._is_quoted(row[0])]
        return sure if any(_has_number(cells) for _, cells in sure) else rows

    def removed_from(self, rows: Iterable[Row], layout: Layout) -> Iterator[Row]:
        """The rows that are no comments. A line that could be either is refused."""
        found: dict[_Is, list[int]] = {kind: [] for kind in _Is}
        for line, cells in rows:
            kind = self._kind(line, cells, layout) if "#" in cells[0] else _Is.SAMPLE
            # One sample is enough to know of, and a repeated header is none.
            if kind is not _Is.SAMPLE or (not found[kind] and _has_number(trimmed(cells))):
                found[kind].append(line)
            if kind not in (_Is.COMMENT, _Is.LIKELY_COMMENT):
                yield line, cells
        undecided = found[_Is.UNDECIDED]
        if found[_Is.SAMPLE] or found[_Is.LIKELY_SAMPLE]:
            undecided = sorted(undecided + found[_Is.SAMPLE_IF_ALL_ARE_MARKED])
        if undecided and self._lines is not None:
            raise InvalidInput(
                f"{self._place(undecided)} starts with #, and could be a comment or a sample. "
                "Delete a comment, and put double quotes round the first cell of a sample."
            )
        # A sheet has no quotes to settle it with, and seldom has comments.
        if kept := found[_Is.LIKELY_SAMPLE] + undecided:
            warn(
                f"{self._place(kept)} starts with #, and is read as a sample. If it is a comment, "
                "delete it."
            )
        if left := found[_Is.LIKELY_COMMENT]:
            warn(f"{self._place(left)} starts with #, and is left out as a comment.")

    def _kind(self, line: int, raw: list[str], layout: Layout) -> _Is:
        """What a row is that has # in its first cell."""
        cells, filled = trimmed(raw), layout.filled(raw)
        if not self._has_hash(raw):  # "#2" below "1" may still be a row that was commented out.
            stands_out = re.fullmatch(r"#\d{1,5}", cells[0]) and not layout.most_have_hash
            return _Is.LIKELY_SAMPLE if stands_out and any(filled) else _Is.SAMPLE
        name = _without_hash(cells[0])
        is_odd_id = layout.numbered and not looks_numeric(name)
        comment = _Is.LIKELY_COMMENT if _has_number(cells) else _Is.COMMENT
        if self._is_prose(line, raw):
            return _Is.COMMENT if _is_setting(cells) and not any(filled) else comment
        if not is_marked(raw):  # With no space after the #, it is rather an id, or a bad row.
            if len(raw) != layout.written and not _has_number(cells):
                return _Is.COMMENT
            is_usual = layout.most_have_hash and not is_odd_id
            return _Is.LIKELY_SAMPLE if any(filled) and not is_usual else _Is.SAMPLE
        if not any(filled):
            return comment
        if self._is_quoted(line):
            return _Is.SAMPLE
        if layout.all_marked:
            return _Is.UNDECIDED if is_odd_id else _Is.SAMPLE_IF_ALL_ARE_MARKED
        is_class = layout.label == 0 and (layout.numbered or name in layout.firsts)
        fits = all(filled) and len(cells) <= layout.written
        return _Is.UNDECIDED if fits and not is_odd_id and not is_class else _Is.LIKELY_COMMENT

    def _place(self, lines: list[int]) -> str:
        return f"Line {lines[0]} of {self._path}{and_more(lines)}"

    def _has_hash(self, cells: list[str]) -> bool:
        """Whether the row starts as a comment may. In a text, the space after # may be missing."""
        first = cells[0].strip() if cells else ""
        if not first.startswith("#"):
            return False
        return is_marked(cells) or (self._lines is not None and not _NO_COMMENT.fullmatch(first))

    def _is_quoted(self, line: int) -> bool:
        return self._lines is not None and self._lines[line - 1].lstrip().startswith('"')

    def _is_spaced(self, line: int) -> bool:
        if self._lines is None or self._delimiter == " ":
            return False
        return f"{self._delimiter} " in re.sub('"[^"]*"', '""', self._lines[line - 1].rstrip())

    def _is_prose(self, line: int, cells: list[str]) -> bool:
        """Whether it has a space after a delimiter, as "# version, 2" does and no sample."""
        if self._rows_are_spaced or not self._has_hash(cells):
            return False
        return self._is_spaced(line) and not self._is_quoted(line)


def _has_number(cells: list[str]) -> bool:
    return any(map(looks_numeric, cells))


def _is_setting(cells: list[str]) -> bool:
    """Whether they are words and one number, as in "# version, 2"."""
    return [looks_numeric(_without_hash(cell)) for cell in cells] == [False, True]


def _without_hash(cell: str) -> str:
    return MARK.sub("", cell).lstrip("#")
