"""Files that name a model's outputs."""

import ast
import csv
import json
import re
from pathlib import Path
from typing import Any

from knowmat.core.errors import InvalidInput
from knowmat.inputs.decoding import (
    UNICODE,
    WINDOWS,
    check_western,
    decoded,
    encoding_of,
    file_bytes,
)
from knowmat.inputs.texts import as_seen

_SAVE_IT = "Save it as UTF-8."
_INDEXED = (
    re.compile(r"(?P<index>[0-9]{1,9}) *[,;:=\t]\s*(?P<name>\D.*)"),
    re.compile(r"(?P<name>.*\D)[,;:=\t]\s*(?P<index>[0-9]{1,9})"),
)


def from_file(path: Path) -> list[str]:
    """The names, in the order of the outputs."""
    data = file_bytes(path)
    encoding = encoding_of(data, (*UNICODE, WINDOWS))
    text = decoded(data, path, encoding, _SAVE_IT).strip()
    if path.suffix.lower() == ".json" or re.fullmatch(
        r"""\[\s*["'[].*]|{\s*["'\d].*}""", text, re.S
    ):
        names = _from_literal(text, path)
    else:
        names = _from_lines([as_seen(line).strip() for line in text.split("\n") if text], path)
    if encoding == WINDOWS:
        check_western(names, path, _SAVE_IT)
    return [as_seen(name) for name in names]


def _from_lines(lines: list[str], path: Path) -> list[str]:
    """One name a line. Where each has an index, that gives the order, and a header may go first."""
    for pattern in _INDEXED:
        found = [pattern.fullmatch(line) for line in lines]
        rows = found[1:] if len(found) > 2 and not found[0] else found
        if len(rows) > 1 and all(rows):
            names = {int(row["index"]): _unquoted(row["name"]) for row in filter(None, rows)}
            first = min(*names, 1)
            if sorted(names) == list(range(first, first + len(rows))):
                return [names[index] for index in sorted(names)]
    counts = [int(lead[1]) for line in lines if (lead := re.match(r"([0-9]{1,9})[.)]? ", line))]
    if counts != sorted(counts) == list(range(len(lines))):
        raise InvalidInput(
            f"The lines of {path} are numbered, and out of order. Sort them, or write each as "
            "'0: name'."
        )
    return list(map(_unquoted, lines)) if path.suffix.lower() in (".csv", ".tsv") else lines


def _unquoted(cell: str) -> str:
    """A spreadsheet puts quotes round a name with a comma in it."""
    return next(csv.reader([cell]))[0] if re.fullmatch(r'"([^"]|"")*"', cell) else cell


def _from_literal(text: str, path: Path) -> list[str]:
    """JSON, or a list or dict as Python prints it."""
    try:
        try:
            names = json.loads(text)
        except ValueError:
            names = ast.literal_eval(text)
        if isinstance(names, list) and all(_is_indexed(pair) for pair in names):
            names = dict(names)
        if isinstance(names, dict):
            names = names.get("id2label", names)
            if all(isinstance(index, int) for index in names.values()):  # As in class_to_idx.
                names = {index: name for name, index in names.items()}
            by_index = {int(index): name for index, name in names.items()}
            names = [by_index[index] for index in range(len(names))]
        if isinstance(names, list):
            names = [name[-1] if isinstance(name, list | tuple) else name for name in names]
            if all(isinstance(name, str | int | float) for name in names):
                return list(map(str, names))
    except (ValueError, SyntaxError, LookupError, TypeError, AttributeError):
        pass
    raise InvalidInput(
        f'{path} does not list class names. Write ["cat", "dog"] or {{"0": "cat", "1": "dog"}}.'
    )


def _is_indexed(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and int in map(type, pair)
