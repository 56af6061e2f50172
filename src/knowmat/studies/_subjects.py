"""The models under study, each with a name of its own and a way to load it on any worker."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.attacks._pixels import pixel_model
from knowmat.core.errors import InvalidInput
from knowmat.models import LoadedModel, ModelSpec, as_model
from knowmat.models.weights import redraw
from knowmat.runs.source import function_fingerprint

PAPER_MODELS = ("torchvision:resnet152", "torchvision:densenet121", "torchvision:googlenet")


@dataclass(eq=False)
class Subject:
    """A model in a study. It is a `Setup` of the runner: call it with a device to load it.

    Attributes:
        name: unique within the study.
        source: a spec, which travels to workers in place of the weights, or the caller's model.
        preprocessing: fields of the model's own preprocessing to replace.
    """

    name: str
    source: ModelSpec | LoadedModel
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    _loaded: LoadedModel | None = field(default=None, repr=False)

    def __call__(self, device: torch.device | None = None) -> LoadedModel:
        if self._loaded is None:
            model = as_model(self.source)
            preprocessing = replace(model.preprocessing, **self.preprocessing)
            self._loaded = replace(model, name=self.name, preprocessing=preprocessing)
        module = self._loaded.module
        if device is None or not isinstance(module, nn.Module):
            return self._loaded
        if all(parameter.device == device for parameter in module.parameters()):
            return self._loaded
        return replace(self._loaded, module=copy.deepcopy(module).to(device))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": None}

    def untrained(self, seed: int) -> "Subject | None":
        """The same architecture with weights drawn at random; None for a bare function."""
        name = f"{self.name} (untrained)"
        if isinstance(self.source, ModelSpec):
            return Subject(name, replace(self.source, untrained=seed), self.preprocessing)
        if not isinstance(self.source.module, nn.Module):
            return None
        module = copy.deepcopy(self.source.module).requires_grad_(False)
        device = next((parameter.device for parameter in module.parameters()), None)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            redraw(module.cpu(), self().preprocessing)
        return Subject(name, replace(self.source, module=module.to(device)), self.preprocessing)


def subjects(
    models: Any, weights: Any = None, preprocessing: Mapping[str, Any] | None = None, **flags: Any
) -> list[Subject]:
    """One subject for each of `models`: one model, a list, or a mapping from names to models.

    Args:
        weights: a checkpoint for each model, or several for one model.
        flags: the size, mean and std of `ModelSpec.parse`, for all of them.
    """
    if isinstance(models, Mapping):
        names, sources = [str(name) for name in models], list(models.values())
    else:
        sources = list(models) if isinstance(models, list | tuple) else [models]
        names = [""] * len(sources)
    files = [weights] if isinstance(weights, str | os.PathLike) else list(weights or ())
    if len(sources) == 1 and len(files) > 1:
        names, sources = _file_names(files), sources * len(files)
    if files and len(files) != len(sources):
        raise InvalidInput(
            f"There are {len(sources)} models and weights for {len(files)}. Give a file for each "
            "model, in order ('-' keeps its own weights), or several files for one model."
        )
    found = []
    for name, model, file in zip(names, sources, files or ["-"] * len(sources), strict=True):
        source = _source(model, None if file == "-" else file, flags)
        found.append(Subject(name or source.name, source, preprocessing or {}))
    repeats = Counter(subject.name for subject in found)
    for position, subject in enumerate(found, 1):
        if repeats[subject.name] > 1:
            subject.name += f" #{position}"
    return found


def logits(module: Callable[[Tensor], Any], batch: Tensor) -> Tensor:
    """The model's (N, C) outputs."""
    return pixel_model(module, batch, 0.0, 1.0).logits(batch, grad=False)


def _source(model: Any, weights: Any, flags: Mapping[str, Any]) -> ModelSpec | LoadedModel:
    if isinstance(model, str | os.PathLike):
        return ModelSpec.parse(model, weights=weights, **flags)
    if weights is not None:
        raise InvalidInput(
            "weights go with a model's name, such as 'net.py:build'. For a module of your own, "
            "load each checkpoint into a copy and pass the list of copies."
        )
    if isinstance(model, ModelSpec):
        return model
    own = as_model(model)
    return replace(
        own,
        preprocessing=ModelSpec.parse("", **flags).overridden(own.preprocessing),
        fingerprint=own.fingerprint or function_fingerprint(model),
    )


def _file_names(files: Sequence[Any]) -> list[str]:
    """The shortest endings of the paths that tell them apart."""
    parts = [Path(file).parts for file in files]
    depth = 1
    while len({path[-depth:] for path in parts}) < len(set(parts)):
        depth += 1
    return ["/".join(path[-depth:]) for path in parts]
