"""Questions for models that hear: a sound's class, or the words that were said."""

from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from knowmat.core.classes import marked_index
from knowmat.core.errors import InvalidInput
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel
from knowmat.runs.questions import answers
from knowmat.runs.questions.hearing import heard
from knowmat.runs.questions.question import (
    Asked,
    Question,
    Scores,
    centred,
    network_of,
    output_of,
    position_among,
)

_WORD_MARKS = ("▁", "Ġ")


def of_sound(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    sound = heard(model, sample)
    function = Scores(network_of(model), lambda output: output.logits)
    return Question(function, sound.inputs, model.class_names, sound.about, sound.parts)


def of_transcript(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    sound = heard(model, sample)
    question = answers.of_decoder(model, sample, asked, sound.inputs, sound.parts)
    return replace(question, about={**sound.about, **question.about})


def of_words(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    """A model that gives each frame a letter. A word's logit is the mean of its letters'."""
    network, tokenizer, sound = network_of(model), model.tokenizer, heard(model, sample)
    if network.can_generate():  # It then leaves out the frames that are only padding.
        letters = network.generate(**sound.inputs)
    else:
        letters = output_of(network, sound.inputs).logits.argmax(2)
    ids = letters[0].tolist()
    words, weights = [], []
    for spoken in _frames_by_word(tokenizer, ids):
        if word := tokenizer.decode(ids[spoken[0] : spoken[-1] + 1]).strip():
            words.append(word)
            share = 1 / len(spoken)
            weights.append(torch.zeros(len(ids)).index_fill(0, torch.tensor(spoken), share))
    if not words:
        raise InvalidInput(f"{model.name} hears no word in {sample.name}. Try a clearer recording.")
    means = model.to_device(torch.stack(weights, 1))

    def read(output: Any) -> Tensor:
        return centred(output.logits).gather(2, letters[..., None])[..., 0] @ means

    about = sound.about | {"centred": True, "note": "a word's logit is its letters' mean"}
    named = asked.target if asked.at is None else asked.at
    if named is None and asked.against is None:
        about["answer"] = " ".join(words)
    index = marked_index(named)
    target = None if named is None else position_among(words, named if index is None else index)
    return Question(Scores(network, read), sound.inputs, words, about, sound.parts, target=target)


def _frames_by_word(tokenizer: Any, ids: list[int]) -> list[list[int]]:
    """A word ends at a delimiter, or before a piece that has a space in front."""
    gap = getattr(tokenizer, "word_delimiter_token_id", None)
    words: list[list[int]] = [[]]
    for token, frames in groupby(range(len(ids)), ids.__getitem__):
        if token == gap or str(tokenizer.convert_ids_to_tokens(token)).startswith(_WORD_MARKS):
            words.append([])
        if token not in (gap, tokenizer.pad_token_id):
            words[-1] += frames
    return [frames for frames in words if frames]
