"""A matrix's numbers with the names of their rows and columns, for pandas and xarray."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from knowmat.api.columns import column_names, grouped_parts
from knowmat.api.groups import Groups
from knowmat.api.stack import Matrix, Stack
from knowmat.core.errors import KnowmatError
from knowmat.trace.layers import numbered


@dataclass(frozen=True)
class Labelled:
    """`entries` has one more column than `columns` names: the bias column."""

    entries: np.ndarray
    rows: Sequence[str]
    columns: Sequence[str]

    @staticmethod
    def of(matrix: Matrix, entries: np.ndarray, by: Groups | None) -> "Labelled":
        """With the names that `matrix` has for its rows, and for its columns or their sums."""
        about = matrix.about
        rows = [about.outputs.name_of(index) or f"class {index}" for index in matrix.classes]
        if by is not None:
            return Labelled(entries, rows, grouped_parts(by, matrix)[1])
        unit = about.columns.groups.by if about.columns.groups else "column"
        return Labelled(entries, rows, column_names(matrix.parts, unit))

    @property
    def _all_columns(self) -> list[str]:
        """A feature that is itself called "bias" is numbered, so that the name stays the last's."""
        return [*list(numbered(["bias", *self.columns]))[1:], "bias"]

    def to_pandas(self) -> Any:
        import pandas as pd

        index = pd.Index(numbered(self.rows), name="class")
        return pd.DataFrame(self.entries, index, pd.Index(self._all_columns, name="column"))

    def to_xarray(self, classes: Sequence[int], logits: np.ndarray, rule: str) -> Any:
        try:
            import xarray
        except ImportError:
            raise KnowmatError("to_xarray needs xarray. Run: pip install xarray") from None
        coordinates = {
            "class": list(numbered(self.rows)),
            "column": self._all_columns,
            "output": ("class", list(classes)),
            "logit": ("class", logits),
        }
        return xarray.DataArray(
            self.entries, coordinates, ("class", "column"), attrs={"rule": rule}
        )


def table_of(stacks: Iterable[Stack], names: Sequence[str], by: Groups | None) -> Any:
    """Each matrix's `to_pandas(by)`, under the name for its place."""
    import pandas as pd

    frames, places, codes = [], [], []
    classes: dict[str, int] = {}
    each = [(s.places, Labelled.of(s.first, s.rows(by=by).cpu().numpy(), by)) for s in stacks]
    for own, labelled in sorted(each, key=lambda pair: pair[0][0]):
        columns = pd.Index(labelled._all_columns, name="column")
        entries = labelled.entries.reshape(-1, len(columns))
        frames.append(pd.DataFrame(entries, columns=columns, copy=False))
        rows = [classes.setdefault(row, len(classes)) for row in numbered(labelled.rows)]
        places.append(np.repeat(own, len(rows)))
        codes.append(np.tile(rows, len(own)))
    table = pd.concat(frames, ignore_index=True)
    del each, frames
    levels, keys = [names, list(classes)], [np.concatenate(places), np.concatenate(codes)]
    table.index = pd.MultiIndex(levels, keys, names=["input", "class"])
    columns = table.columns.get_indexer([*table.columns.drop("bias"), "bias"])
    return table.iloc[np.argsort(keys[0], kind="stable"), columns]
