import pytest
import torch
from PIL import Image

import knowmat as km
from knowmat.inputs import open_inputs
from knowmat.models import ModelSpec
from tests.support import randomised, relative

transformers = pytest.importorskip("transformers")
GPT = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def gpt(hub):
    return ModelSpec(f"hf:{GPT}").load()


def test_a_language_model_gives_the_next_tokens_logits(gpt):
    text = "Le café 猫,\nthe Eiffel Tower is in"
    prepared = gpt.prepare(open_inputs(text=text)[0])
    ids = gpt.tokenizer(text, return_tensors="pt")["input_ids"]
    assert relative(gpt.module(prepared.x), gpt.module.wrapped(ids).logits[:, -1]) < 1e-6
    assert "".join(prepared.provenance["tokens"]) == text
    assert len(prepared.provenance["tokens"]) == ids.shape[1]
    assert gpt.provenance([262])["class_names"] == {"262": " the"}


def test_texts_past_the_limit_and_pictures_are_refused(gpt):
    assert gpt.embed(" a" * 1024)[0].shape[1] == 1024
    with pytest.raises(km.TooLarge, match="1,024 tokens"):
        gpt.embed(" a" * 1025)
    with pytest.raises(km.InvalidInput, match="--text"):
        gpt.prepare(open_inputs([Image.new("RGB", (4, 4))])[0])


def tiny_bert(kind, folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fine", "film", "##s"]
    (folder / "vocab.txt").write_text("\n".join(words))
    transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=9, num_hidden_layers=1, id2label={0: "bad", 1: "good"}, **sizes
    )
    network = randomised(kind(config))
    network.save_pretrained(folder)
    return network


def test_a_sequence_classifier_loads_from_a_folder(tmp_path):
    network = tiny_bert(transformers.BertForSequenceClassification, tmp_path)
    model = ModelSpec(f"hf:{tmp_path}").load()
    x, tokens = model.embed("Fine films")
    assert tokens == ["[CLS]", " fine", " film", "s", " [SEP]"]
    assert relative(model.module(x), network(torch.tensor([[2, 6, 7, 8, 3]])).logits) < 1e-6
    assert model.class_names == ("bad", "good")


def test_a_model_with_no_head_is_refused(tmp_path):
    tiny_bert(transformers.BertModel, tmp_path)
    with pytest.raises(km.InvalidInput, match="is a BertModel"):
        ModelSpec(f"hf:{tmp_path}").load()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViT", {"size": {"height": 48, "width": 64}}),
        ("ConvNext", {"size": {"shortest_edge": 224}, "crop_pct": 0.875}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("Bit", {}),
        ("DeiT", {}),
        ("MobileViT", {}),
    ],
)
def test_image_preprocessing_equals_the_processors_or_is_refused(tmp_path, photos, kind, options):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    network = transformers.ResNetForImageClassification(config).eval()
    processor = getattr(transformers, f"{kind}ImageProcessor")(**options)
    for part in (network, processor):
        part.save_pretrained(tmp_path)
    if kind == "MobileViT":  # It turns RGB into BGR.
        with pytest.raises(km.InvalidInput, match="does more than resize"):
            ModelSpec(f"hf:{tmp_path}").load()
        return
    model = ModelSpec(f"hf:{tmp_path}").load()
    for sample in open_inputs(photos[:3]):
        x = model.prepare(sample).x
        theirs = processor(Image.open(sample.file), return_tensors="pt")["pixel_values"]
        # The processor resizes with torchvision, which rounds otherwise than Pillow.
        assert (x - theirs).abs().max() * min(model.preprocessing.std) < 2.5 / 255
        assert torch.equal(model.module(x), network(x).logits)
