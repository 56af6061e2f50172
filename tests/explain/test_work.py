"""How much work one explanation takes."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import knowmat as km
from knowmat.contract import traced
from knowmat.explain import questions
from knowmat.explain.question import Asked, Kind
from knowmat.explain.questions import classifier, continuation
from knowmat.models import spec
from knowmat.quiver import Quiver
from knowmat.trace import baseline, freeze
from tests.explain.tiny import bart, letters, llama

LETTERS = letters()


def convolutional():
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64, 3)).eval()


CASES = {
    "an image": lambda: km.explain(
        convolutional(), torch.randn(1, 3, 8, 8), names=list("abc"), baseline=None
    ),
    "an image and its blurred copy": lambda: km.explain(convolutional(), torch.randn(1, 3, 8, 8)),
    "a table": lambda: km.explain(nn.Linear(4, 3), torch.randn(1, 4), against=1),
    "a token": lambda: km.explain(llama(len(LETTERS)), "a cat", tokenizer=LETTERS),
    "two inputs": lambda: km.explain(bart(len(LETTERS)), "a cat", tokenizer=LETTERS, generate=3),
}


@pytest.mark.parametrize("name", CASES)
def test_one_recording_two_hashes_and_one_sweep(name, monkeypatch):
    done = []

    def count(owner, attribute, word):
        real = getattr(owner, attribute)
        monkeypatch.setattr(owner, attribute, lambda *a, **k: done.append(word) or real(*a, **k))

    count(freeze, "record", "record")
    count(baseline, "record", "record")
    count(traced, "fingerprint", "hash")
    count(spec, "fingerprint", "hash")
    count(Quiver, "pull_steps", "sweep")
    found = CASES[name]()
    for show in (str, type(found).to_dict, type(found).heatmap, type(found).plot):
        show(found)
    passes = 2 if "blurred" in name else 1
    assert (done.count("record"), done.count("sweep")) == (passes, 1)
    assert 1 <= done.count("hash") <= 2


def test_the_function_keeps_its_name_beside_its_package():
    import knowmat.explain.explanation  # noqa: F401

    assert km.explain.__name__ == "explain"


def test_no_kind_of_question_hides_behind_an_earlier_one():
    kinds = [classifier.KIND, *questions.KINDS]
    for number, kind in enumerate(kinds):
        earlier = [other for other in kinds[:number] if other.task == kind.task]
        assert not any(set(kind.options) <= set(other.options) for other in earlier)


def test_a_new_kind_is_asked_when_its_option_is_given(monkeypatch):
    def ask(model, sample, asked):
        return replace(continuation.ask(model, sample, Asked()), target=len(asked.prompts))

    monkeypatch.setattr(questions, "KINDS", [*questions.KINDS, Kind(ask, "causal", {"prompts"})])
    model = llama(len(LETTERS))
    assert km.explain(model, "a cat", tokenizer=LETTERS, prompts=[*"seven.."]).target == 7
    with pytest.raises(km.InvalidInput, match="--prompt"):
        km.explain(model, "a cat", tokenizer=LETTERS, prompts=[*"seven.."], generate=2)
