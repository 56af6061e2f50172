"""Checked representations, with the work that several measures share done once."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.core.memory import free_memory, readable


class Representation:
    """One model's (n, p) features, a row for each sample."""

    def __init__(self, values: Any, name: str) -> None:
        if isinstance(values, torch.Tensor):
            values = values.detach().cpu()
            values = values.float() if values.dtype == torch.bfloat16 else values
        try:
            array = np.asarray(values)
        except (TypeError, ValueError, RuntimeError):
            array = np.empty(0)
        if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
            raise InvalidInput(f"{name} must be an array of real numbers, a row for each sample.")
        if not np.isfinite(array).all():
            raise InvalidInput(f"{name} holds NaN or infinity. Leave those samples out of both.")
        self.name = name
        self.values = array.reshape(len(array), -1)

    @cached_property
    def centred(self) -> np.ndarray:
        """(n, p) in float64, each column less its mean."""
        require_memory(8 * self.values.size, f"{self.name} in float64")
        # Taking off the first row first leaves a constant column at exactly 0.
        centred = np.subtract(self.values, self.values[0], dtype=np.float64)
        if not centred.any():
            raise InvalidInput(
                f"{self.name} is the same for every sample, so it has no geometry to compare. "
                "Check that the inputs differ and that the layer is alive."
            )
        centred -= centred.mean(0)
        return centred

    @cached_property
    def narrow(self) -> np.ndarray:
        """(n, min(n, p)): `centred`, rotated so that no product is larger than the data."""
        n, p = self.centred.shape
        return self.centred if p <= n else np.transpose(np.linalg.qr(self.centred.T, mode="r"))

    @cached_property
    def squares(self) -> np.ndarray:
        """(n,): each sample's squared distance from the mean."""
        return np.einsum("ij,ij->i", self.narrow, self.narrow)

    def distances(self, rows: slice = slice(None)) -> np.ndarray:
        """Euclidean distances from the samples in `rows` to those from `rows.start` on."""
        columns = slice(rows.start, None)
        block = self.narrow[rows] @ self.narrow[columns].T
        block *= -2
        block += self.squares[rows, None]
        block += self.squares[columns]
        np.fill_diagonal(block, 0)
        return np.sqrt(block.clip(0, out=block), out=block)


class Pair:
    """Two representations of the same n samples."""

    def __init__(self, x: Representation, y: Representation) -> None:
        if len(x.values) != len(y.values):
            raise InvalidInput(
                f"{x.name} has {len(x.values):,} rows and {y.name} has {len(y.values):,}. Both "
                "need one row for each sample, in the same order; their widths may differ."
            )
        self.x, self.y, self.n = x, y, len(x.values)

    @cached_property
    def cross(self) -> np.ndarray:
        """XᵀY of the centred features, up to a rotation on each side."""
        return self.x.narrow.T @ self.y.narrow

    @cached_property
    def nuclear(self) -> float:
        """‖XᵀY‖_*, the sum of its singular values."""
        return float(np.linalg.svd(self.cross, compute_uv=False).sum())


def require_memory(size: int, what: str) -> None:
    """Refuse at once an array of `size` bytes that does not fit."""
    if size > 1 << 26 and size > (free := free_memory(torch.device("cpu"))):
        raise TooLarge(
            f"Holding {what} takes {readable(size)}, and {readable(free)} of memory is free. "
            "Pass fewer samples or fewer features, or choose other measures."
        )
