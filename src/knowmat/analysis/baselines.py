"""Keeping apart matrices that are measured from different baselines."""

from typing import NamedTuple

import torch
from torch import Tensor

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.errors import InvalidInput
from knowmat.core.given import integer_columns


class MeasuredFrom(NamedTuple):
    """A matrix's baseline: in words, and as (inputs, d) numbers or, for group sums, their digest.

    Attributes:
        ids: which of the d columns hold ids.
    """

    words: str | None
    values: Tensor | None
    ids: Tensor
    digest: str | None

    @staticmethod
    def of(matrix: KnowledgeMatrix) -> "MeasuredFrom":
        about, values = matrix.about, matrix.baseline
        if values is not None:
            values = values.reshape(-1, matrix.input.numel()).to("cpu", copy=True)
        ids = integer_columns(matrix.parts, matrix.input).flatten().cpu()
        digest = about.columns.groups.baseline if about.columns.groups else None
        return MeasuredFrom(about.readout.baseline, values, ids, digest)

    def check(self, other: "MeasuredFrom", these: tuple[str, str]) -> None:
        """Refuse another baseline. `these` are the subjects of the message, with their verbs."""
        if self.digest == other.digest and self._has_values_of(other):
            return
        words = self.words, other.words
        first, second = (f"from {own}" if own else "with no baseline" for own in words)
        if first == second:
            second += " with other values"
        raise InvalidInput(
            f"{these[0]} measured {first}, and {these[1]} {second}, so they would differ even at "
            "one input. Compute all of them from one baseline, or with none."
        )

    def _has_values_of(self, other: "MeasuredFrom") -> bool:
        """To rounding, since one baseline may have served two dtypes or devices."""
        a, b = self.values, other.values
        if a is None or b is None or a.shape != b.shape:
            return a is b
        if not a[:, self.ids].double().equal(b[:, self.ids].double()):
            return False
        eps = max(torch.finfo(a.dtype).eps, torch.finfo(b.dtype).eps)
        # Entry by entry, so that a table's large column does not excuse the others.
        a, b = a.double(), b.double()
        return bool(((a - b).abs() <= 8 * eps * a.abs().clamp(min=a.abs().median())).all())
