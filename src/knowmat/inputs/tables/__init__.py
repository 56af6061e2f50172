"""Tables, as people, spreadsheets and pandas write them. Each row is one sample."""

from pathlib import Path

from knowmat.core.sample import Sample
from knowmat.inputs.decoding import file_bytes
from knowmat.inputs.reading import Reading
from knowmat.inputs.tables.columns import check_columns
from knowmat.inputs.tables.delimited import from_csv

__all__ = ["check_columns", "from_file"]

DESCRIPTION = "tables (.csv, .tsv)"
ITEM_TYPES = ()
SUFFIXES = frozenset({".csv", ".tsv"})


def from_file(path: Path, name: str, reading: Reading) -> list[Sample]:
    return from_csv(file_bytes(path), path, name, reading)
