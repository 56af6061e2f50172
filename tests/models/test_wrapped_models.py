"""What is explained is the model that the user holds, whatever it has inside."""

import pytest
import torch
from PIL import Image
from torch import nn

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
from tests.support import randomised, relative


class Head(nn.Module):
    def __init__(self, inner, outputs=2):
        super().__init__()
        self.inner, self.head = inner, randomised(nn.Linear(8, outputs))

    def states(self, ids, mask=None):
        return self.inner(ids, attention_mask=mask, output_hidden_states=True).hidden_states[-1]

    def forward(self, ids, mask):
        return self.head(self.states(ids, mask).mean(1))


class EachToken(Head):
    def forward(self, input_ids, **others):
        return {"logits": self.head(self.states(input_ids))}


class Changed(nn.Module):
    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change = inner, change

    def forward(self, **inputs):
        return self.change(self.inner(**inputs).logits)


@pytest.mark.parametrize("kind", ["GPT2LMHeadModel", "BertModel", "BertForSequenceClassification"])
def test_a_users_head_is_explained(kind):
    model, inputs = Head(tiny(kind, id2label={0: "bad", 1: "good"})).double().eval(), encoded()
    found = explained(model, names=["no", "yes"])
    own = model(inputs.input_ids, inputs.attention_mask)
    assert_explains(found, own, 1e-12)
    direct = km.matrix(model, (inputs.input_ids, inputs.attention_mask), found.matrix.classes)
    assert relative(found.matrix.dense(), direct.dense()) < 1e-9
    assert found.matrix.layers == direct.layers
    assert found.matrix.provenance["class_names"] == {"0": "no", "1": "yes"}
    with pytest.raises(km.InvalidInput, match="3 names"):
        explained(model, names=["a", "b", "c"])


def test_a_subclass_and_a_replaced_head_are_not_taken_for_language_models():
    class Pooled(T.GPT2LMHeadModel):
        def forward(self, input_ids):
            return super().forward(input_ids).logits[:, :, :3].mean(1)

    model = randomised(Pooled(tiny("GPT2LMHeadModel").config))
    assert_explains(explained(model), model(encoded().input_ids))
    model = tiny("GPT2LMHeadModel")
    model.lm_head = nn.Linear(8, 2)
    assert_explains(explained(model, at=-1), model(**encoded()).logits[0, -1])


@pytest.mark.parametrize(
    ("kind", "outputs", "position"),
    [("GPT2Model", len(WORDS), -1), ("BertModel", len(WORDS), 2), ("BertModel", 3, 3)],
)
def test_a_head_on_each_token_is_read_where_its_task_is(kind, outputs, position):
    model, text = EachToken(tiny(kind), outputs).eval(), "a [MASK] film"
    own = model(**encoded(text))["logits"][0, position]
    if outputs == 3:
        assert_explains(explained(model, text, at="film"), own)
    else:
        assert_explains(explained(model, text), centred(own))
    if position == -1:
        with pytest.raises(km.InvalidInput, match="Leave out generate="):
            explained(model, generate=2)


@pytest.mark.parametrize("kind", ["GPT2LMHeadModel", "T5ForConditionalGeneration"])
def test_an_answer_is_written_by_the_wrapper(kind):
    model, ids = Changed(tiny(kind), torch.neg).eval(), encoded().input_ids
    if kind.startswith("T5"):
        start = torch.zeros(1, 1, dtype=torch.long)
        own = greedy(lambda so_far: model(input_ids=ids, decoder_input_ids=so_far), start, 1)
    else:
        own = greedy(lambda so_far: model(input_ids=so_far), ids, 1)
    assert relative(explained(model, generate=1).matrix.logits, own) < 1e-5


def answer(model, **options):
    return explained(model.eval(), generate=4, **options).matrix.provenance["answer"]


@pytest.mark.parametrize("kind", ["GPT2LMHeadModel", "T5ForConditionalGeneration"])
def test_a_wrapper_writes_with_the_models_settings(kind):
    inner = tiny(kind)
    plain = answer(inner)
    first = inner.generate(encoded().input_ids, max_new_tokens=1)[0, -1]
    inner.generation_config.update(suppress_tokens=[int(first)], no_repeat_ngram_size=1)
    if kind.startswith("T5"):
        inner.generation_config.forced_bos_token_id = 9
    # The oracle is transformers' own `generate`, on a model whose head does the wrapper's work.
    with inner.lm_head.register_forward_hook(lambda _, given, logits: logits.flip(-1)):
        flipped = answer(inner)
    assert len({plain, answer(inner), flipped}) == 3
    assert answer(Changed(inner, lambda logits: logits / 2)) == answer(inner)
    assert answer(Changed(inner, lambda logits: logits.flip(-1))) == flipped
    assert not inner._forward_hooks


class Pair(Head):
    def logits(self, ids, types, mask):
        return self.head(self.inner(ids, attention_mask=mask, token_type_ids=types).pooler_output)


def pair_model(parameters, call):
    """A wrapper whose `forward` has these parameters."""
    forward = eval(f"lambda self, {parameters}: self.logits({call})")
    return type("Pair", (Pair,), {"forward": forward})(tiny("BertModel")).eval()


def typing_tokenizer():
    return T.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})


@pytest.mark.parametrize(
    ("parameters", "call"),
    [
        ("ids, segment_ids=None, mask=None", "ids, segment_ids, mask"),
        ("x, attn_mask, token_types", "x, token_types, attn_mask"),
        ("input_ids, segments=None, mask=None, **others", "input_ids, segments, mask"),
    ],
)
def test_token_types_and_masks_reach_parameters_of_other_names(parameters, call):
    model, own = pair_model(parameters, call), typing_tokenizer()
    pair = own(TEXT, "dull plot", return_tensors="pt")
    expected = model.logits(pair.input_ids, pair.token_type_ids, pair.attention_mask)
    assert_explains(km.explain(model, TEXT, tokenizer=own, context="dull plot"), expected)


def test_token_types_with_nowhere_to_go_are_refused_if_a_parameter_is_left():
    model, own = pair_model("ids, parts=None", "ids, parts, None"), typing_tokenizer()
    with pytest.raises(km.InvalidInput, match=r"no parameter for the token_type_ids .* its parts"):
        km.explain(model, TEXT, tokenizer=own, context="dull plot")
    assert_explains(km.explain(model, TEXT, tokenizer=own), model(encoded().input_ids))
    model = pair_model("ids, position_ids=None, scale=2", "ids, None, None")
    found = km.explain(model, TEXT, tokenizer=own, context="dull plot")
    assert_explains(found, model(own(TEXT, "dull plot", return_tensors="pt").input_ids))


def test_a_mask_of_the_padding_is_not_filled_with_ones():
    with pytest.raises(km.InvalidInput, match=r"gives no logits.*padding_mask"):
        explained(pair_model("ids, padding_mask", "ids, None, 1 - padding_mask"))


def test_an_inner_models_class_names_are_kept_only_for_the_same_classes():
    inner = tiny("BertForSequenceClassification", id2label={0: "bad", 1: "good"})
    for change, name in [(lambda y: y / 2, "good"), (lambda y: y.flip(1), "class 1")]:
        found = explained(Changed(inner, change).eval())
        assert found.matrix.provenance["class_names"]["1"] == name
        assert_explains(found, change(inner(**encoded()).logits))


def test_a_model_that_returns_a_tuple_is_explained():
    model = tiny("BertForSequenceClassification", return_dict=False)
    assert_explains(explained(model), model(**encoded())[0])


def test_tensors_reach_the_wrapper_too():
    model = Changed(tiny("GPT2LMHeadModel"), torch.neg).eval()
    assert_explains(explained(model, encoded(), at=-1), model(**encoded())[0, -1])


def test_a_wrapper_that_cannot_be_followed_is_refused():
    inner = tiny("BertForMaskedLM")
    with pytest.raises(km.InvalidInput, match=r"shape \(1, \d, 11\).* Leave out tokenizer="):
        explained(Changed(inner, lambda y: y[:, 1:]).eval(), "a [MASK]")
    with pytest.raises(km.InvalidInput, match=r"gives no logits.* Leave out tokenizer="):
        explained(Changed(inner, lambda y: y.argmax(2)).eval(), "a [MASK]")


def test_a_wrapper_in_training_mode_is_refused_and_left_as_it_was():
    model = Head(tiny("BertModel"))
    model.head = nn.Sequential(nn.Unflatten(1, (1, 8)), norm := nn.BatchNorm1d(1), nn.Flatten())
    with pytest.raises(km.TrainingMode):
        explained(model)
    assert norm.training
    assert not norm.running_mean.any()


def test_an_option_that_changes_the_logits_is_not_passed():
    model = tiny("GPT2LMHeadModel")

    def less_the_earlier_positions(_, given, logits):
        return logits - logits.mean(1, keepdim=True) / 2

    model.lm_head.register_forward_hook(less_the_earlier_positions)
    assert_explains(explained(model), centred(model(**encoded()).logits[0, -1]))


def test_a_wrapper_around_an_image_model_is_explained():
    model = Changed(tiny("ViTForImageClassification", num_labels=4), torch.neg).eval()
    processor = T.ViTImageProcessor(size={"height": 16, "width": 16})
    picture = Image.radial_gradient("L").convert("RGB").resize((16, 16))
    inputs = processor(picture, return_tensors="pt")
    assert_explains(km.explain(model, picture, processor=processor), model(**inputs))
    assert_explains(km.explain(model, inputs, processor=processor), model(**inputs))


@pytest.mark.parametrize(
    "kind", ["XLMWithLMHeadModel", "FlaubertWithLMHeadModel", "BertLMHeadModel"]
)
def test_a_language_model_that_reads_both_ways_fills_in_its_mask(kind, tmp_path):
    model, text = tiny(kind), "a [MASK] film"
    for part in (model, tokenizer()):
        part.save_pretrained(tmp_path)
    for given in (model, f"hf:{tmp_path}"):
        assert_explains(explained(given, text), centred(model(**encoded(text)).logits[0, 2]))


def test_a_causal_xlm_stays_causal_and_xlnet_is_refused():
    model = tiny("XLMWithLMHeadModel", causal=True)
    assert_explains(explained(model), centred(model(**encoded()).logits[0, -1]))
    with pytest.raises(km.InvalidInput, match="perm_mask"):
        explained(tiny("XLNetLMHeadModel"))


def test_embeddings_are_used_only_for_texts_whose_logits_they_keep(tmp_path):
    # The head reads the last token that is no pad, which embeddings do not show.
    model = tiny("GPT2ForSequenceClassification", pad_token_id=3)
    ends_only_if_told = T.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer().backend_tokenizer,
        model_input_names=["input_ids", "attention_mask"],
    )
    ends_only_if_told.backend_tokenizer.post_processor = None
    ends_only_if_told.add_special_tokens({"pad_token": "[SEP]"})
    for part in (model, ends_only_if_told):
        part.save_pretrained(tmp_path)
    store = km.compute(f"hf:{tmp_path}", (), tmp_path / "a", text=TEXT)
    assert relative(store[TEXT].logits, model(torch.tensor([[5, 6, 7]])).logits[0]) < 1e-5
    with pytest.raises(km.KnowmatError, match="other logits from its input embeddings"):
        km.compute(f"hf:{tmp_path}", (), tmp_path / "b", text=f"{TEXT} [SEP]")


def test_a_folder_from_a_users_own_class_is_not_loaded_as_the_librarys(tmp_path):
    class GatedBertForSequenceClassification(T.BertForSequenceClassification):
        pass

    model = GatedBertForSequenceClassification(tiny("BertModel").config)
    model.gate = nn.Linear(8, 8)
    for part in (model, tokenizer()):
        part.save_pretrained(tmp_path)
    with pytest.raises(km.InvalidInput, match=r"no place for its gate\.bias"):
        explained(f"hf:{tmp_path}")
