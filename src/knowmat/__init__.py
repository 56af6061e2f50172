"""Exact knowledge matrices of unmodified PyTorch models.

The names in `__all__` are the public API. Most load on first use, to keep the import quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from knowmat.core.about import __version__ as __version__
from knowmat.core.errors import (
    Inexact,
    InvalidInput,
    KnowmatError,
    StoreError,
    TooLarge,
    TrainingMode,
    UnsupportedOperation,
)

if TYPE_CHECKING:
    from knowmat import attacks, detect, similarity, stats, studies, symmetry
    from knowmat.analysis.counterfactual import counterfactual
    from knowmat.analysis.crossings import crossings
    from knowmat.analysis.displacement import displacement
    from knowmat.analysis.equivariance import equivariance_defect
    from knowmat.analysis.pattern import hamming
    from knowmat.analysis.penalty import penalty
    from knowmat.analysis.regions import Centroids, class_region
    from knowmat.api.functions import features, matrices, matrix
    from knowmat.api.matrix import KnowledgeMatrix
    from knowmat.api.prepare import prepare
    from knowmat.causal.attribution import Attribution
    from knowmat.causal.circuits.function import circuit
    from knowmat.causal.circuits.result import Circuit
    from knowmat.causal.editing.function import intervene
    from knowmat.causal.faithfulness import faithfulness
    from knowmat.causal.loading import load
    from knowmat.causal.patching import patching
    from knowmat.claims.audit import audit
    from knowmat.explain.function import explain
    from knowmat.runs.compute import compute
    from knowmat.store.folder import open_store
    from knowmat.trace.custom import register_rule

__all__ = [
    "Attribution", "Centroids", "Circuit", "Inexact", "InvalidInput", "KnowledgeMatrix",
    "KnowmatError", "StoreError", "TooLarge", "TrainingMode", "UnsupportedOperation", "attacks",
    "audit", "circuit", "class_region", "compute", "counterfactual", "crossings", "detect",
    "displacement", "equivariance_defect", "explain", "faithfulness", "features", "hamming",
    "intervene", "load", "matrices", "matrix", "open_store", "patching", "penalty", "prepare",
    "register_rule", "similarity", "stats", "studies", "symmetry",
]  # fmt: skip

_HOMES = {
    "Attribution": "causal.attribution",
    "Centroids": "analysis.regions",
    "Circuit": "causal.circuits.result",
    "KnowledgeMatrix": "api.matrix",
    "audit": "claims.audit",
    "circuit": "causal.circuits.function",
    "class_region": "analysis.regions",
    "compute": "runs.compute",
    "counterfactual": "analysis.counterfactual",
    "crossings": "analysis.crossings",
    "displacement": "analysis.displacement",
    "equivariance_defect": "analysis.equivariance",
    "explain": "explain.function",
    "faithfulness": "causal.faithfulness",
    "features": "api.functions",
    "hamming": "analysis.pattern",
    "intervene": "causal.editing.function",
    "load": "causal.loading",
    "matrices": "api.functions",
    "matrix": "api.functions",
    "open_store": "store.folder",
    "patching": "causal.patching",
    "penalty": "analysis.penalty",
    "prepare": "api.prepare",
    "register_rule": "trace.custom",
}

# The first import of the package `explain` would set that name here, in the function's place.
import_module("knowmat.explain")
globals().pop("explain", None)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"knowmat.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"knowmat.{name}")
    raise AttributeError(f"module 'knowmat' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
