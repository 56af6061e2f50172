"""A text as lines of coloured tokens."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from knowmat.core.text import visible
from knowmat.report.colours import coloured, ink

_MOST_TOKENS, _AROUND = 400, 25
_LONGEST_RUN = 8
_SPECIAL = re.compile(r"\s*(<.+>|\[.+\])")
_GAP = -1  # Stands for tokens that are left out.


class TokenLines:
    """Lines of `length` characters. Of a long text, the tokens around those with the most `heat`.

    Attributes:
        count: how many lines there are.
    """

    def __init__(self, tokens: Sequence[str], length: int, heat: np.ndarray) -> None:
        own = without_placeholders(tokens, heat)
        self._length, self._is_shown = length, np.ones(len(tokens), bool)
        self._is_shown[list(own)] = _shown(heat[list(own)])
        runs = groupby(own, self._is_shown.__getitem__)
        numbers = [n for is_shown, run in runs for n in (run if is_shown else [_GAP])]
        self._texts = {n: " … " if n == _GAP else visible(own[n], 40) or "·" for n in numbers}
        lines: list[list[int]] = [[]]
        for number in numbers:
            if sum(map(self._width, [*lines[-1], number])) > length:
                lines.append([])
            lines[-1].append(number)
        self.count = len(lines)
        is_leftwards = next(filter(None, map(_direction, tokens)), "L") == "R"
        self._places = [
            (*place, row)
            for row, line in enumerate(lines)
            for place in self._placed(line, is_leftwards)
        ]

    def draw(self, axes: Axes, values: np.ndarray, limit: float) -> None:
        style: dict[str, Any] = {
            "family": ["DejaVu Sans Mono", *rcParams["font.family"]],
            "size": 10,
            "va": "center",
        }
        style |= {"in_layout": False, "parse_math": False, "usetex": False}
        for number, x, y in self._places:
            value, width = 0 if number == _GAP else values[number], self._width(number)
            if number != _GAP:
                colour = tuple(coloured(np.asarray(value), limit))
                axes.add_artist(
                    Rectangle((x, y + 0.06), width - 0.1, 0.88, color=colour, linewidth=0)
                )
            axes.text(x + 0.15, y + 0.52, self._texts[number], color=ink(value, limit), **style)
        axes.set(xlim=(0, self._length), ylim=(self.count, 0))
        axes.set_axis_off()

    def hidden_note(self, values: np.ndarray) -> str:
        hidden = values[~self._is_shown]
        return (
            f"; {len(hidden):,} tokens that are left out give {hidden.sum():.3g}"
            if len(hidden)
            else ""
        )

    def _width(self, number: int) -> float:
        wide = (unicodedata.east_asian_width(c) in "WF" for c in self._texts[number])
        return sum(1 + is_wide for is_wide in wide) + 0.4

    def _placed(self, line: list[int], is_leftwards: bool) -> list[tuple[int, float]]:
        """Each token with its left edge. Words of the other direction run their own way."""
        own = "R" if is_leftwards else "L"
        strong = [_direction(self._texts[number]) for number in line]

        def is_other(place: int) -> bool:
            sides = strong[place::-1], strong[place:]
            return all(next(filter(None, side), own) != own for side in sides)

        runs = groupby(range(len(line)), is_other)
        order = [line[n] for other, run in runs for n in list(run)[:: -1 if other else 1]]
        order = order[::-1] if is_leftwards else order
        edges = np.cumsum([0, *map(self._width, order)])
        return list(zip(order, edges + (self._length - edges[-1]) * is_leftwards, strict=False))


def without_placeholders(tokens: Sequence[str], heat: np.ndarray) -> dict[int, str]:
    """Tokens by number. Those that keep an image's place have no heat, and stand once."""
    found, start = {}, 0
    for (token, is_blank), run in groupby(zip(tokens, heat == 0, strict=True)):
        count = len(list(run))
        if is_blank and count > _LONGEST_RUN and _SPECIAL.fullmatch(token):
            found[start] = f"{count}×{token.strip()}"
        else:
            found |= dict.fromkeys(range(start, start + count), token)
        start += count
    return found


def _direction(text: str) -> str:
    """ "L" or "R", by its first letter. Empty if it has none."""
    kinds = ({"L": "L", "R": "R", "AL": "R"}.get(unicodedata.bidirectional(c)) for c in text)
    return next(filter(None, kinds), "")


def _shown(heat: np.ndarray) -> np.ndarray:
    """The end of the text always is, since a language model goes on from there."""
    shown = np.full(len(heat), len(heat) <= _MOST_TOKENS)
    shown[-2 * _AROUND :] = True
    for place in np.argsort(-heat, kind="stable"):
        if shown.sum() > _MOST_TOKENS - 2 * _AROUND:
            break
        shown[max(0, place - _AROUND) : place + _AROUND] = True
    return shown
