import pandas as pd
import pytest
import torch
import transformers
from matplotlib.text import Text
from torch import nn

import knowmat as km
from tests.causal.test_intervene import held_at, on_head, on_output
from tests.explain.test_sources import ANSWER, BYTES, PASSAGE, QUESTION, logits_of_answer
from tests.explain.tiny import SMALL, llama
from tests.support import randomised


def number_in(name):
    return int(name.rpartition("[")[2][:-1])


@torch.no_grad()
def test_sentences_are_left_out_and_heads_are_switched_off():
    model = llama(len(BYTES)).double()
    found = km.explain(model, QUESTION, tokenizer=BYTES, context=PASSAGE, answer=ANSWER)
    checked, prompt = found.check(2), f"{PASSAGE}\n\n{QUESTION}"
    whole = logits_of_answer(model, prompt, f" {ANSWER}").sum()
    assert checked["kind"].tolist() == ["input", "input", "head", "head"]
    assert (
        checked[["part", "estimate"]][:2].to_numpy().tolist()
        == found.sources()[["text", "heat"]][:2].to_numpy().tolist()
    )
    for row in checked[:2].itertuples():
        assert row.real == pytest.approx(
            float(whole - logits_of_answer(model, prompt.replace(row.part, ""), f" {ANSWER}").sum())
        )
    shares = found.matrix.heads()["model.layers.0.self_attn"].sum((0, 2))
    for row in checked[2:].itertuples():
        with on_head(
            model, "model.layers.0.self_attn.o_proj", 8, number_in(row.part), torch.zeros_like
        ):
            assert row.real == pytest.approx(
                float(whole - logits_of_answer(model, prompt, f" {ANSWER}").sum())
            )
        assert row.estimate == pytest.approx(float(shares[number_in(row.part)]))


@torch.no_grad()
def test_words_are_hidden_where_positions_must_stay():
    config = transformers.BertConfig(vocab_size=len(BYTES), **SMALL)
    model, text = transformers.BertForTokenClassification(config).double().eval(), "ab cd ef"
    found = km.explain(model, text, tokenizer=BYTES, at=7, target=0)
    ids = torch.tensor([BYTES.encode(text)])
    for row in found.check().query("kind == 'input'").itertuples():
        mask = torch.tensor([[letter not in row.part for letter in text]])
        assert row.real == pytest.approx(
            float(model(ids).logits[0, 7, 0] - model(ids, mask).logits[0, 7, 0])
        )


@pytest.mark.parametrize("baseline", [None, 0.5])
@torch.no_grad()
def test_regions_of_an_image_and_channels(baseline):
    layers = (
        nn.Conv2d(3, 4, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(4, 4, 3),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    model, x = (
        randomised(nn.Sequential(*layers, nn.Linear(4, 3)).double()),
        torch.randn(1, 3, 8, 8).double(),
    )
    found = km.explain(model, x, target=0, against=1, baseline=baseline)

    def fall(changed):
        return float(found.matrix.logits[0] - found.matrix.logits[1] + model(changed).diff()[0, 0])

    checked, other = found.check(), torch.full_like(x, baseline or 0)
    assert checked["measure"][0] == ("contribution" if baseline else "heat")
    assert checked["estimate"][0] == pytest.approx(
        float(found.heatmap().view(4, 2, 4, 2).sum((1, 3)).max())
    )
    for row in checked[:3].itertuples():
        y, z = (int(axis[2]) for axis in row.part.split(", "))
        changed = x.clone()
        changed[..., y : y + 2, z : z + 2] = baseline or 0
        assert row.real == pytest.approx(fall(changed))
    row = checked.iloc[3]
    layer, own = row.part.partition("[")[0], (torch.arange(4) == number_in(row.part))[:, None, None]
    there = held_at(lambda change: on_output(model, layer, change), model, other) * bool(baseline)
    with on_output(model, layer, lambda t: there.where(own, t)):
        assert (row.kind, row.real) == ("channel", pytest.approx(fall(x)))


def test_a_linear_models_estimates_are_exact_for_a_table_a_series_and_ids():
    table = pd.DataFrame(torch.randn(6, 3).numpy(), columns=["age", "dose", "weight"])
    ids = nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(6, 1))
    cases = [
        km.explain(nn.Linear(3, 1), table, index=2),
        km.explain(nn.Linear(3, 1), table, index=2, baseline=None),
        km.explain(nn.Sequential(nn.Flatten(), nn.Linear(400, 1)), torch.randn(1, 400), rate=100),
        km.explain(ids, torch.tensor([[1, 8, 4]])),
        km.explain(ids, torch.tensor([[1, 8, 4]]), baseline=0),
    ]
    for found in cases:
        checked = found.check().query("kind == 'input'")
        assert len(checked) == 3 and checked["real"].tolist() == pytest.approx(
            checked["estimate"].tolist(), abs=1e-5
        )
    assert set(cases[0].check()["part"]) == {"age", "dose", "weight"}


def test_without_a_check_a_share_is_not_called_an_effect():
    found = km.explain(llama(len(BYTES)), "a cat", tokenizer=BYTES)

    def shown():
        return str(found), " ".join(
            " ".join(t.get_text().split()) for t in found.plot().findobj(Text)
        )

    assert all("not what removing it would do" in text and "really" not in text for text in shown())
    found.check()
    assert all("really removed" in text for text in shown())
