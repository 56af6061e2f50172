import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import knowmat as km
from knowmat.cli import main
from tests.support import relative

transformers = pytest.importorskip("transformers")
soundfile = pytest.importorskip("soundfile")
RELEASED = Path(__file__).parents[1] / "promises" / "format-1"
SPOKEN = Path(__file__).with_name("spoken.flac")  # "The quick brown fox", by eSpeak NG.
PROMPT = "When Mary and John went to the store, John gave a drink to"
TINY = f"hf:{RELEASED / 'text-model'}"


@pytest.fixture
def explain(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["explain", *map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        assert stop.value.code == code, err
        if code:
            return err
        record = json.loads(out)
        assert record["residual"] < 1e-3
        assert Path(record["figure"]).stat().st_size > 5000
        return record

    return run


def hottest(record, input=0, row=None):
    """The token with the most heat, after the first."""
    found = record["inputs"][input]
    values = found["values"] if row is None else found["values"][row]
    return found["tokens"][1 + int(np.argmax(values[1:]))].strip()


@pytest.mark.parametrize(("flags", "rule"), [([], "secant"), (["--baseline", "none"], "chord")])
def test_an_image_models_numbers_add_up(explain, flags, rule):
    model = f"hf:{RELEASED / 'image-model'}"
    record = explain(model, RELEASED / "pictures/0.png", "--against", 1, *flags)
    assert record["rule"] == rule
    assert record["input"] + sum(record["biases"].values()) == pytest.approx(record["logit"], 1e-4)
    assert record["inputs"][0]["depths"][0]["total"] == pytest.approx(record["input"], abs=1e-5)
    assert np.asarray(Image.open(record["figure"])).std() > 10


def test_an_arrays_own_class_names_and_label_are_used(explain, tmp_path):
    (tmp_path / "net.py").write_text("import torch\nnet = torch.nn.Linear(4, 2)")
    np.savez("data.npz", x=np.ones((3, 4), "float32"), y=[0, 1, 0], classes=["cat", "dog"])
    record = explain("net.py:net", "data.npz", "--index", 1, "--target", "cat", "-o", "a.html")
    assert (record["target"], record["label"]) == (0, 1)
    assert "true label: dog" in Path("a.html").read_text("utf-8")


def test_a_row_is_measured_from_its_own_table_or_from_another_that_is_read_alike(explain, tmp_path):
    (tmp_path / "net.py").write_text("import torch\nnet = torch.nn.Identity()")
    Path("a.csv").write_text("age,cost,dose\n50,7,1\n60,8,2\n70,9,6\n")
    Path("b.csv").write_text("age,cost,dose\n20,7,1\n")
    row = "net.py:net", "a.csv", "--index", 2, "--label", "cost"
    for flags, start in (([], 60), (["--baseline", "b.csv"], 20), (["--baseline", "5"], 5)):
        record = explain(*row, *flags)
        assert record["bias"] == pytest.approx(start)
        assert record["inputs"][0]["values"] == pytest.approx([70 - start, 0])
    assert "a.csv holds 3 samples" in explain(*row[:2], *row[4:], code=1)
    Path("c.csv").write_text("c=a,c=b\n1,0\n0,1\n")
    for flags, columns in (([], ["c"]), (["--columns"], ["c=a", "c=b"])):
        assert (
            explain("net.py:net", "c.csv", "--index", 0, *flags)["inputs"][0]["columns"] == columns
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([TINY], "Give one input"),
        ([TINY, "a film", "--target", "a fine"], "is 2 tokens"),
        ([TINY, "a film", "--prompt", "fine"], "--prompt"),
        ([TINY, "a film", "--chat"], "no chat template"),
        ([TINY, "a film", "--generate", 1025], "from 1 to 1024"),
        ([TINY, "a film", "--generate", 1000], "Generate fewer"),
        ([TINY, "a film", "--at", "zebra"], "no position 'zebra'"),
        ([TINY, "a " * 9000], "Shorten it"),
        ([TINY, "a film", "-o", "a.csv"], ".html"),
        ([TINY, SPOKEN], "takes texts"),
        ([TINY, "a film", "--baseline", "blur"], "baseline of a text"),
    ],
)
def test_a_mistake_gives_one_message(explain, arguments, message):
    assert message in explain(*arguments, code=1)


def test_each_token_of_an_answer_has_the_row_of_its_own_call():
    found = km.explain(TINY, "a fine film", generate=3)
    ids = found.matrix.provenance["inputs"][0]["ids"]
    count = found.matrix.shape[0]
    assert count > 1
    for place in range(count):
        alone = km.explain(TINY, "a fine film", generate=3, at=place)
        row, width = alone.matrix.rows([alone.target])[0], len(ids) - count + place + 1
        together = found.matrix.dense()[place]
        assert_close(torch.cat([together[:width], together[-1:]]), row, atol=1e-5, rtol=1e-4)
        assert not together[width:-1].any()


def test_a_sound_past_the_limit_is_refused_before_it_is_read(explain, tmp_path):
    (tmp_path / "net.py").write_text("import torch\nnet = torch.nn.Identity()")
    soundfile.write("long.wav", np.zeros(31_000), 1000)
    assert "limit for a sound is 30" in explain("net.py:net", "long.wav", code=1)
    Path("bad.wav").write_text("no sound")
    assert "not a sound" in explain("net.py:net", "bad.wav", code=1)


@pytest.mark.usefixtures("hub")
class TestPretrained:
    def test_gpt2s_token_columns_are_the_sums_over_its_embeddings(self):
        lm = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
        tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
        found = km.explain(lm, PROMPT, tokenizer=tokenizer, target=" Mary", against=" John")
        encoding, classes = tokenizer(PROMPT, return_tensors="pt"), [found.target, found.against]
        embeddings = lm.get_input_embeddings()(encoding["input_ids"])
        by_hand = km.matrix(lambda e: lm(inputs_embeds=e).logits[:, -1], embeddings, classes)
        assert relative(found.matrix.rows(classes), by_hand.grouped("token")) < 1e-4
        direct = km.matrix(lm, encoding, classes, at=-1)
        assert relative(direct.dense(), by_hand.grouped("token")) < 1e-4
        assert direct.to_pandas().columns[1] == " Mary"
        assert (found.heatmap().argmax(), found.heatmap().argmin()) == (1, 3)

    def test_a_chat_answer(self, explain):
        question = ["What is the capital of France?", "--chat", "--generate", 10]
        record = explain("hf:HuggingFaceTB/SmolLM2-135M-Instruct", *question)
        assert record["answer"].startswith("The capital of France is Paris")
        assert hottest(record, row=3) == "France"

    def test_a_translation_has_encoder_and_decoder_tokens_apart(self, explain):
        record = explain(
            "hf:google-t5/t5-small", "translate English to German: The house is small."
        )
        assert record["answer"].strip() == "Das Haus ist klein."
        assert [found["key"] for found in record["inputs"]] == ["input_ids", "decoder_input_ids"]
        assert (hottest(record, row=1), hottest(record, row=3)) == ("house", "small")

    def test_a_masked_word(self, explain):
        record = explain("hf:google-bert/bert-base-uncased", "The capital of France is [MASK].")
        assert record["classes"][0]["name"] == "paris"
        assert hottest(record) in ("capital", "france")

    def test_a_tag(self, explain):
        record = explain("hf:dslim/bert-base-NER", "Ada flew from Paris to Oslo.", "--at", "Paris")
        assert (record["classes"][0]["name"], hottest(record)) == ("B-LOC", "Paris")

    def test_an_answer_in_a_passage(self, explain):
        passage = ["--context", "Tom lives in Rome. Ada lives in Oslo.", "--against", "Rome"]
        model = "hf:distilbert/distilbert-base-cased-distilled-squad"
        record = explain(model, "Where does Ada live?", *passage)
        assert [output["name"] for output in record["classes"]] == ["Oslo", "Rome"]
        assert record["logit"] > 0

    @pytest.mark.parametrize("model", ["facebook/wav2vec2-base-960h", "openai/whisper-tiny"])
    def test_spoken_words_are_found_in_their_order(self, explain, model):
        record = explain(f"hf:{model}", SPOKEN)
        assert "quick" in record["answer"].lower()
        peaks = np.array(record["inputs"][0]["values"])[:3, 0].argmax(1)
        assert peaks[0] < peaks[1] < peaks[2]
