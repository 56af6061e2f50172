import json

import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

import knowmat as km
from knowmat.cli import main
from knowmat.inputs.pairs import TextPair, text_pairs
from tests.support import randomised

WORDS = ["<unk>", "<mask>", "Amy", "Bob", " Amy", " Bob", " met", " saw", ",", " so", " <mask>"]
TABLE = """clean,corrupt,target,against
"Amy met Bob, so","Bob met Amy, so", Amy, Bob
"Bob saw Amy, so Bob","Amy saw Bob, so Bob", Bob, Amy
"""
MODEL = """
import timm, torch

def build():
    torch.manual_seed(0)
    return timm.models.VisionTransformer(16, 8, num_classes=4, embed_dim=8, depth=1, num_heads=2)
"""


def words():
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?\w+|,"), "isolated")
    inner.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, unk_token="<unk>", mask_token="<mask>"
    )


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(kind, config):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = randomised(kind(config(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, **sizes)))
    model.save_pretrained("model")
    words().save_pretrained("model")
    return model


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["circuit", *arguments])
    return stopped.value.code, *capsys.readouterr()


def write(text, name="pairs.csv", encoding="utf-8"):
    with open(name, "w", encoding=encoding, newline="") as file:
        file.write(text)
    return name


@pytest.mark.parametrize(
    "table", [TABLE, TABLE.replace('", Amy, Bob', '",Amy,Bob')], ids=["as it is", "trimmed"]
)
def test_a_table_gives_what_python_does_in_every_format(table, capsys, tmp_path):
    model = saved(transformers.GPT2LMHeadModel, transformers.GPT2Config)
    outs = [part for ending in ("html", "json", "dot", "png") for part in ("-o", f"c.{ending}")]
    code, out, _ = run(capsys, "hf:model", write(table), *outs)
    rows = pd.read_csv(write(TABLE))
    texts = (
        [words()(text, return_tensors="pt") for text in rows[side]] for side in ("clean", "corrupt")
    )
    expected, found = km.circuit(model, *texts, [4, 5], [5, 4]), km.load("c.json")
    pd.testing.assert_frame_equal(found.nodes, expected.nodes, atol=1e-5)
    assert found.curve.kept.tolist() == pytest.approx(
        expected.faithfulness().kept.tolist(), abs=1e-4
    )
    assert code == 0 and "transformer.h.0.attn[1]" in out and "2 scored pairs" in out
    assert all((tmp_path / name).stat().st_size for name in outs[1::2])


def test_a_masked_model_is_read_at_its_mask(capsys):
    model = saved(transformers.BertForMaskedLM, transformers.BertConfig)
    table = write("clean,corrupt\nAmy met[MASK] so,Bob met[MASK] so\n")
    code, out, _ = run(capsys, "hf:model", table, "--target", "#2", "--json")
    logits = model(torch.tensor([[2, 6, 1, 9], [3, 6, 1, 9]])).logits[:, 2, 2].detach()
    assert code == 0 and json.loads(out)["effect"] == pytest.approx(
        float(logits[0] - logits[1]), abs=1e-5
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            "Amy met,Bob met Amy, Amy, Bob",
            "Line 4 of pairs.csv: clean has 2 tokens and corrupt has 3",
        ),
        ("Amy met,Amy met, Amy, Bob", "Line 4 of pairs.csv: clean and corrupt are the same"),
        ("Amy met,Bob met, Amy Bob, Bob", "Line 4 of pairs.csv: ' Amy Bob' is 2 tokens"),
        ("Amy met,Bob met, Amy,", "Line 4 of pairs.csv has no against"),
        ("Amy, so,Bob, so, Amy, Bob", "Line 4 of pairs.csv has more cells"),
        ('"Amy met,Bob met, Amy, Bob', "Cannot read line 4"),
    ],
)
def test_a_bad_row_is_named(row, message, capsys):
    saved(transformers.GPT2LMHeadModel, transformers.GPT2Config)
    code, _, err = run(capsys, "hf:model", write(TABLE + row))
    assert code == 1 and message in err


def test_images_pair_by_name_and_some_are_held_out(capsys, tmp_path):
    write(MODEL, "model.py")
    for folder, ending in ("clean", "png"), ("corrupt", "bmp"):
        (tmp_path / folder).mkdir()
        for name in "abc":
            pixels = torch.randint(255, (16, 16, 3), dtype=torch.uint8).numpy()
            Image.fromarray(pixels).save(f"{folder}/{name}.{ending}")
    for corrupt in "corrupt", "blur":
        assert (
            run(capsys, "model.py:build", "clean", corrupt, "--test", "1", "-o", "c.json")[0] == 0
        )
        found = km.load("c.json")
        assert (found.pairs, found.curve.pairs, found.curve.held_out) == (2, 1, True)
        assert "blocks.0.attn[1]" in found.nodes.index
    (tmp_path / "corrupt" / "b.bmp").unlink()
    assert (
        "clean has 'b', and corrupt has no image"
        in run(capsys, "model.py:build", "clean", "corrupt")[2]
    )
    assert "corrupt images after it" in run(capsys, "model.py:build", "clean")[2]
    assert (
        "Cannot draw to c.txt" in run(capsys, "model.py:build", "clean", "blur", "-o", "c.txt")[2]
    )


PAIRS = [
    ("Zoé met Bob, so", "Bob met Zoé, so", " Zoé", " Bob"),
    ('He said "a"', 'He said "b"', " a", " b"),
]
FRAME = pd.DataFrame(PAIRS, columns=["clean", "corrupt", "target", "against"])


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
@pytest.mark.parametrize(
    "save",
    [
        lambda: write(FRAME.to_csv()),
        lambda: write(FRAME.to_csv(sep=";", index=False, lineterminator="\r\n"), encoding="cp1252"),
        lambda: write(FRAME.to_csv(sep="\t", index=False), "pairs.txt", "utf-16"),
        lambda: write(
            "My pairs,,,\n\n" + FRAME.to_csv(index=False) + ",,,\n# The end\n", encoding="utf-8-sig"
        ),
        lambda: write(
            FRAME.iloc[:, ::-1].rename(columns={"corrupt": "Corrupted "}).assign(note="x").to_csv()
        ),
        lambda: write(FRAME[:1].to_csv(index=False) + FRAME[1:].to_csv(index=False)),
        lambda: FRAME.to_excel("pairs.xlsx") or "pairs.xlsx",
        lambda: FRAME.to_parquet("pairs.parquet") or "pairs.parquet",
    ],
)
def test_a_table_as_people_save_it(save, tmp_path):
    found = text_pairs(tmp_path / save())
    assert found == [TextPair(pair.place, *row) for pair, row in zip(found, PAIRS, strict=True)]


def test_columns_of_indices_a_space_before_a_number_and_columns_that_are_not_read(tmp_path):
    (pair,) = text_pairs(tmp_path / write("clean,corrupted,correct_idx,incorrect_idx\na,b,7,8"))
    assert (pair.target, pair.against) == ("#7", "#8")
    with pytest.warns(RuntimeWarning, match="no column against. Its column 'other'"):
        (pair,) = text_pairs(
            tmp_path / write('clean,corrupt,target,other\n"1 + 1 = ","1 + 2 = ",2,3')
        )
    assert (pair.clean, pair.corrupt) == ("1 + 1 = ", "1 + 2 = ")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n", "no header"),
        ("clean,corrupt\n", "no rows"),
        ("clean,corrupt,corrupted\n", "two columns"),
    ],
)
def test_a_table_that_holds_no_pairs(text, message, tmp_path):
    with pytest.raises(km.InvalidInput, match=message):
        text_pairs(tmp_path / write(text))
