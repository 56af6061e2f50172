import copy
import json
import math

import numpy as np
import pytest
import torch
from torch import nn

import knowmat as km
from knowmat.cli import main
from knowmat.models import LoadedModel
from knowmat.models.preprocessing import Preprocessing
from knowmat.studies import _panels
from knowmat.studies._result import blocks_of
from tests.studies.models import files, images, network
from tests.support import autograd_matrix


def rows_of(result, condition):
    return [row for row in result.samples if row["condition"] == condition]


@pytest.mark.parametrize("classes", [None, [3, 1]])
def test_distances_and_shuffled_pairs_agree_with_autograd(classes):
    a, b, x = network(0), network(1, width=6), images(5)
    result = km.studies.architectures({"a": a, "b": b}, x, probes=0, classes=classes)
    rows = rows_of(result, "models") + rows_of(result, "shuffled")
    assert len(rows) == 10
    for row in rows:
        assert (row["input"] == row["second_input"]) == (row["condition"] == "models")
        A = autograd_matrix(a, x[None, int(row["input"])], classes)
        B = autograd_matrix(b, x[None, int(row["second_input"])], classes)
        assert row["rms"] == pytest.approx(float((A - B).square().mean().sqrt()), rel=1e-9)
        assert row["relative"] == pytest.approx(
            float((A - B).norm()) / math.hypot(A.norm(), B.norm())
        )
        no_bias = float((A - B)[:, :-1].norm()) / math.hypot(A[:, :-1].norm(), B[:, :-1].norm())
        assert row["relative_no_bias"] == pytest.approx(no_bias)
        assert row["d_logits"] == pytest.approx(float((A - B).sum(1).norm()))
    found = result.summary["pairs"][0]["models"]
    assert found["rms"]["value"] == pytest.approx(np.mean([row["rms"] for row in rows[:5]]))
    assert found["rms"]["low"] < found["rms"]["value"] < found["rms"]["high"]
    with torch.no_grad():
        cka = km.similarity.cka(a[:-1](x), b[:-1](x))
    assert found["panel"]["cka"]["value"] == pytest.approx(cka)


def test_the_report_says_what_its_controls_can_tell():
    x = images(8)
    models = {"a": network(0), "twin": network(0)}
    blocks = blocks_of(km.studies.architectures(models, x, probes=0))
    assert blocks[0].columns[-1] == "closer than shuffled" and blocks[0].rows[0][-1] is True
    blind = [row[0] for row in blocks[-1].rows if row[-1] == "cannot differ"]
    assert blind == ["gromov_wasserstein (0)"]
    without_intervals = blocks_of(km.studies.architectures(models, x[:2], probes=0))
    assert without_intervals[0].rows[0][-1] == "undecided"


def test_probes_estimate_the_squared_distance_without_bias():
    models, x = [network(0, classes=60), network(1, classes=60)], images(3)
    exact = km.studies.architectures(models, x, probes=0)
    draws = [km.studies.architectures(models, x, probes=24, seed=seed) for seed in range(12)]
    assert exact.summary["exact"] and not draws[0].summary["exact"]
    squares = np.square(
        [[row["d_matrix"] for row in rows_of(r, "models")] for r in (exact, *draws)]
    )
    ratios = squares[1:] / squares[0]
    assert ratios.mean() == pytest.approx(1, abs=0.1)
    assert 0.01 < ratios.std() < math.sqrt(2 / 24)


def test_one_function_behind_two_normalisations_has_one_matrix():
    plain, mean, std = network(), (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)
    other = copy.deepcopy(plain).requires_grad_(False)
    other[0].bias += other[0].weight.sum((2, 3)) @ torch.tensor(mean, dtype=torch.float64)
    other[0].weight *= torch.tensor(std, dtype=torch.float64)[:, None, None]
    models = [LoadedModel("normalised", other, Preprocessing(mean=mean, std=std)), plain]
    for order in (models, models[::-1]):
        (pair,) = km.studies.architectures(order, images(3)).summary["pairs"]
        assert pair["models"]["relative"]["value"] < 1e-12
        assert pair["untrained"]["relative"]["value"] > 0.5
        assert pair["shuffled"]["relative"]["value"] > 0.1


def test_a_model_of_another_size_gets_the_same_pixels_resized():
    small = LoadedModel("small", network(), Preprocessing(size=(8, 8)))
    large = nn.Sequential(nn.AvgPool2d(2), network())
    x = torch.rand(2, 3, 16, 16, dtype=torch.float64)
    result = km.studies.architectures([large, small], x)
    assert max(row["relative"] for row in rows_of(result, "models")) < 1e-12


def test_checkpoints_make_a_trajectory(tmp_path, capsys):
    model, pictures = files(tmp_path, 3)
    start, end = network(0).state_dict(), network(1).state_dict()
    flags = []
    for step, share in enumerate([0, 0.7, 0.9, 1]):
        (tmp_path / f"epoch{step}").mkdir()
        state = {key: start[key].lerp(end[key], share).float() for key in start}
        torch.save(state, tmp_path / f"epoch{step}" / "net.pt")
        flags += ["--weights", str(tmp_path / f"epoch{step}" / "net.pt")]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(
            [
                "study",
                "architectures",
                model,
                str(pictures),
                *flags,
                "--json",
                "-o",
                str(tmp_path / "out"),
            ]
        )
    pairs = json.loads(capsys.readouterr().out)["summary"]["pairs"]
    to_last = [p["models"]["relative"]["value"] for p in pairs if p["second"] == "epoch3/net.pt"]
    assert len(pairs) == 5
    assert to_last[0] > to_last[1] > to_last[2] > 0
    assert "Trajectory of the matrices" in (tmp_path / "out" / "report.html").read_text()


def test_compare_prints_for_one_image_and_writes_nothing(tmp_path, capsys, monkeypatch):
    files(tmp_path, 1)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["compare", "net.py:build", "net.py:build", "pictures/0.png"])
    assert "net.py:build #1 – net.py:build #2   0 " in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.py", "pictures"]


def test_the_jackknife_interval_covers_the_population_value():
    def draw(n, seed):
        a, noise = torch.randn(2, n, 20, generator=torch.Generator().manual_seed(seed))
        return _panels.Activations(a, a), _panels.Activations(a + noise, a)

    truth = km.similarity.cka(*(view.features for view in draw(20_000, 99)))
    found = [
        _panels.estimates(_panels.jackknife(*draw(40, s), s, ["cka"]))["cka"] for s in range(100)
    ]
    assert sum(e.low <= truth <= e.high for e in found) >= 90
    # A jackknife errs on the wide side, but not by this much.
    assert np.mean([e.high - e.low for e in found]) < 2 * 3.92 * np.std([e.value for e in found])


def test_models_that_cannot_be_compared_are_named():
    with pytest.raises(km.InvalidInput, match="two or more models"):
        km.studies.architectures(network(), images(2))
    with pytest.raises(km.KnowmatError, match="a has 5, b has 7"):
        km.studies.architectures({"a": network(), "b": network(classes=7)}, images(2))
