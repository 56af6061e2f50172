"""From a model and one input, as people give them, to the matrix of what they ask about."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor

from knowmat.api import functions
from knowmat.api.matrix import KnowledgeMatrix, lazy_matrix, traced_of
from knowmat.core.arguments import check_single, whole
from knowmat.core.classes import Names, named_class
from knowmat.core.errors import InvalidInput
from knowmat.core.lengths import check_lengths
from knowmat.core.pytorch import flatten_with_paths
from knowmat.core.sample import Content, Sample, class_index
from knowmat.inputs import open_inputs
from knowmat.inside.explanation import WithChord, misleads
from knowmat.models import LoadedModel
from knowmat.runs.labels import own_labels, with_names
from knowmat.runs.questions import Asked, question_for
from knowmat.runs.questions.hearing import full_scale, is_recording, sound_sample

_TOP = 5


@dataclass(frozen=True, eq=False)
class Found:
    """`matrix` has a row for the target, the class against it, the top five and the true label."""

    matrix: KnowledgeMatrix
    target: int
    against: int | None


def sample_of(model: LoadedModel, given: Any, rate: int | None) -> Sample:
    """One input of `knowmat.explain`. A tensor, a tuple and a mapping are taken as they are."""
    if isinstance(given, str) and model.tokenizer is not None and model.processor is None:
        return open_inputs(text=given)[0]
    if model.processor is not None and isinstance(given, Tensor | np.ndarray):
        return sound_sample(given, rate)
    if rate is not None and is_recording(given):
        given = full_scale(given)
    if isinstance(given, Tensor | tuple | Mapping):
        if isinstance(given, Tensor):
            check_single(given)
        arguments = (given,) if isinstance(given, Tensor) else given
        found = flatten_with_paths(dict(arguments) if isinstance(given, Mapping) else arguments)[0]
        if not (tensors := [leaf for _, leaf in found if isinstance(leaf, Tensor)]):
            raise InvalidInput("The inputs hold no tensor. A second text goes in context=.")
        check_lengths(getattr(model.module, "wrapped", model.module), given)
        return Sample("the input", partial(Content, tensors[0], arguments=arguments))
    samples = open_inputs([given] if isinstance(given, Image | np.ndarray) else given)
    if len(samples) != 1:
        name = given if isinstance(given, str | os.PathLike) else "The input"
        raise InvalidInput(f"{name} holds {len(samples):,} samples, and explain takes one.")
    return samples[0]


def find(
    model: LoadedModel, sample: Sample, asked: Asked, rule: str, names: Sequence[str] = ()
) -> Found:
    """Records one pass. By default the target is the top class that is not `against`."""
    if model.task in ("", "image", "text"):
        (sample,) = own_labels(model, [sample])
        model = with_names(model, [sample], names)
    question = question_for(model, sample, asked)
    target = _index(asked.target if question.target is None else question.target, question.names)
    against = _index(asked.against, question.names)
    if target is not None and target == against:
        raise InvalidInput(f"The target and the class against it are both {target}. Change one.")
    top = functions.matrix(question.function, question.inputs, f"top{_TOP}", rule, at=question.at)
    trace = traced_of(top, "explain").trace
    if misleads(top, trace):
        chord = functions.matrix(question.function, question.inputs, [0], at=question.at)
        own = {field.name: getattr(trace, field.name) for field in fields(trace)}
        trace = WithChord(**own, chord=traced_of(chord, "explain").trace)
    count, label = trace.output.numel(), class_index(question.about.get("label"))
    if "answer" in question.about:
        target, classes = 0, list(range(count))
    else:
        if target is None:
            target = next((index for index in top.classes if index != against), None)
        if target is None:
            raise InvalidInput("The model has one output, so there is none to set against it.")
        known = [label] if label is not None and label < count else []
        named = [target, *([] if against is None else [against]), *top.classes, *known]
        classes = list(dict.fromkeys(named))
    matrix = lazy_matrix(trace, top.input, classes, rule, "auto", None, question.names)
    class_names = {"class_names": matrix.provenance.get("class_names", {})}
    matrix.provenance = {**top.provenance, **model.provenance(()), **question.about, **class_names}
    for record in matrix.provenance.get("inputs", ()):
        record |= question.parts.get(record["key"], {})
    return Found(matrix, target, against)


def _index(named: int | str | None, names: Names) -> int | None:
    return None if named is None else whole(named_class(named, names), "A class", 0)
