import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import knowmat as km
from knowmat.api.batch_matrices import batch_matrices
from tests.support import autograd_matrix, randomised, relative


def network():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(24, 6), nn.ReLU(), nn.Linear(6, 20))
    return randomised(model, (3, 6, 8)).double()


@pytest.fixture
def case():
    model, x = network(), torch.randn(1, 3, 6, 8, dtype=torch.float64)
    x[0, 0, 2, 2] = 0
    return km.matrix(model, x), autograd_matrix(model, x), model


def test_what_is_known_before_any_row(case):
    M, expected, model = case
    assert (M.shape, M.classes, M.rule, M.residual) == ((20, 145), tuple(range(20)), "chord", None)
    assert torch.equal(M.logits, model(M.input)[0])
    assert relative(M.bias, expected[:, -1]) < 1e-12
    M.rows([3])
    assert 0 <= M.residual < 1e-13


def test_tensors(case):
    M, expected, model = case
    assert relative(np.asarray(M), expected) < 1e-12
    assert relative(M.rows([7, 2, 7]), expected[[7, 2, 7]]) < 1e-12
    assert relative(M.centered(), expected - expected.mean(0)) < 1e-12
    assert relative(torch.cat(list(M.blocks())), expected) < 1e-12
    jacobian = torch.func.jacrev(model)(M.input).reshape(20, -1).detach()
    assert relative(M.effective(), torch.cat([jacobian, expected[:, -1:]], 1)) < 1e-12


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray])
@pytest.mark.parametrize("more", [(), (3,)])
def test_products(case, kind, more):
    M, expected, _ = case
    u, v = torch.randn(*more, 20).double(), torch.randn(145, *more).double()
    for product, truth in ((kind(u) @ M, u @ expected), (M @ kind(v), expected @ v)):
        assert isinstance(product, type(kind(u)))
        assert relative(product, truth) < 1e-12
    with pytest.raises(km.InvalidInput, match="145 numbers"):
        M @ kind(v[:-1])


def test_a_lazy_matrix_copies_but_does_not_pickle(case):
    M, expected, _ = case
    assert relative(copy.deepcopy(M).dense(), expected) < 1e-12
    with pytest.raises(km.InvalidInput, match="save"):
        pickle.dumps(M)


def test_chosen_classes_are_addressed_by_output_index(case):
    whole, expected, model = case
    M = km.matrix(model, whole.input, classes="top3")
    assert list(M.classes) == whole.logits.topk(3).indices.tolist()
    assert relative(M.dense(), expected[list(M.classes)]) < 1e-12
    assert relative(M.rows(M.classes[2:]), expected[list(M.classes[2:])]) < 1e-12
    with pytest.raises(km.InvalidInput, match="no row for output"):
        M.rows([int(whole.logits.argmin())])


def test_groups_keep_the_row_sums(case):
    M, expected, _ = case
    maps = expected[:, :-1].view(20, 3, 6, 8)
    mask = torch.arange(8).expand(6, 8) >= 3
    sums = {
        "pixel": maps.sum(1),
        "token": maps.sum(3),
        "patch": nn.functional.avg_pool2d(maps.sum(1), 4, ceil_mode=True, divisor_override=1),
        mask: torch.stack([maps[..., :3].sum((1, 2, 3)), maps[..., 3:].sum((1, 2, 3))], 1),
    }
    for by, truth in sums.items():
        grouped = M.grouped(by, patch=4)
        assert relative(grouped[:, :-1], truth.flatten(1)) < 1e-12
        assert relative(grouped.sum(1), M.logits) < 1e-12
    for bad in ("word", torch.zeros(5, 5, dtype=torch.long), mask * 0.5, -mask.long()):
        with pytest.raises(km.InvalidInput):
            M.grouped(bad)


@given(st.integers(0, 10**6), st.floats(0.1, 10))
def test_the_matrix_depends_on_the_function_and_not_on_the_weights(seed, factor):
    torch.manual_seed(seed)
    model, x = network(), torch.randn(1, 3, 6, 8, dtype=torch.float64)
    before, order = km.matrix(model, x).dense(), torch.randperm(6)
    for p in model[5].parameters():
        p.data = p.data[order] * factor
    model[7].weight.data = model[7].weight.data[:, order] / factor
    assert relative(km.matrix(model, x).dense(), before) < 1e-12


BATCHES = {
    "independent": lambda m: m,
    "fixed batch size": lambda m: lambda x: m(x.view(1, 3, 6, 8)),
    "branching": lambda m: lambda x: m(x if x.sum() > 0 else 2 * x),
    "frozen statistic of the batch": lambda m: lambda x: m(x / x.abs().max()),
    "later samples see earlier ones": lambda m: lambda x: m(x.cumsum(0)),
    "a constant for each position": lambda m: (
        lambda x: m(x + torch.arange(len(x)).view(-1, 1, 1, 1))
    ),
    "samples last in the output": lambda m: lambda x: m(x).T,
}


@pytest.mark.parametrize("name", BATCHES)
def test_matrices_equal_one_matrix_for_each_sample(name):
    model, batch = BATCHES[name](network()), torch.randn(7, 3, 6, 8, dtype=torch.float64)
    batch[0] *= 3
    expected = torch.stack([km.matrix(model, x[None], [4, 1]).dense() for x in batch])
    assert relative(km.matrices(model, batch, [4, 1]), expected) < 1e-12
    expected = torch.cat([km.features(model, x[None]) for x in batch])
    assert relative(km.features(model, batch), expected) < 1e-12


@pytest.mark.parametrize("backend", ["dense", "live"])
@pytest.mark.parametrize("max_memory", [None, 400_000])
def test_matrices_are_vectorised(backend, max_memory):
    model, batch, sizes = network().float(), torch.randn(30, 3, 6, 8), []
    expected = torch.stack([autograd_matrix(model, x[None]) for x in batch])
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    actual = km.matrices(model, batch, backend=backend, max_memory=max_memory)
    assert relative(actual, expected) < 1e-5
    assert len(sizes) < 12
    assert (max(sizes) < 30) == (max_memory is not None)
    last = batch_matrices(model, batch, backend=backend)[-1]
    assert relative(last.dense(), expected[-1]) < 1e-5
    assert last.residual < 1e-5


def test_each_sample_of_a_batch_has_its_own_top_classes():
    model, batch = network(), 5 * torch.randn(6, 3, 6, 8).double()
    tops = model(batch).topk(3).indices.tolist()
    assert len(set(map(tuple, tops))) > 1
    expected = [autograd_matrix(model, x[None], top) for x, top in zip(batch, tops, strict=True)]
    assert relative(km.matrices(model, batch, "top3"), torch.stack(expected)) < 1e-12
    assert [list(M.classes) for M in batch_matrices(model, batch, "top3")] == tops


def test_features_are_the_input_of_the_last_weight_layer_on_the_way_to_the_output():
    model, unused = network(), nn.Linear(20, 2).double()
    batch = torch.randn(5, 3, 6, 8, dtype=torch.float64)

    def with_side_head(x):
        y = model(x)
        return y.log_softmax(1), unused(y)

    assert relative(km.features(with_side_head, batch), model[:-1](batch).detach()) < 1e-14
    with pytest.raises(km.UnsupportedOperation, match="no linear or convolutional layer"):
        km.features(torch.relu, batch)
