"""What the user says about inputs where the files leave doubt."""

from collections.abc import Sequence
from dataclasses import dataclass

from knowmat.core.errors import InvalidInput

Columns = str | int | Sequence[str | int]
"""Columns of a table: names, numbers from 1, or ranges such as "2-5", in a list or with commas."""


@dataclass(frozen=True)
class Reading:
    """The options of `open_inputs` that reach the readers. None leaves it to the file.

    Attributes:
        layout: the axes of arrays.
        label: a table's label column: its name, its number from 1, or "none".
        header: whether a table's first row names its columns.
        encoding: that of tables and texts.
        sheet: a workbook's sheet: its name, or its number from 1.
        features: the columns that go to the model, in that order.
        ignore: the columns to leave out.
    """

    layout: str | None = None
    label: str | int | None = None
    header: bool | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    features: Columns | None = None
    ignore: Columns | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.header, bool | None):
            raise InvalidInput(f"header is True, False or None, not {self.header!r}.")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, TypeError):
            raise InvalidInput(
                f"--encoding is a name such as utf-8, cp1251 or shift_jis, not {self.encoding!r}."
            ) from None
