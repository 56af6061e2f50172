"""Which token of an answer is explained, and where an answer ends."""

import pytest
import torch

import knowmat as km
from tests.explain.tiny import bart, dictated, letters, llama

TEXT = "the road"
TOKENIZER = letters(byte_fallback=False)
SIZE, PROMPT = len(TOKENIZER), TOKENIZER(TEXT, return_tensors="pt").input_ids
WORD = TOKENIZER.convert_tokens_to_ids(list("fox"))


def explain(model, **options):
    return km.explain(model, TEXT, tokenizer=TOKENIZER, **options)


def written(model, count):
    return model.generate(PROMPT, max_new_tokens=count, do_sample=False)[0].tolist()


@torch.no_grad()
def logits_after(model, ids):
    if model.config.is_encoder_decoder:
        return model(PROMPT, decoder_input_ids=torch.tensor([ids])).logits[0, -1]
    return model(torch.tensor([ids])).logits[0, -1]


@pytest.mark.parametrize("make", [llama, bart])
@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 50.0, "suppress_tokens": [0, 1, 2]},
        {"suppress_tokens": list(range(SIZE - 4))},
        {"sequence_bias": dictated(WORD)},
    ],
)
def test_at_explains_the_token_that_was_written(make, settings):
    model = make(SIZE, **settings)
    ids = written(model, 8)
    places = [n for n in range(-8, 0) if logits_after(model, ids[:n]).argmax() != ids[n]]
    found = explain(model, generate=8, at=places[0])
    logits = logits_after(model, ids[: places[0]])
    assert found.target == ids[places[0]]
    expected = float(logits[found.target] - logits.mean())
    assert float(found.matrix.rows([found.target]).sum()) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("make", [llama, bart])
@pytest.mark.parametrize(("target", "against"), [("q", "x"), ("x", "q")])
def test_a_contrast_is_explained_where_either_token_stands(make, target, against):
    model = make(SIZE, sequence_bias=dictated(WORD))
    found = explain(model, generate=3, target=target, against=against)
    logits, record = logits_after(model, written(model, 2)), found.to_dict()
    first, second = TOKENIZER.convert_tokens_to_ids([target, against])
    assert record["logit"] == pytest.approx(float(logits[first] - logits[second]), abs=1e-3)
    assert record["position"] == 2
    assert "at token 2 of the answer, “x”" in str(found)


def test_tokens_that_the_answer_lacks_are_explained_at_its_start_and_this_is_said():
    model = llama(SIZE, sequence_bias=dictated(WORD))
    found = explain(model, generate=3, against="q")
    assert found.target == WORD[0]
    assert "at token 0 of the answer, “f”" in str(found)
    assert explain(model, generate=3, at="#1").target == WORD[1]


@pytest.mark.parametrize("make", [llama, bart])
@pytest.mark.parametrize(("forced", "count"), [(None, 3), (None, 4), (2, 3), (2, 6)])
def test_an_answer_is_said_to_be_cut_unless_the_model_ended_it(make, forced, count):
    model = make(SIZE, sequence_bias=dictated([*WORD, 2]), forced_eos_token_id=forced)
    found, is_cut = explain(model, generate=count), count == 3
    assert found.answer.strip() == ("fo" if is_cut and forced else "fox")
    assert found.to_dict()["cut"] is is_cut
    assert ("the answer is cut" in str(found)) is is_cut


def test_a_translation_goes_on_for_as_long_as_the_decoder_has_positions(tmp_path):
    found = explain(bart(SIZE, positions=80, suppress_tokens=[0, 1, 2]))
    assert found.matrix.shape[0] == 79
    short = explain(bart(SIZE, positions=12, suppress_tokens=[0, 1, 2]), generate=30, at=3)
    short.save(tmp_path / "page.html")
    assert "the answer is cut after 11 tokens" in (tmp_path / "page.html").read_text("utf-8")
