"""Checkpoints that hold more than one model's weights, or that do not say how to use them."""

import re
import shlex

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.swa_utils import AveragedModel

import knowmat as km
from knowmat.models import ModelSpec
from tests.support import randomised

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
NET = "import torch\ndef build(): return torch.nn.Sequential(torch.nn.Linear(3, 2))"
PLAIN, EMA = (randomised(nn.Sequential(nn.Linear(3, 2)), seed=seed) for seed in (1, 2))


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)


def under(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


def loads(weights, module):
    found = ModelSpec("net.py:build", weights).load().module
    return torch.equal(found[0].weight, module[0].weight)


def advice(message):
    return shlex.split(re.search(r"--weights (.*?)\.( If|$)", str(message))[1])[0]


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"state_dict": under("", PLAIN), "state_dict_ema": under("", EMA)},
        {"model": under("module.", PLAIN), "model_ema": AveragedModel(EMA).state_dict()},
        {"model": under("", PLAIN), "ema": {"module": under("", EMA), "updates": 7}},
        {
            "state_dict": under("", PLAIN),
            "callbacks": {"EMA{'a': 0.9, 'b': 1}": {"w": under("", EMA)}},
        },
        {"state_dict": under("model.", PLAIN) | under("ema.module.", EMA)},
        under("", PLAIN) | under("ema.", EMA),
        under("", PLAIN) | under("module.", EMA),
    ],
)
def test_averaged_weights_are_mentioned_and_can_be_chosen(checkpoint):
    torch.save(checkpoint, "w.pt")
    with pytest.warns(RuntimeWarning, match="are not") as said:
        assert loads("w.pt", PLAIN)
    assert loads(advice(said[0].message), EMA)


def test_an_optimisers_state_is_no_second_model():
    optimiser = torch.optim.Adam(PLAIN.parameters(), 0)
    PLAIN(torch.ones(3)).sum().backward()
    optimiser.step()
    notes = {"optimizer": optimiser.state_dict(), "opt": optimiser.state_dict(), "epoch": 3}
    torch.save({"model": under("", PLAIN), "best": {"top1": torch.tensor(0.9)}, **notes}, "w.pt")
    assert loads("w.pt", PLAIN)


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"params": under("", PLAIN), "params_ema": under("", EMA)},
        {"state_dict": under("student.", PLAIN) | under("teacher.", EMA)},
        under("", PLAIN) | under("aux.", EMA[0]) | {"0.scale": torch.ones(2)},
        {"model": under("net.", PLAIN) | under("net.aux.", EMA)},
    ],
)
def test_a_refusal_gives_a_choice_that_loads(checkpoint):
    torch.save(checkpoint, "w.pt")
    with pytest.raises(km.InvalidInput) as caught:
        loads("w.pt", PLAIN)
    assert loads(advice(caught.value), PLAIN)


@given(st.lists(st.tuples(st.sampled_from(["a", "ema", "model"]), st.booleans()), max_size=3))
def test_a_key_leads_through_dicts_and_prefixes_alike(steps):
    checkpoint, is_flat = under("one.", PLAIN) | under("two.", EMA), True
    for name, nests in reversed(steps):
        is_flat &= not nests
        flat = {f"{name}.{key}": value for key, value in checkpoint.items()}
        checkpoint = flat if is_flat else {name: checkpoint}
    torch.save(checkpoint, "w.pt")
    path = "".join(f"{name}." for name, _ in steps)
    assert loads(f"w.pt:{path}one", PLAIN)
    assert loads(f"w.pt:{path}two", EMA)


def test_a_wrong_key_is_refused_and_a_colon_may_be_part_of_a_name():
    torch.save({"model": under("", PLAIN), "model_ema": under("", EMA)}, "w.pt")
    with pytest.raises(km.InvalidInput, match=r"no weights under 'ema'.* 'model_ema'"):
        loads("w.pt:ema", EMA)
    with pytest.raises(km.InvalidInput, match="no 'aux' to leave out"):
        loads("w.pt:model,-aux", EMA)
    torch.save(under("", EMA), "w.pt:12")
    assert loads("w.pt:12", EMA)


def test_googlenet_is_told_whether_to_transform_its_input():
    own = torchvision.models.googlenet(num_classes=7, aux_logits=False, init_weights=False).eval()
    torch.save(own.state_dict(), "w.pt")
    with pytest.raises(km.InvalidInput, match="transform_input=False") as caught:
        ModelSpec("torchvision:googlenet", "w.pt").load()
    x = torch.randn(1, 3, 32, 32)
    advised = re.findall(r"name (\S+=(True|False))", str(caught.value))
    assert sorted(transforms for _, transforms in advised) == ["False", "True"]
    for name, transforms in advised:
        own.transform_input = transforms == "True"
        assert torch.equal(ModelSpec(name, "w.pt").load().module(x), own(x))
    with pytest.raises(km.InvalidInput, match="does not apply"):
        ModelSpec("torchvision:resnet18:transform_input=False", "w.pt").load()
