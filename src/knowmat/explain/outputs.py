"""Which of a matrix's outputs are shown, with their names and numbers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.classes import Classes, Names, Outputs, choose, top_count
from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.report.record import Baseline, Output

MAX_ROWS = 32


def outputs(
    matrix: KnowledgeMatrix,
    classes: Classes | str,
    against: int | str | None = None,
    names: Names | None = None,
) -> list[Output]:
    """The chosen outputs, each less `against` if that is given. Computes no row."""
    known = matrix.about.outputs
    known = known if names is None or isinstance(names, str) else replace(known, names=names)
    against = None if against is None else _one_index(against, known)
    base = None if against is None else _output(matrix, against, names)
    if isinstance(classes, str) and (classes == "all" or top_count(classes)):
        order = [matrix.classes[row] for row in choose(f"top{matrix.shape[0]}", 0, matrix.logits)]
        order = [index for index in order if index != against] or order
        chosen = order[: top_count(classes)]
    else:
        chosen = known.indices(classes)
    found = [_output(matrix, index, names) for index in chosen]
    return found if base is None else [output.less(base) for output in found]


def drawn_outputs(
    matrix: KnowledgeMatrix,
    classes: Classes | str | None,
    against: int | str | None = None,
    names: Names | None = None,
) -> list[Output]:
    """Those of one picture: by default the top three, or the top one less `against`."""
    if classes is None:
        classes = "top3" if against is None else "top1"
    chosen = outputs(matrix, classes, against, names)
    if len(chosen) > MAX_ROWS:
        raise TooLarge(
            f"A picture holds at most {MAX_ROWS} classes, not {len(chosen):,}. Choose fewer."
        )
    return chosen


def _output(matrix: KnowledgeMatrix, index: int, names: Names | None) -> Output:
    row = int(matrix.positions([index]))
    if names is None:
        name = matrix.about.outputs.named().get(index)
    elif isinstance(names, Mapping):
        name = names.get(index)
    elif isinstance(names, str) or index >= len(names):
        raise InvalidInput(
            f"names has no entry for output {index}. Give a list with a name for every output of "
            "the model, or a dict from output index to name."
        )
    else:
        name = names[index]
    numbers = float(matrix.logits[row]), float(matrix.bias[row])
    return Output(index, output_name(index, name), *numbers, baseline=baseline_of(matrix))


def baseline_of(matrix: KnowledgeMatrix) -> Baseline | None:
    """What its last column is the output at. From a layer on, that column holds more."""
    start, *_ = matrix.about.origin.between or (None,)
    if matrix.rule != "secant" or start is not None:
        return None
    groups = matrix.about.columns.groups
    is_background = matrix.has_background or bool(groups and groups.background)
    return Baseline(str(matrix.about.readout.baseline or "a baseline"), is_background)


def output_name(index: int, name: object) -> str:
    text = f"class {index}" if name is None else str(name)
    # A language model's " the" differs from its "the".
    return text if text == text.strip() and any(map(str.isalnum, text)) else f"“{text}”"


def _one_index(against: Any, known: Outputs) -> int:
    if not isinstance(against, str | tuple) and not hasattr(against, "__index__"):
        raise InvalidInput(f"against is one output index, such as 285, or a name; not {against!r}.")
    return known.indices([against])[0]
