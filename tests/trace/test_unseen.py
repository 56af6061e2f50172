"""Branches that leave the recorder's sight, and zeros that need a word."""

import copy
import ctypes
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import knowmat as km
from tests.support import autograd_matrix, randomised


def address(tensor):
    """As a C++ extension finds it, with nothing to see from Python."""
    with torch._C.DisableTorchFunction():
        return tensor.data_ptr()


def kernel(source, out, pointer=address):
    ctypes.memmove(pointer(out), pointer(source), source.nbytes)
    return out


def staged(z):
    array = np.zeros(4, "float32")
    torch.from_numpy(array).copy_(z)
    return torch.tensor(np.tanh(array))


def staged_in_a_tensor(z):
    stage = torch.zeros(4)
    array = stage.numpy()
    stage.copy_(z)
    return torch.ones(4) * float(array.sum())


def beside_a_recorded_write(z):
    out = torch.zeros(8)
    out[:4] = z
    kernel(z.tanh(), out[4:])
    return out.view(2, 4).sum(0)


WORKSPACE, BIAS = torch.zeros(4), nn.Parameter(torch.ones(4))
HIDDEN = {
    "empty_like": lambda z: kernel(z.tanh(), torch.empty_like(z)),
    "data_ptr": lambda z: kernel(z.tanh(), torch.empty_like(z), torch.Tensor.data_ptr),
    "zeros": lambda z: kernel(z, torch.zeros(4)),
    "a copy of a weight": lambda z: kernel(z, BIAS.clone()),
    "then masked": lambda z: kernel(z, z.new_empty(4)) * (z > -9),
    "a kept buffer": lambda z: kernel(z.tanh(), WORKSPACE),
    "a kept buffer, by data_ptr": lambda z: kernel(z, WORKSPACE, torch.Tensor.data_ptr),
    "beside a recorded write": beside_a_recorded_write,
    "NumPy staging": staged,
    "staging in a tensor": staged_in_a_tensor,
    "format": lambda z: z * float(f"{z[0]}"),
    "repr": lambda z: torch.full((4,), float(repr(z[0])[7:12])),
}


@pytest.mark.parametrize("rule", ["chord", "tangent"])
@pytest.mark.parametrize("name", HIDDEN)
def test_a_branch_out_of_sight_is_refused(name, rule):
    def model(x):
        return x + HIDDEN[name](2 * x)

    x = torch.randn(4)
    model(x)  # Freed memory may now hold the right numbers already.
    with pytest.raises(km.UnsupportedOperation, match="register_rule") as refusal:
        km.matrix(model, x, rule=rule)
    assert name == "a kept buffer" or "test_unseen.py:" in str(refusal.value)


def test_a_kernel_on_weights_and_a_print_are_harmless(capsys):
    def model(x):
        print(f"{x.sum():.3f}", x.data_ptr())
        out = torch.empty(8)
        out[:4] = x * kernel(BIAS.detach(), torch.empty(4)) * 0.5
        return out[:4]

    x = torch.randn(4)
    assert_close(km.matrix(model, x).dense(), F.pad(torch.diag(x / 2), (0, 1)))


def test_a_clean_model_runs_once():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(2)
    model = randomised(nn.Sequential(*layers, nn.TransformerEncoderLayer(4, 2, 8), nn.LSTM(4, 3)))
    passes = []
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    with warnings.catch_warnings(action="error"):
        km.matrix(model, torch.randn(1, 3, 4, 4)).dense()
    assert passes == [1]


TABLE = torch.randn(5, 3)
DECISIONS = {
    "a cast": lambda x: F.embedding(x[:, 2].long(), TABLE),
    "rounded first": lambda x: TABLE[x.round().long()[:, 2]],
    "one-hot": lambda x: (x[:, 2:3] == torch.arange(5.0)).float() @ TABLE,
    "buckets": lambda x: TABLE[torch.bucketize(x[:, 2].contiguous(), torch.arange(4.0))],
}


@pytest.mark.parametrize("name", DECISIONS)
def test_a_category_in_a_float_column_is_named(name):
    def model(x):
        assert x.isfinite().all()
        return x[:, :1] * (x[:, :1] > 0) + x[:, 1:2] + DECISIONS[name](x)

    with pytest.warns(RuntimeWarning, match=r"output: 2\. .*integer input"):
        km.matrix(model, torch.tensor([[0.5, 1.5, 3.0]]))


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z.round()

    @staticmethod
    def backward(ctx, g):
        return g


@pytest.mark.parametrize(
    "step",
    [Rounding.apply, lambda z: z + (z.round() - z).detach(), lambda z: z.sign() - z.detach() + z],
)
def test_a_straight_through_step_keeps_its_zero_and_says_so(step):
    x = torch.tensor([1.2, -2.7])
    with pytest.warns(RuntimeWarning, match="straight-through"):
        M = km.matrix(lambda z: step(2 * z) + z, x, rule="tangent")
    assert_close(M.dense()[:, :-1], torch.diag(x))
    with warnings.catch_warnings(action="error"):
        km.matrix(lambda z: (2 * z).round() + z, x, rule="tangent").dense()


@pytest.mark.parametrize(
    "model",
    [lambda x: TABLE[(x @ TABLE.T).argmax()], lambda x: (x - 9).relu() + 1, lambda x: TABLE[0] * 2],
    ids=["decision", "all off", "constant"],
)
def test_a_model_with_no_path_left_warns_once(model):
    with pytest.warns(RuntimeWarning, match="No path is left") as said:
        assert not km.matrix(model, torch.randn(3)).dense()[:, :-1].any()
    assert len(said) == 1


def test_a_chunked_loss_is_autograds_or_is_refused():
    if not hasattr(nn, "LinearCrossEntropyOptions"):
        pytest.skip("this PyTorch has no chunked loss")
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=2, allow_retain_graph=True)

    def model(x):
        return F.linear_cross_entropy(x, TABLE, torch.tensor([2]), options=options)

    with pytest.raises(km.UnsupportedOperation, match="linear_cross_entropy"):
        km.matrix(model, torch.randn(1, 3), rule="tangent")


class MaxNorm(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.1)
        self.bias = nn.Parameter(self.bias / 2)
        self.calls = 1
        return super().forward(x)


@pytest.mark.parametrize("behind_a_lambda", [False, True])
def test_a_layer_that_rebinds_its_weights_is_left_as_found(behind_a_lambda):
    model, x = MaxNorm(4, 3), torch.randn(1, 4)
    before, bias = copy.deepcopy(model), model.bias
    M = km.matrix((lambda x: model(x)) if behind_a_lambda else model, x)
    assert model.bias is bias
    assert not hasattr(model, "calls")
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert_close(M.dense(), autograd_matrix(before, x))


def test_the_refusal_of_a_shared_cache_says_that_it_changed():
    cache = [torch.ones(3)]

    def model(x):
        cache[0] = torch.cat([cache[0], x])
        return cache[0].sum()[None]

    with pytest.raises(km.UnsupportedOperation, match="have changed that state"):
        km.matrix(model, torch.randn(2))


class Annotated(torch.Tensor):
    """Like MONAI's MetaTensor."""

    def new_empty(self, size, **options):
        return self.as_subclass(torch.Tensor).new_empty(size=size, **options).as_subclass(Annotated)


def test_a_tensor_subclass_is_taken_as_its_numbers(tmp_path):
    model = nn.Sequential(nn.Conv3d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2))
    plain = torch.randn(3, 1, 4, 4, 4)
    batch, expected = plain.as_subclass(Annotated), autograd_matrix(model, plain[2:])
    assert_close(km.matrix(model, batch[2:]).dense(), expected)
    assert_close(km.matrices(model, batch)[2], expected)
    store = km.compute(model, TensorDataset(batch), tmp_path, progress=False)
    assert_close(store["2"].dense(), expected)
