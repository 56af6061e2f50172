import json
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import knowmat as km
from knowmat.core import representations
from knowmat.similarity import MEASURES, _geometry, _transport

X, Y = np.random.default_rng(0).normal(size=(2, 30, 5))


def test_the_panel_is_the_papers_nine():
    scores = km.similarity.panel(X, Y, logits=(X[:, :3], Y[:, :3]))
    assert list(scores) == list(MEASURES)[:9]
    assert scores.pop("output_jsd") == km.similarity.output_jsd(X[:, :3], Y[:, :3])
    assert scores == km.similarity.panel(X, Y) == {name: MEASURES[name](X, Y) for name in scores}
    assert json.loads(json.dumps(scores)) == scores


def test_tensors_of_any_shape_are_taken_and_left_alone():
    maps, other = torch.randn(12, 2, 3, 3, requires_grad=True), X[:12].copy()
    expected = km.similarity.panel(maps.detach().flatten(1).numpy().copy(), other)
    assert km.similarity.panel(maps, other) == expected
    assert (other == X[:12]).all()
    assert km.similarity.cka(maps.bfloat16(), maps) > 0.999


def test_a_subsampled_score_says_so():
    assert not km.similarity.rsa(X, Y).subsampled
    score = km.similarity.panel(X, Y, measures=["rsa"], max_samples=10)["rsa"]
    assert "on 10 of 30 samples" in repr(pickle.loads(pickle.dumps(score)))
    assert score == km.similarity.rsa(X, Y, max_samples=10)
    assert score != km.similarity.rsa(X, Y, max_samples=10, seed=1)
    assert km.similarity.rsa(X, X, max_samples=10) == pytest.approx(1)


def test_a_measure_subsamples_by_itself_past_its_limit():
    many = np.random.default_rng(0).normal(size=(1100, 2))
    score = km.similarity.gromov_wasserstein(many, many)
    assert (score.used, score.total) == (1000, 1100)


@pytest.mark.parametrize("name", [name for name, m in MEASURES.items() if m.max_samples is None])
def test_no_other_measure_holds_a_matrix_of_all_pairs(name, monkeypatch):
    monkeypatch.setattr(_geometry, "_BLOCK", 1 << 16)
    a, b = np.random.default_rng(0).normal(size=(2, 3000, 8))
    tracemalloc.start()
    score = MEASURES[name](a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert score.used == 3000
    assert peak < 3000**2


def test_cca_sees_past_dead_repeated_and_faint_units():
    wider = np.column_stack([Y * [1e-9, 1, 1, 1, 1], np.full(30, 0.1), Y[:, 1] + Y[:, 2]])
    expected = km.similarity.cca(X, Y)
    assert km.similarity.cca(X, wider) == pytest.approx(expected)
    assert km.similarity.cca(X, wider.astype("float32")) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", [name for name in MEASURES if name != "output_jsd"])
def test_constant_features_are_an_error_not_nan(name):
    with pytest.raises(km.InvalidInput, match="the layer is alive"):
        MEASURES[name](X, np.full((30, 4), 0.1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: km.similarity.cka(X[:3], Y[:3]), "cka needs 4 or more samples"),
        (lambda: km.similarity.cka(np.eye(30), Y), "equally far apart"),
        (lambda: km.similarity.cka(X, Y[:20]), "X has 30 rows and Y has 20"),
        (lambda: km.similarity.cka(X, Y * np.inf), "Y holds NaN or infinity"),
        (lambda: km.similarity.cka("X", Y), "real numbers"),
        (lambda: km.similarity.cca(X[:10], Y[:10]), "whatever the features are"),
        (lambda: km.similarity.rsa(X - X[0], Y), "all zeros"),
        (lambda: km.similarity.output_jsd(X, Y[:, :3]), "same classes"),
        (lambda: km.similarity.panel(X, Y, measures=["output_jsd"]), r"logits=\(a, b\)"),
        (lambda: km.similarity.panel(X, Y, measures=["ckb"]), "Choose from cka"),
        (lambda: km.similarity.panel(X, Y, max_samples=0), "whole number"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(km.InvalidInput, match=message):
        call()


def test_what_cannot_fit_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(representations, "free_memory", lambda device: 8 << 30)
    wide = np.random.default_rng(0).normal(size=(4, 100_000))
    with pytest.raises(km.TooLarge, match="fewer features"):
        km.similarity.soft_matching(wide, wide)


@pytest.mark.filterwarnings("ignore:numItermax")
def test_a_degenerate_plan_is_an_error_not_a_value(monkeypatch):
    monkeypatch.setattr(_transport, "_PIVOTS", 1)
    monkeypatch.setattr("ot.sinkhorn", lambda a, b, cost, *args, **options: 0 * cost)
    for measure in (km.similarity.soft_matching, km.similarity.gromov_wasserstein):
        with pytest.raises(km.Inexact, match="degenerate"):
            measure(X, Y)


def test_a_missing_solver_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ot", None)
    with pytest.raises(km.KnowmatError, match=r'pip install "\.\[studies\]"'):
        km.similarity.panel(X, Y)
