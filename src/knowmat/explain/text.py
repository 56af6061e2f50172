"""What the questions about a whole text share."""

import re
from dataclasses import replace
from typing import Any

from knowmat.core.errors import InvalidInput
from knowmat.core.records import Readout
from knowmat.core.sample import Sample
from knowmat.explain.prompt import prompt_among
from knowmat.explain.question import Asked, Question, Scores, about, network_of, text_of
from knowmat.models import LoadedModel
from knowmat.models.hf_tasks import CONTINUING
from knowmat.models.tokens import encoded, spelled


def encoding_of(model: LoadedModel, text: str, name: str, asked: Asked, room: int = 0) -> Any:
    """A text as it is put to the model: with its context, or in the chat template."""
    tokenizer = model.tokenizer
    text = _with_own_mask(model, text)
    name = f"{name}, with its context," if asked.context else name
    if model.task in CONTINUING:
        text, asked = with_context(text, asked), replace(asked, context=None)
    if asked.chat:
        if not getattr(tokenizer, "chat_template", None):
            raise InvalidInput(f"{model.name} has no chat template. Leave out --chat.")
        turn = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    texts = [text] if asked.context is None else [text, asked.context]
    options = {"add_special_tokens": not asked.chat}
    return encoded(tokenizer, network_of(model), texts, name, room, **options)


def _with_own_mask(model: LoadedModel, text: str) -> str:
    is_masked = model.task == "masked"
    return re.sub(r"\[MASK\]|<mask>", model.tokenizer.mask_token, text) if is_masked else text


def with_context(text: str, asked: Asked) -> str:
    """A model that writes gets the passage, a blank line, and then the question."""
    return f"{asked.context}\n\n{text}" if asked.context else text


class Text:
    """One text, or a pair, as the model takes it."""

    def __init__(self, model: LoadedModel, sample: Sample, asked: Asked) -> None:
        self.network, self._sample = network_of(model), sample
        text = text_of(model, sample)
        self.encoding = encoding_of(model, text, sample.name, asked)
        self.inputs = {key: ids.to(self.network.device) for key, ids in self.encoding.items()}
        self.ids = self.encoding["input_ids"][0].tolist()
        self.tokens = spelled(model.tokenizer, self.ids)
        texts = [own for own in (_with_own_mask(model, text), asked.context) if own]
        self._prompt = prompt_among(model.tokenizer, self.ids, *texts[model.task == "span" :])
        self._keeps_places = model.task != "text"

    def question(self, read: Any, names: Any, readout: Readout | None = None) -> Question:
        return Question(
            Scores(self.network, read),
            self.inputs,
            names,
            about(self._sample, readout),
            {"input_ids": {"labels": tuple(self.tokens)}},
            prompt=self._prompt,
            keeps_places=self._keeps_places,
        )
