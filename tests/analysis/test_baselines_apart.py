"""What takes matrices or a rule, given a baseline."""

import copy

import pytest
import torch
from torch import nn

import knowmat as km
from tests.stores import secant_matrix
from tests.support import randomised


@pytest.fixture
def model():
    return randomised(nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))).double()


@pytest.fixture
def x():
    return torch.randn(5, 4, dtype=torch.float64)


@pytest.mark.parametrize("count", [1, 3])
def test_matrices_from_one_baseline_are_compared(model, x, count):
    b = x[2 : 2 + count]
    first, second = (km.matrix(model, one, baseline=b) for one in x[:2].split(1))
    expected = float((secant_matrix(model, x[1:2], b) - secant_matrix(model, x[:1], b)).norm())
    assert km.displacement(first, second).d_matrix == pytest.approx(expected, rel=1e-10)
    centroids = km.Centroids()
    centroids.add(first)
    assert list(centroids) == [int(model(x[:1]).argmax())]
    assert float(centroids.distances(second)) == pytest.approx(expected, rel=1e-10)
    single = km.matrix(copy.deepcopy(model).float(), x[1:2].float(), baseline=b.float())
    assert km.displacement(first, single).d_matrix == pytest.approx(expected, rel=1e-4)


def test_other_baselines_are_refused(model, x):
    x[:, 0] = 1e9  # A large column must not hide the others.
    first, centroids = km.matrix(model, x[:1], baseline=x[1]), km.Centroids()
    centroids.add(first, 0)
    for other, named in ((None, "no baseline"), (x[2], "other values"), (x[1:], "background")):
        second = km.matrix(model, x[:1], baseline=other)
        with pytest.raises(km.InvalidInput, match=named):
            km.displacement(first, second)
        for use in (centroids.add, centroids.predict):
            with pytest.raises(km.InvalidInput, match=named):
                use(second)


def test_group_sums_still_know_their_baseline(model, x, tmp_path):
    first, second = (
        km.compute(model, x[:2], tmp_path / str(i), baseline=x[i], group=[0, 0, 1, 1])
        for i in (2, 3)
    )
    expected = float((first["0"].dense() - first["1"].dense()).norm())
    assert km.displacement(first["0"], first["1"]).d_matrix == pytest.approx(expected)
    with pytest.raises(km.InvalidInput, match="other values"):
        km.displacement(first["0"], second["0"])


def test_what_takes_no_baseline_refuses_the_secant_rule(model, x):
    uses = {
        "penalty": lambda **rule: km.penalty(model, x, **rule),
        "equivariance_defect": lambda **rule: km.equivariance_defect(model, x[:1], abs, **rule),
        "represent": lambda **rule: km.detect.represent(model, x, "matrix", **rule),
        "a study": lambda **rule: km.studies.architectures([model, nn.Linear(4, 3)], x, **rule),
    }
    for name, use in uses.items():
        with pytest.raises(km.InvalidInput, match=f"'secant' .* {name} takes none"):
            use(rule="secant")
