"""`load`: open what `save` wrote."""

import os
from pathlib import Path
from typing import Any

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.about import MANIFEST_NAME
from knowmat.store import matrix_file


def load(path: str | os.PathLike[str]) -> KnowledgeMatrix | Any:
    """Read a matrix that `KnowledgeMatrix.save` wrote, or a `Circuit` from its .json.

    It needs no model, and is on the CPU. A large matrix stays in its file, and its rows are read
    and verified as they are asked for.

    Raises:
        StoreError: the file is missing, damaged, or from a newer version.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() != ".json" or path.name == MANIFEST_NAME or _is_matrix_file(path):
        return matrix_file.load(path)
    from knowmat.causal.circuits.file import read_circuit
    from knowmat.causal.circuits.result import Circuit

    return Circuit(**read_circuit(path))


def _is_matrix_file(path: Path) -> bool:
    """`M.save` takes any name. Its file starts with a length, whose high bytes are zero."""
    if not path.is_file():
        return path.is_dir()
    with path.open("rb") as file:
        return file.read(8).endswith(b"\0\0")
