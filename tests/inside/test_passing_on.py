"""A module that returns numbers which others read too is what a forward hook on it would change."""

from collections import namedtuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import knowmat as km
from tests.inside.models import Apply, by_hook
from tests.support import autograd_matrix, randomised

Pair = namedtuple("Pair", "first second")


class Keeps(nn.Module):
    def forward(self, x):
        self.kept = x.tanh()
        return self.kept


class Around(nn.Module):
    def __init__(self, module, use):
        super().__init__()
        self.first, self.module, self.use = nn.Linear(4, 4), module, use

    def forward(self, x):
        h = self.first(x)
        return self.use(self.module, h).flatten()[:5] if self.use else self.module(h)


def beside(module, h):
    return module(h).sin().sum() + h.cos()


def patched(module, h):
    out = module(h * 1)
    out[:, 0] = 2 * h[:, 1]
    return out.sin().sum(1) + h.sum(1)


def with_second(module, h):
    first, second = module(h)
    return first.sin() + second.cos()


CASES = {
    "identity": (nn.Identity(), beside),
    "read before": (nn.Identity(), lambda m, h: h.cos() + m(h)),
    "one operation": (nn.Identity(), lambda m, h: m(h) * h),
    "dropout": (nn.Dropout(), beside),
    "empty sequence": (nn.Sequential(), beside),
    "nested": (nn.Sequential(nn.Dropout(), nn.Identity()), beside),
    "contiguous": (Apply(torch.Tensor.contiguous), beside),
    "view": (nn.Flatten(), beside),
    "flat already": (nn.Flatten(2), beside),
    "viewed after": (nn.Identity(), lambda m, h: m(h).mT[:, 1:].sin().sum() + h),
    "of a slice": (nn.Identity(), lambda m, h: m(h[..., 1:3]).mT[:, 1].sin().sum() + h),
    "broadcast": (
        Apply(lambda h: h.expand(2, 3, 4)),
        lambda m, h: m(h).mT.cumsum(0).sin()[1] + h.mT,
    ),
    "summed in place": (nn.Identity(), lambda m, h: h.cos().add_(m(h))),
    "partly overwritten": (nn.Identity(), patched),
    "last": (nn.Identity(), None),
    "last view": (nn.Flatten(), None),
    "twice in a tuple": (Apply(lambda h: (h.tanh(),) * 2), with_second),
    "read inside": (Apply(lambda h: (t := h.tanh(), t * 2)), with_second),
    "kept": (Keeps(), lambda m, h: m(h).sin() + m.kept),
}


@pytest.mark.parametrize("name", CASES)
def test_through_between_and_patching_follow_a_hook(name):
    model, (x, clean) = randomised(Around(*CASES[name])).double(), torch.randn(2, 1, 3, 4).double()
    value, slope = by_hook(model, "module", lambda: model(x))
    there, _ = by_hook(model, "module", lambda: model(clean))
    M = km.matrix(model, x, rule="tangent")
    assert_close(M.dense(), autograd_matrix(model, x))
    assert_close(M.through("module")["module"], slope * value)
    assert_close(M.between("module").dense()[:, :-1], (slope * value).flatten(1))
    found = km.patching(model, clean, x, "module", rule="tangent")
    assert_close(found["module"], slope * (there - value))


def test_an_input_is_the_tensor_with_all_its_readers():
    model, x = randomised(Around(nn.Identity(), beside)).double(), torch.randn(1, 3, 4).double()
    found = km.matrix(model, x).through("first", "module:input", "module")
    assert found["module:input"].equal(found["first"])
    assert not found["module"].allclose(found["first"])


@pytest.mark.parametrize(
    ("pack", "take"),
    [
        (lambda h: {"out": h}, lambda out: out["out"]),
        (lambda h: [None, [h]], lambda out: out[1][0]),
        (lambda h: Pair(h, 1), lambda out: out.first),
    ],
)
def test_an_input_that_comes_back_in_a_container(pack, take):
    model = randomised(Around(Apply(pack), lambda m, h: take(m(h)) + 2 * h))
    found = km.matrix(model, torch.randn(1, 3, 4)).through("first", "module")
    assert_close(3 * found["module"], found["first"])


STEPS = {
    "transpose": lambda t: t.transpose(0, -1),
    "slice": lambda t: t[..., ::2],
    "tail": lambda t: t[..., t.shape[-1] // 2 :],
    "flatten": lambda t: t.flatten(),
    "window": lambda t: t.unfold(-1, min(2, t.shape[-1]), 1),
    "expand": lambda t: t.expand(2, *t.shape),
}


@given(*[st.lists(st.sampled_from(list(STEPS)), max_size=3)] * 2, st.booleans())
def test_views_and_writes_around_it_keep_the_function(before, after, writes):
    def use(module, h):
        out = h
        for step in (*map(STEPS.get, before), module, *map(STEPS.get, after)):
            out = step(out)
        if writes:
            h[:, 1].mul_(3)
        return (out * torch.arange(out.numel()).view(out.shape)).sin().sum() + h

    model, x = randomised(Around(nn.Identity(), use)).double(), torch.randn(1, 3, 4).double()
    M = km.matrix(model, x, rule="tangent")
    assert_close(M.dense(), autograd_matrix(model, x))
    if not writes:
        value, slope = by_hook(model, "module", lambda: model(x))
        found, expected = M.through("module")["module"], slope * value
        if {"window", "expand"} & set(before):  # Entries that share memory cannot be told apart.
            found, expected = found.flatten(1).sum(1), expected.flatten(1).sum(1)
        assert_close(found, expected)


def test_the_matrix_and_its_quiver_are_those_without_the_module():
    def gated(module, h):
        h = h.tanh()
        return module(h * module(h).sin())

    x = torch.randn(1, 3, 4)
    plain, passing = (
        km.matrix(randomised(Around(m, gated)), x) for m in (lambda h: h, nn.Dropout())
    )
    assert_close(passing.dense(), plain.dense())
    assert passing.quiver().shapes == plain.quiver().shapes


NOTICING = {
    "is": lambda m, h: h if m(h) is h else 2 * h,
    "transposed in place": lambda m, h: (m(h).transpose_(1, 2), h.sin())[1],
}


@pytest.mark.parametrize("name", NOTICING)
def test_a_model_that_would_notice_a_hook_keeps_its_function(name):
    model = randomised(Around(nn.Identity(), NOTICING[name])).double()
    x = torch.randn(1, 3, 4).double()
    M = km.matrix(model, x, rule="tangent")
    assert M.logits.equal(model(x))
    assert_close(M.dense(), autograd_matrix(model, x))
    assert M.through("module:input")["module:input"].any()
    with pytest.raises(km.UnsupportedOperation, match="'module:input'"):
        M.through("module")


def test_a_part_of_a_model_follows_a_hook_too():
    model, x = randomised(Around(nn.Identity(), beside)).double(), torch.randn(1, 3, 4).double()
    value, slope = by_hook(model, "module", lambda: model(x))
    part = km.matrix(model, x, rule="tangent").between("first")
    assert_close(part.through("module")["module"], slope * value)


@pytest.mark.parametrize("symmetry", [km.symmetry.permute, km.symmetry.teleport])
def test_a_symmetrys_result_takes_the_alias_as_no_step(symmetry):
    layers = nn.Linear(4, 6), nn.Tanh(), nn.Identity(), nn.Linear(6, 2)
    model, x = randomised(nn.Sequential(*layers)).double(), torch.randn(1, 4).double()
    M = km.matrix(symmetry(model, x), x)
    (found,) = M.through(next(name for name in M.layers if name.endswith("2"))).values()
    assert_close(found.flatten(1).sum(1), model(x)[0] - model[3].bias)


def test_a_shortcut_does_not_rename_a_depth():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.shortcut = nn.Conv1d(2, 2, 3, padding=1), nn.Identity()

        def forward(self, x):
            return self.conv(x).relu() + self.shortcut(x)

    M = km.matrix(nn.Sequential(Block(), Block(), Block()), torch.randn(1, 2, 8), [0])
    (maps,) = M.inside.maps(torch.tensor([0]))
    assert [depth.name for depth in maps.maps] == ["input", "0", "1", "2"]
