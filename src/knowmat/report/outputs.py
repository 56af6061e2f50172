"""The outputs that a picture or a table shows, with their names and numbers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.classes import Classes, Names, Outputs, choose, top_count
from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.core.records import About

MAX_ROWS = 32


@dataclass(frozen=True)
class Output:
    """One output, or the difference of two, and how it divides between input and bias."""

    index: int
    name: str
    logit: float
    bias: float
    against: int | None = None

    @property
    def input(self) -> float:
        return self.logit - self.bias

    @property
    def caption(self) -> str:
        """Such as "9.31 = 7.10 input + 2.21 bias"."""
        logit, input, bias = aligned(self.logit, self.input, abs(self.bias))
        return f"{logit} = {input} input {'−' if self.bias < 0 else '+'} {bias} bias"

    def less(self, other: "Output") -> "Output":
        name = f"{self.name} − {other.name}"
        return Output(
            self.index, name, self.logit - other.logit, self.bias - other.bias, other.index
        )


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


def true_label(about: About) -> str | None:
    """The input's label, by name where that is known."""
    label = about.origin.label
    if isinstance(label, int):
        label = about.outputs.named().get(label, label)
    return None if label is None else str(label)


def origin_record(about: About) -> dict[str, Any]:
    """Which sample and which model, as JSON values."""
    known = {"name": about.origin.name, "label": about.origin.label, "model": about.origin.model}
    return {key: value for key, value in known.items() if value is not None}


def aligned(*numbers: float) -> list[str]:
    """The numbers with the same decimals, enough for at least three digits of the largest."""
    top = max(map(abs, numbers)) or 1.0
    if not 1e-3 <= top < 1e6:
        return [f"{number:.2e}".replace("-", "−") for number in numbers]
    decimals = 0 if top >= 1000 else max(2, 2 - math.floor(math.log10(top)))
    return [f"{number:z.{decimals}f}".replace("-", "−") for number in numbers]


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
    name = output_name(index, name)
    return Output(index, name, float(matrix.logits[row]), float(matrix.bias[row]))


def output_name(index: int, name: object) -> str:
    text = f"class {index}" if name is None else str(name)
    # A language model's " the" differs from its "the".
    return text if text == text.strip() and any(map(str.isalnum, text)) else f"“{text}”"


def _one_index(against: Any, known: Outputs) -> int:
    if not isinstance(against, str | tuple) and not hasattr(against, "__index__"):
        raise InvalidInput(f"against is one output index, such as 285, or a name; not {against!r}.")
    return known.indices([against])[0]
