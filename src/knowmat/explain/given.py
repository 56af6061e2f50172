"""The model and the input, in the forms that people give them."""

import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor

from knowmat.core.arguments import check_single
from knowmat.core.errors import InvalidInput
from knowmat.core.lengths import check_lengths
from knowmat.core.pytorch import flatten_with_paths
from knowmat.core.sample import Content, Sample
from knowmat.explain.sound import full_scale, is_recording, sound_sample
from knowmat.inputs import open_inputs
from knowmat.models import LoadedModel, ModelSpec, as_model
from knowmat.models.hf_models import with_processor
from knowmat.models.spec import with_images


def loaded_model(
    model: Any, processor: Any, device: Any, weights: Any, **images: Any
) -> LoadedModel:
    """`processor` may be a tokenizer, and `images` are the size, mean and std."""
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


def sample_of(model: LoadedModel, given: Any, rate: int | None) -> Sample:
    """A text, a file or an array is read. A tensor, a tuple and a mapping are taken as they are."""
    if isinstance(given, Sample):
        return given
    if isinstance(given, str) and model.tokenizer is not None and model.processor is None:
        return open_inputs(text=given)[0]
    is_prose = isinstance(given, str) and " " in given and not re.search(r"\.\w+$", given)
    if is_prose and not model.task and not os.path.exists(given):
        raise InvalidInput(
            f"There is no file {given[:80]!r}. A text needs a tokenizer: name a model such as "
            "'hf:gpt2', or in Python pass tokenizer=."
        )
    if model.processor is not None and isinstance(given, Tensor | np.ndarray):
        return sound_sample(given, rate)
    if rate is not None and is_recording(given):
        given = full_scale(given)
    if isinstance(given, Tensor | tuple | Mapping):
        return _sample_of_tensors(model, given)
    samples = open_inputs([given] if isinstance(given, Image | np.ndarray) else given)
    if len(samples) != 1:
        name = given if isinstance(given, str | os.PathLike) else "The input"
        raise InvalidInput(f"{name} holds {len(samples):,} samples, and explain takes one.")
    return samples[0]


def _sample_of_tensors(
    model: LoadedModel, given: Tensor | tuple[Any, ...] | Mapping[str, Any]
) -> Sample:
    if isinstance(given, Tensor):
        check_single(given)
    arguments = (given,) if isinstance(given, Tensor) else given
    found = flatten_with_paths(dict(arguments) if isinstance(given, Mapping) else arguments)[0]
    if not (tensors := [leaf for _, leaf in found if isinstance(leaf, Tensor)]):
        raise InvalidInput("The inputs hold no tensor. A second text goes in context=.")
    check_lengths(getattr(model.module, "wrapped", model.module), given)
    return Sample("the input", partial(Content, tensors[0], arguments=arguments))
