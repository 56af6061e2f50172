"""`Inside`: what a matrix can tell of the inside of its model, whether traced or saved."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from knowmat.contract.traced import Traced
from knowmat.core.given import Part
from knowmat.inside.depth import map_readers
from knowmat.inside.heatmap import DepthMaps
from knowmat.inside.layers import BiasReader, SlopeReader
from knowmat.inside.mean import averaged
from knowmat.inside.ranking import Ranking, ranker_for
from knowmat.inside.sweep import all_rows, sweep


@dataclass(frozen=True, eq=False)
class Overview:
    """All that is shown of the inside, for some rows.

    Attributes:
        maps: for each input that has a heat map.
        ranking, slopes: the heads or channels, and the rows of J. Only a sweep gives these.
    """

    maps: Sequence[DepthMaps]
    biases: dict[str, Tensor]
    ranking: Ranking | None = None
    slopes: Tensor | None = None


class Inside(Protocol):
    """Each method takes or gives rows in the order of the matrix's own."""

    @property
    def traced(self) -> Traced | None:
        """The recorded pass. Files do not keep it."""

    def maps(self, index: Tensor) -> Sequence[DepthMaps]:
        """For each input that has a heat map."""

    def biases(self) -> dict[str, Tensor]:
        """The bias column, by the layer that adds it."""

    def overview(self, index: Tensor, is_fresh: bool = False) -> Overview:
        """From one sweep at most. `is_fresh` is as in `Traced.computing`."""


@dataclass(frozen=True, eq=False)
class TracedInside:
    """An `Inside` that is computed on demand.

    Attributes:
        parts: the model's inputs.
        background: gives a recording for each baseline, `traced` first. Results are their means.
    """

    traced: Traced
    parts: Sequence[Part]
    background: Callable[[], Iterator[Traced]] | None = None

    def recordings(self) -> Iterator[Traced]:
        return iter([self.traced]) if self.background is None else self.background()

    def read(self, kind: Callable[..., Any], *options: Any) -> dict[str, Tensor]:
        """What a reader of this kind finds in a sweep of every row."""

        def found(traced: Traced) -> dict[str, Tensor]:
            with traced.computing():
                reader = kind(traced, len(traced.classes), *options)
                if reader.found:
                    sweep(traced, all_rows(traced), reader)
            return reader.found

        return averaged(map(found, self.recordings()))

    def maps(self, index: Tensor) -> list[DepthMaps]:
        def found(traced: Traced) -> list[DepthMaps]:
            with traced.computing():
                readers = map_readers(traced, len(index), self.parts)
                sweep(traced, index, *readers)
                return [reader.maps(index) for reader in readers]

        return averaged(map(found, self.recordings()))

    def biases(self) -> dict[str, Tensor]:
        return self.read(BiasReader)

    def overview(self, index: Tensor, is_fresh: bool = False) -> Overview:
        def found(traced: Traced) -> Overview:
            with traced.computing(is_fresh):
                maps = map_readers(traced, len(index), self.parts)
                biases, slopes = BiasReader(traced, len(index)), SlopeReader(traced, len(index))
                ranker = ranker_for(traced, len(index), maps[0])
                sweep(traced, index, *maps, biases, slopes, ranker.reader)
                rows = slopes.found if self.background is None else slopes.found * traced.check.x
                return Overview([m.maps(index) for m in maps], biases.found, ranker.ranking(), rows)

        return averaged(map(found, self.recordings()))


class SavedInside:
    """An `Inside` of a matrix with no model: what was kept for each of its rows."""

    traced = None

    def __init__(self, maps: Sequence[DepthMaps], biases: dict[str, Tensor]) -> None:
        self.kept_maps, self.kept_biases = maps, biases

    def maps(self, index: Tensor) -> list[DepthMaps]:
        return [maps.rows(index) for maps in self.kept_maps]

    def biases(self) -> dict[str, Tensor]:
        return {name: shares.clone() for name, shares in self.kept_biases.items()}

    def overview(self, index: Tensor, is_fresh: bool = False) -> Overview:
        biases = {name: shares[index] for name, shares in self.kept_biases.items()}
        return Overview(self.maps(index), biases)
