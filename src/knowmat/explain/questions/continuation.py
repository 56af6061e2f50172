"""A language model's next token, or the answer that it writes."""

import torch

from knowmat.core.arguments import whole
from knowmat.core.errors import InvalidInput
from knowmat.core.records import Readout
from knowmat.core.sample import Sample
from knowmat.core.tokens import named_apart
from knowmat.explain.generation import Written, generated, of_answer, of_next_token
from knowmat.explain.question import Asked, Kind, Question, network_of, position_among, text_of
from knowmat.models import LoadedModel
from knowmat.models.tokens import encoded, spelled

_LONGEST = 64  # Tokens. A continuation need never end, where a translation does.


def ask(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    network, tokenizer, text = network_of(model), model.tokenizer, text_of(model, sample)
    count = 0
    if asked.generate is not None:
        count = whole(asked.generate, "generate", 1, _LONGEST)
    if asked.chat:
        if not getattr(tokenizer, "chat_template", None):
            raise InvalidInput(f"{model.name} has no chat template. Leave out --chat.")
        turn = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    options = {"add_special_tokens": not asked.chat}
    prompt = encoded(tokenizer, network, [text], sample.name, count, **options)["input_ids"]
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
