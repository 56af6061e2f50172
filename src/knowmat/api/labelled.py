"""A matrix's numbers with the names of their rows and columns, for pandas and xarray."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from knowmat.core.errors import KnowmatError
from knowmat.trace.layers import numbered


@dataclass(frozen=True)
class Labelled:
    """`entries` has one more column than `columns` names: the bias column."""

    entries: np.ndarray
    rows: Sequence[str]
    columns: Sequence[str]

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
