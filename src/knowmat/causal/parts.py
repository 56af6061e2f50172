"""The names of a model's parts: a layer, or "NAME[6]" for one of its heads or units."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from knowmat.core.errors import InvalidInput
from knowmat.quiver import Conv, MatMul, Quiver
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


def refuse_units_for_heads(name: str, attentions: Collection[str]) -> None:
    """Who indexes the module around an attention means a head, and would get a unit."""
    inside = [attention for attention in attentions if attention.startswith(f"{name}.")]
    if inside and "att" in name.rpartition(".")[2].lower():
        raise InvalidInput(
            f"The heads inside {name!r} belong to {inside[0]!r}, as in '{inside[0]}[0]'. For the "
            "units of its output, name its last layer."
        )


def unit_axis(quiver: Quiver, site: Site) -> int:
    """The axis of a layer's channels or neurons: that which the last weights before it wrote."""
    if len(site.shape) < 3:
        return len(site.shape) - 1
    vertex, last = site.vertex or 0, len(site.shape) - 1
    while edges := quiver.incoming[vertex]:
        edge = max(edges, key=lambda edge: edge.source)
        vertex, arrow = edge.source, edge.arrow
        if isinstance(arrow, Conv):
            count, axes = arrow.target[1], (1, last)
        elif isinstance(arrow, MatMul) and arrow.weight.ndim == 2:
            count, axes = arrow.target[-2 if arrow.left else -1], (last, 1)
        else:
            continue
        return next((axis for axis in axes if site.shape[axis] == count), axes[0])
    return last if len(site.shape) == 3 else 1
