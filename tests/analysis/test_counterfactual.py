import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog, minimize
from torch import nn

import knowmat as km
from knowmat.analysis.programmes import least_l1, shrunk
from tests.support import randomised


def highs(slope, gain, low, high):
    """The least ℓ1 norm, from a general solver, with δ split into its two signs."""
    bounds = [(0, float(end)) for end in torch.cat([high, -low])]
    found = linprog(
        np.ones(len(bounds)), [torch.cat([-slope, slope]).numpy()], [-gain], bounds=bounds
    )
    return found.fun if found.success else None


def cnn(activation=nn.ReLU):
    layers = [nn.Conv2d(3, 6, 3), activation(), nn.MaxPool2d(2), nn.Conv2d(6, 8, 3), activation()]
    return randomised(nn.Sequential(*layers, nn.Flatten(), nn.Linear(200, 5)))


def last_class(model, x):
    return int(model(x).argmin())


@given(st.integers(0, 10**6), st.floats(0.01, 6))
def test_the_programme_matches_a_general_solver(seed, gain):
    torch.manual_seed(seed)
    slope = torch.randn(12).double() * (torch.rand(12) > 0.2)
    low, high = -torch.rand(12).double(), torch.rand(12).double() * (torch.rand(12) > 0.2)
    change, best = least_l1(slope, gain, low, high), highs(slope, gain, low, high)
    assert ((low <= change) & (change <= high)).all()
    if best is None:
        assert slope @ change == pytest.approx(torch.maximum(slope * low, slope * high).sum())
    else:
        assert slope @ change == pytest.approx(gain)
        assert change.abs().sum() == pytest.approx(best)


def test_the_shrinking_step_matches_a_general_solver():
    slope, start, ones = (
        torch.randn(6).double(),
        torch.rand(6).double() - 0.5,
        torch.ones(6).double(),
    )

    def cost(parts):
        return parts.sum() + np.square(parts[:6] - parts[6:] - start.numpy()).sum() / 0.4

    rule = {"type": "ineq", "fun": lambda p: slope.numpy() @ (p[:6] - p[6:] - start.numpy()) - 0.5}
    best = minimize(cost, np.zeros(12), bounds=[(0, 1)] * 12, constraints=rule, tol=1e-12).x
    found = shrunk(start, 0.2, slope, 0.5, -ones, ones)
    assert found.numpy() == pytest.approx(best[:6] - best[6:], abs=2e-3)


@pytest.mark.parametrize("regions", ["one", "many"])
def test_a_linear_model_gets_the_optimum(regions):
    model, x = randomised(nn.Linear(30, 4)).double(), torch.rand(30).double()
    logits, target = model(x).detach(), last_class(model, x)
    source = int(logits.argmax())
    found = km.counterfactual(model, x, target, bounds=(0, 1), regions=regions)
    slope = (model.weight[target] - model.weight[source]).detach()
    best = highs(slope, float(0.1 + logits[source] - logits[target]), -x, 1 - x)
    assert (found.flipped, found.region_ok, found.source) == (True, True, source)
    assert found.l1 == pytest.approx(best, rel=0.01 if regions == "many" else 1e-9)


def test_walls_defeat_one_region_and_not_many():
    def model(x):
        # The first coordinate looks steep, and stops helping at 0.1.
        rise = 10 * x[0] - 10 * (x[0] - 0.1).relu() + x[1]
        return torch.stack([0 * rise + 2, rise])

    x = torch.zeros(2).double()
    one, many = (km.counterfactual(model, x, 1, regions=r) for r in ("one", "many"))
    assert (one.flipped, one.region_ok) == (False, False)
    assert one.input.tolist() == pytest.approx([0.21, 0])
    assert many.flipped
    assert many.l1 == pytest.approx(1.2, rel=0.1)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_fields_describe_the_real_model_and_limits_hold(activation, dtype):
    model, x = cnn(activation).to(dtype), torch.rand(1, 3, 16, 16).to(dtype)
    limit = torch.tensor([0.3, 0.0, 0.45], dtype=torch.float64).view(3, 1, 1)
    found = km.counterfactual(model, x, last_class(model, x), (0, 1), limit)
    change, logits = (found.input.double() - x.double()).abs(), model(found.input)[0].detach()
    assert (found.input.shape, found.input.dtype) == (x.shape, dtype)
    assert found.flipped and logits[found.target] > logits[found.source]
    assert found.logits.equal(logits.to(found.logits))
    assert (change <= limit + 1e-16).all() and found.input.min() >= 0 and found.input.max() <= 1
    assert (found.l1, found.linf) == pytest.approx((float(change.sum()), float(change.max())))
    assert found.region_ok is (False if activation is nn.ReLU else None)


def test_no_limits_are_needed():
    model, x = cnn(), torch.rand(1, 3, 16, 16)
    assert km.counterfactual(model, x, last_class(model, x)).flipped


@pytest.mark.parametrize("regions", ["one", "many"])
@pytest.mark.parametrize("limit", [0, 1e-4])
def test_a_target_out_of_reach_is_reported(regions, limit):
    model, x = cnn(), torch.rand(1, 3, 16, 16)
    found = km.counterfactual(model, x, last_class(model, x), max_change=limit, regions=regions)
    assert not found.flipped
    assert found.linf <= limit


def test_logits_too_small_for_the_margin_still_flip():
    model, x = cnn(), torch.rand(1, 3, 16, 16)
    assert km.counterfactual(lambda x: model(x) / 1000, x, last_class(model, x), (0, 1)).flipped


def test_nothing_is_left_changed_and_autograd_is_not_needed():
    model, x = cnn(), torch.rand(1, 3, 16, 16, requires_grad=True)
    target, copy, state = last_class(model, x), x.detach().clone(), torch.get_rng_state()
    plain = km.counterfactual(model, x, target, (0, 1))
    with torch.inference_mode():
        hidden = km.counterfactual(lambda x: model(x.detach()), x, torch.tensor(target), (0, 1))
    assert plain.input.equal(hidden.input)
    assert x.equal(copy) and x.grad is None and torch.get_rng_state().equal(state)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": 3}, "0 to 2"),
        ({"target": -1}, "0 to 2"),
        ({"target": 1.0}, "0 to 2"),
        ({"target": 2}, "already predicts"),
        ({"regions": "two"}, "'one' or 'many'"),
        ({"margin": 0}, "margin"),
        ({"bounds": 1}, "pair"),
        ({"bounds": (1, 0)}, "low ≤ high"),
        ({"bounds": (0, 1)}, "normalise them too"),
        ({"bounds": (torch.zeros(2), 9)}, "broadcast"),
        ({"max_change": -1}, "negative"),
        ({"max_change": float("nan")}, "NaN"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(km.InvalidInput, match=message):
        km.counterfactual(nn.Identity(), torch.tensor([1.0, 2, 3]), **({"target": 0} | options))


def test_unusable_models_are_refused():
    with pytest.raises(km.TrainingMode):
        km.counterfactual(nn.Dropout(), torch.ones(3), 1)
    with pytest.raises(km.InvalidInput, match="one output"):
        km.counterfactual(nn.Linear(3, 1), torch.ones(3), 0)


def test_a_pretrained_network_flips_within_8_of_255(hub, photos):
    from knowmat.inputs import open_inputs
    from knowmat.models import ModelSpec

    loaded = ModelSpec.parse("timm:resnet18.a1_in1k", size=96).load()
    model, pixels = loaded.on_pixels(), loaded.pixels(open_inputs(photos[:1])[0])
    found = km.counterfactual(model, pixels, 500, (0, 1), 8 / 255)
    logits = model(found.input)[0]
    assert logits[500] > logits[found.source]
    assert found.linf <= 8 / 255
    assert found.l1 < pixels.numel() / 255


def test_a_wall_in_a_small_column_does_not_stop_a_large_one():
    def loan(row):
        """Lower debt helps only down to 0.2, and is then held against one; income always helps."""
        debt, income = row.unbind(-1)
        grant = income / 2e4 - 10 * (debt - 0.2).abs() - 4
        return torch.stack([torch.zeros_like(grant), grant], -1)

    found = km.counterfactual(loan, torch.tensor([[0.33, 45_000.0]]), 1)
    assert found.flipped
    assert found.input[0].tolist() == pytest.approx([0.2, 82_000], rel=0.05)


def test_a_large_column_does_not_excuse_a_small_one_from_its_bounds():
    with pytest.raises(km.InvalidInput, match="holds -20 at flat index 2"):
        km.counterfactual(nn.Linear(3, 2), torch.tensor([[34, 520_000.0, -20]]), 1, (0, None))
