"""The self-check has to fail when the computation is wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import knowmat as km
from knowmat.contract.backends.dense import Dense
from knowmat.contract.backends.live import Live
from knowmat.quiver import Operator, Quiver
from tests.contract.test_live import wide_network
from tests.support import autograd_matrix, relative

BACKENDS = {"dense": Dense, "live": Live}


def swap_columns(out):
    out[..., [3, 50]] = out[..., [50, 3]]


def nudge(out):
    out[:, 1] *= 1.001


def poison(out):
    out[:, 1, 5] = torch.nan


USES = {
    "rows": lambda M: M.rows([0, 1]),
    "dense through the cut": lambda M: M.dense(),
    "factors": lambda M: list(M.slope.body()),
    "product": lambda M: torch.ones(2, 300).tril(200) @ M,
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("corrupt", [swap_columns, nudge, poison])
def test_a_corrupted_block_is_caught(backend, use, corrupt, monkeypatch):
    real = BACKENDS[backend].pull_rows

    def corrupted(self, quiver, seeds, out):
        real(self, quiver, seeds, out)
        corrupt(out)

    # With equal inputs a swap keeps every row sum, and only the probe can see it.
    x = torch.randn(1, 3, 20, 21)
    x.view(-1)[50] = x.view(-1)[3]
    M = km.matrix(wide_network(), x, backend=backend)
    USES[use](M)
    monkeypatch.setattr(BACKENDS[backend], "pull_rows", corrupted)
    with pytest.raises(km.Inexact, match="probe" if corrupt is swap_columns else "rounding"):
        USES[use](M)


def test_cancellation_inside_the_network_warns_but_is_no_error():
    M = km.matrix(lambda x: (x + 1e5) - 1e5, torch.tensor([0.3, 0.7]))
    with pytest.warns(RuntimeWarning, match="Rounding explains it"):
        M.dense()
    assert 1e-3 < M.residual < 1e-2


@pytest.mark.parametrize("use", [km.KnowledgeMatrix.dense, lambda M: torch.ones(2) @ M])
def test_a_miss_of_over_a_hundredth_is_refused_whatever_explains_it(use):
    M = km.matrix(lambda x: (x + 1e7) - 1e7, torch.tensor([0.7, 1.6]))
    with pytest.raises(km.Inexact, match=r"misses its logit by .* float64"):
        use(M)


def test_large_rounding_names_the_steepest_layer():
    model = nn.Sequential(nn.Linear(50, 20), nn.Sigmoid())
    x = 100 * torch.randn(50)
    model[0].bias.data = 1e-4 - model[0].weight.data @ x
    with pytest.raises(km.Inexact, match=r"steepest layer is `sigmoid` in module '1'"):
        km.matrix(model, x, rule="paper").dense()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "layer",
    [
        nn.AvgPool2d(128),
        nn.AvgPool2d(100, 28),
        nn.AdaptiveAvgPool2d(3),
        nn.Sequential(nn.GroupNorm(2, 4), nn.MaxPool2d(64)),
        lambda h: h.masked_fill(h < 0.1, torch.finfo().min).clamp(min=0).amax(3)[..., :5],
    ],
)
def test_rounding_on_flat_pictures_is_no_false_alarm(layer, seed):
    torch.manual_seed(seed)
    conv, x = nn.Conv2d(3, 4, 3, padding=1), torch.full((1, 128, 128, 3), 0.4).permute(0, 3, 1, 2)
    x[..., :9, :9] = torch.rand(3, 9, 9)
    M = km.matrix(lambda z: layer(conv(z)), x)
    M.dense()
    assert M.residual < 1e-3


@pytest.mark.parametrize("seed", range(8))
def test_the_most_negative_float_as_a_mask(seed):
    torch.manual_seed(seed)
    first, last, hidden = (
        nn.Linear(6, 6),
        nn.Linear(6, 3),
        torch.tensor([0, 1, 0, 1]).bool()[:, None],
    )
    M = km.matrix(
        lambda z: last(first(z).masked_fill(hidden, torch.finfo().min).max(1)[0]),
        torch.randn(1, 4, 6),
    )
    assert not M.grouped("token")[:, [1, 3]].any()


def ill_rounded(name, size):
    """Operations in which PyTorch's derivatives round far worse than their outputs' size says."""
    x = torch.rand(1, size, 3, 2, dtype=torch.float64)
    other = torch.rand_like(x)
    return x, {
        "grid": lambda g: F.grid_sample(other, 4 * g - 2, "bicubic", "border", False)[:, :2],
        "image": lambda z: F.grid_sample(z, 4 * other - 2, "bicubic", "reflection", False)[:, :2],
        "running": lambda z: (30 * z + 500).logcumsumexp(1),
    }[name]


@pytest.mark.parametrize("size", [3, 50])
@pytest.mark.parametrize("name", ["grid", "image", "running"])
def test_rounding_inside_an_operation_is_no_false_alarm(name, size):
    for _ in range(3):
        x, model = ill_rounded(name, size)
        M = km.matrix(model, x, rule="tangent").dense()
        assert relative(M, autograd_matrix(model, x)) < 1e-11


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-7), (torch.float32, 1e-2)])
def test_an_operator_whose_push_is_not_its_pull_is_caught(dtype, error, monkeypatch):
    real, x = Operator.push, torch.randn(300, dtype=dtype)
    km.matrix(lambda z: z.logcumsumexp(0), x, rule="tangent").dense()
    monkeypatch.setattr(Operator, "push", lambda self, v: real(self, v) * (1 + error))
    with pytest.raises(km.Inexact):
        km.matrix(lambda z: z.logcumsumexp(0), x, rule="tangent").dense()


@torch.library.custom_op("knowmat_check::running", mutates_args=())
def running(z: torch.Tensor) -> torch.Tensor:
    return z.logcumsumexp(0)


def test_a_slightly_wrong_rule_is_caught_behind_an_operator():
    km.register_rule(running)(lambda freeze, z: z.logcumsumexp(0) * (1 + 1e-10))
    with pytest.raises(km.Inexact, match="misses its logit"):
        km.matrix(running, torch.randn(300, dtype=torch.float64), rule="tangent").dense()


@pytest.fixture
def pushes(monkeypatch):
    """The number of vectors in each push."""
    counts, real = [], Quiver.push

    def counted(self, v, *rest, **options):
        counts.append(len(v))
        return real(self, v, *rest, **options)

    monkeypatch.setattr(Quiver, "push", counted)
    return counts


def test_few_rows_need_no_push_once_their_structure_has_been_probed(pushes):
    model, (x, y) = wide_network().double(), torch.randn(2, 1, 3, 20, 21).double()
    km.matrix(model, x, [0, 7]).dense()
    assert pushes == [1], "the probe"
    M = km.matrix(model, y, [3, 4])
    assert relative(M.dense(), autograd_matrix(model, y, [3, 4])) < 1e-12
    assert M.bias.equal(M.dense()[:, -1])
    assert pushes == [1]
    km.matrix(model, y, [3, 4, 5]).dense()
    assert pushes == [1, 1], "another job"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rows", [2, 20])
def test_going_without_the_probe_changes_no_bit(backend, rows):
    model, x = wide_network(), torch.randn(1, 3, 20, 21)
    first, second = (km.matrix(model, x, backend=backend) for _ in range(2))
    assert first.rows(range(rows)).equal(second.rows(range(rows)))
    assert first.bias.equal(second.bias)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("corrupt", [swap_columns, nudge, poison])
def test_rows_without_the_probe_are_still_checked(backend, corrupt, monkeypatch):
    model, (x, y) = wide_network(), torch.randn(2, 1, 3, 20, 21)
    km.matrix(model, x, [0, 1], backend=backend).dense()
    real = BACKENDS[backend].pull_rows

    def corrupted(self, quiver, seeds, out):
        bias = real(self, quiver, seeds, out)
        corrupt(out)
        return bias

    monkeypatch.setattr(BACKENDS[backend], "pull_rows", corrupted)
    with pytest.raises(km.Inexact, match="misses its logit"):
        km.matrix(model, y, [0, 1], backend=backend).dense()


def test_a_row_keeps_its_bias_and_never_takes_one_from_changed_weights():
    model, x = wide_network(), torch.randn(1, 3, 20, 21)
    M = km.matrix(model, x)
    rows = M.rows([5, 2])
    assert M.bias[[5, 2]].equal(rows[:, -1])

    few, unused = km.matrix(model, x, [5, 2]), km.matrix(model, x, [5, 2])
    few.dense()
    next(model.parameters()).data.mul_(2)
    assert few.bias.equal(rows[:, -1])
    with pytest.raises(km.InvalidInput, match="weights have changed"):
        _ = unused.bias


def test_a_few_outputs_of_a_vocabulary():
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 5000)).double()
    x, rows = torch.randn(1, 3, 6).double(), [17, 4999, 12_345]
    assert relative(km.matrix(model, x, rows).dense(), autograd_matrix(model, x, rows)) < 1e-12
