"""Detectors of adversarial examples. Every score is higher for a more suspect input.

Fit on clean data, tune on other data, and score on data that is neither.
"""

from knowmat.detect._detectors import DETECTORS, Detectors, fit, metrics
from knowmat.detect._lee import Lee, lee
from knowmat.detect._represent import REPRESENTATIONS, represent

__all__ = ["DETECTORS", "REPRESENTATIONS", "Detectors", "Lee", "fit", "lee", "metrics", "represent"]
