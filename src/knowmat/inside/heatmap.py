"""A heat map from the exact contributions at every depth.

Each cut of the frozen graph gives a map of where its contributions lie. Maps in which large
entries cancel are noise. So each is scaled to ℓ1 norm 1 and weighted by the square of its sum, and
the heat map is their weighted mean.

With a baseline, every cut sums to the same change of the output, and the heat map is their plain
mean. What has gathered in a class token, or at the position that is read, is shared out in
proportion to the size of the rest.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class DepthMap:
    """The contributions at one cut, summed by position.

    Attributes:
        name: the layer whose output the cut is.
        centres: for each axis, where the cells' middles are. Entry i of the input has i + 0.5.
        cells: (C, *cells along each axis).
        unplaced: (C,), from the units that stand for no position, such as a class token.
    """

    name: str
    centres: tuple[Tensor, ...]
    cells: Tensor
    unplaced: Tensor

    @property
    def total(self) -> Tensor:
        """(C,). With the biases after the cut, this is the logit."""
        return self.cells.flatten(1).sum(1) + self.unplaced


@dataclass(frozen=True, eq=False)
class DepthMaps:
    """The maps of some rows, from the input to the last cut that has positions.

    Attributes:
        axes, lengths: which of the input's axes are positions, and their sizes.
        readout: (C, axes), the position that each output is read from, as a language model's is
            from the last token. NaN where it has none.
        from_baseline: the contributions are shares of the output's change from a baseline.
    """

    axes: tuple[int, ...]
    lengths: tuple[int, ...]
    maps: tuple[DepthMap, ...]
    readout: Tensor
    from_baseline: bool = False

    def rows(self, index: Tensor) -> "DepthMaps":
        maps = (replace(m, cells=m.cells[index], unplaced=m.unplaced[index]) for m in self.maps)
        return replace(self, maps=tuple(maps), readout=self.readout[index])

    def less(self, other: "DepthMaps") -> "DepthMaps":
        """The maps of these outputs less those of the one output in `other`."""
        maps = (
            replace(ours, cells=ours.cells - theirs.cells, unplaced=ours.unplaced - theirs.unplaced)
            for ours, theirs in zip(self.maps, other.maps, strict=True)
        )
        return replace(self, maps=tuple(maps))

    def shares(self) -> Tensor:
        """(C, cuts): the factor that each map has in the heat map, with no baseline."""
        norms = torch.stack([m.cells.flatten(1).abs().sum(1) for m in self.maps], 1)
        rounding = 16 * torch.finfo(norms.dtype).eps * norms.amax(1, keepdim=True)
        norms = norms.where(norms > rounding, 0)  # Scaled up, such a map would be noise.
        scales = torch.where(norms > 0, 1 / norms, 0)
        # Everything gathers at the position that is read, which says nothing of where it came from.
        sums = [m.cells.flatten(1).sum(1) - self.at_readout(m) for m in self.maps]
        totals = torch.stack(sums, 1)
        weights = (totals.where(totals.abs() > rounding, 0) * scales).square()
        weights = torch.where(weights.sum(1, keepdim=True) > 0, weights, (norms > 0).to(weights))
        return (scales * weights / weights.sum(1, keepdim=True)).nan_to_num(0.0)

    def heatmap(self) -> Tensor:
        """(C, *lengths)."""
        if self.from_baseline:
            return self._plain_mean()
        heat = self.readout.new_zeros(len(self.readout), *self.lengths)
        for share, depth in zip(self.shares().T, self.maps, strict=True):
            heat += self.enlarged(depth, depth.cells * share.view(-1, *(1,) * len(self.lengths)))
        return heat

    def _plain_mean(self) -> Tensor:
        first, *later = self.maps
        heat, gathered = self.enlarged(first, first.cells), first.unplaced
        for depth in later:
            cells, read = depth.cells.clone(), self.at_readout(depth)
            cells[self._readout_cells(depth)] -= read
            heat, gathered = heat + self.enlarged(depth, cells), gathered + depth.unplaced + read
        sizes = heat.flatten(1).abs()
        shares = (sizes / sizes.sum(1, keepdim=True)).nan_to_num(1 / sizes.shape[1])
        return (heat + (gathered[:, None] * shares).view_as(heat)) / len(self.maps)

    def enlarged(self, depth: DepthMap, cells: Tensor) -> Tensor:
        """`cells` on the grid of `depth`, spread linearly over the input. Their sum stays."""
        for axis, (centres, length) in enumerate(zip(depth.centres, self.lengths, strict=True), 1):
            cells = _spread(cells.movedim(axis, -1), centres.to(cells), length).movedim(-1, axis)
        return cells

    def at_readout(self, depth: DepthMap) -> Tensor:
        return torch.where(self.readout[:, 0].isnan(), 0, depth.cells[self._readout_cells(depth)])

    def _readout_cells(self, depth: DepthMap) -> tuple[Tensor, ...]:
        nearest = [
            (centres.to(along)[:, None] - along.nan_to_num()).abs().argmin(0)
            for centres, along in zip(depth.centres, self.readout.T, strict=True)
        ]
        return torch.arange(len(self.readout), device=self.readout.device), *nearest


def _spread(cells: Tensor, centres: Tensor, length: int) -> Tensor:
    """Along the last axis. Each entry of the input draws on the two cells that it lies between."""
    entries = torch.arange(length).to(centres) + 0.5
    above = torch.bucketize(entries, centres).clamp(max=len(centres) - 1)
    below = (above - 1).clamp(min=0)
    gap = (centres[above] - centres[below]).clamp(min=0.5)
    upper = ((entries - centres[below]) / gap).clamp(0, 1)
    reach = torch.zeros_like(centres).index_add_(0, above, upper).index_add_(0, below, 1 - upper)
    density = cells / reach.clamp(min=torch.finfo(reach.dtype).tiny)
    return density[..., above] * upper + density[..., below] * (1 - upper)
