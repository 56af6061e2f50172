"""The mean of results over a background, which holds one of them at a time."""

from collections.abc import Iterable
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

from knowmat.inside.heatmap import DepthMaps

Result = TypeVar("Result")


def averaged(results: Iterable[Result]) -> Result:
    """Of tensors, or of lists, dicts and records that hold them. The first is overwritten."""
    count, mean = 0, None
    for count, result in enumerate(results, 1):
        mean = result if count == 1 else _moved(mean, result, 1 / count)
    assert mean is not None
    return mean


def _moved(mean: Any, result: Any, share: float) -> Any:
    if isinstance(mean, Tensor):
        return mean.lerp_(result, share) if mean.is_floating_point() else mean
    if isinstance(mean, list):
        return [_moved(a, b, share) for a, b in zip(mean, result, strict=True)]
    if isinstance(mean, dict):
        # A layer that nothing passes through at one baseline may be missing there.
        return {
            name: _moved(mean.get(name, 0 * own), result.get(name, 0 * own), share)
            for name, own in (mean | result).items()
        }
    if isinstance(mean, DepthMaps):
        # A decision that differs at one baseline can open a way round a cut.
        theirs = {(cut.name, cut.cells.shape): [] for cut in result.maps}  # type: ignore[var-annotated]
        for cut in result.maps:
            theirs[cut.name, cut.cells.shape].append(cut)
        pairs = [(c, own.pop(0)) for c in mean.maps if (own := theirs.get((c.name, c.cells.shape)))]
        for ours, other in pairs:
            ours.cells.lerp_(other.cells, share)
            ours.unplaced.lerp_(other.unplaced, share)
        return replace(mean, maps=tuple(ours for ours, _ in pairs))
    if is_dataclass(mean) and not isinstance(mean, type):
        return replace(
            mean, **{k: _moved(v, vars(result)[k], share) for k, v in vars(mean).items()}
        )
    return mean
