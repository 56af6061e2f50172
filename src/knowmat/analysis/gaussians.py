"""Gaussians of each class's features, and weighing the distances from them."""

from collections.abc import Callable

import numpy as np

from knowmat.core.errors import InvalidInput

Score = Callable[[np.ndarray], np.ndarray]
Gaussians = list[tuple[np.ndarray, np.ndarray]]

FEWEST = 3
"""Tuning needs this many examples of each kind, one for each fold of its cross-validation."""


def class_gaussians(clean: np.ndarray, groups: list[np.ndarray]) -> Gaussians:
    """The mean and the precision matrix of each class whose features vary."""
    from sklearn.covariance import LedoitWolf

    fits = [LedoitWolf().fit(clean[group]) for group in groups]
    gaussians = [(each.location_, each.precision_) for each in fits if each.precision_.any()]
    if not gaussians:
        raise InvalidInput("The features are constant within every class. Fit on varied inputs.")
    return gaussians


def squared(offsets: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Squared Mahalanobis lengths: (N, p) -> (N,)."""
    return ((offsets @ precision) * offsets).sum(1).clip(0)


def weigh(clean: np.ndarray, adversarial: np.ndarray) -> Score:
    """Logistic regression on two (N, layers) of distances, its penalty cross-validated."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if min(len(clean), len(adversarial)) < FEWEST:
        raise InvalidInput(
            f"Tuning needs at least {FEWEST} clean and {FEWEST} adversarial examples, not "
            f"{len(clean)} and {len(adversarial)}. Attack more inputs."
        )
    search = GridSearchCV(
        make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
        {"logisticregression__C": np.logspace(-2, 3, 6)},
        scoring="roc_auc",
        cv=FEWEST,
    )
    truth = np.arange(len(clean) + len(adversarial)) >= len(clean)
    return search.fit(np.concatenate([clean, adversarial]), truth).decision_function
