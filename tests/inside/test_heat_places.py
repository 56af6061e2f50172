"""Heat stays on the nodes and the tokens that it comes from."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import knowmat as km
from tests.inside.models import Apply, language_model
from tests.support import maps_by_depth, randomised


def adjacency(x, edges):
    return x.new_zeros(len(x), len(x)).index_put((edges[1], edges[0]), x.new_ones(()), True)


def by_scatter(reduce):
    def collect(x, edges):
        index = edges[1, :, None].expand(-1, x.shape[1])
        return torch.zeros_like(x).scatter_reduce(0, index, x[edges[0]], reduce, include_self=False)

    return collect


def of_pairs(x, edges):
    pairs = torch.cat([x[edges[0]], x[edges[1]]], 1)
    mix = torch.linspace(-1, 2, pairs.shape[1] * x.shape[1]).view(-1, x.shape[1]).to(x)
    return torch.zeros_like(x).index_add(0, edges[1], (pairs @ mix).tanh())


PASSING = {
    "index_add": lambda x, e: torch.zeros_like(x).index_add(0, e[1], x[e[0]]),
    "index_put": lambda x, e: torch.zeros_like(x).index_put((e[1],), x[e[0]], accumulate=True),
    "mean": by_scatter("mean"),
    "amax": by_scatter("amax"),
    "dense": lambda x, e: adjacency(x, e) @ x,
    "sparse": lambda x, e: torch.sparse.mm(adjacency(x, e).to_sparse(), x),
    "pairs": of_pairs,
}


class Graph(nn.Module):
    def __init__(self, passing, collects_first=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(n, 8, bias=False) for n in (3, 8))
        self.head, self.passing, self.collects_first = nn.Linear(8, 2), passing, collects_first

    def forward(self, x, edges):
        for layer in self.layers:
            x = (
                layer(self.passing(x, edges))
                if self.collects_first
                else self.passing(layer(x), edges)
            )
            x = x.tanh()
        return self.head(x.mean(0, keepdim=True))


@pytest.mark.parametrize("collects_first", [False, True])
@pytest.mark.parametrize("passing", PASSING)
def test_no_heat_is_on_unconnected_nodes(passing, collects_first):
    model = randomised(Graph(PASSING[passing], collects_first)).double()
    pairs = torch.tensor([[2, 17], [17, 9], [0, 1], [3, 4], [16, 18]]).T
    edges, x = torch.cat([pairs, pairs.flip(0)], 1), torch.zeros(20, 3).double()
    x[2] = torch.randn(3)
    heat = km.matrix(model, (x, edges), [0]).heatmap()[0]
    assert heat.shape == (20,)
    assert {2, 17} <= set(heat.nonzero()[:, 0].tolist()) <= {2, 9, 17}


@given(st.sampled_from(list(PASSING)), st.booleans(), st.sampled_from([8, 11]), st.integers(0, 99))
def test_renumbering_the_nodes_renumbers_the_heat(passing, collects_first, count, seed):
    torch.manual_seed(seed)
    model = randomised(Graph(PASSING[passing], collects_first)).double()
    x, edges = torch.randn(count, 3).double(), torch.randint(count, (2, 11))
    order = torch.randperm(count)
    expected = km.matrix(model, (x, edges)).heatmap()[:, order]
    assert_close(km.matrix(model, (x[order], order.argsort()[edges])).heatmap(), expected)


def test_the_nodes_of_a_large_graph_stay_apart():
    x = torch.zeros(5000, 3)
    x[2] = 1
    edges = torch.tensor([[2, 4000, 7], [4000, 2, 8]])
    heat = km.matrix(randomised(Graph(PASSING["index_add"])), (x, edges), [0]).heatmap()[0]
    assert heat.nonzero()[:, 0].tolist() == [2, 4000]


def test_a_neighbourhood_of_points_is_no_range():
    model, x = (
        randomised(Graph(lambda x, near: x[near].sum(1))).double(),
        torch.randn(9, 3).double(),
    )
    near, order = torch.randint(9, (9, 2)), torch.randperm(9)
    expected = km.matrix(model, (x, near)).heatmap()[:, order]
    assert_close(km.matrix(model, (x[order], order.argsort()[near[order]])).heatmap(), expected)


@pytest.mark.parametrize("kept", [slice(-3, None), slice(2, 5), slice(1, None, 3), [1, 2, 6]])
def test_a_cut_of_some_positions_puts_nothing_on_the_others(kept):
    layers = [nn.Linear(3, 4), nn.Tanh(), Apply(lambda h: h[:, kept]), nn.Linear(4, 1), nn.Tanh()]
    M = km.matrix(randomised(nn.Sequential(*layers)).double(), torch.randn(1, 8, 3).double())
    maps, expected = maps_by_depth(M), torch.zeros(3, 8).double()
    expected[:, kept] = M.logits.diag()
    assert_close(maps.enlarged(maps.maps[-1], maps.maps[-1].cells), expected)
    assert (M.heatmap() != 0).equal(expected != 0)


def test_each_token_of_an_answer_ends_on_the_position_that_is_read():
    lm, written = language_model("gpt2"), torch.tensor([[[4], [5], [6]]])

    def answer(ids):
        logits = lm(ids, logits_to_keep=3).logits
        return (logits - logits.mean(-1, keepdim=True)).gather(2, written)[..., 0]

    maps = maps_by_depth(km.matrix(answer, torch.tensor([[9, 8, 7, 3, 2, 4, 5]])))
    for cut in maps.maps[-4:]:
        places = maps.enlarged(cut, cut.cells).nonzero().tolist()
        assert places == [[0, 4], [1, 5], [2, 6]]
