"""The class of a sound."""

from knowmat.core.sample import Sample
from knowmat.explain.question import Asked, Kind, Question, Scores, about, network_of
from knowmat.explain.sound import heard
from knowmat.models import LoadedModel


def ask(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    sound = heard(model, sample)
    function = Scores(network_of(model), lambda output: output.logits)
    return Question(function, sound.inputs, model.class_names, about(sample), sound.parts)


KIND = Kind(ask, "sound")
