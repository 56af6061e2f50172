"""Kernels that write into memory which outlives the pass, and models that only read such memory."""

import copy
import ctypes
import functools
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import xxhash
from torch import nn
from torch.testing import assert_close

import knowmat as km
from knowmat.trace import record
from tests.support import autograd_matrix, randomised
from tests.trace.test_unseen import address, kernel


@pytest.fixture(autouse=True)
def _nothing_checked_yet():
    record._passed.clear()


class Net(nn.Module):
    """`branch` gets a tensor that the rest of the network reads too."""

    def __init__(self, branch):
        super().__init__()
        self.first, self.last, self.norm = nn.Linear(4, 4), nn.Linear(4, 2), nn.BatchNorm1d(4)
        self.register_buffer("buffer", torch.zeros(1, 4))
        self.wide, self.raw = torch.zeros(3, 4), torch.zeros(16, dtype=torch.uint8)
        self.array, self.branch, self.calls = np.zeros((1, 4), "float32"), branch, deque()
        self.eval()

    def forward(self, x):
        self.calls.append("start")
        z = self.first(x)
        z = z.relu() + self.branch(self, z)
        self.calls.append("end")
        return self.last(z)


def into_the_array(net, z):
    ctypes.memmove(net.array.ctypes.data, address(z), z.nbytes)
    return net.array


def wiped_afterwards(net, z):
    twice = 2 * kernel(z, net.buffer)
    ctypes.memset(address(net.buffer), 0, z.nbytes)
    return twice


def in_a_thread(net, z):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(net.buffer.copy_, z.detach()).result()
    return net.buffer


WRITERS = {
    "a buffer": lambda net, z: kernel(z, net.buffer),
    "part of an attribute": lambda net, z: kernel(z, net.wide[1]),
    "cleared first": lambda net, z: kernel(z, net.buffer.zero_()),
    "scaled in place": lambda net, z: kernel(z, net.buffer).mul_(2),
    "read before too": lambda net, z: net.wide[0] * 0 + kernel(z, net.wide[0]),
    "wiped afterwards": wiped_afterwards,
    "bytes": lambda net, z: kernel(z, net.raw).view(torch.float32),
    "then normalised": lambda net, z: net.norm(kernel(z, net.buffer)),
    "then one number": lambda net, z: kernel(z, net.buffer)[0, 0].item(),
    "an array, shared": lambda net, z: torch.from_numpy(into_the_array(net, z)),
    "an array, copied": lambda net, z: torch.tensor(into_the_array(net, z)),
    "a frozen parameter": lambda net, z: kernel(z, net.norm.bias),
    "a thread": in_a_thread,
}


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_a_write_into_kept_memory_is_refused(name, has_run):
    model, x = Net(WRITERS[name]), torch.randn(1, 4)
    model.norm.bias.requires_grad_(name != "a frozen parameter")
    if has_run:
        with torch.no_grad():
            model(x)
    for _ in range(2):
        with pytest.raises(km.UnsupportedOperation, match="register_rule") as refusal:
            km.matrix(model, x)
    assert name == "a frozen parameter" or "The first sign of it is `" in str(refusal.value)


def test_a_kernel_after_an_embedding_is_refused():
    table, net = nn.Embedding(9, 4), Net(WRITERS["a buffer"])
    with pytest.raises(km.UnsupportedOperation, match="register_rule"):
        km.matrix(lambda ids: net(table(ids[:, 0])), torch.tensor([[3]]))


@pytest.mark.parametrize("otherwise", ["branches", "raises"])
def test_a_kernel_that_runs_only_near_the_input_is_refused(otherwise):
    net = Net(WRITERS["a buffer"])

    def model(x):
        if x.min() > 9:
            return net(x)
        assert otherwise == "branches"
        return x[:, :2]

    with pytest.raises(km.UnsupportedOperation, match="register_rule"):
        km.matrix(model, torch.full((1, 4), 10.0))


def test_a_kernel_that_is_switched_on_later_is_refused():
    switches, x = [], torch.randn(1, 4)
    model = Net(lambda net, z: kernel(z, net.buffer) if switches else net.buffer)
    km.matrix(model, x)
    switches.append("on")
    with pytest.raises(km.UnsupportedOperation, match="register_rule"):
        km.matrix(model, x)


def cached_table():
    table = functools.cache(lambda: torch.tensor([1.0, 2, 3, 4]))
    return lambda net, z: z * table() + torch.tensor([4.0, 3, 2, 1])


ROWS = np.arange(16, dtype="float32").reshape(4, 4)
READERS = {
    "a buffer": lambda net, z: net.buffer,
    "a counter": lambda net, z: net.buffer.add_(1),
    "a literal": lambda net, z: torch.tensor([1.0, 2, 3, 4]),
    "an array": lambda net, z: torch.from_numpy(ROWS)[1],
    "a cache": cached_table(),
    "a chosen row": lambda net, z: net.wide[z[0, :3].argmax()],
    "a chosen array": lambda net, z: torch.tensor(ROWS[int(z.argmax())]),
    "an unread result": lambda net, z: (z.tanh(), net.buffer)[1],
    "a kernel on weights": lambda net, z: kernel(net.first.bias, net.buffer),
}


@pytest.mark.parametrize("name", READERS)
def test_ordinary_uses_of_kept_memory_give_autograds_matrix(name):
    model = Net(READERS[name])
    model.buffer.normal_(), model.wide.normal_()
    for x in 0.1 * torch.randn(6, 1, 4):
        record._passed.clear()
        assert_close(km.matrix(model, x).dense(), autograd_matrix(copy.deepcopy(model), x))


@pytest.mark.parametrize("name", ["a buffer", "a counter", "an array", "an unread result"])
def test_the_check_runs_once_and_stops_at_the_last_read(name):
    model = Net(READERS[name])
    for x in torch.randn(3, 1, 4):
        km.matrix(model, x)
    assert list(model.calls) == ["start", "end", "start", "start", *["start", "end"] * 2]


def test_a_model_with_only_parameters_and_numbers_is_never_checked():
    model = Net(lambda net, z: net.norm(z) * torch.tensor(0.5))
    km.matrix(model, torch.randn(1, 4))
    km.matrix(model.requires_grad_(False), torch.randn(1, 4))
    assert list(model.calls) == ["start", "end"] * 2


def test_held_inputs_may_change_without_another_check():
    net = Net(READERS["a buffer"])
    for x, held in torch.randn(3, 2, 1, 4):
        km.matrix(lambda a, b: net(a * b), (x, held), hold=[1])
    assert net.calls.count("start") == 3 + 2


@pytest.mark.parametrize("frozen", [False, True])
def test_hooks_and_caches_keep_only_the_users_input(frozen):
    def caching(net, z):
        net.cache["z"] = kept["z"] = z
        net.cache["all"].append(z)
        return 0 if frozen else net.buffer

    model, x, kept, seen = randomised(Net(caching)), torch.randn(1, 4), {}, []
    model.cache, z = {"all": []}, model.first(x)
    model.first.requires_grad_(not frozen)
    model.first.register_forward_hook(lambda _, args, output: seen.append(output))
    model.last.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    km.matrix(model, x)
    assert model.calls.count("start") == 3
    assert_close((seen, model.cache, kept), ([z, z.relu()], {"all": [z], "z": z}, {"z": z}))


def test_a_hook_that_prints_ends_with_the_users_input():
    model, x, kept = randomised(Net(lambda net, z: 0)), torch.randn(1, 4), {}
    model.first.register_forward_pre_hook(lambda _, args: kept.update(x=args[0], text=str(args[0])))
    km.matrix(model, x)
    assert_close(kept["x"], x)


def test_a_large_tensor_is_hashed_whole_only_by_the_check(monkeypatch):
    big, x, sizes = torch.zeros(100_001, 4), torch.randn(1, 4), []
    with pytest.raises(km.UnsupportedOperation, match="register_rule"):
        km.matrix(lambda x: (kernel(x, big[777]), x + big.sum(0))[1], x)

    def model(x):
        return x + big.sum(0)

    km.matrix(model, x)
    monkeypatch.setattr(
        xxhash,
        "xxh3_64_intdigest",
        lambda data, digest=xxhash.xxh3_64_intdigest: (sizes.append(len(data)), digest(data))[1],
    )
    km.matrix(model, x)
    assert 0 < sum(sizes) < big.nbytes / 20


def test_a_rule_lets_a_kernel_keep_its_buffer():
    model, x = Net(lambda net, z: staged(z)), torch.randn(1, 4)

    @torch.library.custom_op("kept::staged", mutates_args=())
    def staged(z: torch.Tensor) -> torch.Tensor:
        return kernel(z, model.buffer).clone()

    km.register_rule(staged)(lambda freeze, z: z.clone())
    found = km.matrix(model, x).dense()
    model.branch = lambda net, z: z
    assert_close(found, autograd_matrix(model, x))
