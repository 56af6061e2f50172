"""The secant rule: each operation's slope between two passes, at the input and at a baseline.

The quiver then carries differences. It takes x − b to Ψ(x) − Ψ(b), and has no biases on the way.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from knowmat.trace import rules
from knowmat.trace.assemble import Forms, needed_forms, reached_forms
from knowmat.trace.attention import around_long_attention
from knowmat.trace.rules.base import RULES, Context, times
from knowmat.trace.rules.elementwise import STAIRCASES, elementwise
from knowmat.trace.rules.fused_attention import attention_secant
from knowmat.trace.rules.gates import STATISTIC
from knowmat.trace.rules.norms import standardising
from knowmat.trace.rules.resting import SOFTMAXES
from knowmat.trace.secant import smooth
from knowmat.trace.secant.choices import with_jump
from knowmat.trace.secant.discrete import is_discrete, read_as_numbers
from knowmat.trace.secant.passes import Passes
from knowmat.trace.secant.tangents import between_tangents, corrected
from knowmat.trace.tape import Call, Frozen, Tape, Value

_QUADRATIC = {
    "mul", "mm", "bmm", "mv", "dot", "vdot", "addmm", "_sparse_addmm", "baddbmm", "addmv",
    "convolution", "_convolution", "var", "var_mean", "complex_mul", "complex_mm", "complex_bmm",
    "complex_mv", "complex_dot", "complex_vdot",
}  # fmt: skip
# These are affine in real numbers, but not where they give integers, or else booleans.
_CASTS = {"_to_copy", "copy", "fill"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "sum"}
_SUMS = {"add", "sum", "cumsum", "index_add", "scatter_add"}


class Secant:
    """The frozen forms of the input's tape, given the baseline's.

    Attributes:
        forms: of the values that lie between the input and the output.
        levels: the size of the constants in the passes, and of what nonlinear operations return.
            Rounding follows those, however small the changes are.
        changes: of the values around long attentions, and of those that `wanted` picks.
        sizes: the root mean square of each value that it picks.
        pools: as in `Passes`.
    """

    def __init__(
        self,
        ours: Tape,
        theirs: Tape,
        context: Context,
        wanted: Callable[[Tape], set[Value]] | None = None,
    ) -> None:
        self._passes = Passes(ours, theirs, context, self._form_of)
        self._known: dict[Value, Frozen] = {}
        self._numbers = read_as_numbers(ours)
        self.roles = rules.roles(ours.calls)
        self.levels: dict[Value, Tensor] = {}
        self.changes: dict[Value, Tensor] = {}
        self._around = around_long_attention(ours.calls, context.dtype)
        self.sizes: dict[Value, Tensor] = {}
        self._wanted = wanted(ours) if wanted else set()
        self._remaining = list(ours.calls)
        needed = needed_forms(ours.calls, ours.output, self._next_form)
        # A decision that comes out the same is a constant, and would hide the model's cuts.
        self.forms: Forms = reached_forms(needed, ours.input, ours.output)
        self.pools = self._passes.pools
        del self._passes  # With these circles cut, the passes' numbers need no collection.
        for _, _, form in needed:
            for call in form.inner:
                call.outputs.clear()

    def _next_form(self, call: Call, out: Value) -> Frozen:
        """Freezing runs backwards and reads no later call's numbers, so these make room."""
        while call in self._passes.calls and self._remaining[-1] is not call:
            for value in self._remaining.pop().outputs:
                self._passes.forget(value)
        if out in self._around or out in self._wanted:
            self.changes[out] = self._passes.change(out)
        if out in self._wanted:
            self.sizes[out] = self._passes.level(out)
        return self._freeze(call, out)

    def _form_of(self, value: Value) -> Frozen:
        assert value.call is not None
        return self._freeze(value.call, value)

    def _freeze(self, call: Call, out: Value) -> Frozen:
        if call not in self._passes.calls:  # It lies inside another call's form.
            assert call.frozen is not None
            return call.frozen
        if out not in self._known:
            form = self._secant(call, out)
            if form.bias is not None:
                self.levels[out] = form.bias
            elif _is_nonlinear(call) and not is_discrete(out):
                self.levels[out] = self._passes.level(out)
            self._known[out] = replace(form, bias=None)
        return self._known[out]

    def _secant(self, call: Call, out: Value) -> Frozen:
        passes, name = self._passes, call.name
        passes.check_constants(call)
        if name == "integers":  # Their stand-ins each change by 1.
            return Frozen([times(call["self"], passes.rise(out), out.shape)])
        is_chosen = bool(passes.changed_choices(call)) or not call.varying
        if is_discrete(out) and (
            _is_nonlinear(call) or _rounds(call, out) or self._relabels(call, out)
        ):
            return Frozen(corrected(call, out, [], passes))
        if not _is_nonlinear(call):
            if is_chosen and call.frozen is None:
                return Frozen(with_jump(call, out, passes))
            return smooth.of_affine(call, out, passes)
        if is_chosen or call.steps or not all(value.has_numbers for value in call.varying):
            return Frozen(between_tangents(call, out, passes))
        if call.stays_fused and out is call.outputs[0]:
            return attention_secant(call, out, passes.context, passes.ends)
        if norm := standardising(call, out, passes.context):
            return smooth.of_norm(call, out, passes, norm)
        if name == "mul" and (scale := self._inverse_size(call)):
            return Frozen(smooth.of_normalising(call, out, passes, scale))
        if name == "relu":
            secant = smooth.of_relu
        elif name in _QUADRATIC:
            secant = smooth.of_product
        elif name in SOFTMAXES or name in ("_log_softmax", "logsumexp"):
            secant = smooth.of_softmax
        elif name == "linalg_vector_norm" and call["ord"] == 1:
            secant = smooth.of_absolute_sum
        elif smooth.is_quotient(call):
            secant = smooth.of_quotient
        elif _is_activation(call):
            secant = smooth.of_activation
        else:
            secant = between_tangents
        return Frozen(secant(call, out, passes))

    def _relabels(self, call: Call, out: Value) -> bool:
        """Arithmetic that makes ids from others. Which of those changed counts, not how much."""
        is_label = call.name in _ARITHMETIC and out not in self._numbers
        return is_label and bool(self._passes.rise(out).any())

    def _inverse_size(self, call: Call) -> Value | None:
        """The one factor that is the reciprocal of something, as in a norm that is spelled out."""
        found = [v for v in call.values if v in self.roles and self.roles[v].rank == STATISTIC]
        return found[0] if len(found) == 1 else None


def _is_nonlinear(call: Call) -> bool:
    if call.frozen is not None:
        return False
    return call.name == "relu" or rules.reads_values(call.name, call.args, lambda v: v.varying)


def _rounds(call: Call, out: Value) -> bool:
    return call.name in _CASTS or (call.name in _SUMS and out.tensor.dtype == torch.bool)


def _is_activation(call: Call) -> bool:
    is_listed = call.name in STAIRCASES or RULES.get(call.name, (None,))[0] is elementwise
    return len(call.varying) == 1 and (call.pointwise or is_listed)
