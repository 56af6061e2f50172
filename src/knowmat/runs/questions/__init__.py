"""What `explain` asks of each kind of model: a function from its inputs to one row of scores."""

from collections.abc import Callable
from dataclasses import replace

from knowmat.core.classes import marked_index
from knowmat.core.errors import InvalidInput
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel
from knowmat.runs.questions import answers, encoders, sounds
from knowmat.runs.questions.question import Asked, Question, of_classifier

# For each task: what makes its question, and which of the options in `Asked` it takes.
_TASKS: dict[str, tuple[Callable[[LoadedModel, Sample, Asked], Question], set[str]]] = {
    "text": (encoders.of_text, {"context"}),
    "masked": (encoders.of_masked_word, {"at", "context"}),
    "tagging": (encoders.of_tag, {"at"}),
    "span": (encoders.of_span, {"context"}),
    "causal": (answers.of_continuation, {"at", "chat", "generate"}),
    "seq2seq": (answers.of_translation, {"at", "generate"}),
    "speech": (sounds.of_transcript, {"at", "generate"}),
    "ctc": (sounds.of_words, {"at"}),
    "sound": (sounds.of_sound, set()),
}


def question_for(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    make, taken = _TASKS.get(model.task, (of_classifier, {"at"}))
    for option in ("at", "chat", "generate", "context"):
        value = getattr(asked, option)
        if value is not None and value is not False and option not in taken:
            raise InvalidInput(
                f"--{option} ({option}= in Python) does not apply to {model.name}. Leave it out."
            )
    if (position := marked_index(asked.at)) is not None:
        asked = replace(asked, at=position)
    return make(model, sample, asked)


__all__ = ["Asked", "Question", "question_for"]
