"""PyTorch's test helpers freeze `torch.backends`, so that its flags cannot be assigned."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import knowmat as km


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model_is_traced_with_the_flags_frozen(monkeypatch):
    monkeypatch.setitem(
        torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", False
    )
    assert torch.backends.flags_frozen()
    model, x = torch.jit.script(nn.Linear(3, 2)), torch.randn(1, 3)
    assert_close(km.matrix(model, x).dense()[:, :-1], model.weight * x)
    assert torch.backends.cudnn.enabled
