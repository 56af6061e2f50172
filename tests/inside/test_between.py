import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import knowmat as km
from tests.inside.models import by_autograd, case
from tests.support import autograd_matrix

EXACT = {"rtol": 1e-10, "atol": 1e-12}


def stretch(model, x, start, end):
    """The function from `start`'s output to `end`'s, with the rest of the model as it is at x."""

    def function(value):
        seen = []

        def put(module, arguments, output):
            return (value, *output[1:]) if isinstance(output, tuple) else value

        def take(module, arguments, output):
            seen.append((output[0] if isinstance(output, tuple) else output).clone())

        hooks = [model.get_submodule(end or "").register_forward_hook(take)]
        if start:
            hooks.append(model.get_submodule(start).register_forward_hook(put))
        model(x if start else value)
        for hook in hooks:
            hook.remove()
        return seen[0]

    return function


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("residual", None, None),
        ("residual", "stem", None),
        ("residual", None, "blocks.0.conv2"),
        ("residual", "blocks.0.norm", "blocks.1"),
        ("transformer", "h.0.attn", "h.1.mlp.1"),
        ("transformer", "h.0.attn.k", None),
        ("views", "token", None),
        ("views", "half_of", "last"),
        ("views", "first", "half_of"),
    ],
)
def test_between_equals_autograd_under_tangent(name, start, end):
    model, x = case(name)
    found = km.matrix(model, x, rule="tangent").between(start, end)
    at = by_autograd(model, x)[start][0] if start else x
    assert_close(found.input, at, **EXACT)
    assert_close(found.dense(), autograd_matrix(stretch(model, x, start, end), at), **EXACT)


@pytest.mark.parametrize("rule", ["chord", "hybrid"])
@pytest.mark.parametrize("end", ["h.1.mlp", "h.1.attn.q"])
def test_rows_sum_to_the_real_activations_also_of_a_frozen_layer(rule, end):
    model, x = case("transformer")
    found = km.matrix(model, x, rule=rule).between("h.0.mlp", end, classes=[40, 3])
    assert_close(found.dense().sum(1), by_autograd(model, x)[end][0].flatten()[[40, 3]], **EXACT)
    assert found.dense()[:, :-1].any()


def test_between_agrees_with_through_and_has_an_inside_of_its_own():
    M = km.matrix(*case("transformer"), classes=[4, 2])
    part = M.between("h.0")
    assert part.classes == (4, 2)
    assert_close(part.dense()[:, :-1], M.through("h.0")["h.0"].flatten(1), **EXACT)
    assert_close(part.through("h.1.mlp"), M.through("h.1.mlp"), **EXACT)
    assert_close(sum(part.biases().values()), part.bias, **EXACT)
    assert list(part.heads()) == ["h.1.attn"]


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [("h.1", "h.0", "earlier"), ("h.0.attn.q", None, "frozen"), ("h.*", None, "matches 2")],
)
def test_bad_ends_are_refused(start, end, message):
    with pytest.raises(km.InvalidInput, match=message):
        km.matrix(*case("transformer")).between(start, end)


@pytest.mark.parametrize("rule", ["chord", "tangent", "hybrid"])
def test_the_quiver_can_be_run_by_hand(rule):
    model, x = case("transformer")
    quiver, values = km.matrix(model, x, rule=rule).quiver(), [x]
    for vertex in range(1, len(quiver.shapes)):
        terms = [a.apply(values[a.source]) for a in quiver.arrows if a.target == vertex]
        values.append(sum(terms) + (0 if quiver.bias(vertex) is None else quiver.bias(vertex)))
    assert_close(values[-1], model(x), **EXACT)
    assert_close(values[quiver.layers["h.0"]], by_autograd(model, x)["h.0"][0], **EXACT)
    assert ("matrix", "h.1.mlp.0") in {(a.kind, a.layer) for a in quiver.arrows}
    with pytest.raises(TypeError):
        quiver.layers["h.0"] = 0


def test_a_name_stays_text_in_dot():
    model = nn.Sequential()
    model.add_module('a"];\\', nn.Linear(3, 2))
    dot = km.matrix(model, torch.randn(1, 3)).quiver().to_dot()
    assert '1 [label="a\\"];\\\\\\n1 × 2", style=filled];' in dot
    assert "0 -> 1" in dot


@given(
    st.sampled_from([1, 7, 90, 200]), st.sampled_from([3, 150]), st.integers(1, 4), st.booleans()
)
def test_svd_equals_that_of_the_dense_matrix(rows, columns, k, double):
    torch.manual_seed(rows + k)
    dtype, close = (torch.float64, 1e-9) if double else (torch.float32, 2e-4)
    model = nn.Sequential(nn.Linear(columns, 120), nn.ReLU(), nn.Linear(120, rows)).to(dtype)
    M, k = km.matrix(model, torch.randn(columns, dtype=dtype)), min(k, rows)
    U, S, Vh = M.svd(k)
    dense = M.dense().double()
    values = torch.linalg.svdvals(dense)[:k]
    assert (U.shape, Vh.shape) == ((rows, k), (k, columns + 1))
    for error in (
        S - values,
        dense @ Vh.double().T - U * S,
        U.double().T @ dense - S[:, None] * Vh,
    ):
        assert error.abs().max() < close * values[0]
    assert_close(U.T @ U, torch.eye(k, dtype=dtype))


def test_svd_refuses_what_it_cannot_give():
    M = km.matrix(nn.Linear(300, 200), torch.randn(300), max_memory=20_000)
    with pytest.raises(km.InvalidInput, match="200 singular values"):
        M.svd(201)
    with pytest.raises(km.TooLarge, match="max_memory"):
        M.svd(3)
