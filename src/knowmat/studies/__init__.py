"""The paper's studies. Each takes models and inputs and returns a `Result`."""

from knowmat.studies._result import Result
from knowmat.studies.architectures import architectures
from knowmat.studies.coherence import coherence
from knowmat.studies.counterfactual import counterfactual
from knowmat.studies.detection import detection
from knowmat.studies.invariance import invariance
from knowmat.studies.mechanism import mechanism

__all__ = [
    "Result",
    "architectures",
    "coherence",
    "counterfactual",
    "detection",
    "invariance",
    "mechanism",
]
