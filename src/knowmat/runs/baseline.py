"""From the baseline that a user names to the one that `matrix` takes."""

import os
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from knowmat.core.errors import InvalidInput
from knowmat.core.given import Inputs
from knowmat.core.pytorch import flatten_with_paths, map_only
from knowmat.core.sample import Content, Sample
from knowmat.inputs import open_inputs
from knowmat.inputs.tables import check_columns
from knowmat.models import LoadedModel
from knowmat.runs.text_baseline import text_baseline

T = TypeVar("T")
MOST_READ = 100
"""How many samples of a file, a folder or a table make a background. Each costs one matrix."""


def read_baseline(
    model: LoadedModel,
    baseline: Any,
    *,
    like: Sample,
    inputs: Inputs | None = None,
    tensors_as_they_are: bool = True,
    **reading: Any,
) -> tuple[Any, str | None]:
    """What `matrix` takes as `baseline`, and words to follow "measured from", or None for its own.

    A number fills the model's own input, after any normalisation. Whatever is read is prepared as
    inputs are. Of a file, a folder, a table or a data set, at most `MOST_READ` samples are taken.
    An array, a tensor and a list of `Sample`s are used whole.

    Args:
        like: an input. A table must have its columns, and an array of its rank is one sample.
        inputs: for a text, what the model is given, if that is not what `model.prepare` makes.
        tensors_as_they_are: whether a tensor is the model's own input, as in `explain`. If not, it
            is preprocessed as an array is, as in `compute`.
        reading: the options of `open_inputs` that the inputs were read with.
    """
    if baseline is None:
        return None, None
    content = like.read()
    if isinstance(content.data, str) and model.tokenizer is not None:
        return text_baseline(model, baseline, like, inputs)
    if isinstance(baseline, str) and baseline == "blur":
        return baseline, None
    if isinstance(baseline, Tensor | np.ndarray | np.generic) and not baseline.ndim:
        baseline = baseline.item()
    if isinstance(baseline, Real):
        steps = model.preprocessing
        moved = _is_picture(content) and (set(steps.mean), set(steps.std)) != ({0.0}, {1.0})
        return baseline, f"{float(baseline):g} after normalisation" if moved else None
    is_own = tensors_as_they_are or content.arguments is not None
    is_row = isinstance(baseline, list if is_own else list | tuple) and len(baseline) > 0
    if is_row and all(isinstance(number, Real) for number in baseline):
        baseline = np.asarray(baseline)
    if isinstance(baseline, np.ndarray) and content.arguments is not None:
        baseline = torch.as_tensor(baseline)
    if is_own and isinstance(baseline, Tensor | tuple | Mapping) and not _are_samples(baseline):
        return placed(model, baseline), None
    samples, words = _samples(baseline, content, reading)
    if like.columns:
        named = [replace(sample, name="the baseline") for sample in samples]
        check_columns(named, "the inputs", like.columns)
    return _stacked(model, samples), words


def sampled(samples: Sequence[T], count: int) -> list[T]:
    """At most `count` of them, in their order. Every run, on any machine, takes the same."""
    draw = random.Random(0).random  # Python promises this sequence, and not that of `sample`.
    chosen = sorted(range(len(samples)), key=lambda _: draw())[:count]
    return [samples[index] for index in sorted(chosen)]


def placed(model: LoadedModel, baseline: Any) -> Any:
    """The baseline on the model's device, with its real tensors in the model's dtype."""
    device = model.to_device(torch.zeros(0)).device
    tree = dict(baseline) if isinstance(baseline, Mapping) else baseline
    return map_only(
        Tensor, lambda t: model.to_device(t) if t.is_floating_point() else t.to(device), tree
    )


def _samples(
    baseline: Any, like: Content, reading: Mapping[str, Any]
) -> tuple[list[Sample], str | None]:
    if isinstance(baseline, Sample):
        return [baseline], baseline.name
    if _are_samples(baseline):
        return list(baseline), None
    if isinstance(baseline, Tensor | np.ndarray):
        is_one = _is_one(baseline.shape, like, str(reading.get("layout")).upper())
        return list(open_inputs([baseline] if is_one else baseline, **reading)), None
    name = None
    if isinstance(baseline, str | os.PathLike):
        path = Path(baseline).expanduser()
        if not path.exists():
            raise InvalidInput(
                f"There is no file or folder {str(baseline)!r} to be the baseline. Give a path, a "
                "number, or blur for an image."
            )
        name = Path(os.path.abspath(path)).name
    elif isinstance(baseline, Image):
        baseline = [baseline]
    elif hasattr(baseline, "to_frame"):  # A pandas Series, such as a table's mean.
        baseline = baseline.to_frame().T
    try:
        found = open_inputs(baseline, **reading)
    except InvalidInput as error:
        raise InvalidInput(f"The baseline cannot be read. {error}") from None
    samples = sampled(found, MOST_READ)
    if len(samples) < len(found):
        return samples, f"{len(samples)} of the {len(found):,} inputs in {name or 'a background'}"
    return samples, f"the {len(found)} inputs in {name}" if name and len(found) > 1 else name


def _are_samples(value: Any) -> bool:
    is_listed = isinstance(value, Sequence) and not isinstance(value, str) and len(value) > 0
    return is_listed and all(isinstance(item, Sample) for item in value)


def _is_picture(content: Content) -> bool:
    return content.pixels or isinstance(content.data, Image)


def _is_one(shape: Sequence[int], like: Content, layout: str) -> bool:
    """Whether an array of this shape is one sample, and not a batch."""
    data = like.data
    if not _is_picture(like):
        return isinstance(data, Tensor) and len(shape) == data.ndim
    if len(shape) != 3:
        return len(shape) == 2
    is_grey = isinstance(data, Tensor) and len(data) == 1
    return layout != "NHW" and (not is_grey or 1 in (shape[0], shape[-1]))


def _stacked(model: LoadedModel, samples: Sequence[Sample]) -> Inputs:
    """The samples as the model takes them, as one batch."""
    rows = []
    for sample in samples:
        try:
            prepared = model.prepare(sample, several=True).inputs
        except InvalidInput as error:
            raise InvalidInput(f"The baseline cannot be used. {error}") from None
        tree = dict(prepared) if isinstance(prepared, Mapping) else prepared
        found, layout = flatten_with_paths(tree)
        rows.append([leaf for _, leaf in found])
    shapes = [[tuple(leaf.shape) for leaf in row if isinstance(leaf, Tensor)] for row in rows]
    for sample, shape in zip(samples, shapes, strict=True):
        if shape != shapes[0]:
            first, other = (" and ".join(map(str, s)) for s in (shapes[0], shape))
            raise InvalidInput(
                f"In the baseline, {samples[0].name} has shape {first} and {sample.name} has "
                f"{other}. A background's inputs need one shape. For images, give --size."
            )
    columns = zip(*rows, strict=True)
    return layout.unflatten([torch.cat(c) if isinstance(c[0], Tensor) else c[0] for c in columns])
