"""Questions for models that write: the next token, or every token of an answer from one pass."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from knowmat.core.arguments import whole
from knowmat.core.classes import named_class
from knowmat.core.errors import InvalidInput
from knowmat.core.given import Key
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel
from knowmat.models.tokens import encoded, spelled
from knowmat.runs.questions.question import (
    Asked,
    Question,
    Scores,
    centred,
    network_of,
    position_among,
    text_of,
    vocabulary_at,
)

MAX_ANSWER = 64  # Tokens.


@dataclass(frozen=True)
class Written:
    """Tokens that a model reads and goes on from. Those from `start` on are its own answer.

    Attributes:
        key: the argument that takes them.
        others, parts: the model's other inputs, and what is known of those.
    """

    key: str
    ids: list[int]
    start: int
    others: Mapping[str, Tensor]
    parts: Mapping[Key, Mapping[str, Any]]


def of_continuation(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    network, tokenizer, text = network_of(model), model.tokenizer, text_of(model, sample)
    count = 0 if asked.generate is None else answer_length(asked)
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
        written = Written("input_ids", generated(model, inputs, count), len(ids), {}, {})
        return of_answer(model, sample, asked, written)
    end = len(ids) if asked.at is None else 1 + position_among(spelled(tokenizer, ids), asked.at)
    return _of_next_token(model, sample, asked, Written("input_ids", ids, end, {}, {}), end)


def of_translation(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    network, count = network_of(model), answer_length(asked)
    source = encoded(model.tokenizer, network, [text_of(model, sample)], sample.name)["input_ids"]
    ids = generated(model, {"input_ids": source, "attention_mask": torch.ones_like(source)}, count)
    parts: dict[Key, Any] = {"input_ids": {"labels": spelled(model.tokenizer, source[0].tolist())}}
    others = {"input_ids": source.to(network.device)}
    written = Written("decoder_input_ids", ids, opening_length(model, ids), others, parts)
    return of_answer(model, sample, asked, written)


def answer_length(asked: Asked) -> int:
    return (
        MAX_ANSWER if asked.generate is None else whole(asked.generate, "generate", 1, MAX_ANSWER)
    )


def generated(model: LoadedModel, inputs: Mapping[str, Tensor], count: int) -> list[int]:
    """The likeliest token each time, after whatever the decoder starts from."""
    from transformers.utils import logging

    network, verbosity = network_of(model), logging.get_verbosity()
    logging.set_verbosity_error()  # It remarks on the model's own settings for sampling.
    try:
        output = network.generate(
            **{key: tensor.to(network.device) for key, tensor in inputs.items()},
            max_new_tokens=count,
            do_sample=False,
            num_beams=1,
            return_dict_in_generate=True,
        )
    finally:
        logging.set_verbosity(verbosity)
    return output["sequences"][0].tolist()


def opening_length(model: LoadedModel, ids: list[int]) -> int:
    """How many tokens only start the decoder, or name a language or a task."""
    special = set(model.tokenizer.all_special_ids)
    return next((n for n, token in enumerate(ids) if n and token not in special), len(ids) - 1)


def of_answer(model: LoadedModel, sample: Sample, asked: Asked, written: Written) -> Question:
    """The whole answer, or the one token of it that `at` or the target picks."""
    ids, start = written.ids, written.start
    if len(ids) > start + 1 and ids[-1] in model.tokenizer.all_special_ids:
        ids = ids[:-1]  # It only marks the end.
    answer, tokens = ids[start:], spelled(model.tokenizer, ids)[start:]
    if asked.at is not None:
        return _of_next_token(
            model, sample, asked, written, start + position_among(tokens, asked.at)
        )
    if asked.target is not None or asked.against is not None:
        target = None if asked.target is None else named_class(str(asked.target), model.class_names)
        place = answer.index(target) if target in answer else 0
        return _of_next_token(model, sample, asked, written, start + place)
    network, count = network_of(model), len(answer)
    chosen = torch.tensor([answer], device=network.device)[..., None]

    def read(output: Any) -> Tensor:
        return centred(output.logits[:, -count:]).gather(2, chosen)[..., 0]

    about = {"name": sample.name, "centred": True, "answer": "".join(tokens)}
    inputs, parts = _inputs_before(model, written, len(ids) - 1)
    return Question(Scores(network, read, logits_to_keep=count), inputs, tokens, about, parts)


def _of_next_token(
    model: LoadedModel, sample: Sample, asked: Asked, written: Written, end: int
) -> Question:
    function = Scores(network_of(model), vocabulary_at(-1, asked), logits_to_keep=1)
    about = {"name": sample.name, "centred": asked.against is None}
    inputs, parts = _inputs_before(model, written, end)
    return Question(function, inputs, model.class_names, about, parts)


def _inputs_before(
    model: LoadedModel, written: Written, end: int
) -> tuple[dict[str, Tensor], dict[Key, Any]]:
    ids = written.ids[:end]
    inputs = {**written.others, written.key: torch.tensor([ids], device=network_of(model).device)}
    return inputs, {**written.parts, written.key: {"labels": spelled(model.tokenizer, ids)}}
