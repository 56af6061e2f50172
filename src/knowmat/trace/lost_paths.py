"""Warnings for a matrix that is right, but has zeros that a reader would take amiss."""

import math
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from knowmat.core.errors import warn
from knowmat.trace import rules
from knowmat.trace.rules.base import Context, warn_of_straight_through
from knowmat.trace.rules.movement import moved
from knowmat.trace.tape import Call, Frozen, Tape, Value

NO_PATH = (
    "No path is left from the input to the output once the model is frozen, so every input column "
    "is zero and the bias column holds the whole output."
)
_MOVES = {"cat", "stack", "_to_copy", "copy", "clone", "constant_pad_nd"}
_VALIDATIONS = {"isnan", "isinf", "isposinf", "isneginf"}
_LONGEST_SUM = 3


def warn_of_lost_paths(
    tape: Tape, forms: Sequence[tuple[Call, Value, Frozen]], context: Context
) -> None:
    """`forms` are those of the values that the output needs, in the order of the pass."""
    if context.tangent:
        for call, value, _ in forms:
            if call.name == "add" and _cancels(value):
                warn_of_straight_through(call, context)
        for call in tape.calls:
            if call in tape.straight_through:
                warn_of_straight_through(call, context)
    if not _warn_of_deciding_columns(tape, forms, context):
        sources = {source for _, _, form in forms for source, _ in form.terms}
        if tape.input not in sources and tape.input is not tape.output:
            warn(f"{NO_PATH} Look for a comparison, an argmax or a cast to integers on the way.")


def _cancels(value: Value) -> bool:
    """Whether it is spelled like z + (q − z), which gives q the gradient of z."""
    plus: Counter[Value] = Counter()
    minus: Counter[Value] = Counter()
    terms = [(value, True, 0)]
    while terms:
        value, is_plus, depth = terms.pop()
        (plus if is_plus else minus)[value] += 1
        call = value.call
        if call and call.name in ("add", "sub") and call["alpha"] == 1 and depth < _LONGEST_SUM:
            signs = {"self": is_plus, "other": is_plus == (call.name == "add")}
            terms += [(call[k], s, depth + 1) for k, s in signs.items() if call[k] in call.varying]
    return bool(plus & minus)


def _warn_of_deciding_columns(
    tape: Tape, forms: Sequence[tuple[Call, Value, Frozen]], context: Context
) -> bool:
    """Columns that are cast or compared, as a category's number is, and take no other path."""
    near = {tape.input}  # The values whose entries each come from one entry of the input.
    steps, decisions = [], []
    for call in tape.calls:
        own = not near.isdisjoint(call.values)
        if own and call.outputs[0].varying and _keeps_entries_apart(call):
            near.update(call.outputs)
            steps.append(call)
        elif own and not any(v.varying for v in call.outputs) and not _validates(call):
            decisions.append(call)
    if not decisions:
        return False
    read = {value for call in decisions for value in call.varying}
    used = {s for _, v, form in forms if v not in near for s, _ in form.terms} | {tape.output}
    lost = _columns_behind(read & near, steps, tape, context)
    lost &= ~_columns_behind(used & near, steps, tape, context)
    if not lost.any():
        return False
    per_sample = lost.flatten(1).any(0) if tape.apart and lost.ndim > 1 else lost.flatten()
    columns = per_sample.nonzero()[:, 0].tolist()
    listed = ", ".join(map(str, columns[:8]))
    if len(columns) > 8:
        listed += f" and {len(columns) - 8:,} more"
    warn(
        f"{decisions[0].place} makes a decision from input columns that take no other path to the "
        f"output: {listed}. So they are zero, however much they matter. Pass categories and token "
        "ids as an integer input, as in knowmat.matrix(model, (numbers, ids))."
    )
    return True


def _keeps_entries_apart(call: Call) -> bool:
    if not call.pointwise and any(value.decided for value in call.values):
        return False  # An entry that the input itself does not select has a path all the same.
    is_move = call.frozen is not None or call.name in _MOVES
    return is_move or call.pointwise or rules.RULES.get(call.name, (None,))[0] is moved


def _validates(call: Call) -> bool:
    other = call.args.get("other")
    is_infinite = isinstance(other, float) and math.isinf(other)
    with_itself = other is not None and other is call.args.get("self")
    return call.name in _VALIDATIONS or is_infinite or with_itself


def _columns_behind(values: set[Value], steps: list[Call], tape: Tape, context: Context) -> Tensor:
    """Which of the input's entries reach these values through `steps`."""
    reached = {value: context.zeros(value.shape) + 1 for value in values}
    for call in reversed(steps):
        for out in (out for out in call.outputs if out in reached):
            if call.pointwise:
                pulled = [(v, reached[out].sum_to_size(v.shape)) for v in call.varying]
            else:
                pulled = []
                for source, path in rules.freeze(call, out, context).terms:
                    stack = reached[out][None]
                    for arrow in reversed(path):
                        stack = arrow.pull(stack)
                    pulled.append((source, stack[0]))
            for source, part in pulled:
                reached[source] = part.abs().sign() + reached.get(source, 0)
    return reached.get(tape.input, context.zeros(tape.input.shape)) != 0
