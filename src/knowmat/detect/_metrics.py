"""How well scores separate adversarial inputs (the positives) from clean ones."""

from typing import Any

import numpy as np

from knowmat.analysis.detector_data import array, require_sklearn


def metrics(clean: Any, adversarial: Any) -> dict[str, float]:
    """`auroc`, `aupr` and `fpr95` (clean inputs flagged when 95% of attacks are) from two (N,)."""
    require_sklearn()
    from sklearn.metrics import auc, average_precision_score, roc_curve

    negatives, positives = array(clean, "clean", 1), array(adversarial, "adversarial", 1)
    scores = np.concatenate([negatives, positives])
    truth = np.arange(len(scores)) >= len(negatives)
    false, true, _ = roc_curve(truth, scores, drop_intermediate=False)
    return {
        "auroc": float(auc(false, true)),
        "aupr": float(average_precision_score(truth, scores)),
        "fpr95": float(false[np.argmax(true >= 0.95)]),
    }
