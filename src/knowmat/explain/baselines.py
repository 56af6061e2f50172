"""The baseline of a question: the one that the user gave, or one that suits the input."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.baseline import is_image
from knowmat.core.errors import InvalidInput
from knowmat.core.given import Given
from knowmat.core.pytorch import flatten_with_paths
from knowmat.core.sample import Content, Sample
from knowmat.core.sampling import sampled
from knowmat.explain.question import Asked, Question, network_of, text_of
from knowmat.explain.sound import full_scale, heard, is_recording, sound_sample
from knowmat.explain.text import encoding_of
from knowmat.inputs import open_inputs
from knowmat.models import LoadedModel
from knowmat.models.preprocessing import resampled
from knowmat.runs.baseline import MOST_READ, Start, read_baseline, readable

_TEXT_OR_SOUND = ("input_ids", "input_values", "input_features")
_SHORTEST_SIDE = 8  # A narrower array may hold a series' features, whose units a blur would mix.


def suited_baseline(
    sample: Sample, others: Sequence[Sample], question: Question, is_labelled: bool
) -> tuple[Any, str] | None:
    """A blurred copy of an image, or rows of a row's table: as a user would give it, and in words.

    Args:
        others: all the samples that `sample` was chosen among.
        is_labelled: whether the user named the input's entries, which pixels never are.
    """
    content, inputs = sample.read(), question.inputs
    if question.blurs:
        return "blur", "blurred copies"
    if isinstance(content.data, str) or content.rate is not None:
        return None
    if question.hold:
        given = Given(inputs, question.hold)
        inputs = {str(key): leaf for key, leaf in given.tensors.items()}
    if isinstance(inputs, Mapping) and any(key in inputs for key in _TEXT_OR_SOUND):
        return None
    found = flatten_with_paths(dict(inputs) if isinstance(inputs, Mapping) else inputs)[0]
    tensors = [leaf for _, leaf in found if isinstance(leaf, Tensor)]
    is_picture = content.pixels or isinstance(content.data, Image) or not is_labelled
    if is_picture and len(tensors) == 1 and is_image(tensors[0]):
        shorter_side = sorted(tensors[0].shape[1:])[1]  # The channels are fewer, first or last.
        is_sure = shorter_side >= _SHORTEST_SIDE or isinstance(content.data, Image)
        return ("blur", "a blurred copy") if is_sure else None
    # Integers alone may be a text's ids.
    is_row = all(t.ndim <= 2 for t in tensors) and any(t.is_floating_point() for t in tensors)
    if not is_row or len(others) < 2:
        return None
    rows = readable(sampled(others, MOST_READ))[0] or [sample]
    if len(rows) == len(others):
        return rows, f"the table's {len(rows)} rows"
    return rows, f"{len(rows)} of the table's {len(others):,} rows"


def is_own_baseline(matrix: KnowledgeMatrix) -> bool:
    """Whether its baseline is its input, but for rounding. Every column is then zero."""
    assert matrix.baseline is not None
    x = matrix.input.flatten().clone()
    for part in matrix.about.columns.inputs:
        if part.ids is not None:
            x[part.columns] = x.new_tensor(part.ids)
    gaps = (matrix.baseline.reshape(-1, len(x)) - x).abs()
    return bool((gaps <= 16 * torch.finfo(x.dtype).eps * x.abs()).all())


def start_of(
    model: LoadedModel,
    baseline: Any,
    sample: Sample,
    asked: Asked,
    question: Question,
    rate: int | None,
    reading: Mapping[str, Any],
) -> Start:
    """Only what the user gave as the input changes. A context and the model's answer stay."""
    content, inputs = sample.read(), question.inputs
    if baseline is None:
        return Start()
    if model.task and isinstance(inputs, Mapping) and content.arguments is None:
        if content.rate is not None:
            return _of_sound(model, baseline, content, inputs, rate)
        if isinstance(content.data, str):
            if "input_ids" not in inputs or "pixel_values" in inputs:
                if baseline == "blur" and "pixel_values" in inputs:
                    return Start(baseline, "a blurred copy")
                raise InvalidInput(
                    f"With two inputs, {model.name} takes no baseline, or 'blur' for an image. For "
                    "another, pass the tensors that the model takes."
                )
            return _of_text(model, baseline, sample, asked, inputs)
    if rate is not None and is_recording(baseline):
        baseline = full_scale(baseline)
    return read_baseline(model, baseline, like=sample, inputs=inputs, **reading)


def _of_text(
    model: LoadedModel, baseline: Any, sample: Sample, asked: Asked, inputs: Mapping[str, Any]
) -> Start:
    def ids_of(text: str, name: str, asked: Asked) -> Tensor:
        return encoding_of(model, text, name, asked)["input_ids"]

    own = partial(ids_of, text_of(model, sample), sample.name)
    read = partial(read_baseline, model, baseline, like=sample)
    if isinstance(baseline, str) and len(model.tokenizer.tokenize(baseline)) > 1:
        words = read(inputs={"input_ids": own(Asked())}).words  # It refuses another length.
        prompt = ids_of(baseline, "The baseline", asked)
        if prompt.shape != own(asked).shape:
            raise InvalidInput(
                f"As it is put to the model, the baseline has {prompt.numel()} tokens, and "
                f"{sample.name} has {own(asked).numel()}. Give a text with as many."
            )
    else:
        found, words, _ = read(inputs={"input_ids": own(asked)})
        prompt = found["input_ids"]
    ids = inputs["input_ids"].clone()  # It may end before the prompt does, or go on to an answer.
    ids[:, : prompt.shape[1]] = prompt[:, : ids.shape[1]]
    return Start({**inputs, "input_ids": ids}, words)


def _of_sound(
    model: LoadedModel, baseline: Any, content: Content, inputs: Mapping[str, Any], rate: int | None
) -> Start:
    """A number fills the model's own input. A longer sound is cut to the input's length."""
    key = network_of(model).main_input_name
    if isinstance(baseline, Real):
        words = (
            f"{float(baseline):g} in the {'waveform' if inputs[key].ndim == 2 else 'spectrogram'}"
        )
        return Start({**inputs, key: torch.full_like(inputs[key], float(baseline))}, words)
    other = _sound_in(baseline, rate or content.rate)
    given = other.read()
    assert isinstance(content.data, Tensor)
    assert isinstance(given.data, Tensor)
    assert content.rate
    assert given.rate
    wave, count = resampled(given.data, given.rate, content.rate), len(content.data)
    if len(wave) < count:
        raise InvalidInput(
            f"The baseline lasts {len(wave) / content.rate:.3g} seconds, and the input "
            f"{count / content.rate:.3g}. Give a sound that is at least as long."
        )
    cut = Sample(other.name, partial(Content, wave[:count], rate=content.rate))
    words = other.name if len(wave) == count else f"the start of {other.name}"
    return Start({**inputs, key: heard(model, cut).inputs[key]}, words)


def _sound_in(baseline: Any, rate: int | None) -> Sample:
    if isinstance(baseline, Tensor | np.ndarray):
        return replace(sound_sample(baseline, rate), name="a given sound")
    if isinstance(baseline, str | os.PathLike) and os.path.isfile(os.path.expanduser(baseline)):
        sample = open_inputs(baseline)[0]
        if sample.read().rate is not None:
            return sample
    given = repr(os.fspath(baseline)) if isinstance(baseline, str | os.PathLike) else "this"
    raise InvalidInput(
        f"The baseline of a sound is a number, one sound file, or an array of samples; not {given}."
    )
