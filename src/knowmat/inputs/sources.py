"""From what the user names to a list of samples with unique, stable names."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from knowmat.core.about import MANIFEST_NAME, WITNESS_NAME
from knowmat.core.errors import InvalidInput
from knowmat.core.memory import without_collections
from knowmat.core.sample import Content, Sample, as_label, unreadable
from knowmat.inputs import arrays, frames, images, several, sounds, tables, texts
from knowmat.inputs.reading import Reading

# One module for each kind of input, which holds:
#   DESCRIPTION, as messages name it; SUFFIXES; from_file(path, name, reading) -> samples;
#   ITEM_TYPES, which a data set's items may have, and if any, from_item(item, layout, place).
# Within a folder, the first kind that is present is the data. The rest is taken for what lies
# around data: notes, label lists, cached statistics.
KINDS = (images, arrays, tables, texts, frames, sounds)
_HIDDEN = (".", "~$")  # Excel puts ~$ before the name of a lock file.
_PATH = (str, os.PathLike)
_NOTES = re.compile(r"(readme|licen[cs]e|copying|notice)\b", re.IGNORECASE)
_WNID = re.compile(r"n\d{8}")  # How ImageNet names the folder of a class.
_NOT_INPUTS = (
    *(".pt", ".pth", ".pkl", ".json", ".jsonl", ".xls", ".ods", ".feather", ".arrow", ".h5"),
    *(".gz", ".bz2", ".xz", ".zip", ".tar", ".tgz"),
)
_RESULT_FOLDERS = ("matrices", "index", "tasks")


@dataclass(frozen=True)
class Inputs(Sequence[Sample]):
    """Samples in a fixed order. Index it, slice it or iterate over it.

    Attributes:
        skipped: the files in the given folders that are not inputs.
    """

    samples: tuple[Sample, ...]
    skipped: tuple[Path, ...] = ()

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> Any:
        return self.samples[index]


@without_collections()
def open_inputs(
    sources: Any = (),
    *,
    text: str | Sequence[str] = (),
    layout: str | None = None,
    arguments: int = 1,
    **options: Any,
) -> Inputs:
    """List the samples in `sources`, without decoding any.

    Args:
        sources: a path or a list of paths, a tensor or array with samples along its first axis,
            a tuple or mapping of such tensors, a `DataFrame`, or a `Dataset` (or list) of inputs
            or of (input, label) pairs.
        text: texts given directly.
        layout: the axes of arrays, one of `arrays.LAYOUTS`, where shape and dtype leave doubt.
        arguments: how many the model needs, which tells a tuple of inputs from one of samples.
        options: the other fields of `Reading`.
    """
    if isinstance(sources, Inputs):
        return sources
    layout = arrays.checked_layout(layout)
    reading = Reading(layout, **options)
    if isinstance(sources, _PATH):
        sources = [sources]
    skipped: list[Path] = []
    if isinstance(sources, Tensor | np.ndarray):
        samples = arrays.from_memory(sources, layout)
    elif frames.is_frame(sources):
        samples = frames.from_frame(sources, reading)
    elif several.is_batch(sources, arguments):
        samples = several.from_batch(sources)
    elif isinstance(sources, list | tuple) and all(isinstance(s, _PATH) for s in sources):
        if "" in sources:  # It would stand for the working directory.
            raise InvalidInput("An input's path is empty. Name a file or a folder.")
        samples, skipped = _from_paths([Path(source).expanduser() for source in sources], reading)
    else:
        samples = _from_dataset(sources, layout, arguments)
    samples += texts.from_strings([text] if isinstance(text, str) else text)
    if not samples:
        raise InvalidInput("There are no inputs. Name a file or a folder, or give --text.")
    if repeated := [name for name, n in Counter(s.name for s in samples).items() if n > 1]:
        raise InvalidInput(f"Two inputs would both be named {repeated[0]!r}. Rename one of them.")
    if row := next((sample for sample in samples if sample.columns), None):
        tables.check_columns(samples, row.name, row.columns or ())
    return Inputs(tuple(samples), tuple(skipped))


def _from_paths(paths: list[Path], reading: Reading) -> tuple[list[Sample], list[Path]]:
    roots = list(dict.fromkeys(Path(os.path.abspath(path)) for path in paths))
    # A shell expands classes/* to classes/0, classes/1 and so on.
    are_classes = len(roots) > 1 and all(root.name.isdecimal() for root in roots)
    # Each file, with the number of trailing path components that make its name.
    depths: dict[Path, int] = {}
    labels: dict[Path, int] = {}
    skipped: list[Path] = []
    for root in roots:
        if root.is_dir():
            files, others = _walk(root)
            skipped += others
            labels |= _folder_labels(root, files)
            if are_classes:
                labels |= _folder_labels(root.parent, files)
            for file in files:
                depths.setdefault(file, len(file.parts) - len(root.parts))
        elif root.is_file():
            depths.setdefault(root, 1)
        else:
            raise InvalidInput(f"There is no file or folder {root}. {_advice(root.name)}")
    samples = []
    for file, name in _unique_names(depths).items():
        imagenet = _wnids().get(file.parent.name) if _WNID.fullmatch(file.parent.name) else None
        label = labels.get(file) if imagenet is None else imagenet
        for sample in _from_file(file, name, reading):
            if sample.label is None and label is not None:
                sample = replace(sample, label=label, wnid=imagenet is not None)
            samples.append(sample)
    return samples, [file for file in dict.fromkeys(skipped) if file not in depths]


def _advice(name: str) -> str:
    """What a word that is no path was probably meant for."""
    if re.fullmatch(r"[\d.,]+", name):
        return "Check the path; join a flag's values with no spaces, as in --mean 0.5,0.4,0.3."
    if re.search(r"\.py:|^(timm|torchvision|hf):", name):
        return "The model goes before the inputs."
    if "*" in name:
        return "Name the folder itself; only a shell expands a pattern."
    return "Check the path; a text goes after --text."


def _walk(root: Path) -> tuple[list[Path], list[Path]]:
    """The inputs under `root`, sorted, and the other files."""

    def fail(error: OSError) -> None:
        raise unreadable(Path(error.filename), error)

    found: list[Path] = []
    for folder, folders, names in os.walk(root, onerror=fail, followlinks=True):
        here = Path(folder)
        above = {path.resolve() for path in (here, *here.parents)}
        # Results that were written among the inputs must not become inputs.
        if MANIFEST_NAME in names:
            folders[:] = [name for name in folders if name not in _RESULT_FOLDERS]
            results = {WITNESS_NAME, "samples.csv"} if "summary.json" in names else {WITNESS_NAME}
            names = [name for name in names if name not in results]
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and (here / name).resolve() not in above
        ]
        found += [here / name for name in names]
    notes = {f for f in found if _NOTES.match(f.name) and f.suffix.lower() in texts.SUFFIXES}
    candidates = sorted(f for f in found if f not in notes and not f.name.startswith(_HIDDEN))
    for kind in KINDS:
        if files := [file for file in candidates if _is_of(kind, file)]:
            return files, sorted(set(found) - set(files))
    *kinds, last = (kind.DESCRIPTION for kind in KINDS)
    raise InvalidInput(
        f"{root} holds no {', '.join(kinds)} or {last}. Check the path, or name the files "
        "themselves."
    )


def _unique_names(depths: dict[Path, int]) -> dict[Path, str]:
    """Names that clash take on parent folders until they differ."""
    while True:
        names = {file: "/".join(file.parts[-depth:]) for file, depth in depths.items()}
        counts = Counter(names.values())
        if len(counts) == len(names):
            # A name that is not valid Unicode could be neither printed nor written to JSON.
            return {f: os.fsencode(n).decode(errors="backslashreplace") for f, n in names.items()}
        depths = {file: depth + (counts[names[file]] > 1) for file, depth in depths.items()}


def _folder_labels(root: Path, files: list[Path]) -> dict[Path, int]:
    """Labels from folders named 0, 1, 2, ...

    Other names give none: their sorted position is wrong as soon as one class is absent.
    """
    folders = {file: file.parent.name for file in files if file.parent.parent == root}
    if len(folders) == len(files) and all(name.isdecimal() for name in folders.values()):
        return {file: int(name) for file, name in folders.items()}
    return {}


@cache
def _wnids() -> dict[str, int]:
    from timm.data import ImageNetInfo

    return {wnid: index for index, wnid in enumerate(ImageNetInfo().label_names())}


def _is_of(kind: Any, file: Path) -> bool:
    return file.name.lower().endswith(tuple(kind.SUFFIXES))


def _from_file(file: Path, name: str, reading: Reading) -> list[Sample]:
    for kind in KINDS:
        if _is_of(kind, file):
            return kind.from_file(file, name, reading)
    if (suffix := file.suffix.lower()) in sounds.OTHER_SUFFIXES:
        raise InvalidInput(
            f"Cannot read {file}: {suffix} files are not inputs. Convert its sound to WAV, FLAC, "
            "MP3 or OGG."
        )
    if suffix in _NOT_INPUTS:
        raise InvalidInput(
            f"Cannot read {file}: {suffix} files are not inputs. Unpack an archive; save tensors "
            "as .safetensors or .npy, tables as .csv, .parquet or .xlsx, and texts as .txt."
        )
    return images.from_file(file, name, reading)  # Pillow knows a picture by its content.


def _from_dataset(dataset: Any, layout: str | None, arguments: int) -> list[Sample]:
    if hasattr(dataset, "__getitem__") and not isinstance(dataset, dict | bytes):
        with suppress(TypeError):  # It has no length.
            read = partial(_read_item, dataset, layout, arguments)
            return [Sample(str(i), partial(read, i)) for i in range(len(dataset))]
    raise InvalidInput(
        f"Cannot take inputs from a {type(dataset).__name__}. Pass paths, a tensor, a DataFrame, "
        "or a Dataset with a length and an index (for a DataLoader, its .dataset)."
    )


def _read_item(dataset: Any, layout: str | None, arguments: int, index: int) -> Content:
    place = f"Item {index} of the data set"
    try:
        item = dataset[index]
    except Exception as error:
        raise InvalidInput(f"{place} cannot be read: {type(error).__name__}: {error}") from error
    data, label = item, None
    if isinstance(item, Mapping):
        keys = [key for key in ("pixel_values", "image", "img", "text", "x") if key in item]
        data = item[keys[0]] if keys and arguments == 1 else item
        label = item.get("label", item.get("labels"))
    elif isinstance(item, tuple | list) and item and not isinstance(item[0], int | float):
        count = 1 if isinstance(item[0], tuple | Mapping) else arguments
        data = item[0] if count == 1 else tuple(item[:count])
        label = item[count] if len(item) > count else None
    if isinstance(data, tuple | Mapping):
        return replace(several.from_item(data, place), label=as_label(label))
    for kind in KINDS:
        if isinstance(data, kind.ITEM_TYPES):
            return replace(kind.from_item(data, layout, place), label=as_label(label))
    raise InvalidInput(
        f"{place} is a {type(data).__name__}. Return a tensor, an array, a Pillow image or a "
        "text, alone or as (input, label)."
    )
