"""The last pass over computed rows: the sums that the self-check needs, and the scaling by x."""

import torch
from torch import Tensor

_CPU_ENTRIES = 1 << 18
_GPU_ENTRIES = 1 << 24


def measure_and_scale(
    rows: Tensor, x: Tensor, probe: Tensor | None, scale: Tensor | None
) -> Tensor:
    """Σ J·x, Σ|J·x| and, given a probe, Σ J·probe and Σ|J·probe|. Then J is scaled in place.

    `rows` is (samples, rows, d), the vectors (samples, d), and the sums (2 or 4, samples, rows).
    """
    sums = rows.new_empty(2 if probe is None else 4, *rows.shape[:2])
    count = max(1, (_CPU_ENTRIES if rows.device.type == "cpu" else _GPU_ENTRIES) // rows.shape[2])
    group = max(1, count // rows.shape[1])
    for sample in range(0, len(rows), group):
        some = slice(sample, sample + group)
        for first in range(0, rows.shape[1], count):
            part = rows[some, first : first + count]
            into = sums[:, some, first : first + count]
            if probe is not None:
                _add_up(part * probe[some, None], into[2:])
            if scale is x:
                _add_up(part.mul_(x[some, None]), into)
                continue
            _add_up(part * x[some, None], into)
            if scale is not None:
                part.mul_(scale[some, None])
    return sums


def _add_up(terms: Tensor, into: Tensor) -> None:
    # `sum` adds pairwise, so its error does not grow with d as a dot product's does.
    torch.sum(terms, -1, out=into[0])
    torch.sum(terms.abs(), -1, out=into[1])
