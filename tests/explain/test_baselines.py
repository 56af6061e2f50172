"""What `explain` measures from. Each baseline's output is checked by running the model there."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

import knowmat as km
from tests.explain.test_sounds import RATE, ast, noise, soundfile, whisper
from tests.explain.tiny import SMALL, bart, letters, llama, transformers

LETTERS = letters(byte_fallback=False)
NAMES = ["age", "dose", "weight"]


def convolutional(channels=3):
    layers = nn.Conv2d(channels, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64, 3)).double().requires_grad_(False)


def picture(channels=3):
    return torch.rand(1, channels, 8, 8, dtype=torch.float64)


def table(rows):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(rows, 3)), columns=NAMES)


def linear():
    return nn.Linear(3, 1).double().requires_grad_(False)


def shares(found):
    return np.array(found.to_dict()["inputs"][0]["values"])


@pytest.mark.parametrize("form", ["tensor", "Pillow", "file"])
def test_an_image_is_measured_from_a_blurred_copy(form, tmp_path):
    image, model = Image.fromarray(np.uint8(255 * np.random.rand(8, 8, 3))), convolutional()
    image.save(tmp_path / "a.png")
    given = {"tensor": picture(), "Pillow": image, "file": tmp_path / "a.png"}[form]
    found = km.explain(model, given, target=2, against=0, size=8, mean=0, std=1)
    x, blurred = found.matrix.input, found.matrix.baseline
    assert blurred.diff().abs().mean() < 0.5 * x.diff().abs().mean()
    here, there = (float(model(z)[0, 2] - model(z)[0, 0]) for z in (x, blurred))
    record = found.to_dict()
    assert (record["baseline"], record["bias"]) == ("a blurred copy", pytest.approx(there))
    assert float(found.heatmap().sum()) == pytest.approx(here - there)
    assert record["inputs"][0]["of"] == "contribution"
    assert " at a blurred copy " in str(found)
    assert "bias" not in str(found)


PLAIN = {
    "when told": lambda: km.explain(convolutional(), picture(), baseline=None),
    "another rule": lambda: km.explain(convolutional(), picture(), rule="tangent"),
    "a spectrogram": lambda: km.explain(convolutional(1), picture(1), rate=100),
    "named entries": lambda: km.explain(convolutional(1), picture(1), labels=["a"] * 64),
    "a series": lambda: km.explain(nn.Flatten(), torch.rand(1, 1, 24, 7)),
    "a series, channels last": lambda: km.explain(nn.Flatten(), torch.rand(1, 24, 7, 1)),
    "a table of one row": lambda: km.explain(linear(), table(1), index=0),
    "a text": lambda: km.explain(llama(len(LETTERS)), "a cat", tokenizer=LETTERS),
    "ids": lambda: km.explain(llama(9), {"input_ids": torch.eye(3).long()}, index=1, at=-1),
    "sounds": lambda: km.explain(linear(), table(4).to_numpy(), index=1, rate=8),
}


@pytest.mark.parametrize("name", PLAIN)
def test_what_gets_no_baseline(name):
    found = PLAIN[name]()
    assert found.matrix.baseline is None
    assert not {"baseline", "why_no_baseline"} & found.to_dict().keys()


@pytest.mark.parametrize("form", ["frame", "file", "array", "tensor"])
def test_a_row_is_measured_from_its_table(form, tmp_path):
    frame, model = table(6), linear()
    frame.assign(cost=1.5).to_csv(tmp_path / "a.csv", index=False)
    rows = frame.to_numpy()
    given = {"frame": frame, "array": rows, "tensor": torch.tensor(rows)}.get(form)
    reading = {"label": "cost"} if form == "file" else {}
    found = km.explain(model, tmp_path / "a.csv" if reading else given, index=4, **reading)
    np.testing.assert_allclose(shares(found), model.weight[0].numpy() * (rows[4] - rows.mean(0)))
    assert "on average over the table's 6 rows" in str(found)


def test_a_long_table_gives_the_same_rows_every_time_and_none_with_a_gap():
    frame = table(130)
    frame.loc[5:20, "dose"] = np.nan
    first, second = (km.explain(linear(), frame, index=n).matrix for n in (0, 1))
    rows = first.baseline.reshape(-1, 3)
    assert 83 < len(rows) < 100
    assert first.provenance["baseline"] == f"{len(rows)} of the table's 130 rows"
    assert set(rows[:, 0].tolist()) < set(frame["age"])
    assert torch.equal(first.baseline, second.baseline)


@pytest.mark.parametrize("form", [torch.tensor, np.array])
@pytest.mark.parametrize("labels", [NAMES, pd.Index(NAMES), np.array(NAMES), {0: pd.Index(NAMES)}])
def test_a_backgrounds_columns_must_be_those_of_the_labels(form, labels):
    frame, model = table(3), linear()
    rows, options = form(frame.to_numpy()), {"index": 1, "labels": labels}
    found = km.explain(model, rows, baseline=frame, **options)
    assert found.to_dict()["inputs"][0]["columns"] == NAMES
    with pytest.raises(km.InvalidInput, match="'weight' in the baseline and 'age' in the labels"):
        km.explain(model, rows, baseline=frame[NAMES[::-1]], **options)


@pytest.mark.parametrize("form", [torch.tensor, np.array])
def test_a_baseline_is_normalised_if_the_input_is(form):
    options = {"baseline": form(np.full((1, 3, 8, 8), 0.75)), "size": 8, "mean": 0.5, "std": 0.25}
    for given, expected in ((Image.new("RGB", (8, 8)), 1), (picture(), 0.75)):
        found = km.explain(convolutional(), given, **options)
        assert found.matrix.baseline.unique().tolist() == [expected]


@pytest.mark.parametrize("reading", [{"label": "cost"}, {"label": 1}, {"ignore": ["cost"]}])
def test_a_background_needs_only_the_features(reading):
    frame, model = table(3), linear()
    full = frame.assign(cost=1.5)[["cost", *NAMES]]
    for baseline in (frame, full, pd.DataFrame(frame.to_numpy())):
        found = km.explain(model, full, index=1, baseline=baseline, **reading)
        np.testing.assert_allclose(found.matrix.baseline.reshape(3, 3), frame)
    with pytest.raises(km.InvalidInput, match="absent in the baseline and 'weight'"):
        km.explain(model, full, index=1, baseline=frame[NAMES[:2]], **reading)


def test_a_series_is_one_row():
    frame, model = table(4), linear()
    found = km.explain(model, frame.iloc[3], baseline=frame)
    expected = model.weight[0].numpy() * (frame.iloc[3] - frame.mean())
    np.testing.assert_allclose(shares(found), expected)
    assert found.to_dict()["inputs"][0]["columns"] == NAMES


@pytest.mark.parametrize("as_mapping", [True, False])
def test_token_ids_take_a_text_as_their_baseline(as_mapping):
    model, ids = llama(len(LETTERS)), LETTERS("a cat", return_tensors="pt").input_ids
    given = {"input_ids": ids} if as_mapping else ids
    found = km.explain(model, given, tokenizer=LETTERS, at=-1, baseline="a dog")
    assert found.matrix.baseline.flatten().tolist() == LETTERS("a dog").input_ids


def test_a_table_of_numbers_and_categories_is_a_background_too():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.city, self.numbers = nn.Embedding(3, 1), nn.Linear(3, 1)

        def forward(self, numbers, city):
            return self.numbers(numbers) + self.city(city[:, 0])

    model, cities = Mixed().double().requires_grad_(False), torch.tensor([[0], [1], [2], [2]])
    found = km.explain(model, (torch.ones(4, 3).double(), cities), index=1)
    effects = model.city.weight[cities[:, 0], 0]
    np.testing.assert_allclose(shares(found), [0, 0, 0, effects[1] - effects.mean()], atol=1e-12)


def branching(x):
    sharp = x.diff().abs().mean() > 0.2
    return (x.sin() if sharp else x.cos() * 2).sum((2, 3))


def undefined_when_smooth(x):
    return (x.diff().abs().mean((2, 3)) - 0.2).log()


@pytest.mark.parametrize("model", [branching, undefined_when_smooth])
def test_a_refused_default_gives_the_plain_matrix_and_the_users_own_raises(model, tmp_path):
    x = picture()
    found = km.explain(model, x)
    assert_close(found.matrix.dense(), km.matrix(model, x, found.matrix.classes).dense())
    why = found.to_dict()["why_no_baseline"]
    assert why.startswith("There is no baseline, as measuring from a blurred copy failed.")
    found.save(tmp_path / "page.html")
    drawn = "".join(text.get_text() for band in found.plot().subfigs for text in band.texts)
    for text in (str(found), drawn, (tmp_path / "page.html").read_text("utf-8")):
        assert why[:60] in text
    with pytest.raises(km.InvalidInput):
        km.explain(model, x, baseline="blur")


def test_a_default_that_equals_the_input_is_dropped():
    flat = km.explain(convolutional(), torch.full_like(picture(), 0.3))
    alike = km.explain(linear(), table(1).loc[[0, 0]], index=0)
    for found, words in ((flat, "a blurred copy"), (alike, "the table's 2 rows")):
        assert found.matrix.rule == "chord"
        assert f"the input equals {words}" in str(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "holds 4 samples. Choose one with --index"),
        ({"index": 4}, "from 0 to 3"),
        ({"index": -1}, "index must be a whole number"),
        ({"index": 0, "baseline": ""}, "no file or folder ''"),
        ({"index": 0, "labels": ["age"]}, "3 names"),
        ({"index": 0, "target": 7}, "7"),
        ({"index": 0, "baseline": 0, "rule": "tangent"}, "tangent"),
        ({"index": 0, "baseline": table(2).rename(columns={"age": "height"})}, "height"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(km.InvalidInput, match=message):
        km.explain(linear(), table(4), **options)


def test_a_misspelt_keyword_is_not_passed_over():
    with pytest.raises(TypeError, match="'taget'"):
        km.explain(linear(), table(1), taget=0)
    with pytest.raises(km.InvalidInput, match="labels="):
        km.explain(linear(), torch.ones(1, 3), label=NAMES)


def centred_logits(model, ids, **inputs):
    """Of each of `ids`, which end the text, from the position before it."""
    logits = model(**inputs).logits[0, -len(ids) :].detach()
    return (logits - logits.mean(1, keepdim=True))[range(len(ids)), ids]


@pytest.mark.parametrize("chat", [False, True])
def test_another_prompt_is_followed_by_the_same_answer(chat):
    tokenizer, model = letters(byte_fallback=False), llama(len(LETTERS), suppress_tokens=[2])
    tokenizer.chat_template = "say {{ messages[0].content }} now"
    options = {"tokenizer": tokenizer, "generate": 3, "chat": chat}
    found = km.explain(model, "a cat", baseline="a dog", **options)
    prompt = tokenizer("say a dog now" if chat else "a dog", add_special_tokens=not chat).input_ids
    ids = tokenizer("say a cat now" if chat else "a cat", add_special_tokens=not chat).input_ids
    answer = model.generate(torch.tensor([ids]), max_new_tokens=3)[0, -3:].tolist()
    expected = centred_logits(model, answer, input_ids=torch.tensor([prompt + answer[:-1]]))
    assert_close(found.matrix.bias, expected)
    assert "measured from 'a dog'" in str(found)
    with pytest.raises(km.InvalidInput, match="as many"):
        km.explain(model, "a cat", baseline="a mouse", **options)


def test_a_position_inside_the_prompt_cuts_the_baseline_too():
    model = llama(len(LETTERS))
    found = km.explain(model, "a cat", tokenizer=LETTERS, at=-2, against=5, baseline="a dog")
    logits = model(torch.tensor([LETTERS("a do").input_ids])).logits[0, -1].detach()
    assert_close(found.matrix.bias, logits[list(found.matrix.classes)])


def test_a_translation_changes_only_its_source():
    model = bart(len(LETTERS), suppress_tokens=[0, 1, 2])
    found = km.explain(model, "a cat", tokenizer=LETTERS, generate=3, baseline="a dog")
    written = model.generate(**LETTERS("a cat", return_tensors="pt"), max_new_tokens=3)
    inputs = dict(LETTERS("a dog", return_tensors="pt"), decoder_input_ids=written[:, :-1])
    assert_close(found.matrix.bias, centred_logits(model, written[0, 1:].tolist(), **inputs))
    found.plot()


@pytest.mark.parametrize(
    ("baseline", "pair"), [("[MASK]", ("[MASK] [MASK]", "[MASK]")), ("c c", ("c c", "c"))]
)
def test_a_token_replaces_both_texts_of_a_pair_and_a_text_the_first(baseline, pair):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    config = transformers.BertConfig(vocab_size=len(words), **SMALL)
    model = transformers.BertForSequenceClassification(config).double().eval()
    found = km.explain(model, "a b", context="c", tokenizer=tokenizer, baseline=baseline)
    logits = model(**tokenizer(*pair, return_tensors="pt")).logits[0].detach()
    assert_close(found.matrix.bias, logits[list(found.matrix.classes)])
    assert shares(found).sum() == pytest.approx(found.to_dict()["input"])


@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_a_longer_sound_is_cut_and_a_shorter_one_is_refused(tmp_path):
    (model, extractor), hum = ast(), 0.1 * np.sin(np.arange(RATE) / 9, dtype="float32")
    soundfile.write(tmp_path / "hum.wav", hum, RATE, "FLOAT")
    options = {"processor": extractor, "rate": RATE}
    found = km.explain(model, noise(0.5), baseline=tmp_path / "hum.wav", **options)
    features = extractor(hum[: RATE // 2], sampling_rate=RATE, return_tensors="pt")
    assert_close(found.matrix.bias, model(**features).logits[0, list(found.matrix.classes)])
    assert "at the start of hum.wav" in str(found)
    for baseline, message in ((hum[:4000], "at least as long"), ("blur", "of a sound")):
        with pytest.raises(km.InvalidInput, match=message):
            km.explain(model, noise(0.5), baseline=baseline, **options)


@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_a_number_fills_a_transcripts_sound_and_leaves_its_tokens():
    model, processor = whisper()
    found = km.explain(model, noise(0.5), processor=processor, rate=RATE, generate=2, baseline=0)
    columns = found.matrix.columns
    assert not found.matrix.baseline.flatten()[columns["input_features"]].any()
    assert not found.matrix.dense()[:, columns["decoder_input_ids"]].any()
