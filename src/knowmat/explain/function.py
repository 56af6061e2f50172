"""`explain`: why a model gives an output."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from knowmat.api.groups import Groups
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.api.recording import Recording, recorded
from knowmat.core.arguments import check_rule, whole
from knowmat.core.baseline import rule_with
from knowmat.core.classes import Names, choose, named_class
from knowmat.core.devices import usable_device
from knowmat.core.errors import InvalidInput, KnowmatError, first_line
from knowmat.core.given import Key
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.outputs import Position
from knowmat.core.records import About, Columns, Readout
from knowmat.core.sample import Sample, class_index
from knowmat.explain.baselines import is_own_baseline, start_of, suited_baseline
from knowmat.explain.given import chosen_sample, loaded_model, samples_in, text_in
from knowmat.explain.labels import labelled, listed
from knowmat.explain.question import Asked, Question
from knowmat.explain.questions import question_for
from knowmat.explain.result import Explained
from knowmat.explain.table import Table
from knowmat.explain.views import Views
from knowmat.inputs.output_names import read_names
from knowmat.inputs.reading import Reading
from knowmat.models import LoadedModel
from knowmat.models.labels import own_labels, with_names
from knowmat.report.features import Labels, apart
from knowmat.report.inputs import shown_inputs
from knowmat.runs.baseline import Start

_TOP = "top5"  # The outputs that have a row, beside those that were asked about.


@leaves_as_found
def explain(
    model: Any,
    input: Any,
    *,
    target: int | str | None = None,
    against: int | str | None = None,
    tokenizer: Any = None,
    processor: Any = None,
    at: Position | str | None = None,
    context: str | os.PathLike[str] | None = None,
    chat: bool = False,
    generate: int | None = None,
    answer: str | os.PathLike[str] | None = None,
    image: Any = None,
    prompts: Sequence[str] | None = None,
    hold: Sequence[Key] | None = None,
    baseline: Any = "auto",
    index: int | None = None,
    rule: str = "chord",
    names: str | os.PathLike[str] | Sequence[str] | None = None,
    labels: Labels | None = None,
    groups: Groups | None = None,
    rate: int | None = None,
    device: str | torch.device | None = None,
    weights: str | os.PathLike[str] | None = None,
    size: int | Sequence[int] | str | None = None,
    mean: float | Sequence[float] | str | None = None,
    std: float | Sequence[float] | str | None = None,
    **reading: Any,
) -> Explained:
    """Why a model gives an output: where in the input, at what depth, and through which heads.

    Args:
        model: a name such as "hf:gpt2", or what `matrix` takes.
        input: a text, a file's path, a Pillow image, a table, or what `matrix` takes.
        target: an output's index or name, a token, or words of the context. By default the top one.
        against: explain why the target, and not this.
        tokenizer, processor: those of a Hugging Face model, or of a module around one.
        at: a position, by number or by its token: in the text, or in a generated answer.
        context: the passage that holds a question's answer, or the second text of a pair.
            A `Path` is read.
        chat: apply the tokenizer's chat template.
        generate: write up to this many tokens, and explain them. At most 1,024.
        answer: explain this answer, in place of one that the model writes. A `Path` is read.
        image: the one that a vision-language model sees, or the second of two to compare.
        prompts: the texts that CLIP or SigLIP scores an image against.
        hold: the inputs to take as constants, as in `matrix`.
        baseline: what the output is measured from: what `matrix` takes, a file, a table, or for a
            text a token such as "[MASK]". "auto" takes a blurred copy of an image, and up to 100
            rows of the table that `index` picks a row of. None gives the plain matrix.
        index: which sample of a table, a file or a batch, from 0.
        rule: that of the result's `matrix`. Where it misleads, the chord rule is drawn. Any
            but "chord" and "secant" goes without a baseline.
        names: a classifier's class names, or a file with one on each line.
        labels: the names of a table's columns, or tokens; a dict of those for several inputs.
        groups: the sums of columns to show, given as to `KnowledgeMatrix.grouped`. By default a
            table's one-hot columns are summed, and "column" keeps them apart.
        rate: the samples or frames in a second, for a sound that is given as an array.
        device: where to load a model that is given by name.
        weights: a checkpoint for a model that is given by name.
        size, mean, std: how an image is resized and normalised, in place of the model's own.
        reading: how files and tables are read, as in `compute`: `layout`, `label`, `header`,
            `encoding`, `sheet`, `features` and `ignore`.
    """
    is_auto = isinstance(baseline, str) and baseline == "auto"
    check_rule(rule if is_auto else rule_with(rule, baseline))
    _check_reading(reading, input, None if is_auto else baseline)
    given_names = () if names is None else read_names(names)
    images = {"size": size, "mean": mean, "std": std}
    loaded = loaded_model(model, processor or tokenizer, usable_device(device), weights, **images)
    encoding = reading.get("encoding")
    passage, given_answer = (text_in(given, encoding) for given in (context, answer))
    hold = [hold] if isinstance(hold, int | str) else hold or None
    asked = Asked(target, against, at, chat, generate, passage, given_answer, image, prompts, hold)
    is_prompt = index is None and bool(asked.options() & {"answer", "generate", "context", "chat"})
    samples = samples_in(loaded, input, rate, index is not None, reading, is_prompt)
    sample = chosen_sample(samples, index, input)
    question = question_for(loaded, sample, asked)
    options = given_names, listed(labels), groups, rate, reading
    case = _Case(loaded, samples, sample, asked, question, *options)
    if not is_auto:
        return case.explained(rule, baseline)
    suited = None
    if rule in ("chord", "secant") and rate is None:
        suited = suited_baseline(sample, samples, question, labels is not None)
    if suited is None:
        return case.explained(rule)
    value, words = suited
    try:
        found = case.explained(rule, value, words)
        if not is_own_baseline(found.matrix):
            return found
        why = f"There is no baseline: the input equals {words}."
    except KnowmatError as error:  # One that is not the baseline's fault comes again below.
        why = f"There is no baseline, as measuring from {words} failed. {first_line(error)}."
    return case.explained("chord", why_no_baseline=why)


@dataclass(frozen=True)
class _Case:
    """A question, and the arguments of `explain` that its answer depends on."""

    model: LoadedModel
    samples: Sequence[Sample]
    sample: Sample
    asked: Asked
    question: Question
    names: Sequence[str]
    labels: Labels | None
    groups: Groups | None
    rate: int | None
    reading: Mapping[str, Any]

    def explained(
        self, rule: str, baseline: Any = None, words: str | None = None, why_no_baseline: str = ""
    ) -> Explained:
        """`words` say what `baseline` is, in place of those that it would get."""
        model, sample, asked, question = self.model, self.sample, self.asked, self.question
        start = start_of(
            model, baseline, self._with_header(), asked, question, self.rate, self.reading
        )
        recording = _recorded(model, question, rule, Start(start.value, words or start.words))
        if question.is_of_classes:
            question, recording = _with_classes_named(
                model, sample, self.names, question, recording
            )
        classes, foil = _rows(recording, question, asked)
        table = Table(model, self.samples, start.samples)

        def matrix_of(own: Recording) -> KnowledgeMatrix:
            bare = replace(own, about=recording.about).matrix(classes, question.names)
            columns = labelled(bare, self.labels, None if model.processor else self.rate)
            return table.with_one_hot(bare.replaced(about=replace(bare.about, columns=columns)))

        matrix = drawn = matrix_of(recording)
        if _misleads(recording):
            drawn = matrix_of(_recorded(model, question, "chord", start))
        if isinstance(self.groups, str) and self.groups == "column":
            inputs = shown_inputs(apart(drawn))
        else:
            inputs = shown_inputs(drawn, groups=table.settled(drawn, self.groups))
        notes = {
            "asked_rule": None if drawn is matrix else rule,
            "why_no_baseline": why_no_baseline,
        }
        views = Views(drawn, foil, inputs, question.prompt, question.answer, **notes)
        return Explained(matrix, question, views)

    def _with_header(self) -> Sample:
        """An array has only the caller's labels to check the columns of a baseline against."""
        labels = self.labels
        if isinstance(labels, Mapping):
            labels = next(iter(labels.values())) if len(labels) == 1 else None
        if self.sample.columns or not labels:
            return self.sample
        return replace(self.sample, columns=tuple(labels))


def _check_reading(reading: Mapping[str, Any], input: Any, baseline: Any) -> None:
    if unknown := reading.keys() - {field.name for field in fields(Reading)}:
        raise TypeError(f"explain() got an unexpected keyword argument {min(unknown)!r}")
    given = [name for name, value in reading.items() if value is not None]
    if given and isinstance(input, Tensor | tuple | Mapping) and baseline is None:
        raise InvalidInput(
            f"{given[0]}= says how to read a file, a table or an array, and tensors are taken as "
            "they are. Leave it out. The names of columns go in labels=."
        )


def _with_classes_named(
    model: LoadedModel,
    sample: Sample,
    names: Sequence[str],
    question: Question,
    recording: Recording,
) -> tuple[Question, Recording]:
    """Names from the caller or a file, and a label from a folder, must fit the outputs."""
    count, origin = recording.trace.output.numel(), recording.about.origin
    if sample.wnid:
        origin = replace(origin, label=own_labels(model, [sample], count)[0].label)
    return (
        replace(question, names=with_names(model, [sample], names, count).class_names),
        replace(recording, about=replace(recording.about, origin=origin)),
    )


def _recorded(model: LoadedModel, question: Question, rule: str, start: Start) -> Recording:
    """One pass and the baseline's, with what the model and the question know of them."""
    recording = recorded(
        question.function, question.inputs, rule, question.hold, question.at, baseline=start.value
    )
    inputs = (replace(p, **question.parts.get(p.key, {})) for p in recording.about.columns.inputs)
    about = recording.about | model.about() | question.about | About(Columns(tuple(inputs)))
    return replace(recording, about=about | About(readout=Readout(baseline=start.words)))


def _rows(recording: Recording, question: Question, asked: Asked) -> tuple[list[int], int | None]:
    """The outputs that get a row, with the target first; and the one that is set against it."""
    output = recording.trace.output.flatten()
    target = _index(asked.target if question.target is None else question.target, question.names)
    against = _index(asked.against, question.names)
    if question.about.readout.answer is not None:
        return list(range(len(output))), None
    if target is not None and target == against:
        raise InvalidInput(f"The target and the class against it are both {target}. Change one.")
    top = choose(_TOP, len(output), output)
    if target is None:
        target = next((index for index in top if index != against), None)
    if target is None:
        raise InvalidInput("The model has one output, so there is none to set against it.")
    label = class_index(recording.about.origin.label)
    rows = [target, against, *top, label if label is not None and label < len(output) else None]
    return [row for row in dict.fromkeys(rows) if row is not None], against


def _index(named: int | str | None, names: Names) -> int | None:
    return None if named is None else whole(named_class(named, names), "A class", 0)


def _misleads(recording: Recording) -> bool:
    """Whether its rule gives slopes that are no account of what made the output.

    The tangent rule's map of a text ranks tokens no better than chance. The hybrid rule's top heads
    are early ones that patching does not confirm.
    """
    has_attention = bool(recording.trace.layers.attentions)
    if recording.rule != "tangent":
        return recording.rule.endswith("hybrid") and has_attention
    is_text = any(part.key == "input_ids" for part in recording.about.columns.inputs)
    return is_text or (has_attention and recording.x.ndim < 4)
