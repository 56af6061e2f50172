"""What `explain` draws under rules whose slopes are no account of the output."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import knowmat as km
from tests.explain.tiny import letters, llama

TOKENIZER = letters(byte_fallback=False)


@pytest.mark.parametrize("rule", ["tangent", "hybrid"])
@pytest.mark.parametrize("options", [{}, {"generate": 2}])
def test_a_text_is_drawn_by_the_chord_rule_and_the_matrix_keeps_its_own(rule, options, tmp_path):
    model = llama(len(TOKENIZER), suppress_tokens=[2])
    found, chord = (
        km.explain(model, "the road", tokenizer=TOKENIZER, rule=r, **options)
        for r in (rule, "chord")
    )
    assert found.matrix.rule == rule
    assert not torch.allclose(found.matrix.dense(), chord.matrix.dense(), atol=1e-2)
    assert_close(found.heatmap(), chord.heatmap())
    record, expected = found.to_dict(), chord.to_dict()
    assert (record["rule"], record["asked_rule"]) == ("chord", rule)
    assert [head["contribution"] for head in record.get("heads", ())] == pytest.approx(
        [head["contribution"] for head in expected.get("heads", ())], abs=1e-4
    )
    found.save(tmp_path / "page.html")
    for text in (str(found), (tmp_path / "page.html").read_text("utf-8")):
        assert f"rule chord ({rule} misleads" in text


def test_a_table_keeps_its_gradients():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    x = torch.randn(1, 3, requires_grad=True)
    (slope,) = torch.autograd.grad(model(x).sum(), x)
    record = km.explain(model, x.detach(), rule="tangent").to_dict()
    assert_close(torch.tensor(record["inputs"][0]["values"]), (slope * x)[0].detach())
