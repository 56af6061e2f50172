import errno
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import knowmat as km
from knowmat.runs import cost, recipe, store_keeper
from knowmat.store import tensor_file
from tests.stores import assert_same, flip, result_files, snapshot, with_next_version
from tests.support import autograd_matrix, randomised, relative


def network(seed=0):
    layers = nn.Conv2d(3, 5, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(20, 30)
    return randomised(nn.Sequential(*layers), seed=seed).double()


@pytest.fixture
def x():
    return torch.randn(10, 3, 6, 8, dtype=torch.float64)


@pytest.fixture
def store(x, tmp_path, monkeypatch):
    """Ten matrices in three files."""
    monkeypatch.setattr(cost, "BUNDLE_COUNT", 4)
    return km.compute(network(), x, tmp_path / "out")


@pytest.mark.parametrize("classes", [None, "top3", [7, 2]])
@pytest.mark.parametrize("bundle_bytes", [1, 1 << 24])
def test_stored_matrices_equal_autograd(x, tmp_path, monkeypatch, classes, bundle_bytes):
    for module in (cost, recipe):
        monkeypatch.setattr(module, "BUNDLE_BYTES", bundle_bytes)
    model = network()
    store = km.compute(model, TensorDataset(x, torch.arange(10) + 5), tmp_path, classes=classes)
    assert list(store) == [str(i) for i in range(10)]
    assert len(result_files(tmp_path)) == (10 if bundle_bytes == 1 else 1)
    for i, M in enumerate(store.values()):
        top = model(x[i : i + 1])[0].topk(3).indices.tolist()
        rows = range(30) if classes is None else top if classes == "top3" else classes
        assert M.classes == tuple(rows)
        assert relative(M.dense(), autograd_matrix(model, x[i : i + 1], rows)) < 1e-12
        assert (M.provenance["name"], M.provenance["label"]) == (str(i), i + 5)
        assert M.is_germ
        assert M.residual < 1e-12


def test_photographs_keep_their_names_and_imagenet_labels(photos, tmp_path):
    model = nn.Sequential(network(), nn.Linear(30, 1000).double())
    store = km.compute(model, [photos[0], photos[-1]], tmp_path, size=16, mean=0.5, std=0.25)
    assert list(store) == [photos[0].name, photos[-1].name]
    first, last = store.values()
    assert (first.provenance["label"], last.provenance["label"] > 900) == (0, True)
    assert relative(last.dense(), autograd_matrix(model, last.input)) < 1e-12


def test_a_table_keeps_its_column_names(tmp_path):
    (tmp_path / "t.csv").write_text("age,dose\n30,1.5\n40,2.5\n")
    model = nn.Linear(2, 1)
    M = list(km.compute(model, tmp_path / "t.csv", tmp_path / "out").values())[1]
    assert M.provenance["columns"] == ["age", "dose"]
    assert relative(M.dense(), autograd_matrix(model, torch.tensor([[40, 2.5]]))) < 1e-6


@pytest.mark.parametrize("name", ["t.csv", "u.csv"])
def test_a_table_with_its_columns_in_another_order_does_not_join_a_store(tmp_path, name):
    (tmp_path / "t.csv").write_text("age,dose\n30,1.5\n")
    km.compute(model := nn.Linear(2, 1), tmp_path / "t.csv", out := tmp_path / "out")
    before = snapshot(out)
    (tmp_path / name).write_text("dose,age\n30,1.5\n")
    with pytest.raises(km.InvalidInput, match=r"Feature 1 is 'dose' .* 'age' in t\.csv"):
        km.compute(model, tmp_path / name, out)
    assert snapshot(out) == before


@pytest.mark.parametrize("out", [".", "out"])
def test_results_among_the_inputs_do_not_become_inputs(tmp_path, out):
    (tmp_path / "samples.csv").write_text("age,dose\n30,1.5\n")
    model = nn.Linear(2, 1)
    for _ in range(2):
        assert list(km.compute(model, tmp_path, tmp_path / out)) == ["samples.csv[0]"]


def test_other_files_in_the_folder_are_left_alone(x, tmp_path):
    (tmp_path / "matrices").mkdir()
    (tmp_path / "matrices" / "weights.safetensors").write_text("not knowmat's")
    km.matrix(network(), x[:1]).save(tmp_path / "matrices" / "saved.safetensors")
    before = snapshot(tmp_path)
    assert len(km.compute(network(), x, tmp_path)) == 10
    assert before.items() <= snapshot(tmp_path).items()


def test_one_name_for_two_inputs_in_merged_stores_is_refused(store, x, tmp_path):
    other = km.compute(network(), torch.cat([x[:1], -x[1:2]]), tmp_path / "other")
    shutil.copytree(other.folder, store.folder, dirs_exist_ok=True)
    merged = km.open_store(store.folder)
    assert torch.equal(merged["0"].input, x[:1])
    with pytest.raises(km.StoreError, match="several matrices named '1'"):
        merged["1"]


def test_inputs_of_many_sizes_share_a_store(tmp_path):
    model, items = network(), [torch.randn(3, side, 6).double() for side in (5, 9, 5, 7, 9)]
    store = km.compute(model, items, tmp_path)
    for item, M in zip(items, store.values(), strict=True):
        assert relative(M.dense(), autograd_matrix(model, item[None])) < 1e-12


@pytest.mark.parametrize("group", ["pixel", "patch", np.arange(8) // 3])
def test_group_sums(x, tmp_path, group):
    M = km.compute(network(), x, tmp_path, group=group, patch=4)["3"]
    whole = autograd_matrix(network(), x[3:4])
    pixels = whole[:, :-1].reshape(30, 3, 6, 8).sum(1)
    if isinstance(group, np.ndarray):
        sums = torch.stack([part.sum((1, 2)) for part in pixels.split(3, 2)], 1)
    else:
        side = 4 if group == "patch" else 1
        sums = F.avg_pool2d(pixels, side, ceil_mode=True, divisor_override=1)
    assert relative(M.dense(), torch.cat([sums.flatten(1), whole[:, -1:]], 1)) < 1e-12
    assert M.provenance["groups"]["shape"] == [1, 3, 6, 8]
    assert not M.is_germ


@pytest.mark.parametrize("options", [{}, {"half": True}, {"group": "pixel"}, {"classes": "top5"}])
def test_the_estimate_is_printed_first_and_is_close(tmp_path, capsys, monkeypatch, options):
    x, before = torch.randn(20, 3, 20, 20), []
    write = tensor_file.write
    monkeypatch.setattr(
        tensor_file, "write", lambda *a: (before.append(capsys.readouterr().err), write(*a))
    )
    km.compute(network().float(), x, tmp_path, **options)
    words = before[0].split()
    assert words[:2] == ["20", "matrices"]
    assert "of computing" in before[0]
    at = words.index("about")
    said = float(words[at + 1]) * {"kB": 1e3, "MB": 1e6}[words[at + 2]]
    assert said == pytest.approx(sum(p.stat().st_size for p in result_files(tmp_path)), rel=0.1)


def test_what_cannot_fit_is_refused_with_the_ways_out(x, tmp_path, monkeypatch):
    monkeypatch.setattr(store_keeper, "free_disk", lambda folder: 100_000)
    with pytest.raises(km.TooLarge, match=r"10 matrices.*100 kB.*--classes.*--group.*--half"):
        km.compute(network(), x, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert len(km.compute(network(), x, tmp_path / "out", classes=[0])) == 10
    monkeypatch.setattr(recipe, "MAX_MATRIX_BYTES", 10_000)
    with pytest.raises(km.TooLarge, match="limit for one result"):
        km.compute(network(), x, tmp_path / "other")


def test_a_finished_run_is_not_touched_and_new_inputs_are_added(store, x):
    before = snapshot(store.folder)
    km.compute(network(), x, store.folder, backend="dense")
    assert snapshot(store.folder) == before
    more = km.compute(network(), torch.cat([x, x[:2] * 2]), store.folder)
    assert before.items() <= snapshot(store.folder).items()
    assert list(more) == [str(i) for i in range(12)]


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "deleted"])
def test_a_damaged_file_raises_by_name_and_is_recomputed(store, x, tmp_path, damage):
    sound = km.open_store(shutil.copytree(store.folder, tmp_path / "copy"))
    first, hit, last = result_files(store.folder)
    if damage == "flipped":
        flip(hit, -5000)
    elif damage == "deleted":
        hit.unlink()
    else:
        os.truncate(hit, 0 if damage == "empty" else hit.stat().st_size // 2)
    with pytest.raises(km.StoreError, match=hit.name):
        [M.dense() for M in km.open_store(store.folder).values()]
    before = snapshot(store.folder)
    assert_same(km.compute(network(), x, store.folder), sound)
    assert all(snapshot(store.folder)[path] == before[path] for path in (first, last))


def test_a_damaged_or_lost_index_loses_nothing(store, x):
    [journal] = (store.folder / "index").iterdir()
    journal.write_text(journal.read_text().replace('["5",', '["55",')[:-20])
    assert_same(km.open_store(store.folder), store)
    shutil.rmtree(store.folder / "index")
    assert_same(km.open_store(store.folder), store)
    before = snapshot(store.folder)
    km.compute(network(), x, store.folder)
    assert before.items() <= snapshot(store.folder).items()


def test_a_damaged_manifest_is_named_and_can_be_made_again(store, x):
    manifest = store.folder / "knowmat.json"
    manifest.write_text(manifest.read_text().replace("chord", "chore"))
    with pytest.raises(km.StoreError, match=r"knowmat\.json is damaged"):
        km.open_store(store.folder)
    manifest.unlink()
    with pytest.raises(km.StoreError, match="other settings"):
        km.compute(network(1), x, store.folder)
    assert_same(km.compute(network(), x, store.folder), store)


@pytest.mark.parametrize("manifest", [False, True])
def test_a_newer_format_is_refused_and_kept(store, x, manifest):
    with_next_version(store.folder / "knowmat.json" if manifest else result_files(store.folder)[0])
    before = snapshot(store.folder)
    with pytest.raises(km.StoreError, match="version 4"):
        km.open_store(store.folder)["0"]
    with pytest.raises(km.StoreError, match="version 4"):
        km.compute(network(), x, store.folder)
    assert snapshot(store.folder) == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": network(1)}, "weights, or the model's code: was"),
        ({"model": nn.Linear(8, 2)}, 'model: was "Sequential", now "Linear"'),
        ({"rule": "tangent"}, 'rule: was "chord", now "tangent"'),
        ({"mean": 0.5}, r"preprocessing mean: was \[0.0\], now \[0.5\]"),
        ({"size": 4}, "preprocessing size"),
        ({"classes": "top5"}, "classes"),
        ({"group": "pixel"}, "group"),
        ({"half": True}, "half"),
        ({"inputs": torch.ones(10, 3, 6, 8)}, "named '0', made from an input with other content"),
    ],
)
def test_another_run_is_refused_by_what_differs(store, x, change, named):
    before = snapshot(store.folder)
    with pytest.raises(km.StoreError, match=named):
        km.compute(**{"model": network(), "inputs": x, "out": store.folder} | change)
    assert snapshot(store.folder) == before


@pytest.mark.parametrize("group", [None, "pixel"])
def test_functions_are_told_apart_by_weights_and_by_outputs(x, tmp_path, group):
    model = network()
    for _ in range(2):
        km.compute(lambda z: model(z), x, tmp_path, group=group)
    with pytest.raises(km.StoreError, match="other outputs"):
        km.compute(lambda z: model(-z), x, tmp_path, group=group)
    model[0].weight.data[0, 0, 0, 0] += 1e-9
    with pytest.raises(km.StoreError, match="weights"):
        km.compute(lambda z: model(z), x, tmp_path, group=group)


def test_a_file_from_another_run_is_not_read(store, x, tmp_path):
    other = km.compute(network(1), x, tmp_path / "other")
    shutil.copy(result_files(other.folder)[0], store.folder / "matrices")
    with pytest.raises(km.StoreError, match="other settings"):
        km.open_store(store.folder)["0"]


def test_a_truncated_image_is_named_and_done_once_mended(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), "uint8")
    for name in ("a.jpg", "a.png", "é b.JPEG"):
        Image.fromarray(pixels).save(folder / name)
    sound = (folder / "a.jpg").read_bytes()
    (folder / "a.jpg").write_bytes(sound[:-40])
    with pytest.raises(km.KnowmatError, match=r"1 of 3 inputs failed.*\n  a\.jpg: "):
        km.compute(network(), folder, tmp_path / "out")
    store = km.open_store(tmp_path / "out")
    assert (list(store), list(store.failures)) == (["a.png", "é b.JPEG"], ["a.jpg"])
    with pytest.raises(KeyError, match="has no matrix: "):
        store["a.jpg"]
    (folder / "a.jpg").write_bytes(sound)
    store = km.compute(network(), folder, tmp_path / "out")
    assert (list(store), store.failures) == (["a.jpg", "a.png", "é b.JPEG"], {})


def test_one_bad_input_does_not_cost_its_batch_or_its_bundle(tmp_path):
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[4.0, 1e-14]])
    x = torch.tensor([[1, 1], [3e38, 0], [2, 2], [1, 1e14], [3, 3]])
    with pytest.raises(km.KnowmatError, match="2 of 5") as error:
        km.compute(model, x, tmp_path, half=True)
    assert sorted(error.value.failures) == ["1", "3"]
    assert list(km.open_store(tmp_path)) == ["0", "2", "4"]


def test_no_space_left_stops_the_run_at_once(x, tmp_path, monkeypatch):
    monkeypatch.setattr(cost, "BUNDLE_COUNT", 2)
    calls = []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) > 4:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(km.StoreError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        km.compute(network(), x, tmp_path / "out")
    assert len(calls) == 5
    assert "4 matrices, 6 pending" in repr(km.open_store(tmp_path / "out"))
    assert_same(
        km.compute(network(), x, tmp_path / "out"), km.compute(network(), x, tmp_path / "b")
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": nn.Dropout()}, km.TrainingMode, "eval"),
        ({"model": nn.Linear(5, 2)}, km.InvalidInput, r"shape \(1, 3, 6, 8\).*--size"),
        ({"classes": [30]}, km.InvalidInput, "no output 30"),
        ({"classes": 5}, km.InvalidInput, "ambiguous"),
        ({"classes": "best"}, km.InvalidInput, "top5"),
        ({"group": "row"}, km.InvalidInput, "pixel"),
        ({"group": "token"}, km.InvalidInput, "no tokens"),
        ({"rule": "cord"}, km.InvalidInput, "chord"),
        ({"weights": "w.pt"}, km.InvalidInput, "load_state_dict"),
    ],
)
def test_a_fault_of_the_whole_run_is_one_error_and_writes_nothing(
    x, tmp_path, change, error, message
):
    with pytest.raises(error, match=message):
        km.compute(**{"model": network(), "inputs": x, "out": tmp_path} | change)
    assert not any(tmp_path.iterdir())


def test_the_caller_is_left_as_found(x, tmp_path, capsys):
    model, state = network(), torch.get_rng_state()
    km.compute(model, x, tmp_path, device="cpu", progress=False)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert capsys.readouterr() == ("", "")


def test_a_store_opens_without_reading_results(store, monkeypatch):
    assert_same(pickle.loads(pickle.dumps(store)), store)
    monkeypatch.setattr(tensor_file.TensorFile, "_open", None)
    again = km.open_store(store.folder)
    assert (len(again), "9" in again, again.get("10")) == (10, True, None)
    assert again.settings["rule"] == "chord"


def test_what_is_not_a_store_is_named(store, tmp_path):
    bundle = result_files(store.folder)[0]
    for path, message in ((tmp_path, "no knowmat"), (tmp_path / "x", "exist"), (bundle, "load")):
        with pytest.raises(km.StoreError, match=message):
            km.open_store(path)
    with pytest.raises(km.InvalidInput, match="bundle of 4"):
        km.load(bundle)


def pictures(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        pixels = np.random.default_rng(ord(name)).integers(0, 256, (6, 8, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{name}.png")
    return folder


def test_imagenet_labels_are_not_given_to_a_model_of_other_classes(tmp_path):
    folder = pictures(tmp_path / "in" / "n01443537", "a")
    with pytest.warns(RuntimeWarning, match="30 outputs and not 1,000"):
        (M,) = km.compute(network(), folder.parent, tmp_path / "out").values()
    assert "label" not in M.provenance
    with pytest.warns(RuntimeWarning, match="30 outputs and not 1,000"):
        (row,) = km.studies.coherence(network(), folder.parent, attacks=["fgsm"]).samples
    assert not row["labelled"]


def test_class_folders_named_one_by_one_keep_their_labels(tmp_path):
    folders = [pictures(tmp_path / "3", "a"), pictures(tmp_path / "7", "b")]
    store = km.compute(network(), folders, tmp_path / "out")
    assert [M.provenance["label"] for M in store.values()] == [3, 7]
    mixed = km.compute(network(), [folders[0], pictures(tmp_path / "misc", "c")], tmp_path / "o")
    assert not any("label" in M.provenance for M in mixed.values())


def test_added_inputs_take_their_place_in_the_order(tmp_path):
    def stems(inputs):
        return "".join(name[0] for name in km.compute(network(), inputs, tmp_path / "out"))

    assert stems(pictures(tmp_path / "in", "mno")) == "mno"
    assert stems(pictures(tmp_path / "in", "abz")) == "abmnoz"
    assert stems(pictures(tmp_path / "more", "cd")) == "abmnozcd"
    assert stems(pictures(tmp_path / "in", "e")) == "cdabemnoz"
    for age, journal in enumerate(sorted(tmp_path.glob("out/index/*"), key=os.path.getmtime)):
        os.utime(journal, (0, 100 - age))  # As a copy may leave them.
    assert "".join(name[0] for name in km.open_store(tmp_path / "out")) == "cdabemnoz"


def test_a_finished_input_under_a_new_name_warns(tmp_path):
    folder = pictures(tmp_path / "data" / "val", "ab")
    km.compute(network(), folder, tmp_path / "out")
    with pytest.warns(RuntimeWarning, match="2 of these inputs .* 'val/a.png' as 'a.png'"):
        km.compute(network(), folder.parent, tmp_path / "out")


def test_group_sums_recognise_their_model_on_new_inputs(tmp_path):
    def run(slope, name):
        model = network()
        model[1] = nn.LeakyReLU(slope)
        return km.compute(model, pictures(tmp_path / name, name), tmp_path / "out", group="pixel")

    run(0.1, "a")
    with pytest.raises(km.StoreError, match="another model"):
        run(0.9, "b")
    assert list(run(0.1, "b")) == ["a.png", "b.png"]
    shutil.rmtree(tmp_path / "out" / "index")
    with pytest.raises(km.StoreError, match="another model"):
        run(0.9, "a")


def test_a_modules_class_names_are_kept(x, tmp_path):
    model = network()
    model.class_names = {i: f"kind {i}" for i in reversed(range(30))}
    (M,) = km.compute(model, x[:1], tmp_path, classes=[4]).values()
    assert M.provenance["class_names"] == {"4": "kind 4"}


def test_a_function_that_cannot_take_float64_is_told_so(tmp_path):
    layer = nn.Linear(2, 2)
    with pytest.raises(km.InvalidInput, match=r"x\.float\(\)"):
        km.compute(lambda row: layer(row), np.ones((1, 2)), tmp_path)
