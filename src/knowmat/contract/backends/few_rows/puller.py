"""Walks a quiver from its output to its input. An arrow with no kernel runs in PyTorch."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from knowmat.contract.backends.few_rows import operations
from knowmat.contract.backends.few_rows.sheet import Sheet, has_kernel, suits_a_sheet
from knowmat.contract.backends.live.threads import Threads
from knowmat.contract.bias_terms import BiasTerms
from knowmat.contract.live_plan.steps import Array
from knowmat.quiver import Adjoint, Arrow, Conv, Edge, Gather, Identity, Quiver, Scale, View


@dataclass(frozen=True, eq=False)
class _Term:
    """A sheet times a gain for each channel, which costs nothing until a kernel reads it."""

    sheet: Sheet
    gain: Array

    @staticmethod
    def of(sheet: Sheet) -> "_Term":
        return _Term(sheet, np.ones(sheet.width, np.float32))

    @property
    def is_plain(self) -> bool:
        return bool((self.gain[: self.sheet.shape[1]] == 1).all())


class Puller:
    """One pull of a stack of rows. `biases` collects what each constant adds."""

    def __init__(self, quiver: Quiver, samples: int, pool: Threads) -> None:
        self._quiver, self._pool = quiver, pool
        self.biases = BiasTerms(quiver, samples)
        self._waiting: dict[int, _Term | Tensor] = {}

    def pull(self, g: Tensor) -> Tensor:
        """`Quiver.pull`."""
        quiver, waiting = self._quiver, self._waiting
        waiting[quiver.output] = g
        for vertex in range(quiver.output, 0, -1):
            if vertex not in waiting:
                continue
            if vertex in quiver.biases:
                self._add_bias(vertex)
            for edge in quiver.incoming[vertex]:
                self._carry(edge)
            del waiting[vertex]
        return self._stack(0) if 0 in waiting else g.new_zeros(len(g), *quiver.shapes[0])

    def _add_bias(self, vertex: int) -> None:
        waiting = self._waiting[vertex]
        bias = None
        if isinstance(waiting, _Term):
            bias = _by_channel(self._quiver.biases[vertex], waiting.sheet)
        if bias is None:
            return self.biases.add(vertex, self._stack(vertex))
        term = self._surveyed(vertex)
        assert term.sheet.totals is not None
        self.biases.add_by_image(
            vertex, torch.from_numpy(term.sheet.totals.sum(1) @ (bias * term.gain)).T
        )

    def _carry(self, edge: Edge) -> None:
        arrow, waiting = edge.arrow, self._waiting[edge.target]
        if isinstance(arrow, Identity):
            self._add(edge.source, waiting)
        elif isinstance(arrow, Conv) and has_kernel(arrow):
            self._convolve(edge, arrow)
        elif isinstance(arrow, Scale) and (
            isinstance(waiting, _Term) or suits_a_sheet(arrow.source)
        ):
            self._scale(edge, arrow)
        elif isinstance(waiting, _Term) and _moves_between_sheets(arrow):
            self._move(edge, waiting)
        else:
            self._add(edge.source, arrow.pull(self._stack(edge.target)))

    def _convolve(self, edge: Edge, conv: Conv) -> None:
        term = self._surveyed(edge.target)
        if (merged := operations.columns_to_merge(conv)) > 1:
            pulled = operations.convolve_merged(conv, merged, term.sheet, term.gain, self._pool)
            return self._add(edge.source, pulled)
        plus = self._own(edge.source) if edge.source in self._waiting else None
        out = operations.convolve(conv, term.sheet, term.gain, plus, self._pool)
        self._waiting[edge.source] = _Term.of(out)

    def _scale(self, edge: Edge, arrow: Scale) -> None:
        term = self._term(edge.target)
        if (gain := _by_channel(arrow.factor, term.sheet)) is not None:
            return self._add(edge.source, _Term(term.sheet, term.gain * gain))
        plus = self._own(edge.source) if edge.source in self._waiting else None
        is_last = edge is self._quiver.incoming[edge.target][-1]
        out = plus or self._room(term.sheet, may_overwrite=is_last)
        operations.blend(out, term.sheet, term.gain, arrow.factor, plus, self._pool)
        self._waiting[edge.source] = _Term.of(out)

    def _move(self, edge: Edge, term: _Term) -> None:
        if edge.source in self._waiting:
            out = self._own(edge.source)
        else:
            out = Sheet(term.sheet.memory.rows, edge.arrow.source)
            out.values.fill(0)
        arrow = edge.arrow.arrow if isinstance(edge.arrow, Adjoint) else edge.arrow
        if isinstance(arrow, Gather):
            index = arrow.index
        else:
            index = arrow.push(torch.arange(math.prod(arrow.source)).view(1, *arrow.source))[0]
        operations.move(out, term.sheet, term.gain, index, arrow is edge.arrow, self._pool)
        self._waiting[edge.source] = _Term.of(out)

    def _add(self, vertex: int, new: _Term | Tensor) -> None:
        old = self._waiting.get(vertex)
        if old is None:
            self._waiting[vertex] = new
        elif isinstance(old, Tensor) and isinstance(new, Tensor):
            self._waiting[vertex] = old + new
        else:
            term = new if isinstance(new, _Term) else _Term.of(Sheet.of(new))
            total = self._own(vertex)
            operations.blend(total, term.sheet, term.gain, None, total, self._pool)

    def _term(self, vertex: int) -> _Term:
        waiting = self._waiting[vertex]
        if isinstance(waiting, Tensor):
            waiting = self._waiting[vertex] = _Term.of(Sheet.of(waiting))
        return waiting

    def _surveyed(self, vertex: int) -> _Term:
        """The vertex's term, with its sheet's bits and totals."""
        term = self._term(vertex)
        if term.sheet.bits is None:
            ones = _Term.of(term.sheet).gain
            operations.blend(term.sheet, term.sheet, ones, None, None, self._pool)
        return term

    def _stack(self, vertex: int) -> Tensor:
        """The vertex's rows as a tensor that no kernel will overwrite."""
        waiting = self._waiting[vertex]
        if isinstance(waiting, Tensor):
            return waiting
        sheet = waiting.sheet
        if waiting.is_plain:
            sheet.is_lent = True
            return sheet.stack()
        gain = torch.from_numpy(waiting.gain[: sheet.shape[1]])
        return sheet.stack() * gain.view(-1, *[1] * len(sheet.shape[2:]))

    def _own(self, vertex: int) -> Sheet:
        """The vertex's rows, with no gain, in a sheet that nothing else reads."""
        term = self._term(vertex)
        out = self._room(term.sheet, may_overwrite=True)
        if out is not term.sheet or not term.is_plain:
            operations.blend(out, term.sheet, term.gain, None, None, self._pool)
            self._waiting[vertex] = _Term.of(out)
        return out

    def _room(self, sheet: Sheet, may_overwrite: bool) -> Sheet:
        """The sheet itself if only one vertex reads it, and otherwise an empty one like it."""
        readers = sum(isinstance(t, _Term) and t.sheet is sheet for t in self._waiting.values())
        if may_overwrite and readers == 1 and not sheet.is_lent:
            return sheet
        return Sheet(sheet.memory.rows, sheet.shape)


def _moves_between_sheets(arrow: Arrow) -> bool:
    inner = arrow.arrow if isinstance(arrow, Adjoint) else arrow
    fits = max(math.prod(arrow.source), math.prod(arrow.target)) < 2**32
    return isinstance(inner, View | Gather) and suits_a_sheet(arrow.source) and fits


def _by_channel(factor: Tensor, sheet: Sheet) -> Array | None:
    """A tensor that broadcasts against the sheet's shape, if it varies by channel only."""
    axis = factor.ndim - len(sheet.shape) + 1
    if factor.numel() != (factor.shape[axis] if axis >= 0 else 1):
        return None
    gain = np.zeros(sheet.width, np.float32)
    gain[: sheet.shape[1]] = factor.detach().float().numpy().reshape(-1)
    return gain
