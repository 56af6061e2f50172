"""What the questions to models that write share: one token, or a whole answer from one pass."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from knowmat.core.arguments import whole
from knowmat.core.classes import named_class
from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.core.given import Key
from knowmat.core.lengths import position_limit
from knowmat.core.records import Readout
from knowmat.core.sample import Sample
from knowmat.core.tokens import named_apart
from knowmat.explain.question import (
    Asked,
    Question,
    Scores,
    about,
    centred,
    network_of,
    position_among,
    vocabulary_at,
    whole_inputs,
)
from knowmat.models import LoadedModel
from knowmat.models.tokens import LONGEST_TOKEN, MAX_TOKENS, spelled
from knowmat.report.record import Prompt

_LONGEST_ANSWER = 1024  # Tokens.
_LONGEST_TRANSCRIPT = 448  # Where a decoder that does not end is stopped.


@dataclass(frozen=True)
class Written:
    """Tokens that a model reads and goes on from. Those from `start` on are its own answer.

    Attributes:
        key: the argument that takes them.
        others, parts: the model's other inputs, and what is known of those.
        is_cut: whether the answer was stopped before the model had ended it.
        prompt: as in `Question`.
        fixed, converted: as in `Scores`.
    """

    key: str
    ids: list[int]
    start: int
    others: Mapping[str, Tensor]
    parts: Mapping[Key, Mapping[str, Any]]
    is_cut: bool = False
    prompt: Prompt | None = None
    fixed: Mapping[str, Tensor] = field(default_factory=dict)
    converted: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)


def room_for(asked: Asked) -> int:
    """How many tokens are to be generated."""
    if asked.generate is not None and asked.answer is not None:
        raise InvalidInput("The answer is either generated or given. Leave out one of the two.")
    return 0 if asked.generate is None else whole(asked.generate, "generate", 1, _LONGEST_ANSWER)


def continued(
    model: LoadedModel, sample: Sample, asked: Asked, written: Written, text: str
) -> Question:
    """What follows a prompt, whose tokens are `written`. An answer goes on from `text`."""
    ids, network = written.ids, network_of(model)
    if asked.answer is not None:
        room = min(MAX_TOKENS, position_limit(network)) + 1 - len(ids)
        answer = _given(model, asked.answer, text, room)
        return of_answer(model, sample, asked, replace(written, ids=ids + answer))
    if count := room_for(asked):
        # BLIP takes a prompt's last token for the mark of its end.
        prompt = torch.tensor([ids + ids[-1:] * (network.config.model_type == "blip")])
        inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), **written.others}
        longer, is_cut = generated(
            model, whole_inputs(inputs, written.fixed, written.converted), count
        )
        return of_answer(model, sample, asked, replace(written, ids=longer, is_cut=is_cut))
    end, note = len(ids), None
    if asked.at is not None:
        tokens = spelled(model.tokenizer, ids)
        end = 1 + position_among(tokens, asked.at)
        note = f"after token {end - 1}, “{named_apart(tokens)[end - 1].strip()}”"
    return of_next_token(model, sample, asked, written, end, Readout(note=note))


def _given(model: LoadedModel, answer: str, before: str, room: int) -> list[int]:
    """The tokens of the user's answer, as they would follow the text `before`."""
    if not isinstance(answer, str) or not answer.strip():
        raise InvalidInput(f"The answer is a text that is not blank, and not {answer!r:.40}.")
    if (
        before[-1:].strip()
        and before[-1] not in "\"'“‘(["
        and re.match(r"[^\W\u3040-\u9fff]", answer)
    ):
        answer = f" {answer}"
    limit = min(room, _LONGEST_ANSWER)
    encode = partial(model.tokenizer.encode, add_special_tokens=False, verbose=False)
    # Some tokenizers put a space before every text, so its tokens are those after another's.
    before, answer = before[-20:], answer[: LONGEST_TOKEN * _LONGEST_ANSWER]
    start, ids = encode(before), encode(before + answer)
    ids = ids[len(start) :] if ids[: len(start)] == start else encode(answer)
    if len(ids) > limit:
        raise TooLarge(
            f"The answer has more than {limit:,} tokens, the limit"
            f"{'' if limit == _LONGEST_ANSWER else ' that this model has room for'}. Shorten it."
        )
    return ids


def of_decoder(
    model: LoadedModel,
    sample: Sample,
    asked: Asked,
    inputs: Mapping[str, Tensor],
    parts: Mapping[Key, Mapping[str, Any]],
    prompt: Prompt | None = None,
) -> Question:
    """The user's answer, or what an encoder-decoder writes: by default, until it ends."""
    network, count = network_of(model), room_for(asked) or _LONGEST_TRANSCRIPT
    # Whisper starts from a language, a task and a mark for no timestamps too.
    room = position_limit(network, "decoder") - (4 if _is_whisper(network) else 1)
    if asked.answer is None:
        ids, is_cut = generated(model, inputs, min(count, room))
        start = _opening_length(model, ids)
    else:  # It follows what the model itself would start from.
        ids, is_cut = generated(model, inputs, min(3, room))[0], False
        start = _opening_length(model, ids)
        ids = ids[:start] + _given(model, asked.answer, "", room)
    others = {
        key: tensor.to(network.device)
        for key, tensor in inputs.items()
        if key != "attention_mask" or not tensor.all()
    }
    written = Written("decoder_input_ids", ids, start, others, parts, is_cut, prompt)
    return of_answer(model, sample, asked, written)


def _is_whisper(network: Any) -> bool:
    return network.config.model_type == "whisper"


def generated(
    model: LoadedModel, inputs: Mapping[str, Tensor], count: int
) -> tuple[list[int], bool]:
    """What the decoder starts from and then writes greedily, and whether `count` cut it short."""
    from transformers.utils import logging

    network, verbosity = network_of(model), logging.get_verbosity()
    settings = network.generation_config
    options: dict[str, Any] = {"output_logits": settings.forced_eos_token_id is not None}
    if _is_whisper(network):  # Otherwise it may write in several runs, and return the last.
        options |= {"return_timestamps": False, "force_unique_generate_call": True}
    logging.set_verbosity_error()  # It remarks on the model's own settings for sampling.
    try:
        output = network.generate(
            **{key: tensor.to(network.device) for key, tensor in inputs.items()},
            max_new_tokens=count,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=True,
            **options,
        )
    finally:
        logging.set_verbosity(verbosity)
    ids = output["sequences"][0].tolist()
    was_forced = options["output_logits"] and len(output["logits"]) == count
    last = int(output["logits"][-1].argmax()) if was_forced else ids[-1]
    return ids, last not in _endings(model)


def _endings(model: LoadedModel) -> set[int]:
    ends = network_of(model).generation_config.eos_token_id
    return set(ends) if isinstance(ends, list | tuple) else {ends}


def _opening_length(model: LoadedModel, ids: list[int]) -> int:
    """How many tokens only start the decoder, or name a language or a task."""
    special = set(model.tokenizer.all_special_ids) - {model.tokenizer.unk_token_id}
    return next((n for n, token in enumerate(ids) if n and token not in special), len(ids) - 1)


def of_answer(model: LoadedModel, sample: Sample, asked: Asked, written: Written) -> Question:
    """The whole answer, or the one token of it that `at`, the target or `against` picks."""
    ids, start = written.ids, written.start
    if len(ids) > start + 1 and ids[-1] in _endings(model):
        ids = ids[:-1]  # It only marks the end.
    answer, tokens = ids[start:], spelled(model.tokenizer, ids)[start:]
    names = named_apart(tokens)
    cut_after = len(answer) if written.is_cut else None
    if asked.at is None and asked.target is None and asked.against is None:
        network, count = network_of(model), len(answer)
        chosen = torch.tensor([answer], device=network.device)[..., None]

        def read(output: Any) -> Tensor:
            return centred(output.logits[:, -count:]).gather(2, chosen)[..., 0]

        known = about(sample, Readout(centred=True, answer="".join(tokens), cut_after=cut_after))
        inputs, parts = _inputs_before(model, written, len(ids) - 1)
        function = Scores(network, read, written.fixed, written.converted, logits_to_keep=count)
        prompt = _prompt_before(written, start)
        return Question(function, inputs, names, known, parts, prompt=prompt, answer=tokens)
    target, against = (
        None if named is None else named_class(named, model.class_names)
        for named in (asked.target, asked.against)
    )
    place = _place_in(answer, tokens, asked, (target, against))
    # With a penalty, or with suppressed or forced tokens, it need not have the top logit.
    if target is None and answer[place] != against:
        target = answer[place]
    note = f"at token {place} of the answer, “{names[place].strip()}”"
    readout = Readout(position=place, cut_after=cut_after, note=note)
    question = of_next_token(model, sample, asked, written, start + place, readout)
    return replace(question, target=target)


def _place_in(
    answer: list[int], tokens: list[str], asked: Asked, wanted: tuple[int | None, ...]
) -> int:
    """At `at`, or where one of `wanted` first stands, or else at the start."""
    if asked.at is not None:
        return position_among(tokens, asked.at)
    for token in wanted:
        if token in answer:
            return answer.index(token)
    for named in (asked.target, asked.against):
        bare = named.strip().casefold() if isinstance(named, str) else None
        if near := [token for token in tokens if bare and token.strip().casefold() == bare]:
            raise InvalidInput(
                f"The answer has the token {near[0]!r}, and not {named!r}. Name that one, or "
                "choose a position with --at (at= in Python)."
            )
    return 0


def of_next_token(
    model: LoadedModel,
    sample: Sample,
    asked: Asked,
    written: Written,
    end: int,
    readout: Readout,
) -> Question:
    read = vocabulary_at(-1, asked)
    function = Scores(network_of(model), read, written.fixed, written.converted, logits_to_keep=1)
    known = about(sample, replace(readout, centred=asked.against is None))
    inputs, parts = _inputs_before(model, written, end)
    prompt = _prompt_before(written, end)
    return Question(function, inputs, model.class_names, known, parts, prompt=prompt)


def _prompt_before(written: Written, end: int) -> Prompt | None:
    """For outputs that are read from the token before `end`, and later ones."""
    if written.prompt is None or written.key != "input_ids":
        return written.prompt
    offsets = written.prompt.offsets[:end]
    return Prompt(written.prompt.text, offsets, end - 1 if end <= len(offsets) else None)


def _inputs_before(
    model: LoadedModel, written: Written, end: int
) -> tuple[dict[str, Tensor], dict[Key, Any]]:
    ids = written.ids[:end]
    inputs = {**written.others, written.key: torch.tensor([ids], device=network_of(model).device)}
    return inputs, {**written.parts, written.key: {"labels": tuple(spelled(model.tokenizer, ids))}}
