"""The model and the input, in the forms that people give them."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor

from knowmat.core.arguments import check_single, whole
from knowmat.core.errors import InvalidInput
from knowmat.core.given import Inputs, samples_of
from knowmat.core.lengths import check_lengths
from knowmat.core.outputs import own_model
from knowmat.core.pytorch import flatten_with_paths
from knowmat.core.sample import Content, Sample
from knowmat.explain.sound import full_scale, is_recording, sound_sample
from knowmat.inputs import open_inputs, texts
from knowmat.models import LoadedModel, ModelSpec, as_model
from knowmat.models.hf_models import with_processor
from knowmat.models.spec import with_images


def loaded_model(
    model: Any, processor: Any, device: Any, weights: Any, **images: Any
) -> LoadedModel:
    """`processor` may be a tokenizer, and `images` are the size, mean and std."""
    model = own_model(model)
    if isinstance(model, str | os.PathLike):
        if processor is not None:
            raise InvalidInput(
                "A model that is given by name brings its tokenizer. Leave yours out."
            )
        return ModelSpec.parse(model, weights=weights, **images).load(device or "cpu")
    if weights is not None:
        raise InvalidInput("weights go with a model's name. For a module, use load_state_dict.")
    if processor is not None:
        model = with_processor(model, processor)
    return with_images(as_model(model, device or "cpu"), model, **images)


def chosen_sample(samples: Sequence[Sample], index: int | None, given: Any) -> Sample:
    """The one that `index` picks among those of `given`, or the only one."""
    place = 0 if index is None else whole(index, "index", 0)
    if place >= len(samples) or (index is None and len(samples) > 1):
        is_path = isinstance(given, str | os.PathLike) and os.path.exists(given)
        raise InvalidInput(
            f"{given if is_path else 'The input'} holds {len(samples):,} "
            f"sample{'s' * (len(samples) > 1)}. Choose one with --index (index= in Python), from 0 "
            f"to {len(samples) - 1}."
        )
    sample = samples[place]
    is_numbered = index is not None and sample.name.isdecimal()
    return replace(sample, name=f"input {sample.name}") if is_numbered else sample


def text_in(given: Any, encoding: str | None) -> str | None:
    """A context or an answer: a text, or a file's whole text."""
    if isinstance(given, os.PathLike):
        return texts.whole_text(Path(given).expanduser(), encoding)
    if not isinstance(given, str | None):
        raise InvalidInput(f"A context or an answer is a text or a Path, and not {given!r:.40}.")
    if given and Path(given).suffix.lower() in texts.WHOLE_SUFFIXES and os.path.isfile(given):
        raise InvalidInput(f"{given!r} is a file's name. To read that file, pass Path({given!r}).")
    return given


def samples_in(
    model: LoadedModel,
    given: Any,
    rate: int | None,
    is_batch: bool,
    reading: Mapping[str, Any],
    is_prompt: bool = False,
) -> Sequence[Sample]:
    """A text, a file or an array is read. A tensor, a tuple and a mapping are taken as they are.

    `is_batch` says that arrays and tensors of several axes have samples along the first.
    `is_prompt` says that a file of text is one sample, and not one for each line.
    """
    if (
        is_prompt
        and isinstance(given, os.PathLike)
        and Path(given).suffix.lower() in texts.WHOLE_SUFFIXES
    ):
        text = texts.whole_text(Path(given).expanduser(), reading.get("encoding"))
        return [Sample(Path(given).name, partial(Content, text))]
    if isinstance(given, Sample):
        return [given]
    is_batch = is_batch and not (isinstance(given, Tensor | np.ndarray) and given.ndim < 2)
    if isinstance(given, str) and model.tokenizer is not None and model.processor is None:
        return open_inputs(text=given)
    is_prose = isinstance(given, str) and " " in given and not re.search(r"\.\w+$", given)
    if is_prose and not model.task and not os.path.exists(given):
        raise InvalidInput(
            f"There is no file {given[:80]!r}. A text needs a tokenizer: name a model such as "
            "'hf:gpt2', or in Python pass tokenizer=."
        )
    if model.processor is not None and isinstance(given, Tensor | np.ndarray):
        return [sound_sample(wave, rate) for wave in (given if is_batch else [given])]
    if rate is not None and is_recording(given):
        given = full_scale(given)
    if isinstance(given, Tensor | tuple | Mapping):
        if not is_batch:
            return [Sample("the input", partial(_content_of, model, given))]
        each = enumerate(samples_of(given))
        return [Sample(str(n), partial(_content_of, model, own)) for n, own in each]
    if hasattr(given, "to_frame") and not is_batch:  # A pandas Series, such as table.iloc[3].
        return [replace(open_inputs(given.to_frame().T, **reading)[0], name="the input")]
    is_one = isinstance(given, Image) or (isinstance(given, np.ndarray) and not is_batch)
    return open_inputs([given] if is_one else given, **reading)


def _content_of(model: LoadedModel, given: Inputs) -> Content:
    if isinstance(given, Tensor):
        check_single(given)
    arguments = (given,) if isinstance(given, Tensor) else given
    found = flatten_with_paths(dict(arguments) if isinstance(given, Mapping) else arguments)[0]
    if not (tensors := [leaf for _, leaf in found if isinstance(leaf, Tensor)]):
        raise InvalidInput("The inputs hold no tensor. A second text goes in context=.")
    check_lengths(getattr(model.module, "wrapped", model.module), given)
    return Content(tensors[0], arguments=arguments)
