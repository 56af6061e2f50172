import numpy as np
import pytest
import torch

import knowmat as km
from tests.studies.models import images, network
from tests.support import autograd_matrix


@pytest.fixture(scope="module")
def result():
    model = network().float()
    return km.studies.invariance({"net": model}, images(20), count=20, draws=2, float64=True)


def test_the_matrix_stays_and_the_features_move(result):
    conditions = result.summary["models"]["net"]["conditions"]
    assert list(conditions) == ["teleport", "permute", "adversarial", "untrained", "shuffled"]
    for name, found in conditions.items():
        symmetry = name in ("teleport", "permute")
        assert (found["matrix"]["largest"] < 1e-13) == symmetry
        assert found["features"]["relative"]["value"] > 0.01


def test_the_panel_forgives_what_each_measure_declares(result):
    conditions = result.summary["models"]["net"]["conditions"]
    for kind, change in [("teleport", "diagonal"), ("permute", "permutation")]:
        for name, score in conditions[kind]["panel"].items():
            measure = km.similarity.MEASURES[name]
            unmoved = abs(score["value"] - (not measure.is_distance)) < 1e-6
            if name != "svcca":  # It equals cca where, as here, its truncation drops nothing.
                assert unmoved == (change in measure.invariances or name == "output_jsd"), name
            assert score["n"] == 2
    assert len(conditions["teleport"]["panel"]) == 12
    cka = {kind: found["panel"]["cka"] for kind, found in conditions.items()}
    assert cka["teleport"]["low"] < cka["teleport"]["high"]
    assert abs(cka["shuffled"]["value"]) < 0.3
    share = (1 - cka["teleport"]["value"]) / (1 - cka["adversarial"]["value"])
    assert conditions["teleport"]["panel_share"]["cka"] == pytest.approx(share)


def test_shares_are_of_the_attacks_displacement():
    model, x = network(), images(3)
    result = km.studies.invariance(
        {"net": model}, x, attack=lambda model, pixels, labels: 1 - pixels
    )
    moved = [
        (autograd_matrix(model, p[None]) - autograd_matrix(model, 1 - p[None])).norm() for p in x
    ]
    rows = [row for row in result.samples if row["condition"] == "teleport"]
    assert [row["adversarial_d_matrix"] for row in rows] == pytest.approx(np.array(moved))
    with torch.no_grad():
        yardstick = (model[:-1](x) - model[:-1](1 - x)).norm(dim=1).mean()
    share = result.summary["models"]["net"]["conditions"]["teleport"]["features"]["share"]
    assert share["value"] == pytest.approx(np.mean([row["d_features"] for row in rows]) / yardstick)


def test_a_table_needs_no_attack():
    model = network()[3:]
    table = torch.randn(3, 36, dtype=torch.float64)
    with pytest.raises(km.KnowmatError, match="attack 'none'"):
        km.studies.invariance(model, table)
    result = km.studies.invariance(model, table, attack="none")
    assert {row["condition"] for row in result.samples} == {
        "teleport",
        "permute",
        "untrained",
        "shuffled",
    }


def test_the_model_and_the_random_state_are_left_as_found():
    model = network().float()
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    state = torch.get_rng_state()
    km.studies.invariance(model, images(2), float64=True)
    assert torch.equal(state, torch.get_rng_state())
    assert all(torch.equal(weights[key], value) for key, value in model.state_dict().items())
    assert all(
        p.requires_grad and p.grad is None and p.dtype == torch.float32 for p in model.parameters()
    )
