"""Matrices as a `shap.Explanation`, in the layouts that SHAP's own explainers give."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from knowmat.api.columns import (
    check_alike,
    column_names,
    grouped_parts,
    in_order,
    input_rows,
    is_by_feature,
    shared_features,
)
from knowmat.api.groups import Groups
from knowmat.api.named_features import Features
from knowmat.api.stack import Matrix, Stack
from knowmat.core.errors import KnowmatError
from knowmat.core.given import main_parts
from knowmat.trace.layers import numbered


def shap_explanation(
    matrices: Iterable[Matrix], by: Groups | None, classes: Sequence[int] | None = None
) -> Any:
    """As `shap_of_stacks`. A single matrix has no first axis."""
    stacks = [Stack.of(matrix, place) for place, matrix in enumerate(matrices)]
    return shap_of_stacks(stacks, by, classes, is_batch=False)


def shap_of_stacks(
    stacks: Iterable[Stack], by: Groups | None, classes: Sequence[int] | None, is_batch: bool = True
) -> Any:
    """Values are (inputs, features, outputs), with no last axis for one output.

    Args:
        stacks: they are gone through twice, and not kept.
        classes: the outputs. By default the first matrix's.
        is_batch: whether a single matrix keeps the first axis.
    """
    shap = _shap()
    first = next(iter(stacks)).first
    classes = list(first.classes if classes is None else classes)
    if by is None:
        by = _usual_grouping(first)
    if isinstance(by, str) and by == "token" and _tokens(first) is not None:
        fields = _of_texts(stacks, classes)
    elif by is None:
        fields = _in_own_shape(first, stacks, classes)
    else:
        fields = _of_groups(first, stacks, classes, by)
    outputs = [first.about.outputs.name_of(index) or f"class {index}" for index in classes]
    fields["output_names"] = list(numbered(outputs)) if len(classes) > 1 else None
    if is_batch or len(fields["values"]) > 1:
        return shap.Explanation(**fields)
    if fields["values"][0].shape == (len(classes),) * 2 and "feature_names" in fields:
        # SHAP tells axes by their lengths, and would take these names for those of the outputs.
        own = np.array(fields["feature_names"], object).reshape(1, -1, 1)
        fields["feature_names"] = own.repeat(len(classes), 2)
    return shap.Explanation(**fields)[0]


def _shap() -> Any:
    try:
        import shap
    except ImportError:
        raise KnowmatError("to_shap needs shap. Run: pip install shap") from None
    return shap


def _usual_grouping(matrix: Matrix) -> Any:
    """None for an image, and for any other array whose entries have no names."""
    (part, *others), stored = main_parts(matrix.parts), matrix.about.columns.groups
    if _tokens(matrix) is not None:
        return "token"
    if stored is not None:
        return "column"
    is_array = part.ids is None and part.labels is None and (len(part.shape) > 2 or part.rate)
    return None if is_array and not others else "feature"


def _tokens(matrix: Matrix) -> list[str] | None:
    """Those of a text that is the only input."""
    (part, *others), columns = main_parts(matrix.parts), matrix.about.columns
    if others:
        return None
    if part.ids is not None and str(part.key).endswith("input_ids"):
        return list(part.labels or (f" {entry}" for entry in part.ids))
    fits = columns.tokens is not None and part.shape[:-1] == (1, len(columns.tokens))
    return list(columns.tokens or ()) if fits else None


def _of_groups(
    first: Matrix, stacks: Iterable[Stack], classes: list[int], by: Groups
) -> dict[str, Any]:
    fields = {}
    stored = first.about.columns.groups
    if is_by_feature(by):
        by, inputs = shared_features(by, stacks)
        if stored is None:  # Stored sums keep no input.
            fields = _data(by, inputs)
        elif len(by.names) == inputs.shape[1]:
            by = replace(by, names=tuple(column_names(first.parts, stored.by)))
    fields["feature_names"] = grouped_parts(by, first)[1]
    sums = []
    for stack in stacks:
        check_alike(first.parts, stack.first.parts)
        sums.append((stack.places, _array(stack.rows(classes, by))))
    return fields | _values(in_order(sums))


def _data(features: Features, inputs: np.ndarray) -> dict[str, Any]:
    """SHAP colours by `data`, which must be numbers, and writes `display_data`."""
    data = features.values(inputs)
    shown = data.astype(object)
    for number, categories in enumerate(features.categories):
        if categories:
            shown[:, number] = np.array(categories, object)[data[:, number].astype(int)]
    return {"data": data, "display_data": shown}


def _in_own_shape(first: Matrix, stacks: Iterable[Stack], classes: list[int]) -> dict[str, Any]:
    """An image has its channels last, and its pixels as they were before normalisation."""
    rows, inputs = [], []
    for stack in stacks:
        check_alike(first.parts, stack.first.parts)
        rows.append((stack.places, _array(stack.rows(classes))))
        inputs.append((stack.places, input_rows(stack.first.parts, stack.inputs)))
    own, fields = tuple(first.input.shape), _values(in_order(rows))
    shape = len(fields["values"]), *(own[1:] if own[0] == 1 else own)
    data = in_order(inputs).reshape(shape)
    values = fields["values"].reshape(*shape, *fields["values"].shape[2:])
    if len(shape) == 4 and shape[1] <= 4:
        values, data = np.moveaxis(values, 1, 3), np.moveaxis(data, 1, 3)
        steps = first.about.columns.preprocessing
        if steps and len(steps["mean"]) in (1, shape[1]):
            data = data * steps["std"] + steps["mean"]
    return fields | {"values": values, "data": data}


def _of_texts(stacks: Iterable[Stack], classes: list[int]) -> dict[str, Any]:
    """Texts differ in length, so each has arrays of its own."""
    found = {
        place: (_values(rows[None]), _tokens(stack.first) or [])
        for stack in stacks
        for place, rows in zip(stack.places, _array(stack.rows(classes, "token")), strict=True)
    }
    each, tokens = map(list, zip(*(found[place] for place in sorted(found)), strict=True))
    values = np.empty(len(each), object)
    for number, own in enumerate(each):
        values[number] = own["values"][0]
    return {
        "values": values,
        "base_values": np.concatenate([own["base_values"] for own in each]),
        "data": tuple(np.array(own, object) for own in tokens),
        "feature_names": tokens,
    }


def _values(rows: np.ndarray) -> dict[str, Any]:
    """From (inputs, outputs, columns + 1)."""
    table = rows.swapaxes(1, 2)
    table = table[..., 0] if table.shape[2] == 1 else table
    return {"values": table[:, :-1], "base_values": table[:, -1]}


def _array(rows: Tensor) -> np.ndarray:
    return rows.cpu().double().numpy()
