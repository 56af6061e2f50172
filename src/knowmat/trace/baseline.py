"""From two passes, at an input and at a baseline, to the quiver of their difference."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from knowmat.core.errors import InvalidInput, TooLarge, UnsupportedOperation, first_line
from knowmat.core.memory import without_collections
from knowmat.core.outputs import Model
from knowmat.core.pytorch import exact
from knowmat.quiver import Identity
from knowmat.trace.assemble import layers_of, quiver_of, with_known
from knowmat.trace.attention import attentions
from knowmat.trace.record import record
from knowmat.trace.result import Trace, check_finite, coarsest, working_dtype
from knowmat.trace.rules.base import Context
from knowmat.trace.secant import Secant
from knowmat.trace.tape import Tape, Value


@dataclass(frozen=True, eq=False)
class Start:
    """The pass at a baseline: `model(x)`.

    Attributes:
        integers: marks the entries of `x` that stand for integers. Each counts as a change of 1.
    """

    model: Model
    x: Tensor
    integers: Tensor | None = None


class TapeReader(Protocol):
    """Looks at the input's tape, for work that needs more than the quiver."""

    def wanted(self, tape: Tape) -> set[Value]:
        """Before freezing: the values whose changes are to be kept."""

    def frozen(self, secant: Secant, vertices: dict[Value, int]) -> None: ...


@without_collections()
def from_baseline(
    model: Model,
    x: Tensor,
    start: Start,
    end: int | None = None,
    batched: bool = False,
    aliased: frozenset[int] = frozenset(),
    tape_of: Callable[[Model, Tensor], Tape] | None = None,
    reader: TapeReader | None = None,
) -> Trace:
    """`trace`, by the secant rule. `tape_of` gives each pass's tape, in place of `record`."""
    run = tape_of or partial(record, rule="secant", end=end, aliased=aliased, batched=batched)
    base = torch.empty_like(x).copy_(start.x.detach())  # Strides decide which operations run.
    try:
        theirs = run(start.model, base)  # First, so that what hooks keep belongs to the input.
    except TooLarge:
        raise
    except Exception as error:
        run(model, x)  # A fault that the input shares is not the baseline's.
        if isinstance(error, UnsupportedOperation):
            raise
        raise InvalidInput(
            f"The model fails at the baseline: {first_line(error.__cause__ or error)}. Choose one "
            "that it can take. A text may need its special tokens."
        ) from error
    tape = run(model, x)
    given = x.detach().as_subclass(Tensor).clone()
    dtype = working_dtype(x)
    with exact(x.device):
        check_finite(tape)
        if not theirs.output.tensor.isfinite().all():
            raise InvalidInput(
                "The model's output holds NaN or infinity at the baseline. Choose one that it can "
                "take, such as a real sample."
            )
        tape.input.held, theirs.input.held = given, base
        context = Context(dtype, x.device, tangent=True)
        operations = len(tape.calls)
        secant = Secant(tape, theirs, context, None if reader is None else reader.wanted)
        found = attentions(tape.calls, secant.roles)
        forms = secant.forms
        quiver, vertices, places = quiver_of(tape.input, tape.output, forms, context, tape.marks)
        quiver = with_known(quiver, vertices, secant.changes)
        if reader is not None:
            reader.frozen(secant, vertices)
        shape, first = tape.output.shape, context.numbers(theirs.output)
        quiver = replace(quiver.then(Identity(shape, shape)), biases={quiver.output + 1: first})
        change = given.to(dtype) - base.to(dtype)
        if start.integers is not None:
            change.masked_fill_(start.integers, 1)
        levels = {vertices[v]: level for v, level in secant.levels.items() if v in vertices}
        frozen = Trace(
            quiver=quiver,
            x=change,
            output=context.numbers(tape.output),
            eps=coarsest(tape, forms),
            not_germ="it is measured from a baseline",
            not_relu_like=None,
            steepest=None,
            weights=tape.weights,
            branched=tape.branched or theirs.branched,
            apart=tape.apart and theirs.apart and not secant.pools,
            operations=operations,
            layers=layers_of(tape, found, vertices, places),
            again=partial(from_baseline, model, given, replace(start, x=base), end=end),
            aliased=aliased,
            start=first,
            ends=(given, base),
            levels=levels | {0: given.to(dtype)},
        )
    tape.release()
    theirs.release()
    return frozen
