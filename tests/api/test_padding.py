"""Negative positions count back from a sample's last real one."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import knowmat as km
from tests.inside.models import language_model
from tests.support import randomised

IDS = torch.tensor([[5, 6, 7, 8, 9], [3, 4, 2, 0, 0]])
BATCH = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}
SHORT = {key: tensor[1:] for key, tensor in BATCH.items()}


@pytest.fixture(scope="module")
def lm():
    return language_model("gpt2")


@pytest.fixture(scope="module")
def tagger():
    return randomised(nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 3))).double()


@pytest.mark.parametrize("at", [-1, -3])
def test_each_sample_is_explained_as_it_is_without_its_padding(lm, at, tmp_path):
    found = km.matrices(lm, BATCH, [1, 2], at=at)
    expected = torch.stack([lm(ids[ids > 0][None]).logits[0, at, 1:3] for ids in IDS])
    assert_close(found.sum(2), expected)
    assert_close(found[1][:, [0, 1, 2, 5]], km.matrix(lm, IDS[1:, :3], [1, 2], at=at).dense())
    store = km.compute(lm, BATCH, tmp_path / "store", classes=[1, 2], at=at)
    assert_close(store["1"].logits, expected[1])


def test_patching_a_padded_batch(lm):
    other = BATCH | {"input_ids": IDS * 2}
    options = {"classes": [1], "at": -1}
    (found,) = km.patching(lm, other, BATCH, "transformer.h.1", **options).values()
    assert found.shape == (1, 2, 5, 16)
    (alone,) = km.patching(lm, IDS[1:, :3] * 2, IDS[1:, :3], "transformer.h.1", **options).values()
    assert_close(found[:, 1:, :3], alone)
    assert found[0].abs().sum(2).nonzero().tolist() == [[0, 4], [1, 2]]


def test_attribution_leaves_out_the_padding(lm):
    def model(ids, mask):
        return lm(ids, attention_mask=mask)

    expected = km.matrix(lm, IDS[1:, :3], [7], at=-1).dense()[0, :-1]
    for method, target in ((km.Attribution(model, at=-1), 7), (km.Attribution(model), (-1, 7))):
        found = method.attribute(IDS, target, additional_forward_args=IDS > 0)
        assert_close(found[1, :3], expected)


@given(st.integers(0, 3), st.integers(2, 5), st.integers(0, 3), st.integers(1, 2))
def test_any_spelling_of_a_mask_on_either_side(tagger, left, real, right, back):
    ids = torch.tensor([[0] * left + list(range(1, real + 1)) + [0] * right])
    expected, kept = tagger(ids)[0, left + real - back], ids > 0
    added = torch.zeros(ids.shape).masked_fill(~kept, -1e4)
    spellings = [
        (lambda ids, attention_mask: tagger(ids), kept.long()),
        (lambda ids, attention_mask: tagger(ids), kept.double()),
        (lambda ids, attention_mask: tagger(ids), added[:, None, None]),
        (lambda ids, src_key_padding_mask: tagger(ids), ~kept),
    ]
    causal = torch.ones(ids.shape[1], ids.shape[1]).tril().bool()
    spellings += [
        (lambda ids, attention_mask: tagger(ids), kept[:, None] & causal),
        (lambda ids, attention_mask: tagger(ids), (kept[:, None] & kept[..., None])[:, None]),
        (lambda ids, mask: tagger(ids), ~(kept & causal)),
        (lambda ids, mask: tagger(ids), added),
    ]
    for side in kept, ~kept:
        spellings += [
            (lambda ids, mask: tagger(ids), side),
            (lambda ids, pad_mask: tagger(ids), side.long()),
            (lambda ids, input_masks: tagger(ids), side[..., None]),
            (lambda ids, x_mask: tagger(ids), side[:, None]),
        ]
    for model, mask in spellings:
        assert_close(km.matrix(model, (ids, mask), at=-back).logits, expected)


def test_positions_last_and_several_samples_as_one_input(tagger):
    def model(ids, attention_mask):
        return tagger(ids)

    assert_close(
        km.matrix(model, (IDS, IDS > 0), at=-1).logits, tagger(IDS[[0, 1], [4, 2]]).ravel()
    )
    turned = km.matrix(lambda ids, mask: tagger(ids).mT, (IDS[1:], IDS[1:] > 0), at=(-1,))
    assert_close(turned.logits, tagger(IDS)[1, 2])


def test_other_masks_and_positions_from_the_start_change_nothing(tagger):
    ids, last = IDS[1:], tagger(IDS)[1, 4]
    causal = torch.ones(5, 5).tril().bool()
    assert_close(km.matrix(lambda ids, mask: tagger(ids), (ids, causal), at=-1).logits, last)
    types = (ids == 0).long()
    assert_close(km.matrix(lambda ids, types: tagger(ids), (ids, types), at=-1).logits, last)
    assert_close(km.matrix(lambda ids, mask: tagger(ids), (ids, ids > 0), at=4).logits, last)


def test_a_target_language_is_no_decoder(tagger):
    inputs = SHORT | {"tgt_lang": torch.tensor([[2]])}
    found = km.matrix(lambda input_ids, **others: tagger(input_ids), inputs, at=-1)
    assert_close(found.logits, tagger(IDS)[1, 2])


def test_a_decoder_goes_by_its_own_mask():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=10, decoder_start_token_id=0, **sizes)
    model = randomised(transformers.T5ForConditionalGeneration(config))
    written, mask = IDS[:1], torch.tensor([[1, 1, 1, 1, 0]])
    for more, place in (
        ({"decoder_input_ids": written}, 4),
        ({"decoder_input_ids": written[:, :1]}, 0),
        ({"decoder_input_ids": written, "decoder_attention_mask": mask}, 3),
        ({"labels": written.masked_fill(mask == 0, -100)}, 3),
    ):
        expected = model(**SHORT, **more).logits[0, place]
        assert_close(km.matrix(model, SHORT | more, at=-1).logits, expected)


def test_doubtful_positions_are_refused(lm, tagger):
    with pytest.raises(km.InvalidInput, match="leaves 3"):
        km.matrix(lm, SHORT, at=-4)
    with pytest.raises(km.InvalidInput, match="without its padding"):
        km.matrix(lm, SHORT | {"logits_to_keep": 1}, at=-1)


@pytest.mark.parametrize(
    ("x", "mask"),
    [
        ([5, 6, 7, 8, 9], [0, 0, 1, 1, 1]),
        ([3, 0, 0, 0, 0], [1, 0, 0, 0, 0]),
        ([3, 4, 5, 6, 9], [0, 0, 0, 0, 1]),
        ([3, 9, 5, 9, 6], [0, 1, 0, 1, 0]),
        ([0.3, 0.9, 0.5, 0.1, 0.6], [1, 0, 0, 0, 0]),
    ],
)
def test_a_mask_whose_side_is_in_doubt_is_refused(tagger, x, mask):
    def model(x, mask):
        return x[..., None] * 2 if x.is_floating_point() else tagger(x)

    with pytest.raises(km.InvalidInput, match="which side"):
        km.matrix(model, (torch.tensor([x]), torch.tensor([mask]).bool()), at=-1)
