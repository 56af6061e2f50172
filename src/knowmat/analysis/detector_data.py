"""Checks on what the detectors are given."""

import warnings
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import xxhash

from knowmat.core.errors import InvalidInput, KnowmatError


def require_sklearn() -> None:
    if find_spec("sklearn") is None:
        raise KnowmatError(
            'The detectors need scikit-learn. Run `pip install ".[studies]"` in a clone of knowmat.'
        )


def array(values: Any, name: str, ndim: int) -> np.ndarray:
    """`values` as a finite, non-empty floating-point array with `ndim` axes."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = values.to(torch.promote_types(values.dtype, torch.float32))
    out = np.asarray(values)
    if out.ndim != ndim or not out.size or out.dtype.kind not in "fiub":
        shape = "(samples,)" if ndim == 1 else "(samples, features)"
        raise InvalidInput(f"{name} must be numbers of shape {shape}, not {out.dtype} {out.shape}.")
    if not (np.isfinite(out.min()) and np.isfinite(out.max())):
        raise InvalidInput(f"There is NaN or infinity in {name}. Remove those samples.")
    return out.astype(np.promote_types(out.dtype, np.float32), copy=False)


def classes(labels: Any, samples: int) -> list[np.ndarray]:
    """The indices of each class's samples."""
    labels = np.asarray(labels.cpu() if isinstance(labels, torch.Tensor) else labels)
    if labels.shape != (samples,):
        raise InvalidInput(f"Give one label for each of {samples} samples, not {labels.shape}.")
    names, counts = np.unique(labels, return_counts=True)
    if counts.min() < 3:
        raise InvalidInput(
            f"Class {names[counts.argmin()].item()!r} has {counts.min()} samples, and a covariance "
            "needs at least 3. Add samples, or leave the class out."
        )
    return [np.flatnonzero(labels == name) for name in names]


def digests(samples: Any) -> list[int]:
    """A hash of each sample's values."""
    if isinstance(samples, torch.Tensor):
        samples = samples.detach().cpu().float().numpy()
    return [xxhash.xxh3_64_intdigest(row.astype(np.float32).tobytes()) for row in samples]


def warn_if_seen(samples: Any, seen: frozenset[int]) -> None:
    if count := sum(digest in seen for digest in digests(samples)):
        warnings.warn(
            f"{count} of these {len(samples)} samples were also used to fit or tune the detector, "
            "which flatters it. Score on held-out data.",
            stacklevel=3,
        )
