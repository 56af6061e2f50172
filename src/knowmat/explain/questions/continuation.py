"""A language model's next token, or the answer that it writes."""

import torch

from knowmat.core.arguments import whole
from knowmat.core.records import Readout
from knowmat.core.sample import Sample
from knowmat.core.tokens import named_apart
from knowmat.explain.generation import Written, generated, of_answer, of_next_token
from knowmat.explain.question import Asked, Kind, Question, position_among, text_of
from knowmat.explain.text import encoding_of
from knowmat.models import LoadedModel
from knowmat.models.tokens import spelled

_LONGEST = 64  # Tokens. A continuation need never end, where a translation does.


def ask(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    tokenizer, text = model.tokenizer, text_of(model, sample)
    count = 0
    if asked.generate is not None:
        count = whole(asked.generate, "generate", 1, _LONGEST)
    prompt = encoding_of(model, text, sample.name, asked, count)["input_ids"]
    ids = prompt[0].tolist()
    if count:
        inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
        longer, is_cut = generated(model, inputs, count)
        written = Written("input_ids", longer, len(ids), {}, {}, is_cut)
        return of_answer(model, sample, asked, written)
    end, note = len(ids), None
    if asked.at is not None:
        tokens = spelled(tokenizer, ids)
        end = 1 + position_among(tokens, asked.at)
        note = f"after token {end - 1}, “{named_apart(tokens)[end - 1].strip()}”"
    written = Written("input_ids", ids, end, {}, {})
    return of_next_token(model, sample, asked, written, end, Readout(note=note))


KIND = Kind(ask, "causal", options={"at", "chat", "generate"})
