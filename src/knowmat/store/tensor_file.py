"""Safetensors files with a format version and checksums, written and read piece by piece.

The safetensors library writes only from memory and verifies nothing, so the bytes are laid out
here. It reads these files. docs/file-format.md describes them.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import xxhash
from torch import Tensor

from knowmat.core.atomic import replacing
from knowmat.core.errors import StoreError

VERSION = 3

Layout = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]

_Specs = tuple[tuple[str, tuple[torch.dtype, tuple[int, ...]]], ...]

_CHUNK = 1 << 16
_OPENING = '{"__metadata__":'
_MAX_HEADER = 100_000_000  # The limit of safetensors itself.
_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


class Damaged(StoreError):
    """The file is cut or corrupt, so a resumed run may replace it. A newer format is neither."""


def check_version(version: int, path: Path) -> None:
    if version > VERSION:
        raise StoreError(
            f"{path} has format version {version}, and this knowmat reads up to version "
            f"{VERSION}. Upgrade knowmat to open it."
        )


def layout_of(tensors: Mapping[str, Tensor]) -> Layout:
    return {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}


def write(path: Path, kind: str, content: Any, layout: Layout, blocks: Iterable[Tensor]) -> None:
    """Write a file atomically, holding one block in memory at a time.

    Args:
        content: any JSON value.
        layout: the dtype and shape of each tensor, in the file's order.
        blocks: the same tensors in the same order, each whole or in blocks of rows.
    """
    _write(path, kind, content, *_entries(layout), blocks)


def write_stacks(
    path: Path, kind: str, content: Any, once: Mapping[str, Tensor], stacks: Mapping[str, Tensor]
) -> None:
    """As `write`: the tensors `once`, and then for each n every `stacks[name][n]`, as "n.name".

    The first stack and the last have entries of 8 bytes, so each n has the same padding.
    """
    each = layout_of({name: stack[0] for name, stack in stacks.items()})
    [count] = {len(stack) for stack in stacks.values()}
    columns, size = [], 0
    for stack in stacks.values():
        data = np.frombuffer(_bytes(stack.detach().cpu().contiguous()), np.uint8).reshape(count, -1)
        gap = -size % stack.element_size()
        columns += [np.zeros((count, gap), np.uint8), data]
        size += gap + data.shape[1]
    block = torch.from_numpy(np.concatenate(columns, 1)).view(torch.int64)
    entries = _numbered_entries(tuple(layout_of(once).items()), tuple(each.items()), count)
    _write(path, kind, content, *entries, [*once.values(), block])


def _write(
    path: Path, kind: str, content: Any, entries: str, size: int, blocks: Iterable[Tensor]
) -> None:
    written = json.dumps(content, check_circular=False)
    metadata = {"knowmat_format": str(VERSION), "kind": kind, "content": written}
    text = f"{_OPENING}{json.dumps(metadata, separators=(',', ':'))},{entries[1:]}".encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    with replacing(path) as file:
        file.write(header)
        writer = _HashingWriter(file)
        for block in blocks:
            writer.align(block.element_size())
            writer.write(_bytes(block.detach().cpu().contiguous()))
        writer.align(8)
        if writer.size != size:
            raise RuntimeError(f"{path}: {writer.size} bytes were written for a layout of {size}")
        table = np.array(list(writer.checksums.values()), "<u8").tobytes()
        file.write(table + xxhash.xxh3_64_intdigest(header + table).to_bytes(8, "little"))


class TensorFile:
    """A file whose header has been verified. Every later read verifies the bytes that it covers.

    It holds no descriptor, so any number can be open; a file replaced since fails its checksums.
    A `kind` of None admits any.
    """

    def __init__(self, path: Path, kind: str | None, remedy: str) -> None:
        self.path = path.absolute()
        self._remedy = remedy
        with self._open() as file:
            self.size = os.fstat(file.fileno()).st_size
            try:
                found = self._read_header(file)
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
                raise self._damaged("its header is unreadable, or not knowmat's") from None
        if kind not in (None, found):
            raise StoreError(f"{self.path} holds {found}, not {kind}. Check the path.")

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._entries[name]["shape"])

    def kinds(self, name: str) -> Mapping[int, int]:
        """For each n that has a tensor "n.name", a number that stands for its dtype and shape."""
        return self._entries.numbered(name)[0]

    def read(self, name: str, rows: range | None = None) -> Tensor:
        """A tensor, or a run of its rows."""
        entry = self._entries[name]
        dtype, shape, start = _DTYPES[entry["dtype"]], self.shape(name), entry["data_offsets"][0]
        if rows is not None:
            start += rows.start * math.prod(shape[1:]) * dtype.itemsize
            shape = (len(rows), *shape[1:])
        out = torch.empty(shape, dtype=dtype, device="cpu")
        target = _bytes(out)
        for at, chunk in self._chunks(start, start + len(target)):
            first, last = max(at, start), min(at + len(chunk), start + len(target))
            target[first - start : last - start] = chunk[first - at : last - at]
        return out

    def read_stacks(self, numbers: Sequence[int], names: Sequence[str]) -> list[Tensor]:
        """For each name, the tensors "n.name" of these n, which are of one kind, as one tensor."""
        spans = np.stack([self._entries.numbered(name)[1][list(numbers)] for name in names])
        start = int(spans.min()) // _CHUNK * _CHUNK
        chunks = self._chunks(start, int(spans.max()))
        data = np.frombuffer(b"".join(chunk for _, chunk in chunks), np.uint8)
        stacks = []
        for name, own in zip(names, spans - start, strict=True):
            entry = self._entries[f"{numbers[0]}.{name}"]
            found = np.lib.stride_tricks.sliding_window_view(data, own[0, 1] - own[0, 0])[own[:, 0]]
            stack = torch.from_numpy(np.ascontiguousarray(found).ravel())
            stacks.append(stack.view(_DTYPES[entry["dtype"]]).view(len(own), *entry["shape"]))
        return stacks

    def verify(self) -> None:
        """Read every byte."""
        for _ in self._chunks(0, self._data_size):
            pass

    def _read_header(self, file: BinaryIO) -> str:
        prefix = file.read(8)
        length = int.from_bytes(prefix, "little")
        if len(prefix) < 8:
            raise self._damaged("it is empty or cut short")
        if length > min(self.size - 8, _MAX_HEADER):
            raise self._damaged("it is cut short, or not knowmat's")
        header = file.read(length)
        metadata, self._entries = _parsed(header.decode())
        self.version = int(metadata["knowmat_format"])
        check_version(self.version, self.path)
        self._start = 8 + length
        self._data_size, end = self._entries["checksums"]["data_offsets"]
        if self.size != self._start + end:
            raise self._damaged(f"it has {self.size:,} bytes and should have {self._start + end:,}")
        if end - self._data_size != 8 * (math.ceil(self._data_size / _CHUNK) + 1):
            raise ValueError
        file.seek(self._start + self._data_size)
        table = file.read()
        self._checksums = np.frombuffer(table, "<u8")
        if xxhash.xxh3_64_intdigest(prefix + header + table[:-8]) != int(self._checksums[-1]):
            raise self._damaged("its header does not match its checksum")
        self.content = json.loads(metadata["content"])
        return metadata["kind"]

    def _chunks(self, start: int, stop: int) -> Iterator[tuple[int, memoryview]]:
        first = start // _CHUNK * _CHUNK
        with self._open() as file:
            file.seek(self._start + first)
            for at in range(first, stop, _CHUNK):
                chunk = file.read(min(_CHUNK, self._data_size - at))
                if xxhash.xxh3_64_intdigest(chunk) != int(self._checksums[at // _CHUNK]):
                    raise self._damaged(
                        f"the data from byte {self._start + at:,} does not match its checksum, "
                        "or the file has been replaced since it was opened"
                    )
                yield at, memoryview(chunk)

    def _open(self) -> BinaryIO:
        try:
            return open(self.path, "rb")
        except OSError as error:
            raise StoreError(f"Cannot read {self.path}: {error.strerror}. {self._remedy}") from None

    def _damaged(self, how: str) -> Damaged:
        return Damaged(f"{self.path} is damaged: {how}. {self._remedy}")


class _Entries(dict[str, Any]):
    """A header's entries for the tensors. Files may share them, so they are never changed."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__(entries)
        self._numbered: dict[str, tuple[dict[int, int], np.ndarray]] = {}

    def numbered(self, name: str) -> tuple[dict[int, int], np.ndarray]:
        """By n: the kind of the tensor "n.name", and where its data start and stop."""
        if name not in self._numbered:
            split = ((key.partition("."), entry) for key, entry in self.items())
            found = {int(n): entry for (n, _, own), entry in split if own == name and n.isdecimal()}
            spans = np.zeros((max(found, default=-1) + 1, 2), np.int64)
            kinds, known = {}, dict[Any, int]()
            for n, entry in found.items():
                spans[n] = entry["data_offsets"]
                kinds[n] = known.setdefault((entry["dtype"], *entry["shape"]), len(known))
            self._numbered[name] = kinds, spans
        return self._numbered[name]


class _HashingWriter:
    """Writes bytes, and hashes each `_CHUNK` of them."""

    def __init__(self, file: BinaryIO) -> None:
        self.size = 0
        self._file = file
        self._hash = xxhash.xxh3_64()
        self.checksums: dict[int, int] = {}  # By chunk. The last covers what it holds so far.

    def write(self, data: memoryview) -> None:
        self._file.write(data)
        while data:
            number, used = divmod(self.size, _CHUNK)
            part, data = data[: _CHUNK - used], data[_CHUNK - used :]
            if not used:
                self._hash.reset()
            self._hash.update(part)
            self.checksums[number] = self._hash.intdigest()
            self.size += len(part)

    def align(self, to: int) -> None:
        self.write(memoryview(bytes(-self.size % to)))


def _entries(layout: Layout) -> tuple[str, int]:
    """The header's entries for the tensors, as JSON, and the data's size before the checksums."""
    entries: dict[str, Any] = {}
    size = 0

    def add(name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        nonlocal size
        if gap := -size % dtype.itemsize:  # Safetensors allows no holes between tensors.
            add(f"padding.{size}", torch.uint8, (gap,))
        end = size + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (size, end)}
        size = end

    for name, (dtype, shape) in layout.items():
        add(name, dtype, shape)
    data_size = size + -size % 8
    add("checksums", torch.int64, (math.ceil(data_size / _CHUNK) + 1,))
    return json.dumps(entries, separators=(",", ":")), data_size


@lru_cache(maxsize=2)
def _numbered_entries(once: _Specs, each: _Specs, count: int) -> tuple[str, int]:
    return _entries(dict(once) | {f"{n}.{name}": spec for n in range(count) for name, spec in each})


def _parsed(header: str) -> tuple[Any, _Entries]:
    """The metadata, and the entries for the tensors."""
    if not header.startswith(_OPENING):
        entries = json.loads(header)
        return entries.pop("__metadata__"), _Entries(entries)
    metadata, end = json.JSONDecoder().raw_decode(header, len(_OPENING))
    return metadata, _parsed_entries(header[end + 1 :].rstrip())


@lru_cache(maxsize=4)
def _parsed_entries(text: str) -> _Entries:
    """Most of a store's bundles have the same ones, and they are most of the header."""
    return _Entries(json.loads("{" + text))


def _bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU."""
    if not tensor.numel():
        return memoryview(bytearray())
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
