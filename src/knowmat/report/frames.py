"""A clip's or a volume's frames, side by side in one picture."""

import math
from dataclasses import dataclass

import numpy as np

_MOST_TILES = 25


@dataclass(frozen=True)
class Frames:
    """Where there are many, neighbouring frames share a tile.

    Attributes:
        shape: (frames, height, width).
        cell: the side of a map's cells. Tiles are a whole number of those, and one apart.
    """

    shape: tuple[int, ...]
    cell: int

    @property
    def step(self) -> int:
        return math.ceil(self.shape[0] / _MOST_TILES)

    @property
    def names(self) -> list[str]:
        ends = (
            (n, min(n + self.step, self.shape[0]) - 1) for n in range(0, self.shape[0], self.step)
        )
        return [f"frame {a}" if a == b else f"frames {a}–{b}" for a, b in ends]

    @property
    def across(self) -> int:
        """A square image's crops then lie as they do in it, above its small copy."""
        count = len(self.names)
        return max(min(count, 2), round(math.sqrt(count)))

    @property
    def pitch(self) -> tuple[int, ...]:
        """From one tile to the next, down and across."""
        return tuple((math.ceil(side / self.cell) + 1) * self.cell for side in self.shape[1:])

    def corner(self, tile: int) -> tuple[int, int]:
        down, across = divmod(tile, self.across)
        return down * self.pitch[0], across * self.pitch[1]

    def place(self, down: int, across: int) -> str:
        """In words, for a point of the whole picture."""
        (row, y), (column, x) = divmod(down, self.pitch[0]), divmod(across, self.pitch[1])
        return f"{self.names[row * self.across + column]}, y {y}, x {x}"

    def summed(self, maps: np.ndarray) -> np.ndarray:
        """(rows, *shape) -> (rows, height, width) of the whole picture."""
        return self._tiled(np.add.reduceat(maps, np.arange(0, self.shape[0], self.step), 1), 0)

    def picture(self, images: np.ndarray) -> np.ndarray:
        """(*shape, 3) -> (height, width, 3), with the mean of each tile's frames."""
        means = [images[n : n + self.step].mean(0) for n in range(0, len(images), self.step)]
        return np.moveaxis(self._tiled(np.moveaxis(np.stack(means), -1, 0), 1), 0, -1)

    def _tiled(self, tiles: np.ndarray, gap: float) -> np.ndarray:
        count, (height, width) = tiles.shape[1], self.shape[1:]
        size = self.corner(count - 1)[0] + height, self.corner(self.across - 1)[1] + width
        whole = np.full((len(tiles), *size), float(gap))
        for tile in range(count):
            top, left = self.corner(tile)
            whole[:, top : top + height, left : left + width] = tiles[:, tile]
        return whole
