"""A class, or any other output, of a model that takes its input as it is or as a picture."""

from dataclasses import replace

from knowmat.core.errors import InvalidInput
from knowmat.core.sample import Sample
from knowmat.explain.question import Asked, Kind, Question, network_of
from knowmat.models import LoadedModel
from knowmat.models.hf_wrapped import users_model


def ask(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    if isinstance(asked.at, str):
        raise InvalidInput(f"at is a position of the output, as a number, not {asked.at!r}.")
    if model.task and sample.read().arguments is not None:  # Tensors go to the user's own model.
        model = replace(model, task="", module=users_model(network_of(model)))
    prepared = model.prepare(sample, several=True)
    return Question(
        model.module,
        prepared.inputs,
        model.class_names,
        prepared.about,
        at=asked.at,
        is_of_classes=True,
        hold=asked.hold or (),
    )


KIND = Kind(ask, "", options={"at", "hold"})
