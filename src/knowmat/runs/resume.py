"""Making sure that resumed work continues the same run, and not one that looks like it."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.attempts import Failure, attempt
from knowmat.core.errors import StoreError, warn
from knowmat.core.given import Inputs
from knowmat.core.progress import Progress
from knowmat.core.sample import Sample
from knowmat.inputs import tables
from knowmat.models import HUBS, LoadedModel, Prepared
from knowmat.runs.recipe import Recipe
from knowmat.runs.same_model import Witness, another_model, check_same_model, dtype_of, same_outputs
from knowmat.store import tensor_file
from knowmat.store.index import Index, Item, Place
from knowmat.store.manifest import Manifest
from knowmat.store.matrix_file import KIND, read_matrix
from knowmat.store.tensor_file import TensorFile

_PROBE, _PROBE_KIND = Path("index", "probe.safetensors"), "a probe input"
_CHECKED_INPUTS, _CHECKED_ROWS, _CHECKED_SIZES = 3, 8, 16
_BRANCHING = 256  # Inputs that are run again, of a model that branches on their values.
_ROUNDING_HERE = 1e-5

_Finished = tuple[str, Inputs, KnowledgeMatrix]


def manifest_of(model: LoadedModel, recipe: Recipe, version: int) -> Manifest:
    # A file's folder is left out, so that a run resumes from any working directory.
    name = model.name if model.name.startswith(HUBS) else os.path.basename(model.name)
    folder = os.path.expanduser(name.removeprefix("hf:"))
    if name.startswith("hf:") and os.path.isdir(folder):
        name = f"hf:{os.path.basename(os.path.abspath(folder))}"
    preprocessing = "raw" if str(recipe.layout).lower() == "raw" else model.preprocessing.as_json()
    settings = {"model": name, "weights": model.fingerprint, "preprocessing": preprocessing}
    return Manifest(KIND, settings | recipe.settings(), version)


def check_columns(index: Index, samples: Sequence[Sample]) -> None:
    """Refuse tables whose header is not that of the tables in the store."""
    if not any(sample.columns for sample in samples):
        return
    one_row_each = {table: at for at in index.places() if (table := at[2].rpartition("[")[0])}
    for file, number, name in one_row_each.values():
        if columns := read_matrix(index.open(file), number).about.columns.names:
            tables.check_columns(samples, f"{name}, which {index.folder} holds", columns)
            return  # The others were checked against this one.


def warn_of_repeats(
    folder: Path, samples: Sequence[Sample], todo: Iterable[Sample], done: Mapping[str, Item]
) -> None:
    """Say so if new inputs are finished ones under other names, as after naming a parent folder."""
    names = {sample.name for sample in samples}
    former = {item.digest: name for name, item in done.items() if name not in names}
    digests = ((sample.name, attempt(sample.digest)) for sample in todo if former)
    if repeats := [(name, former[d]) for name, d in digests if isinstance(d, str) and d in former]:
        warn(
            f"{folder} already holds {len(repeats):,} of these inputs under other names, such as "
            f"{repeats[0][0]!r} as {repeats[0][1]!r}, and will now hold them twice. To avoid that, "
            "name the inputs as before, or choose another folder."
        )


def keep_probe(folder: Path, matrix: KnowledgeMatrix) -> None:
    """Keep one input and its logits beside group sums, which do not keep their own."""
    tensors = {"input": matrix.input, "logits": matrix.logits}
    content = {"name": matrix.about.origin.name, "classes": matrix.classes}
    layout = tensor_file.layout_of(tensors)
    tensor_file.write(folder / _PROBE, _PROBE_KIND, content, layout, tensors.values())


def _read_probe(folder: Path) -> tuple[str, Tensor, Tensor, Sequence[int]] | None:
    """The probe's name, its input, its logits, and their classes."""
    with suppress(StoreError):
        file = TensorFile(folder / _PROBE, _PROBE_KIND, "")
        x, logits = file.read("input"), file.read("logits")
        return file.content["name"], x, logits, file.content["classes"]
    return None


class StoredModel:
    """Checks that a model is the one that made a store's finished matrices."""

    def __init__(
        self,
        index: Index,
        model: LoadedModel,
        recipe: Recipe,
        samples: Sequence[Sample],
        progress: bool,
    ) -> None:
        self._index, self._model, self._recipe, self._progress = index, model, recipe, progress
        self._samples = {sample.name: sample for sample in samples}
        self._probe = _read_probe(index.folder)
        self._open = lru_cache(maxsize=1)(index.open)
        self._places = index.places()

    def check(self, kept: Witness | None) -> Witness | None:
        """Refuse another model. Returns `kept` if that describes this one, or else a new witness.

        Another constant is refused at once. Other operations may be another spelling of the same
        function, so then, as in a store with no witness, every finished input is run again.
        """
        self._check_first_inputs()
        change = kept and kept.change(self._model)
        if kept and not change:
            whole = kept.operations.is_whole
            self._check_logits(self._of_each_size() if whole else _spread(self._places, _BRANCHING))
            return kept
        if change and change.of_constant:
            raise self._refusal(change.text)
        if change and not change.elsewhere:
            self._check_respelled(change.text)
        else:
            self._check_logits(self._places)
        return next((Witness.of(self._model, x) for _, x, _ in self._inputs(self._places)), None)

    def _check_first_inputs(self) -> None:
        if self._probe:
            name, probe, logits, classes = self._probe
            self._check_outputs(name, self._model.to_device(probe), logits, classes)
        differing: list[str] = []
        # On another device, one input can fall on the other side of a kink. Several do not.
        for name, x, stored in islice(self._inputs(self._places), _CHECKED_INPUTS):
            self._check_outputs(name, x, stored.logits, stored.classes)
            if _same_rows(self._model, self._recipe_for(name, x), x, stored):
                return
            differing.append(name)
        if differing:
            raise self._refusal(
                f"it gave {differing[0]!r} the same outputs, but another matrix. That can follow "
                "from spelling a function another way"
            )

    def _check_logits(self, places: Sequence[Place]) -> None:
        for name, x, stored in self._counted(places):
            self._check_outputs(name, x, stored.logits, stored.classes)

    def _check_respelled(self, how: str) -> None:
        checked = 0
        for name, x, stored in self._counted(self._places):
            recipe = self._recipe_for(name, x)
            now = attempt(recipe.logits, self._model, x, stored.classes)
            if isinstance(now, Failure) or not (
                same_outputs(stored.logits, now, dtype_of(x, now), _ROUNDING_HERE)
                and _same_rows(self._model, recipe, x, stored)
            ):
                raise self._refusal(f"{how}, which gives {name!r} another matrix")
            checked += 1
        if checked < len(self._places):
            raise self._refusal(f"{how}, and this run lacks some finished inputs to try that on")

    def _check_outputs(self, name: str, x: Inputs, old: Tensor, classes: Sequence[int]) -> None:
        logits = partial(self._recipe_for(name, x).logits, self._model, classes=classes)
        check_same_model(self._index.folder, self._model.name, repr(name), x, old, logits)

    def _recipe_for(self, name: str, x: Inputs) -> Recipe:
        if not self._recipe.needs_texts:
            return self._recipe
        return self._recipe.for_sample(self._model, self._samples[name], x)

    def _of_each_size(self) -> list[Place]:
        """A model may branch on its input's shape, which no operation shows."""
        shapes = {self._open(at[0]).shape(f"{at[1]}.input"): at for at in self._places}
        by_size = [shapes[shape] for shape in sorted(shapes, key=math.prod)]
        return _spread(by_size, _CHECKED_SIZES) if len(shapes) > 1 else []

    def _counted(self, places: Sequence[Place]) -> Iterator[_Finished]:
        with Progress("checking", len(places), self._progress and len(places) > 100) as progress:
            for found in self._inputs(places):
                yield found
                progress.advance()

    def _inputs(self, places: Iterable[Place]) -> Iterator[_Finished]:
        """The name, input and stored matrix of each of these that can be had."""
        input_is_enough = self._recipe.group is None and not self._recipe.needs_texts
        for file, number, name in places:
            stored = read_matrix(self._open(file), number)
            if self._probe and self._probe[0] == name:
                yield name, self._model.to_device(self._probe[1]), stored
            elif input_is_enough and not stored.about.columns.inputs:
                yield name, self._model.to_device(stored.input), stored
            elif name in self._samples:  # Group sums do not hold their input, nor masks a column.
                prepared = attempt(self._model.prepare, self._samples[name], True)
                if isinstance(prepared, Prepared):
                    yield name, prepared.inputs, stored

    def _refusal(self, how: str) -> StoreError:
        return another_model(self._index.folder, self._model.name, how)


def _spread(places: Sequence[Place], most: int) -> list[Place]:
    """With the first and the last."""
    chosen = np.linspace(0, len(places) - 1, min(most, len(places))).round()
    return [places[int(at)] for at in chosen]


def _same_rows(model: LoadedModel, recipe: Recipe, x: Inputs, stored: KnowledgeMatrix) -> bool:
    """Whether a few rows, spread over the classes, come out as they are stored."""
    classes = list(stored.classes[:: -(-len(stored.classes) // _CHECKED_ROWS)])
    with warnings.catch_warnings(action="ignore"):  # The run that stored them gave these.
        now = recipe.again(model, x, classes).dense().cpu().double()
    old = stored.rows(classes).double()
    if old.shape != now.shape:
        return False
    # Apart from the bias column, so that a large constant does not excuse the input's columns.
    tolerance = 1e-2 + 16 * torch.finfo(dtype_of(x, stored.logits)).eps
    size, change = old[:, :-1].norm(dim=1), (now - old)[:, :-1].norm(dim=1)
    return bool((change <= tolerance * size.clamp(min=size.median())).all())
