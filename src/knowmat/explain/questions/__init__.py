"""What `explain` can ask of a model: one file for each kind of question."""

from dataclasses import replace
from importlib import import_module

from knowmat.core.classes import marked_index
from knowmat.core.errors import InvalidInput
from knowmat.core.sample import Sample
from knowmat.explain.question import Asked, Kind, Question
from knowmat.explain.questions import classifier
from knowmat.models import LoadedModel

# The file of each kind, which holds its `KIND`. The first that is for the model's task, and
# takes all the options that were given, is asked.
_FILES = [
    "text_class",
    "masked_word",
    "tag",
    "span",
    "continuation",
    "translation",
    "sound_class",
    "transcript",
    "spoken_words",
    "seeing",
    "matching",
    "similar_texts",
    "similar_images",
]
KINDS: list[Kind] = [import_module(f"{__name__}.{file}").KIND for file in _FILES]


def question_for(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    """Any other model, and any model that is given tensors, is asked as a classifier."""
    kinds = [kind for kind in KINDS if kind.task == model.task]
    if not model.task or not kinds or sample.read().arguments is not None:
        kinds = [classifier.KIND, *(kind for kind in KINDS if not kind.task)]
    given = asked.options()
    kind = next((kind for kind in kinds if given <= set(kind.options)), None)
    if kind is None:
        option = min(given - set(kinds[0].options))
        flag = {"prompts": "prompt"}.get(option, option)
        raise InvalidInput(
            f"--{flag} ({option}= in Python) does not apply to {model.name}. Leave it out."
        )
    if (position := marked_index(asked.at)) is not None:
        asked = replace(asked, at=position)
    return kind.ask(model, sample, asked)
