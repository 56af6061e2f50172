"""Turns a quiver into a program, walking from the output to the input.

What has been pulled to a vertex is kept symbolically, as *terms*: for each unit, the arena line
that holds its value and a factor. Masks, views, concatenations and residual sums only rewrite
terms, and cost nothing when the program runs. Steps are made for weights, and to add terms up.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from knowmat.contract.live_plan import steps
from knowmat.contract.live_plan.lister import Lister
from knowmat.contract.live_plan.stencil import Stencil
from knowmat.contract.live_plan.steps import NO_FLOATS, Program, Step
from knowmat.contract.plan import Masks, nonzero
from knowmat.quiver import Adjoint, Conv, Edge, Gather, Identity, MatMul, Quiver, Scale, Shape, View
from knowmat.quiver.moves import is_distinct_view, memory_order

_MOST_LINES = 2**31 - 1
# Each term is as large as its vertex, and a recurrent network slices one vertex at every step.
_MOST_TERMS = 32


@dataclass(frozen=True, eq=False)
class _Term:
    """`factor · arena[lines]`, in a vertex's shape. Line 0 stands for a unit that is off.

    Attributes:
        step: the step that fills those lines.
        distinct: no two units share a line.
        masked: it is zero wherever the vertex's mask is.
    """

    step: Step
    lines: Tensor
    factor: Tensor | None = None
    distinct: bool = True
    masked: bool = False


class DoesNotFit(Exception):
    """A program, or one block of its rows, would take more memory than there is."""


class Planner:
    """Makes the program that pulls through `quiver`, if it fits in `budget` bytes."""

    def __init__(
        self, quiver: Quiver, masks: Masks, budget: int, lists: Lister, device: torch.device
    ) -> None:
        self._device = device
        self._quiver, self._masks, self._budget, self._lists = quiver, masks, budget, lists
        self._waiting: dict[int, list[_Term]] = {}
        self._steps: list[Step] = []
        self._lines, self._size = 1, 0

    def plan(self) -> Program:
        quiver, waiting = self._quiver, self._waiting
        seed = Step(*self._reserve(quiver.size(quiver.output)))
        waiting[quiver.output] = [_Term(seed, self._numbered(quiver.shapes[-1]) + seed.first)]
        for vertex in range(quiver.output, 0, -1):
            if waiting.get(vertex):
                if len(waiting[vertex]) > 1:
                    self._add_up(vertex)
                for edge in quiver.incoming[vertex]:
                    if waiting[vertex]:
                        self._pull(edge)
            waiting.pop(vertex, None)
        last = self._single_term(0)
        lines = 0 * self._numbered(quiver.shapes[0]) if last is None else last.lines
        result = self._lists.array(_flat(lines))
        return Program(quiver, seed, self._steps, result, self._lines, self._size)

    def _pull(self, edge: Edge) -> None:
        arrow, (term,) = edge.arrow, self._waiting[edge.target]
        # A vertex with one edge has that edge's image for its mask, so masking carries back.
        masked = term.masked and len(self._quiver.incoming[edge.target]) == 1
        pulled: _Term | None
        if isinstance(arrow, Conv | MatMul):
            return self._through_weights(edge, Stencil.of(arrow, self._device))
        if isinstance(arrow, Identity):
            pulled = term
        elif isinstance(arrow, Scale):
            pulled = _scaled(term, arrow, masked)
        elif isinstance(arrow, View) and not arrow.repeated and not arrow.overlaps:
            pulled = _moved(term, arrow, distinct=True)
        elif isinstance(arrow, View | Gather):
            pulled = self._collect(term, arrow, self._masks[edge.source])
        elif isinstance(arrow, Adjoint) and isinstance(arrow.arrow, View | Gather):
            pulled = _moved(term, arrow, is_distinct_view(arrow.arrow))
        else:
            pulled = self._through_pytorch(edge)
        if pulled is not None:
            if pulled.step is term.step:
                pulled = replace(pulled, masked=masked and not isinstance(arrow, Adjoint))
            self._waiting.setdefault(edge.source, []).append(pulled)
            if len(self._waiting[edge.source]) > _MOST_TERMS:
                self._add_up(edge.source)

    def _through_weights(self, edge: Edge, stencil: Stencil) -> None:
        term: _Term | None = self._waiting[edge.target][0]
        gain = None if term is None or term.factor is None else stencil.gain(term.factor)
        if gain is None:
            term = self._single_term(edge.target)
        if term is None:
            return
        # What is already waiting at the source, such as a skip connection, is added on the way.
        addend = self._single_term(edge.source)

        lines = stencil.cells(term.lines)
        sources = self._lists.sources(lines)

        mask = self._masks[edge.source]
        whole = torch.ones((), dtype=torch.bool, device=self._device).expand(edge.arrow.source)
        cells = stencil.source_cells(whole if mask is None else mask)
        addends = None if addend is None else stencil.source_cells(addend.lines)
        taps = self._lists.array(torch.from_numpy(stencil.taps).to(self._device))
        positions = len(lines) // (stencil.groups * stencil.batch)
        targets, filled, work = self._lists.targets(cells, addends, taps, sources, positions)
        count = len(targets.channels)
        if not count:
            return
        weights, size = stencil.packed(gain)
        step = steps.StencilStep(
            *self._reserve(count),
            targets=targets,
            sources=sources,
            taps=taps,
            source_positions=positions,
            batch=stencil.batch,
            weights=self._lists.array(weights),
            work=work,
        )
        self._append(step, [term, addend], size + sum(a.nbytes for a in (*targets, *sources, taps)))
        filled.add_(filled.sign(), alpha=step.first - 1)  # Places from 1 become lines; 0 stays.
        self._waiting[edge.source] = [_Term(step, stencil.uncells(filled), masked=True)]

    def _through_pytorch(self, edge: Edge) -> _Term | None:
        term = self._single_term(edge.target)
        if term is None:
            return None
        count = math.prod(edge.arrow.source)
        step = steps.DenseStep(
            *self._reserve(count), edge.arrow, self._lists.array(_flat(term.lines))
        )
        self._append(step, [term], step.lines.nbytes)
        return _Term(step, self._numbered(edge.arrow.source) + step.first)

    def _single_term(self, vertex: int) -> _Term | None:
        """Bring what waits at `vertex` to one term with no factor. None if it is all zero."""
        terms = self._waiting.get(vertex, [])
        if len(terms) == 1 and terms[0].factor is not None and self._is_sole_reader(terms[0]):
            terms[0] = self._fold_factor(terms[0], terms[0].factor)
        elif len(terms) > 1 or (terms and terms[0].factor is not None):
            self._add_up(vertex)
        return next(iter(self._waiting.get(vertex, [])), None)

    def _fold_factor(self, term: _Term, factor: Tensor) -> _Term:
        step = term.step
        scales = torch.ones(step.count + 1, dtype=torch.float32, device=self._device)
        slots = (term.lines - (step.first - 1)).clamp_(min=0)
        scales[slots] = factor.expand(slots.shape)
        step.scales = self._lists.array(scales[1:]) * (step.scales if len(step.scales) else 1)
        self._size += step.scales.nbytes
        return replace(term, factor=None)

    def _is_sole_reader(self, term: _Term) -> bool:
        """Whether the factor can be folded into the step that fills the term's lines."""
        readers = sum(t.step is term.step for terms in self._waiting.values() for t in terms)
        return term.distinct and readers == 1 and not term.step.read

    def _add_up(self, vertex: int) -> None:
        terms, mask = self._waiting[vertex], self._masks[vertex]
        keys = self._numbered(self._quiver.shapes[vertex], memory_order(terms[0].lines.stride()))
        total = self._sum(terms, keys, keys, mask, may_alias=False)
        self._waiting[vertex] = [] if total is None else [total]

    def _collect(self, term: _Term, arrow: View | Gather, mask: Tensor | None) -> _Term | None:
        """Pull through an arrow that may read a source unit many times."""
        if isinstance(arrow, Gather) and len(arrow.source) > 2 and term.factor is None:
            # Pooling windows that do not overlap: a short cut past the sorting in `_sum`.
            batch, channels, *space = arrow.source
            shape = batch, math.prod(space), channels
            out = self._lists.scatter(_flat(arrow.index), _flat(term.lines), shape)
            if out is not None:
                return replace(term, lines=out.mT.unflatten(2, space))
        alike = len(arrow.source) == len(arrow.target)
        units = self._numbered(arrow.source, memory_order(term.lines.stride()) if alike else None)
        return self._sum([term], arrow.push(units[None])[0], units, mask, may_alias=True)

    def _sum(
        self, terms: list[_Term], keys: Tensor, units: Tensor, mask: Tensor | None, may_alias: bool
    ) -> _Term | None:
        """Add each entry of the terms to its unit in `keys`. `units` counts in memory order."""
        order, unit_order = memory_order(terms[0].lines.stride()), memory_order(units.stride())
        dealt = self._lists.deal(
            _flat(keys.permute(order)),
            [_flat(term.lines.permute(order)) for term in terms],
            [
                None if t.factor is None else _flat(t.factor.expand(keys.shape).permute(order))
                for t in terms
            ],
            None if mask is None else _flat(mask.permute(unit_order)),
            units.numel(),
        )
        if not dealt.units:
            return None

        def as_units(values: Tensor) -> Tensor:
            return values.as_strided(units.shape, units.stride())

        if may_alias and dealt.units == len(dealt.lines):  # Nothing is added: entries only move.
            term, slots = terms[0], dealt.ends - 1
            factor = term.factor
            if factor is not None and factor.numel() == 1:
                factor = factor.reshape(())
            elif dealt.factors is not None:
                factor = as_units(dealt.factors[slots])
            return _Term(
                term.step, as_units(dealt.lines[slots] * dealt.live), factor, term.distinct
            )
        array = self._lists.array
        starts = array(torch.cat([dealt.ends.new_zeros(1), dealt.ends[dealt.live]]))
        factors = NO_FLOATS if dealt.factors is None else array(dealt.factors)
        step = steps.SumStep(*self._reserve(dealt.units), starts, array(dealt.lines), factors)
        self._append(step, terms, starts.nbytes + step.lines.nbytes + factors.nbytes)
        numbers = (dealt.live.cumsum(0, dtype=torch.int32) + (step.first - 1)) * dealt.live
        return _Term(step, as_units(numbers), masked=True)

    def _numbered(self, shape: Shape, order: Shape | None = None) -> Tensor:
        """0, 1, 2, ... in a tensor of `shape` whose axes lie in memory in `order`."""
        order = tuple(range(len(shape))) if order is None else order
        numbers = torch.arange(math.prod(shape), dtype=torch.int32, device=self._device)
        laid = numbers.view([shape[axis] for axis in order])
        return laid.permute(sorted(range(len(order)), key=order.__getitem__))

    def _reserve(self, count: int) -> tuple[int, int]:
        """The first gap of `count` lines that no waiting term reads."""
        busy = {term.step for terms in self._waiting.values() for term in terms}
        first = 1
        for step in sorted(busy, key=lambda step: step.first):
            if step.first - first >= count:
                break
            first = step.first + step.count
        self._lines = max(self._lines, first + count)
        if self._lines > _MOST_LINES:
            raise DoesNotFit
        return first, count

    def _append(self, step: Step, reads: list[_Term] | list[_Term | None], size: int) -> None:
        for term in reads:
            if term is not None:
                term.step.read = True
        self._steps.append(step)
        self._size += size
        if self._size > self._budget:
            raise DoesNotFit


def _scaled(term: _Term, arrow: Scale, masked: bool) -> _Term:
    lines, factor = term.lines, term.factor
    if not masked and (on := nonzero(arrow)) is not None:
        lines = lines * on
    if arrow.factor.dtype is not torch.bool:
        factor = arrow.factor.detach() if factor is None else factor * arrow.factor
    return replace(term, lines=lines, factor=factor)


def _moved(term: _Term, arrow: View | Adjoint, distinct: bool) -> _Term:
    """Pull through an arrow whose transpose only copies numbers."""
    factor = term.factor
    if factor is not None and factor.numel() > 1:
        factor = arrow.pull(factor.expand(arrow.target)[None])[0]
    elif factor is not None:
        factor = factor.reshape(())
    return _Term(term.step, arrow.pull(term.lines[None])[0], factor, term.distinct and distinct)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1)
