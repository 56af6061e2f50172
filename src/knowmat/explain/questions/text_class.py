"""The class of a text, or of a pair of texts."""

from dataclasses import replace

from knowmat.core.sample import Sample
from knowmat.explain.question import Asked, Kind, Question
from knowmat.explain.text import Text
from knowmat.models import LoadedModel


def ask(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    text = Text(model, sample, asked)
    question = text.question(lambda output: output.logits, model.class_names)
    return replace(question, is_of_classes=True)


KIND = Kind(ask, "text", options={"context"})
