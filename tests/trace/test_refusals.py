import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.dlpack import from_dlpack, to_dlpack

import knowmat as km
from tests.support import autograd_matrix, relative


def in_a_thread(z):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.tanh, z).result()


def swallowing(z):
    try:
        return torch.from_numpy(z.numpy())
    except Exception:
        return torch.zeros(3)


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return torch.from_numpy(np.tanh(z.detach().numpy()))


ESCAPES = {
    "numpy": lambda z: torch.from_numpy(z.detach().numpy() * 2),
    "asarray": lambda z: torch.tensor(np.asarray(z)),
    "ufunc": lambda z: torch.as_tensor(np.exp(z)),
    "tolist": lambda z: torch.tensor(z.tolist()),
    "list of tensors": lambda z: torch.tensor([z[0], z[1], z[2]]),
    "new_tensor": lambda z: z.new_tensor([[z[0]]]),
    "legacy constructor": lambda z: torch.FloatTensor([z[0], z[1], z[2]]),
    "item": lambda z: z * z.max().item(),
    "float": lambda z: z + float(z[0]),
    "tensor as a scalar argument": lambda z: torch.full((3,), z[0]),
    "dlpack": lambda z: torch.from_dlpack(z * 2),
    "dlpack capsule": lambda z: from_dlpack(to_dlpack(z * 2)),
    "bits": lambda z: (z.view(torch.int32) & -2).view(torch.float32),
    "thread": in_a_thread,
    "caught by the model": swallowing,
    "autograd function": ThroughNumpy.apply,
}


@pytest.mark.parametrize("name", ESCAPES)
@pytest.mark.parametrize("whole", [True, False], ids=["input", "branch"])
def test_escapes_never_land_in_the_bias_column(name, whole):
    escape = ESCAPES[name]
    with pytest.raises(km.UnsupportedOperation):
        km.matrix(escape if whole else lambda z: z + escape(z), torch.randn(3))


def test_constants_and_decisions_may_leave():
    weight = torch.tensor([1.0, 2.0, 3.0])

    def model(z):
        order = torch.tensor(z.argsort().tolist())
        table = in_a_thread(weight) * torch.from_numpy(weight.numpy() * weight.sum().item())
        return z[order] * table * (2 if z.sum() > 0 else 3)

    x = torch.randn(3)
    assert relative(km.matrix(model, x).dense(), autograd_matrix(model, x)) < 1e-6


class Odd(nn.Module):
    def forward(self, z):
        return torch.unique(z)


def test_an_operation_with_no_rule_is_refused_by_name_and_place():
    model, x = (
        nn.Sequential(nn.Linear(3, 3), nn.Sequential(Odd())).double(),
        torch.randn(3).double(),
    )
    with pytest.raises(km.UnsupportedOperation, match=r"`_unique2` in module '1.0'.*register_rule"):
        km.matrix(model, x)


def network():
    norms = nn.BatchNorm1d(4), nn.InstanceNorm1d(1, track_running_stats=True)
    layers = nn.Linear(3, 4), norms[0], nn.Dropout(), nn.Unflatten(1, (1, 4)), norms[1]
    return nn.Sequential(*layers, nn.RReLU(), nn.Flatten(), nn.Linear(4, 2)).eval()


@contextlib.contextmanager
def left_as_found(model, x):
    def state():
        tensors = [*model.state_dict().values(), x, torch.get_rng_state()]
        tensors += [p.grad for p in model.parameters() if p.grad is not None]
        flags = [m.training for m in model.modules()], [p.requires_grad for p in model.parameters()]
        settings = torch.get_num_threads(), torch.is_grad_enabled(), x.requires_grad, x.grad
        precision = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
        return [t.tolist() for t in tensors], flags, settings, precision

    before = state()
    yield
    assert state() == before


@pytest.mark.parametrize("layer", [1, 2, 4, 5])
@pytest.mark.parametrize("call", [km.matrix, km.matrices, km.features])
def test_training_mode(layer, call):
    model, x = network(), torch.randn(1, 3)
    model[layer].train()
    with (
        left_as_found(model, x),
        pytest.raises(km.TrainingMode, match=rf"'{layer}'.*model.eval\(\)"),
    ):
        call(model, x)


def test_attention_dropout_is_training():
    with pytest.raises(km.TrainingMode):
        km.matrix(
            lambda z: F.scaled_dot_product_attention(z, z, z, dropout_p=0.1),
            torch.randn(1, 2, 3, 4),
        )


class Counting(nn.Module):
    def __init__(self, fail):
        super().__init__()
        self.inner, self.fail = network(), fail
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("last", torch.zeros(()))

    def forward(self, z):
        self.calls += 1
        self.last = self.last + z.sum()
        self.cache = z
        y = self.inner(z.relu_()) * self.calls
        if self.fail:
            raise KeyError("the model's own")
        return y


@pytest.mark.parametrize("fail", [False, True])
@pytest.mark.parametrize("backend", ["dense", "live"])
def test_everything_is_left_as_found(fail, backend):
    model, x = Counting(fail), torch.randn(1, 3).requires_grad_()
    model.inner(x.detach()).sum().backward()
    model.inner[0].bias.requires_grad_(False)
    with left_as_found(model, x), pytest.raises(KeyError) if fail else contextlib.nullcontext():
        dense = km.matrix(model, x, backend=backend).dense()
        assert relative(dense.sum(1), model.inner(x.relu()).detach()[0]) < 1e-5
    assert not hasattr(model, "cache")


def test_a_lazy_layer_is_left_lazy():
    model = nn.LazyLinear(3)
    with pytest.raises(km.InvalidInput, match="Run it once"):
        km.matrix(model, torch.randn(4))
    assert model.has_uninitialized_params()


def test_reduced_matmul_precision_is_set_aside_and_put_back():
    model, x = nn.Linear(256, 256), torch.randn(1, 8, 256)
    expected = km.matrix(model, x, classes=range(64)).dense()
    torch.set_float32_matmul_precision("medium")
    try:
        with left_as_found(model, x):
            assert torch.equal(km.matrix(model, x, classes=range(64)).dense(), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("x", "fix"),
    [
        (torch.tensor([[0.0, torch.nan, 1]]), r"NaN or infinity, first at index \(0, 1\)"),
        (torch.tensor([[0.0, -torch.inf, 1]]), "nan_to_num"),
        (torch.ones(1, 3, dtype=torch.long), r"embedding.*x\.float\(\)"),
        (torch.randn(8, 3), "batch of 8.*knowmat.matrices"),
        (np.zeros((1, 3)), "as_tensor"),
        (torch.zeros(1, 0), "batch of one"),
        (torch.randn(1, 3).double(), r"x.to\('cpu', torch.float32\)"),
    ],
)
def test_bad_inputs(x, fix):
    with pytest.raises(km.InvalidInput, match=fix):
        km.matrix(network(), x)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["0.weight", "0.bias", "2.weight", "2.bias"])
def test_bad_weights(bad, name):
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
    model.get_parameter(name).data.view(-1)[0] = bad
    with pytest.raises(km.InvalidInput, match="NaN or infinity"):
        km.matrix(model, torch.ones(1, 3)).dense()


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"classes": 1}, r"ambiguous.*\[1\].*'top1'"),
        ({"classes": torch.tensor(1)}, "ambiguous"),
        ({"classes": []}, "empty"),
        ({"classes": [2]}, "0 to 1"),
        ({"classes": [-1]}, "0 to 1"),
        ({"classes": [0.5]}, "output indices"),
        ({"classes": [True, False]}, "output indices"),
        ({"classes": "best"}, "output indices"),
        ({"rule": "sekant"}, "'chord', 'tangent' or 'hybrid'"),
        ({"backend": "gpu"}, "'dense', 'live' or 'few_rows'"),
        ({"max_memory": "2GB"}, "number of bytes"),
    ],
)
def test_bad_options(options, fix):
    with pytest.raises(km.InvalidInput, match=fix):
        km.matrix(network(), torch.randn(1, 3), **options)


@pytest.mark.parametrize("model", [lambda z: {"out": z}, lambda z: z.argmax(), lambda z: None, {}])
def test_bad_models(model):
    with pytest.raises(km.InvalidInput):
        km.matrix(model, torch.randn(3))


def test_results_past_memory_are_refused_with_the_ways_out():
    head = nn.Linear(4, 50_000)
    M = km.matrix(lambda z: head(z.view(-1, 4).mean(0)), torch.randn(4_000_000))
    with pytest.raises(km.TooLarge, match=r"50,000 × 4,000,001 needs 800 GB.*classes="):
        M.dense()
    assert M.rows([7]).shape == (1, 4_000_001)
    with pytest.raises(km.TooLarge, match="max_memory"):
        km.matrix(head, torch.randn(4), max_memory=1000)


def step(model):
    model(torch.ones(1, 3)).sum().backward()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


CHANGES = {
    "data write": lambda m: m[0].weight.data.mul_(2),
    "rows swapped": lambda m: m[-1].weight.data.copy_(m[-1].weight.data.flip(0)),
    "numpy write": lambda m: m[0].bias.detach().numpy().fill(1),
    "statistics": lambda m: m[1].running_var.add_(1),
    "fused optimiser": step,
    "rebound": lambda m: setattr(m[0].weight, "data", m[0].weight.data * 2),
    "converted": lambda m: m.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_matrix_never_mixes_old_and_new_weights(change):
    model, x = network(), torch.randn(1, 3)
    old = km.matrix(copy.deepcopy(model), x).dense()
    M = km.matrix(model, x)
    CHANGES[change](model)
    x.zero_()
    if change in ("rebound", "converted"):
        assert torch.equal(M.dense(), old)
        return
    for use in (M.dense, lambda: M @ torch.ones(4), lambda: torch.ones(2) @ M):
        with pytest.raises(km.InvalidInput, match="weights have changed"):
            use()
