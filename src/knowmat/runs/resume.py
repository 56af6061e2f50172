"""Making sure that resumed work continues the same run, and not one that looks like it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.errors import StoreError, warn
from knowmat.core.sample import Sample
from knowmat.inputs import tables
from knowmat.models import HUBS, LoadedModel, Prepared
from knowmat.runs.recipe import Recipe
from knowmat.runs.tasks import Failure, attempt
from knowmat.store import tensor_file
from knowmat.store.index import Index, Item, items_of
from knowmat.store.manifest import Manifest
from knowmat.store.matrix_file import KIND, read_matrix
from knowmat.store.tensor_file import TensorFile

_PROBE, _PROBE_KIND = Path("index", "probe.safetensors"), "a probe input"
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


def check_inputs(folder: Path, samples: Sequence[Sample], finished: Mapping[str, Item]) -> None:
    """Refuse inputs that have the name of a finished one and other content."""
    now = ((s.name, attempt(s.digest)) for s in samples if s.name in finished)
    changed = [name for name, d in now if isinstance(d, str) and d != finished[name].digest]
    if changed:
        others = f" (and so for {len(changed) - 1:,} more)" if len(changed) > 1 else ""
        raise StoreError(
            f"{folder} holds a matrix named {changed[0]!r}, made from an input with other "
            f"content{others}. {_ELSEWHERE}, or rename the input. A Dataset must give the same "
            "item each time: no shuffling and no random transforms."
        )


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


def _finished_input(
    index: Index, model: LoadedModel, recipe: Recipe, samples: Sequence[Sample]
) -> tuple[str, Tensor, Tensor, Sequence[int]] | None:
    """One finished input: its name, itself, its logits, and their classes."""
    with suppress(StoreError):
        file = TensorFile(index.folder / _PROBE, _PROBE_KIND, "")
        x, logits = file.read("input"), file.read("logits")
        return file.content["name"], x, logits, file.content["classes"]
    file = index.open(next(name for name in index.present() if name in index.files))
    stored, name = read_matrix(file, 0), items_of(file)[0].name
    if recipe.group is None:
        return name, stored.input, stored.logits, stored.classes
    # Group sums do not hold their input, and the probe file is missing: read the input again.
    sample = next((sample for sample in samples if sample.name == name), None)
    prepared = attempt(model.prepare, sample) if sample else None
    if not isinstance(prepared, Prepared):
        return None
    return name, prepared.x, stored.logits, stored.classes


def check_stored_model(
    index: Index, model: LoadedModel, recipe: Recipe, samples: Sequence[Sample]
) -> None:
    """Run `check_same_model` on one of the store's finished inputs."""
    if finished := _finished_input(index, model, recipe, samples):
        name, x, old, classes = finished
        logits = partial(recipe.logits, model, classes=classes)
        check_same_model(index.folder, model.name, repr(name), model.to_device(x), old, logits)


def check_same_model(
    folder: object, model: str, name: str, x: Tensor, old: Tensor, logits: Callable[..., Tensor]
) -> None:
    """Refuse a model whose `logits(x)` are no longer `old`, as after an edit to its code."""
    now = attempt(logits, x)
    if isinstance(now, Failure):
        raise StoreError(
            f"{folder} holds results for {name}, but this model fails on that input: "
            f"{now.reason.rstrip('.')}. {_ELSEWHERE} if the model has changed."
        )
    if not _same_outputs(old, now, x.dtype):
        raise StoreError(
            f"{folder} holds the results of another model called {model}: it has the same weights, "
            f"but gave {name} other outputs than this one does. {_ELSEWHERE}."
        )


def _same_outputs(old: Tensor, now: Tensor, dtype: torch.dtype) -> bool:
    """Whether they differ by no more than another device's rounding in `dtype`, with TF32 off."""
    old, now = old.cpu().double(), now.cpu().double()
    # Entry by entry, so that a class masked with a huge logit does not excuse the others.
    size = old.abs()
    allowed = 1e-3 * size.clamp(min=size.median()) + 16 * torch.finfo(dtype).eps * size.max()
    return old.shape == now.shape and bool(((now - old).abs() <= allowed).all())
