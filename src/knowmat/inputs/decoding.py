"""From a file to its text."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from charset_normalizer import from_bytes

from knowmat.core.errors import InvalidInput, TooLarge, warn
from knowmat.core.memory import readable
from knowmat.core.sample import unreadable

MAX_FILE_BYTES = 1_000_000_000
UNICODE = ("utf_8", "utf_16")
WESTERN = (*UNICODE, "cp1252", "latin_1")  # Latin-1 has the five bytes that Windows-1252 lacks.
NAME_IT = "Name its encoding with --encoding (encoding= in Python), or save it as UTF-8."

_ACCENTED = "àáâãäåæçèéêëìíîïñòóôõöøùúûüßœ"
# What other code pages look like in Windows-1252: "вес" is "âåñ", "věk" is "vìk", "płeć" is "p³eæ".
_NOT_WESTERN = re.compile(
    rf"[^\x00-\x7f{_ACCENTED}\xa0€£°µ²³¼½¾ºª±×·‰®™¿¡«»‘’“”„–—…]|\b[{_ACCENTED}]{{2,}}\b"
    r"|è[aeiouáí]|[ìòù]\w|ñ(?![aeiouáéíóú])|õ(?!e)|ã(?![oes])|œ(?![ui])|[áíú]ø|ø[áíú]"
    rf"|[£³¾ª‰][a-zó]|[a-z][ºª¿]\w|(?<!\w)[’”]\w|[‘“”„–—…][{_ACCENTED}]\b",
    re.IGNORECASE,
)


def file_bytes(path: Path) -> bytes:
    try:
        check_size(path.stat().st_size, path)
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None


def check_size(size: int, path: Path) -> None:
    if size > MAX_FILE_BYTES:
        raise TooLarge(
            f"{path} is larger than {readable(MAX_FILE_BYTES)}, the limit for a text or a table. "
            "Split it."
        )


def decoded(
    data: bytes, path: Path, named: str | None, among: tuple[str, ...], advice: str = NAME_IT
) -> tuple[str, bool]:
    """A file's text, with lines ended by "\\n", and whether it was only taken to be Western."""
    # The first that fits. By the library's ranking, "coût €" in UTF-8 is more likely "coÃ»t â‚¬".
    fits = from_bytes(data, cp_isolation=[*among], threshold=math.inf, preemptive_behaviour=False)
    encoding = named or min((fit.encoding for fit in fits), key=among.index, default=among[0])
    shown = encoding.upper().replace("_", "-") if encoding in UNICODE else encoding
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"Line {line} of {path} is not {shown}. {advice}") from None
    if "\0" in text:
        raise InvalidInput(f"{path} is not a text file in {shown}. {advice}")
    # Files that were joined end to end keep each one's byte-order mark.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    return text.removesuffix("\x1a"), not named and encoding not in UNICODE


def check_western(names: Iterable[str], path: Path, advice: str = NAME_IT) -> None:
    """Refuse names that were taken for Windows-1252, unless their spelling is Western."""
    guessed = [name for name in dict.fromkeys(names) if not name.isascii()]
    if odd := next(filter(_NOT_WESTERN.search, guessed), None):
        raise InvalidInput(
            f"{path} is not UTF-8, and Windows-1252 would make {odd[:40]!r} of a name. {advice}"
        )
    if guessed:
        warn(f"{path} is not UTF-8. It is read as Windows-1252, which gives {guessed[0][:40]!r}.")
