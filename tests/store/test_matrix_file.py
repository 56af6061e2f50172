import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from torch import nn

import knowmat as km
from knowmat.api.slope import Held
from knowmat.store import file_slope, matrix_file, tensor_file
from tests.stores import flip, with_next_version
from tests.support import autograd_matrix, randomised, relative

FORMAT_1 = Path(__file__).parent / "format-1"


class Factored(Held):
    """Slopes that come as two factors."""

    def head(self):
        return self.factors[0]

    def body(self):
        yield from self.factors[1].split(2)


def made(body, head=None, x=None, not_germ=None):
    """A matrix with these factors, and its [J·diag(x) | c] in float64."""
    slope = (body if head is None else head.double() @ body.double()).double()
    x = torch.randn(1, body.shape[1], dtype=body.dtype) if x is None else x
    bias = torch.randn(len(slope), dtype=body.dtype)
    expected = torch.cat([slope * x, bias[:, None]], 1)
    logits, classes = expected.sum(1).to(body.dtype), range(3, 3 + len(slope))
    dense = (Held if head is None else Factored)(slope.to(body.dtype), 2e-7)
    object.__setattr__(dense, "factors", (head, body))
    return km.KnowledgeMatrix(dense, x, logits, bias, classes, "chord", not_germ), expected


def reloaded(matrix, path, half=False):
    matrix_file.write_matrices(path, [matrix], half=half)
    return km.load(path)


@pytest.fixture
def streamed(monkeypatch):
    """Treat small files as large ones are treated."""
    monkeypatch.setattr(file_slope, "_HELD_BYTES", 0)
    monkeypatch.setattr(file_slope, "_BLOCK_BYTES", 200_000)
    monkeypatch.setattr(matrix_file, "_VERIFIED_AT_ONCE", 0)


@pytest.mark.parametrize("inner", [None, 0, 5, 30])
@pytest.mark.parametrize("large", [False, True])
def test_a_loaded_matrix_answers_as_the_original(tmp_path, request, inner, large):
    if large:
        request.getfixturevalue("streamed")
    body = torch.randn(12 if inner is None else inner, 9001, dtype=torch.float64)
    head = None if inner is None else torch.randn(12, inner, dtype=torch.float64)
    original, expected = made(body, head, not_germ="attention is frozen")
    original.provenance["note"] = {"tokens": ["é", "\n"]}
    original.save(tmp_path / "m.safetensors")
    M = km.load(tmp_path / "m.safetensors")

    u, v = torch.randn(2, 12).double(), torch.randn(9002, 3).double()
    assert relative(M.dense(), expected) < 1e-14
    assert relative(M.rows([9, 4, 5, 4]), expected[[6, 1, 2, 1]]) < 1e-14
    assert relative(M.effective(), original.effective()) < 1e-14
    assert relative(u @ M, u @ expected) < 1e-13
    assert relative(M @ v, expected @ v) < 1e-13
    labels = torch.arange(9001) % 3
    assert relative(M.grouped(labels), original.grouped(labels)) < 1e-13
    assert (M.classes, M.rule, M.residual) == (original.classes, "chord", 2e-7)
    assert M.provenance == original.provenance
    assert repr(M) == repr(original)
    assert not M.is_germ
    stored = min(12 * 9001, 12 * 9001 if inner is None else inner * (12 + 9001)) + 9001
    assert 0 < (tmp_path / "m.safetensors").stat().st_size - 8 * stored < 2000


def test_a_traced_matrix_keeps_its_values_and_provenance(tmp_path):
    layers = nn.Conv2d(3, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 40)
    model, x = randomised(nn.Sequential(*layers)).double(), torch.randn(1, 3, 8, 8).double()
    x[0, 0] = 0
    km.matrix(model, x).save(tmp_path / "m")
    M = km.load(tmp_path / "m")
    assert relative(M.dense(), autograd_matrix(model, x)) < 1e-12
    jacobian = torch.func.jacrev(model)(x).reshape(40, -1).detach()
    assert relative(M.effective()[:, :-1], jacobian) < 1e-12
    assert M.is_germ
    assert M.residual < 1e-12
    assert M.provenance["model"]
    assert M.provenance["fingerprint"]
    assert torch.equal(M.input, x)


def test_one_row_reads_one_row(tmp_path, streamed, monkeypatch):
    matrix, expected = made(torch.randn(64, 40_000))
    M, sizes = reloaded(matrix, tmp_path / "m"), []
    chunks = tensor_file.TensorFile._chunks
    monkeypatch.setattr(
        tensor_file.TensorFile,
        "_chunks",
        lambda self, start, stop: sizes.append(stop - start) or chunks(self, start, stop),
    )
    assert relative(M.rows([20]), expected[[17]]) < 1e-6
    assert sizes == [160_000]


def test_the_safetensors_library_reads_the_file(tmp_path):
    matrix, expected = made(torch.randn(3, 7), torch.randn(9, 3))
    matrix_file.write_matrices(tmp_path / "m", [matrix], half=True)
    with safe_open(tmp_path / "m", "np") as file:
        assert file.metadata()["knowmat_format"] == "3"
        assert json.loads(file.metadata()["content"])["matrices"][0]["rule"] == "chord"
        head, scale, body, x = (
            file.get_tensor(f"0.{n}") for n in ("head", "scale", "body", "input")
        )
    assert relative(head @ (scale[:, None] * body) * x, expected[:, :-1]) < 1e-3


@given(st.integers(-30, 30), st.integers(0, 6), st.booleans())
def test_half_precision_holds_at_any_scale(tmp_path_factory, exponent, spread, double):
    body = torch.randn(20, 300) * 10.0 ** torch.linspace(exponent - spread, exponent, 20)[:, None]
    body[3] = 0
    matrix, expected = made(body.double() if double else body)
    M = reloaded(matrix, tmp_path_factory.mktemp("half") / "m", half=True)
    error = (M.dense() - expected)[:, :-1].norm(dim=1)
    assert (error <= 2**-11 * expected[:, :-1].norm(dim=1)).all()
    sums = (M.effective().double()[:, :-1] * M.input).sum(1) + M.bias
    measured = float((sums - M.logits).abs().max() / M.logits.abs().max())
    assert M.residual == pytest.approx(max(measured, 2e-7), rel=1e-6)


def test_half_precision_refuses_to_drop_entries_that_matter(tmp_path):
    matrix, _ = made(torch.tensor([[1.0, 1e-14]]), x=torch.tensor([[1.0, 1e14]]))
    with pytest.raises(km.InvalidInput, match="full precision"):
        reloaded(matrix, tmp_path / "m", half=True)
    assert not list(tmp_path.iterdir())


def test_every_flipped_byte_and_every_cut_is_caught(tmp_path):
    path = tmp_path / "small.safetensors"
    made(torch.randn(2, 5))[0].save(path)
    sound = path.read_bytes()
    flipped = (sound[:at] + bytes([b ^ 1]) + sound[at + 1 :] for at, b in enumerate(sound))
    cut = (sound[:length] for length in range(0, len(sound), 7))
    for damaged in (*flipped, *cut, sound + b"\0"):
        path.write_bytes(damaged)
        with pytest.raises(km.StoreError, match=r"small\.safetensors"):
            km.load(path)


def test_damage_in_a_large_file_is_caught_by_the_rows_that_cover_it(tmp_path, streamed):
    matrix, expected = made(torch.randn(16, 40_000))
    matrix.save(tmp_path / "large")
    flip(tmp_path / "large", -50_000)
    M = km.load(tmp_path / "large")
    assert relative(M.rows([3]), expected[:1]) < 1e-6
    for use in (M.dense, lambda: M.rows([18]), lambda: np.ones(16) @ M):
        with pytest.raises(km.StoreError, match="large is damaged"):
            use()


def test_a_replaced_file_is_never_mixed_into_a_loaded_matrix(tmp_path, streamed):
    M = reloaded(made(torch.randn(4, 40_000))[0], tmp_path / "m")
    made(torch.randn(4, 40_000))[0].save(tmp_path / "m")
    with pytest.raises(km.StoreError, match="replaced"):
        M.dense()


def test_a_newer_format_is_refused(tmp_path):
    made(torch.randn(2, 5))[0].save(tmp_path / "m")
    with_next_version(tmp_path / "m")
    with pytest.raises(km.StoreError, match=r"format version 4.*Upgrade"):
        km.load(tmp_path / "m")


def test_wrong_paths_are_named(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(b"\xff\xd8" * 100)
    for path in (tmp_path / "photo.jpg", tmp_path / "absent", tmp_path):
        with pytest.raises(km.StoreError, match=path.name):
            km.load(path)
    with pytest.raises(km.InvalidInput, match="open_store"):
        km.load(FORMAT_1 / "store")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    old, expected = made(torch.randn(2, 5))
    old.save(tmp_path / "m")
    new, _ = made(torch.randn(2, 5))

    def interrupted(self):
        yield torch.zeros(1, 5)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Held, "body", interrupted)
        new.save(tmp_path / "m")
    with monkeypatch.context() as patch, pytest.raises(km.TooLarge, match="top5"):
        patch.setattr(matrix_file, "free_disk", lambda folder: 10)
        new.save(tmp_path / "m")
    new.provenance["tensor"] = torch.zeros(1)
    with pytest.raises(km.InvalidInput, match="JSON"):
        new.save(tmp_path / "m")
    assert os.listdir(tmp_path) == ["m"]
    assert relative(km.load(tmp_path / "m").dense(), expected) < 1e-6


def test_files_have_ordinary_permissions(tmp_path):
    made(torch.randn(2, 5))[0].save(tmp_path / "new" / "m")
    (tmp_path / "plain").touch()
    modes = {stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("new/m", "plain")}
    assert len(modes) == 1


def test_format_1_still_opens():
    """Both are of y = [[1, 2, 3], [-4, 5, 6]] x + [0.5, -1]; the store is in half precision."""
    M = km.load(FORMAT_1 / "matrix.safetensors")
    assert M.dense().tolist() == [[1, -2, 6, 0.5], [-4, -5, 12, -1]]
    store = km.open_store(FORMAT_1 / "store")
    assert list(store) == ["0", "1"]
    assert store["0"].dense().tolist() == M.dense().tolist()
    assert store["1"].effective().tolist() == [[1, 2, 3, 0.5], [-4, 5, 6, -1]]
    assert store["1"].input.tolist() == [[0, 4, 8]]


@pytest.mark.parametrize("value", [None, [], ["control"], "my.csv", {"a": 1}, 3])
def test_a_user_may_keep_anything_under_any_key(value, tmp_path):
    keys = "groups", "inputs", "class_names", "output_shape", "label", "note", "mine"
    M = km.matrix(torch.nn.Linear(3, 2), torch.ones(1, 3))
    M.provenance |= dict.fromkeys(keys, value)
    M.save(tmp_path / "m")
    again = km.load(tmp_path / "m")
    assert again.rows([1]).equal(M.rows([1]))
    assert again.provenance == M.provenance


def test_the_size_of_a_matrix_is_known_without_its_bias_column():
    model = torch.nn.Linear(4, 3)
    matrix = km.matrix(model, torch.randn(1, 4)).replaced(bias=lambda _: pytest.fail("computed"))
    assert matrix_file.stored_size(matrix) == 3 * 8 + (3 + 3 + 4 + 3 * 4) * 4 + 8
