import os
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import knowmat as km
from knowmat.core.sample import Content, Sample
from knowmat.inputs import open_inputs
from knowmat.inputs.sources import KINDS


def picture(path, shade=0, format="png"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (4, 4), shade).save(path, format)
    return path


def names(*arguments, **options):
    return [sample.name for sample in open_inputs(*arguments, **options)]


def test_awkward_names_each_get_their_own_sample(tmp_path):
    files = ["A.JPEG", "a.jpg", "a.png", "café au lait.jpg", "one/x.png", "two/x.png"]
    for shade, name in enumerate(files):
        picture(tmp_path / name, shade)
    inputs = pickle.loads(pickle.dumps(open_inputs(tmp_path)))
    found = {sample.name: sample.read().data.getpixel((0, 0))[0] for sample in inputs}
    assert found == {name: shade for shade, name in enumerate(files)}


def test_one_name_in_two_folders_takes_on_the_folders(tmp_path):
    a, b = picture(tmp_path / "a/in/x.png"), picture(tmp_path / "b/in/x.png")
    assert names([a, b]) == names([a.parent, b.parent]) == ["a/in/x.png", "b/in/x.png"]
    assert names([a, a, a.parent]) == ["x.png"]


def test_names_and_digests_survive_a_move_but_not_an_edit(tmp_path, monkeypatch):
    picture(tmp_path / "here/cats/x.png")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    (here,) = open_inputs(tmp_path / "here")
    monkeypatch.chdir(tmp_path / "there")
    (there,) = open_inputs(".")
    assert (here.name, here.digest()) == (there.name, there.digest())
    picture(tmp_path / "there/cats/x.png", 9)
    assert here.digest() != there.digest()


def test_clutter_is_passed_over_and_counted(tmp_path):
    picture(tmp_path / "a.png")
    clutter = [".DS_Store", "._a.png", "README.txt", "Thumbs.db", "labels.csv", "mean.npy"]
    for name in clutter:
        (tmp_path / name).write_text("1,2")
    picture(tmp_path / ".ipynb_checkpoints/a-checkpoint.png")
    os.symlink(tmp_path, tmp_path / "loop")
    inputs = open_inputs(tmp_path)
    assert names(inputs) == ["a.png"]
    assert [path.name for path in inputs.skipped] == clutter


def test_wnid_folders_give_true_imagenet_indices(tmp_path):
    for wnid in ("n02123045", "n01440764", "n15075141"):
        picture(tmp_path / wnid / "x.png")
    assert [sample.label for sample in open_inputs(tmp_path)] == [0, 281, 999]
    assert open_inputs(tmp_path / "n02123045/x.png")[0].label == 281


def test_other_folders_give_labels_only_if_they_are_numbers(tmp_path):
    for name in ("digits/7/x.png", "digits/10/x.png", "pets/cat/x.png", "pets/dog/x.png"):
        picture(tmp_path / name)
    assert {s.name: s.label for s in open_inputs(tmp_path / "digits")} == {
        "7/x.png": 7,
        "10/x.png": 10,
    }
    assert [sample.label for sample in open_inputs(tmp_path / "pets")] == [None, None]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_text_file_holds_a_text_on_each_line(tmp_path, encoding, end):
    (tmp_path / "t.txt").write_bytes(f"Un café{end}{end} 猫 {end}".encode(encoding))
    found = {sample.name: sample.read().data for sample in open_inputs(tmp_path)}
    assert found == {"t.txt:1": "Un café", "t.txt:3": " 猫"}


def test_long_texts_that_start_alike_get_different_names():
    texts = ["short", "word " * 30 + "a", "word " * 30 + "b", "two\nlines"]
    inputs = open_inputs(text=texts)
    assert [sample.read().data for sample in inputs] == texts
    assert inputs[0].name == "short"
    assert all(len(name) <= 60 and name.isprintable() for name in names(inputs))


def test_a_dataset_is_read_only_when_asked():
    asked = []

    class Pictures(torch.utils.data.Dataset):
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            asked.append(index)
            return {"image": Image.new("L", (3, 2), index), "label": np.int64(index % 10)}

    content = open_inputs(Pictures())[42].read()
    assert asked == [42]
    assert (content.label, content.data.getpixel((0, 0))) == (2, (42, 42, 42))


def test_a_tensor_dataset_carries_labels():
    x = torch.randn(3, 5)
    content = open_inputs(TensorDataset(x, torch.tensor([7, 8, 9])))[1].read()
    assert torch.equal(content.data, x[1])
    assert content.label == 8


def test_a_picture_cannot_be_raw(tmp_path):
    with pytest.raises(km.InvalidInput, match=r"a\.png is a picture"):
        open_inputs(picture(tmp_path / "a.png"), layout="raw")
    with pytest.raises(km.InvalidInput, match=r"Item 0 .* is a picture"):
        open_inputs([Image.new("L", (2, 2))], layout="raw")[0].read()


def test_what_is_not_an_input_is_refused_with_the_fix(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "x.pt").touch()
    (tmp_path / "old.txt").write_bytes("a\nété".encode("latin-1"))
    for sources, message in [
        (tmp_path / "nothing.jpg", r"no file or folder .*nothing\.jpg"),
        (tmp_path / "empty", "holds no images"),
        (tmp_path / "x.pt", "safetensors"),
        (tmp_path / "old.txt", "Line 2 .* UTF-8"),
        (DataLoader([1]), r"\.dataset"),
        ([], "no inputs"),
    ]:
        with pytest.raises(km.InvalidInput, match=message):
            open_inputs(sources)


def test_a_new_kind_needs_only_its_entry_in_the_table(tmp_path, monkeypatch):
    sounds = SimpleNamespace(
        DESCRIPTION="sounds (.mid)",
        SUFFIXES={".mid"},
        ITEM_TYPES=(bytearray,),
        from_file=lambda path, name, reading: [Sample(name, lambda: Content(torch.ones(4)))],
        from_item=lambda item, layout, place: Content(torch.tensor(list(item))),
    )
    monkeypatch.setattr("knowmat.inputs.sources.KINDS", (*KINDS, sounds))
    (tmp_path / "3").mkdir()
    with pytest.raises(km.InvalidInput, match=r"texts \(\.txt\), .* or sounds \(\.mid\)"):
        open_inputs(tmp_path)
    (tmp_path / "3" / "a.MID").touch()
    (sample,) = open_inputs(tmp_path)
    assert (sample.name, sample.label, len(sample.read().data)) == ("3/a.MID", 3, 4)
    content = open_inputs([(bytearray([1, 2]), 7)])[0].read()
    assert (content.data.tolist(), content.label) == ([1, 2], 7)
