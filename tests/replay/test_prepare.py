"""A prepared model gives what a fresh recording gives, in every function that takes a model."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import knowmat as km
from tests.inside.models import language_model
from tests.support import autograd_matrix, is_replayed, randomised, relative
from tests.trace.cases import CASES, build

pytestmark = pytest.mark.filterwarnings("error:Preparing cannot")
RULES = ["chord", "tangent", "hybrid", "paper", "secant"]
LEFT_OUT = "unused branch", "transposed 2d"  # One is complex, and one is slow in float64.


def cnn():
    layers = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return randomised(nn.Sequential(*layers, nn.Linear(54, 4)), (3, 8, 8)).double()


def images(count):
    return torch.rand(count, 3, 8, 8, dtype=torch.float64)


def text(padding=0):
    mask = (torch.arange(6) < 6 - padding).long()[None]
    return {"input_ids": torch.randint(2, 40, (1, 6)) * mask, "attention_mask": mask}


@pytest.mark.parametrize("name", [name for name in CASES if name not in LEFT_OUT])
def test_a_replay_equals_autograd(name):
    model, example = build(name, torch.float64)
    fast, inputs = km.prepare(model, example), [torch.randn_like(example) for _ in range(2)]
    for x, found in [(x, km.matrix(fast, x)) for x in inputs]:
        assert relative(found.dense(), autograd_matrix(model, x)) < 1e-12
        assert is_replayed(found)


def test_a_replay_does_not_run_the_model():
    model, calls = cnn(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    fast = km.prepare(model, images(1))
    counts = []
    for x in images(70).split(1):
        calls.clear()
        km.matrix(fast, x, [0])
        counts.append(len(calls))
    assert [use for use, count in enumerate(counts, 1) if count] == [4, 16, 64]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_language_model_with_other_tokens(rule, attention):
    model = language_model("llama", num_key_value_heads=2)
    model.set_attn_implementation(attention)
    fast = km.prepare(model, text(), rule, at=-1)
    x, baseline = text(), {"input_ids": text()["input_ids"]} if rule == "secant" else None
    found, fresh = (km.matrix(m, x, [3, 4], rule, at=-1, baseline=baseline) for m in (fast, model))
    assert is_replayed(found) and found.layers == fresh.layers
    assert found.provenance == fresh.provenance
    assert_close(found.dense(), fresh.dense())
    assert_close(found.heads(), fresh.heads())
    assert_close(found.biases(), fresh.biases())
    assert_close(found.heatmap(), fresh.heatmap())
    assert_close(found.through("model.layers.*.mlp"), fresh.through("model.layers.*.mlp"))
    part = ("model.layers.0", "model.layers.1.self_attn.q_proj", [0, 1])
    assert_close(found.between(*part).dense(), fresh.between(*part).dense())


def test_the_last_position_follows_each_mask():
    model = language_model("gpt2")
    fast = km.prepare(model, text(1), at=-1)
    for padding in (2, 1, 0, 3, 4, 5, 5):
        x = text(padding)
        found = km.matrix(fast, x, at=-1)
        assert_close(found.logits, model(**x).logits[0, 5 - padding])
        assert_close(found.dense(), km.matrix(model, x, at=-1).dense())
    assert is_replayed(found)


def test_masks_and_held_inputs_are_not_baked_in():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.RobertaConfig(vocab_size=40, intermediate_size=8, pad_token_id=0, **sizes)
    roberta = randomised(transformers.RobertaForSequenceClassification(config)).double()

    def model(gain, **inputs):
        return roberta(**inputs).logits * gain + gain

    fast = km.prepare(model, text(1) | {"gain": torch.rand(2).double()}, hold="gain")
    x = text(3) | {"gain": torch.rand(2).double()}
    found = km.matrix(fast, x, hold="gain")
    assert is_replayed(found)
    assert_close(found.dense(), km.matrix(model, x, hold="gain").dense())


def test_ids_that_change_places_keep_their_columns():
    table = nn.Embedding(40, 3).double()
    weights = torch.arange(1.0, 7.0).double()

    def model(ids):
        return weights @ table(ids.gather(1, ids.argsort(1)))

    fast = km.prepare(model, torch.tensor([[1, 2, 3, 4, 5, 6]]))
    for ids in ([6, 5, 4, 3, 2, 1], [7, 9, 8, 1, 2, 3], [2, 3, 4, 5, 6, 7]):
        ids = torch.tensor([ids])
        assert_close(km.matrix(fast, ids).dense(), km.matrix(model, ids).dense())


def pair(x):
    return x[:1], x[1:2]


QUIET = {"progress": False}
FUNCTIONS = {
    "matrices": lambda m, x: km.matrices(m, x, "top2"),
    "a background": lambda m, x: km.matrix(m, x[:1], baseline=x[1:]).dense(),
    "a heat map from a baseline": lambda m, x: km.matrix(m, x[:1], baseline="blur").heatmap(),
    "another shape": lambda m, x: km.matrix(m, nn.functional.pad(x[:1], (0, 1))).dense(),
    "features": km.features,
    "call": lambda m, x: m(x),
    "behind a lambda": lambda m, x: km.matrix(lambda z: m(z)[:, 1:], x[:1]).through("2"),
    "attribution": lambda m, x: km.Attribution(m).attribute(x, 1),
    "attributed heat": lambda m, x: km.Attribution(m, heatmap=True).attribute(x, 1),
    "patching": lambda m, x: km.patching(m, *pair(x), "2"),
    "faithfulness": lambda m, x: km.faithfulness(m, x[:1], x[0, 0], 1).deletion,
    "explain": lambda m, x: km.explain(m, x[:1]).to_dict()["inputs"][0]["values"],
    "hamming": lambda m, x: km.hamming(m, *pair(x)),
    "crossings": lambda m, x: km.crossings(m, x[:1], 0.95 * x[:1] + 0.05 * x[1:2]).jumps,
    "counterfactual": lambda m, x: km.counterfactual(m, x[:1], int(m(x[:1]).argmin())).input,
    "equivariance": lambda m, x: km.equivariance_defect(m, x[:1], lambda z: z.flip(3)).matrix,
    "penalty": km.penalty,
    "attack": lambda m, x: km.attacks.run(km.attacks.FGSM(), m, x, torch.arange(3)).adversarial,
    "germ": lambda m, x: km.detect.represent(m, x, "germ"),
    "activations": lambda m, x: km.detect.represent(m, x, "activations"),
    "lee": lambda m, x: km.detect.lee(m, x, [0, 0, 0]).distances(1 - x),
    "symmetry": lambda m, x: km.symmetry.permute(m, x).state_dict(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_takes_it_and_none_takes_new_weights(name):
    model, x, function = cnn(), images(3), FUNCTIONS[name]
    fast, expected = km.prepare(model, images(1)), function(model, x)
    assert_close(function(fast, x), expected)
    model[0].weight.data.neg_()
    try:
        later = function(fast, x)
    except km.InvalidInput as error:
        assert "changed since it was prepared" in str(error)
    else:
        assert_close(later, expected)


def test_runs_take_it(tmp_path):
    model, x = cnn().float(), images(3).float()
    fast = km.prepare(model, x)
    store = km.compute(fast, x, tmp_path / "store", **QUIET)
    assert_close(store["2"].dense(), km.matrix(model, x[2:]).dense())
    assert (
        km.compute(model, x, tmp_path / "store", **QUIET)["0"].provenance == store["0"].provenance
    )


def test_threads_share_it():
    model, batch = cnn(), images(24).split(1)
    fast = km.prepare(model, images(1))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: km.matrix(fast, x).dense(), batch))
    assert_close(found, [autograd_matrix(model, x) for x in batch])


def test_it_follows_the_callers_modes():
    model, (example, x) = cnn().float(), images(2).float().split(1)
    with torch.inference_mode():
        fast = km.prepare(model, example.clone())
        assert_close(km.matrix(fast, x).dense(), km.matrix(model, x).dense())
    with torch.autocast("cpu"):
        assert km.matrix(fast, x).logits.equal(model(x)[0].float())
    assert_close(km.matrix(fast, x).logits, model(x)[0])


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_memory_is_freed_with_no_collection(rule, prepared):
    def tensors():
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    def work():
        chosen = km.prepare(model, text(), rule, at=-1) if prepared else model
        baseline = 0 if rule == "secant" else None
        km.matrix(chosen, text(), [0], rule, at=-1, baseline=baseline).heads()
        return weakref.ref(chosen)

    model = language_model("llama")
    work()
    gc.disable()
    try:
        before = tensors()
        assert work()() is (None if prepared else model)
        assert tensors() == before
    finally:
        gc.enable()


def test_it_is_not_copied_or_pickled():
    fast = km.prepare(cnn(), images(1))
    assert copy.deepcopy(fast) is fast
    with pytest.raises(km.InvalidInput, match="Pickle the model itself"):
        pickle.dumps(fast)


def test_bad_input_is_refused_as_ever(monkeypatch):
    model = cnn()
    with pytest.raises(km.TrainingMode):
        km.prepare(copy.deepcopy(model).train(), images(1))
    with pytest.raises(km.InvalidInput, match="cannot be called"):
        km.prepare(model.state_dict(), images(1))
    with pytest.raises(km.InvalidInput, match="output holds NaN"):
        km.matrix(km.prepare(torch.log, images(1)), -images(1))
    with pytest.raises(IndexError):
        km.matrix(km.prepare(nn.Embedding(4, 2), torch.tensor([[1]])), torch.tensor([[4]]))
    monkeypatch.setattr("knowmat.trace.replay.weights.free_memory", lambda _: 100)
    with pytest.raises(km.TooLarge, match="copies the model's weights"):
        km.prepare(model, images(1))
