"""Knowledge matrices in files: one to a file from `save`, and one or many in a store's files."""

import json
import math
import os
import shutil
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.about import MANIFEST_NAME, __version__
from knowmat.core.atomic import remove_abandoned
from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.core.memory import readable
from knowmat.core.records import About
from knowmat.store import tensor_file
from knowmat.store.file_slope import FileSlope
from knowmat.store.format_1 import rule_in
from knowmat.store.inside_file import inside_size, packed, read_inside
from knowmat.store.tensor_file import Layout, TensorFile

KIND = "knowledge matrices"

_VERIFIED_AT_ONCE = 1 << 25
_HALF_ERROR = 1e-3  # Twice float16's rounding error, so only underflow can exceed it.


def save(matrix: KnowledgeMatrix, path: str | os.PathLike[str], inside: bool = False) -> None:
    """Write one matrix to `path`, atomically, holding one block of rows in memory at a time."""
    path = Path(path).expanduser()
    if inside and matrix.inside is None:
        raise InvalidInput(
            "inside=True looks inside the model, and this matrix has none and was saved without "
            "its inside. Make it again with knowmat.matrix, or leave inside=True out."
        )
    size = stored_size(matrix) + (inside_size(matrix) if inside else 0)
    free = free_disk(path.parent)
    if size > free:
        raise TooLarge(
            f"{path} would take {readable(size)}, and {readable(free)} of disk is free. Choose "
            "rows with classes=[...] or classes='top5', or keep only M.grouped(...)."
        )
    remove_abandoned(path.parent)
    write_matrices(path, [matrix], inside=inside)


def load(path: str | os.PathLike[str]) -> KnowledgeMatrix:
    """`knowmat.load`, for a matrix."""
    path = Path(path).expanduser()
    if (path / MANIFEST_NAME).is_file():
        raise InvalidInput(f"{path} is a folder of results. Open it with knowmat.open_store.")
    if path.name == MANIFEST_NAME:
        raise InvalidInput(f"{path} only lists a store's settings. Give the folder that it is in.")
    file = TensorFile(path, KIND, "Give a file that M.save wrote, or save the matrix again.")
    if (count := len(file.content["matrices"])) != 1:
        raise InvalidInput(
            f"{path} is a bundle of {count} matrices. Open the folder that `compute` wrote with "
            "knowmat.open_store, and choose one by name."
        )
    if file.size <= _VERIFIED_AT_ONCE:
        file.verify()
    return read_matrix(file, 0)


def read_matrix(file: TensorFile, number: int) -> KnowledgeMatrix:
    record = file.content["matrices"][number]
    x, logits, bias, classes = (
        file.read(f"{number}.{name}") for name in ("input", "logits", "bias", "classes")
    )
    provenance = json.loads(json.dumps(provenance_of(file, number)))
    if f"{number}.scale" in file:
        provenance["half"] = True
    slope = FileSlope(file, f"{number}.", bias.dtype)
    inside = read_inside(file, f"{number}.", record["inside"]) if "inside" in record else None
    rule, not_germ = rule_in(file.version, record["rule"]), record["not_germ"]
    baseline = file.read(record["baseline"]) if "baseline" in record else None
    about = About.of(provenance)
    return KnowledgeMatrix(
        slope, x, logits, bias, classes.tolist(), rule, not_germ, about, inside, baseline
    )


def provenance_of(file: TensorFile, number: int) -> dict[str, Any]:
    return file.content["provenance"] | file.content["matrices"][number]["provenance"]


def write_matrices(
    path: Path,
    matrices: Sequence[KnowledgeMatrix],
    *,
    half: bool = False,
    inside: bool = False,
    notes: Mapping[str, Any] | None = None,
) -> None:
    """Write matrices to one file. `notes` are further JSON fields for its header."""
    provenances = [_provenance(matrix) for matrix in matrices]
    records: list[dict[str, Any]] = []
    blocks: list[Iterable[Tensor]] = []
    layout: dict[str, Any] = {}
    baseline: tuple[str, Tensor] | None = None  # The last one written, and its name.
    for number, matrix in enumerate(matrices):
        records.append({"rule": matrix.rule, "not_germ": matrix.not_germ})
        if matrix.baseline is not None:
            if baseline is None or not is_same(baseline[1], matrix.baseline):
                baseline = f"{number}.baseline", matrix.baseline
                layout |= tensor_file.layout_of(dict([baseline]))
                blocks.append([matrix.baseline])
            records[-1]["baseline"] = baseline[0]
        head = _useful_head(matrix)
        layout |= {f"{number}.{name}": spec for name, spec in _layout(matrix, head, half).items()}
        blocks.append(_blocks(matrix, head, half))
        if inside:
            records[-1]["inside"], tensors = packed(matrix)
            layout |= tensor_file.layout_of({f"{number}.{name}": t for name, t in tensors.items()})
            blocks.append(tensors.values())
    content = content_of(records, provenances, notes or {})
    tensor_file.write(path, KIND, content, layout, chain.from_iterable(blocks))


def content_of(
    records: Sequence[Mapping[str, Any]],
    provenances: Sequence[Mapping[str, Any]],
    notes: Mapping[str, Any],
) -> dict[str, Any]:
    """A file's `content`, where what all the provenances have in common stands once."""
    missing = object()
    shared = {
        key: value
        for key, value in provenances[0].items()
        if [other.get(key, missing) for other in provenances].count(value) == len(provenances)
    }
    matrices = [
        {**record, "provenance": {key: own[key] for key in own if key not in shared}}
        for record, own in zip(records, provenances, strict=True)
    ]
    writer = {"knowmat": __version__, "torch": str(torch.__version__)}
    return {"writer": writer, "provenance": shared, "matrices": matrices, **notes}


def stored_size(matrix: KnowledgeMatrix, half: bool = False, factored: bool = True) -> int:
    """The bytes of the matrix's tensors in a file. Computes no row."""
    layout = _layout(matrix, _useful_head(matrix) if factored else None, half)
    own = sum(math.prod(shape) * dtype.itemsize for dtype, shape in layout.values())
    return own + baseline_size(matrix)


def baseline_size(matrix: KnowledgeMatrix) -> int:
    """The bytes of its baseline, which neighbours in a file share if theirs are the same."""
    return 0 if matrix.baseline is None else matrix.baseline.nbytes


def is_same(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether both are baselines, and one can stand for the other."""
    if a is None or b is None:
        return False
    return a is b or ((a.dtype, a.device) == (b.dtype, b.device) and a.equal(b))


def free_disk(folder: Path) -> int:
    """Bytes free on the disk where `folder` is, or would be made."""
    folder = folder.absolute()
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if os.path.exists(p))).free


def _provenance(matrix: KnowledgeMatrix) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(matrix.about.provenance()))
    except (TypeError, ValueError) as error:
        raise InvalidInput(
            f"M.provenance is saved as JSON, and cannot be ({error}). Convert tensors with "
            ".tolist() and paths with str()."
        ) from None


def _useful_head(matrix: KnowledgeMatrix) -> Tensor | None:
    """The left factor, if the two factors are smaller than their product."""
    head, (rows, columns) = matrix.slope.head(), matrix.shape
    smaller = head is not None and head.shape[1] * (rows + columns - 1) < rows * (columns - 1)
    return head if smaller else None


def _layout(matrix: KnowledgeMatrix, head: Tensor | None, half: bool) -> Layout:
    """In the order of `_blocks`. What is known only once the rows are computed comes after them."""
    (rows, columns), dtype = matrix.shape, matrix.logits.dtype
    inner = rows if head is None else head.shape[1]
    return {
        # The bias column is laid out as the logits are, and asking for it may cost a pass.
        **tensor_file.layout_of(_small_tensors(matrix, head, matrix.logits)),
        "body": (torch.float16 if half else dtype, (inner, columns - 1)),
        **({"scale": (dtype, (inner,))} if half else {}),
        "residual": (torch.float64, ()),
    }


def _small_tensors(matrix: KnowledgeMatrix, head: Tensor | None, bias: Tensor) -> dict[str, Tensor]:
    classes = torch.tensor(matrix.classes, dtype=torch.int64)
    own = {"classes": classes, "logits": matrix.logits, "bias": bias, "input": matrix.input}
    return own if head is None else own | {"head": head}


def _blocks(matrix: KnowledgeMatrix, head: Tensor | None, half: bool) -> Iterator[Tensor]:
    yield from _small_tensors(matrix, head, matrix.bias).values()
    body = matrix.slope.body()
    if head is None and matrix.slope.head() is not None:
        body = (block[:, :-1] for block in matrix.blocks(effective=True))
    rounding = None
    if half:
        rounding = yield from _halved(matrix, head, body)
    else:
        yield from body
    seen = [value for value in (matrix.residual, rounding) if value is not None]
    yield torch.tensor(max(seen, default=math.nan), dtype=torch.float64)


def _halved(
    matrix: KnowledgeMatrix, head: Tensor | None, body: Iterator[Tensor]
) -> Generator[Tensor, None, float]:
    """Yield the body in float16, then each row's scale. Return the residual of what was stored.

    A power of two puts each row's largest entry just under 2¹⁵, so nothing overflows, and entries
    down to 2⁻²⁸ of it keep all 11 bits.
    """
    x = matrix.x.cpu().double()
    scales, sums = [torch.empty(0, dtype=matrix.logits.dtype)], [x.new_empty(0)]
    for part in (part.cpu() for block in body for part in block.split(16) if len(part)):
        exponent = torch.frexp(part.abs().amax(1)).exponent
        scale = torch.exp2(exponent.double() - 15).clamp_(min=torch.finfo(part.dtype).tiny)
        stored = (part / scale[:, None].to(part.dtype)).half()
        exact, rounded = part * x, stored * x * scale[:, None]
        sums.append(rounded.sum(1))
        if (rounded.sub_(exact).norm(dim=1) > _HALF_ERROR * exact.norm(dim=1)).any():
            raise InvalidInput(
                "Half precision would lose entries of this matrix: the input's coordinates "
                "differ too much in scale. Store it in full precision, or standardise the input."
            )
        scales.append(scale.to(part.dtype))
        yield stored
    yield torch.cat(scales)
    total = torch.cat(sums) if head is None else head.cpu().double() @ torch.cat(sums)
    logits = matrix.logits.cpu().double()
    error = (total + matrix.bias.cpu() - logits).abs().max()
    return float(error / (logits.abs().max() or 1.0))
