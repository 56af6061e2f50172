"""`Explanation`: the numbers that figures, tables and pages draw. Reading it computes nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from torch import Tensor

from knowmat.core.given import Key
from knowmat.core.records import About
from knowmat.core.text import visible
from knowmat.inside.heatmap import DepthMaps
from knowmat.inside.ranking import Ranking
from knowmat.report.inputs import Input

if TYPE_CHECKING:
    import pandas as pd

Rows = TypeVar("Rows", Tensor, np.ndarray)
Span = tuple[int, int]

_LONGEST_PLACE = 40  # Characters.


@dataclass(frozen=True)
class Baseline:
    """What an output is measured from.

    Attributes:
        words: they follow "measured from".
        is_background: whether it is several inputs, whose outputs are averaged.
    """

    words: str
    is_background: bool = False

    @property
    def fact(self) -> str:
        return f"measured from {visible(self.words, 80)}"

    @property
    def place(self) -> str:
        """Follows its output in a sum, as in "1.20 at a blurred copy + 8.63"."""
        words = visible(self.words)
        if len(words) > _LONGEST_PLACE or words[-1:].isdigit():
            words = "the background" if self.is_background else "the baseline"
        return f"{'on average over' if self.is_background else 'at'} {words}"


@dataclass(frozen=True)
class Output:
    """One output, or one less `against`, and how it divides between input and bias.

    With a `baseline`, `bias` is the output there, and `input` is the difference from that.
    """

    index: int
    name: str
    logit: float
    bias: float
    against: int | None = None
    baseline: Baseline | None = None

    @property
    def input(self) -> float:
        return self.logit - self.bias

    @property
    def bias_name(self) -> str:
        return "baseline" if self.baseline else "bias"

    @property
    def shares(self) -> dict[str, float]:
        """The two that sum to the logit, by name, in the order in which they are read."""
        input, bias = {"input": self.input}, {self.bias_name: self.bias}
        return bias | input if self.baseline else input | bias

    def equation(self, in_full: bool = False) -> tuple[tuple[float, ...], tuple[str, ...]]:
        """The numbers of `caption`, or of `headline`, and the text after each."""
        (name, first), (other, second) = self.shares.items()
        if in_full and self.baseline:
            name, other = self.baseline.place, "from the input"
        sign = "−" if second < 0 else "+"
        return (self.logit, first, abs(second)), (" = ", f" {name} {sign} ", f" {other}")

    @property
    def caption(self) -> str:
        """Such as "9.31 = 7.10 input + 2.21 bias", or "9.31 = 1.20 baseline + 8.11 input"."""
        return _written(*self.equation())

    @property
    def headline(self) -> str:
        """The caption, with what the baseline is."""
        return _written(*self.equation(in_full=True))

    def less(self, other: "Output") -> "Output":
        logit, bias = self.logit - other.logit, self.bias - other.bias
        name = f"{self.name} − {other.name}"
        return replace(self, name=name, logit=logit, bias=bias, against=other.index)


@dataclass(frozen=True, eq=False)
class Prompt:
    """The user's own text, among the first tokens that a model reads.

    Attributes:
        offsets: (tokens, 2), where each starts and ends in `text`. -1 if it is not of the text.
        read: the one that an output is read from.
    """

    text: str
    offsets: np.ndarray
    read: int | None = None

    @property
    def is_own(self) -> np.ndarray:
        return self.offsets[:, 0] >= 0

    def tokens_in(self, span: Span) -> np.ndarray:
        """A mask. A token counts where it ends, since it may start with the space before a word."""
        return self.is_own & (span[0] < self._last_letters + 1) & (self._last_letters < span[1])

    @cached_property
    def _last_letters(self) -> np.ndarray:
        return np.array([a + max(len(self.text[a:b].rstrip()), 1) - 1 for a, b in self.offsets])


@dataclass(frozen=True, eq=False)
class Routes:
    """What a page needs to find the sources of any run of an answer's outputs. Each has a row.

    Attributes:
        depths, inputs: (rows, the prompt's tokens): the mean over the depths, and the first depth.
        written: (rows, the answer's tokens), what each gives as an input.
        starts: the first token of each output, and then the number of tokens.
    """

    depths: np.ndarray
    inputs: np.ndarray
    written: np.ndarray
    starts: list[int]


@dataclass(frozen=True, eq=False)
class Sources:
    """Where in the prompt all that is explained came from.

    Attributes:
        heat: for each token of the prompt.
        sentences: as `Explained.sources` gives them.
    """

    prompt: Prompt
    heat: np.ndarray
    sentences: "pd.DataFrame"
    routes: Routes | None = None


@dataclass(frozen=True, eq=False)
class Explanation:
    """What was read from a matrix for some of its outputs.

    Attributes:
        outputs: one for each row of `columns`, `maps`, `biases` and `ranking`.
        explained: those that a figure shows, each perhaps less the same other one.
        columns: (rows, d), the matrix's input columns. Missing if every input has a heat map and
            nothing else was asked for.
        maps: for each input. Like `biases`, empty for a matrix that was saved without its inside.
        why_no_maps: a sentence, where a reader would expect a heat map.
        ranking: missing for any saved matrix, and for a model with no named layer.
        top_class: the name of the largest output that the matrix had a row for, if it had several.
        asked_rule: the rule that was asked for, where it misleads and the chord rule is drawn.
        why_no_baseline: a sentence, where the baseline that `explain` picked could not be used.
        sources: for a text that came with its tokenizer.
        checked: what `Explained.check` found.
    """

    about: About
    rule: str
    residual: float | None
    inputs: list[Input]
    outputs: list[Output]
    explained: list[Output]
    columns: Tensor | None
    maps: dict[Key | None, DepthMaps]
    why_no_maps: str = ""
    biases: dict[str, Tensor] = field(default_factory=dict)
    ranking: Ranking | None = None
    top_class: str = ""
    asked_rule: str | None = None
    why_no_baseline: str = ""
    sources: Sources | None = None
    checked: "pd.DataFrame | None" = None

    @property
    def baseline(self) -> Baseline | None:
        return self.outputs[0].baseline

    @property
    def classes(self) -> list[int]:
        return [output.index for output in self.outputs]

    @property
    def answer(self) -> str | None:
        """Set where the outputs are the tokens or words of an answer, which stand side by side."""
        return self.about.readout.answer

    @property
    def texts(self) -> list[str]:
        """Each output's name as it was given, with no quotes round it."""
        named = self.about.outputs.named()
        return [named.get(output.index, output.name) for output in self.outputs]

    def rows_for(self, chosen: Sequence[Output], rows: Rows) -> Rows:
        """From a row for each of `outputs`, one for each of `chosen`, less that of its against."""
        own, against = rows[self._places(chosen)], chosen[0].against
        return own if against is None else own - rows[self.classes.index(against)]

    def maps_for(self, chosen: Sequence[Output], key: Key | None) -> DepthMaps:
        """The same, of one input's `maps`."""
        depths, of = self.maps[key], self.rows_for
        cuts = (
            replace(cut, cells=of(chosen, cut.cells), unplaced=of(chosen, cut.unplaced))
            for cut in depths.maps
        )
        return replace(depths, maps=tuple(cuts), readout=depths.readout[self._places(chosen)])

    def explained_maps(self) -> dict[Key | None, DepthMaps]:
        return {key: self.maps_for(self.explained, key) for key in self.maps}

    def _places(self, chosen: Sequence[Output]) -> list[int]:
        return list(map(self.classes.index, (output.index for output in chosen)))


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


def _written(numbers: Sequence[float], texts: Sequence[str]) -> str:
    return "".join(number + text for number, text in zip(aligned(*numbers), texts, strict=True))


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()
