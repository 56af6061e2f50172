"""Encodings, files of prompts and files of class names."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

import knowmat as km
from knowmat.inputs import open_inputs
from knowmat.inputs.output_names import read_names

PROMPTS = ["The café in Paris is", " and then"]
CLEAN = "\n".join(PROMPTS) + "\n"
NAMES = ("cat", "dög", "tench, Tinca")


def prompts(folder, text):
    (folder / "p.txt").write_bytes(text.encode())
    return [sample.read().data for sample in open_inputs(folder / "p.txt")]


@pytest.mark.parametrize(
    "text",
    [
        *(
            CLEAN.replace("\n", f"{end}\n")
            for end in (" ", "\t", "  \r", "\xa0", "\u200b", "\u3000")
        ),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("\n", "\n\ufeff"),
        unicodedata.normalize("NFD", CLEAN),
    ],
)
def test_prompts_read_as_the_clean_file(tmp_path, text):
    assert prompts(tmp_path, text) == PROMPTS


def test_a_text_that_is_given_directly_keeps_its_spaces():
    assert open_inputs(text="It is ")[0].read().data == "It is "


@given(st.text(st.characters(categories=["Ll", "Lu", "Sc", "So"]), min_size=1, max_size=12))
def test_utf_8_is_never_taken_for_another_encoding(table, word):
    word = unicodedata.normalize("NFKC", f"coût €{word}").strip()
    assert table(f'a,class\n1,"{word}"\n')[1] == [word]


@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        ("возраст", "cp1251"),
        ("да", "cp1251"),
        ("věk", "cp1250"),
        ("počet", "cp1250"),
        ("płeć", "cp1250"),
        ("yaş", "cp1254"),
        ("ηλικία", "cp1253"),
        ("年齢", "shift_jis"),
        ("年龄", "gbk"),
        ("durée", "mac_roman"),
    ],
)
@pytest.mark.parametrize(
    "form", ["{};label\n1;x\n", "a;label\n" + "1;x\n" * 200 + "1;{}\n"], ids="hl"
)
def test_a_name_in_another_code_page_is_refused_and_not_garbled(table, form, word, encoding):
    content = form.format(word).encode(encoding)
    with pytest.raises(km.InvalidInput, match="--encoding"):
        table(content)
    assert table(content, encoding=encoding) == table(form.format(word))


@pytest.mark.parametrize(
    "word", ["Größe °C", "kilomètres", "año", "ação", "città", "Øre", "coût €"]
)
def test_western_names_are_read_as_windows_1252(table, word):
    with pytest.warns(RuntimeWarning, match="Windows-1252"):
        assert table(f"a;class\n1;{word}\n".encode("cp1252"))[1] == [word]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("word", "encoding"), [("Иван", "cp1251"), ("山田、青木", "shift_jis")])
def test_the_encoding_of_ids_does_not_matter(table, word, encoding):
    assert table(f"id;a\n{word};1\n".encode(encoding))[0] == [[1]]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("n.txt", "cat\ndög\ntench, Tinca\n".encode("cp1252")),
        ("n.txt", "cat\ndo\u0308g\ntench,\xa0Tinca\n".encode("utf-16")),
        ("n.txt", "1: dög\n0: cat\n2: tench, Tinca\n"),
        ("n.tsv", "cat\t1\ntench, Tinca\t3\ndög\t2\n"),
        ("n.csv", 'cat\ndög\n"tench, Tinca"\n'),
        ("n.csv", 'index,name\n2,"tench, Tinca"\n0,cat\n1,dög\n'),
        ("n.txt", "{0: 'cat',\n 1: 'dög',\n 2: 'tench, Tinca'}"),
        ("n.txt", '["cat",\n"dög",\n"tench, Tinca"]'),
        ("n.json", '[[1, "dög"], [0, "cat"], [2, "tench, Tinca"]]'),
        ("n.json", '[["cat", 0], ["dög", 1], ["tench, Tinca", 2]]'),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Windows-1252")
def test_names_read_as_the_plain_list(tmp_path, file, content):
    (tmp_path / file).write_bytes(content.encode() if isinstance(content, str) else content)
    assert read_names(tmp_path / file) == NAMES


@pytest.mark.parametrize("text", ["0,3d printer\n2,fox\n1,b12", "b12,1\nfox,2\n3d printer,0"])
def test_digits_in_a_name_do_not_hide_its_index(tmp_path, text):
    (tmp_path / "n.txt").write_text(text)
    assert read_names(tmp_path / "n.txt") == ("3d printer", "b12", "fox")


@pytest.mark.parametrize(
    "names",
    [("1 star", "2 stars"), ("1:1", "2:1"), ("[PAD]", "[UNK]"), ("stage:2", "stage:1", "stage:3")],
)
def test_names_that_only_look_like_another_form_are_kept(tmp_path, names):
    (tmp_path / "n.txt").write_text("\n".join(names))
    assert read_names(tmp_path / "n.txt") == names


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("n.json", b'["cat", null]', "does not list"),
        ("n.json", b'"cat"', "does not list"),
        ("n.json", b'[{"id": 0, "name": "cat"}]', "does not list"),
        ("n.txt", b"2 dog\n1 cat\n3 fox\n", "out of order"),
        ("n.txt", b"0,cat\n5,fox\n2,dog\n", "with gaps"),
        ("n.txt", b"1 dog\n0 cat\n", "out of order"),
        ("n.txt", "кот\nпёс\n".encode("cp1251"), "Save it as UTF-8"),
    ],
)
def test_names_that_would_be_misread_are_refused(tmp_path, file, content, message):
    (tmp_path / file).write_bytes(content)
    with pytest.raises(km.InvalidInput, match=message):
        read_names(tmp_path / file)
