"""The names that a user gives to a model's outputs."""

import ast
import csv
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from knowmat.core.errors import InvalidInput
from knowmat.inputs.decoding import WESTERN, check_western, decoded, file_bytes
from knowmat.inputs.tables.cells import looks_numeric
from knowmat.inputs.texts import as_seen

_SAVE_IT = "Save it as UTF-8."
_LITERAL = re.compile(r"""\[\s*["'[].*]|{\s*["'\d].*}""", re.DOTALL)
_INDEX_FIRST = re.compile(r"(?P<index>[0-9]{1,9}) *[,;:=\t]\s*(?P<name>.+)")
_INDEX_LAST = re.compile(r"(?P<name>.+)[,;:=\t]\s*(?P<index>[0-9]{1,9})")


def read_names(names: str | os.PathLike[str] | Sequence[str]) -> tuple[str, ...]:
    """Class names, from a list or a file."""
    given: Any = names
    if isinstance(names, str | os.PathLike):
        given = _from_file(Path(names).expanduser())
    if not isinstance(given, Collection) or isinstance(given, Mapping | Set) or not len(given):
        raise InvalidInput("--names takes a list of class names, or a file with one on each line.")
    found = tuple(str(name).strip() for name in given)
    if "" in found:
        raise InvalidInput(
            f"Name {found.index('') + 1} in --names is blank. Fill it in or delete it."
        )
    return found


def _from_file(path: Path) -> list[str]:
    text, guessed = decoded(file_bytes(path), path, None, WESTERN, _SAVE_IT)
    text = text.strip()
    if path.suffix.lower() == ".json" or _LITERAL.fullmatch(text):
        names = _from_literal(text, path)
    else:
        names = _from_lines([as_seen(line).strip() for line in text.split("\n") if text], path)
    if guessed:
        check_western(names, path, _SAVE_IT)
    return list(map(as_seen, names))


def _from_lines(lines: list[str], path: Path) -> list[str]:
    """One name a line. Where each has an index, that gives the order, and a header may go first."""
    counts = [int(lead[1]) for line in lines if (lead := re.match(r"([0-9]{1,9})[.)]? ", line))]
    misnumbered = len(counts) == len(lines) and _is_count(counts) and counts != sorted(counts)
    for pattern in (_INDEX_FIRST, _INDEX_LAST):
        found = [pattern.fullmatch(line) for line in lines]
        body = found[1:] if len(found) > 2 and not found[0] else found
        rows = sorted((int(row["index"]), _unquoted(row["name"])) for row in filter(None, body))
        names = [name for _, name in rows]
        # The lines "1:1" and "2:1" are names as they stand, and so are "stage:2" and "stage:1".
        repeats = pattern is _INDEX_LAST and len(set(names)) < 0.9 * len(names)
        if len(rows) < 2 or not all(body) or repeats or all(map(looks_numeric, names)):
            continue
        if _is_count([index for index, _ in rows]):
            return names
        misnumbered |= pattern is _INDEX_FIRST
    if misnumbered:
        raise InvalidInput(
            f"The lines of {path} are numbered, but out of order or with gaps. Write one for each "
            "output, as '0: name'."
        )
    return list(map(_unquoted, lines)) if path.suffix.lower() in (".csv", ".tsv") else lines


def _is_count(indices: list[int]) -> bool:
    first = min([*indices, 1])
    return sorted(indices) == list(range(first, first + len(indices)))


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
