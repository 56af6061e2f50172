import copy
import types

import pytest
import torch
from torch import nn
from transformers.modeling_outputs import ImageClassifierOutput

import knowmat as km
from tests.support import autograd_matrix, randomised, relative
from tests.trace.cases import CASES, build


@pytest.mark.parametrize("name", CASES)
def test_both_rules_equal_autograd(name):
    model, x = build(name, torch.float64)
    expected = autograd_matrix(model, x)
    assert expected[:, :-1].norm() > 0.1
    for rule in ("chord", "tangent"):
        M = km.matrix(model, x, rule=rule)
        assert relative(M.dense(), expected) < 1e-12
        assert M.is_germ


@pytest.mark.parametrize("name", CASES)
def test_live_equals_dense(name):
    model, x = build(name, torch.float32)
    live, dense = (km.matrix(model, x, backend=b).effective() for b in ("live", "dense"))
    assert relative(live, dense) < 1e-5


@pytest.fixture
def net():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(), nn.MaxPool2d(2)
    model = randomised(nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3)), (2, 6, 6)).double()
    x = torch.randn(1, 2, 6, 6, dtype=torch.float64)
    return model, x, autograd_matrix(model, x)


def without_gradients(model):
    def forward(x):
        with torch.no_grad():
            h = model[:3](x)
        return model[3:](h.detach().data)

    return forward


def inferring(model):
    return torch.inference_mode()(lambda x: model(x))


def printing(model):
    def forward(x):
        assert "tensor" in f"{x} {x.mean():.2f} {x.argmax().item()} {(x > 0).tolist()}"
        return model(copy.deepcopy(x))

    return forward


WRAPPERS = {
    "tuple": lambda m: lambda x: (m(x), None),
    "list": lambda m: lambda x: [m(x), x],
    "dict": lambda m: lambda x: {"hidden": x, "logits": m(x)},
    "object": lambda m: lambda x: types.SimpleNamespace(logits=m(x)),
    "ModelOutput": lambda m: lambda x: ImageClassifierOutput(logits=m(x)),
    "DataParallel": lambda m: nn.DataParallel(m) if not torch.cuda.is_available() else m,
    "no_grad and detach inside": without_gradients,
    "inference_mode inside": inferring,
    "printing and copying": printing,
    "channels last": lambda m: copy.deepcopy(m).to(memory_format=torch.channels_last),
    "scripted": torch.jit.script,
    "traced": lambda m: torch.jit.trace(m, torch.zeros(1, 2, 6, 6).double()),
    "exported": lambda m: torch.export.export(m, (torch.zeros(1, 2, 6, 6).double(),)).module(),
    "compiled": torch.compile,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_models(net, wrapper):
    model, x, expected = net
    assert relative(km.matrix(WRAPPERS[wrapper](model), x).dense(), expected) < 1e-12


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_callers_mode_does_not_matter(net, mode):
    model, x, expected = net
    with mode():
        model, x = copy.deepcopy(model), x.clone()
        M = km.matrix(model, x)
        inside = M.dense()
        assert relative(km.matrices(model, torch.cat([x, x]))[1], expected) < 1e-12
    assert relative(inside, expected) < 1e-12
    assert relative(M.dense(), expected) < 1e-12
    assert not inside.requires_grad


def test_without_biases_the_last_column_is_zero():
    model = nn.Sequential(nn.Linear(5, 8, bias=False), nn.ReLU(), nn.Linear(8, 3, bias=False))
    dense = km.matrix(model, torch.randn(5)).dense()
    assert dense.shape == (3, 6)
    assert dense[:, :-1].any()
    assert not dense[:, -1].any()


def test_an_output_that_ignores_the_input_is_all_bias():
    dense = km.matrix(lambda x: torch.ones_like(x)[:2] * 3, torch.randn(4)).dense()
    assert dense.tolist() == [[0, 0, 0, 0, 3]] * 2


def test_the_three_routes_agree():
    sizes = (6, 9, 7, 4)
    layers = [nn.Linear(a, b).double() for a, b in zip(sizes, sizes[1:], strict=False)]  # noqa: RUF007
    model = randomised(nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2]))
    x = torch.randn(6, dtype=torch.float64)
    masks = [model[:1](x) > 0, model[:3](x) > 0, torch.ones(4, dtype=torch.bool)]

    product = torch.cat([torch.diag(x), torch.zeros(6, 1)], 1)
    for layer, mask in zip(layers, masks, strict=True):
        product = layer.weight @ product
        product[:, -1] += layer.bias
        product = mask[:, None] * product

    def frozen(z):
        for layer, mask in zip(layers, masks, strict=True):
            z = layer(z) * mask
        return z

    at_zero = frozen(torch.zeros_like(x))
    probes = torch.cat([frozen(torch.diag(x)) - at_zero, at_zero[None]]).T
    jacobian = torch.func.jacrev(model)(x)
    autograd = torch.cat([jacobian * x, (model(x) - jacobian @ x)[:, None]], 1)
    for route in (product, probes, autograd):
        assert relative(km.matrix(model, x).dense(), route.detach()) < 1e-12
