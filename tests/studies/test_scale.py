"""`architectures` on models whose logits differ in scale, and the controls of every pair."""

import copy
import shutil
from pathlib import Path

import pytest
import torch

import knowmat as km
from knowmat.studies._result import blocks_of
from tests.promises import jobs
from tests.stores import snapshot
from tests.studies.models import files, images, network
from tests.support import autograd_matrix


def scaled(model, factor):
    model = copy.deepcopy(model).requires_grad_(False)
    for parameter in model[-1].parameters():
        parameter *= factor
    return model


@pytest.mark.parametrize(
    ("factor", "probes", "expected"), [(0.1, 0, 0), (1e-9, 4, 0), (50, 4, 0), (-0.1, 0, 2**0.5)]
)
def test_a_copy_with_scaled_logits(factor, probes, expected):
    model = network(classes=12)
    result = km.studies.architectures([model, scaled(model, factor)], images(2), probes=probes)
    (pair,) = result.summary["pairs"]
    assert pair["models"]["relative"]["value"] > 0.89
    for field in ("scale_free", "scale_free_no_bias"):
        assert pair["models"][field]["value"] == pytest.approx(expected, abs=1e-7)
        assert pair["untrained"][field]["value"] > 0.5
    assert blocks_of(result)[1].rows[0][1].value == pair["models"]["scale_free"]["value"]


def test_the_scale_free_distance_agrees_with_autograd():
    a, b, x = network(0), scaled(network(1, width=6), 30), images(2)
    rows = km.studies.architectures([a, b], x).samples
    rows = [row for row in rows if row["condition"] != "untrained"]
    assert len(rows) == 4
    for row in rows:
        A = autograd_matrix(a, x[None, int(row["input"])])
        B = autograd_matrix(b, x[None, int(row["second_input"])])
        for field, end in (("scale_free", None), ("scale_free_no_bias", -1)):
            first, second = (M[:, :end] / M[:, :end].norm() for M in (A, B))
            assert row[field] == pytest.approx(float((first - second).norm()) / 2**0.5)


def test_every_pair_has_both_controls(tmp_path):
    spec, _ = files(tmp_path, 0)
    weights = [tmp_path / f"{seed}.pt" for seed in range(3)]
    for seed, file in enumerate(weights):
        torch.save(network(seed).float().state_dict(), file)
    last, x = network(2), images(2)
    for result in (
        km.studies.architectures(spec, x.float(), weights=weights),
        km.studies.architectures([network(0), network(1, width=6), last], x, trajectory=True),
        km.studies.architectures([network(0), network(1), lambda z: last(z)], x),
    ):
        assert len(result.summary["pairs"]) == 3
        for pair in result.summary["pairs"]:
            assert pair["untrained"]["scale_free"]["n"] == pair["shuffled"]["scale_free"]["n"] == 2


def released_job(name, out):
    """Release d32ddfa ran this into format-1-controls/NAME, among the files of the promises."""
    model = jobs.build("cnn")
    models = {"trajectory": [jobs.CNN] * 3, "function": {"a": jobs.CNN, "b": lambda x: model(x)}}
    options = {"trajectory": name == "trajectory", "progress": False, **jobs.IMAGES}
    return km.studies.architectures(models[name], jobs.pictures(2), out=out, **options)


@pytest.mark.parametrize("name", ["trajectory", "function"])
def test_a_released_folder_computes_nothing_twice_and_says_what_it_lacks(
    name, tmp_path, monkeypatch
):
    here = Path(__file__).parent
    monkeypatch.chdir(shutil.copytree(here.parent / "promises" / "format-1", tmp_path / "copy"))
    folder = shutil.copytree(here / "format-1-controls" / name, tmp_path / name)
    before = snapshot(folder / "tasks")
    result = released_job(name, folder)
    assert snapshot(folder / "tasks") == before
    assert result.summary["pairs"][0]["models"]["scale_free"] is None
    assert "2 of 2 inputs were measured by an earlier" in (folder / "report.html").read_text(
        "utf-8"
    )
