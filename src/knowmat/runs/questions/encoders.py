"""Questions for models that read a whole text: its class, a masked word, a tag or a span."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from knowmat.core.classes import marked_index, named_class
from knowmat.core.errors import InvalidInput
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel
from knowmat.models.tokens import encoded, spelled
from knowmat.runs.questions.question import (
    Asked,
    Question,
    Scores,
    network_of,
    output_of,
    position_among,
    text_of,
    vocabulary_at,
)

_SPANS = 5
_LONGEST_SPAN = 30  # Tokens.


class _Text:
    """One text, or a pair, as the model takes it."""

    def __init__(self, model: LoadedModel, sample: Sample, texts: Sequence[str | None]) -> None:
        self.network, self._name = network_of(model), sample.name
        given = [text for text in texts if text is not None]
        self.encoding = encoded(model.tokenizer, self.network, given, sample.name)
        self.inputs = {key: ids.to(self.network.device) for key, ids in self.encoding.items()}
        self.ids = self.encoding["input_ids"][0].tolist()
        self.tokens = spelled(model.tokenizer, self.ids)

    def question(self, read: Any, names: Any, **about: Any) -> Question:
        return Question(
            Scores(self.network, read),
            self.inputs,
            names,
            {"name": self._name} | about,
            {"input_ids": {"labels": self.tokens}},
        )


def of_text(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    text = _Text(model, sample, [text_of(model, sample), asked.context])
    return text.question(lambda output: output.logits, model.class_names)


def of_masked_word(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    mask = model.tokenizer.mask_token
    words = re.sub(r"\[MASK\]|<mask>", mask, text_of(model, sample))
    text = _Text(model, sample, [words, asked.context])
    masks = [n for n, token in enumerate(text.ids) if token == model.tokenizer.mask_token_id]
    if asked.at is None and not masks:
        raise InvalidInput(f"{model.name} fills in a word. Write {mask} where the word should be.")
    position = masks[0] if asked.at is None else position_among(text.tokens, asked.at)
    about = {"centred": asked.against is None, "note": f"at token {position}"}
    return text.question(vocabulary_at(position, asked), model.class_names, **about)


def of_tag(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    """By default at the token that is most surely the target, or else most surely not "O"."""
    text, names = _Text(model, sample, [text_of(model, sample)]), model.class_names
    if asked.at is None:
        sureness = output_of(text.network, text.inputs).logits[0].log_softmax(1).cpu()
        tags = [n for n, name in enumerate(names) if name != "O"]
        if asked.target is not None:
            tags = [named_class(asked.target, names) % len(names)]
        special = torch.tensor([i in model.tokenizer.all_special_ids for i in text.ids])
        position = int(sureness[:, tags].amax(1).masked_fill(special, -torch.inf).argmax())
    else:
        position = position_among(text.tokens, asked.at)
    note = f"at token {position}, “{text.tokens[position].strip()}”"
    return text.question(lambda output: output.logits[:, position], names, note=note)


def of_span(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    """Each output is a span of the context: the logit of its start plus that of its end."""
    if not (context := asked.context):
        raise InvalidInput(
            f"{model.name} finds the answer in a passage. Give the question as the input, and the "
            "passage with --context (context= in Python)."
        )
    text = _Text(model, sample, [text_of(model, sample), context])
    scores = _span_scores(text)
    named = [
        _span_of(text, scores, context, a)
        for a in (asked.target, asked.against)
        if isinstance(a, str) and (marked_index(a) is None or a in context)
    ]
    best = scores.flatten().topk(min(_SPANS, int(scores.isfinite().sum()))).indices.tolist()
    spans: dict[str, tuple[int, int]] = {}
    for start, end in [*named, *(divmod(index, len(scores)) for index in best)]:
        first, last = (text.encoding.token_to_chars(token) for token in (start, end))
        spans.setdefault(context[first.start : last.end], (start, end))
    starts, ends = map(list, zip(*spans.values(), strict=True))
    return text.question(
        lambda output: output.start_logits[:, starts] + output.end_logits[:, ends],
        list(spans),
        note="a span's logit is its start's plus its end's",
    )


def _span_scores(text: _Text) -> Tensor:
    """(start, end). Minus infinity for what is no short span of the context."""
    output = output_of(text.network, text.inputs)
    inside = torch.tensor([part == 1 for part in text.encoding.sequence_ids()])
    if not inside.any():
        raise InvalidInput("The context has no tokens. Give a passage that is not empty.")
    allowed = (inside[:, None] & inside).triu().tril(_LONGEST_SPAN - 1)
    return (output.start_logits.T + output.end_logits).cpu().masked_fill(~allowed, -torch.inf)


def _span_of(text: _Text, scores: Tensor, context: str, words: str) -> tuple[int, int]:
    """The likeliest place where these words stand in the context, as whole tokens."""
    found = []
    for match in re.finditer(re.escape(words.strip()), context, re.IGNORECASE):
        start, end = (
            text.encoding.char_to_token(0, at, 1) for at in (match.start(), match.end() - 1)
        )
        if match[0] and start is not None and end is not None:
            first, last = (text.encoding.token_to_chars(token) for token in (start, end))
            found += [(start, end)] if context[first.start : last.end].strip() == match[0] else []
    if not found:
        raise InvalidInput(f"{words!r} is not in the context. Name words that stand there.")
    return max(found, key=lambda span: float(scores[span]))
