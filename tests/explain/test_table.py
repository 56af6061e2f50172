"""Which of a table's columns `explain` sums, and how it names them."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import knowmat as km
from knowmat.core.sampling import sampled
from knowmat.report.names import shortened

GENRES = ["genre_action", "genre_comedy", "genre_drama"]


def films(count=150):
    return pd.DataFrame(np.eye(3)[np.arange(count) % 3], columns=GENRES)


def drawn(*arguments, **options):
    return km.explain(nn.Linear(3, 1).double(), *arguments, **options).to_dict()["inputs"][0]


@pytest.mark.parametrize("form", ["table", "tensor", "background"])
def test_one_row_of_the_table_can_show_that_flags_are_independent(form):
    def columns(table):
        if form == "background":
            return drawn(table.iloc[0], baseline=table)["columns"]
        given = table if form == "table" else torch.tensor(table.to_numpy())
        return drawn(given, index=0, labels=GENRES, baseline=None)["columns"]

    table = films(103)
    assert columns(table) == ["genre"]
    table.iloc[max(set(range(103)) - set(sampled(range(103), 100)))] = 1  # In no baseline.
    assert columns(table) == GENRES


@pytest.mark.parametrize("labels", [GENRES, ["the", "cat", "the"]])
def test_one_row_alone_keeps_its_columns(labels):
    assert drawn(torch.eye(3)[:1], labels=labels)["columns"] == labels


def test_sums_are_listed_and_can_be_undone_or_chosen(tmp_path):
    model, table = nn.Linear(3, 1).double().requires_grad_(False), films(6)
    each = model.weight[0].numpy() * (table.iloc[1] - table.mean()).to_numpy()
    light = {"light": GENRES[:2]}
    for groups, columns, values, summed in [
        (None, ["genre"], [each.sum()], {"genre": GENRES}),
        ("column", GENRES, each, None),
        (light, ["light", GENRES[2]], [each[:2].sum(), each[2]], light),
        (["light", "light", "dark"], ["light", "dark"], [each[:2].sum(), each[2]], light),
    ]:
        found = km.explain(model, table, index=1, groups=groups)
        (record,) = found.to_dict()["inputs"]
        assert (record["columns"], record.get("summed")) == (columns, summed)
        np.testing.assert_allclose(record["values"], values)
    found.save(tmp_path / "page.html")
    assert "dark" in (tmp_path / "page.html").read_text("utf-8")


def test_long_names_can_be_told_apart():
    names = [f"average_monthly_balance_of_the_account_q{number}" for number in (1, 2, 3)]
    found = km.explain(nn.Linear(3, 1), pd.DataFrame(np.ones((1, 3)), columns=names), baseline=0)
    ticks = [t.get_text() for axes in found.plot().axes for t in axes.get_yticklabels()]
    for number in (1, 2, 3):
        assert f"_q{number} = 1" in str(found)
        assert any(tick.endswith(f"_q{number} = 1") for tick in ticks)
    middles = shortened([f"average_monthly_q{n}_balance_in_euros = {n}" for n in (1, 2)], 24)
    assert all(f"q{n}" in name and len(name) == 28 for n, name in enumerate(middles, 1))
