"""The words that a model hears, where it gives each frame of a sound a letter."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from knowmat.core.classes import marked_index
from knowmat.core.errors import InvalidInput
from knowmat.core.records import Readout
from knowmat.core.sample import Sample
from knowmat.explain.question import (
    Asked,
    Kind,
    Question,
    Scores,
    about,
    centred,
    network_of,
    output_of,
    position_among,
)
from knowmat.explain.sound import heard
from knowmat.models import LoadedModel

_WORD_MARKS = ("▁", "Ġ")


def ask(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    """A word's logit is the mean of its letters'."""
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

    named = asked.target if asked.at is None else asked.at
    answer = " ".join(words) if named is None and asked.against is None else None
    known = about(
        sample, Readout(centred=True, answer=answer, note="a word's logit is its letters' mean")
    )
    index = marked_index(named)
    target = None if named is None else position_among(words, named if index is None else index)
    return Question(Scores(network, read), sound.inputs, words, known, sound.parts, target=target)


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


KIND = Kind(ask, "ctc", options={"at"})
