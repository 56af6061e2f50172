import copy
import pickle
import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import knowmat as km
from tests.causal.families import input_of, logits, model_of
from tests.causal.toy import HEAD, toy
from tests.support import autograd_matrix

# An attention, its output projection, a head's width, and another layer.
PLACES = {
    "gpt2": ("transformer.h.1.attn", "transformer.h.1.attn.c_proj", 4, "transformer.h.0.mlp"),
    "gpt2 eager": (
        "transformer.h.0.attn",
        "transformer.h.0.attn.c_proj",
        4,
        "transformer.h.0.attn",
    ),
    "llama": (
        "model.layers.0.self_attn",
        "model.layers.0.self_attn.o_proj",
        4,
        "model.layers.1.mlp",
    ),
    "llama eager": (
        "model.layers.1.self_attn",
        "model.layers.1.self_attn.o_proj",
        4,
        "model.layers.0",
    ),
    "bloom": (
        "transformer.h.0.self_attention",
        "transformer.h.0.self_attention.dense",
        4,
        "transformer.h.1.mlp.gelu_impl",
    ),
    "bert": (
        "bert.encoder.layer.0.attention.self",
        "bert.encoder.layer.0.attention.output.dense",
        4,
        "bert.encoder.layer.1.intermediate",
    ),
    "t5": (
        "decoder.block.1.layer.1.EncDecAttention",
        "decoder.block.1.layer.1.EncDecAttention.o",
        4,
        "encoder.block.0.layer.1.DenseReluDense",
    ),
    "vit": ("blocks.0.attn", "blocks.0.attn.proj", 4, "blocks.1.mlp.act"),
    "swin": ("layers.0.blocks.1.attn", "layers.0.blocks.1.attn.proj", 4, "layers.1.blocks.0.mlp"),
}


@contextmanager
def on_output(model, name, change):
    def hook(module, given, output):
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    with model.get_submodule(name).register_forward_hook(hook):
        yield


@contextmanager
def on_head(model, projection, width, head, change):
    def hook(module, given):
        joined, own = given[0].clone(), slice(head * width, (head + 1) * width)
        joined[..., own] = change(joined[..., own].clone())
        return joined

    with model.get_submodule(projection).register_forward_pre_hook(hook):
        yield


def held_at(hooked, model, inputs):
    found = []
    with hooked(lambda tensor: found.append(tensor.clone()) or tensor):
        logits(model, inputs)
    return found[0]


@pytest.mark.parametrize("kind", ["head", "layer"])
@pytest.mark.parametrize("family", PLACES)
def test_it_equals_a_forward_hook(family, kind):
    model, (attention, projection, width, layer) = model_of(family), PLACES[family]
    name = f"{attention}[1]" if kind == "head" else layer

    def hooked(change):
        return (
            on_head(model, projection, width, 1, change)
            if kind == "head"
            else on_output(model, layer, change)
        )

    x, other, several = input_of(family), input_of(family), input_of(family, 3)
    plain, there = logits(model, x), held_at(hooked, model, other)
    mean = held_at(hooked, model, several).unflatten(0, (3, -1)).mean(0)
    where = torch.rand(there.shape) < 0.5
    cases = [
        ({}, torch.zeros_like, x),
        ({"value": 0.3}, lambda t: torch.full_like(t, 0.3), several),
        ({"source": other}, lambda t: there, x),
        ({"source": several}, lambda t: mean, x),
        ({"source": other, "where": where}, lambda t: there.where(where, t), x),
    ]
    for options, change, inputs in cases:
        with hooked(change):
            expected = logits(model, inputs)
        assert not torch.allclose(expected[:1], logits(model, inputs)[:1], atol=1e-6)
        assert_close(logits(km.intervene(model, name, **options), inputs), expected)
    assert logits(model, x).equal(plain)


@pytest.mark.parametrize("kind", ["fused", "keys first", "heads first"])
def test_a_head_is_found_in_any_layout_of_a_batch(kind):
    model, x, value = (
        toy("before", 2, kind),
        torch.randn(3, 4, 5).double(),
        torch.randn(3, 4, HEAD).double(),
    )
    with on_head(model, "blocks.1.attn.o", HEAD, 2, lambda _: value):
        expected = model(x)
    assert_close(km.intervene(model, "blocks.1.attn[2]", value=value)(x), expected)


def test_pytorchs_own_transformer_which_hides_its_heads_and_layers():
    model, x = model_of("torch"), input_of("torch", 2)
    without = copy.deepcopy(model)
    without.encoder.layers[0].self_attn.out_proj.weight[:, 8:12] = 0
    without.encoder.layers[1].linear2.weight[:] = without.encoder.layers[1].linear2.bias[:] = 0
    edited = km.intervene(model, "encoder.layers.0.self_attn[2]", "encoder.layers.1.linear2")
    with torch.inference_mode():
        assert_close(edited(**x), without(**x))


def test_channels_neurons_wildcards_inputs_and_later_calls():
    model, x = model_of("resnet"), input_of("resnet", 2)
    with on_output(model, "layer2", lambda t: t.index_fill(1, torch.tensor([3, 5]), 2.0)):
        expected = model(x)
    assert_close(km.intervene(model, "layer2[3]", "layer2[5]", value=2)(x), expected)
    with (
        on_output(model, "layer1.0.bn2", torch.zeros_like),
        on_output(model, "layer1.1.bn2", torch.zeros_like),
    ):
        expected = model(x)
    assert_close(km.intervene(model, "layer1.*.bn2")(x), expected)
    assert_close(km.intervene(model, "fc:input")(x), model.fc.bias.expand(2, -1))

    model, x = toy(), torch.randn(2, 4, 5).double()
    with on_output(model, "blocks.0.mlp.1", lambda t: t.index_fill(2, torch.tensor([3]), 0)):
        expected = model(x)
    assert_close(km.intervene(model, "blocks.0.mlp.1[3]")(x), expected)

    layer = nn.Linear(3, 3)
    twice = nn.Sequential(layer, nn.Tanh(), layer, nn.Tanh(), layer)
    assert "0#2" in km.matrix(twice, torch.ones(1, 3)).layers
    assert_close(
        km.intervene(twice, "0#2", value=1)(torch.randn(1, 3)), layer(torch.ones(1, 3).tanh())
    )


@pytest.mark.parametrize("family", ["gpt2", "llama eager", "t5"])
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}], ids=str)
def test_a_language_model_writes_under_it(family, options):
    model, (attention, projection, width, layer) = model_of(family), PLACES[family]
    prompt = {"input_ids": input_of(family)["input_ids"], "max_new_tokens": 4, "do_sample": False}
    prompt |= options | {"output_logits": True, "return_dict_in_generate": True}
    with (
        on_head(model, projection, width, 3, torch.ones_like),
        on_output(model, layer, torch.ones_like),
    ):
        expected = model.generate(**prompt)
    found = km.intervene(model, f"{attention}[3]", layer, value=1).generate(**prompt)
    assert_close(found.logits, expected.logits)
    assert not torch.allclose(found.logits[-1], model.generate(**prompt).logits[-1])


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_source_holds_for_the_prompts_positions_alone(use_cache):
    model, x, other = model_of("llama"), input_of("llama"), input_of("llama")
    attention, projection, width, _ = PLACES["llama"]

    def hooked(change):
        return on_head(model, projection, width, 0, change)

    there = held_at(hooked, model, other)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with hooked(lambda t: torch.cat([there, t[:, 6:]], 1)):
        expected = model.generate(**x, **options, use_cache=False)
    edited = km.intervene(model, f"{attention}[0]", source=other)
    assert_close(edited.generate(**x, **options, use_cache=use_cache).logits, expected.logits)


def test_a_mean_leaves_out_padding():
    model, ids = model_of("bert"), torch.randint(1, 50, (2, 6))
    name, mask = PLACES["bert"][3], torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    source = {"input_ids": ids, "attention_mask": mask}
    each = held_at(lambda change: on_output(model, name, change), model, source)
    mean = torch.cat([each[:, :4].mean(0), each[0, 4:]])
    x = input_of("bert")
    assert_close(
        logits(km.intervene(model, name, source=source), x),
        logits(km.intervene(model, name, value=mean), x),
    )


@pytest.mark.parametrize(
    "wrap", [lambda model: model, lambda model: lambda x: model(x)], ids=["module", "function"]
)
def test_it_has_a_matrix_with_the_models_names_and_gradients(wrap):
    model, (x, other) = toy("before", 2), torch.randn(2, 1, 4, 5).double()
    edited = km.intervene(wrap(model), "blocks.0.attn[1]", "blocks.1.mlp.1[2]", source=other)
    M = km.matrix(edited, x, rule="tangent")  # Before any plain call.
    assert M.layers == km.matrix(model, x).layers
    assert_close(M.dense(), autograd_matrix(edited, x))
    secant = km.matrix(edited, x, baseline=0.1).heads()["blocks.0.attn"]
    assert not secant[:, 1].any() and secant[:, 0].all()
    batch = torch.randn(9, 4, 5).double()
    assert_close(km.matrices(edited, batch).sum(2), edited(batch))
    assert_close(km.matrix(km.prepare(edited, other), x).logits, edited(x)[0])


def test_a_value_can_be_trained():
    model, x = toy(), torch.randn(1, 4, 5).double()
    value = torch.zeros(HEAD, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda v: km.intervene(model, "blocks.0.attn[0]", value=v)(x), value, fast_mode=True
    )


def test_it_nests_copies_and_pickles():
    model, x = toy(), torch.randn(1, 4, 5).double()
    both = km.intervene(km.intervene(model, "blocks.0.attn[0]"), "blocks.1.attn[3]")
    expected = km.intervene(model, "blocks.0.attn[0]", "blocks.1.attn[3]")(x)
    assert_close(both(x), expected)
    assert_close(pickle.loads(pickle.dumps(both))(x), expected)
    assert_close(copy.deepcopy(both).float()(x.float()), expected.float())
    assert model.head.weight.dtype == torch.float64


def test_the_model_is_unchanged_for_other_threads_and_after_an_error():
    model, x, seen = toy(), torch.randn(1, 4, 5).double(), []
    plain, call = model(x), nn.Module._call_impl

    def meanwhile(*_):
        handle.remove()
        thread = threading.Thread(target=lambda: seen.append(model(x)))
        thread.start()
        thread.join()
        raise KeyError

    handle = model.embed.register_forward_hook(meanwhile)
    with pytest.raises(KeyError):
        km.intervene(model, "blocks.0.mlp")(x)
    assert seen[0].equal(plain) and model(x).equal(plain) and nn.Module._call_impl is call


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ([], {}, "at least one part"),
        (["bert.encoder.layer.0.mlp"], {}, "No layer .* nearest names"),
        (["bert.encoder.layer.0#2"], {}, "No layer"),
        (["bert.encoder.layer.0.attention.self[4]"], {}, "it has 4 heads"),
        (
            ["bert.encoder.layer.0.attention[1]"],
            {},
            r"belong to 'bert.encoder.layer.0.attention.self'",
        ),
        (["bert.encoder.layer.0.intermediate[24]"], {}, "it has 24 units"),
        (["bert.encoder[-1]"], {}, "one number from 0"),
        ([["bert"]], {}, "separate arguments"),
        (["bert.encoder"], {"value": "mean"}, "pass source="),
        (["bert.encoder"], {"value": torch.ones(5)}, r"value has \(5,\)"),
        (["bert.encoder"], {"where": torch.tensor([1, 2])}, "mask of True and False"),
        (["bert.encoder"], {"where": torch.ones(6, dtype=torch.bool)}, r"mask\[:, None\]"),
        (["bert.encoder"], {"source": "a text"}, "Tokenise"),
        (["bert.encoder"], {"source": input_of("bert", 1, 5)}, "equally many tokens"),
        (["bert.encoder"], {"source": [input_of("bert"), input_of("bert", 1, 5)]}, "no mean"),
        (["bert.encoder"], {"source": input_of("bert"), "value": 1}, "Give one"),
    ],
)
def test_bad_arguments(parts, options, message):
    with pytest.raises(km.InvalidInput, match=message):
        km.intervene(model_of("bert"), *parts, **options)(**input_of("bert"))


def test_nothing_runs_unedited_by_mistake():
    edited, x = km.intervene(model_of("vit"), "blocks.0.mlp"), input_of("vit")
    assert_close(edited.model.forward_head(edited.forward_features(x)), edited(x))
    with pytest.raises(AttributeError, match="nothing set"):
        edited.blocks  # noqa: B018


@pytest.mark.parametrize("head", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"attention_mask": torch.tensor([[1] * 6, [0] * 2 + [1] * 4])},
        {"cache_implementation": "static"},
    ],
    ids=["padded", "static"],
)
def test_grouped_heads_that_a_step_folds_into_its_queries(head, options):
    model, (attention, projection, width, _) = model_of("llama"), PLACES["llama"]
    prompt = input_of("llama", 2 if "attention_mask" in options else 1) | options
    prompt |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with on_head(model, projection, width, head, torch.ones_like):
        expected = model.generate(**prompt)
    assert_close(
        km.intervene(model, f"{attention}[{head}]", value=1).generate(**prompt).logits,
        expected.logits,
    )


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_prompt_of_one_token_set_to_its_own_values_writes_the_same(use_cache):
    model, x = model_of("gpt2"), input_of("gpt2", 1, 1)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    edited = km.intervene(model, "transformer.h.0.mlp", "transformer.h.1.attn[0]", source=x)
    assert_close(
        edited.generate(**x, **options, use_cache=use_cache).logits,
        model.generate(**x, **options).logits,
    )


class Choosing(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([toy(), toy()])

    def forward(self, x):
        return self.experts[int(x.sum() > 0)](x)

    def predict(self, rows):
        return self(torch.tensor(rows, dtype=torch.float64))


@pytest.mark.parametrize("part", ["blocks.0.attn[1]", "blocks.0.mlp.1[2]"])
def test_each_input_may_take_its_own_way(part):
    model, x = Choosing(), torch.rand(1, 4, 5).double()
    edited = km.intervene(model, f"experts.*.{part}", value=3)
    for number, given in (1, x), (0, -x), (1, x):
        expected = km.intervene(model.experts[number], part, value=3)(given)
        assert_close([edited(given), edited.predict(given.tolist())], [expected] * 2)


def test_heads_are_found_again_when_the_model_computes_them_otherwise():
    model, x = model_of("gpt2"), input_of("gpt2")
    edited = km.intervene(model, PLACES["gpt2"][0] + "[2]")
    before = logits(edited, x)
    model.set_attn_implementation("eager")
    assert_close(logits(edited, x), before)


def test_units_lie_where_the_weights_wrote_them_though_another_axis_is_as_long():
    model, x = model_of("vit"), input_of("vit")  # It has 16 patches of width 16.
    with on_output(model, "patch_embed", lambda t: t.index_fill(2, torch.tensor([3]), 0)):
        expected = model(x)
    assert_close(km.intervene(model, "patch_embed[3]")(x), expected)
    layers = nn.Conv2d(3, 4, 1), nn.ReLU(), nn.AvgPool2d(2), nn.MaxPool2d(2)
    assert not km.intervene(nn.Sequential(*layers), "3[1]")(torch.randn(1, 3, 16, 16))[:, 1].any()


@pytest.mark.parametrize("part", ["blocks.0.attn[1]", "blocks.0.mlp", "blocks.0.mlp:input"])
def test_the_later_of_two_interventions_wins(part):
    model, x = toy(), torch.randn(1, 4, 5).double()
    assert_close(
        km.intervene(km.intervene(model, part), part, value=2)(x),
        km.intervene(model, part, value=2)(x),
    )
