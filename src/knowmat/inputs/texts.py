"""Texts for language models: one for each line of a file, or given directly."""

import unicodedata
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import xxhash

from knowmat.core.errors import InvalidInput
from knowmat.core.sample import Content, Sample
from knowmat.inputs.decoding import UNICODE, decoded, file_bytes
from knowmat.inputs.reading import Reading

DESCRIPTION = "texts (.txt)"
ITEM_TYPES = (str,)
SUFFIXES = frozenset({".txt", ".text"})
WHOLE_SUFFIXES = SUFFIXES | {".md"}
_NAME_LENGTH = 60
_UNSEEN = " \t\u200b\u200e\u200f\u2060\ufeff"


def from_file(path: Path, name: str, reading: Reading) -> list[Sample]:
    """A sample for each line that is not blank, named by its line number."""
    whole, _ = decoded(file_bytes(path), path, reading.encoding, UNICODE)
    texts = enumerate(map(as_seen, whole.split("\n")), 1)
    samples = [Sample(f"{name}:{n}", partial(Content, text)) for n, text in texts if text]
    if not samples:
        raise InvalidInput(f"{path} is empty. Write one text on each line.")
    return samples


def whole_text(path: Path, encoding: str | None) -> str:
    """All its lines as one text."""
    whole, _ = decoded(file_bytes(path), path, Reading(encoding=encoding).encoding, UNICODE)
    if not (text := "\n".join(map(as_seen, whole.split("\n"))).strip("\n")):
        raise InvalidInput(f"{path} is empty. Write the text in it.")
    return text


def as_seen(line: str) -> str:
    """The line without what an editor does not show, and a tokenizer would make tokens of."""
    line = line.replace("\xa0", " ").rstrip().rstrip(_UNSEEN)
    # Accents join their letters. The same normal form would split some letters of Indic scripts.
    return min(line, unicodedata.normalize("NFC", line), key=len)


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
