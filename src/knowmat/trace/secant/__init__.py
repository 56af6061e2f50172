"""The secant rule: each operation's slope between two passes, at the input and at a baseline.

The quiver then carries differences. It takes x − b to Ψ(x) − Ψ(b), and has no biases on the way.
"""

from dataclasses import replace

from torch import Tensor

from knowmat.trace import rules
from knowmat.trace.rules.base import RULES, Context, times
from knowmat.trace.rules.elementwise import STAIRCASES, elementwise
from knowmat.trace.rules.gates import STATISTIC
from knowmat.trace.rules.norms import standardising
from knowmat.trace.rules.resting import SOFTMAXES
from knowmat.trace.secant import choices, smooth
from knowmat.trace.secant.passes import Passes
from knowmat.trace.tape import Call, Frozen, Tape, Term, Value

_QUADRATIC = {
    "mul", "mm", "bmm", "mv", "dot", "vdot", "addmm", "_sparse_addmm", "baddbmm", "addmv",
    "convolution", "_convolution", "var", "var_mean", "complex_mul", "complex_mm", "complex_bmm",
    "complex_mv", "complex_dot", "complex_vdot",
}  # fmt: skip


class Secant:
    """The frozen forms of the input's tape, given the baseline's.

    Attributes:
        levels: the size of the constants in the passes, and of what nonlinear operations return.
            Rounding follows those, however small the changes are.
    """

    def __init__(self, ours: Tape, theirs: Tape, context: Context) -> None:
        for tape in (ours, theirs):
            if not tape.output.varying:
                _end_in_a_call(tape)
        self._passes = Passes(ours, theirs, context, self._form_of)
        self.roles = rules.roles(ours.calls)
        self._forms: dict[Value, Frozen] = {}
        self.levels: dict[Value, Tensor] = {}

    @property
    def pools(self) -> bool:
        return self._passes.pools

    def freeze(self, call: Call, out: Value) -> Frozen:
        if call not in self._passes.calls:  # It lies inside another call's form.
            assert call.frozen is not None
            return call.frozen
        if out not in self._forms:
            form = self._secant(call, out)
            if form.bias is not None:
                self.levels[out] = form.bias
            elif call.frozen is None and _is_nonlinear(call):
                self.levels[out] = self._passes.level(out)
            self._forms[out] = replace(form, bias=None)
        return self._forms[out]

    def release(self) -> None:
        """As `Tape.release` does."""
        del self._passes
        for form in self._forms.values():
            for call in form.inner:
                call.outputs.clear()

    def _form_of(self, value: Value) -> Frozen:
        assert value.call is not None
        return self.freeze(value.call, value)

    def _secant(self, call: Call, out: Value) -> Frozen:
        passes, name = self._passes, call.name
        if "looked_up" in call.args:
            return Frozen(self._of_lookup(call, out))
        causes = passes.causes(call, out)
        if call.frozen is not None or not _is_nonlinear(call):
            if causes:
                return Frozen(choices.with_jump(call, out, causes, passes))
            return rules.freeze(call, out, passes.context)
        if causes or call.steps or any(value.held is None for value in call.varying):
            return Frozen(choices.between_tangents(call, out, causes, passes))
        if norm := standardising(call, out, passes.context):
            return smooth.of_norm(call, out, passes, norm)
        if name == "relu":
            secant = smooth.of_relu
        elif name == "mul" and (scale := self._inverse_size(call)):
            return Frozen(smooth.of_normalising(call, out, passes, scale))
        elif name in _QUADRATIC:
            secant = smooth.of_product
        elif name in SOFTMAXES or name in ("_log_softmax", "logsumexp"):
            secant = smooth.of_softmax
        elif smooth.is_quotient(call):
            secant = smooth.of_quotient
        elif _is_activation(call):
            secant = smooth.of_activation
        else:
            return Frozen(choices.between_tangents(call, out, (), passes))
        return Frozen(secant(call, out, passes))

    def _inverse_size(self, call: Call) -> Value | None:
        """The one factor that is the reciprocal of something, as in a norm that is spelled out."""
        found = [v for v in call.values if v in self.roles and self.roles[v].rank == STATISTIC]
        return found[0] if len(found) == 1 else None

    def _of_lookup(self, call: Call, out: Value) -> list[Term]:
        """An integer's stand-in changes by 1, and carries the change of the vector it fetches."""
        passes, numbers = self._passes, self._passes.context.numbers
        change = numbers(call["self"]) - numbers(passes.calls[call]["self"])
        if (own := call["looked_up"]) is None:
            return [times(call["other"], change, out.shape)]
        others = choices.to_decisions(call, change * ~own, call["self"].causes, passes)
        return [times(call["other"], change * own, out.shape), *others]


def _end_in_a_call(tape: Tape) -> None:
    """An output that follows the input through decisions alone still has a change to carry."""
    constant = tape.output
    call = Call("return", {"self": constant}, None, frozen=Frozen([], constant.tensor))
    tape.output = replace(constant, varying=True, call=call)
    call.outputs.append(tape.output)
    tape.calls.append(call)


def _is_nonlinear(call: Call) -> bool:
    return call.name == "relu" or rules.reads_values(call.name, call.args, lambda v: v.varying)


def _is_activation(call: Call) -> bool:
    is_listed = call.name in STAIRCASES or RULES.get(call.name, (None,))[0] is elementwise
    return len(call.varying) == 1 and (call.pointwise or is_listed)
