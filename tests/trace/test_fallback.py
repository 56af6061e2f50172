"""Operations with no rule of their own, and those that autograd differentiates once or never."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import knowmat as km
from knowmat.trace.rules import derivative
from tests.support import autograd_matrix, relative
from tests.trace.oracles import constant, other

NO_CHORD = {
    "logcumsumexp": lambda z: z.logcumsumexp(1),
    "atan2": lambda z: torch.atan2(z, other(z)),
    "_linalg_svd": lambda z: torch.linalg.svdvals(z),
    "linalg_matrix_exp": lambda z: (z[:4, :4] / 4).matrix_exp(),
    "linalg_inv_ex": lambda z: z[:4, :4].inverse(),
    "multi_margin_loss": lambda z: F.multi_margin_loss(z, torch.arange(len(z)) % 8, p=2),
    "_ctc_loss": lambda z: torch.ops.aten._ctc_loss(
        z[:, None], torch.tensor([[1, 2]]), [len(z)], [2]
    )[0],
}


@pytest.mark.parametrize("rows", [5, 40], ids=["written out", "operator"])
@pytest.mark.parametrize("rule", ["chord", "hybrid"])
@pytest.mark.parametrize("name", NO_CHORD)
def test_an_operation_with_no_chord_takes_its_tangent_and_warns_once(name, rule, rows):
    def model(z):
        return (NO_CHORD[name](z[0]) + NO_CHORD[name](z[0] + 1)).flatten()[-9:]

    x = constant(1, rows, 8)
    with pytest.warns(RuntimeWarning, match=f"`{name}`.*tangent.*bias column") as said:
        M = km.matrix(model, x, rule=rule)
    assert len(said) == 1
    assert relative(M.dense(), autograd_matrix(model, x)) < 1e-10
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert relative(km.matrix(model, x, rule="tangent").dense(), M.dense()) < 1e-10


def test_the_other_layers_keep_their_chords():
    x = constant(8)
    with pytest.warns(RuntimeWarning, match="logcumsumexp"):
        M = km.matrix(lambda z: z.tanh().logcumsumexp(0), x)
    expected = autograd_matrix(lambda z: (z * (z.tanh() / z).detach()).logcumsumexp(0), x)
    assert relative(M.dense(), expected) < 1e-10


def foreign(name, forward, backward=None):
    """An operator that runs in NumPy, backward pass included."""

    def run(z: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(forward(z.detach().numpy()))

    def pull(context, g):
        pulled = backward(context.z.detach().numpy(), g.detach().numpy())
        return None if pulled is None else torch.from_numpy(pulled.copy())

    op = torch.library.custom_op(f"knowmat_fallback::{name}", run, mutates_args=())
    if backward is not None:
        op.register_autograd(
            pull, setup_context=lambda ctx, inputs, output: setattr(ctx, "z", inputs[0])
        )
    return op


ONCE = {
    "elementwise": foreign("cube", lambda z: z**3, lambda z, g: 3 * z**2 * g),
    "linear": foreign("running", lambda z: z.cumsum(), lambda z, g: g[::-1].cumsum()[::-1]),
    "neither": foreign(
        "squares", lambda z: (z**2).cumsum(), lambda z, g: 2 * z * g[::-1].cumsum()[::-1]
    ),
}


@pytest.mark.parametrize("size", [6, 300])
@pytest.mark.parametrize("name", ONCE)
def test_an_operator_that_autograd_differentiates_once(name, size):
    def model(z):
        return ONCE[name](z + 1)[-5:]

    x = constant(size)
    expected = autograd_matrix(model, x)
    assert relative(km.matrix(model, x, rule="tangent").dense(), expected) < 1e-10
    with pytest.warns(RuntimeWarning, match="knowmat_fallback"):
        assert relative(km.matrix(model, x).dense(), expected) < 1e-10


def test_a_jacobian_too_large_to_write_out_is_refused(monkeypatch):
    monkeypatch.setattr(derivative, "_MOST_WORK", 1000)
    with pytest.raises(km.UnsupportedOperation, match=r"squares.*only once.*300 × 300"):
        km.matrix(ONCE["neither"], constant(300), rule="tangent")


MISSING = {
    "no formula": foreign("bare", lambda z: z**3),
    "gives None": foreign("none", lambda z: z**3, lambda z, g: None),
    "not implemented": lambda z: torch.special.zeta(z.abs() + 2, 1.5),
    "not differentiable": lambda z: torch.special.bessel_j0(z) + torch.special.airy_ai(z),
    "unique": lambda z: torch.unique(z),
}


@pytest.mark.parametrize("size", [6, 300])
@pytest.mark.parametrize("name", MISSING)
def test_a_missing_gradient_is_never_a_zero(name, size):
    with pytest.raises(km.UnsupportedOperation, match="no rule for `"):
        km.matrix(lambda z: MISSING[name](z) + z.sum(), constant(size), rule="tangent")


def test_a_chord_needs_no_derivative_and_a_step_has_a_known_one():
    x = constant(6)
    M = km.matrix(torch.special.bessel_j0, x)
    assert relative(M.dense()[:, :-1], torch.special.bessel_j0(x).sub(1).diag()) < 1e-12
    assert not M.is_germ
    M = km.matrix(lambda z: z * torch.heaviside(z, z.new_ones(1)) + z // 0.3, x, rule="tangent")
    assert relative(M.dense()[:, :-1], x.relu().diag()) < 1e-12


def test_fake_quantisation_has_no_slope_and_says_so():
    def model(z):
        return torch.fake_quantize_per_tensor_affine(z, 0.02, 0, -128, 127)

    x = torch.rand(6)
    with pytest.warns(RuntimeWarning, match="straight-through.*autograd"):
        M = km.matrix(model, x, rule="tangent")
    assert not M.dense()[:, :-1].any() and torch.equal(M.bias, model(x))
