"""What all studies share, seen through one of them."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

import knowmat as km
from knowmat.cli import main
from knowmat.models import LoadedModel
from knowmat.models.spec import SOURCES
from knowmat.runs.runner import Unfinished
from knowmat.studies._distances import MatrixMetric
from tests.browser import browser, page  # noqa: F401
from tests.studies.models import files, images, network

study = km.studies.architectures
MODELS = {"a": network(0), "b": network(1)}
FORMAT_1 = Path(__file__).parent / "format-1"


def table(folder):
    with open(folder / "samples.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def computed(monkeypatch):
    """One entry for each task that computes matrices."""
    calls, distances = [], MatrixMetric.distances
    monkeypatch.setattr(MatrixMetric, "distances", lambda *a: calls.append(1) or distances(*a))
    return calls


def test_the_files_hold_the_result_and_keep_their_format(tmp_path):
    result = study(MODELS, images(2), out=tmp_path, seed=3)
    record, old = (json.loads((f / "summary.json").read_text()) for f in (tmp_path, FORMAT_1))
    assert record["summary"] == result.summary
    assert record["settings"]["seed"] == 3
    assert record["versions"]["knowmat"] == km.__version__
    assert [float(row["rms"]) for row in table(tmp_path)] == [row["rms"] for row in result.samples]

    def keys(value, path=()):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        nested = [keys(v, (*path, k)) for k, v in items if isinstance(v, dict | list)]
        return {(*path, key) for key in value if isinstance(value, dict)}.union(*nested)

    assert (record["knowmat_format"], old["knowmat_format"]) == (3, 1)
    assert keys(old | {"versions": {}}) <= keys(record)
    assert table(FORMAT_1)[0].keys() <= table(tmp_path)[0].keys()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    study(MODELS, images(1), out="~/run").save("~/copy")
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["copy", "run"]


def test_a_rerun_computes_only_new_and_changed_inputs(tmp_path, computed):
    _, pictures = files(tmp_path, 4)
    out = tmp_path / "out"
    first = study(MODELS, pictures, out=out, count=2)
    assert study(MODELS, pictures, out=out, count=2) == first
    assert len(computed) == 1
    study(MODELS, pictures, out=out)
    assert len(computed) == 2
    shutil.copy(pictures / "0.png", pictures / "1.png")
    assert study(MODELS, pictures, out=out).samples == study(MODELS, pictures).samples
    assert len(computed) == 3 + 2


@pytest.mark.parametrize(
    ("models", "options", "named"),
    [
        (MODELS | {"b": network(2)}, {}, "models b fingerprint"),
        (MODELS | {"b": lambda x: MODELS["a"](x)}, {}, "models b fingerprint"),
        (dict(reversed(MODELS.items())), {}, "order"),
        (MODELS, {"mean": 0.5}, "preprocessing mean"),
        (MODELS, {"seed": 1}, "seed"),
    ],
)
def test_a_folder_of_another_run_is_refused(tmp_path, models, options, named):
    study(MODELS, images(2), out=tmp_path)
    before = (tmp_path / "summary.json").read_bytes()
    with pytest.raises(km.StoreError, match=named):
        study(models, images(2), out=tmp_path, **options)
    assert (tmp_path / "summary.json").read_bytes() == before


def test_shards_and_dask_give_what_one_process_gives(tmp_path):
    options = {"models": MODELS, "inputs": images(4), "probes": 2}
    alone = study(**options)
    for shard in ("0/2", "1/2"):
        with pytest.raises(Unfinished):
            study(**options, out=tmp_path, shard=shard)
    assert study(**options, out=tmp_path) == alone
    pytest.importorskip("distributed")
    assert study(**options, workers=1).samples == [pytest.approx(row) for row in alone.samples]


def test_a_broken_image_is_named_and_the_rest_finish(tmp_path, capsys):
    model, pictures = files(tmp_path, 4)
    (pictures / "2.png").write_bytes((pictures / "2.png").read_bytes()[:60])
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["study", "architectures", model, model, str(pictures), "-o", str(tmp_path / "out")])
    assert "2.png" in capsys.readouterr().err
    assert {row["input"] for row in table(tmp_path / "out")} == {"0.png", "1.png", "3.png"}
    assert list(json.loads((tmp_path / "out" / "summary.json").read_text())["failed"]) == ["2.png"]


def test_the_paper_preset_brings_its_networks_crop_and_budgets(monkeypatch):
    def stand_in(spec):
        return LoadedModel(
            spec.name, torch.nn.Sequential(torch.nn.AvgPool2d(28), network().float())
        )

    monkeypatch.setitem(SOURCES, "torchvision:NAME", ("^torchvision:", stand_in))
    settings = study(inputs=images(1), preset="paper").settings
    assert list(settings["models"]) == [
        f"torchvision:{name}" for name in ("resnet152", "densenet121", "googlenet")
    ]
    assert settings["models"]["torchvision:resnet152"]["preprocessing"]["resize"] == [256, 256]
    assert settings["probes"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": None}, "needs a model"),
        ({"inputs": None}, "no inputs"),
        ({"preset": "book"}, "only preset"),
        ({"cuont": 3}, "no option 'cuont'"),
        ({"count": 0}, "count must be"),
        ({"probes": -1}, "probes must be"),
        ({"classes": "top5"}, "output indices"),
        ({"weights": ["a.pt"]}, "2 models and weights for 1"),
        ({"weights": ["a.pt", "b.pt"]}, "module of your own"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(km.InvalidInput, match=message):
        study(**{"models": MODELS, "inputs": images(2)} | options)


def test_names_stay_text_in_the_browser_and_the_csv(tmp_path, page):  # noqa: F811
    _, pictures = files(tmp_path, 2)
    markup = "<img src=x onerror=alert(1)> $\\frac$ [bold]"
    (pictures / "0.png").rename(pictures / "=1+1.png")
    (pictures / "<script>alert(1)<.png").write_text("not a picture")
    model = LoadedModel(markup, network(), class_names=["=SUM(A1)<b>"] * 5)
    with pytest.warns(UserWarning, match="leaves out"):
        result = km.studies.counterfactual(model, pictures, out=tmp_path / "out")
    rows = table(tmp_path / "out")
    assert {row["input"] for row in rows} == {"1.png", "'=1+1.png"}
    assert {row["source_name"] for row in rows} == {"'=SUM(A1)<b>"}
    assert result.samples[-1]["input"] == "=1+1.png"

    page.goto((tmp_path / "out" / "report.html").as_uri())
    assert page.locator("h2").first.inner_text() == f"Outcomes: {markup}"
    assert "<script>alert(1)<.png" in page.locator("main").inner_text()
    assert page.locator("script, b").count() == 0
    widths = page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)")
    assert len(widths) == 2
    assert min(widths) > 500
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def leaky(slope):
    model = network(1)
    model[1] = torch.nn.LeakyReLU(slope)
    return model


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
def test_the_same_weights_in_another_function_are_refused(tmp_path, wrap):
    first = study(MODELS | {"b": wrap(leaky(0.1))}, images(2), out=tmp_path)
    with pytest.raises(km.StoreError, match="another model called b"):
        study(MODELS | {"b": wrap(leaky(0.2))}, images(4), out=tmp_path)
    assert study(MODELS | {"b": wrap(leaky(0.1))}, images(2), out=tmp_path) == first


def test_shared_pairs_do_not_serve_another_function(tmp_path):
    options = {"inputs": images(2), "attacks": ["fgsm"], "pairs": tmp_path}
    km.studies.coherence(leaky(0.1), **options)
    with pytest.raises(km.StoreError, match="another model"):
        km.studies.coherence(leaky(0.2), **options)
    shared = km.studies.coherence({"other": leaky(0.2)}, **options)
    assert shared == km.studies.coherence({"other": leaky(0.2)}, **options | {"pairs": None})


@pytest.mark.parametrize("name", ["coherence", "detection", "invariance", "counterfactual"])
def test_training_mode_behind_a_lambda_is_refused_before_statistics_move(name):
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(3), network()).double()
    with pytest.raises(km.TrainingMode):
        getattr(km.studies, name)(lambda x: model(x), images(12), count=4)
    assert model[0].num_batches_tracked == 0 and not model[0].running_mean.any()


def test_a_model_that_cannot_take_the_pixels_is_named():
    grey = torch.nn.Sequential(torch.nn.Conv2d(1, 5, 8), torch.nn.Flatten()).double()
    with pytest.raises(km.KnowmatError, match="grey fails on an input of shape"):
        study({"a": network(), "grey": grey}, images(2))


def test_lambdas_are_told_apart_by_their_weights_and_by_their_small_logits(tmp_path):
    def masked(model, gain=1):
        return lambda x: gain * model(x) - 1e4 * torch.eye(5)[0]

    options = {"inputs": images(2), "attacks": ["fgsm"], "out": tmp_path / "out"}
    km.studies.coherence(masked(MODELS["a"]), **options, pairs=tmp_path / "pairs")
    km.studies.coherence(masked(MODELS["b"]), **options | {"out": None}, pairs=tmp_path / "pairs")
    for other in (masked(MODELS["b"]), masked(MODELS["a"], 2)):
        with pytest.raises(km.StoreError, match="another"):
            km.studies.coherence(other, **options, pairs=tmp_path / "new")
