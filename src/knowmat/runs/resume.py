"""Making sure that resumed work continues the same run, and not one that looks like it."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.errors import StoreError, warn
from knowmat.core.given import Inputs
from knowmat.core.sample import Sample
from knowmat.inputs import tables
from knowmat.models import HUBS, LoadedModel, Prepared
from knowmat.runs.recipe import Recipe
from knowmat.runs.tasks import Failure, attempt
from knowmat.store import tensor_file
from knowmat.store.index import Index, Item
from knowmat.store.manifest import Manifest
from knowmat.store.matrix_file import KIND, read_matrix
from knowmat.store.tensor_file import TensorFile

_PROBE, _PROBE_KIND = Path("index", "probe.safetensors"), "a probe input"
_CHECKED_INPUTS, _CHECKED_ROWS = 3, 8
_ELSEWHERE = "Nothing was overwritten. Choose another folder"


def manifest_of(model: LoadedModel, recipe: Recipe) -> Manifest:
    # A file's folder is left out, so that a run resumes from any working directory.
    name = model.name if model.name.startswith(HUBS) else os.path.basename(model.name)
    folder = os.path.expanduser(name.removeprefix("hf:"))
    if name.startswith("hf:") and os.path.isdir(folder):
        name = f"hf:{os.path.basename(os.path.abspath(folder))}"
    preprocessing = "raw" if str(recipe.layout).lower() == "raw" else model.preprocessing.as_json()
    settings = {"model": name, "weights": model.fingerprint, "preprocessing": preprocessing}
    return Manifest(KIND, settings | recipe.settings())


def check_columns(index: Index, samples: Sequence[Sample]) -> None:
    """Refuse tables whose header is not that of the tables in the store."""
    if not any(sample.columns for sample in samples):
        return
    one_row_each = {
        source: (file, number, item.name)
        for file in index.present()
        for number, item in enumerate(index.files.get(file, ()))
        if (source := item.name.rpartition("[")[0])
    }
    for file, number, name in one_row_each.values():
        if columns := read_matrix(index.open(file), number).provenance.get("columns"):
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
    content = {"name": matrix.provenance["name"], "classes": matrix.classes}
    layout = tensor_file.layout_of(tensors)
    tensor_file.write(folder / _PROBE, _PROBE_KIND, content, layout, tensors.values())


def _read_probe(folder: Path) -> tuple[str, Tensor, Tensor, Sequence[int]] | None:
    """The probe's name, its input, its logits, and their classes."""
    with suppress(StoreError):
        file = TensorFile(folder / _PROBE, _PROBE_KIND, "")
        x, logits = file.read("input"), file.read("logits")
        return file.content["name"], x, logits, file.content["classes"]
    return None


def _finished_inputs(
    index: Index, model: LoadedModel, recipe: Recipe, samples: Sequence[Sample]
) -> Iterator[tuple[str, Inputs, KnowledgeMatrix]]:
    """The name, input and stored matrix of each finished input that can be had."""
    probe = _read_probe(index.folder)
    by_name = {sample.name: sample for sample in samples}
    for file in index.present():
        for number, item in enumerate(index.files.get(file, ())):
            stored = read_matrix(index.open(file), number)
            if probe and probe[0] == item.name:
                yield item.name, model.to_device(probe[1]), stored
            elif recipe.group is None and "inputs" not in stored.provenance:
                yield item.name, model.to_device(stored.input), stored
            elif item.name in by_name:  # Group sums do not hold their input, nor masks a column.
                prepared = attempt(model.prepare, by_name[item.name], True)
                if isinstance(prepared, Prepared):
                    yield item.name, prepared.inputs, stored


def check_stored_model(
    index: Index, model: LoadedModel, recipe: Recipe, samples: Sequence[Sample]
) -> None:
    """Refuse a model that no longer gives a finished input its stored logits and matrix."""

    def check_logits(name: str, x: Inputs, old: Tensor, classes: Sequence[int]) -> None:
        logits = partial(recipe.logits, model, classes=classes)
        check_same_model(index.folder, model.name, repr(name), x, old, logits)

    if probe := _read_probe(index.folder):
        check_logits(probe[0], model.to_device(probe[1]), *probe[2:])
    differing: list[str] = []
    # On another device, one input can fall on the other side of a kink. Several in a row do not.
    for name, x, stored in islice(_finished_inputs(index, model, recipe, samples), _CHECKED_INPUTS):
        if not probe and not differing:
            check_logits(name, x, stored.logits, stored.classes)
        if _same_rows(model, recipe, x, stored):
            return
        differing.append(name)
    if differing:
        raise StoreError(
            f"{index.folder} holds the results of another model called {model.name}: it gave "
            f"{differing[0]!r} the same outputs, but another matrix. Under the chord rule, that "
            f"follows from spelling a function another way, such as sigmoid by tanh. {_ELSEWHERE}, "
            "or restore the earlier code."
        )


def _same_rows(model: LoadedModel, recipe: Recipe, x: Inputs, stored: KnowledgeMatrix) -> bool:
    """Whether a few rows, spread over the classes, come out as they are stored."""
    classes = list(stored.classes[:: -(-len(stored.classes) // _CHECKED_ROWS)])
    with warnings.catch_warnings(action="ignore"):  # The run that stored them gave these.
        now = recipe.again(model, x, classes).dense().cpu().double()
    old = stored.rows(classes).double()
    if old.shape != now.shape:
        return False
    # Apart from the bias column, so that a large constant does not excuse the input's columns.
    tolerance = 1e-2 + 16 * torch.finfo(_dtype_of(x, stored.logits)).eps
    size, change = old[:, :-1].norm(dim=1), (now - old)[:, :-1].norm(dim=1)
    return bool((change <= tolerance * size.clamp(min=size.median())).all())


def check_same_model(
    folder: object, model: str, name: str, x: Inputs, old: Tensor, logits: Callable[..., Tensor]
) -> None:
    """Refuse a model whose `logits(x)` are no longer `old`, as after an edit to its code."""
    now = attempt(logits, x)
    if isinstance(now, Failure):
        raise StoreError(
            f"{folder} holds results for {name}, but this model fails on that input: "
            f"{now.reason.rstrip('.')}. {_ELSEWHERE} if the model has changed."
        )
    if not _same_outputs(old, now, _dtype_of(x, old)):
        raise StoreError(
            f"{folder} holds the results of another model called {model}: it has the same weights, "
            f"but gave {name} other outputs than this one does. {_ELSEWHERE}."
        )


def _dtype_of(x: Inputs, logits: Tensor) -> torch.dtype:
    return x.dtype if isinstance(x, Tensor) else logits.dtype


def _same_outputs(old: Tensor, now: Tensor, dtype: torch.dtype) -> bool:
    """Whether they differ by no more than another device's rounding in `dtype`, with TF32 off."""
    old, now = old.cpu().double(), now.cpu().double()
    # Entry by entry, so that a class masked with a huge logit does not excuse the others.
    size = old.abs()
    allowed = 1e-3 * size.clamp(min=size.median()) + 16 * torch.finfo(dtype).eps * size.max()
    return old.shape == now.shape and bool(((now - old).abs() <= allowed).all())
