"""Adapters give peft's own output, whether they are held or named."""

import pytest
import torch
from PIL import Image

import knowmat as km
from tests.models.hf_support import (
    TEXT,
    WORDS,
    T,
    assert_explains,
    centred,
    encoded,
    explained,
    greedy,
    tiny,
    tokenizer,
)
from tests.support import relative

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def tune(tmp_path):
    """Saves a base model, and returns peft's model on it with the name of the saved adapter."""

    def tuned(kind, settings, base=None, words=None, processor=None, **options):
        for part in (tiny(base or kind), processor or tokenizer()):
            part.save_pretrained(tmp_path / "base")
        network = getattr(T, kind).from_pretrained(tmp_path / "base", **options)
        if words is not None:
            network.resize_token_embeddings(len(words), mean_resizing=False)
            words.save_pretrained(tmp_path / "adapter")
        model = peft.get_peft_model(network, settings).eval()
        with torch.no_grad():
            for weight in (p for p in model.parameters() if p.requires_grad):
                weight.add_(0.3 * torch.randn_like(weight))
        model.save_pretrained(tmp_path / "adapter")
        return model, f"hf:{tmp_path}/adapter"

    return tuned


def lora(**options):
    return peft.LoraConfig(r=2, **options)


@pytest.mark.parametrize(
    "settings",
    [
        lora(task_type="CAUSAL_LM", target_modules=["embed_tokens"]),
        lora(task_type="CAUSAL_LM", target_modules=["lm_head", "q_proj"]),
        lora(task_type="CAUSAL_LM", modules_to_save=["lm_head"]),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["tied input", "tied output", "whole head", "prefix", "prompt"],
)
def test_a_language_models_adapter(tune, settings, tmp_path):
    model, name = tune("LlamaForCausalLM", settings)
    own = model(**encoded()).logits[0, -1]
    for given in (model, name):
        assert_explains(explained(given), centred(own))
    stored = km.compute(name, (), tmp_path / "out", text=TEXT, classes="all")[TEXT]
    assert relative(stored.logits, own) < 1e-5
    written = greedy(lambda ids: model(input_ids=ids).logits, encoded().input_ids, 3)
    assert relative(explained(model, generate=4).matrix.logits[:3], written) < 1e-5


def test_an_adapter_that_only_some_tokens_switch_on_is_not_lost(tune, tmp_path):
    settings = lora(task_type="CAUSAL_LM", alora_invocation_tokens=[WORDS.index("fine")])
    model, name = tune("LlamaForCausalLM", settings)
    assert_explains(explained(name), centred(model(**encoded()).logits[0, -1]))
    with pytest.raises(km.KnowmatError, match="other logits from its input embeddings"):
        km.compute(name, (), tmp_path / "out", text=TEXT)


def test_a_learned_prompt_does_not_shift_the_tags(tune):
    settings = peft.PromptTuningConfig(task_type="TOKEN_CLS", num_virtual_tokens=3)
    model, name = tune("BertForTokenClassification", settings, "BertModel", num_labels=4)
    for given in (model, name):
        assert_explains(explained(given, at="fine"), model(**encoded()).logits[0, 3 + 2])


@pytest.mark.parametrize("kind", ["lora", "prefix"])
def test_an_adapter_for_t5(tune, kind):
    settings = lora(task_type="SEQ_2_SEQ_LM")
    if kind == "prefix":
        settings = peft.PrefixTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=3)
    model, name = tune("T5ForConditionalGeneration", settings)
    start = torch.zeros(1, 1, dtype=torch.long)
    own = greedy(lambda ids: model(**encoded(), decoder_input_ids=ids).logits, start, 1)
    assert relative(explained(name, generate=1).matrix.logits, own) < 1e-5


def test_an_adapter_brings_the_head_of_a_headless_vit(tune):
    processor = T.ViTImageProcessor(size={"height": 16, "width": 16})
    targets = r".*\.(query|q_proj)"
    settings = lora(target_modules=targets, modules_to_save=["classifier"])
    model, name = tune(
        "ViTForImageClassification", settings, "ViTModel", processor=processor, num_labels=5
    )
    picture = Image.radial_gradient("L").convert("RGB").resize((16, 16))
    own = model(**processor(picture, return_tensors="pt")).logits
    assert_explains(km.explain(name, picture), own)


@pytest.mark.parametrize(
    "options",
    [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [11]}],
)
def test_an_adapter_with_an_added_token(tune, options):
    (words := tokenizer()).add_tokens(["noir"])
    model, name = tune("LlamaForCausalLM", lora(task_type="CAUSAL_LM", **options), words=words)
    own = model(**words("a film noir", return_tensors="pt")).logits[0, -1]
    assert_explains(explained(name, "a film noir"), centred(own))
