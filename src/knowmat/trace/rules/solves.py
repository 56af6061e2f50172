"""Linear systems. The matrix is frozen, as a denominator is, and the right side stays linear."""

from dataclasses import replace

from knowmat.trace.rules.affine import linear_in
from knowmat.trace.rules.base import Context, rule
from knowmat.trace.rules.derivative import by_tangent
from knowmat.trace.tape import Call, Frozen, Value

# Each solver's name for its right side.
RIGHT_SIDES = {
    "linalg_solve_triangular": "B",
    "triangular_solve": "self",
    "_linalg_solve_ex": "B",
    "cholesky_solve": "self",
    "linalg_lu_solve": "B",
    "linalg_lstsq": "b",
}


@rule("nonlinear", " ".join(RIGHT_SIDES))
def _solve(call: Call, out: Value, context: Context) -> Frozen:
    right = call[RIGHT_SIDES[call.name]]
    curved = sum(value.varying for value in call.values) > 1
    if out is not call.outputs[0] or not right.varying or (curved and context.tangent):
        return by_tangent(call, out, context)
    # One tensor may be both arguments, and is frozen only as the matrix.
    stand_in = replace(right)
    call = replace(call, args=call.args | {RIGHT_SIDES[call.name]: stand_in})
    ((_, path),) = linear_in(call, out, context, [stand_in]).terms
    return Frozen([(right, path)], curved=curved)
