"""Checkpoints, TorchScript and ONNX files as training code saves them."""

import pickle
import re
import zipfile
from pathlib import PurePosixPath

import pytest
import timm
import torch
from PIL import Image
from torch import nn

import knowmat as km
from knowmat.core.sample import Content
from knowmat.models import ModelSpec, as_model
from tests.stores import model_and_images
from tests.support import autograd_matrix, randomised, relative

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture
def trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_and_images(tmp_path, 2)
    return randomised(nn.Sequential(*as_model("net.py:build").module)).eval()


def under(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


def loaded(checkpoint=None):
    if checkpoint is not None:
        torch.save(checkpoint, "w.ckpt")
    return ModelSpec("net.py:build", weights="w.ckpt").load().module


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("prefix", ["", "model.", "backbone.", "model._orig_mod.", "a.b."])
@pytest.mark.parametrize("extra", ["criterion.weight", "loss_fn.pos_weight"])
def test_a_lightning_checkpoint_loads_without_its_loss(trained, prefix, extra):
    module = loaded({"state_dict": under(prefix, trained) | {extra: torch.ones(6)}})
    assert torch.equal(module[0].weight, trained[0].weight)


def test_other_weights_beside_the_models_are_never_dropped_in_silence(trained):
    other = randomised(as_model("net.py:build").module, seed=5)
    with pytest.warns(RuntimeWarning, match=r"under 'model\.' .* 4 others .* ema\.0\.weight"):
        module = loaded(under("ema.", other) | under("model.", trained))
    assert torch.equal(module[0].weight, trained[0].weight)
    with pytest.raises(km.InvalidInput, match=r"several such models, under 'teacher\.', 'student"):
        loaded(under("teacher.", other) | under("student.", trained))
    with pytest.raises(km.InvalidInput, match="1 not in the model"):
        loaded(under("model.", trained) | {"model.5.weight": torch.ones(6)})


@pytest.mark.parametrize("module", [b"pathlib", b"pathlib._local"])
@pytest.mark.parametrize("name", [b"WindowsPath", b"PosixPath", b"PureWindowsPath"])
def test_a_path_from_another_system_or_python_loads(trained, module, name):
    torch.save({"state_dict": trained.state_dict(), "data": PurePosixPath("data")}, "here.ckpt")
    with zipfile.ZipFile("here.ckpt") as here, zipfile.ZipFile("w.ckpt", "w") as there:
        for member in here.namelist():
            data = here.read(member)
            if member.endswith("data.pkl"):
                spelling = pickle.GLOBAL + module + b"\n" + name
                data, count = re.subn(rb"cpathlib[\w.]*\nPurePosixPath", spelling, data)
                assert count == 1
            there.writestr(member, data)
    assert torch.equal(loaded()[0].weight, trained[0].weight)


@pytest.mark.parametrize("how", ["script", "trace", "freeze"])
def test_a_torchscript_file_is_a_model(trained, how):
    x = torch.rand(2, 3, 8, 8)
    program = torch.jit.trace(trained, x) if how == "trace" else torch.jit.script(trained)
    (torch.jit.freeze(program) if how == "freeze" else program).save("model.pt")
    km.compute("model.pt", x[:1].double(), "out")
    assert (
        relative(
            km.compute("model.pt", x.double(), "out")["1"].dense(),
            autograd_matrix(trained, x[1:], range(6)),
        )
        < 1e-5
    )
    other = torch.jit.script(randomised(trained, seed=3).eval())
    (torch.jit.freeze(other) if how == "freeze" else other).save("model.pt")
    with pytest.raises(km.StoreError, match="weights"):
        km.compute("model.pt", x.double(), "out")


def test_a_checkpoint_as_model_is_sent_to_weights(trained):
    torch.save(trained.state_dict(), "w.pt")
    with pytest.raises(km.InvalidInput, match=r"not a TorchScript file.* --weights"):
        as_model("w.pt")


def test_an_onnx_file_is_refused_with_a_way_in_that_works(trained, tmp_path):
    pytest.importorskip("onnx2torch")
    x = torch.rand(1, 3, 8, 8)
    torch.onnx.export(trained, (x,), "model.onnx", dynamo=False, opset_version=17)
    with pytest.raises(km.InvalidInput, match="is an ONNX model") as caught:
        as_model("model.onnx")
    call = re.search(r"return (onnx2torch\S+)", str(caught.value))[1]
    (tmp_path / "net.py").write_text(f"import onnx2torch\ndef build():\n    return {call}")
    M = km.compute("net.py:build", x, "out")["0"]
    assert relative(M.dense(), autograd_matrix(trained, x, range(6))) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_module_with_only_buffers_gets_rows_in_their_dtype(tmp_path, dtype):
    class Fixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.tensor(3))
            self.register_buffer("weight", torch.tensor([[2], [-3]], dtype=dtype))

        def forward(self, x):
            return x @ self.weight

    (tmp_path / "t.csv").write_text("a,b\n1,2\n")
    dense = km.compute(Fixed(), tmp_path / "t.csv", tmp_path / "out")["t.csv[0]"].dense()
    assert (dense.tolist(), dense.dtype) == ([[2, -6, 0]], dtype)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_a_crop_larger_than_the_picture_is_padded_as_timm_pads_it(monkeypatch, mode):
    volo = timm.get_pretrained_cfg("volo_d4_448").to_dict() | {"crop_mode": mode}
    assert volo["crop_pct"] > 1
    stand_in = timm.create_model("test_resnet")
    stand_in.pretrained_cfg = volo
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: stand_in)
    ours = as_model("timm:volo_d4_448").preprocessing
    picture = Image.radial_gradient("L").convert("RGB").resize((301, 400))
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(stand_in))
    assert relative(ours.normalise(ours.pixels(Content(picture)))[0], theirs(picture)) < 1e-6
