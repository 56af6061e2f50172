"""The images of the detection study: reading them, and keeping their roles apart."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat.analysis.detector_data import digests
from knowmat.core.errors import InvalidInput, KnowmatError, TooLarge
from knowmat.core.memory import free_memory, readable
from knowmat.core.sample import Sample, class_index
from knowmat.models import LoadedModel
from knowmat.models.pixels import require_eval
from knowmat.studies._models import logits
from knowmat.studies._study import Study

POOLED = -1
"""The one class of all fitted images, where their own classes are too small."""

_PER_CLASS = 500


@dataclass(frozen=True)
class Images:
    names: list[str]
    x: Tensor
    labels: Tensor

    def take(self, index: Sequence[int]) -> "Images":
        index = list(index)
        return Images([self.names[i] for i in index], self.x[index], self.labels[index])


def read_images(
    study: Study, model: LoadedModel, samples: Sequence[Sample], need_labels: bool
) -> Images:
    """The samples as the model takes them. One with no label gets the model's prediction."""
    names: list[str] = []
    rows: list[Tensor] = []
    labels: list[Any] = []
    for sample in samples:
        try:
            prepared = model.prepare(sample)
        except KnowmatError as error:
            study.failed[f"read: {sample.name}"] = str(error)
            continue
        x, label = prepared.x, class_index(prepared.about.origin.label)
        if need_labels and (label is None or x.shape[1:] != (3, 32, 32)):
            raise InvalidInput(
                f"Training needs labelled images, and {sample.name} is not one. Use an .npz with "
                "images and labels, or folders named 0, 1, 2, ...; or give a trained model."
            )
        if rows and x.shape != rows[0].shape:
            raise InvalidInput(f"{sample.name} and {names[0]} differ in shape. Pass --size.")
        if not rows:
            require_memory(2 * len(samples) * x.nbytes, f"{len(samples):,} inputs", "Give fewer.")
            require_eval(model.module, x)
        names.append(sample.name)
        rows.append(x.cpu())
        labels.append(int(logits_on_cpu(model, x).argmax()) if label is None else label)
    if not rows:
        raise InvalidInput(f"None of these inputs can be read. {study.failed.popitem()[1]}")
    return Images(names, torch.cat(rows), torch.tensor(labels))


def unseen(images: Images, others: Sequence[Images], if_none: str) -> Images:
    """`images` less those that repeat each other or one of `others`."""
    seen, kept = {digest for other in others for digest in digests(other.x)}, []
    for i, digest in enumerate(digests(images.x)):
        if digest not in seen:
            seen.add(digest)
            kept.append(i)
    if not kept:
        raise InvalidInput(if_none)
    return images.take(kept)


def for_fitting(clean: Images, seed: int) -> Images:
    """Up to 500 images of each class that has 3. If most are in smaller classes, all are pooled."""
    sizes = Counter(clean.labels.tolist())
    if sum(size for size in sizes.values() if size >= 3) < len(clean.x) / 2:
        clean = replace(clean, labels=torch.full_like(clean.labels, POOLED))
    labels = clean.labels.tolist()
    sizes, taken, kept = Counter(labels), Counter[int](), []
    for i in np.random.default_rng(seed).permutation(len(labels)).tolist():
        taken[labels[i]] += 1
        if taken[labels[i]] <= _PER_CLASS and sizes[labels[i]] >= 3:
            kept.append(i)
    if len(kept) <= 10:
        raise InvalidInput(
            f"Only {len(kept)} training images are in classes of 3 or more, and the detectors "
            "need more than 10. Give more with --train."
        )
    return clean.take(sorted(kept))


def require_memory(size: int, what: str, way_out: str) -> None:
    if size > (free := free_memory(torch.device("cpu"))):
        raise TooLarge(f"{what} need {readable(size)}, and {readable(free)} is free. {way_out}")


def logits_on_cpu(model: LoadedModel, x: Tensor) -> Tensor:
    return torch.cat([logits(model.module, model.to_device(part)).cpu() for part in x.split(64)])
