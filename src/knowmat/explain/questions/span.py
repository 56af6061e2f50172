"""The words of a passage that answer a question."""

import re

import torch
from torch import Tensor

from knowmat.core.classes import marked_index
from knowmat.core.errors import InvalidInput
from knowmat.core.records import Readout
from knowmat.core.sample import Sample
from knowmat.explain.question import Asked, Kind, Question, output_of
from knowmat.explain.text import Text
from knowmat.models import LoadedModel

_SPANS = 5
_LONGEST_SPAN = 30  # Tokens.


def ask(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    """Each output is a span of the context: the logit of its start plus that of its end."""
    if not (context := asked.context):
        raise InvalidInput(
            f"{model.name} finds the answer in a passage. Give the question as the input, and the "
            "passage with --context (context= in Python)."
        )
    text = Text(model, sample, asked)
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
        Readout(note="a span's logit is its start's plus its end's"),
    )


def _span_scores(text: Text) -> Tensor:
    """(start, end). Minus infinity for what is no short span of the context."""
    output = output_of(text.network, text.inputs)
    inside = torch.tensor([part == 1 for part in text.encoding.sequence_ids()])
    if not inside.any():
        raise InvalidInput("The context has no tokens. Give a passage that is not empty.")
    allowed = (inside[:, None] & inside).triu().tril(_LONGEST_SPAN - 1)
    return (output.start_logits.T + output.end_logits).cpu().masked_fill(~allowed, -torch.inf)


def _span_of(text: Text, scores: Tensor, context: str, words: str) -> tuple[int, int]:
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


KIND = Kind(ask, "span", options={"context"})
