"""CSV tables, as people and spreadsheets write them."""

from pathlib import Path

from knowmat.io.inputs.sample import Sample

SUFFIXES = frozenset({".csv", ".tsv"})


def from_file(path: Path, name: str) -> list[Sample]:
    raise NotImplementedError
