"""The public API on an accelerator, real or emulated. Each result should be the CPU's."""

import copy
import os

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import knowmat as km
from knowmat.contract import eliminate
from tests.devices import fake_device
from tests.support import randomised, relative

KIND = os.environ.get("KNOWMAT_TEST_DEVICE", "cuda")
DEVICE = torch.device(KIND, 0)
QUIET = {"progress": False}


def cnn(seed=0):
    layers = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return randomised(nn.Sequential(*layers, nn.Linear(54, 4)), (3, 8, 8), seed)


def moved(model):
    return copy.deepcopy(model).to(DEVICE)


def assert_as_on_the_cpu(call, model, *inputs):
    expected, found = call(model, *inputs), call(moved(model), *(x.to(DEVICE) for x in inputs))
    assert relative(torch.as_tensor(found).cpu(), expected) < 1e-4


def whole(model, x, **options):
    return km.matrix(model, x, **options).dense()


CALLS = {
    "dense": whole,
    "tangent": lambda m, x: whole(m, x, rule="tangent"),
    "top rows": lambda m, x: km.matrix(m, x).rows("top2"),
    "grouped": lambda m, x: km.matrix(m, x).grouped("patch", patch=4),
    "products": lambda m, x: torch.ones(4) @ km.matrix(m, x),
    "svd": lambda m, x: km.matrix(m, x).svd(2)[1],
    "matrices": lambda m, x: km.matrices(m, torch.cat([x, -x, x * x]), "top2"),
    "features": km.features,
    "prepared": lambda m, x: whole(km.prepare(m, -x), x),
    "prepared, inside": lambda m, x: km.matrix(km.prepare(m, -x), x).heatmap(),
    "prepared, from a baseline": lambda m, x: whole(km.prepare(m, -x), x, baseline=x * x),
    "through": lambda m, x: km.matrix(m, x).through("2")["2"],
    "biases": lambda m, x: km.matrix(m, x).biases()["1"],
    "between": lambda m, x: km.matrix(m, x).between("2", "5").dense(),
    "heatmap": lambda m, x: km.matrix(m, x).heatmap(),
    "background": lambda m, x: whole(m, x, baseline=torch.cat([-x, x * x]).cpu()),
    "from a blurred copy": lambda m, x: km.matrix(m, x, baseline="blur").heatmap(),
    "decisions": lambda m, x: whole(lambda z: m(z * (z > 0)).sort().values, x, baseline=-x),
    "patching": lambda m, x: km.patching(m, x, -x, "2")["2"],
    "faithfulness": lambda m, x: km.faithfulness(m, x, x[0, 0], 1).deletion,
    "attribution": lambda m, x: km.Attribution(m).attribute(torch.cat([x, -x]), [0, 1]),
    "explain": lambda m, x: torch.tensor(km.explain(m, x).to_dict()["inputs"][0]["values"]),
    "table": lambda m, x: km.matrix(m, x).to_pandas().to_numpy().copy(),
    "displacement": lambda m, x: km.displacement(km.matrix(m, x), km.matrix(m, -x)).d_matrix,
    "hamming": lambda m, x: float(km.hamming(m, x, -x)),
    "penalty": lambda m, x: km.penalty(m, torch.cat([x, -x])),
    "to the cpu": lambda m, x: whole(lambda x: m(x).cpu(), x),
    "from the cpu": lambda m, x: whole(lambda z: m(z.to(x.device)), x.cpu()),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call(name):
    assert_as_on_the_cpu(CALLS[name], cnn(), torch.randn(1, 3, 8, 8))


@pytest.mark.parametrize("rule", ["chord", "tangent"])
def test_a_model_that_is_spread_over_two_devices(rule):
    layers = [nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 3)]
    model, x = randomised(nn.Sequential(*layers)), torch.randn(1, 4)
    first, last = moved(model[:1]), moved(model[4:])
    found = whole(lambda x: last(model[1:4](first(x).cpu()).to(DEVICE)), x.to(DEVICE), rule=rule)
    assert relative(found.cpu(), whole(model, x, rule=rule)) < 1e-5


@pytest.mark.parametrize("options", [{}, {"rule": "tangent"}, {"rule": "hybrid"}, {"baseline": 0}])
def test_a_transformer(options):
    model = randomised(timm.create_model("test_vit", img_size=32, depth=2, num_classes=3))
    x = torch.randn(1, 3, 32, 32)
    assert_as_on_the_cpu(lambda m, x: whole(m, x, **options), model, x)
    assert_as_on_the_cpu(lambda m, x: km.matrix(m, x, **options).heatmap(), model, x)


def test_a_circuit_and_an_intervention():
    def found(model, x):
        C = km.circuit(
            model,
            x,
            x.flip(3),
            nodes=["blocks.*.attn[*]", "blocks.0.mlp.act[*]"],
            most_units=3,
            **QUIET,
        )
        edited = km.intervene(model, "blocks.0.attn[1]", "blocks.1.mlp.act[2]", source=x)
        numbers = [
            *C.largest(9)["effect"],
            C.faithfulness(C.edges.sort_values(["sender", "receiver", "port"])[::2]),
        ]
        return torch.cat([torch.tensor(numbers).float(), edited(x).flatten().detach().cpu()])

    model = randomised(timm.create_model("test_vit", img_size=32, depth=2, num_classes=3))
    assert_as_on_the_cpu(found, model, torch.randn(2, 3, 32, 32))


def test_token_ids():
    model = randomised(nn.Sequential(nn.Embedding(9, 4), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2)))
    assert_as_on_the_cpu(whole, model, torch.tensor([[1, 8, 1]]))
    assert_as_on_the_cpu(lambda m, x: whole(m, x, baseline=0), model, torch.tensor([[1, 8, 1]]))


@pytest.mark.parametrize("name", ["test_convnext", "test_resnet"])
def test_many_rows_with_regions_multiplied_out_and_dead_channels_dropped(name, monkeypatch):
    model = randomised(timm.create_model(name, num_classes=70), (3, 32, 32))
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm2d)):
        norm.bias.data[::2] = -50
    x = torch.randn(1, 3, 32, 32)
    expected = whole(model, x)
    monkeypatch.setattr(eliminate, "LEAST_WORK", 0)
    assert relative(whole(moved(model), x.to(DEVICE)).cpu(), expected) < 1e-4


class Recurrent(nn.Module):
    def __init__(self, packed=False, **options):
        super().__init__()
        self.lstm, self.packed = nn.LSTM(3, 4, 2, batch_first=True, **options), packed

    def forward(self, x):
        if not self.packed:
            out, (hidden, cell) = self.lstm(x)
            return torch.cat([out[:, -1], hidden[0], cell[-1]], 1)
        packed = pack_padded_sequence(x, torch.tensor([4]), True, enforce_sorted=False)
        return pad_packed_sequence(self.lstm(packed)[0], True)[0].sum(1)


@pytest.mark.parametrize(
    "options", [{}, {"bidirectional": True}, {"bias": False}, {"packed": True}]
)
def test_an_lstm(options):
    assert_as_on_the_cpu(whole, Recurrent(**options).eval(), torch.randn(1, 5, 3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["scripted", "exported"])
def test_an_lstm_with_no_python(form, tmp_path):
    model, x = Recurrent().eval(), torch.randn(1, 5, 3)
    path = tmp_path / "model.pt2"
    if form == "scripted":
        with torch.backends.cudnn.flags(enabled=False):  # The emulator has no cuDNN.
            scripted = torch.jit.trace(moved(model), x.to(DEVICE))
        found = whole(scripted, x.to(DEVICE)).cpu()
    else:
        torch.export.save(torch.export.export(model, (x,)), path)
        store = km.compute(path, x, tmp_path / "out", layout="raw", device=KIND, **QUIET)
        found = store["0"].dense()
    assert relative(found, whole(model, x)) < 1e-5


def test_a_store_from_a_function_and_a_tensor_on_the_device(tmp_path):
    model, batch = cnn(), torch.rand(3, 3, 8, 8)
    there = moved(model)
    store = km.compute(lambda x: there(x), batch.to(DEVICE), tmp_path, inside=True, **QUIET)
    assert relative(store["2"].dense(), whole(model, batch[2:])) < 1e-5
    assert (
        len(km.compute(lambda x: there(x), batch.to(DEVICE), tmp_path, inside=True, **QUIET)) == 3
    )


def test_the_studies(tmp_path):
    batch, options = torch.rand(12, 3, 8, 8), {"device": KIND, **QUIET}
    for study, given, own in (
        (km.studies.architectures, {"a": cnn(), "b": cnn(1)}, {}),
        (km.studies.invariance, cnn(), {"float64": True}),
    ):
        there = study(given, batch, out=tmp_path / study.__name__, **own, **options)
        here = study(given, batch, out=tmp_path / "cpu" / study.__name__, **own, **QUIET)
        assert len(there.samples) == len(here.samples) > 0
        for key, value in here.samples[0].items():
            if isinstance(value, float):
                assert there.samples[0][key] == pytest.approx(value, rel=1e-3, abs=1e-6), key


def test_the_audit():
    assert km.audit(moved(cnn()), torch.randn(1, 3, 8, 8).to(DEVICE)).passed


def test_a_forward_that_sets_cudnn_flags():
    def with_flags(model, x):
        def flagged(x):
            with torch.backends.cudnn.flags(enabled=False):
                assert torch.backends.cuda.matmul.allow_tf32 in (True, False)
                return model(x)

        return whole(flagged, x)

    before = torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.allow_tf32
    assert_as_on_the_cpu(with_flags, cnn(), torch.randn(1, 3, 8, 8))
    assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.allow_tf32) == before


@pytest.mark.skipif("KNOWMAT_TEST_DEVICE" not in os.environ, reason="only the emulator counts")
def test_rows_wait_for_the_device_only_a_few_times():
    model = moved(randomised(torchvision.models.resnet18(), (3, 32, 32)))
    M = km.matrix(model, torch.randn(1, 3, 32, 32).to(DEVICE))
    for rows in ([3], range(5), range(40)):
        before = fake_device.syncs()
        M.rows(rows)
        assert fake_device.syncs() - before <= 10
