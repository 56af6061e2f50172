"""The default chord starts at f(0), so that its slope is bounded and has the function's sign."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import knowmat as km
from tests.support import autograd_matrix, relative
from tests.trace.oracles import chord

pytestmark = pytest.mark.filterwarnings("ignore:The model ends in")

# Each rises with its argument.
RISING = {
    "sigmoid": torch.sigmoid,
    "hard sigmoid": F.hardsigmoid,
    "softplus": F.softplus,
    "log-sigmoid": F.logsigmoid,
    "exp": torch.exp,
    "normal distribution": torch.special.ndtr,
    "minus erfc": lambda z: -torch.erfc(z),
    "spelled sigmoid": lambda z: 1 / (1 + torch.exp(-z)),
    "spelled softplus": lambda z: torch.log(1 + z.exp()),
    "log of a sigmoid": lambda z: z.sigmoid().log(),
    "softmax": lambda z: torch.stack([z, torch.zeros_like(z)]).softmax(0)[0],
    "log-softmax": lambda z: torch.stack([torch.zeros_like(z), -z]).log_softmax(0)[0],
}


@pytest.mark.parametrize("name", RISING)
@pytest.mark.parametrize("second", [2.0, 1.001, 1.0000001, 1.0, 0.999, -1.5])
def test_a_rising_function_of_a_difference(name, second):
    x = torch.tensor([1.0, second])
    M = km.matrix(lambda x: RISING[name](x[:1] - x[1:]), x)
    first, other, _ = M.effective()[0].tolist()
    assert 0.02 < first < 5 and other == pytest.approx(-first, rel=1e-5)
    assert float(M.dense().sum()) == pytest.approx(float(M.logits), abs=1e-6)


@given(st.floats(-30, 30, width=32), st.integers(-12, 0))
def test_a_sigmoids_slope_keeps_its_digits_near_zero(number, power):
    z = torch.tensor([number * 10.0**power])
    half = z.double() / 2
    exact = 0.25 if not half else float(half.tanh() / half) / 4
    slope, bias = km.matrix(torch.sigmoid, z).effective()[0].tolist()
    assert slope == pytest.approx(exact, rel=1e-4)
    assert bias == pytest.approx(0.5, abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_does_not_round_the_slope_away(dtype):
    z = torch.tensor([1e-4, -3e-3, 0.02], dtype=dtype)
    assert relative(km.matrix(torch.sigmoid, z).effective().diagonal(), [0.25] * 3) < 1e-3


@pytest.mark.parametrize(
    "f", [torch.log, torch.log10, torch.reciprocal, torch.rsqrt, torch.lgamma, lambda z: 3 / z]
)
def test_a_function_with_no_value_at_zero_takes_its_tangent(f):
    x = torch.tensor([1e-3, 0.4, 1.0, 7.0], dtype=torch.float64)
    assert relative(km.matrix(f, x).dense(), autograd_matrix(f, x)) < 1e-12


def picked(p):
    return p[[2, 0]].clamp(min=1e-30) * 3


@pytest.mark.parametrize(
    ("spelled", "fused"),
    [
        (lambda z: z.softmax(0).log(), lambda z: z.log_softmax(0)),
        (lambda z: picked(z.softmax(0)).log(), lambda z: z.log_softmax(0)[[2, 0]] + np.log(3)),
        (lambda z: z.sigmoid().log(), F.logsigmoid),
        (lambda z: 1 / (1 + torch.exp(-z)), torch.sigmoid),
        (lambda z: torch.log(1 + z.exp()), F.softplus),
        (lambda z: z.exp().log(), torch.clone),
        (lambda z: ((1 + (z / 4).tanh()) / 2).log(), lambda z: F.logsigmoid(z / 2)),
        (
            lambda z: F.binary_cross_entropy(z.sigmoid(), torch.ones_like(z)),
            lambda z: -F.logsigmoid(z).mean(),
        ),
    ],
)
@pytest.mark.parametrize("first", [0.0, 1e-9, 0.7, -15.0, 15.0])
def test_after_an_activation_it_starts_where_that_does(spelled, fused, first):
    z = torch.tensor([first, 0.5, -1.0], dtype=torch.float64)
    assert relative(km.matrix(spelled, z).effective(), km.matrix(fused, z).effective()) < 1e-7
    assert relative(km.matrix(spelled, z.float()).dense(), km.matrix(fused, z).dense()) < 1e-4


@pytest.mark.parametrize("p", [lambda z: z.sigmoid() ** 2, lambda z: z.sigmoid() * z.exp()])
def test_the_logarithm_of_a_power_or_a_product_keeps_its_order_and_size(p):
    z = torch.tensor([-1.0, -3.0, -6.0, -10.0], dtype=torch.float64)
    shares, whole = km.matrix(lambda z: p(z).log(), z).dense().diagonal(), (p(z) / p(0 * z)).log()
    assert (shares.diff() < 0).all() and (shares / whole > 0.4).all() and (shares / whole < 1).all()


def test_cross_entropy_takes_its_tangent_where_the_start_is_no_probability():
    def loss(p):
        return F.binary_cross_entropy(3 * p, torch.ones_like(p))

    z = torch.tensor([-3.0], dtype=torch.float64)
    expected = autograd_matrix(lambda z: loss(chord(torch.sigmoid)(z)), z)
    assert relative(km.matrix(lambda z: loss(z.sigmoid()), z).dense(), expected) < 1e-12


@pytest.mark.parametrize("f", [torch.log, torch.reciprocal, torch.rsqrt])
def test_an_epsilon_after_tanh_is_no_start(f):
    z = torch.tensor([0.7, 1.3], dtype=torch.float64)
    expected = autograd_matrix(lambda z: f(chord(torch.tanh)(z) + 1e-8), z)
    assert relative(km.matrix(lambda z: f(z.tanh() + 1e-8), z).dense(), expected) < 1e-12


def test_cross_entropy_of_a_probability_that_underflows():
    M = km.matrix(
        lambda z: F.binary_cross_entropy(z.sigmoid(), torch.ones(1)), torch.tensor([-120.0])
    )
    assert relative(M.dense(), [[100 - np.log(2), np.log(2)]]) < 1e-5


def test_a_function_with_no_derivative_in_autograd_still_has_a_chord():
    x, f = torch.tensor([0.5, 2.0], dtype=torch.float64), torch.special.spherical_bessel_j0
    expected = torch.cat([torch.diag(x.sin() / x - 1), torch.ones(2, 1)], 1)
    assert relative(km.matrix(f, x).dense(), expected) < 1e-12


@given(st.lists(st.floats(-40, 40), min_size=2, max_size=6), st.floats(-100, 100))
def test_a_softmax_starts_from_equal_logits_and_ignores_a_shift(logits, shift):
    z = torch.tensor(logits, dtype=torch.float64)
    slopes = km.matrix(lambda z: z.softmax(0), z).effective()
    shifted = km.matrix(lambda z: z.softmax(0), z + shift).effective()
    torch.testing.assert_close(shifted, slopes)
    torch.testing.assert_close(slopes[:, -1], torch.full_like(z, 1 / len(z)))
    own = torch.eye(len(z), dtype=torch.bool)
    assert (slopes[:, :-1][own] > 0).all() and (slopes[:, :-1][~own] < 0).all()


@pytest.mark.parametrize("mask", [-torch.inf, -1e9, torch.finfo().min])
def test_masked_logits_take_no_part(mask):
    z, hidden = torch.tensor([0.3, 5.0, -1.0, 2.0]), torch.tensor([0.0, mask, 0.0, 0.0])
    found = km.matrix(lambda z: (z + hidden).softmax(0), z).dense()
    without = km.matrix(lambda z: z.softmax(0), z[[0, 2, 3]]).dense()
    assert not found[1].any() and not found[:, 1].any()
    assert relative(found[[0, 2, 3]][:, [0, 2, 3, 4]], without) < 1e-6


@pytest.mark.parametrize("rule", ["chord", "hybrid"])
def test_patching_a_sigmoid_has_the_sign_of_the_real_change(rule):
    model = nn.Sequential(nn.Linear(2, 1, bias=False), nn.Sigmoid())
    model[0].weight.data = torch.tensor([[1.0, -1.0]])
    clean, corrupt = torch.tensor([[2.0, 1.0]]), torch.tensor([[1.0, 1.1]])
    real = (model(clean) - model(corrupt)).item()
    estimate = km.patching(model, clean, corrupt, "0", rule=rule)["0"].sum().item()
    assert estimate == pytest.approx(real, rel=0.1)


@pytest.mark.filterwarnings("ignore:Rows sum to the logits only")
def test_a_saturated_sigmoid_is_not_refused():
    M = km.matrix(lambda x: 100 * torch.sigmoid(x[:1] - x[1:]), torch.tensor([1.0, 31.0]))
    assert relative(M.dense(), [[50 / 30, -50 * 31 / 30, 50]]) < 1e-6


@pytest.mark.filterwarnings("ignore:Rows sum to the logits only")
@pytest.mark.parametrize("then", [lambda p: p.view(2, 2).amax(1), lambda p: p.clamp(max=0.9)])
def test_nor_is_a_choice_among_saturated_sigmoids(then):
    M = km.matrix(lambda z: then(z.sigmoid()), torch.tensor([-25.0, -21.0, -22.0, -26.0]))
    assert relative(M.dense()[:, :-1].sum(1), -M.bias) < 1e-6


@pytest.mark.filterwarnings("ignore:Rows sum to the logits only")
def test_a_lone_output_may_pass_through_zero():
    x = torch.tensor([1.0, -1.0, 1e-6])
    assert km.matrix(lambda x: x.sum(0, keepdim=True), x).dense()[0, :-1].equal(x)
    with pytest.raises(km.Inexact):
        km.matrix(lambda x: (x[:2] + x[2]).sum(0, keepdim=True).sigmoid(), x, rule="paper").dense()


def stored_misses(rule, folder):
    layers = [m for width in (20, 256, 256, 256) for m in (nn.Linear(width, 256), nn.Sigmoid())]
    model = nn.Sequential(*layers, nn.Linear(256, 3)).eval()
    np.save(folder / "x.npy", torch.randn(40, 20).numpy())
    with nullcontext() if rule == "chord" else pytest.raises(km.KnowmatError, match="float64"):
        km.compute(model, folder / "x.npy", folder / "out", rule=rule, progress=False)
    stored = km.open_store(folder / "out").values()
    return [(M.dense().sum(1) - M.logits).abs().max() / M.logits.abs().max() for M in stored]


def test_every_stored_row_of_a_deep_sigmoid_network_sums(tmp_path):
    misses = stored_misses("chord", tmp_path)
    assert len(misses) == 40 and max(misses) < 1e-5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rows_that_the_papers_slope_spoils_are_not_stored(tmp_path):
    misses = stored_misses("paper", tmp_path)
    assert 0 < len(misses) < 40 and max(misses) < 1e-2
