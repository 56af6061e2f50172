"""`Summary`: what each feature adds over many rows of a table, as text and as JSON values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from knowmat.api.named_features import Features
from knowmat.core.text import visible
from knowmat.report.names import shortened
from knowmat.report.record import Output, aligned
from knowmat.report.terminal import table

_MAX_LINES = 40
_FROM_ZERO = (
    "These numbers are measured from zero, so a feature that is 0 gets nothing, and one that is "
    "far from 0 seems large. To measure from typical rows, compute again with --baseline TABLE."
)


@dataclass(frozen=True, eq=False)
class Swarm:
    """The contributions to one output.

    Attributes:
        output: gives its name, and what it is measured from.
        rows: which of the summary's rows have that output.
        contributions: (rows, features).
    """

    output: Output
    rows: np.ndarray
    contributions: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return np.abs(self.contributions).mean(0)


@dataclass(frozen=True, eq=False)
class Summary:
    """Some rows of a table, with a swarm for each output that is shown.

    Attributes:
        values: (rows, features), as `Features.values` gives them.
        total: how many rows those were drawn from.
    """

    features: Features
    values: np.ndarray
    swarms: list[Swarm]
    total: int

    @property
    def order(self) -> np.ndarray:
        """The features, from the one that contributes most."""
        return np.argsort(-sum(swarm.sizes for swarm in self.swarms), kind="stable")

    @property
    def facts(self) -> str:
        count, baseline = len(self.values), self.swarms[0].output.baseline
        rows = f"{count:,} rows"
        if count < self.total:
            rows = f"a random {count:,} of the {self.total:,} rows"
        return f"{rows}, {baseline.fact if baseline else 'measured from zero'}"

    @property
    def warnings(self) -> list[str]:
        found = [] if self.swarms[0].output.baseline else [_FROM_ZERO]
        if any(len(swarm.rows) < len(self.values) for swarm in self.swarms):
            found.append(
                "Each row keeps only its own top classes, so a class counts only the rows that "
                "rank it high. For all rows, compute again with fixed --classes."
            )
        return found

    def title_of(self, swarm: Swarm, longest: int) -> str:
        name, count = visible(swarm.output.name, longest), len(swarm.rows)
        return name if count == len(self.values) else f"{name} ({count:,} row{'s' * (count > 1)})"


def summary_table(summary: Summary) -> str:
    order = summary.order[:_MAX_LINES]
    sizes = np.array([swarm.sizes[order] for swarm in summary.swarms]).T
    cells = np.reshape(aligned(*sizes.ravel()), sizes.shape).tolist()
    names = shortened((summary.features.names[feature] for feature in order), 40)
    lines = [[name, *line] for name, line in zip(names, cells, strict=True)]
    header = ["feature", *(summary.title_of(swarm, 24) for swarm in summary.swarms)]
    rest = len(summary.features.names) - len(order)
    parts = [
        f"Mean absolute contribution over {summary.facts}",
        table(header, lines, left={0}),
        f"{rest:,} smaller ones are left out. --json has all." if rest else "",
        *summary.warnings,
    ]
    return "\n".join(filter(None, parts))


def summary_values(summary: Summary) -> dict[str, Any]:
    """All the features, ranked."""
    order, first = summary.order, summary.swarms[0].output
    return {
        "rows": len(summary.values),
        "of": summary.total,
        "baseline": first.baseline and first.baseline.words,
        "against": first.against,
        "features": [summary.features.names[feature] for feature in order],
        "classes": [
            {
                "class": swarm.output.index,
                "name": swarm.output.name,
                "rows": len(swarm.rows),
                "mean_absolute": swarm.sizes[order].tolist(),
                "mean": swarm.contributions.mean(0)[order].tolist(),
            }
            for swarm in summary.swarms
        ],
    }
