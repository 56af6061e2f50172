"""The numbers that a value has in the two passes: at the input, and at the baseline."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from knowmat.core.errors import InvalidInput
from knowmat.core.pytorch import mask_size
from knowmat.trace import rules
from knowmat.trace.rules.base import Context, applied
from knowmat.trace.rules.products import recalled
from knowmat.trace.secant.discrete import discrete_change, is_discrete, set_choices_apart
from knowmat.trace.secant.pairing import are_equal, other_branch, paired
from knowmat.trace.secant.routing import join_routing, routed_tangent
from knowmat.trace.tape import Call, Frozen, Tape, Term, Value

FAR = 1e6
"""What the quiver carries in place of an infinite change, as where a mask covers a logit in one
pass alone. It is far enough that an exponential cannot tell."""


class Passes:
    """Two tapes of the same operations. Methods take the calls and values of the input's.

    Args:
        context: for the tangent rule.
        form_of: the secant form of a value.

    Attributes:
        context: the same, without the tangents' biases.
        decides: the passes have masks, indices or ids that follow the input.
        pools: some form may carry one sample's change to another, if the input is a batch.
    """

    def __init__(
        self, ours: Tape, theirs: Tape, context: Context, form_of: Callable[[Value], Frozen]
    ) -> None:
        for tape in (ours, theirs):
            tape.keep_needed()
            set_choices_apart(tape, context.dtype)
        try:
            self.calls, self._theirs = paired(ours, theirs)
        except InvalidInput:
            for tape in (ours, theirs):
                join_routing(tape, context)
            self.calls, self._theirs = paired(ours, theirs)
        self._ours = {other: own for own, other in self._theirs.items()}
        self._form_of, self._output = form_of, ours.output
        self.with_biases, self.context = context, replace(context, slopes_only=True)
        self.decides = any(is_discrete(out) for call in ours.calls for out in call.outputs)
        self.pools = False

    def numbers(self, value: Value) -> tuple[Tensor, Tensor]:
        return recalled(value, self.with_biases), recalled(self._theirs[value], self.with_biases)

    def forget(self, value: Value) -> None:
        """Free its numbers in both passes, unless they are the model's outputs or a decision."""
        if value.varying and value is not self._output and not is_discrete(value):
            value.held = self._theirs[value].held = None

    def ends(self, value: Value) -> tuple[Tensor, Tensor]:
        """`numbers`, but an entry that only one pass masks lies where the quiver takes it."""
        at_x, at_b = self.numbers(value)
        if not may_be_masked(at_x, at_b):
            return at_x, at_b
        only_x, only_b = is_masked(at_x), is_masked(at_b)
        only_x, only_b = only_x & ~only_b, only_b & ~only_x
        if not (only_x | only_b).any():
            return at_x, at_b
        carried = applied(self._form_of(value).terms, self.change, value.shape, self.context)
        return torch.where(only_x, at_b + carried, at_x), torch.where(only_b, at_x - carried, at_b)

    def change(self, value: Value) -> Tensor:
        """What the quiver holds there."""
        if is_discrete(value):
            return self.rise(value)
        if value not in self._theirs:  # It lies inside a form.
            assert value.call is not None and value.call.frozen is not None
            return applied(value.call.frozen.terms, self.change, value.shape, self.context)
        return torch.sub(*self.ends(value)).nan_to_num_(0.0, 0.0, 0.0)

    def middle(self, value: Value) -> Tensor:
        return torch.lerp(*self.ends(value), 0.5)

    def rise(self, out: Value) -> Tensor:
        """The change that a form has to give."""
        if is_discrete(out):
            return discrete_change(out, self._theirs[out]).to(
                self.context.device, self.context.dtype
            )
        at_x, at_b = self.numbers(out)
        change = at_x - at_b
        if (finite := bounded(change)) is change:
            return change
        # A later operation may replace NaN, and needs some change to hang that on.
        return finite.masked_fill_(at_x.isnan() != at_b.isnan(), 1)

    def level(self, value: Value) -> Tensor:
        """The root mean square of its entries."""
        norms = torch.stack([torch.linalg.vector_norm(end) for end in self.numbers(value)])
        return norms.nan_to_num(0.0, 0.0).max() / math.prod(value.shape) ** 0.5

    def check_constants(self, call: Call) -> None:
        """Only Python's own control flow can have given the two passes other ones."""
        other = self.calls[call]
        pairs = zip(call.values, other.values, strict=True)
        constants = [(a.held, b.held) for a, b in pairs if not a.varying and a not in call.choices]
        if call.frozen and other.frozen:
            constants.append((call.frozen.bias, other.frozen.bias))
        if not all(are_equal(*pair) for pair in constants):
            raise other_branch(f"{call.place or 'A tensor'} gets other weights or constants.")

    def changed_choices(self, call: Call) -> list[Value]:
        return [v for v in call.choices.values() if not v.tensor.equal(self._theirs[v].tensor)]

    def tangent(self, call: Call, out: Value, at_baseline: bool, biases: bool = False) -> Frozen:
        """The call's tangent in one of the passes, as terms that start at its own arguments."""
        if at_baseline:
            call, out = self.calls[call], self._theirs[out]
        freeze = routed_tangent if call.steps else rules.freeze
        form = freeze(call, out, self.with_biases if biases else self.context)
        terms: list[Term] = []
        for source, path in form.terms:
            inner = source.call.frozen if source.call and source.call in form.inner else None
            starts = [(source, [])] if inner is None else inner.terms
            terms += [(self._ours.get(start, start), before + path) for start, before in starts]
        return Frozen(terms, form.bias)


def is_masked(numbers: Tensor) -> Tensor:
    """NaN, infinity, or about the largest finite number."""
    return ~(numbers.abs() < mask_size(numbers))


def may_be_masked(*tensors: Tensor) -> bool:
    return not all(abs(float(t.sum())) < mask_size(t) for t in tensors)


def bounded(change: Tensor) -> Tensor:
    """With `FAR` for a change to or from a mask, and zero for NaN."""
    if not may_be_masked(*change.aminmax()):
        return change
    return torch.where(is_masked(change), FAR * change.nan_to_num().sign(), change)
