import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from torch import nn

import knowmat as km
from knowmat.cli import main
from knowmat.studies import _alexnet
from knowmat.studies._detection import _DEFAULT
from knowmat.studies._detection_results import evaluate, resampled_auroc
from tests.stores import snapshot
from tests.support import randomised

QUIET = {"progress": False, "layout": "NCHW"}


def cnn():
    layers = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 8), nn.ReLU()
    return randomised(nn.Sequential(*layers, nn.Linear(8, 3)))


def smooth(n):
    return 0.2 + 0.6 * nn.functional.interpolate(torch.rand(n, 1, 2, 2), 6, mode="bilinear")


@given(st.integers(0, 1000))
def test_resampled_auroc_equals_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    scores, counts = rng.integers(5, size=16), rng.integers(3, size=(3, 16))
    counts[:, [0, -1]] += 1
    expected = [roc_auc_score(np.arange(16) >= 9, scores, sample_weight=row) for row in counts]
    found = resampled_auroc(scores[:9], scores[9:], counts[:, :9], counts[:, 9:])
    np.testing.assert_allclose(found, expected)


def test_the_scored_half_has_no_say_in_tuning():
    n, rng = 60, np.random.default_rng(0)
    names = [str(i) for i in range(n)]
    attacked = {"a": {"index": torch.arange(n), "linf": torch.ones(n), "l2": torch.ones(n)}}
    rows, _ = evaluate(names, attacked, {"softmax": {"softmax": rng.random(2 * n)}}, 0)
    halves = [row["half"] for row in rows]
    assert halves[:n] == halves[n:] and halves.count("tune") == n

    # "lucky" is perfect on the tuning half and exactly wrong on the other; "honest" the reverse.
    lucky = np.where(np.array(halves) == "tune", 1, -1) * (np.arange(2 * n) >= n)
    scores = {
        "activations": {"honest": -lucky, "lucky": lucky},
        "lee": {"lee": lucky[:, None] + 0.01 * rng.random((2 * n, 1))},
    }
    means = evaluate(names, attacked, scores, 0)[1]["means"]
    assert means["activations"]["auroc"].value == means["lee"]["auroc"].value == 0
    assert means["activations"]["auroc_best"] == 1


def test_a_study_of_ones_own_model_adds_up_and_resumes(tmp_path, monkeypatch):
    model, train, held = cnn(), smooth(150), smooth(60)
    inputs = torch.cat([held, train[:3], held[:2]])
    attacks = {"loud": "pgd:eps=0.4,step_size=0.1", "faint": "fgsm:eps=0"}
    options = QUIET | {"train": train, "attacks": attacks, "out": tmp_path}
    result = km.studies.detection(model, inputs, **options)
    assert result.summary["data"]["repeats_dropped"] == 5
    loud, faint = result.summary["attacks"].values()
    assert faint == {"fooled": 0, "scored": 0, "methods": {}}
    assert list(loud["methods"]) == [*km.detect.REPRESENTATIONS, "entry_count", "lee", "softmax"]
    assert loud["methods"]["matrix"]["auroc"]["value"] > 0.9

    scored = [row for row in result.samples if row["half"] == "score"]
    truth = [row["attack"] == "loud" for row in scored]
    for method, found in loud["methods"].items():
        column = {"lee": "lee_loud", "softmax": "softmax"}.get(method)
        values = [row[column or f"{method}_{found['detector']}"] for row in scored]
        assert found["auroc"]["value"] == pytest.approx(roc_auc_score(truth, values))
        assert found["auroc"]["low"] <= found["auroc"]["value"] <= found["auroc"]["high"]

    monkeypatch.setattr(km.detect, "fit", None)
    assert km.studies.detection(model, inputs, **options).summary == result.summary


def test_leads_are_paired_and_keep_other_suspects_out_of_the_means():
    n, rng = 80, np.random.default_rng(0)
    every = {"index": torch.arange(n), "linf": torch.ones(n), "l2": torch.ones(n)}
    values = rng.normal(size=3 * n + 40) + np.repeat([0, 1, -9, 9], [n, n, n, 40])
    worse = values - 0.1 * (np.arange(len(values)) >= n)
    scores = {"germ": values, "logits": worse, "no_slopes": values}
    scores = {method: {"mahalanobis": own} for method, own in scores.items()}
    _, summary = evaluate(range(n), {"a": every}, scores, 0, every, range(40))
    germ, logits, _ = (mean["auroc"] for mean in summary["means"].values())
    assert germ == summary["attacks"]["a"]["methods"]["germ"]["auroc"]
    lead, tie = (found["auroc"] for found in summary["germ_lead"].values())
    assert lead.value == pytest.approx(germ.value - logits.value)
    assert germ.low < logits.high and lead.low > 0, "only pairing can decide this"
    assert (tie.low, tie.high) == (0, 0)
    assert summary["adaptive"]["methods"]["germ"]["auroc"].value == 0
    assert summary["ood"]["methods"]["germ"]["auroc"].value == 1 and summary["ood"]["scored"] == 20


def test_new_methods_and_suspects_can_be_added_to_a_folder(tmp_path):
    model, train, held, noise = cnn(), smooth(60), smooth(30), torch.rand(12, 1, 6, 6)
    with torch.no_grad():
        model[-1].bias -= model(train).mean(0)
    options = QUIET | {"train": train, "attacks": "fgsm:eps=0.2", "out": tmp_path}
    first = km.studies.detection(model, held, representations="penultimate", **options)
    before = snapshot(tmp_path / "tasks")
    options |= {"representations": ["penultimate", "germ"], "adaptive": 12}
    result = km.studies.detection(model, held, ood=torch.cat([noise, held[:3]]), **options)
    assert before.items() < snapshot(tmp_path / "tasks").items()
    assert result.summary["means"]["penultimate"] == first.summary["means"]["penultimate"]
    assert result.settings["representations"] == ["penultimate", "germ"]
    assert result.summary["ood"]["images"] == 12
    assert result.summary["ood"]["methods"]["germ"]["auroc"]["value"] > 0.9
    aware = [row["linf"] for row in result.samples if row["attack"] == "adaptive"]
    assert aware and max(aware) <= 8 / 255 + 1e-6
    assert "Out-of-distribution images" in (tmp_path / "report.html").read_text("utf-8")


def test_the_clamp_alone_fools_the_model(tmp_path):
    model, train, held = cnn(), smooth(60), smooth(60)
    x = (held - 0.5) / 0.1
    with torch.no_grad():
        model[-1].bias -= model(x).mean(0)
        wrong = model(x.clamp(0, 1)).argmax(1) != model(x).argmax(1)
    options = QUIET | {"train": train, "attacks": "fgsm:eps=0", "representations": "logits"}
    options |= {"mean": 0.5, "std": 0.1, "out": tmp_path}
    result = km.studies.detection(model, held, clamp=True, **options)
    assert result.summary["fooled_by_clamp"] == wrong.sum()
    sizes = [row["linf"] for row in result.samples if row["attack"]]
    np.testing.assert_allclose(sizes, 0.1 * (x.clamp(0, 1) - x)[wrong].abs().amax((1, 2, 3)), 1e-4)
    with pytest.raises(km.StoreError, match="clamp"):
        km.studies.detection(model, held, **options)


def test_the_clamp_leaves_a_table_in_the_unit_box_alone():
    model, x = (
        randomised(nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 3))),
        torch.rand(90, 6),
    )
    with torch.no_grad():
        model[-1].bias -= model(x).mean(0)
    options = {"count": 40, "attacks": "fgsm:eps=0.5", "representations": "germ", "progress": False}
    plain, clamped = (km.studies.detection(model, x, clamp=on, **options) for on in (False, True))
    assert clamped.summary == plain.summary | {"fooled_by_clamp": 0}


def test_classes_of_one_image_are_pooled():
    model = randomised(nn.Sequential(nn.Flatten(), nn.Linear(36, 40)))
    train = [(image, i) for i, image in enumerate(smooth(40))]
    options = QUIET | {"train": train, "attacks": "fgsm:eps=0.5", "representations": "matrix"}
    with pytest.warns(UserWarning, match="leaves out 1"):  # Lee's baseline needs a hidden layer.
        result = km.studies.detection(model, smooth(30), **options)
    assert result.summary["data"]["fitted_on"] == 40
    assert any(row["entry_count_eps=0.1"] for row in result.samples)


def test_the_command_trains_its_own_network(data, tmp_path, monkeypatch, capsys):
    for key, value in {"width": 4, "hidden": 32}.items():
        monkeypatch.setitem(_DEFAULT, key, value)
    cifar = np.load(data / "cifar10" / "test.npz")
    keep = np.isin(cifar["labels"], (0, 1, 2))
    np.savez(tmp_path / "few.npz", images=cifar["images"][keep], labels=cifar["labels"][keep])
    flags = "-n 100 --epochs 12 --attack pgd --representation penultimate --json -o"
    state = torch.get_rng_state()
    with pytest.raises(SystemExit) as stop:
        main(["study", "detection", str(tmp_path / "few.npz"), *flags.split(), str(tmp_path / "o")])
    assert stop.value.code == 0 and torch.equal(torch.get_rng_state(), state)
    counts = json.loads(capsys.readouterr().out)["summary"]["data"]
    assert counts["trained_on"] == 500 and counts["held_out"] == 100 and counts["correct"] > 55
    assert "0.918" in (tmp_path / "o" / "report.html").read_text("utf-8")


def test_training_is_seeded_and_leaves_a_plain_alexnet():
    x, labels = torch.rand(8, 3, 32, 32), torch.arange(8) % 2
    first, again, other = (
        _alexnet.train(x, labels, width=2, hidden=8, epochs=4, seed=seed) for seed in (0, 0, 1)
    )
    assert torch.equal(first(x), again(x)) and not torch.equal(first(x), other(x))
    assert first.state_dict().keys() == _alexnet.alexnet(2, 2, 8).state_dict().keys()


def test_matrices_that_cannot_fit_are_refused_before_any_attack():
    def wide(x):
        return x.flatten(1)[:, :1].expand(-1, 2_000_000).relu()

    train = [(image, i % 3) for i, image in enumerate(torch.rand(300, 1, 64, 64))]
    with pytest.raises(km.TooLarge, match="--representation penultimate"):
        km.studies.detection(wide, train, count=1, attacks="fgsm", progress=False)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (cnn(), {}, "none to fit on"),
        (cnn(), {"count": 5}, "study needs 12"),
        (cnn(), {"count": 35}, "more than 10"),
        (cnn(), {"count": 20, "attacks": "fgsm:eps=0"}, "No attack fooled"),
        (cnn(), {"epochs": 3}, "epochs is for"),
        (cnn(), {"representations": ["pixels"]}, "Choose representations"),
        (cnn(), {"adaptive": 5}, "--representation germ"),
        (cnn(), {"adaptive": True}, "a number of steps"),
        (cnn(), {"attacks": {"ood": "fgsm"}, "ood": smooth(9)}, "needs that name"),
        (cnn(), {"count": 20, "ood": smooth(5)}, "--ood needs 6"),
        (cnn(), {"count": 20, "ood": torch.rand(9, 1, 7, 7)}, "differ in shape"),
        ([cnn(), cnn()], {}, "one model"),
        (None, {"mean": 0.5}, "Name the model"),
        (None, {"count": 20}, "labelled images"),
    ],
)
def test_bad_input_is_refused(model, options, message):
    options = QUIET | {"attacks": "fgsm", "representations": "activations"} | options
    with pytest.raises(km.InvalidInput, match=message):
        km.studies.detection(model, smooth(40), **options)
