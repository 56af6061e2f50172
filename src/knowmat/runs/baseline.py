"""From the baseline that a user names to the one that `matrix` takes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from knowmat.core.attempts import Failure, attempt, first_success
from knowmat.core.errors import InvalidInput, warn
from knowmat.core.given import Inputs
from knowmat.core.pytorch import flatten_with_paths, map_only
from knowmat.core.sample import Content, Sample
from knowmat.core.sampling import sampled
from knowmat.inputs import open_inputs
from knowmat.inputs.tables import check_columns
from knowmat.models import LoadedModel
from knowmat.runs.text_baseline import takes_text, text_baseline

MOST_READ = 100
"""How many samples of a file, a folder or a table make a background. Each costs one matrix."""


class Start(NamedTuple):
    """A baseline that has been read.

    Attributes:
        value: what `matrix` takes.
        words: they follow "measured from", unless the matrix's own will do.
        samples: all that a background was drawn from.
    """

    value: Any = None
    words: str | None = None
    samples: Sequence[Sample] = ()


def read_baseline(
    model: LoadedModel, baseline: Any, *, like: Sample, inputs: Inputs | None = None, **reading: Any
) -> Start:
    """A baseline is prepared as the input is. So arrays are taken as they are only if that is.

    A number fills the model's own input, after any normalisation. Of a file, a folder, a table or a
    data set, at most `MOST_READ` samples are taken. An array, a tensor and a list of `Sample`s are
    used whole.

    Args:
        like: an input. A table must have its columns, and an array of its rank is one sample.
        inputs: for a text, what the model is given, if that is not what `model.prepare` makes.
        reading: the options of `open_inputs` that the inputs were read with.
    """
    if baseline is None:
        return Start()
    content = like.read()
    if takes_text(model, baseline, content):
        return Start(*text_baseline(model, baseline, like, inputs))
    if isinstance(baseline, str) and baseline == "blur":
        return Start(baseline)
    if isinstance(baseline, Tensor | np.ndarray | np.generic) and not baseline.ndim:
        baseline = baseline.item()
    if isinstance(baseline, Real):
        steps = model.preprocessing
        moved = _is_picture(content) and (set(steps.mean), set(steps.std)) != ({0.0}, {1.0})
        return Start(baseline, f"{float(baseline):g} after normalisation" if moved else None)
    is_own = content.arguments is not None
    is_row = isinstance(baseline, list if is_own else list | tuple) and len(baseline) > 0
    if is_row and all(isinstance(number, Real) for number in baseline):
        baseline = np.asarray(baseline)
    if isinstance(baseline, np.ndarray) and is_own:
        baseline = torch.from_numpy(baseline.copy())
    if is_own and isinstance(baseline, Tensor | tuple | Mapping) and not _are_samples(baseline):
        return Start(placed(model, baseline))
    samples, words, every = _samples(baseline, content, reading)
    if like.columns:
        named = [replace(sample, name="the baseline") for sample in samples]
        check_columns(named, "the inputs" if content.columns else "the labels", like.columns)
    return Start(_stacked(model, samples), words, every)


def readable(samples: Sequence[Sample]) -> tuple[list[Sample], list[str]]:
    """Those that can be read, and why each other cannot. One gap must not cost a whole table."""
    found = [attempt(if_readable, sample) for sample in samples]
    failures = [own.reason for own in found if isinstance(own, Failure)]
    return [own for own in found if not isinstance(own, Failure)], failures


def if_readable(sample: Sample) -> Sample:
    sample.read()
    return sample


def placed(model: LoadedModel, baseline: Any) -> Any:
    """The baseline on the model's device, with its real tensors in the model's dtype."""
    device = model.to_device(torch.zeros(0)).device
    tree = dict(baseline) if isinstance(baseline, Mapping) else baseline
    return map_only(
        Tensor, lambda t: model.to_device(t) if t.is_floating_point() else t.to(device), tree
    )


def _samples(
    baseline: Any, like: Content, reading: Mapping[str, Any]
) -> tuple[list[Sample], str | None, Sequence[Sample]]:
    """Those that are taken, words for them, and all that they were taken from."""
    if isinstance(baseline, Sample):
        return [baseline], baseline.name, ()
    if _are_samples(baseline):
        return list(baseline), None, ()
    if isinstance(baseline, Tensor | np.ndarray):
        is_one = _is_one(baseline.shape, like, str(reading.get("layout")).upper())
        return list(open_inputs([baseline] if is_one else baseline, **reading)), None, ()
    name = None
    if isinstance(baseline, str | os.PathLike):
        path = Path(baseline).expanduser()
        if not os.fspath(baseline).strip() or not path.exists():
            raise InvalidInput(
                f"There is no file or folder {str(baseline)!r} to be the baseline. Give a path, a "
                "number, or blur for an image."
            )
        name = Path(os.path.abspath(path)).name
    elif isinstance(baseline, Image):
        baseline = [baseline]
    elif hasattr(baseline, "to_frame"):  # A pandas Series, such as a table's mean.
        baseline = baseline.to_frame().T
    found = _opened(baseline, like, reading)
    samples, failures = readable(sampled(found, MOST_READ))
    if not samples:
        raise InvalidInput(f"The baseline cannot be used. {failures[0]}")
    if failures:
        count = f"{len(failures)} input{'s' * (len(failures) > 1)}"
        warn(f"The baseline leaves out {count} that cannot be read. {failures[0]}")
    if len(samples) < len(found):
        name = f"{len(samples)} of the {len(found):,} inputs in {name or 'a background'}"
    elif name and len(found) > 1:
        name = f"the {len(found)} inputs in {name}"
    return samples, name, found


def _opened(baseline: Any, like: Content, reading: Mapping[str, Any]) -> Sequence[Sample]:
    """By the first reading that gives samples of the inputs' size, or else the last that works."""
    found, errors = None, []
    for own in _readings(like, reading):
        try:
            found = open_inputs(baseline, **own)
        except InvalidInput as error:
            errors.append(error)
            continue
        first = first_success(lambda sample: sample.read().data, found[:MOST_READ])
        if getattr(first, "shape", None) == getattr(like.data, "shape", None):
            break
    if found is None:
        raise InvalidInput(f"The baseline cannot be read. {errors[0]}")
    return found


def _readings(like: Content, reading: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """A background may lack the columns that the model does not get, as X_train lacks the label."""
    yield reading
    is_row = isinstance(like.data, Tensor) and like.data.ndim == 1 and like.arguments is None
    if is_row and any(reading.get(key) is not None for key in ("label", "ignore", "features")):
        whole = {**reading, "label": "none", "ignore": None, "features": None}
        if like.columns:
            yield whole | {"features": like.columns}
        yield whole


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
