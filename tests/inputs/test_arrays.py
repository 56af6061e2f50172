import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import knowmat as km
from knowmat.inputs import open_inputs
from knowmat.models import LoadedModel
from knowmat.models.preprocessing import Preprocessing

NCHW = np.random.default_rng(0).integers(0, 256, (2, 3, 6, 8), np.uint8)
PLAIN = LoadedModel("plain", torch.nn.Identity())
NORMALISING = LoadedModel(
    "normalising", torch.nn.Identity(), Preprocessing(mean=(0.5,), std=(0.25,))
)
WRITERS = {
    "a.npy": np.save,
    "fortran.npy": lambda path, array: np.save(path, np.asfortranarray(array)),
    "swapped.npy": lambda path, array: np.save(path, array.astype(array.dtype.newbyteorder())),
    "a.npz": np.savez,
    "packed.npz": np.savez_compressed,
    "a.safetensors": lambda path, array: save_file({"any": np.ascontiguousarray(array)}, path),
}


def batch(source, model=PLAIN, layout=None):
    inputs = pickle.loads(pickle.dumps(open_inputs(source, layout=layout)))
    return torch.cat([model.prepare(sample).x for sample in inputs]).numpy()


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize("pixels", [NCHW, NCHW / 255], ids=["uint8", "float"])
def test_every_form_of_the_same_images_gives_the_same_input(tmp_path, name, axes, pixels):
    WRITERS[name](tmp_path / name, pixels.transpose(axes))
    expected = (NCHW / 255 - 0.5) / 0.25
    np.testing.assert_allclose(batch(tmp_path / name, NORMALISING), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("stored", "layout", "expected"),
    [
        (NCHW[0], None, NCHW[:1]),
        (NCHW[0].transpose(1, 2, 0), None, NCHW[:1]),
        (NCHW[:, 0], None, NCHW[:, :1]),
        (NCHW[0, 0], "hw", NCHW[:1, :1]),
        (NCHW[..., :3], "NCHW", NCHW[..., :3]),
        (NCHW[..., :3], "NHWC", NCHW[..., :3].transpose(0, 3, 1, 2)),
        (NCHW[0, 0] / 255, None, NCHW[0, 0]),
        (NCHW[0, 0, 0] / 255, None, NCHW[0, 0, :1]),
        (NCHW[:, 0] / 255, "raw", NCHW[:, 0]),
    ],
)
def test_layouts(tmp_path, stored, layout, expected):
    np.save(tmp_path / "a.npy", stored)
    np.testing.assert_allclose(batch(tmp_path / "a.npy", layout=layout), expected / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((5, 3, 8, 3), "u1"),
        ((5, 8, 8, 8), "f4"),
        ((5, 8, 8), "f4"),
        ((8, 8), "u1"),
        ((3, 8, 3), "u1"),
    ],
)
def test_an_ambiguous_layout_names_the_flag(tmp_path, shape, dtype):
    np.save(tmp_path / "a.npy", np.zeros(shape, dtype))
    with pytest.raises(km.InvalidInput, match=r"a\.npy.*--layout"):
        open_inputs(tmp_path / "a.npy")


def test_normalised_floats_are_never_normalised_twice():
    x = torch.randn(2, 3, 6, 8)
    with pytest.raises(km.InvalidInput, match="--layout raw"):
        batch(x, NORMALISING)
    assert (batch(x, NORMALISING, "raw") == x.numpy()).all()
    assert (batch(x) == x.numpy()).all()


def test_a_normalisation_is_never_silently_skipped():
    with pytest.raises(km.InvalidInput, match="drop --size, --mean"):
        batch(torch.rand(2, 5), NORMALISING)
    bands = torch.rand(2, 13, 6, 8)
    halved = LoadedModel("m", torch.nn.Identity(), Preprocessing(std=(2.0,)))
    with pytest.raises(km.InvalidInput, match="--layout"):
        batch(bands, halved)
    assert (batch(bands, halved, "NCHW") == bands.numpy() / 2).all()
    assert (batch(bands) == bands.numpy()).all()


def test_cifar_comes_with_its_labels(data):
    inputs = open_inputs(data / "cifar10" / "test.npz")
    with np.load(data / "cifar10" / "test.npz") as arrays:
        assert [sample.label for sample in inputs] == arrays["labels"].tolist()
        assert (inputs[1999].read().data.permute(1, 2, 0).numpy() == arrays["images"][1999]).all()
    assert inputs[1999].name == "test.npz[1999]"


def test_a_sample_is_read_and_pickled_without_the_others(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((200, 3, 128, 128), np.uint8))
    tracemalloc.start()
    open_inputs(tmp_path / "a.npy")[150].read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000
    assert len(pickle.dumps(open_inputs(torch.zeros(1000, 100))[5])) < 1000


def test_a_rewritten_file_changes_the_digests_of_the_changed_rows_only(tmp_path):
    rows = np.zeros((2, 4))
    np.savez(tmp_path / "a.npz", rows)
    before = [sample.digest() for sample in open_inputs(tmp_path)]
    rows[1, 2] = 1
    np.savez_compressed(tmp_path / "a.npz", rows)
    after = [sample.digest() for sample in open_inputs(tmp_path)]
    assert [a == b for a, b in zip(before, after, strict=True)] == [True, False]


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "packed.npz", "a.safetensors"])
@pytest.mark.parametrize("kept", [0, 20, -20])
def test_a_cut_file_is_named(tmp_path, name, kept):
    WRITERS[name](path := tmp_path / name, NCHW)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(km.InvalidInput, match=name):
        batch(path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"train": NCHW, "test": NCHW}, "not clear which"),
        ({"x": np.array([[{}]])}, "[Oo]bject"),
        ({"x": np.array([["a"]])}, "not real numbers"),
        ({"x": np.array([[1, np.nan]])}, r"\[0\] holds NaN"),
        ({"x": NCHW.astype(int)}, "uint8"),
        ({"x": NCHW[:0]}, "no samples"),
    ],
)
def test_unusable_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(km.InvalidInput, match=message):
        batch(tmp_path / "a.npz")


def test_labels_may_be_named_after_their_split(tmp_path):
    np.savez(tmp_path / "a.npz", x_test=np.ones((2, 5)), y_pred=[0, 0], y_test=[4, 1])
    assert [sample.label for sample in open_inputs(tmp_path / "a.npz")] == [4, 1]
