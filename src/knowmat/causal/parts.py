"""The names of a model's parts: a layer, or "NAME[6]" for one of its heads or units."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.core.errors import InvalidInput
from knowmat.quiver import Adjoint, Conv, Edge, Gather, MatMul, Quiver
from knowmat.quiver.moves import moved_labels
from knowmat.trace.layers import Site, form_of_name

_INDEXED = re.compile(r"(.*)\[(.*)\]")


@dataclass(frozen=True)
class PartName:
    """`layer` may have wildcards.

    Attributes:
        is_indexed: it names heads or units, and not the layer as a whole.
        index: which of them. None for all.
    """

    text: str
    layer: str
    is_indexed: bool = False
    index: int | None = None

    @staticmethod
    def of(text: str) -> "PartName":
        form_of_name(text)
        if (found := _INDEXED.fullmatch(text)) is None:
            return PartName(text, text)
        layer, index = found[1], found[2].strip()
        if index != "*" and not index.isdecimal():
            raise InvalidInput(
                f"{text!r} names no head or unit. Write one number from 0, as in '{layer}[6]', or "
                f"'{layer}[*]' for all."
            )
        return PartName(text, layer, True, None if index == "*" else int(index))

    def matches(self, name: str) -> bool:
        """The outermost module has no name for a wildcard to match."""
        is_named = name == self.layer or name[:1] not in ("", ":")
        return is_named and form_of_name(self.layer).fullmatch(name) is not None

    def among(self, count: int, name: str, kind: str) -> range:
        """Those that it names of the `count` heads or units of `name`."""
        if self.index is None:
            return range(count)
        if self.index >= count:
            raise InvalidInput(
                f"There is no {name}[{self.index}]: it has {count} {kind}, from 0 to {count - 1}."
            )
        return range(self.index, self.index + 1)


def indexed_by(
    part: PartName, attentions: Collection[str], layers: Iterable[str]
) -> tuple[list[str], list[str]]:
    """The attentions whose heads a part names, or else the layers whose units it does."""
    if heads := list(filter(part.matches, attentions)):
        return heads, []
    for name in (units := list(filter(part.matches, layers))):
        inside = [attention for attention in attentions if attention.startswith(f"{name}.")]
        if inside and "att" in name.rpartition(".")[2].lower():  # The user means a head.
            raise InvalidInput(
                f"The heads inside {name!r} belong to {inside[0]!r}, as in '{inside[0]}[0]'. For "
                "the units of its output, name its last layer."
            )
    return [], units


def unit_axis(quiver: Quiver, site: Site, name: str) -> int:
    """The axis of a layer's channels or neurons: that which the last weights before it wrote."""
    last = len(site.shape) - 1
    if last < 2:
        return last
    if (edge := _last_weights(quiver, site.vertex or 0)) is None:
        return last if last == 2 else 1
    assert isinstance(edge.arrow, Conv | MatMul)
    is_conv, shape = isinstance(edge.arrow, Conv), edge.arrow.target
    own = 1 if isinstance(edge.arrow, Conv) else len(shape) - 1 - edge.arrow.left
    numbers = torch.arange(1.0, shape[own] + 1, device=edge.arrow.weight.device)
    numbers = numbers.view(-1, *(1,) * (len(shape) - own - 1)).expand(1, *shape)
    if (labels := _carried(quiver, edge.target, numbers, site.vertex or 0)) is not None:
        labels = site.taken_from(labels)[0]
        axes = [axis for axis in range(last + 1) if (labels.diff(dim=axis).abs() > 0.5).any()]
        if len(axes) == 1:
            return axes[0]
    fitting = [axis for axis in (1, last) if site.shape[axis] == shape[own]]
    if len(fitting) > 1:
        raise InvalidInput(
            f"{name!r} has shape {site.shape}, and it is not clear which axis holds its units. "
            "Name the weight layer before it, or in intervene use where=."
        )
    return fitting[0] if fitting else 1 if is_conv else last


def _last_weights(quiver: Quiver, vertex: int) -> Edge | None:
    while edges := quiver.incoming[vertex]:
        edge = max(edges, key=lambda edge: edge.source)
        vertex, arrow = edge.source, edge.arrow
        if isinstance(arrow, Conv) or (isinstance(arrow, MatMul) and arrow.weight.ndim == 2):
            return edge
    return None


def _carried(quiver: Quiver, start: int, labels: Tensor, end: int) -> Tensor | None:
    """A stack of labels at `end`, by a way that only moves units, or pools those of one label."""
    held = {start: labels}
    for edge in quiver.edges:
        if edge.source not in held or edge.target in held or edge.target > end:
            continue
        own, arrow = held[edge.source], edge.arrow
        if (moved := moved_labels(arrow, own)) is None and isinstance(arrow, Adjoint | Gather):
            moved = (arrow.push(own) / arrow.push(torch.ones_like(own))).nan_to_num_()
        if moved is not None and moved.max() == labels.max():
            held[edge.target] = moved
    return held.get(end)
