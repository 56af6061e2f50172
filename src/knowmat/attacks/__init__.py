"""Untargeted adversarial attacks, with budgets in [0, 1] pixel space.

An attack is any callable `(model, pixels, labels) -> pixels`. `run` applies one to a model that
takes normalised input, seeds it, and records for each sample whether it worked.
"""

from knowmat.attacks._adapter import TorchAttack
from knowmat.attacks._base import BuiltIn as BuiltIn
from knowmat.attacks._batch import Result
from knowmat.attacks._l2 import CW, DeepFool
from knowmat.attacks._linf import APGD, FGSM, PGD
from knowmat.attacks._names import NAMES, named
from knowmat.attacks._run import run
from knowmat.attacks._square import Square

__all__ = [
    "APGD", "CW", "FGSM", "NAMES", "PGD", "DeepFool", "Result", "Square", "TorchAttack", "named",
    "run",
]  # fmt: skip
