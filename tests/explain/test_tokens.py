"""Tokens and classes by their text, and texts as tokens."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import knowmat as km
from knowmat.cli import main
from knowmat.models.tokens import spelled
from tests.explain.tiny import SMALL, byte_level, dictated, letters, llama, transformers

TOKENIZERS = {"byte fallback": letters(), "byte level": byte_level()}
LETTERS = TOKENIZERS["byte fallback"]
each_tokenizer = pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)


@each_tokenizer
@given(text=st.text("ab 今天気😀𠀀éж\n", min_size=1, max_size=30))
def test_labels_spell_the_text_and_hold_one_character_each(tokenizer, text):
    labels = spelled(tokenizer, tokenizer.encode(f"a{text}", add_special_tokens=False))
    assert [label for label in labels if label] == list(f"a{text}")


@each_tokenizer
def test_each_part_of_a_character_is_named_in_the_table(tokenizer):
    found = km.explain(llama(len(tokenizer)), "say 今天😀", tokenizer=tokenizer)
    assert "".join(found.to_dict()["inputs"][0]["tokens"]).endswith("say 今天😀")
    lines = str(found).splitlines()
    assert not any(line.startswith('""') or "\ufffd" in line for line in lines)
    assert sum(line.startswith("(start of 😀)") for line in lines) == 3


@pytest.mark.parametrize(("count", "answer"), [(9, "今天好"), (8, "今天")])
def test_an_answer_spells_whole_characters(count, answer):
    ids = LETTERS.encode("今天好", add_special_tokens=False)[-9:]
    model = llama(len(LETTERS), sequence_bias=dictated(ids))
    found = km.explain(model, "say it back", tokenizer=LETTERS, generate=count)
    assert found.answer == answer
    names = [output["name"] for output in found.to_dict()["classes"]]
    assert names[3:6] == ["(start of 天)", "(start of 天)", "天"]


@pytest.mark.parametrize("option", ["target", "against"])
@pytest.mark.parametrize(
    ("named", "token"), [("100", "100"), ("7", "7"), (7, "d"), ("#7", "d"), ("#5", "b")]
)
def test_digits_are_a_token_and_an_index_is_an_int_or_marked(option, named, token):
    found = km.explain(llama(len(LETTERS)), "it is", tokenizer=LETTERS, **{option: named})
    assert getattr(found, option) == LETTERS.convert_tokens_to_ids(token)


def test_a_number_of_several_tokens_is_refused_with_the_way_to_give_an_index():
    with pytest.raises(km.InvalidInput, match="#281"):
        km.explain(llama(len(LETTERS)), "it is", tokenizer=LETTERS, target="281")


@pytest.mark.parametrize(
    ("names", "target", "index"),
    [("2 1 0", "0", 2), ("2 1 0", "#0", 0), ("10 20 30", "20", 1), ("a b c", "2", 2)],
)
def test_the_command_takes_digits_for_a_name_if_a_class_has_it(
    names, target, index, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("import torch\nnet = torch.nn.Linear(2, 3)")
    (tmp_path / "row.csv").write_text("a,b\n0.5,1.5\n")
    (tmp_path / "names.txt").write_text(names.replace(" ", "\n"))
    options = ["--names", "names.txt", "--target", target, "-o", "a.html", "--json"]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["explain", "net.py:net", "row.csv", *options])
    assert f'"target": {index},' in capsys.readouterr().out


def test_digits_that_are_part_of_another_classs_name_are_refused():
    with pytest.raises(km.InvalidInput, match=r"'1 star'.*#1"):
        km.explain(torch.nn.Linear(2, 2), torch.ones(1, 2), names=["1 star", "2 stars"], target="1")


@pytest.mark.parametrize("size", [len(LETTERS) - 3, len(LETTERS) + 100])
def test_outputs_are_named_when_the_tokenizer_has_another_length(size):
    found = km.explain(llama(size), "it is", tokenizer=LETTERS, target="q")
    assert found.to_dict()["classes"][0]["name"] == "q"


def test_a_token_with_no_embedding_is_named():
    tokenizer = letters()
    model = llama(len(tokenizer))
    tokenizer.add_tokens(["<new>"])
    with pytest.raises(km.InvalidInput, match=r"'<new>'.*no embedding"):
        km.explain(model, "it <new>", tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("kind", "most"), [("Roberta", 18), ("XLMRoberta", 18), ("MPNet", 18), ("Bert", 20)]
)
def test_a_text_past_the_last_position_is_refused_for_its_length(kind, most):
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=len(LETTERS), max_position_embeddings=20, **SMALL
    )
    model = getattr(transformers, f"{kind}ForSequenceClassification")(config).eval()
    text = "a" * (most + 1 - len(LETTERS.encode("a")))
    assert km.explain(model, text, tokenizer=LETTERS).matrix.shape[1] == most + 1
    with pytest.raises(km.TooLarge, match=f"more than {most} tokens"):
        km.explain(model, f"{text}a", tokenizer=LETTERS)
    with pytest.raises(km.TooLarge, match=f"limit for this model is {most}"):
        km.explain(model, LETTERS(f"{text}a", return_tensors="pt"))
    with pytest.raises(km.TooLarge, match=f"limit for this model is {most}"):
        km.matrix(model, LETTERS(f"{text}a", return_tensors="pt"))
