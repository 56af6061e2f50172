"""Arrays in .npy, .npz and safetensors files, or in memory."""

import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from knowmat.core.errors import InvalidInput, KnowmatError, TooLarge
from knowmat.core.memory import free_memory, readable
from knowmat.core.sample import Content, Label, Numbers, Sample, settled_labels, unreadable
from knowmat.inputs.reading import Reading

DESCRIPTION = "arrays (.npy, .npz, .safetensors)"
ITEM_TYPES = (Tensor, np.ndarray)
SUFFIXES = frozenset({".npy", ".npz", ".safetensors"})
LAYOUTS = ("NCHW", "NHWC", "NHW", "CHW", "HWC", "HW", "raw")
_ONE_IMAGE = ("CHW", "HWC", "HW")  # The layouts with no axis of samples.
_DATA_KEYS = ("images", "inputs", "x", "data", "features", "pixel_values")
_LABEL_KEYS = ("labels", "label", "y", "targets", "target")
_CLASS_KEYS = ("classes", "class_names", "label_names", "target_names")
_CHANNELS = (1, 3, 4)
_DAMAGE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, SafetensorError)

Shape = tuple[int, ...]


def checked_layout(layout: str | None) -> str | None:
    known = {name.lower(): name for name in LAYOUTS}.get(str(layout).lower())
    if layout is not None and known is None:
        raise InvalidInput(f"--layout is one of {', '.join(LAYOUTS)}, not {layout!r}.")
    return known


def from_file(path: Path, name: str, reading: Reading) -> list[Sample]:
    """A sample for each entry of the file's data array, with labels where it has them."""
    try:
        shapes = _shapes(path)
        key = _data_key(path, shapes)
        shape = shapes[key]
        if not shape or 0 in shape:
            raise InvalidInput(f"{path} holds an array of shape {shape}, with no samples in it.")
        first = _tensor(_array(path, key)[:1], str(path))
        layout = _layout(shape, reading.layout, str(path), uint8=first.dtype == torch.uint8)
        if len(shape) == 1 or layout in _ONE_IMAGE:
            return [Sample(name, partial(_read, path, key, slice(None), layout))]
        labels = _labels(path, shapes, key)
        classes = _class_names(path, shapes)
    except KnowmatError:
        raise
    except _DAMAGE as error:
        raise unreadable(path, error) from None
    is_plain = layout == "raw" and len(shape) <= 3

    def read(index: int) -> Callable[[], Content]:
        given = path, key, index, layout
        return _FileEntry(*given) if is_plain else partial(_read, *given)

    return [
        Sample(f"{name}[{index}]", read(index), label, classes=classes)
        for index, label in enumerate(labels)
    ]


def from_memory(array: Tensor | np.ndarray, layout: str | None) -> list[Sample]:
    """A sample for each entry along the first axis."""
    tensor = _tensor(array, "The input array")
    if tensor.ndim < 2 or layout in _ONE_IMAGE:
        tensor = tensor[None]
    # A view of a tensor is pickled with the whole storage, and a view of an array is not.
    rows = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    is_plain = rows.ndim in (2, 3) and layout in (None, "raw") and rows.dtype != np.uint8
    entries = ((row, layout, index) for index, row in enumerate(rows))
    reads = (_PlainEntry(*entry) if is_plain else partial(_read_entry, *entry) for entry in entries)
    return [Sample(str(index), read) for index, read in enumerate(reads)]


@dataclass(slots=True, eq=False)
class _PlainEntry(Numbers):
    row: np.ndarray
    layout: str | None
    index: int

    def __call__(self) -> Content:
        return _read_entry(self.row, self.layout, self.index)

    def numbers(self) -> np.ndarray:
        return self.row


@dataclass(slots=True, eq=False)
class _FileEntry(Numbers):
    path: Path
    key: str
    index: int
    layout: str

    def __call__(self) -> Content:
        return _read(self.path, self.key, self.index, self.layout)

    def numbers(self) -> np.ndarray | None:
        try:
            row = np.array(_array(self.path, self.key)[self.index].__array__())
        except Exception:  # A full read says what is wrong, and takes bfloat16.
            return None
        return row if row.dtype.isnative and row.dtype.char in "efdbhil" else None


def _read_entry(row: np.ndarray, layout: str | None, index: int) -> Content:
    return from_item(row, layout, f"Entry {index} of the input array")


def from_item(item: Tensor | np.ndarray, layout: str | None, place: str) -> Content:
    """One sample, with no batch axis. Floats in memory are in PyTorch's order unless told."""
    tensor = _tensor(item, place).clone()
    if layout is None and tensor.dtype != torch.uint8:
        if tensor.ndim != 3 or len(tensor) not in _CHANNELS:
            return replace(_content(tensor, "raw", place), raw=False)
        layout = "NCHW"
    elif layout is None and tensor.ndim == 2:
        layout = "NHW"
    elif layout in _ONE_IMAGE:
        layout = f"N{layout}"
    return _content(tensor, _layout((1, *tensor.shape), layout, place, uint8=True), place)


def _layout(shape: Shape, given: str | None, place: str, *, uint8: bool) -> str:
    """The layout of a whole array: the one given, or the only one that is plausible."""
    if given is not None:
        if given != "raw" and len(given) != len(shape):
            raise InvalidInput(
                f"{place} has shape {shape}, which --layout {given} does not describe. Give one "
                "letter for each axis."
            )
        return given
    if len(shape) == 4:
        fits = {"NCHW": shape[1] in _CHANNELS, "NHWC": shape[3] in _CHANNELS}
        options = [name for name in fits if fits[name]] or ["NCHW", "NHWC", "raw"]
    elif len(shape) == 3:
        fits = {"CHW": shape[0] == 3, "HWC": shape[2] == 3 and (uint8 or shape[0] == 3)}
        otherwise = ["NHW"] if uint8 and shape[2] > 4 else ["NHW", "HWC", "raw"]
        options = [name for name in fits if fits[name]] or otherwise
    else:
        options = ["HW", "raw"] if len(shape) == 2 and uint8 else ["raw"]
    if len(options) > 1:
        raise InvalidInput(
            f"{place} has shape {shape}, which can be read in more than one way. Settle it with "
            f"--layout {' or '.join(options)} (layout= in Python). N is samples, C channels, H and "
            "W height and width; raw hands each entry to the model as it is."
        )
    return options[0]


def _content(tensor: Tensor, layout: str, place: str) -> Content:
    if not tensor.isfinite().all():
        raise InvalidInput(f"{place} holds NaN or infinity. Fill those in, or leave it out.")
    if layout == "raw":
        return Content(tensor, raw=True)
    if tensor.dtype != torch.uint8 and not tensor.is_floating_point():
        raise InvalidInput(
            f"{place} is an image of {tensor.dtype}, whose white level is unknown. Convert it to "
            "uint8, or to floats in [0, 1]."
        )
    if "C" not in layout:
        tensor = tensor[None]
    elif layout.endswith("C"):
        tensor = tensor.permute(2, 0, 1)
    return Content(tensor.contiguous(), pixels=True)


def _tensor(array: Any, place: str) -> Tensor:
    if isinstance(array, Tensor) and not array.is_complex():
        return array.detach().as_subclass(Tensor).cpu()
    if isinstance(array, Tensor) or array.dtype.kind not in "biuf":
        raise InvalidInput(f"{place} holds {array.dtype}, not real numbers. Convert it to float32.")
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def _read(path: Path, key: str, index: int | slice, layout: str) -> Content:
    place = f"{path}[{index}]" if isinstance(index, int) else str(path)
    try:
        entry = _array(path, key)[index]
    except (*_DAMAGE, IndexError, KeyError) as error:
        raise unreadable(path, error) from None
    return _content(_tensor(entry, place), layout, place)


def _data_key(path: Path, shapes: dict[str, Shape]) -> str:
    keys = [key for key in shapes if key.lower() in _DATA_KEYS]
    keys = keys or [k for k, s in shapes.items() if len(s) > 1 and k.lower() not in _LABEL_KEYS]
    keys = keys or list(shapes)
    if len(keys) != 1:
        raise InvalidInput(
            f"{path} holds the arrays {list(shapes)[:8]}, and it is not clear which is the input. "
            "Save the inputs as 'x', and their labels, if any, as 'y'."
        )
    return keys[0]


def _labels(path: Path, shapes: dict[str, Shape], data: str) -> list[Label | None]:
    count = shapes[data][0]
    _, mark, split = data.lower().partition("_")
    names = {*_LABEL_KEYS, *(name + mark + split for name in _LABEL_KEYS)}
    found = []
    for key, shape in shapes.items():
        if key.lower() in names and shape in ((count,), (count, 1)):
            found.append(settled_labels(_listed(path, key)))
            if all(isinstance(label, int) for label in found[-1]):
                return found[-1]
    return found[0] if found else [None] * count


def _class_names(path: Path, shapes: dict[str, Shape]) -> tuple[str, ...]:
    for key, shape in shapes.items():
        if key.lower() in _CLASS_KEYS and len(shape) == 1:
            with suppress(ValueError):  # An array of objects, which only unpickling would read.
                names = _listed(path, key)
                if all(isinstance(name, str) for name in names):
                    return tuple(names)
    return ()


def _listed(path: Path, key: str) -> list[Any]:
    values = _array(path, key)[:].reshape(-1).tolist()
    return [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values]


def _shapes(path: Path) -> dict[str, Shape]:
    """The shape of each array in the file, from the headers alone."""
    if path.suffix.lower() == ".safetensors":
        with safe_open(path, "pt") as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    if path.suffix.lower() == ".npy":
        return {"": _npy_shape(path.open("rb"))}
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.namelist() if member.endswith(".npy")]
        return {member.removesuffix(".npy"): _npy_shape(archive.open(member)) for member in members}


def _npy_shape(stream: Any) -> Shape:
    with stream:
        if np.lib.format.read_magic(stream) == (1, 0):
            return np.lib.format.read_array_header_1_0(stream)[0]
        return np.lib.format.read_array_header_2_0(stream)[0]


def _array(path: Path, key: str) -> Any:
    """Something to index, which reads only what is asked of it where the format allows."""
    status = path.stat()
    return _opened(path, key, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=2)
def _opened(path: Path, key: str, version: tuple[int, ...]) -> Any:
    if path.suffix.lower() == ".safetensors":
        return safe_open(path, "pt").get_slice(key)
    if path.suffix.lower() == ".npy":
        return np.load(path, mmap_mode="r", allow_pickle=False)
    with zipfile.ZipFile(path) as archive:
        member = archive.getinfo(f"{key}.npy")
        if member.file_size > free_memory(torch.device("cpu")) // 2:
            raise TooLarge(
                f"{path} unpacks to {readable(member.file_size)}, and a .npz array is read whole. "
                "Save it as .npy or .safetensors, which are read one sample at a time."
            )
        with archive.open(member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
