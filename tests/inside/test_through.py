import threading
import warnings

import pytest
import torch
from captum.attr import LayerGradientXActivation
from torch import nn
from torch.testing import assert_close

import knowmat as km
from knowmat.quiver import Quiver
from tests.inside.models import CASES, Transformer, by_autograd, case
from tests.support import randomised

RULES = ("chord", "tangent", "hybrid")
EXACT = {"rtol": 1e-10, "atol": 1e-12}


def total(contributions):
    return contributions.flatten(1).sum(1)


@pytest.mark.parametrize("name", CASES)
def test_every_layer_equals_autograd_under_tangent(name):
    model, x = case(name)
    expected = by_autograd(model, x)
    M = km.matrix(lambda x: model(x), x, rule="tangent")
    assert list(M.layers) == list(expected)
    for layer, found in M.through(*M.layers).items():
        value, gradient = expected[layer]
        assert_close(found, value * gradient, **EXACT, msg=layer)


@pytest.mark.parametrize("layer", ["h.0", "h.1.mlp.1", "h.0.attn.k", "h.1.norm", "h.0.mlp:input"])
def test_layers_equal_captum(layer):
    model, x = case("transformer")
    name, _, side = layer.partition(":")
    captum = LayerGradientXActivation(model, model.get_submodule(name))
    expected = [captum.attribute(x, target=c, attribute_to_layer_input=bool(side)) for c in (3, 1)]
    found = km.matrix(model, x, [3, 1], "tangent").through(layer)[layer]
    assert_close(found, torch.stack(expected), **EXACT)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("name", "blocks"), [("residual", "blocks"), ("transformer", "h")])
def test_a_cut_and_the_later_biases_sum_to_the_logit(name, blocks, rule):
    model, x = case(name)
    M = km.matrix(model, x, rule=rule)
    biases, cut = M.biases(), M.through(f"{blocks}.0")[f"{blocks}.0"]
    later = [
        share for key, share in biases.items() if key.startswith((f"{blocks}.1", "fc", "head"))
    ]
    assert_close(total(cut) + sum(later), model(x)[0], **EXACT)
    assert_close(sum(biases.values()), M.bias, **EXACT)
    assert M.residual < 1e-12


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("rule", RULES)
def test_located_biases_add_up_to_the_plain_ones(name, rule):
    M = km.matrix(*case(name), rule=rule)
    assert_close({key: total(units) for key, units in M.biases(True).items()}, M.biases(), **EXACT)


def test_biases_are_the_gradient_times_each_layers_own():
    model, x = case("residual")
    M, expected = km.matrix(model, x), by_autograd(model, x)
    located = M.biases(located=True)
    for name in ("stem.0", "blocks.1.conv2"):
        bias = model.get_submodule(name).bias[:, None, None]
        assert_close(located[name], expected[name][1] * bias, **EXACT)
    assert_close(M.biases()["fc"], model.fc.bias, **EXACT)


def test_an_input_is_read_before_an_in_place_layer_overwrites_it():
    model = randomised(nn.Sequential(nn.Linear(3, 9), nn.SiLU(inplace=True), nn.Linear(9, 2)))
    found = km.matrix(model, torch.randn(3), rule="tangent").through("0", "1:input", "1", ":input")
    assert found["0"].equal(found["1:input"]) and not found["0"].allclose(found["1"])
    assert found[":input"].shape == (2, 3)


def test_what_the_rule_freezes_contributes_nothing():
    model, x = case("transformer")
    for rule, followed in (("chord", False), ("hybrid", True)):
        found = km.matrix(model, x, rule=rule).through("h.*.attn.q", "h.*.attn.k")
        assert [bool(units.any()) for units in found.values()] == [followed] * 4


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("spelling", ["fused", "plain", "transposed", "exp"])
def test_heads_are_the_slices_of_what_enters_the_output_projection(spelling, rule):
    model, x = randomised(Transformer(spelling)).double(), torch.randn(1, 7, 6).double()
    M = km.matrix(model, x, rule=rule)
    heads = M.heads()
    assert list(heads) == ["h.0.attn", "h.1.attn"]
    for name, found in heads.items():
        units = M.through(f"{name}.out:input")[f"{name}.out:input"]
        assert_close(found, units.view(5, 7, 3, 2).sum(-1).mT, **EXACT)
        assert found.abs().max() > 1e-3


@pytest.mark.parametrize("weights", [False, True])
def test_heads_of_pytorchs_own_attention(weights):
    attention = randomised(nn.MultiheadAttention(8, 4, batch_first=True)).double()
    x = torch.randn(1, 5, 8).double()
    M = km.matrix(lambda x: attention(x, x, x, need_weights=weights)[0][:, 2], x)
    ((name, found),) = M.heads().items()
    assert (name, found.shape) == ("attention", (8, 4, 5))
    assert_close(found[:, :, 2].sum(1) + attention.out_proj.bias, M.logits, **EXACT)


def test_a_model_without_attention_has_no_heads():
    assert km.matrix(*case("residual")).heads() == {}


def test_names():
    model, x = case("residual")
    M = km.matrix(model, x)
    assert list(M.through("blocks.*")) == ["blocks.0", "blocks.1"]
    assert list(M.through("blocks.*.relu#2")) == ["blocks.0.relu#2", "blocks.1.relu#2"]
    assert list(M.through("*")) == ["stem", "blocks", "pool", "flatten", "fc"]
    assert km.matrix(lambda x: model.forward(x), x).layers == M.layers
    before = nn.Tanh()
    assert km.matrix(lambda x: model(before(x)), x).layers == ("Tanh", *M.layers)
    both = km.matrix(lambda x: model.blocks[0](model.blocks[1](model.stem(x))), x).layers
    assert {"Sequential.0", "conv1", "Block.conv1"} <= set(both)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["h.0.mpl"], "nearest names are 'h.0.mlp'"),
        (["mlp"], "'h.0.mlp', 'h.1.mlp'"),
        (["h.0#2"], "No layer"),
        (["positions"], "does not depend on the input"),
        ([["h.0"]], "separate arguments"),
        ([], "at least one"),
    ],
)
def test_bad_names_are_refused(names, message):
    with pytest.raises(km.InvalidInput, match=message):
        km.matrix(*case("transformer")).through(*names)


def test_a_scripted_model_says_why_it_has_no_layers():
    with warnings.catch_warnings(action="ignore"):
        model = torch.jit.script(nn.Sequential(nn.Linear(3, 2)))
    with pytest.raises(km.InvalidInput, match="scripted"):
        km.matrix(model, torch.randn(3)).through("0")


def test_many_layers_take_one_more_pass_and_one_pull(monkeypatch):
    model, x = case("transformer")
    passes, pulls, steps = [], [], Quiver.pull_steps
    M = km.matrix(lambda x: passes.append(1) or model(x), x)
    monkeypatch.setattr(Quiver, "pull_steps", lambda *a, **k: pulls.append(1) or steps(*a, **k))
    M.through(*M.layers)  # The dropouts among them pass on their inputs.
    assert (len(passes), len(pulls)) == (2, 1)
    M.heads(), M.biases(), M.heatmap(), M.through("h.*"), M.between("h.0", "h.1")
    assert len(passes) == 2


def test_a_wrong_activation_fails_the_check(monkeypatch):
    M, honest = km.matrix(*case("residual")), Quiver.own_activations
    middle = M.quiver().layers["blocks.0.conv1"]
    monkeypatch.setattr(
        Quiver, "own_activations", lambda *a: honest(*a) | {middle: honest(*a)[middle] * (1 + 1e-9)}
    )
    with pytest.raises(km.Inexact, match="later biases"):
        M.through("blocks.0.conv1")


def test_limits_are_kept():
    model, x = case("residual")
    tight = km.matrix(model, x, max_memory=22_000)
    assert_close(tight.through("blocks"), km.matrix(model, x).through("blocks"), **EXACT)
    with pytest.raises(km.TooLarge, match="max_memory"):
        tight.through(*tight.layers)
    wide = nn.Sequential(nn.Upsample(1000), nn.Flatten())
    with pytest.raises(km.TooLarge, match="top5"):
        km.matrix(wide, torch.rand(1, 1, 1, 1)).through("0")


def test_changed_weights_are_refused():
    model, x = case("residual")
    M = km.matrix(model, x)
    model.fc.weight.data += 1
    for ask in (lambda: M.through("fc"), M.biases, M.heatmap, lambda: M.between("pool")):
        with pytest.raises(km.InvalidInput, match="weights have changed"):
            ask()


def test_module_calls_are_left_as_found_and_other_threads_are_not_seen():
    call, other = nn.Module.__call__, nn.Sequential(nn.Tanh())
    model = nn.Sequential(nn.Linear(3, 2))

    def forward(x):
        thread = threading.Thread(target=other, args=(torch.ones(2),))
        thread.start()
        thread.join()
        return model(x)

    assert km.matrix(forward, torch.randn(3)).layers == ("0",)
    with pytest.raises(RuntimeError):
        km.matrix(forward, torch.randn(4))
    assert nn.Module.__call__ is call
