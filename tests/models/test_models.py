import argparse
import json
import pickle
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import knowmat as km
from knowmat.core.sample import Content
from knowmat.inputs import open_inputs
from knowmat.models import ModelSpec, as_model
from knowmat.models.preprocessing import Preprocessing
from tests.support import autograd_matrix, randomised, relative

SOURCE = """
from torch import nn

def build():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 5))
"""


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(SOURCE)
    return ModelSpec("net.py:build")


@pytest.fixture
def trained(spec):
    return randomised(spec.load().module, (3, 8, 8))


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize("neighbour", ["twin_width.py", "twin_package/width.py"])
def test_two_model_files_each_import_their_own_neighbours(tmp_path, neighbour):
    for width in (2, 3):
        (file := tmp_path / str(width) / neighbour).parent.mkdir(parents=True)
        file.write_text(f"WIDTH = {width}")
        (tmp_path / str(width) / "net.py").write_text(
            f"from {neighbour[:-3].replace('/', '.')} import WIDTH\n"
            "import torch\nbuild = torch.nn.Linear(1, WIDTH)"
        )
    for width in (2, 3, 2):
        assert as_model(f"{tmp_path}/{width}/net.py:build").module.out_features == width


def test_a_mean_for_pixels_up_to_255_warns():
    with pytest.warns(UserWarning, match="divide both by 255"):
        ModelSpec.parse("net.py:build", mean="123,117,104", std="58")


def test_a_spec_gives_the_same_model_anywhere_and_leaves_the_generator(spec, monkeypatch):
    state = torch.get_rng_state()
    here = spec.load()
    assert torch.equal(state, torch.get_rng_state())
    monkeypatch.chdir("/")
    torch.manual_seed(5)
    assert pickle.loads(pickle.dumps(spec)).load().fingerprint == here.fingerprint
    assert not here.module.training
    assert json.loads(json.dumps(here.about().provenance())) == here.about().provenance()


def test_the_fingerprint_follows_weights_and_code_but_not_comments(spec, trained, tmp_path):
    original = spec.load().fingerprint
    torch.save(trained.state_dict(), "w.pt")
    assert replace(spec, weights="w.pt").load().fingerprint != original
    (tmp_path / "net.py").write_text(SOURCE + "# A comment.\n")
    assert spec.load().fingerprint == original
    (tmp_path / "net.py").write_text(SOURCE.replace("3, 4, 3", "3, 4, 3, padding=1"))
    assert spec.load().fingerprint != original


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "model."])
@pytest.mark.parametrize("holder", [None, "state_dict", "model", "safetensors"])
def test_checkpoints_load_however_they_were_wrapped(spec, trained, prefix, holder):
    state = {prefix + key: value for key, value in trained.state_dict().items()}
    if holder == "safetensors":
        save_file(state, "w.bin")
    else:
        torch.save({holder: state, "epoch": 3} if holder else state, "w.bin")
    x = torch.randn(1, 3, 8, 8)
    assert torch.equal(replace(spec, weights="w.bin").load().module(x), trained(x))


def test_a_training_checkpoint_with_plain_settings_loads(spec, trained):
    from argparse import Namespace

    extras = {"args": Namespace(lr=0.1), "best": np.float64(0.9), "losses": np.ones(3)}
    torch.save({"state_dict": trained.state_dict(), **extras}, "w.pt")
    assert torch.equal(replace(spec, weights="w.pt").load().module[0].weight, trained[0].weight)


def test_a_pickled_object_is_never_unpickled(spec, trained, tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"state_dict": trained.state_dict(), "extra": Touches()}, "w.pt")
    with pytest.raises(km.InvalidInput, match="can run code"):
        replace(spec, weights="w.pt").load()
    torch.export.save(torch.export.export(trained, (torch.zeros(1, 3, 8, 8),)), "sound.pt2")
    with zipfile.ZipFile("sound.pt2") as sound, zipfile.ZipFile("m.pt2", "w") as changed:
        for name in sound.namelist():
            swap = "sample_inputs" in name
            changed.writestr(name, (tmp_path / "w.pt").read_bytes() if swap else sound.read(name))
    with pytest.raises(km.InvalidInput, match=r"m\.pt2"):
        ModelSpec("m.pt2").load()
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("5.bias"), r"1 missing from the file \(5.bias"),
        (lambda state: state.update(extra=torch.ones(1)), r"not in the model \(extra"),
        (lambda state: state.update({"5.bias": torch.ones(9)}), r"\(9,\) in the file"),
        (lambda state: state.clear(), "no state dict"),
    ],
)
def test_weights_that_do_not_fit_are_refused(spec, trained, change, message):
    change(state := trained.state_dict())
    torch.save(state, "w.pt")
    with pytest.raises(km.InvalidInput, match=message):
        replace(spec, weights="w.pt").load()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet18", {}, "timm:NAME"),
        ("net.pth", {}, "--weights"),
        ("net.py", {}, "net.py:build"),
        ("net.py:make", {}, "the file has: build"),
        ("other.py:build", {}, "no model file"),
        ("bad.py:build", {}, "line 2: ZeroDivisionError"),
        ("bad.pt2", {}, "torch.export.save"),
        ("timm:resnet18x", {}, "Did you mean resnet18"),
        ("torchvision:resnet_18", {}, "Did you mean resnet18"),
        ("net.py:build", {"weights": "none.pt"}, "no weights file"),
        ("net.py:build", {"weights": "bad.py"}, "bad.py"),
        ("net.py:build", {"size": "big"}, "--size"),
        ("net.py:build", {"std": "0.2,0,0.2"}, "--std"),
        ("net.py:build", {"mean": "nan"}, "--mean"),
    ],
)
def test_a_bad_model_names_the_fix(spec, tmp_path, name, options, message):
    for bad in ("bad.py", "bad.pt2"):
        (tmp_path / bad).write_text("def build():\n    return 1 / 0\n")
    with pytest.raises(km.InvalidInput, match=message):
        ModelSpec.parse(name, **options).load()


def test_a_users_model_takes_plain_pixels_unless_told(spec):
    (sample,) = open_inputs([noise(8, 12)])
    pixels = torchvision.transforms.functional.to_tensor(noise(8, 12))[None]
    assert torch.equal(spec.load().prepare(sample).x, pixels)
    model = ModelSpec.parse(spec.name, size="8", mean="0.1, 0.2, 0.3", std="0.5").load()
    x = (pixels[..., 2:10] - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5
    assert torch.equal(model.prepare(sample).x, x)
    assert torch.equal(model.on_pixels()(model.pixels(sample)), model.module(x))


def test_a_callers_module_is_left_as_found_and_fed_as_it_needs():
    module = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Dropout()).double()
    x = as_model(module).prepare(open_inputs([noise(5, 5)])[0]).x
    assert (x.shape, x.dtype) == ((1, 1, 5, 5), torch.float64)
    assert module.training
    assert module[0].weight.requires_grad


@pytest.mark.parametrize("batch", [1, 4, "any"])
def test_an_export_knows_its_shape_and_takes_any_batch(trained, batch):
    dynamic = ({0: torch.export.Dim("batch")},) if batch == "any" else None
    example = torch.randn(2 if dynamic else batch, 3, 8, 10)
    torch.export.save(torch.export.export(trained, (example,), dynamic_shapes=dynamic), "m.pt2")
    model = ModelSpec("m.pt2").load()
    x = model.prepare(open_inputs([noise(50, 30)])[0]).x
    assert x.shape == (1, 3, 8, 10)
    assert relative(km.matrix(model.module, x).dense(), autograd_matrix(trained, x)) < 1e-5
    many = torch.randn(6, 3, 8, 10)
    assert relative(km.matrices(model.module, many)[5], autograd_matrix(trained, many[5:])) < 1e-5
    assert ModelSpec("m.pt2").load().fingerprint == model.fingerprint


def test_an_untrained_control_keeps_nothing_and_is_not_degenerate(spec, trained):
    torch.save(trained.state_dict(), "w.pt")
    control = replace(spec, untrained=1).load()
    assert replace(spec, weights="w.pt", untrained=1).load().fingerprint == control.fingerprint
    assert replace(spec, untrained=2).load().fingerprint != control.fingerprint
    # timm's own initialisation zeroes every residual branch.
    resnet = ModelSpec("timm:resnet10t", size=(64,), untrained=0).load()
    assert resnet.module.layer1[0].bn2.weight.all()
    assert 0.1 < resnet.on_pixels()(torch.rand(2, 3, 64, 64)).std() < 10


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
@pytest.mark.parametrize("shape", [(61, 90), (87, 50), (9, 13)])
def test_preprocessing_equals_timms(mode, size, shape):
    statistics = {"mean": (0.2, 0.4, 0.6), "std": (0.2, 0.3, 0.4)}
    theirs = timm.data.create_transform(
        (3, *size), interpolation="bicubic", crop_pct=0.9, crop_mode=mode, **statistics
    )
    fit = {"center": "cover", "squash": "squash", "border": "contain"}[mode]
    ours = Preprocessing(
        size, tuple(int(side / 0.9) for side in size), fit, "bicubic", **statistics
    )
    x = ours.normalise(ours.pixels(Content(noise(*shape))))
    assert relative(x[0], theirs(noise(*shape))) < 1e-6


def test_an_array_is_resized_as_the_same_picture_in_a_file_is():
    preprocessing = Preprocessing((16, 16), (18, 18))
    array = torch.from_numpy(np.array(noise(40, 30))).permute(2, 0, 1)
    expected = preprocessing.pixels(Content(noise(40, 30)))
    assert torch.equal(preprocessing.pixels(Content(array, pixels=True)), expected)
    assert (
        preprocessing.pixels(Content(array / 255, pixels=True)) - expected
    ).abs().max() < 2 / 255


def test_a_sliver_is_refused_before_it_is_blown_up():
    with pytest.raises(km.TooLarge, match="limit"):
        Preprocessing((224, 224), (256, 256)).pixels(Content(noise(1, 5000)))


def test_timm_brings_its_preprocessing_and_names(hub, photos):
    model = ModelSpec("timm:resnet18.a1_in1k").load()
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model.module))
    samples = open_inputs(photos[::20])
    x = torch.cat([model.prepare(sample).x for sample in samples])
    assert (
        relative(x, torch.stack([theirs(Image.open(s.file).convert("RGB")) for s in samples]))
        < 1e-6
    )
    assert (model.module(x).argmax(1) == torch.tensor([s.label for s in samples])).sum() >= 7
    assert model.class_names[281] == "tabby"


def test_torchvision_takes_a_fine_tuned_checkpoint(tmp_path):
    tuned = randomised(torchvision.models.squeezenet1_1(num_classes=7))
    torch.save(tuned.state_dict(), tmp_path / "w.pt")
    model = ModelSpec.parse("torchvision:squeezenet1_1", weights=tmp_path / "w.pt").load()
    x = model.prepare(open_inputs([noise(301, 400)])[0]).x
    theirs = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    assert relative(x[0], theirs(noise(301, 400))) < 1e-6
    assert torch.equal(model.module(x), tuned(x))
    assert not model.class_names


def test_torchvision_fetches_its_default_weights(monkeypatch):
    published, asked = randomised(torchvision.models.squeezenet1_1()).state_dict(), []
    fetch = lambda weights, **_: asked.append(weights.url) or published  # noqa: E731
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", fetch)
    model = ModelSpec("torchvision:squeezenet1_1").load()
    assert asked == [torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url]
    assert torch.equal(model.module.features[0].weight, published["features.0.weight"])
    assert model.class_names[281] == "tabby"


def test_a_given_size_leaves_a_picture_of_that_size_as_it_is():
    model = replace(ModelSpec.parse("timm:test_resnet", size=32), untrained=0).load()
    picture = noise(32, 32)
    pixels = model.preprocessing.pixels(Content(picture), "picture")
    assert torch.equal(pixels[0].permute(1, 2, 0), torch.from_numpy(np.array(picture)) / 255)


def test_the_only_state_dict_is_found_beside_a_training_scripts_notes(spec, trained):
    notes = {"arguments": argparse.Namespace(data=Path("data")), "torch": torch.__version__}
    torch.save({"best": trained.state_dict(), **notes}, "w.pt")
    assert torch.equal(replace(spec, weights="w.pt").load().module[0].weight, trained[0].weight)
    torch.save({"best": trained.state_dict(), "ema": trained.state_dict()}, "w.pt")
    with pytest.raises(km.InvalidInput, match="several state dicts, under 'best', 'ema'"):
        replace(spec, weights="w.pt").load()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_refused_checkpoint_says_what_it_holds(spec, trained):
    torch.save(trained, "whole.pt")
    torch.jit.script(trained).save("script.pt")
    for file, message in (
        ("whole.pt", r"holds a torch\.nn\S+Sequential"),
        ("script.pt", "Name it as MODEL"),
    ):
        with pytest.raises(km.InvalidInput, match=message):
            replace(spec, weights=file).load()
