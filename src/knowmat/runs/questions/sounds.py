"""Questions for models that hear: a sound's class, or the words that were said."""

import math
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from knowmat.core.errors import InvalidInput
from knowmat.core.given import Key
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel
from knowmat.models.preprocessing import resampled
from knowmat.runs.questions import answers
from knowmat.runs.questions.question import (
    Asked,
    Question,
    Scores,
    centred,
    network_of,
    output_of,
    position_among,
)

_SHORTEST = 0.1  # Seconds.


def of_sound(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    inputs, parts = _heard(model, sample)
    function = Scores(network_of(model), lambda output: output.logits)
    return Question(function, inputs, model.class_names, {"name": sample.name}, parts)


def of_transcript(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    count = answers.answer_length(asked)
    inputs, parts = _heard(model, sample)
    ids = answers.generated(model, inputs, count)
    start = answers.opening_length(model, ids)
    written = answers.Written("decoder_input_ids", ids, start, inputs, parts)
    return answers.of_answer(model, sample, asked, written)


def of_words(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    """A model that gives each frame a letter. A word's logit is the mean of its letters'."""
    network, tokenizer = network_of(model), model.tokenizer
    inputs, parts = _heard(model, sample)
    letters = output_of(network, inputs).logits.argmax(2)
    ids, gap = letters[0].tolist(), getattr(tokenizer, "word_delimiter_token_id", None)
    words, weights = [], []
    for is_gap, group in groupby(range(len(ids)), lambda frame: ids[frame] == gap):
        frames = list(group)
        spoken = [frame for frame in frames if ids[frame] != tokenizer.pad_token_id]
        if spoken and not is_gap:
            words.append(tokenizer.decode([ids[frame] for frame in frames]))
            weights.append(
                torch.zeros(len(ids)).index_fill(0, torch.tensor(spoken), 1 / len(spoken))
            )
    if not words:
        raise InvalidInput(f"{model.name} hears no word in {sample.name}. Try a clearer recording.")
    means = model.to_device(torch.stack(weights, 1))

    def read(output: Any) -> Tensor:
        return centred(output.logits).gather(2, letters[..., None])[..., 0] @ means

    about = {"name": sample.name, "centred": True, "note": "a word's logit is its letters' mean"}
    named = asked.target if asked.at is None else asked.at
    if named is None and asked.against is None:
        about["answer"] = " ".join(words)
    target = None if named is None else position_among(words, named)
    return Question(Scores(network, read), inputs, words, about, parts, target=target)


def _heard(model: LoadedModel, sample: Sample) -> tuple[dict[str, Tensor], dict[Key, Any]]:
    """The model's one input for the sound, and its time axis."""
    content = sample.read()
    if content.rate is None or not isinstance(content.data, Tensor):
        raise InvalidInput(
            f"{model.name} takes a sound, and {sample.name} is not one. Give a WAV or FLAC file, "
            "or in Python an array with rate=."
        )
    seconds = len(content.data) / content.rate
    if seconds < _SHORTEST:
        raise InvalidInput(f"{sample.name} lasts under {_SHORTEST} seconds. Give a longer sound.")
    extractor = getattr(model.processor, "feature_extractor", model.processor)
    rate, key = extractor.sampling_rate, network_of(model).main_input_name
    wave = resampled(content.data, content.rate, rate).numpy()
    x = model.to_device(extractor(wave, sampling_rate=rate, return_tensors="pt")[key])
    part: dict[str, Any] = {"rate": rate} if x.ndim == 2 else {}
    if x.ndim == 3 and hasattr(extractor, "hop_length"):  # Whisper's frames, padded to 30 s.
        rate = rate / extractor.hop_length
        part = {"rate": rate, "length": min(x.shape[2], math.ceil(seconds * rate))}
    return {key: x}, {key: part}
