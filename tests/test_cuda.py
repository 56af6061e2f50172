import pytest
import torch

import knowmat as km
from tests.support import randomised, relative
from tests.test_architectures import PIECEWISE_LINEAR, SMOOTH

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize(
    "name", ["resnet18", "densenet121", "unet", "convnext", "vit", "llama", "lstm"]
)
def test_cuda_equals_the_cpu(name):
    make, shape = (PIECEWISE_LINEAR | SMOOTH)[name]
    model, x = randomised(make(), shape).double(), torch.randn(2, *shape, dtype=torch.float64)
    expected = km.matrices(model, x, [1, 8])
    actual = km.matrices(model.cuda(), x.cuda(), [1, 8])
    assert actual.is_cuda
    assert relative(actual.cpu(), expected) < (1e-6 if name == "llama" else 1e-10)


@pytest.mark.parametrize("name", ["resnet18", "vit", "lstm"])
def test_tf32_is_off_during_the_call_and_as_found_after_it(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    make, shape = (PIECEWISE_LINEAR | SMOOTH)[name]
    M = km.matrix(randomised(make(), shape).cuda(), torch.randn(1, *shape).cuda())
    assert M.dense().is_cuda
    assert M.residual < 3e-5
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_attention(dtype):
    make, shape = SMOOTH["vit"]
    M = km.matrix(randomised(make()).to("cuda", dtype), torch.randn(1, *shape).to("cuda", dtype))
    assert M.rows([3]).dtype == torch.float32
    assert M.residual < 16 * torch.finfo(dtype).eps


def test_changed_weights_are_noticed():
    model = torch.nn.Linear(300, 200).cuda()
    M = km.matrix(model, torch.randn(300).cuda())
    model.weight.data.copy_(model.weight.data.flip(0))
    with pytest.raises(km.InvalidInput, match="weights have changed"):
        M.dense()


def test_the_live_back_end_is_refused_in_float64():
    with pytest.raises(km.InvalidInput, match="float32"):
        km.matrix(torch.relu, torch.randn(3).double().cuda(), backend="live")
