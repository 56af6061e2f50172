"""Exact knowledge matrices of unmodified PyTorch models.

The names in `__all__` are the public API. Most load on first use, to keep the import quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from knowmat._errors import (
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
    from knowmat._api import features, matrices, matrix
    from knowmat._matrix import KnowledgeMatrix
    from knowmat.analysis.counterfactual import counterfactual
    from knowmat.analysis.crossings import crossings
    from knowmat.analysis.displacement import displacement
    from knowmat.analysis.equivariance import equivariance_defect
    from knowmat.analysis.pattern import hamming
    from knowmat.analysis.penalty import penalty
    from knowmat.analysis.regions import Centroids, class_region
    from knowmat.claims import audit
    from knowmat.io.matrix_file import load
    from knowmat.io.store import open_store
    from knowmat.runs.compute import compute
    from knowmat.trace.custom import register_rule

__version__ = "0.1.0"

__all__ = [
    "Centroids",
    "Inexact",
    "InvalidInput",
    "KnowledgeMatrix",
    "KnowmatError",
    "StoreError",
    "TooLarge",
    "TrainingMode",
    "UnsupportedOperation",
    "attacks",
    "audit",
    "class_region",
    "compute",
    "counterfactual",
    "crossings",
    "detect",
    "displacement",
    "equivariance_defect",
    "features",
    "hamming",
    "load",
    "matrices",
    "matrix",
    "open_store",
    "penalty",
    "register_rule",
    "similarity",
    "stats",
    "studies",
    "symmetry",
]

_HOMES = {
    "Centroids": "analysis.regions",
    "KnowledgeMatrix": "_matrix",
    "audit": "claims",
    "class_region": "analysis.regions",
    "compute": "runs.compute",
    "counterfactual": "analysis.counterfactual",
    "crossings": "analysis.crossings",
    "displacement": "analysis.displacement",
    "equivariance_defect": "analysis.equivariance",
    "features": "_api",
    "hamming": "analysis.pattern",
    "load": "io.matrix_file",
    "matrices": "_api",
    "matrix": "_api",
    "open_store": "io.store",
    "penalty": "analysis.penalty",
    "register_rule": "trace.custom",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"knowmat.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"knowmat.{name}")
    raise AttributeError(f"module 'knowmat' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
