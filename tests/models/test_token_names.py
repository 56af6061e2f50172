"""A language model that the user holds has its tokens for class names."""

import pytest

import knowmat as km
from tests.models.hf_support import WORDS, T, encoded, explained, tiny, tokenizer
from tests.support import relative

FILM = WORDS.index("film")


def test_tokens_are_named_by_the_tokenizer_that_was_saved_with_the_model(tmp_path):
    for part in (tiny("GPT2LMHeadModel"), tokenizer()):
        part.save_pretrained(tmp_path)
    model = T.AutoModelForCausalLM.from_pretrained(tmp_path)
    own = model(**encoded()).logits[0, -1, [FILM]]
    assert relative(km.matrix(model, encoded(), [" film"], at=-1).logits, own) < 1e-5
    assert relative(km.matrix(model, encoded(), [(-1, "film")]).logits, own) < 1e-5
    with pytest.raises(km.InvalidInput, match="is 2 tokens"):
        km.matrix(model, encoded(), ["films"], at=-1)


def test_a_model_that_was_saved_alone_is_given_its_tokenizer(tmp_path):
    tiny("GPT2LMHeadModel").save_pretrained(tmp_path)
    model = T.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(km.InvalidInput, match=r"model\.class_names .* tokenizer"):
        km.matrix(model, encoded(), ["film"], at=-1)
    model.class_names = tokenizer()
    assert list(km.matrix(model, encoded(), ["film"], at=-1).classes) == [FILM]
    assert km.explain(model, encoded(), target="film", at=-1).target == FILM
    assert explained(model, target="film").target == FILM
