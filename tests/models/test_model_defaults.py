"""A model file that runs without weights or normalisation is said to, wherever it is used."""

import warnings
from pathlib import Path

import pytest
import torch
from PIL import Image

import knowmat as km
from knowmat.cli import main
from knowmat.models import as_model
from tests.stores import model_and_images
from tests.support import relative


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_and_images(tmp_path, 2)
    Image.radial_gradient("L").convert("RGB").resize((8, 8)).save("a.png")


def said(capsys, command):
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    out, err = capsys.readouterr()
    assert stop.value.code == 0, err
    return out, err


@pytest.mark.parametrize(
    "command",
    [
        "explain net.py:build a.png -o a.html",
        "audit net.py:build a.png",
        "counterfactual net.py:build a.png --target 1",
        "compute net.py:build a.png -o out",
    ],
)
def test_each_command_says_it_once(capsys, monkeypatch, command):
    monkeypatch.setattr("knowmat.claims.audit._claims", lambda subject: ())  # They take seconds.
    _, err = said(capsys, command)
    assert [err.count(f"No {flag}") for flag in ("--weights", "--size", "--mean")] == [1, 1, 1]


def test_an_explanation_and_a_stored_matrix_carry_it():
    with pytest.warns(UserWarning, match="No --weights"):
        found = km.explain("net.py:build", "a.png", size=8)
    found.save("a.html")
    for report in (str(found), Path("a.html").read_text("utf-8")):
        assert "no --weights, no --mean or --std" in report
    stored = km.compute("net.py:build", "a.png", "out", size=8)["a.png"]
    assert stored.provenance["defaults"] == found.to_dict()["defaults"] != []


def test_what_is_given_is_used_and_not_remarked_on():
    module = as_model("net.py:build").module
    torch.save(module.state_dict(), "w.pt")
    with pytest.warns(UserWarning, match="not normalised"):
        pixels = km.explain(module, "a.png").matrix.input
    with warnings.catch_warnings(action="error", category=UserWarning):
        km.explain(module, pixels)
        for model, weights in [(module, None), ("net.py:build", "w.pt")]:
            found = km.explain(model, "a.png", weights=weights, size=8, mean=0.5, std=0.25)
            assert relative(found.matrix.input, (pixels - 0.5) / 0.25) < 1e-6
            assert found.to_dict()["defaults"] == []


def test_a_study_says_it_and_keeps_it_in_its_report(capsys):
    Image.linear_gradient("L").convert("RGB").resize((8, 8)).save("b.png")
    _, err = said(capsys, "study counterfactual net.py:build a.png b.png -o out")
    assert err.count("No --weights") == err.count("No --mean") == 1
    for file in ("report.html", "summary.json"):
        assert "No --weights" in Path("out", file).read_text("utf-8")


def test_an_audit_a_counterfactual_and_a_stores_page_keep_it(capsys, monkeypatch):
    monkeypatch.setattr("knowmat.claims.audit._claims", lambda subject: ())
    assert "No --weights" in str(km.audit("net.py:build", torch.rand(1, 3, 8, 8)))
    said(capsys, "compute net.py:build a.png -o out")
    said(capsys, "show out --html a.html")
    assert "no --weights" in Path("a.html").read_text("utf-8")
    for command in (
        "show out",
        "audit net.py:build a.png --json",
        "counterfactual net.py:build a.png --target 1 --json",
    ):
        assert "No --mean" in said(capsys, command)[0]
