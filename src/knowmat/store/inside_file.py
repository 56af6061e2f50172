"""What a file keeps of a model's inside: the maps at each depth, and the bias column by layer."""

import math
from collections.abc import Mapping
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.inside.heatmap import DepthMap, DepthMaps
from knowmat.inside.source import SavedInside
from knowmat.store.tensor_file import TensorFile

_HELD_CELLS = 1 << 20


def inside_size(matrix: KnowledgeMatrix) -> int:
    """The bytes of the maps in a file, from one row's. The biases are far smaller."""
    assert matrix.inside is not None
    maps = [m for own in matrix.inside.maps(torch.tensor([0])) for m in own.maps]
    return matrix.shape[0] * sum(m.cells.numel() + 1 for m in maps) * matrix.logits.element_size()


def packed(matrix: KnowledgeMatrix) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The matrix's inside as a field of the header, and tensors by name."""
    assert matrix.inside is not None
    inputs, biases = matrix.inside.maps(torch.arange(matrix.shape[0])), matrix.inside.biases()
    maps = [m for depths in inputs for m in depths.maps]
    records = [
        {
            "axes": depths.axes,
            "lengths": depths.lengths,
            "cuts": [{"name": m.name, "shape": m.cells.shape[1:]} for m in depths.maps],
            **({"from_baseline": True} if depths.from_baseline else {}),
        }
        for depths in inputs
    ]
    no_biases = matrix.logits.new_empty(matrix.shape[0], 0)
    return {"inputs": records, "biases": list(biases)}, {
        "inside.cells": torch.cat([m.cells.flatten(1) for m in maps], 1),
        "inside.unplaced": torch.stack([m.unplaced for m in maps], 1),
        "inside.centres": torch.cat([along for m in maps for along in m.centres]),
        "inside.readout": torch.cat([depths.readout for depths in inputs], 1),
        "inside.biases": torch.stack(list(biases.values()), 1) if biases else no_biases,
    }


def read_inside(file: TensorFile, prefix: str, record: Mapping[str, Any]) -> SavedInside:
    """Small maps are read now. Large ones wait until they are asked for."""
    inside = _FileInside(file, f"{prefix}inside.", record)
    if math.prod(file.shape(f"{prefix}inside.cells")) <= _HELD_CELLS:
        return SavedInside(inside.kept_maps, inside.kept_biases)
    return inside


class _FileInside(SavedInside):
    def __init__(self, file: TensorFile, prefix: str, record: Mapping[str, Any]) -> None:
        self._file, self._prefix, self._record = file, prefix, record

    @cached_property
    def kept_maps(self) -> list[DepthMaps]:  # type: ignore[override]
        inputs = self._record["inputs"]
        cuts = [cut for own in inputs for cut in own["cuts"]]
        sizes = [math.prod(cut["shape"]) for cut in cuts]
        cells = self._read("cells").split(sizes, 1)
        centres = iter(self._read("centres").split([n for cut in cuts for n in cut["shape"]]))
        maps = (
            DepthMap(
                name=cut["name"],
                centres=tuple(next(centres) for _ in cut["shape"]),
                cells=flat.unflatten(1, cut["shape"]),
                unplaced=unplaced,
            )
            for cut, flat, unplaced in zip(cuts, cells, self._read("unplaced").T, strict=True)
        )
        readouts = self._read("readout").split([len(own["axes"]) for own in inputs], 1)
        return [
            DepthMaps(
                axes=tuple(own["axes"]),
                lengths=tuple(own["lengths"]),
                maps=tuple(islice(maps, len(own["cuts"]))),
                readout=readout,
                from_baseline=own.get("from_baseline", False),
            )
            for own, readout in zip(inputs, readouts, strict=True)
        ]

    @cached_property
    def kept_biases(self) -> dict[str, Tensor]:  # type: ignore[override]
        return dict(zip(self._record["biases"], self._read("biases").T, strict=True))

    def _read(self, name: str) -> Tensor:
        return self._file.read(self._prefix + name)
