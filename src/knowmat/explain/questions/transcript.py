"""What a speech model writes for a sound."""

from knowmat.core.sample import Sample
from knowmat.explain.generation import of_decoder
from knowmat.explain.question import Asked, Kind, Question
from knowmat.explain.sound import heard
from knowmat.models import LoadedModel


def ask(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    sound = heard(model, sample)
    return of_decoder(model, sample, asked, sound.inputs, sound.parts)


KIND = Kind(ask, "speech", options={"at", "generate", "answer"})
