"""The inputs of a batch, read and prepared with little work for each."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat.core.attempts import Failure, attempt
from knowmat.core.hashing import digest_array
from knowmat.core.memory import without_collections
from knowmat.core.records import About
from knowmat.core.sample import Label, Sample
from knowmat.models import LoadedModel, Prepared
from knowmat.store.index import Item


@dataclass(frozen=True, eq=False)
class Members:
    """Prepared inputs that differ only in their numbers, names and labels.

    Attributes:
        x: (N, ...).
        shared: what is known of each, apart from its name and label.
    """

    items: list[Item]
    labels: list[Label | None]
    x: Tensor
    shared: About

    @staticmethod
    def of(item: Item, sample: Prepared) -> "Members":
        return Members([item], [sample.about.origin.label], sample.x, _unnamed(sample.about))

    @staticmethod
    def joined(parts: Iterable["Members"]) -> list["Members"]:
        """As few as can hold them all. They have one shape."""
        kinds: list[list[Members]] = []
        for part in parts:
            if alike := next((kind for kind in kinds if kind[0].shared == part.shared), None):
                alike.append(part)
            else:
                kinds.append([part])
        return [
            Members(
                [item for part in kind for item in part.items],
                [label for part in kind for label in part.labels],
                torch.cat([part.x for part in kind]),
                kind[0].shared,
            )
            for kind in kinds
        ]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, part: slice) -> "Members":
        return Members(self.items[part], self.labels[part], self.x[part], self.shared)

    def about(self, number: int) -> About:
        name, label = self.items[number].name, self.labels[number]
        return replace(self.shared, origin=replace(self.shared.origin, name=name, label=label))

    def prepared(self, number: int) -> Prepared:
        return Prepared(self.x[number][None].clone(), self.about(number))

    def provenances(self, abouts: Sequence[About]) -> list[dict[str, Any]]:
        """That of `abouts[n] | about(n)`, for each n. Many of `abouts` are one object."""
        distinct = {id(about): about for about in abouts}
        unnamed = {key: (about | self.shared).provenance() for key, about in distinct.items()}
        return [
            {**unnamed[id(about)], "name": item.name, **({} if label is None else {"label": label})}
            for about, item, label in zip(abouts, self.items, self.labels, strict=True)
        ]


@without_collections()
def plain_members(
    model: LoadedModel, samples: Mapping[int, Sample], shape: torch.Size
) -> list[Members]:
    """Those that are finite `Numbers`, and that the model takes as they are, in this shape.

    Any other is left for `LoadedModel.prepare`, which also says what is wrong with it.
    """
    kinds: dict[Any, dict[int, np.ndarray]] = defaultdict(dict)
    own = tuple(shape[1:])
    for position, sample in samples.items():
        if (numbers := sample.numbers()) is not None and numbers.shape == own:
            kinds[numbers.dtype, id(sample.columns)][position] = numbers
    found = []
    for rows in kinds.values():
        stack = np.array(list(rows.values()))
        is_finite = np.isfinite(stack).reshape(len(stack), -1).all(1)
        positions = np.array(list(rows))[is_finite].tolist()
        if not positions:
            continue
        first = attempt(model.prepare, samples[positions[0]], True)
        if isinstance(first, Failure) or first.arguments is not None:
            continue
        items = [Item(samples[at].name, at, digest_array(rows[at])) for at in positions]
        x = model.to_device(torch.from_numpy(stack[is_finite]))
        labels = [samples[at].label for at in positions]
        found.append(Members(items, labels, x, _unnamed(first.about)))
    return found


def _unnamed(about: About) -> About:
    return replace(about, origin=replace(about.origin, name=None, label=None))
