"""Texts for language models: one for each line of a file, or given directly."""

import codecs
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import xxhash

from knowmat.core.errors import InvalidInput, TooLarge, warn
from knowmat.core.memory import readable
from knowmat.core.sample import Content, Sample, unreadable
from knowmat.inputs.reading import Reading

DESCRIPTION = "texts (.txt)"
ITEM_TYPES = (str,)
SUFFIXES = frozenset({".txt", ".text"})
MAX_FILE_BYTES = 1_000_000_000
_NAME_LENGTH = 60


def from_file(path: Path, name: str, reading: Reading) -> list[Sample]:
    """A sample for each line that is not blank, named by its line number."""
    lines = enumerate(decoded(file_bytes(path), path, reading.encoding).split("\n"), 1)
    samples = [Sample(f"{name}:{n}", partial(Content, line)) for n, line in lines if line.strip()]
    if not samples:
        raise InvalidInput(f"{path} is empty. Write one text on each line.")
    return samples


def from_item(text: str, layout: str | None, place: str) -> Content:
    return Content(text)


def from_strings(texts: Sequence[str]) -> list[Sample]:
    """Each text is named by itself, so that later runs can add other texts to a store."""
    samples = []
    for text in dict.fromkeys(texts):
        if not isinstance(text, str) or not text.strip():
            raise InvalidInput(f"A text must be a string that is not blank, not {text!r}.")
        name = text
        if len(text) > _NAME_LENGTH or not text.isprintable():
            start = " ".join("".join(c if c.isprintable() else " " for c in text[:48]).split())
            name = f"{start}... {xxhash.xxh32_hexdigest(text.encode(errors='surrogatepass'))}"
        samples.append(Sample(name, partial(Content, text)))
    return samples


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


def decoded(data: bytes, path: Path, encoding: str | None, or_windows: bool = False) -> str:
    """A file's text, with lines ended by "\\n". `or_windows` allows Windows-1252 beside UTF-8."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    used = encoding or ("UTF-16" if utf16 else "UTF-8")
    advice = "Name its encoding with --encoding (encoding= in Python), or save it as UTF-8."
    try:
        text = data.decode(used).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        if used != "UTF-8" or encoding or not or_windows:
            line = data.count(b"\n", 0, error.start) + 1
            raise InvalidInput(f"Line {line} of {path} is not {used}. {advice}") from None
        warn(f"{path} is not UTF-8, so it is read as Windows-1252, which may garble it. {advice}")
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InvalidInput(f"{path} is not a text file in {used}. {advice}")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
