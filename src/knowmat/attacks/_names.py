"""The paper's sixteen attacks by name, and names with settings such as `pgd:eps=4/255`."""

from dataclasses import fields
from fractions import Fraction
from typing import Any

from knowmat.attacks._adapter import TorchAttack
from knowmat.attacks._base import BuiltIn
from knowmat.attacks._l2 import CW, DeepFool
from knowmat.attacks._linf import APGD, FGSM, PGD
from knowmat.attacks._square import Square
from knowmat.core.errors import InvalidInput
from knowmat.models.pixels import Attack

_CLASSES: tuple[type[BuiltIn], ...] = (FGSM, PGD, CW, DeepFool, APGD, Square)
_TORCHATTACKS = "GN EOTPGD MIFGSM VMIFGSM APGDT FAB Pixle SPSA EADL1 EADEN"
BUILT_IN = {attack.__name__.lower(): attack for attack in _CLASSES}
BORROWED = {name.lower(): name for name in _TORCHATTACKS.split()}
NAMES = (*BUILT_IN, *BORROWED)
"""The six built-in attacks, then the ten that need torchattacks."""


def named(spec: str, /, **settings: Any) -> Attack:
    """The attack `name` or `name:key=value,...`. Settings in `spec` override the keywords."""
    written, _, rest = spec.partition(":")
    if (name := written.strip().lower()) not in NAMES:
        raise InvalidInput(f"There is no attack {written!r}. Choose among {', '.join(NAMES)}.")
    for part in filter(None, rest.split(",")):
        key, equals, value = part.partition("=")
        if not equals:
            raise InvalidInput(
                f"Cannot read the attack {spec!r}. Write it as pgd:eps=4/255,steps=5."
            )
        settings[key.strip()] = _value(value.strip())
    if name in BORROWED:
        return TorchAttack(BORROWED[name], **settings)
    known = [field.name for field in fields(BUILT_IN[name])]
    if unknown := [key for key in settings if key not in known]:
        raise InvalidInput(f"{name} has no setting {unknown[0]!r}; it has {', '.join(known)}.")
    return BUILT_IN[name](**settings)


def _value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return int(text) if text.isdecimal() else float(Fraction(text) if "/" in text else text)
    except (ValueError, ZeroDivisionError):
        return text
