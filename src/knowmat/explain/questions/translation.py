"""What a sequence-to-sequence model writes for a text."""

from typing import Any

import torch

from knowmat.core.given import Key
from knowmat.core.sample import Sample
from knowmat.explain.generation import of_decoder
from knowmat.explain.prompt import prompt_among
from knowmat.explain.question import Asked, Kind, Question, network_of, text_of
from knowmat.explain.text import with_context
from knowmat.models import LoadedModel
from knowmat.models.tokens import encoded, spelled


def ask(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    network = network_of(model)
    text = with_context(text_of(model, sample), asked)
    source = encoded(model.tokenizer, network, [text], sample.name)["input_ids"]
    prompt = prompt_among(model.tokenizer, source[0].tolist(), text, start=asked.context)
    parts: dict[Key, Any] = {
        "input_ids": {"labels": tuple(spelled(model.tokenizer, source[0].tolist()))}
    }
    inputs = {"input_ids": source, "attention_mask": torch.ones_like(source)}
    return of_decoder(model, sample, asked, inputs, parts, prompt)


KIND = Kind(ask, "seq2seq", options={"at", "generate", "answer", "context"})
