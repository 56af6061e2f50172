"""The names that a user gives to a model's outputs."""

import os
from collections.abc import Collection, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from knowmat.core.errors import InvalidInput
from knowmat.inputs.names import from_file


def read_names(names: str | os.PathLike[str] | Sequence[str]) -> tuple[str, ...]:
    """Class names, from a list or a file."""
    given: Any = names
    if isinstance(names, str | os.PathLike):
        given = from_file(Path(names).expanduser())
    if not isinstance(given, Collection) or isinstance(given, Mapping | Set) or not len(given):
        raise InvalidInput("--names takes a list of class names, or a file with one on each line.")
    found = tuple(str(name).strip() for name in given)
    if "" in found:
        raise InvalidInput(
            f"Name {found.index('') + 1} in --names is blank. Fill it in or delete it."
        )
    return found
