"""A bundle of small matrices, written all at once. `write_matrices` would give the same file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from knowmat.api.batch_matrices import BatchMatrices
from knowmat.store import tensor_file
from knowmat.store.matrix_file import KIND, content_of


def write_batch(
    path: Path,
    batch: BatchMatrices,
    part: slice,
    provenances: Sequence[Mapping[str, Any]],
    notes: Mapping[str, Any],
) -> None:
    """Write the matrices `part` of a batch whose samples have one baseline, or none."""
    done, once = batch.done, {}
    named = {}
    if batch.starts is not None:
        [once["0.baseline"]] = batch.starts
        named = {"baseline": "0.baseline"}
    records = [{"rule": batch.rule, "not_germ": why, **named} for why in done.not_germ[part]]
    stacks = {
        "classes": done.classes[part],
        "logits": done.logits[part],
        "bias": done.matrices[part, :, -1],
        "input": batch.inputs[part, None],
        "body": done.matrices[part, :, :-1],
        "residual": done.residuals[part].cpu().double(),
    }
    tensor_file.write_stacks(path, KIND, content_of(records, provenances, notes), once, stacks)
