"""What the user says about inputs where the files leave doubt."""

from dataclasses import dataclass

from knowmat.core.errors import InvalidInput


@dataclass(frozen=True)
class Reading:
    """The options of `open_inputs` that reach the readers. None leaves it to the file.

    Attributes:
        layout: the axes of arrays.
        label: a table's label column: its name, its number from 1, or "none".
        header: whether a table's first row names its columns.
        encoding: that of tables and texts.
    """

    layout: str | None = None
    label: str | int | None = None
    header: bool | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.header, bool | None):
            raise InvalidInput(f"header is True, False or None, not {self.header!r}.")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, TypeError):
            raise InvalidInput(
                f"--encoding is a name such as utf-8, cp1251 or shift_jis, not {self.encoding!r}."
            ) from None
