"""The mean of results over a background, which holds one of them at a time."""

from collections.abc import Iterable
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

from knowmat.core.errors import InvalidInput
from knowmat.inside.heatmap import DepthMap, DepthMaps
from knowmat.inside.ranking import Ranking
from knowmat.trace.layers import numbered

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
        if others := sorted(mean.keys() ^ result.keys()):
            raise InvalidInput(
                f"Only some of the background's inputs have the layer {others[0]!r}, as where they "
                "take other experts. Name layers outside that module, or pass one baseline."
            )
        return {name: _moved(own, result[name], share) for name, own in mean.items()}
    if isinstance(mean, Ranking) and (result is None or result.places != mean.places):
        return None
    if isinstance(mean, DepthMaps):
        theirs = _by_name(result)  # A decision that differs can open a way round a cut.
        pairs = [(cut, theirs[key]) for key, cut in _by_name(mean).items() if key in theirs]
        for ours, other in pairs:
            ours.cells.lerp_(other.cells, share)
            ours.unplaced.lerp_(other.unplaced, share)
        return replace(mean, maps=tuple(ours for ours, _ in pairs))
    if is_dataclass(mean) and not isinstance(mean, type):
        return replace(
            mean, **{k: _moved(v, vars(result)[k], share) for k, v in vars(mean).items()}
        )
    return mean


def _by_name(depths: DepthMaps) -> dict[str, DepthMap]:
    names = numbered(f"{cut.name} {cut.cells.shape}" for cut in depths.maps)
    return dict(zip(names, depths.maps, strict=True))
