"""The models under study, each with a name of its own."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from knowmat.core.errors import InvalidInput
from knowmat.models.pixels import pixel_model
from knowmat.models.source import Source

PAPER_MODELS = ("torchvision:resnet152", "torchvision:densenet121", "torchvision:googlenet")


def sources(models: Any, weights: Any, **images: Any) -> list[Source]:
    """One source for each of `models`: one model, a list, or a mapping from names to models.

    Args:
        weights: a checkpoint for each model, or several for one model.
        images: the size, mean and std of `ModelSpec.parse`, for all of them.
    """
    if isinstance(models, Mapping):
        names, models = [str(name) for name in models], list(models.values())
    else:
        models = list(models) if isinstance(models, list | tuple) else [models]
        names = [""] * len(models)
    files = [weights] if isinstance(weights, str | os.PathLike) else list(weights or ())
    if len(models) == 1 and len(files) > 1:
        names, models = _file_names(files), models * len(files)
    if files and len(files) != len(models):
        raise InvalidInput(
            f"There are {len(models)} models and weights for {len(files)}. Give a file for each "
            "model, in order ('-' keeps its own weights), or several files for one model."
        )
    found = []
    for name, model, file in zip(names, models, files or ["-"] * len(models), strict=True):
        source = Source.of(model, weights=None if file == "-" else file, **images)
        found.append(replace(source, name=name or source.name))
    repeats = Counter(source.name for source in found)
    for position, source in enumerate(found, 1):
        if repeats[source.name] > 1:
            source.name += f" #{position}"
    return found


def logits(module: Callable[[Tensor], Any], batch: Tensor) -> Tensor:
    """The model's (N, C) outputs."""
    return pixel_model(module, batch, 0.0, 1.0).logits(batch, grad=False)


def _file_names(files: Sequence[Any]) -> list[str]:
    """The shortest endings of the paths that tell them apart."""
    parts = [Path(file).parts for file in files]
    depth = 1
    while len({path[-depth:] for path in parts}) < len(set(parts)):
        depth += 1
    return ["/".join(path[-depth:]) for path in parts]
