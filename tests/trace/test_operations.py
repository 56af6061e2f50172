"""Distances, solves, products and losses, against oracles that freeze with `detach`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import knowmat as km
from knowmat.trace.rules import distances
from tests.support import autograd_matrix, relative
from tests.trace.oracles import check, chord, constant, half_each, other


def by_norms(a, b, p=2):
    return (a[..., None, :] - b[..., None, :, :]).norm(p, -1)


@pytest.mark.parametrize("p", [1, 1.5, 2, torch.inf])
@pytest.mark.parametrize("count", [3, 40], ids=["few", "by matrix product"])
@pytest.mark.parametrize("room", [1 << 23, 100], ids=["small", "large"])
def test_distances_are_norms_of_differences(p, count, room, monkeypatch):
    monkeypatch.setattr(distances, "_ROOM", room)
    centres = constant(2, 1, count, 8)
    check(lambda z: torch.cdist(z, centres, p), lambda z: by_norms(z, centres, p), (2, 3, 8))
    check(lambda z: torch.cdist(centres[0, 0], z, p), lambda z: by_norms(centres[0, 0], z, p))
    check(lambda z: torch.cdist(z, other(z)[:4], p), lambda z: by_norms(z, other(z)[:4], p))


@pytest.mark.parametrize("room", [1 << 23, 100], ids=["small", "large"])
@pytest.mark.parametrize("backend", ["dense", "live"])
def test_a_point_at_no_distance_has_no_slope(room, backend, monkeypatch):
    monkeypatch.setattr(distances, "_ROOM", room)
    x = torch.randn(1, 30, 8) + 5
    M = km.matrix(lambda z: torch.cdist(z, z)[0, :2], x, backend=backend).dense()
    expected = autograd_matrix(lambda z: by_norms(z, z)[0, :2], x.double())
    assert relative(M[:, :-1], expected[:, :-1]) < 1e-5
    assert not M[0, :-1].abs().max() > 1e-5


@pytest.mark.parametrize("p", [1, 2, 3])
def test_pdist_and_dist(p):
    first, second = torch.triu_indices(5, 5, 1)
    check(lambda z: F.pdist(z, p), lambda z: (z[first] - z[second]).norm(p, -1))
    check(lambda z: torch.dist(z, constant(8), p), lambda z: (z - constant(8)).norm(p))


def test_hypot_is_a_norm():
    check(lambda z: torch.hypot(z, other(z)))


def triangle(a):
    return a.tril() / 4 + 2 * torch.eye(len(a))


SOLVERS = {
    "triangular": lambda a, b: torch.linalg.solve_triangular(triangle(a), b, upper=False),
    "unit triangular, from the right": lambda a, b: torch.linalg.solve_triangular(
        a / 4, b.mT, upper=True, left=False, unitriangular=True
    ),
    "general": lambda a, b: torch.linalg.solve(a + 5 * torch.eye(len(a)), b),
    "one vector": lambda a, b: torch.linalg.solve(a + 5 * torch.eye(len(a)), b[:, 0]),
    "cholesky": lambda a, b: torch.cholesky_solve(b, triangle(a)),
    "lu": lambda a, b: torch.linalg.lu_solve(*torch.linalg.lu_factor(triangle(a)), b),
    "least squares": lambda a, b: torch.linalg.lstsq(a[:, :3], b).solution,
    "inverse": lambda a, b: triangle(a).inverse() @ b,
}


@pytest.mark.parametrize("name", SOLVERS)
def test_the_matrix_of_a_solve_is_frozen(name):
    solve = SOLVERS[name]
    check(lambda z: solve(constant(5, 5), z))
    check(lambda z: solve(z[:, :5], other(z)), lambda z: solve(z[:, :5].detach(), other(z)))


def test_a_large_solve_and_a_tensor_on_both_sides():
    solve = SOLVERS["triangular"]
    check(lambda z: solve(z[:, :20], z)[-2:], lambda z: solve(z[:, :20].detach(), z)[-2:], (20, 24))

    def both(z, hold=lambda z: z):
        return torch.linalg.solve_triangular(hold(z), z, upper=True)

    check(both, lambda z: both(z, torch.detach), (4, 4))


def shared(product, counts):
    """`product`, with its derivative divided among its factors."""
    return lambda z: (lambda y: y.detach() + (y - y.detach()) / counts)(product(z))


@pytest.mark.parametrize("zeros", [False, True])
def test_the_factors_of_a_product_share_it(zeros):
    def factors(z):
        return (z + 0.7).relu() if zeros else z

    for product, counts, shape in (
        (lambda z: factors(z).prod(0), 5, (5, 8)),
        (lambda z: factors(z).prod(-1, keepdim=True), 3, (9, 3)),
        (lambda z: factors(z).cumprod(1), torch.arange(1, 9), (5, 8)),
        (lambda z: factors(z).cumprod(1)[-3:], torch.arange(1, 9), (40, 8)),
    ):
        check(product, shared(product, counts), shape)
    check(torch.prod, lambda z: half_each(z[0], z[1]), (2,))


def test_sums_skip_nan():
    def holed(z):
        return torch.where(z > -0.5, z, torch.nan)

    check(lambda z: holed(z).nansum(1, keepdim=True))
    check(lambda z: holed(z).nansum() + holed(z).nanmean(-1))


def test_cross_product():
    def cross(a, b):
        return torch.linalg.cross(a, b, dim=0)

    check(lambda z: cross(z, constant(3, 1)), shape=(3, 8))
    check(lambda z: cross(z, other(z)), lambda z: half_each(z, other(z), cross), (3, 8))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, {"include_last_offset": True}])
def test_bags_of_embeddings(mode, options):
    indices, offsets = torch.tensor([1, 4, 0, 0, 1, 3, 2]), torch.tensor([0, 2, 2, 4, 5, 7])
    check(lambda z: F.embedding_bag(indices, z, offsets, mode=mode, **options))


def test_bags_with_weights_that_follow_the_input():
    indices = torch.tensor([[1, 4, 0], [0, 3, 3]])

    def bags(table, weights):
        return F.embedding_bag(indices, table, mode="sum", per_sample_weights=weights)

    check(lambda z: bags(constant(5, 4), z), shape=(2, 3))
    check(lambda z: bags(z, z[:2, :3]), lambda z: half_each(z, z[:2, :3], bags))


TARGET, WEIGHT = constant(5, 8).sigmoid(), constant(8, seed=2).exp()


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(
    ("loss", "options", "of_the_miss"),
    [
        (F.huber_loss, {"delta": 0.7}, True),
        (F.smooth_l1_loss, {"beta": 0.7}, True),
        (F.soft_margin_loss, {}, False),
        (F.binary_cross_entropy, {"weight": WEIGHT}, False),
        (F.binary_cross_entropy_with_logits, {"weight": WEIGHT, "pos_weight": 2 * WEIGHT}, False),
    ],
    ids=lambda item: getattr(item, "__name__", ""),
)
def test_a_loss_is_an_activation_and_a_reduction(loss, options, of_the_miss, reduction):
    def given(z):
        return z.sigmoid() if loss is F.binary_cross_entropy else z

    def frozen(z):
        fused = F.binary_cross_entropy_with_logits if loss is F.binary_cross_entropy else loss
        z, target = (z - TARGET, 0 * TARGET) if of_the_miss else (z, TARGET)
        losses = chord(lambda z: fused(z, target, reduction="none", **options))(z)
        return {"none": losses, "mean": losses.mean(), "sum": losses.sum()}[reduction]

    check(lambda z: loss(given(z), TARGET, reduction=reduction, **options), frozen)


def test_probabilities_near_zero_are_no_false_alarm():
    def model(p):
        return F.binary_cross_entropy(p**6, target, reduction="none")

    x, target = torch.rand(2, 300, dtype=torch.float64)
    assert relative(km.matrix(model, x, rule="tangent").dense(), autograd_matrix(model, x)) < 1e-11


@pytest.mark.parametrize(
    "divide",
    [
        lambda z: torch.ones(8) / z,
        lambda z: torch.ones_like(z) / z,
        lambda z: torch.ones(5, 8).double().div_(z),
        lambda z: torch.addcdiv(torch.zeros(1), torch.ones(1), z),
        lambda z: torch.div(1, z),
        lambda z: 1 / z,
    ],
)
def test_a_constant_over_the_input_is_an_activation(divide):
    check(lambda z: divide(1 + z**2) + z, lambda z: 1 / (1 + z * z.detach()) + z)


@pytest.mark.parametrize("sign", [torch.sgn, torch.sign])
def test_a_sign_is_a_gate(sign):
    check(lambda z: sign(z) * z.abs().sqrt(), lambda z: z.sign() * chord(torch.sqrt)(z.abs()))
    check(lambda z: sign(z) + z, lambda z: chord(sign)(z) + z)


@pytest.mark.parametrize(
    "function",
    [
        lambda z: torch.cdist(z, constant(3, 4)),
        lambda z: z.cumprod(1) + z.prod(1, keepdim=True),
        lambda z: torch.linalg.solve(constant(2, 2), z),
        lambda z: F.huber_loss(z, constant(2, 4)),
    ],
)
def test_a_batch_gives_each_sample_its_own_matrix(function):
    model = nn.Linear(4, 4).double()

    def each(x):
        return torch.stack([function(sample) for sample in model(x)]).reshape(len(x), -1)

    xs = constant(3, 2, 4, seed=5)
    for x, M in zip(xs, km.matrices(each, xs), strict=True):
        assert relative(M, km.matrix(each, x[None]).dense()) < 1e-10


@pytest.mark.parametrize("largest", [torch.max, torch.min])
def test_a_branch_on_the_largest_entry(largest):
    x = torch.tensor([[9.0, 8.0]])
    M = km.matrix(lambda z: 2 * z if largest(z) > 5 else z, x)
    assert M.dense().equal(torch.tensor([[18.0, 0, 0], [0, 16, 0]]))
