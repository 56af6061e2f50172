"""From a sound to what a speech model takes, and where time runs in that."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat.core.arguments import whole
from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.core.given import Key
from knowmat.core.sample import Content, Sample
from knowmat.explain.question import network_of
from knowmat.inputs import sounds
from knowmat.models import LoadedModel
from knowmat.models.preprocessing import resampled

_SHORTEST = 0.1  # Seconds.
_LOUDEST = 100  # Real samples end at 1. These were integers, and were never scaled.
_USUAL_HOP = 160  # Samples. Extractors that name no hop_length have this one built in.


@dataclass(frozen=True)
class Heard:
    """A sound as the model takes it. `parts` are as in `Question`."""

    inputs: dict[str, Tensor]
    parts: dict[Key, dict[str, Any]]


def sound_sample(given: Tensor | np.ndarray, rate: int | None) -> Sample:
    wave = torch.as_tensor(full_scale(given)).detach().cpu().float().squeeze()
    if rate is None or wave.ndim != 1 or not wave.isfinite().all():
        raise InvalidInput("A sound is one channel of finite samples, with its rate=.")
    if (wave.abs() > _LOUDEST).any():
        raise InvalidInput(
            f"The sound's samples reach {wave.abs().max():.0f}, and real ones run from -1 to 1. "
            "Pass the integers as they were read, or divide 16-bit samples by 32768."
        )
    sounds.check_length(len(wave), whole(rate, "rate", 1), "The sound")
    return Sample("the sound", partial(Content, wave, rate=rate))


def is_recording(given: Any) -> bool:
    """Whether it holds 16-bit samples. Other integers may be codes that a model looks up."""
    return isinstance(given, Tensor | np.ndarray) and given.dtype in (torch.int16, np.int16)


def full_scale(given: Tensor | np.ndarray) -> Tensor | np.ndarray:
    """Integer samples from -1 to 1, as a file of them is read. Others stay as they are."""
    if isinstance(given, Tensor):
        if given.is_floating_point():
            return given
        return torch.as_tensor(full_scale(given.cpu().numpy()))
    if given.dtype.kind == "f":
        return given.astype(np.float32)
    if given.dtype.kind not in "iu":
        raise InvalidInput(f"The sound's samples are {given.dtype}. Pass real numbers or integers.")
    half = 2.0 ** (8 * given.itemsize - 1)
    wave = (given - (half if given.dtype.kind == "u" else 0.0)) / half
    # Samples of 16 or 24 bits are often kept in wider integers, where they would be silence.
    if given.itemsize > 2 and 0 < np.abs(wave).max(initial=0) <= 2**-8:
        raise InvalidInput(
            f"The sound's samples fill little of {given.dtype}, so their scale is not known. "
            "Divide them by it, such as 32768 for 16 bits."
        )
    return wave.astype(np.float32)


def heard(model: LoadedModel, sample: Sample) -> Heard:
    content = sample.read()
    if content.rate is None or not isinstance(content.data, Tensor):
        raise InvalidInput(
            f"{model.name} takes a sound, and {sample.name} is not one. Give a sound file, or in "
            "Python an array with rate=."
        )
    seconds = len(content.data) / content.rate
    if seconds < _SHORTEST:
        raise InvalidInput(f"{sample.name} lasts under {_SHORTEST} seconds. Give a longer sound.")
    extractor = getattr(model.processor, "feature_extractor", model.processor)
    key = network_of(model).main_input_name
    wave = resampled(content.data, content.rate, extractor.sampling_rate).numpy()
    features = _features(extractor, wave)
    x = model.to_device(features[key])
    inputs = {key: x}
    if "attention_mask" in features and not features["attention_mask"].all():
        inputs["attention_mask"] = features["attention_mask"].to(x.device)
    if x.ndim == 2:
        return Heard(inputs, {key: {"rate": extractor.sampling_rate}})
    axis, rate, is_padded = _time_in(extractor, key, wave)
    if is_padded and seconds > x.shape[axis] / rate:
        raise TooLarge(
            f"{sample.name} lasts {seconds:.2f} seconds, and {model.name} hears only the first "
            f"{x.shape[axis] / rate:g}. Cut it."
        )
    length = min(x.shape[axis], math.ceil(seconds * rate))
    return Heard(inputs, {key: {"rate": rate, "length": length, "time_axis": axis}})


def _features(extractor: Any, wave: np.ndarray) -> Any:
    return extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="pt")


def _time_in(extractor: Any, key: str, wave: np.ndarray) -> tuple[int, float, bool]:
    """A spectrogram's axis of time, its frames in a second, and whether its length is fixed."""
    short, long = (
        _features(extractor, np.resize(wave, seconds * extractor.sampling_rate))[key].shape
        for seconds in (1, 5)
    )
    for axis in range(1, len(short)):
        if long[axis] > short[axis]:
            return axis, (long[axis] - short[axis]) / 4, False
    # Whisper has its bands first, and AST its frames.
    bands = getattr(extractor, "num_mel_bins", extractor.feature_size)
    axis = 1 if short[2] == bands and not hasattr(extractor, "nb_max_frames") else 2
    return axis, extractor.sampling_rate / getattr(extractor, "hop_length", _USUAL_HOP), True
