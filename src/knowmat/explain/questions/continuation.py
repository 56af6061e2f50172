"""A language model's next token, or an answer: the one that it writes, or the user's."""

from knowmat.core.sample import Sample
from knowmat.explain.generation import Written, continued, room_for
from knowmat.explain.prompt import prompt_among
from knowmat.explain.question import Asked, Kind, Question, text_of
from knowmat.explain.text import encoding_of, with_context
from knowmat.models import LoadedModel


def ask(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    text = text_of(model, sample)
    encoding = encoding_of(model, text, sample.name, asked, room_for(asked))
    ids = encoding["input_ids"][0].tolist()
    prompt = prompt_among(model.tokenizer, ids, with_context(text, asked), start=asked.context)
    written = Written("input_ids", ids, len(ids), {}, {}, prompt=prompt)
    return continued(model, sample, asked, written, "" if asked.chat else text)


KIND = Kind(ask, "causal", options={"at", "chat", "generate", "answer", "context"})
