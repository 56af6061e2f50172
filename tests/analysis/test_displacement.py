import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import knowmat as km
from knowmat.analysis import difference
from knowmat.api.slope import Held
from tests.support import autograd_matrix, randomised, relative


def network(width, classes=40, seed=0):
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, width), nn.ReLU()
    return randomised(nn.Sequential(*layers, nn.Linear(width, classes)), seed=seed).double()


def inputs():
    x = torch.randn(1, 3, 8, 8).double()
    return x, x + 0.3 * torch.randn_like(x)


def held(body, head=None):
    """A matrix with these factors, at an input of ones, with no bias."""
    slope = Held(body if head is None else head @ body, 0)
    slope.head = lambda: head
    x, logits = torch.ones_like(body[0]), slope.entries.sum(1)
    return km.KnowledgeMatrix(slope, x, logits, 0 * logits, range(len(logits)), "chord")


def truth(a, b):
    return float((b.dense().double() - a.dense().double()).norm())


@pytest.mark.parametrize("widths", [(20,), (200,), (20, 30), (30, 20), (20, 200), (200, 20)])
def test_every_field_matches_autograd(widths, monkeypatch):
    monkeypatch.setattr(difference, "_BLOCK_BYTES", 3 * 193 * 8)
    x, y = inputs()
    first = network(widths[0])
    second, y = (first, y) if len(widths) == 1 else (network(widths[1], seed=1), x)
    a, b = km.matrix(first, x), km.matrix(second, y)
    assert (a.slope.head() is None) == (widths[0] == 200)
    change = autograd_matrix(second, y) - autograd_matrix(first, x)
    visible, d_logits = change.mean(1, keepdim=True).expand_as(change), change.sum(1).norm()
    expected = {
        "d_matrix": change.norm(),
        "d_logits": d_logits,
        "visible": visible.norm(),
        "invisible": (change - visible).norm(),
        "coherence": (d_logits / change.norm()) ** 2,
        "rms": change.square().mean().sqrt(),
    }
    found = km.displacement(a, b)
    for name, value in expected.items():
        assert getattr(found, name) == pytest.approx(float(value), rel=1e-11), name
    assert found.interval == (found.d_matrix, found.d_matrix)
    assert relative(found._columns, change.norm(dim=0)) < 1e-11


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 9), st.integers(0, 10**6))
def test_heads_may_share_columns_repeat_them_and_fill_the_space(first, second, shared, seed):
    torch.manual_seed(seed)
    heads = torch.randn(10, first).double(), torch.randn(10, second).double()
    shared = min(shared, first, second)
    heads[1][:, :shared] = heads[0][:, :shared]
    heads[0][:, -1] = heads[0][:, 0]
    a, b = (held(torch.randn(head.shape[1], 15).double(), head) for head in heads)
    assert km.displacement(a, b).d_matrix == pytest.approx(truth(a, b), rel=1e-11)


@pytest.mark.parametrize("size", [1e-3, 1e-6, 1e-8, 1e-10])
def test_close_matrices_do_not_cancel(size):
    model, (x, y) = network(20), inputs()
    nudged = copy.deepcopy(model)
    nudged[-1].weight.data += size * torch.randn_like(nudged[-1].weight)
    a = km.matrix(model, x)
    for b in (km.matrix(nudged, x), km.matrix(model, x + size * y)):
        assert km.displacement(a, b).d_matrix == pytest.approx(truth(a, b), rel=1e-14 / size, abs=0)


def test_one_changed_coordinate_has_coherence_one():
    model, (x, _) = network(20), inputs()
    y = x.clone()
    y[0, 1, 4, 4] += 1e-4
    assert km.hamming(model, x, y) == 0
    assert km.displacement(km.matrix(model, x), km.matrix(model, y)).coherence == pytest.approx(1)


@pytest.mark.parametrize("rtol", [None, 0.02])
@pytest.mark.parametrize("width", [20, 400])
def test_coherence_is_undefined_where_nothing_moved(width, rtol):
    model, x = network(width, 150).float(), inputs()[0].float()
    same = km.displacement(km.matrix(model, x), km.matrix(model, x), rtol)
    assert (same.d_matrix, same.interval) == (0, (0, 0))
    twin = km.matrix(km.symmetry.rescale(model, x), x)
    for found in (same, km.displacement(km.matrix(model, x), twin, rtol)):
        assert math.isnan(found.coherence)
        assert "undefined" in repr(found)


def test_saved_matrices_other_dtypes_and_inference_mode(tmp_path):
    model, (x, y) = network(20), inputs()
    a, b = km.matrix(model, x), km.matrix(copy.deepcopy(model).float(), y.float())
    a.save(tmp_path / "a.safetensors")
    for pair in ((a, b), (b, a), (km.load(tmp_path / "a.safetensors"), b)):
        with torch.inference_mode():
            found = km.displacement(*pair)
        assert found.d_matrix == pytest.approx(truth(a, b), rel=1e-5)


def spectrum(kind):
    """Two matrices of 600 rows whose difference is flat, has heavy directions, or is factored."""
    if kind == "factored":
        head = torch.randn(600, 300) / torch.arange(1, 301) ** 0.5
        return held(torch.randn(300, 200), head), held(torch.randn(280, 200), head[:, :280])
    change = torch.randn(600, 200)
    if kind == "spiked":
        change += torch.randn(600, 2) @ torch.randn(2, 200)
    base = torch.randn(600, 200)
    return held(base), held(base + change)


@pytest.mark.parametrize("kind", ["flat", "spiked", "factored"])
def test_the_interval_covers_the_truth_and_is_as_narrow_as_asked(kind, monkeypatch):
    a, b = spectrum(kind)
    exact, state = truth(a, b), torch.get_rng_state()
    monkeypatch.delattr(difference.Difference, "exact")
    found = [km.displacement(a, b, rtol=0.02, seed=seed) for seed in range(100)]
    assert sum(d.interval[0] <= exact <= d.interval[1] for d in found) >= 90
    assert all(0.98 <= end / d.d_matrix <= 1.02 for d in found for end in d.interval)
    assert len({d.d_matrix for d in found}) == 100
    assert km.displacement(a, b, rtol=0.02, seed=7).d_matrix == found[7].d_matrix
    assert torch.get_rng_state().equal(state)


def test_an_estimate_that_would_cost_more_is_exact():
    a, b = spectrum("flat")
    found = km.displacement(a, b, rtol=1e-5)
    assert found.interval == pytest.approx((truth(a, b),) * 2, rel=1e-6)


def test_matrices_that_do_not_correspond_are_refused():
    model, (x, y) = network(20), inputs()
    a = km.matrix(model, x, [0, 1])
    turned = km.matrix(lambda z: model(z.permute(0, 3, 1, 2)), y.permute(0, 2, 3, 1), [0, 1])
    for b, message in (
        (km.matrix(model, y), "shapes"),
        (turned, "layout"),
        (km.matrix(model, y, [1, 0]), "different classes"),
        (a.dense(), "not a Tensor"),
    ):
        with pytest.raises(km.InvalidInput, match=message):
            km.displacement(a, b)
    for options in ({"rtol": 0}, {"rtol": 2}, {"rtol": math.nan}, {"rtol": "1%"}, {"seed": 0.5}):
        with pytest.raises(km.InvalidInput):
            km.displacement(a, a, **options)


def test_rules_may_be_mixed_only_where_they_agree():
    x, rules = torch.randn(5), ("chord", "tangent")
    assert km.displacement(*(km.matrix(nn.ReLU(), x, rule=rule) for rule in rules)).d_matrix == 0
    with pytest.raises(km.InvalidInput, match="one rule"):
        km.displacement(*(km.matrix(nn.GELU(), x, rule=rule) for rule in rules))


def test_the_plot_is_titled_with_the_distance():
    model, (x, y) = network(20), inputs()
    found = km.displacement(km.matrix(model, x), km.matrix(model, y))
    assert f"Displacement {found.d_matrix:.3g}" in [axes.get_title() for axes in found.plot().axes]


def test_a_pretrained_network_at_two_photographs(hub, photos):
    from knowmat.inputs import open_inputs
    from knowmat.models import ModelSpec

    model = ModelSpec.parse("timm:resnet18.a1_in1k", size=64).load()
    a, b = (km.matrix(model.module, model.prepare(s).x) for s in open_inputs(photos[:2]))
    exact = truth(a, b)
    assert km.displacement(a, b).d_matrix == pytest.approx(exact, rel=1e-5)
    assert km.displacement(a, b, rtol=0.05).d_matrix == pytest.approx(exact, rel=0.05)


def stored(folder, model, x, **options):
    (matrix,) = km.compute(model, x, folder, layout="raw", progress=False, **options).values()
    return matrix


def test_sums_over_different_groups_are_refused(tmp_path):
    model, x = network(8), torch.randn(1, 3, 8, 8).double()
    halves = (torch.arange(8) // 4).expand(8, 8)
    a, b = (stored(tmp_path / n, model, x, group=g) for n, g in (("a", halves), ("b", halves.T)))
    with pytest.raises(km.InvalidInput, match="different groups"):
        km.displacement(a, b)
    other = stored(tmp_path / "c", model, 2 * x, group=halves)
    expected = (
        km.matrix(model, 2 * x).grouped(halves) - km.matrix(model, x).grouped(halves)
    ).norm()
    assert km.displacement(a, other).d_matrix == pytest.approx(float(expected), rel=1e-10)


def test_storage_in_half_precision_is_no_movement(tmp_path):
    model, x = network(8), torch.randn(1, 3, 8, 8).double()
    half = stored(tmp_path, model, x, half=True)
    found = km.displacement(half, km.matrix(model, x))
    assert found.d_matrix > 0 and math.isnan(found.coherence)
    assert km.displacement(half, km.matrix(model, 1.01 * x)).coherence > 0
