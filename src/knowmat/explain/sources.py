"""Which tokens of the prompt an output, or some words of an answer, came from.

Heat is a share of the credit that raises the output. Some of that lies on the answer's earlier
words. It goes on to where those words came from.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from knowmat.explain.prompt import Pieces, pieces_of
from knowmat.inside.heatmap import DepthMaps
from knowmat.report.record import Prompt, as_array


@dataclass(frozen=True, eq=False)
class Credit:
    """Contributions to one output. They add up over outputs.

    Attributes:
        prompt: (cuts, the prompt's tokens), from the input to the last depth.
        answer: (the answer's tokens,), what each gives as an input of the later ones.
    """

    prompt: np.ndarray
    answer: np.ndarray


def by_token(depths: DepthMaps) -> np.ndarray:
    """(rows, cuts, tokens)."""
    return np.stack([as_array(depths.enlarged(cut, cut.cells)) for cut in depths.maps], 1)


def mean_over_depths(cells: np.ndarray, prompt: Prompt) -> np.ndarray:
    """(..., cuts, tokens) -> (..., tokens), of the prompt's own."""
    cells = cells * prompt.is_own
    if prompt.read is not None:  # All gathers there, whatever it came from.
        cells[..., 1:, prompt.read] = 0
    return cells.mean(-2)


def heat_of(cells: np.ndarray, prompt: Prompt) -> np.ndarray:
    """(cuts, tokens) -> their mean, whose positive or negative part sums to 1 in size."""
    heat = mean_over_depths(cells, prompt)
    return heat / (max(heat.clip(0).sum(), -heat.clip(max=0).sum()) or 1)


def routed_heat(
    weights: np.ndarray, credit_of: Callable[[np.ndarray], Credit], prompt: Prompt
) -> np.ndarray:
    """Of the answer's tokens with these weights. It asks for one credit, or two.

    report/viewer_answer.js does the same for the words that a reader picks.
    """
    own = credit_of(weights)
    earlier = own.answer.clip(0) * (np.arange(len(weights)) < weights.nonzero()[0][0])
    if not earlier.any():
        return heat_of(own.prompt, prompt)
    share = earlier.sum() / (earlier.sum() + (own.prompt[0] * prompt.is_own).clip(0).sum())
    theirs = heat_of(credit_of(earlier / earlier.max()).prompt, prompt)
    return (1 - share) * heat_of(own.prompt, prompt) + share * theirs


def sources_table(prompt: Prompt, heat: np.ndarray, by: Pieces) -> pd.DataFrame:
    spans = pieces_of(prompt.text, by)
    rows = [(prompt.text[a:b], a, b, heat[prompt.tokens_in((a, b))].sum()) for a, b in spans]
    table = pd.DataFrame(rows, columns=["text", "start", "end", "heat"])
    return table.sort_values("heat", ascending=False, kind="stable", ignore_index=True)
