"""The coherence and mechanism studies, which share their pairs."""

import csv
import json
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import spearmanr
from torch import nn

import knowmat as km
from knowmat.cli import main
from knowmat.inputs import images
from knowmat.report.blocks import computed
from knowmat.runs.runner import Unfinished
from knowmat.studies import _pairs
from knowmat.studies._attack_list import choose_attacks, describe
from knowmat.studies._coherence import PUBLISHED, _blocks, summarise
from knowmat.studies._mechanism import summarise as correlate
from tests.support import autograd_matrix, randomised

QUIET = {"progress": False, "rtol": 0}


@pytest.fixture(autouse=True)
def _few_resamples(monkeypatch):
    monkeypatch.setitem(_pairs.DEFAULT, "resamples", 50)


def cnn(seed=0):
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 8), nn.ReLU()
    return randomised(nn.Sequential(*layers, nn.Linear(8, 5)), seed=seed).double()


@pytest.fixture
def pixels():
    return torch.rand(4, 3, 8, 8, dtype=torch.float64)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for i, name in enumerate(["=1+1", "<img src=x>", "c"]):
        noise = np.random.default_rng(i).integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(noise).save(tmp_path / "images" / f"{name}.png")
    return tmp_path / "images"


def test_rows_equal_autograds_on_a_normalised_model(pixels):
    model = cnn()
    result = km.studies.mechanism(
        model, pixels, attacks="fgsm:eps=0.1", mean=0.4, std=0.2, layout="NCHW", **QUIET
    )
    assert len(result.samples) == 4
    for row, image in zip(result.samples, pixels[:, None], strict=True):
        image = image.clone().requires_grad_()
        x = (image - 0.4) / 0.2
        loss = nn.functional.cross_entropy(model(x), model(x).argmax(1))
        attacked = (image + 0.1 * torch.autograd.grad(loss, image)[0].sign()).clamp(0, 1)
        y = (attacked - 0.4) / 0.2
        d_matrix = (autograd_matrix(model, y) - autograd_matrix(model, x)).norm().item()
        d_logits = (model(y) - model(x)).norm().item()
        expected = d_matrix, d_logits, (d_logits / d_matrix) ** 2, (attacked - image).norm().item()
        found = [row[key] for key in ("d_matrix", "d_logits", "coherence", "l2")]
        assert found == pytest.approx(expected, rel=1e-9)
        switched = sum(int(((model[:k](x) > 0) != (model[:k](y) > 0)).sum()) for k in (1, 4))
        assert row["hamming"] == switched > 0
        assert row["fooled"] == bool(model(x).argmax() != model(y).argmax())
        assert row["strict"] == (d_logits >= 1)


def test_one_pixel_has_coherence_one_and_no_change_is_filtered_out(pixels):
    def nudge(model, pixels, labels):
        pixels[:, 0, 4, 4] *= 1 - 1e-5
        return pixels

    attacks = {"nudge": nudge, "idle": lambda model, pixels, labels: pixels}
    summary = km.studies.coherence([cnn(), cnn(1)], pixels, attacks=attacks, **QUIET).summary
    for model, medians in summary["guard"]["medians"].items():
        assert list(medians) == ["nudge"] and summary["counts"][model]["idle"]["guard"] == 0
        assert medians["nudge"]["coherence"]["value"] == pytest.approx(1)
    assert summary["guard"]["kendall_w"] is None and not any(summary["strict"]["medians"].values())


def row(model, attack, image, **values):
    flags = dict.fromkeys(("correct", "guard", "strict", "fooled"), True)
    return {"model": model, "attack": attack, "input": image} | flags | values


def test_the_papers_table_gives_its_w_and_its_order():
    rows = [
        row(model, attack, image, coherence=a * factor, d_logits=i, d_matrix=1.0, strict=image < 1)
        for i, (attack, medians) in enumerate(PUBLISHED.items())
        for model, a in medians.items()
        for image, factor in enumerate([0.5, 1, 7])
    ]
    summary = summarise(rows, 200, 0)
    found = summary["guard"]["kendall_w"]
    assert found["coherence"]["w"].value == pytest.approx(0.9206, abs=5e-5)
    assert found["coherence"]["null"].p_value == 1 / 200
    assert found["d_logits"]["w"].value == 1 and found["d_matrix"] is None
    assert summary["guard"]["ordering"]["ResNet-18"] == "deepfool square cw fgsm apgd pgd".split()  # noqa: SIM905
    assert summary["guard"]["medians"]["VGG"]["pgd"]["coherence"].value == 1.25
    assert summary["strict"]["medians"]["VGG"]["pgd"]["coherence"].value == 0.625


@pytest.mark.parametrize(
    ("fgsm", "pgd", "order", "in_groups"),
    [
        (1, 50, "fgsm > pgd", True),
        (1, 1.1, "fgsm ~ pgd", "undecided"),
        (50, 1, "pgd > fgsm", False),
    ],
)
def test_one_model_has_no_w_and_close_attacks_have_no_order(fgsm, pgd, order, in_groups):
    rows = [
        row("m", attack, image, coherence=a * image, d_logits=1.0, d_matrix=1.0)
        for attack, a in {"fgsm": fgsm, "pgd": pgd}.items()
        for image in range(1, 9)
    ]
    shown = {block.title: block for block in computed(_blocks(rows, summarise(rows, 50, 0)))}
    assert shown["Attacks by falling d_M/d_Ψ"].rows[0] == ["guard", "m", order, in_groups]
    assert not any("Kendall" in title for title in shown)


def test_a_correlation_that_size_explains_vanishes_given_the_true_size():
    rng = np.random.default_rng(0)
    size, d_logits = rng.uniform(1, 9, 400), rng.uniform(5, 6, 400)
    hamming, d_matrix = (size + rng.uniform(0, 2, 400) for _ in range(2))
    columns = {"l2": size, "d_logits": d_logits, "hamming": hamming, "d_matrix": d_matrix}
    columns["coherence"] = (d_logits / d_matrix) ** 2
    rows = [row("m", "a", i, **{k: v[i] for k, v in columns.items()}) for i in range(400)]
    cell = correlate(rows, 50, 0)["correlations"]["m"]["a"]
    assert cell["coherence"]["d_logits"].high < -0.9 and cell["d_matrix"]["d_logits"].low > 0.9
    for control in ("l2", "both"):
        assert cell["d_matrix"][control].low < 0 < cell["d_matrix"][control].high

    constant = [r | {"l2": 1 + 1e-7 * r["l2"]} for r in rows]
    cell = correlate(constant, 5, 0)["correlations"]["m"]["a"]
    assert cell["d_matrix"]["l2"].value == pytest.approx(spearmanr(hamming, d_matrix)[0])
    assert correlate(rows[:7], 5, 0)["correlations"]["m"]["a"]["coherence"]["l2"] is None


def test_the_studies_share_pairs_and_redo_only_what_changed(folder, tmp_path, monkeypatch):
    calls = []
    for owner, name in ((_pairs.attacks, "run"), (_pairs, "displacement")):
        real = getattr(owner, name)
        spy = partial(lambda real, name, *a, **k: calls.append(name) or real(*a, **k), real, name)
        monkeypatch.setattr(owner, name, spy)
    options = QUIET | {"attacks": ["pgd:steps=2"], "pairs": tmp_path / "pairs"}
    first = km.studies.coherence(cnn(), folder, **options)
    second = km.studies.mechanism(cnn(), folder, **options)
    assert calls == ["run"] * 3 + ["displacement"] * 3
    assert [r["d_matrix"] for r in first.samples] == [r["d_matrix"] for r in second.samples]

    Image.new("RGB", (8, 8), "teal").save(folder / "c.png")
    km.studies.coherence(cnn(), folder, **options)
    assert calls.count("run") == 4
    km.studies.coherence(cnn(1), folder, **options)
    km.studies.coherence(cnn(), folder, **options | {"attacks": ["pgd:steps=3"]})
    km.studies.coherence(cnn(), folder, **options, seed=1)
    assert calls.count("run") == 13

    # The same bytes, decoded differently, are another input.
    viewed = images.as_viewed
    monkeypatch.setattr(images, "as_viewed", lambda image: viewed(image).point(lambda v: v // 2))
    km.studies.coherence(cnn(), folder, **options)
    assert calls.count("run") == 16


def test_shards_give_the_same_rows(pixels, tmp_path):
    study = partial(km.studies.coherence, cnn(), pixels, attacks=["pgd", "fgsm"], **QUIET)
    with pytest.raises(Unfinished):
        study(out=tmp_path, shard="0/2")
    assert study(out=tmp_path, shard="1/2").samples == study().samples
    with pytest.raises(km.StoreError, match="coherence, not mechanism"):
        km.studies.mechanism(cnn(), pixels, out=tmp_path, **QUIET)
    with pytest.raises(km.StoreError, match="attacks"):
        study(out=tmp_path, attacks=["pgd:steps=3", "fgsm"])


@pytest.mark.parametrize("name", ["coherence", "mechanism"])
def test_the_command_reports_around_a_bad_image(name, folder, tmp_path, capsys):
    (folder / "cut.png").write_bytes((folder / "c.png").read_bytes()[:60])
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5))\n"
    )
    with pytest.raises(SystemExit) as stop:
        main(["study", name, f"{tmp_path}/net.py:build", str(folder), "-o", str(tmp_path / "out")])
    assert stop.value.code == 1 and "cut.png" in capsys.readouterr().err
    record = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert len(record["failed"]) == len(record["settings"]["attacks"]) == 6
    with open(tmp_path / "out" / "samples.csv", encoding="utf-8") as file:
        names = [line["input"] for line in csv.DictReader(file)]
    assert sorted(names) == sorted(["'=1+1.png", "<img src=x>.png", "c.png"] * 6)
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert "paper: " in page and "<img src=x>" not in page


def test_a_smooth_model_has_coherence_but_no_mechanism(pixels, monkeypatch):
    model = cnn()
    model[1] = nn.GELU()
    rows = km.studies.coherence(model, pixels, attacks="fgsm", **QUIET).samples
    assert all(row["coherence"] > 0 and row["hamming"] is None for row in rows)
    monkeypatch.setattr(_pairs.attacks, "run", None)
    with pytest.raises(km.UnsupportedOperation, match="not ReLU-like"):
        km.studies.mechanism(model, pixels, **QUIET)


def test_attacks_are_named_and_told_apart():
    chosen = choose_attacks(["pgd:steps=1", "PGD:steps=2", km.attacks.CW()], {"pgd": {"eps": 0.5}})
    assert list(chosen) == ["pgd:steps=1", "PGD:steps=2", "cw"]
    assert chosen["pgd:steps=1"] == km.attacks.PGD(eps=0.5, steps=1)

    def scaled(factor):
        return lambda model, pixels, labels: pixels * factor

    assert describe(scaled(0.5)) == describe(scaled(0.5)) != describe(scaled(0.6))
    assert describe(partial(scaled, factor=1)) != describe(partial(scaled, factor=2))
    big = torch.zeros(10_000)
    assert describe(scaled(big)) != describe(scaled(big.index_fill(0, torch.tensor([5000]), 1)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": ["fgsm", "fgsm"]}, "both be named"),
        ({"attacks": []}, "at least one"),
        ({"attacks": [km.attacks.PGD]}, "name or a callable"),
        ({"rtol": 2}, "0 for exact"),
    ],
)
def test_bad_options_are_refused(pixels, options, message):
    with pytest.raises(km.InvalidInput, match=message):
        km.studies.coherence(cnn(), pixels, **options)
