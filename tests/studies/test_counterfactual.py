import csv
import json
import re

import pytest
import torch
from torch import nn

import knowmat as km
from knowmat.cli import main
from tests.studies.models import SOURCE, files, images, network
from tests.support import randomised


def test_an_affine_model_succeeds_in_its_one_region():
    model = randomised(nn.Sequential(nn.Flatten(), nn.Linear(192, 2))).double()
    x = images(4)
    result = km.studies.counterfactual(model, x, targets="runner-up", mean=0.5, std=0.25)
    for cell in result.summary["cells"]:
        assert cell["region_ok"]["value"] == cell["predicted"]["value"] == 1
        assert cell["predicted"]["low"] == pytest.approx(0.5101, abs=1e-4)  # Wilson's, for 4 of 4.
    with torch.no_grad():
        gaps = model((x - 0.5) / 0.25).diff().abs().flatten()
        steepest = model[1].weight.diff(dim=0).abs().max()
    for row in result.samples:
        assert row["l1"] >= gaps[int(row["input"])] / steepest
        assert row["pixel_linf"] <= 1


def test_many_regions_reach_what_one_does_not():
    hidden = [layer for _ in range(6) for layer in (nn.Linear(192, 192), nn.ReLU())]
    model = randomised(nn.Sequential(nn.Flatten(), *hidden, nn.Linear(192, 5))).double()
    result = km.studies.counterfactual(model, images(4), max_change=0.6)
    wins = {
        regions: sum(row["above_source"] for row in result.samples if row["regions"] == regions)
        for regions in ("one", "many")
    }
    assert len(result.samples) == 4 * 2 * 2
    assert wins["many"] > wins["one"]
    assert all(row["target"] != row["source"] for row in result.samples)
    assert max(row["pixel_linf"] for row in result.samples) == pytest.approx(0.6)


def test_an_input_that_already_has_the_target_is_no_trial():
    model, x = network(), images(1)
    with pytest.raises(km.InvalidInput, match="already has the target"):
        km.studies.counterfactual(model, x, targets=int(model(x).argmax()))


@pytest.mark.parametrize(
    "options", [{"targets": [1.5]}, {"targets": [-1]}, {"targets": []}, {"max_change": 8}]
)
def test_bad_options_are_refused(options):
    ((name, value),) = options.items()
    start = {"targets": "A target is", "max_change": "max_change is"}[name]
    with pytest.raises(km.InvalidInput, match=f"^{start} .* not {re.escape(str(value))}"):
        km.studies.counterfactual(network(), images(1), **options)


def test_the_command_takes_names_and_fractions(tmp_path, capsys):
    model, pictures = files(tmp_path, 3)
    named = "def named():\n    net = build()\n    net.class_names = list('abcde')\n    return net"
    (tmp_path / "net.py").write_text(f"{SOURCE}\n{named}\n")
    line = ["study", "counterfactual", model.replace(":build", ":named"), str(pictures)]
    line += ["--max-change", "51/255", "-o", str(tmp_path / "out"), "--json"]
    with pytest.raises(SystemExit, match=r"^1$"):
        main([*line, "--target", "f"])
    assert "names no class" in capsys.readouterr().err
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*line, "--target", "b", "--target", "c"])
    record = json.loads(capsys.readouterr().out)
    assert record["settings"]["max_change"] == 0.2
    with open(tmp_path / "out" / "samples.csv", encoding="utf-8-sig") as file:
        aims = {(row["aim"], row["target"]) for row in csv.DictReader(file)}
    assert aims and aims <= {("b", "1"), ("c", "2")}
