"""The rows at one vertex, laid out for kernels whose lanes run across channels."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from knowmat.contract.backends.live.threads import aligned
from knowmat.quiver import Arrow, Conv, Shape

CHUNK = 64
"""How many cells are added up in float32, on the way to a sum over all positions."""


class Memory(NamedTuple):
    """What a kernel needs to know of a sheet."""

    address: int
    images: int
    channels: int
    positions: int
    rows: int
    row_bytes: int


def padded(channels: int) -> int:
    """The channels in whole vectors. Those that are added hold zeros."""
    return -(-channels // 16) * 16


def has_kernel(arrow: Arrow) -> bool:
    return isinstance(arrow, Conv) and arrow.groups == 1 and arrow.weight.is_cpu


def suits_a_sheet(shape: Shape) -> bool:
    """Whether there are positions, and enough channels to fill half of the vectors."""
    return len(shape) > 2 and shape[1] >= 8


class Sheet:
    """Rows of shape (images, channels, *space), as `values` of (images, positions, rows, channels).

    Attributes:
        bits: for each cell, the channels that are non-zero in some row; None until they are found.
        totals: found with them, the sums over each chunk of an image's positions.
        is_lent: a tensor may share its memory, so it must not be overwritten.
    """

    def __init__(self, rows: int, shape: Shape) -> None:
        self.shape, self.width = shape, padded(shape[1])
        # Rows a power of two apart would all compete for the same few cache sets.
        stride = self.width + 16 if self.width % 256 == 0 else self.width
        layout = shape[0], math.prod(shape[2:]), rows, stride
        self.values = aligned(math.prod(layout)).reshape(layout)
        self.memory = Memory(
            self.values.ctypes.data, shape[0], shape[1], layout[1], rows, 4 * stride
        )
        self.bits: np.ndarray | None = None
        self.totals: np.ndarray | None = None
        self.is_lent = False

    @staticmethod
    def of(stack: Tensor) -> "Sheet":
        sheet = Sheet(len(stack), tuple(stack.shape[1:]))
        sheet.values[..., sheet.shape[1] :] = 0
        sheet.stack().copy_(stack)
        return sheet

    def stack(self) -> Tensor:
        """A view as (rows, *shape)."""
        laid = torch.from_numpy(self.values[..., : self.shape[1]])
        return laid.permute(2, 0, 3, 1).unflatten(3, self.shape[2:])
