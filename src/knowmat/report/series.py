"""Whether the labels of an input name a time series' features, and which axis is then time."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from knowmat.api.columns import labelled_axes, spread_labels
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.api.named_features import Features, features_by_label
from knowmat.core.errors import TooLarge
from knowmat.core.given import Key


def series_features(
    labels: Sequence[str] | None, shape: Sequence[int], time_axis: int | None
) -> Features | None:
    """Those of a time series whose features have names."""
    if labels is None or not time_axis or other_axis(labels, shape) != time_axis:
        return None
    return features_by_label(spread_labels(labels, tuple(shape)))


def time_axis_of(
    matrix: KnowledgeMatrix, key: Key | None, labels: Sequence[str], shape: Sequence[int]
) -> int | None:
    """Set if the caller's labels name a series' features, and not its tokens or steps.

    Tokens lie along the axis that the model keeps apart. Where that is not known, it is the first.
    """
    part = next((p for p in matrix.parts if p.key == key), matrix.parts[0])
    axis = other_axis(labels, shape)
    if part.ids is not None or axis is None:
        return None
    if not labelled_axes(len(labels), shape):  # Each column has its feature's name.
        return axis
    positions = 1
    with suppress(TooLarge):
        maps = matrix.inside.maps(torch.tensor([0])) if matrix.inside else ()
        for own, depths in zip(matrix.about.columns.mapped(matrix.input.shape), maps, strict=False):
            if own.key == part.key and len(depths.maps) > 1 and len(depths.axes) == 1:
                positions = depths.axes[0]
    return axis if axis == positions else None


def other_axis(labels: Sequence[str] | None, shape: Sequence[int]) -> int | None:
    """The axis of a (1, a, b) input along which these labels do not change, if there is one."""
    if labels is None or isinstance(labels, str) or len(shape) != 3 or shape[0] != 1:
        return None
    if len(axes := labelled_axes(len(labels), shape)) == 1:
        return 3 - axes[0]
    if len(labels) != math.prod(shape):
        return None
    grid = np.array(labels, object).reshape(shape[1:])
    return 1 if (grid == grid[:1]).all() else 2 if (grid == grid[:, :1]).all() else None
