import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import knowmat as km
from knowmat.quiver import MatMul
from tests.support import randomised, relative


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.second = nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", groups=2)
        self.bend, self.last = nn.PReLU(4), nn.Linear(6, 3)

    def forward(self, x):
        h = nn.functional.max_pool2d(self.norm(self.first(x)).relu_(), 2)
        out = self.second(h)
        out += h
        return self.last(torch.cat([self.bend(out).mean((2, 3)), h[:, :2, 0, 1]], 1))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(5, 8), nn.RMSNorm(4), nn.Linear(4, 3)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return self.down(self.norm(nn.functional.silu(gate) * value))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.last = nn.LSTM(3, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        return self.last(self.cell(x)[0][:, -1])


class Patched(nn.Module):
    """Writes into a tensor made from weights, as some models place a class token."""

    def __init__(self):
        super().__init__()
        self.token, self.last = nn.Parameter(torch.ones(7)), nn.Linear(7, 3)

    def forward(self, x):
        h = self.token.repeat(len(x), 1)
        h[:, 2:] = x
        return self.last(h.tanh())


def mlp(activation=nn.ReLU):
    return nn.Sequential(nn.Linear(5, 8), activation(), nn.Linear(8, 6))


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(12, 3))


def smooth_cnn():
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Sigmoid(), nn.AvgPool2d(3, 1, 1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 3))


CASES = {
    "relu": (mlp, (5,)),
    "tanh": (lambda: mlp(nn.Tanh), (5,)),
    "residual": (Residual, (2, 6, 6)),
    "smooth cnn": (smooth_cnn, (2, 6, 6)),
    "gated": (Gated, (5,)),
    "transformer": (transformer, (3, 4)),
    "patched": (Patched, (5,)),
    "lstm": (Recurrent, (3, 3)),
}


def subject(name):
    build, shape = CASES[name]
    model = randomised(build().double(), shape)
    return model, torch.randn(3, *shape).double(), torch.randn(3, *shape).double()


@pytest.mark.parametrize("rule", ["chord", "tangent"])
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_match_finite_differences_of_the_matrices(name, rule):
    model, batch, other = subject(name)

    def plain():
        first, second = (km.matrices(model, x, rule=rule) for x in (batch, other))
        return float((second - first).square().sum() / 3)

    value = km.penalty(model, batch, other, rule=rule)
    assert value.item() == pytest.approx(plain(), rel=1e-11)
    value.backward()
    weights = list(model.parameters())
    moves = [torch.randn_like(w) for w in weights]
    slope = sum(
        (w.grad * m).sum() for w, m in zip(weights, moves, strict=True) if w.grad is not None
    )
    ends = []
    for step in (1e-7, -2e-7):
        for weight, move in zip(weights, moves, strict=True):
            weight.data += step * move
        ends.append(plain())
    assert float(slope) == pytest.approx((ends[0] - ends[1]) / 2e-7, rel=1e-5)


def gradient_of(value, model):
    parts = torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


@pytest.mark.parametrize("rule", ["chord", "tangent"])
@pytest.mark.parametrize("name", CASES)
def test_float32_with_its_fused_kernels_gives_the_same_gradient(name, rule):
    model, batch, _ = subject(name)
    expected = gradient_of(km.penalty(model, batch, rule=rule), model)
    found = gradient_of(km.penalty(model.float(), batch.float(), rule=rule), model)
    assert relative(found, expected) < 1e-3


@pytest.mark.parametrize("effective", [False, True])
@pytest.mark.parametrize("paired", [False, True])
def test_it_equals_double_backpropagation(effective, paired):
    model, batch, other = subject("residual")

    def matrices(x):
        y = model(x := x.clone().requires_grad_())
        rows = [torch.autograd.grad(c.sum(), x, create_graph=True)[0].flatten(1) for c in y.T]
        slope, flat = torch.stack(rows, 1), x.detach().flatten(1)[:, None]
        bias = y[..., None] - (slope * flat).sum(2, keepdim=True)
        return torch.cat([slope if effective else slope * flat, bias], 2)

    expected = (matrices(batch) - (matrices(other) if paired else 0)).square().sum() / 3
    found = km.penalty(model, batch, other if paired else None, effective=effective)
    assert found.item() == pytest.approx(expected.item(), rel=1e-11)
    assert relative(gradient_of(found, model), gradient_of(expected, model)) < 1e-11


def test_random_rows_are_unbiased_and_leave_the_global_generator_alone():
    model, batch, other = subject("relu")
    state = torch.get_rng_state()
    values = {km.penalty(model, batch, other, rows=1, seed=s).item() for s in range(40)}
    exact = km.penalty(model, batch, other).item()
    assert len(values) == 6
    assert sum(values) / 6 == pytest.approx(exact)
    assert km.penalty(model, batch, other, rows=99).item() == exact
    assert len({km.penalty(model, batch, rows=3).item() for _ in range(12)}) > 1
    assert torch.get_rng_state().equal(state)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: lambda x: m(x - x.mean()),
        lambda m: lambda x: m(x.view(1, 5)),
        lambda m: lambda x: m(x if x.sum() > 0 else -x),
    ],
    ids=["mixing", "fixed batch", "branching"],
)
def test_samples_are_taken_one_by_one_where_they_must_be(wrap):
    model, batch, _ = subject("relu")
    each = [km.matrix(wrap(model), x[None]).dense().square().sum() for x in batch]
    found = km.penalty(wrap(model), batch)
    assert found.requires_grad
    assert found.item() == pytest.approx(float(sum(each)) / 3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_can_be_read_without_gradients(mode):
    model, batch, other = subject("residual")
    with mode():
        found = km.penalty(model, batch, other)
    assert not found.requires_grad
    assert found.item() == pytest.approx(km.penalty(model, batch, other).item())


def test_its_rows_are_self_checked(monkeypatch):
    model, batch, _ = subject("relu")
    pull = MatMul.pull
    monkeypatch.setattr(MatMul, "pull", lambda self, g: 1.001 * pull(self, g))
    with pytest.raises(km.Inexact):
        km.penalty(model, batch)


def test_bad_arguments_are_refused():
    model, batch, other = subject("residual")
    for options in ({"other": other[:2]}, {"rows": 0}, {"rule": "secant"}, {"seed": -1}):
        with pytest.raises(km.InvalidInput):
            km.penalty(model, batch, **options)
    with pytest.raises(km.TooLarge, match="rows=1"):
        km.penalty(nn.Identity(), torch.ones(8, 10**6))
    with pytest.raises(km.TrainingMode, match="eval"):
        km.penalty(model.train(), batch)


def test_the_example_trains_and_the_penalty_steadies_the_matrix():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_with_penalty.py"))
    plain, penalised = example["main"]()
    assert min(plain.accuracy, penalised.accuracy) > 0.9
    assert penalised.movement < plain.movement / 2
