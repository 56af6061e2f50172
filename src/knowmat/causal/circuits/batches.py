"""The pairs, recorded batch by batch. The first, alone, shows the graph and its size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.causal.circuits.nodes import Choice, Nodes, Site, nodes_of
from knowmat.causal.circuits.pairs import Pairs
from knowmat.causal.circuits.recording import Recording, recorded
from knowmat.causal.circuits.wiring import KnownPorts, Wiring
from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.core.memory import free_memory, readable
from knowmat.core.pytorch import exact
from knowmat.inside.again import check_aliases

_LARGEST_BATCH = 64
_CPU_BYTES = 1.2e9  # Larger batches are no quicker there.


@dataclass(frozen=True, eq=False)
class Batch:
    """Some pairs.

    Attributes:
        axes: for each site, the axis that the pairs lie along, and whether each has one run of it.
    """

    numbers: Sequence[int]
    recording: Recording
    nodes: Nodes
    axes: Sequence[tuple[int, bool]]

    @property
    def name(self) -> str:
        """For the start of a message."""
        if len(self.numbers) == 1:
            return f"Pair {self.numbers[0]}"
        return f"One of {len(self.numbers)} pairs in a batch (batch_size=1 shows which)"

    def by_pair(self, site: Site, units: Tensor) -> Tensor:
        """(pairs, the site's nodes): the sums of `units`, which have the site's shape."""
        count, names, pairs = len(self.numbers), len(site.names), site.labels.new_zeros(())
        if count > 1:
            axis, is_run = self.axes[list(self.nodes.sites).index(site.value)]
            places = torch.arange(units.shape[axis], device=units.device)
            pairs = places // (len(places) // count) if is_run else places % count
            pairs = pairs.view(-1, *(1,) * (units.ndim - axis - 1))
        cells = pairs * (names + 1) + site.labels + 1
        sums = units.sum_to_size(cells.shape).flatten().cpu().double()
        total = sums.new_zeros(count * (names + 1)).index_add_(0, cells.flatten().cpu(), sums)
        return total.view(count, -1)[:, 1:]


class Batches:
    """`choice` may be set again, after pruning.

    Attributes:
        first: the pair that was recorded alone.
    """

    def __init__(self, pairs: Pairs, choice: Choice, batch_size: int | None) -> None:
        self.pairs, self.choice, self._batch_size = pairs, choice, batch_size
        self._groups = pairs.groups()
        self._aliased: frozenset[int] = frozenset()
        self._ports: KnownPorts = {}
        self._axes: list[tuple[int, bool]] | None = None
        self._shares_batches = True
        self.first = self._recorded(self._groups[0][:1])
        while self.first.nodes.shared:
            before = self.first.recording.trace
            self._aliased |= self.first.nodes.shared
            self.first = self._recorded(self._groups[0][:1])
            check_aliases(before, self.first.recording.trace)

    def choose(self, choice: Choice) -> None:
        first, self.choice = self.first, choice
        self.first = Batch(first.numbers, first.recording, nodes_of(first.recording, choice), ())

    def wiring(self, batch: Batch) -> Wiring:
        with exact(batch.recording.trace.x.device):
            return Wiring(batch.recording, batch.nodes.sites, self._ports)

    def each(self, numbers_held: int) -> Iterator[Batch]:
        """`numbers_held` is how many the work on the first pair holds at once."""
        like = self.first.recording.trace.x
        needed, free = numbers_held * like.element_size(), free_memory(like.device)
        room = min(free / 2, _CPU_BYTES if like.is_cpu else math.inf)
        scales = [
            self.pairs.size(g[0]) / self.pairs.size(self.first.numbers[0]) for g in self._groups
        ]
        if needed * max(scales) > free:
            raise TooLarge(
                f"The graph of one pair needs about {readable(needed * max(scales))}, and "
                f"{readable(free)} of memory is free. Use shorter inputs, or name fewer nodes."
            )
        for group, scale in zip(self._groups, scales, strict=True):
            most = self._batch_size or min(max(1, int(room / needed / scale)), _LARGEST_BATCH)
            step = math.ceil(len(group) / math.ceil(len(group) / most))
            for start in range(0, len(group), step):
                yield from self._together_or_alone(group[start : start + step])

    def _together_or_alone(self, numbers: Sequence[int]) -> Iterator[Batch]:
        if len(numbers) > 1 and (together := self._together(numbers)):
            yield together
            return
        for number in numbers:
            batch = self.first if number == self.first.numbers[0] else self._recorded([number])
            if _names(batch) != _names(self.first):
                raise InvalidInput(
                    f"Pair {number} passes through other parts of the model than pair "
                    f"{self.first.numbers[0]}, so they have no common graph. Use inputs of one "
                    "length, or choose the parts with nodes=."
                )
            yield batch

    def _together(self, numbers: Sequence[int]) -> Batch | None:
        """None unless the model takes a batch, and gives each sample what it would get alone."""
        has_first = numbers[0] == self.first.numbers[0]
        if not self._shares_batches or (self._axes is None and not has_first):
            return None
        try:
            batch = self._recorded(numbers)
        except Exception:  # A fault of a pair's own shows again when it runs alone.
            self._shares_batches = self._axes is not None
            return None
        if batch.recording.pools or _names(batch) != _names(self.first):
            return None
        if self._axes is None:
            self._axes = _axes_of_pairs(self.first, batch)
            self._shares_batches = self._axes is not None
        return (
            None if self._axes is None else Batch(numbers, batch.recording, batch.nodes, self._axes)
        )

    def _recorded(self, numbers: Sequence[int]) -> Batch:
        recording = recorded(self.pairs, numbers, self.choice.parts, self._aliased)
        return Batch(numbers, recording, nodes_of(recording, self.choice), ())


def _names(batch: Batch) -> list[tuple[str, ...]]:
    return [site.names for site in batch.nodes.sites.values()]


def _axes_of_pairs(alone: Batch, together: Batch) -> list[tuple[int, bool]] | None:
    """Where the batch has what its first pair gave alone. None if it has not."""
    ours, theirs, count = alone.recording, together.recording, len(together.numbers)
    share, found = ours.trace.eps**0.5, []
    assert ours.trace.start is not None and theirs.trace.start is not None
    level = max(float(size) for size in (*ours.sizes.values(), *ours.trace.output.abs()))
    for own, other in (
        (ours.trace.output, theirs.trace.output),
        (ours.trace.start, theirs.trace.start),
    ):
        if (own[0] - other[0]).abs() > share * level:
            return None
    for one, many in zip(alone.nodes.sites, together.nodes.sites, strict=True):
        axes = [n for n, (a, b) in enumerate(zip(one.shape, many.shape, strict=False)) if a != b]
        if len(one.shape) != len(many.shape) or len(axes) != 1:
            return None
        if many.shape[axes[0]] != count * one.shape[axes[0]]:
            return None
        if one not in ours.changes or many not in theirs.changes:
            found.append((axes[0], True))
            continue
        own, all_of_them = (
            ours.changes[one].movedim(axes[0], 0),
            theirs.changes[many].movedim(axes[0], 0),
        )
        misses = [(own - part).norm() for part in (all_of_them[: len(own)], all_of_them[::count])]
        if min(misses) > share * ours.sizes[one] * own.numel() ** 0.5:
            return None
        found.append((axes[0], bool(misses[0] <= misses[1])))
    return found
