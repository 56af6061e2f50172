"""Rules that users give for their own operations."""

from collections.abc import Callable
from typing import Any, TypeVar

from knowmat.core.errors import InvalidInput
from knowmat.core.pytorch import qualified_name

Rule = TypeVar("Rule", bound=Callable[..., Any])

custom_rules: dict[str, Callable[..., Any]] = {}


def register_rule(op: Any) -> Callable[[Rule], Rule]:
    """Decorator: say how to freeze an operator that knowmat has no rule for, or replace its rule.

    The rule is called as `rule(freeze, *args, **kwargs)` with the operator's own arguments, and
    returns the same outputs, spelled in operations that knowmat knows. `freeze(t)` holds `t` at its
    present value. The model still runs the real operator, so a wrong rule fails the self-check.

        @knowmat.register_rule(torch.ops.mylib.gate)
        def gate(freeze, z):
            return z * freeze(torch.sigmoid(z))

    Args:
        op: a `torch.library.custom_op`, or anything in `torch.ops`.
    """
    name = qualified_name(op)
    if name is None:
        raise InvalidInput(
            f"register_rule takes an operator, and {op!r} is not one. Plain functions are traced "
            "through; to treat one as a unit, decorate it with torch.library.custom_op."
        )

    def register(rule: Rule) -> Rule:
        custom_rules[name] = rule
        return rule

    return register
