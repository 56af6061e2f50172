"""The paper's studies. Each takes models and inputs and returns a `Result`."""

from knowmat.studies._architectures import architectures
from knowmat.studies._coherence import coherence
from knowmat.studies._counterfactual import counterfactual
from knowmat.studies._detection import detection
from knowmat.studies._invariance import invariance
from knowmat.studies._mechanism import mechanism
from knowmat.studies._result import Result
from knowmat.studies._result import blocks_of as blocks_of
from knowmat.studies._result import record_of as record_of

__all__ = [
    "Result", "architectures", "coherence", "counterfactual", "detection", "invariance",
    "mechanism",
]  # fmt: skip
