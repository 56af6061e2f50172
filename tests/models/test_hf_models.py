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
    assert "".join(prepared.about.columns.tokens) == text
    assert len(prepared.about.columns.tokens) == ids.shape[1]
    assert gpt.about([262]).provenance()["class_names"] == {"262": " the"}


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


@pytest.mark.parametrize("base", ["BertForSequenceClassification", "BertForMaskedLM"])
def test_a_lora_adapter_is_merged_into_its_base(tmp_path, base):
    peft = pytest.importorskip("peft")
    (tmp_path / "base").mkdir()
    tiny_bert(getattr(transformers, base), tmp_path / "base")
    network = transformers.BertForSequenceClassification.from_pretrained(
        tmp_path / "base", num_labels=3, ignore_mismatched_sizes=True
    )
    # A masked model has no pooler, so the adapter must bring one.
    settings = peft.LoraConfig(
        task_type="SEQ_CLS", r=2, init_lora_weights=False, modules_to_save=["pooler"]
    )
    tuned = peft.get_peft_model(network, settings).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    model = ModelSpec(f"hf:{tmp_path}/adapter").load()
    expected = tuned(input_ids=torch.tensor([[2, 6, 7, 8, 3]])).logits
    assert relative(model.module(model.embed("Fine films")[0]), expected) < 1e-5
    assert len(model.class_names) == 3

    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(km.InvalidInput, match=r"adapter for .*base_model_name_or_path"):
        ModelSpec(f"hf:{tmp_path}/adapter").load()


def test_a_language_models_adapter_changes_its_logits(tmp_path):
    peft = pytest.importorskip("peft")
    tiny_bert(transformers.BertModel, tmp_path)  # For its tokenizer.
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2)
    randomised(transformers.GPT2LMHeadModel(config)).save_pretrained(tmp_path)
    settings = peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=True)
    tuned = peft.get_peft_model(transformers.GPT2LMHeadModel.from_pretrained(tmp_path), settings)
    tuned.eval().save_pretrained(tmp_path / "adapter")
    model, base = (ModelSpec(f"hf:{tmp_path}/{part}").load() for part in ("adapter", ""))
    x = model.embed("a film")[0]
    assert relative(model.module(x), tuned(inputs_embeds=x).logits[:, -1]) < 1e-5
    assert relative(model.module(x), base.module(x)) > 1e-3


@pytest.mark.parametrize("kind", ["Bart", "T5"])
def test_an_encoder_decoder_classifier_credits_both_of_its_readings(tmp_path, kind):
    tiny_bert(transformers.BertModel, tmp_path)  # For its tokenizer, which ends a text with 3.
    sizes = {"num_layers": 1, "num_heads": 2, "d_kv": 4, "d_ff": 8}
    if kind == "Bart":
        own = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
        sizes = {f"{part}_{k}": v for part in ("encoder", "decoder") for k, v in own.items()}
        sizes["scale_embedding"] = True
    ends = {"pad_token_id": 0, "eos_token_id": 3, "decoder_start_token_id": 3}
    config = getattr(transformers, f"{kind}Config")(vocab_size=9, d_model=8, **ends, **sizes)
    network = randomised(getattr(transformers, f"{kind}ForSequenceClassification")(config))
    network.save_pretrained(tmp_path)
    store = km.compute(f"hf:{tmp_path}", (), tmp_path / "out", text="a fine film", rule="tangent")
    # Each token occurs once, so its gradient × input is that of its row of the embedding table.
    ids, table = [2, 5, 6, 7], network.get_input_embeddings().weight.requires_grad_()
    logits = network(torch.tensor([[*ids, 3]])).logits[0]
    expected = (torch.autograd.grad(logits[1], table)[0] * table)[ids].sum(1)
    assert relative(store["a fine film"].logits, logits) < 1e-5
    assert relative(store["a fine film"].grouped("token")[1, :4], expected) < 1e-4


def test_a_folder_that_is_no_model_is_not_blamed_on_the_network(tmp_path):
    with pytest.raises(km.InvalidInput, match="save_pretrained"):
        ModelSpec(f"hf:{tmp_path}").load()


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    def missing(*args, **options):
        raise ImportError(
            "\nIts tokenizer requires the MeCab library. Check out the\ninstructions."
        )

    transformers.GPT2Config(architectures=["GPT2LMHeadModel"]).save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", missing)
    with pytest.raises(km.KnowmatError, match=r"the MeCab library\. Install"):
        ModelSpec(f"hf:{tmp_path}").load()
