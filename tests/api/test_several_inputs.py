import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import aslinearoperator, svds
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import knowmat as km
from tests.support import autograd_matrix, randomised, relative


class Tabular(nn.Module):
    class_names = ("stays", "leaves", "unsure")

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList([nn.Embedding(5, 4), nn.Embedding(3, 4)])
        self.net = nn.Sequential(nn.Linear(11, 16), nn.ReLU(), nn.Linear(16, 3))

    def forward(self, numbers, categories, scale=1.0):
        vectors = [table(categories[:, i]) for i, table in enumerate(self.tables)]
        return scale * self.net(torch.cat([numbers, *vectors], 1))


@pytest.fixture
def model():
    return randomised(Tabular()).double()


def batch(count=1):
    categories = torch.stack([torch.randint(5, (count,)), torch.randint(3, (count,))], 1)
    return torch.randn(count, 3).double(), categories


def at_one_hot(model, numbers, categories):
    """The paper's matrix at the one-hot input, less its zero columns."""
    hot = [F.one_hot(categories[:, i], n).double() for i, n in enumerate((5, 3))]

    def on_vector(x):
        parts = x[:, :3], x[:, 3:8] @ model.tables[0].weight, x[:, 8:] @ model.tables[1].weight
        return model.net(torch.cat(parts, 1))

    first, second = categories[0].tolist()
    return autograd_matrix(on_vector, torch.cat([numbers, *hot], 1))[
        :, [0, 1, 2, 3 + first, 8 + second, 11]
    ]


def test_categories_are_columns_by_position_and_by_keyword(model):
    numbers, categories = batch()
    expected = at_one_hot(model, numbers, categories)
    M = km.matrix(model, (numbers, categories))
    assert M.columns == {0: slice(0, 3), 1: slice(3, 5)}
    assert relative(M.dense(), expected) < 1e-13
    M = km.matrix(model, {"categories": categories, "numbers": numbers, "scale": 2.0})
    assert M.columns == {"categories": slice(0, 2), "numbers": slice(2, 5)}
    assert relative(M.dense(), 2 * expected[:, [3, 4, 0, 1, 2, 5]]) < 1e-13


def test_a_held_input_goes_to_the_bias_column(model):
    inputs = batch()
    expected, held = at_one_hot(model, *inputs), km.matrix(model, inputs, hold=[1]).dense()
    assert_close(held, torch.cat([expected[:, :3], expected[:, 3:].sum(1, keepdim=True)], 1))
    with pytest.raises(km.InvalidInput, match="not among the inputs"):
        km.matrix(model, inputs, hold=["mask"])
    with pytest.raises(km.InvalidInput, match="No input can be a column"):
        km.matrix(model, inputs, hold=[0, 1])


MOVES = {
    "as given": lambda ids: ids,
    "flipped": lambda ids: ids.flip(1),
    "shifted": lambda ids: F.pad(ids[:, :-1], (1, 0)),
    "repeated": lambda ids: torch.cat([ids, ids[:, :2]], 1),
    "picked": lambda ids: ids[:, [2, 0, 2]],
    "transposed": lambda ids: ids.T.contiguous().view(1, -1),
}


@given(moves=st.lists(st.sampled_from(sorted(MOVES)), max_size=3), offset=st.integers(0, 2))
def test_each_id_is_followed_to_its_lookup(moves, offset):
    table, ids = torch.randn(12, 3, dtype=torch.float64), torch.tensor([[4, 1, 4, 7]])

    def moved(ids):
        for move in moves:
            ids = MOVES[move](ids)
        return ids

    weights = torch.randn(moved(ids).shape[1], 3, 2, dtype=torch.float64)
    M = km.matrix(
        lambda ids: torch.einsum("ntw,twc->nc", F.embedding(moved(ids) + offset, table), weights),
        ids,
    )
    origins = moved(torch.arange(1, 5)[None])[0]  # 0 is padding, which is no entry of the input.
    terms = torch.einsum("tw,twc->ct", table[moved(ids)[0] + offset], weights)
    expected = terms.new_zeros(2, 5).index_add_(1, (origins - 1) % 5, terms)
    assert_close(M.dense(), expected)


def test_bags_and_indexed_parameters_are_lookups():
    bag, ids = nn.EmbeddingBag(6, 2, mode="mean").double(), torch.tensor([[3, 3, 5]])
    expected = F.pad(bag.weight[ids[0]].T / 3, (0, 1)).detach()
    assert_close(km.matrix(bag, ids).dense(), expected)
    assert_close(km.matrix(lambda ids: bag.weight[ids].mean(1), ids).dense(), expected)


def test_a_graphs_nodes_are_one_sample_and_its_edges_are_constants():
    layer, edges = nn.Linear(3, 2).double(), torch.tensor([[0, 1, 2, 3], [1, 2, 3, 1]])

    def passed(x, edges):
        return torch.zeros(4, 2).to(x).index_add(0, edges[1], layer(x)[edges[0]]).relu()

    x = torch.randn(4, 3).double()
    M = km.matrix(passed, (x, edges), classes=[(1, 0), (-1, -1)])
    assert (M.classes, list(M.columns)) == ((2, 7), [0])
    assert_close(M.dense(), autograd_matrix(lambda x: passed(x, edges), x, [2, 7]))
    with pytest.raises(km.InvalidInput, match=r"pass the tuple \(x,\)"):
        km.matrix(layer, x)


def test_a_position_is_picked_before_the_top_classes():
    layer, x = nn.Linear(3, 6).double(), torch.randn(1, 4, 3).double()
    M = km.matrix(layer, x, "top2", at=-1)
    assert list(M.classes) == layer(x)[0, -1].topk(2).indices.tolist()
    assert_close(M.dense(), km.matrix(layer, x, [(3, c) for c in M.classes]).dense())
    with pytest.raises(km.InvalidInput, match="no position at=4"):
        km.matrix(layer, x, at=4)


def test_classes_go_by_name(model):
    inputs = batch()
    M = km.matrix(model, inputs, ["unsure", "Stays"])
    assert M.classes == (2, 0)
    assert_close(M.rows("stays"), at_one_hot(model, *inputs)[:1])
    with pytest.raises(km.InvalidInput, match="names no class"):
        km.matrix(model, inputs, ["gone"])


def test_matrices_cuts_every_input_into_samples(model):
    numbers, categories = batch(4)
    expected = [at_one_hot(model, numbers[[i]], categories[[i]]) for i in range(4)]
    assert_close(km.matrices(model, (numbers, categories)), torch.stack(expected))


@pytest.mark.parametrize("form", ["tuple", "mapping", "data set"])
def test_a_store_of_several_inputs_resumes_and_gives_a_table(model, tmp_path, form):
    numbers, categories = batch(4)

    def first(count):
        parts = numbers[:count], categories[:count]
        if form == "mapping":
            return dict(zip(("numbers", "categories"), parts, strict=True))
        return parts if form == "tuple" else TensorDataset(*parts, torch.arange(count) % 3)

    km.compute(model, first(2), tmp_path, classes=["leaves", "stays"], progress=False)
    store = km.compute(model, first(4), tmp_path, classes=["leaves", "stays"], progress=False)
    table = store.to_pandas()
    assert table.shape == (8, 6)
    expected = at_one_hot(model, numbers[3:], categories[3:])
    np.testing.assert_allclose(store["3"].dense(), expected[[1, 0]])
    np.testing.assert_allclose(table.loc["3", "stays"].sum(), expected[0].sum())
    categories[1, 0] = (categories[1, 0] + 1) % 5
    with pytest.raises(km.StoreError):
        km.compute(model, first(4), tmp_path, classes=["leaves", "stays"], progress=False)


def test_ids_stay_whole_in_a_store_and_sum_by_token(tmp_path):
    model = randomised(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 6), nn.ReLU()))
    ids = torch.randint(9, (3, 5))
    options = {"at": 2, "group": "token", "inside": True, "progress": False}
    km.compute(model, ids[:1], tmp_path, **options)
    stored = km.compute(model, ids, tmp_path, **options)["2"]
    assert_close(stored.dense(), km.matrix(model, ids[2:], at=2).dense())
    assert stored.plot().axes


def test_a_saved_matrix_keeps_its_inputs_and_a_heat_map_for_each(tmp_path):
    convolve, table = nn.Conv2d(3, 2, 3, 2), nn.Embedding(9, 2)

    def both(image, ids):
        return convolve(image).relu().sum((2, 3)) + table(ids).tanh().sum(1)

    M = km.matrix(both, {"image": torch.rand(1, 3, 9, 7), "ids": torch.tensor([[1, 8, 2]])})
    M.save(tmp_path / "m.safetensors", inside=True)
    loaded = km.load(tmp_path / "m.safetensors")
    assert loaded.columns == M.columns
    assert {key: heat.shape for key, heat in M.heatmap().items()} == {
        "image": (2, 9, 7),
        "ids": (2, 3),
    }
    assert_close(loaded.heatmap(), M.heatmap())


def test_the_inside_is_that_of_the_model(model):
    numbers, categories = batch()
    M = km.matrix(model, (numbers, categories))
    assert_close(M.through("tables.1")["tables.1"].sum((1, 2)), M.dense()[:, 4])
    other = (categories + 1) % 3
    effect = km.patching(model, (numbers, other), (numbers, categories), "net.1")["net.1"]
    assert_close(effect.sum((1, 2)), (model(numbers, other) - model(numbers, categories))[0])


@pytest.mark.parametrize("function", [km.features, lambda model, x: km.hamming(model, x, x)])
def test_a_function_that_takes_one_input_says_so(model, function):
    with pytest.raises(km.InvalidInput, match="take several inputs"):
        function(model, batch())


def test_rows_and_columns_are_labelled_for_pandas_and_xarray(model):
    M = km.matrix(model, (batch()[0], torch.tensor([[4, 2]])))
    table, array = M.to_pandas(), M.to_xarray()
    assert list(table.index) == ["stays", "leaves", "unsure"]
    assert list(table.columns[-2:]) == ["1: column 1", "bias"]
    np.testing.assert_allclose(table.sum(axis=1), M.logits)
    np.testing.assert_allclose(array.sel({"class": "leaves", "column": "bias"}), M.bias[1])
    halves = M.to_pandas(by=torch.tensor([0, 0, 0, 1, 1]))
    np.testing.assert_allclose(halves["group 1"], M.dense()[:, 3:5].sum(1))


def test_scipy_takes_a_matrix_as_it_is():
    M = km.matrix(randomised(nn.Linear(9, 7)).double(), torch.randn(1, 9).double())
    dense = M.dense().numpy()
    np.testing.assert_allclose(
        np.sort(svds(M, k=2, v0=np.ones(7))[1]), np.linalg.svd(dense)[1][[1, 0]]
    )
    np.testing.assert_allclose(aslinearoperator(M).T @ np.eye(7), dense.T)
