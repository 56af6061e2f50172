"""`explain`, and the result that it returns."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.arguments import check_rule
from knowmat.core.errors import InvalidInput
from knowmat.core.given import Key
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.outputs import Position
from knowmat.core.text import json_values
from knowmat.inside.explanation import Explanation, explain_matrix
from knowmat.models import LoadedModel, ModelSpec, as_model
from knowmat.models.hf_models import with_processor
from knowmat.models.hf_wrapped import users_model
from knowmat.report import files
from knowmat.report.explanation import explanation_record, explanation_text
from knowmat.report.explanation_plot import plot_explanation
from knowmat.report.shown import Labels, shown_inputs
from knowmat.report.viewer import page_html
from knowmat.runs.explain import Found, find, sample_of
from knowmat.runs.labels import read_names
from knowmat.runs.options import usable_device
from knowmat.runs.questions import Asked
from knowmat.runs.questions.question import network_of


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
    context: str | None = None,
    chat: bool = False,
    generate: int | None = None,
    rule: str = "chord",
    names: str | os.PathLike[str] | Sequence[str] | None = None,
    labels: Labels | None = None,
    rate: int | None = None,
    device: str | torch.device | None = None,
    weights: str | os.PathLike[str] | None = None,
    size: int | Sequence[int] | str | None = None,
    mean: float | Sequence[float] | str | None = None,
    std: float | Sequence[float] | str | None = None,
) -> "Explained":
    """Why a model gives an output: where in the input, at what depth, and through which heads.

    Args:
        model: a name such as "hf:gpt2", or what `matrix` takes.
        input: a text, a file's path, a Pillow image, a table of one row, or what `matrix` takes.
        target: an output's index or name, a token, or words of the context. By default the top one.
        against: explain why the target, and not this.
        tokenizer, processor: those of a Hugging Face model, or of a module around one.
        at: a position, by number or by its token: in the text, or in a generated answer.
        context: the passage that holds a question's answer, or the second text of a pair.
        chat: apply the tokenizer's chat template.
        generate: write up to this many tokens, and explain each. At most 64 after a prompt.
        rule: that of the result's `matrix`. Where it misleads, the chord rule is drawn.
        names: a classifier's class names, or a file with one on each line.
        labels: the names of a table's columns, or tokens; a dict of those for several inputs.
        rate: the samples or frames in a second, for a sound that is given as an array.
        device: where to load a model that is given by name.
        weights: a checkpoint for a model that is given by name.
        size, mean, std: how an image is resized and normalised, in place of the model's own.
    """
    check_rule(rule)
    images = {"size": size, "mean": mean, "std": std}
    loaded = _loaded(model, processor or tokenizer, usable_device(device), weights, **images)
    if isinstance(input, str) and not loaded.task and not os.path.exists(input) and " " in input:
        raise InvalidInput(
            "A text needs a tokenizer. Pass tokenizer=, or a name such as 'hf:gpt2'."
        )
    sample = sample_of(loaded, input, rate)
    if loaded.task and sample.read().arguments is not None:  # It takes tensors as they are.
        loaded = replace(loaded, task="", module=users_model(network_of(loaded)))
    asked = Asked(target, against, at, chat, generate, context)
    found = find(loaded, sample, asked, rule, () if names is None else read_names(names))
    _note_names(found.matrix, labels, None if loaded.processor else rate)
    return Explained(found)


def _loaded(model: Any, companion: Any, device: Any, weights: Any, **images: Any) -> LoadedModel:
    """`companion` is a tokenizer or processor, and `images` are the size, mean and std."""
    if isinstance(model, str | os.PathLike):
        if companion is not None:
            raise InvalidInput(
                "A model that is given by name brings its tokenizer. Leave yours out."
            )
        return ModelSpec.parse(model, weights=weights, **images).load(device or "cpu")
    if weights is not None:
        raise InvalidInput("weights go with a model's name. For a module, use load_state_dict.")
    own = (
        as_model(model, device or "cpu") if companion is None else with_processor(model, companion)
    )
    spec = ModelSpec.parse(own.name, **images)
    own = replace(own, preprocessing=spec.overridden(own.preprocessing))
    is_bare = companion is None and not isinstance(model, ModelSpec | LoadedModel)
    return replace(own, defaults=spec.defaults()) if is_bare else own


class Explained:
    """What `explain` found. Print it, plot it, or leave it last in a notebook's cell.

    Attributes:
        matrix: has a row for the target, for `against`, and for the top five outputs; or one for
            each token of `answer`. With no `against`, a vocabulary's logits are less their mean.
        target, against: output indices.
        answer: what the model wrote or heard, where all of that is explained.
    """

    def __init__(self, found: Found) -> None:
        self.matrix, self.target, self.against = found.matrix, found.target, found.against
        self.answer: str | None = found.matrix.provenance.get("answer")

    def heatmap(self) -> Any:
        """That of the target less `against`, or a row for each token of `answer`.

        Several inputs give a dict, with the map of each under its position or key.
        """
        maps: dict[Key, Any] = {}
        for key, depths in self._drawn.maps.items():
            own = self._drawn.explained_maps(key)
            assert own is not None
            maps[key] = own.heatmap()[0] if self.answer is None else depths.heatmap()
        return maps if len(maps) > 1 else maps.popitem()[1]

    def plot(self) -> Figure:
        return plot_explanation(self._drawn)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the figure, or for an .html a page where the reader picks classes and depths."""
        path = Path(path).expanduser()
        if not files.is_page_path(path):
            files.check_figure_path(path, also=".html")
            files.save_figure(self.plot(), path)
            return
        others = [index for index in self.matrix.classes if index != self.against]
        whole = explain_matrix(self.matrix, self.target, self.against, others)
        name = self.matrix.provenance["name"]
        files.save_page(page_html(name, [(name, whole)]), path)

    def to_dict(self) -> dict[str, Any]:
        """The numbers behind the figure, as JSON values."""
        defaults = {"defaults": self.matrix.provenance.get("defaults", [])}
        return json_values(explanation_record(self._drawn) | defaults)

    def __repr__(self) -> str:
        return explanation_text(self._drawn)

    def _repr_png_(self) -> bytes:
        figure: Any = self.plot()
        return figure._repr_png_()

    @cached_property
    def _drawn(self) -> Explanation:
        if self.answer is None:
            return explain_matrix(self.matrix, self.target, self.against)
        return explain_matrix(self.matrix, 0, others=self.matrix.classes, maps_only=True)


def _note_names(matrix: KnowledgeMatrix, labels: Labels | None, rate: int | None) -> None:
    """Keep the caller's labels and rate in the matrix, so that its tables and files have them."""
    about, shown = matrix.provenance, shown_inputs(matrix, labels, rate=rate)
    records = about.get("inputs", ())
    if rate is not None:
        for record in [r for r in records if r["ids"] is None] or [about]:
            record["rate"] = rate
    if labels is None:
        return
    if isinstance(labels, Mapping) and records:
        for record in (r for r in records if r["key"] in labels):
            record["labels"] = list(map(str, labels[record["key"]]))
        return
    flat = list(map(str, shown[0].labels or ()))
    if len(records) > 1:
        if len(flat) != matrix.shape[1] - 1:
            raise InvalidInput(f"labels must list {matrix.shape[1] - 1:,} names, one a column.")
        for record in records:
            record["labels"] = flat[matrix.columns[record["key"]]]
    elif records and records[0]["ids"] is not None:
        records[0]["labels"] = flat
    else:
        about["tokens" if matrix.input.ndim == 3 else "columns"] = flat
        for record in records:
            record["labels"] = flat
