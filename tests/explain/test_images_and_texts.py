"""Models that take an image beside a text, and embedding models. Each equals its own library."""

import numpy as np
import pytest
import torch
import transformers as hf
from matplotlib.text import Text
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel
from torch.testing import assert_close

import knowmat as km
from knowmat.models.own_output import example_picture

PICTURE = example_picture().resize((48, 32))
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
SEEING = SMALL | {"image_size": 32, "patch_size": 8}
SQUARE = {"size": {"height": 32, "width": 32}, "do_center_crop": False}
TEMPLATE = (
    "{% for part in messages[0].content %}{% if part is string %}{{ part }}"
    "{% elif part.type == 'image' %}MARK{% else %}{{ part.text }}{% endif %}{% endfor %} Bot:"
)


def letters(**marks):
    vocabulary = {name: n for n, name in enumerate(sorted(ByteLevel.alphabet()))}
    ends = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return hf.GPT2Tokenizer(vocab=vocabulary, merges=[], extra_special_tokens=marks, **ends)


def text_config(tokenizer, **more):
    ids = {
        f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")
    }
    return SMALL | ids | {"vocab_size": len(tokenizer), "initializer_range": 0.3} | more


def gemma():
    tokenizer = letters(boi_token="<boi>", eoi_token="<eoi>", image_token="<img>")
    config = hf.Gemma3Config(
        vision_config=SEEING,
        text_config=text_config(tokenizer, num_key_value_heads=2, head_dim=8),
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
    )
    model = hf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    images = hf.Gemma3ImageProcessor(size=SQUARE["size"])
    return model, hf.Gemma3Processor(images, tokenizer, TEMPLATE.replace("MARK", "<boi>"), 4)


def llava():
    tokenizer = letters(image_token="<img>")
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**SEEING),
        text_config=hf.LlamaConfig(**text_config(tokenizer)),
        image_token_index=tokenizer.image_token_id,
        vision_feature_layer=-1,
    )
    options = {
        "patch_size": 8,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    }
    template = TEMPLATE.replace("MARK", "<img>")
    return hf.LlavaForConditionalGeneration(config), hf.LlavaProcessor(
        hf.CLIPImageProcessor(**SQUARE), tokenizer, chat_template=template, **options
    )


def qwen():
    marks = {
        "image_token": "<img>",
        "video_token": "<vid>",
        "vision_start_token": "<v>",
        "vision_end_token": "</v>",
    }
    tokenizer = letters(**marks)
    linear = {
        "linear_key_head_dim": 4,
        "linear_value_head_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    }
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 1.0,
        "mrope_section": [2, 1, 1],
    }
    layers = {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "rope_parameters": rope,
    }
    config = hf.Qwen3_5Config(
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "patch_size": 8,
            "out_hidden_size": 16,
            "num_position_embeddings": 16,
        },
        text_config=text_config(tokenizer, num_key_value_heads=2, head_dim=8, **linear, **layers),
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    images = hf.Qwen2VLImageProcessor(
        patch_size=8, size={"shortest_edge": 256, "longest_edge": 4096}
    )
    template = TEMPLATE.replace("MARK", "<v><img></v>")
    return hf.Qwen3_5ForConditionalGeneration(config), hf.Qwen3VLProcessor(
        images, tokenizer, hf.Qwen3VLVideoProcessor(), template
    )


def smolvlm(crops=False):
    tokenizer = letters()
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    images = hf.Idefics3ImageProcessor(do_image_splitting=crops, **sizes)
    processor = hf.Idefics3Processor(images, tokenizer, 16, TEMPLATE.replace("MARK", "<image>"))
    config = hf.Idefics3Config(
        vision_config=SEEING,
        text_config=hf.LlamaConfig(**text_config(tokenizer)),
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=1,
    )
    return hf.Idefics3ForConditionalGeneration(config).eval(), processor


def blip():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[DEC]", *"abcdefgh"]
    tokenizer = hf.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    text = SMALL | {
        "vocab_size": len(words),
        "bos_token_id": 5,
        "sep_token_id": 0,
        "encoder_hidden_size": 16,
        "initializer_range": 0.3,
    }
    config = hf.BlipConfig(text_config=text, vision_config=SEEING | {"initializer_range": 0.1})
    return hf.BlipForConditionalGeneration(config), hf.BlipProcessor(
        hf.BlipImageProcessor(size=SQUARE["size"]), tokenizer
    )


def matcher(kind):
    tokenizer, name = letters(), kind.__name__.removesuffix("Model")
    config = getattr(hf, f"{name}Config")(
        text_config=text_config(tokenizer, max_position_embeddings=16), vision_config=SEEING
    )
    images = getattr(hf, f"{name}ImageProcessor")(**SQUARE)
    return kind(config).eval(), getattr(hf, f"{name}Processor")(images, tokenizer)


def by_name(model, processor, folder):
    model.save_pretrained(folder), processor.save_pretrained(folder)
    return f"hf:{folder}"


def centred(logits):
    return logits - logits.mean(-1, keepdim=True)


@pytest.mark.parametrize("build", [gemma, llava, qwen, smolvlm])
@torch.no_grad()
def test_a_vision_language_model(build, tmp_path):
    model, processor = build()
    model.eval(), PICTURE.save(tmp_path / "picture.png")
    turn = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Is it? Say."}]}
    ]
    inputs = processor(
        text=[processor.apply_chat_template(turn)], images=[PICTURE], return_tensors="pt"
    )
    own = model.generate(
        **inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    expected = centred(torch.cat(own.logits))[range(3), own.sequences[0, -3:]]
    name, options = by_name(model, processor, tmp_path), {"chat": True, "generate": 3}
    held = km.explain(model, "Is it? Say.", processor=processor, image=PICTURE, **options)
    for found in held, km.explain(name, "Is it? Say.", image=tmp_path / "picture.png", **options):
        assert_close(found.matrix.logits, expected, atol=1e-4, rtol=0)
    heat = held.heatmap()["pixel_values"]
    assert heat.shape == (3, 32, 48 if build is qwen else 32) and heat.any()
    assert set(held.sources()["text"]) == {"Is it?", "Say."}
    assert held.check(20)["part"].str.startswith("image: y").sum() == 16
    held.save(tmp_path / "page.html")

    text = km.explain(model, "The sky", tokenizer=processor.tokenizer)
    logits = centred(model(**processor.tokenizer("The sky", return_tensors="pt")).logits[0, -1])
    assert_close(text.matrix.logits, logits.topk(5).values)


@pytest.mark.parametrize("build", [gemma, llava, qwen])
def test_a_sentence_before_the_image_is_really_removed(build):
    torch.manual_seed(0)
    model, processor = build()
    mark = {gemma: "<boi>", llava: "<img>", qwen: "<v><img></v>"}[build]
    options = {"processor": processor, "image": PICTURE, "answer": "ab"}
    text = f"Go. See it. Now look {mark} Say."
    whole, without = (
        km.explain(model.eval(), own, **options) for own in (text, text.replace("See it.", ""))
    )
    checked = whole.check(30).set_index("part")
    fall = whole.matrix.logits.sum() - without.matrix.logits.sum()
    assert checked["real"]["See it."] == pytest.approx(float(fall), abs=1e-4)
    assert checked["estimate"].all()


@pytest.mark.parametrize("options", [{}, {"answer": "ab"}])
def test_a_figure_shows_the_image_and_not_the_tokens_that_keep_its_place(options):
    model, processor = smolvlm()
    figure = km.explain(model, "Say.", processor=processor, image=PICTURE, **options).plot()
    texts = [text.get_text() for text in figure.findobj(Text) if text.get_visible()]
    assert [text for text in texts if "<image>" in text] == ["16×<image>"]
    assert "image" in texts  # The title of the photograph.


def test_an_image_in_crops_is_shown_crop_by_crop():
    model, processor = smolvlm(crops=True)
    found = km.explain(model, "Say.", processor=processor, image=PICTURE, answer="a")
    heat = found.heatmap()["pixel_values"][0]
    crop, y, x = torch.unravel_index(heat.argmax(), (5, 32, 32))
    assert f"frame {crop}, y {y}, x {x}" in str(found)
    assert np.shape(found.to_dict()["inputs"][0]["values"])[1:] == (3 * 33 - 1, 2 * 33 - 1)


@pytest.mark.parametrize("text", [None, "a b"])
@torch.no_grad()
def test_blip_writes_a_caption(text, tmp_path):
    model, processor = blip()
    inputs = processor(images=PICTURE, text=text, return_tensors="pt")
    own = model.eval().generate(
        **inputs, max_new_tokens=2, output_logits=True, return_dict_in_generate=True
    )
    given = {"input": text, "image": PICTURE} if text else {"input": PICTURE}
    found = km.explain(by_name(model, processor, tmp_path), generate=2, **given)
    assert_close(found.matrix.logits, centred(torch.cat(own.logits)).amax(1), atol=1e-4, rtol=0)
    assert found.heatmap()["pixel_values"].shape == (2, 32, 32)
    with pytest.raises(km.InvalidInput, match="needs an image"):
        km.explain(model, "a b", processor=processor)


@pytest.mark.parametrize("kind", [hf.CLIPModel, hf.SiglipModel])
@torch.no_grad()
def test_one_image_against_several_prompts(kind, tmp_path):
    (model, processor), prompts = matcher(kind), ["a cat</s>", "a red car</s>"]
    padding = (
        {"padding": True} if kind is hf.CLIPModel else {"padding": "max_length", "max_length": 16}
    )
    inputs = processor(text=prompts, images=PICTURE, return_tensors="pt", **padding)
    expected = model(**inputs).logits_per_image[0]
    found = km.explain(
        by_name(model, processor, tmp_path), PICTURE, prompts=prompts, target=prompts[0]
    )
    assert_close(found.matrix.logits, expected, atol=0.02, rtol=0)  # Two libraries resize.
    assert found.heatmap().shape == (32, 32) and found.to_dict()["baseline"] == "a blurred copy"
    held = km.explain(
        lambda **given: model(**given).logits_per_image, inputs, target=0, hold=["input_ids"]
    )
    assert_close(held.matrix.logits, expected)
    assert held.check(2)["kind"].tolist() == ["input"] * 2 + ["head"] * 2
    for bad, message in ([], "Give each with --prompt"), (["a" * 17], "more than 16 tokens"):
        with pytest.raises(km.KnowmatError, match=message):
            km.explain(model, PICTURE, processor=processor, prompts=bad)


def test_two_texts_are_as_close_as_sentence_transformers_says(hub):
    library = pytest.importorskip("sentence_transformers")
    name, texts = (
        "sentence-transformers/all-MiniLM-L6-v2",
        ["A dog runs on the beach.", "The puppy is by the sea."],
    )
    found, own = (
        km.explain(f"hf:{name}", texts[0], context=texts[1]),
        library.SentenceTransformer(name),
    )
    assert float(found.matrix.logits) == pytest.approx(
        float(own.similarity(*map(own.encode, texts))), abs=1e-5
    )
    first, second = found.to_dict()["inputs"]
    assert (
        "".join(first["tokens"]).strip().startswith("[CLS] a dog") and " puppy" in second["tokens"]
    )
    assert len(found.check(2)) == 4
    with pytest.raises(km.TooLarge, match="only the first 256"):
        km.explain(f"hf:{name}", "word " * 300, context="word")


@pytest.mark.parametrize(
    ("pooling", "options"),
    [
        ("cls", {"truncate_dim": 3}),
        ("max", {"prompts": {"query": "query: "}, "default_prompt_name": "query"}),
        ("lasttoken", {}),
        (("mean", "cls"), {}),
    ],
)
def test_other_poolings_and_a_dense_layer(pooling, options, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    parts = pytest.importorskip("sentence_transformers.models")
    tokenizer = letters()
    by_name(hf.BertModel(hf.BertConfig(**text_config(tokenizer))), tokenizer, tmp_path / "bert")
    modules = (
        parts.Transformer(str(tmp_path / "bert")),
        parts.Pooling(16, pooling),
        parts.Normalize(),
        parts.Dense(16 if isinstance(pooling, str) else 32, 4),
    )
    own = library.SentenceTransformer(modules=modules, **options)
    own.save(str(tmp_path / "own"), create_model_card=False)
    config = hf.AutoConfig.from_pretrained(tmp_path / "own", architectures=["BertForMaskedLM"])
    config.save_pretrained(tmp_path / "own")  # As many are published.
    found = km.explain(f"hf:{tmp_path / 'own'}", "a cat", context="some dogs")
    assert float(found.matrix.logits) == pytest.approx(
        float(own.similarity(own.encode("a cat"), own.encode("some dogs"))), abs=1e-5
    )


@torch.no_grad()
def test_two_images_are_as_close_as_dinov2_says(hub, photos):
    name = "facebook/dinov2-small"
    inputs = hf.AutoImageProcessor.from_pretrained(name)(
        [Image.open(p) for p in photos[:2]], return_tensors="pt"
    )
    expected = torch.cosine_similarity(
        *hf.AutoModel.from_pretrained(name)(**inputs).pooler_output, 0
    )
    found = km.explain(f"hf:{name}", photos[0], image=photos[1])
    assert float(found.matrix.logits) == pytest.approx(float(expected), abs=2e-3)
    assert [heat.shape for heat in found.heatmap().values()] == [(224, 224)] * 2
