import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import knowmat as km
from tests.support import autograd_matrix, randomised, relative


@pytest.fixture
def model():
    return randomised(nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 4)).double())


@pytest.fixture
def batch():
    return torch.randn(30, 5, dtype=torch.float64)


def test_the_region_is_the_predicted_class(model, batch):
    predicted = model(batch).argmax(1)
    assert len(predicted.unique()) > 1
    assert torch.equal(km.class_region(km.matrices(model, batch)), predicted)
    matrix = km.matrix(model, batch[0], classes=[3, 2, 1, 0])
    assert km.class_region(matrix) == predicted[0]
    assert km.class_region(np.asarray(matrix)[::-1]) == predicted[0]


def test_a_tie_is_in_no_region():
    tie = torch.tensor([[1.0, 2.0], [3.0, 0.0], [0.0, 0.0]])
    assert km.class_region(tie) is None
    assert km.class_region(torch.stack([tie, -tie])).tolist() == [-1, 2]
    with pytest.raises(km.InvalidInput, match="boundary"):
        km.Centroids().add(tie)


@given(st.integers(0, 10**6), st.integers(1, 40))
def test_a_centroid_lies_in_its_region(seed, count):
    centroids = km.Centroids()
    centroids.add(torch.randn(count, 3, 4, generator=torch.Generator().manual_seed(seed)))
    assert all(km.class_region(mean) == label for label, mean in centroids.items())
    assert sum(centroids.counts.values()) == count


def test_streamed_centroids_classify_as_scikit_learn_does(model, batch):
    neighbors = pytest.importorskip("sklearn.neighbors")
    labels = torch.arange(30) % 3 * 7
    flat = torch.stack([autograd_matrix(model, x).flatten() for x in batch])
    oracle = neighbors.NearestCentroid().fit(flat, labels)
    centroids = km.Centroids()
    centroids.add(km.matrices(model, batch[:20]), labels[:20])
    for x, label in zip(batch[20:], labels[20:], strict=True):
        centroids.add(km.matrix(model, x), label)
    means = torch.stack(list(centroids.values())).flatten(1)
    assert centroids.counts == {0: 10, 7: 10, 14: 10}
    assert relative(means, oracle.centroids_) < 1e-13
    assert centroids.predict(km.matrices(model, batch)).tolist() == oracle.predict(flat).tolist()
    one = km.matrix(model, batch[0])
    assert centroids.predict(one) == oracle.predict(flat[:1])[0]
    assert relative(centroids.distances(one), (means - flat[0]).norm(dim=1)) < 1e-13


def test_matrices_larger_than_one_block():
    first, second = torch.randn(2, 3, 1 << 21)
    centroids = km.Centroids()
    centroids.add(torch.stack([first, second]), [0, 0])
    assert relative(centroids.distances(first)[0], (first.double() - second).norm() / 2) < 1e-12


def test_refusals_lose_nothing(model, batch):
    centroids = km.Centroids()
    with pytest.raises(km.InvalidInput, match="no centroids"):
        centroids.predict(torch.ones(4, 6))
    centroids.add(km.matrix(model, batch[0]), 1)
    for matrix, label, cause in [
        (torch.ones(4, 7), 0, "shape"),
        (km.matrix(model, batch[0], classes=[3, 2, 1, 0]), 0, "classes"),
        (km.matrix(model, batch[0], rule="tangent"), 0, "rule"),
        (torch.full((4, 6), torch.nan), 0, "NaN"),
        (torch.ones(2, 4, 6), [0], "2 in all"),
        (torch.ones(4, 6), "cat", "integer"),
        (torch.ones(6), 0, "shape"),
        ([torch.ones(4, 6)], 0, "list"),
    ]:
        with pytest.raises(km.InvalidInput, match=cause):
            centroids.add(matrix, label)
    assert centroids.counts == {1: 1}
