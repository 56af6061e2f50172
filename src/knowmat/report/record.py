"""`Explanation`: the numbers that figures, tables and pages draw. Reading it computes nothing."""

from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.given import Key
from knowmat.inside.heatmap import DepthMaps
from knowmat.inside.ranking import Ranking


@dataclass(frozen=True, eq=False)
class Explanation:
    """One output, or one less another, with other outputs that a reader may turn to.

    Attributes:
        matrix: these outputs' rows, in memory, with the input and all names. The target is first.
        maps: for each input. Like `biases`, empty for a matrix that was saved without its inside.
        ranking: missing for any saved matrix, and for a model with no named layer.
        top_class: the largest output that the matrix had a row for.
        asked_rule: the rule that was asked for, where it misleads and the chord rule is drawn.
    """

    matrix: KnowledgeMatrix
    against: int | None
    maps: dict[Key | None, DepthMaps]
    biases: dict[str, Tensor]
    ranking: Ranking | None
    top_class: int
    asked_rule: str | None = None

    @property
    def classes(self) -> tuple[int, ...]:
        """The output of each row of `matrix`, `maps`, `biases` and `ranking`."""
        return self.matrix.classes

    @property
    def target(self) -> int:
        return self.classes[0]

    @property
    def answer(self) -> str | None:
        """Set where the classes are the tokens or words of an answer, which stand side by side."""
        return self.matrix.about.readout.answer

    def explained(self, rows: Tensor) -> Tensor:
        """From (C, ...), the target's row less that of `against`."""
        return rows[0] if self.against is None else rows[0] - rows[self.classes.index(self.against)]

    def explained_maps(self) -> dict[Key | None, DepthMaps]:
        """The same of each input's `maps`, as maps of one row."""
        own = {key: maps.rows(torch.tensor([0])) for key, maps in self.maps.items()}
        if self.against is None:
            return own
        other = torch.tensor([self.classes.index(self.against)])
        return {key: maps.less(self.maps[key].rows(other)) for key, maps in own.items()}
