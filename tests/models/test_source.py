import pickle

import pytest
import torch
from torch import nn

import knowmat as km
from knowmat.models.source import Source

META = torch.device("meta")


def test_a_module_is_copied_to_another_device_and_the_callers_stays():
    module = nn.Linear(2, 3).eval()
    source = Source.of(module, weights=None)
    assert source.load(torch.device("cpu")).module is module
    assert source.load(META).module.weight.is_meta
    assert not module.weight.is_meta


def test_a_function_stays_where_it_is_and_says_so(tmp_path):
    weight = torch.ones(2, 3)

    def function(x):
        return x @ weight

    assert len(km.compute(function, torch.ones(2, 2), tmp_path, device="cpu", progress=False)) == 2
    with pytest.warns(RuntimeWarning, match="cannot move a function's weights"):
        assert Source.of(function, weights=None).load(META).module is function


def test_a_named_model_travels_without_its_weights(tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef build(): return torch.nn.Linear(99, 99)")
    source = Source.of(f"{tmp_path / 'net.py'}:build", weights=None)
    fingerprint = source.load().fingerprint
    sent = pickle.dumps(source)
    assert len(sent) < 99 * 99
    assert pickle.loads(sent).load().fingerprint == fingerprint
