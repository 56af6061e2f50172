"""A quiver's biases, of which some are multiplied out only when they are read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

Factors = tuple[Tensor, Tensor]


@dataclass(frozen=True, eq=False)
class Biases(Mapping[int, Tensor]):
    """Each is a tensor, or two tensors a and b that stand for −a·b.

    The tangent of a product has such a bias, and its arrows hold a and b already.
    """

    stored: Mapping[int, Tensor | Factors]

    def __getitem__(self, vertex: int) -> Tensor:
        if isinstance(bias := self.stored[vertex], Tensor):
            return bias
        # The output is finite, so a product that is not only ever meets a zero.
        return (bias[0] * bias[1]).neg_().nan_to_num_(0.0, 0.0, 0.0)

    def __contains__(self, vertex: object) -> bool:
        return vertex in self.stored

    def __iter__(self) -> Iterator[int]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def written_out(biases: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
    """Those that have memory of their own."""
    if not isinstance(biases, Biases):
        return biases
    return {vertex: bias for vertex, bias in biases.stored.items() if isinstance(bias, Tensor)}
