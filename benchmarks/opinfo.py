"""knowmat against PyTorch's own OpInfo and ModuleInfo databases: `python -m benchmarks.opinfo`.

Each operation or module that is differentiable in float64 is wrapped as a function of one input.
Its rows must sum to its outputs under every rule. Under tangent, and wherever `is_germ` is true,
they must also equal autograd's Jacobian times the input, or else that from finite differences.
With a baseline, the last column must be its outputs, and an unchanged entry's column zero.

Each gets the worst verdict over its samples and the rules. The last line gives the counts, and
the run fails if any verdict is worse than a refusal that names the operation.
"""

import argparse
import contextlib
import itertools
import random
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import knowmat as km
from tests.support import is_replayed

F64 = torch.float64
LARGEST = 600  # numbers in, and numbers out
RULES = ("tangent", "chord", "hybrid", "secant")
ORDER = ["right", "refused by name", "refused otherwise", "crashed", "silently wrong"]
REPLAYS: Counter[str] = Counter()

Function = Callable[[Tensor], Tensor]
Cases = Iterator[tuple[Function, Tensor]]


def is_real(t: Any) -> bool:
    return isinstance(t, Tensor) and t.dtype == F64 and t.layout == torch.strided


def functions(call: Callable[..., Any], args: Any, kwargs: Any, every: bool) -> Cases:
    """(f, x) for the first float64 argument, or for each."""
    flat, spec = tree_flatten((args, kwargs))
    slots = [i for i, t in enumerate(flat) if is_real(t) and (i == 0 or t.requires_grad)]
    flat = [t.detach() if isinstance(t, Tensor) else t for t in flat]
    for slot in slots if every else slots[:1]:

        def f(v: Tensor, slot: int = slot) -> Tensor:
            given = [t.clone() if isinstance(t, Tensor) else t for t in flat]
            given[slot] = v.reshape(flat[slot].shape)
            a, k = tree_unflatten(given, spec)
            outs = [t for t in tree_leaves(call(*a, **k)) if isinstance(t, Tensor)]
            outs = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in outs]
            return torch.cat([t.reshape(-1) for t in outs if t.is_floating_point()])

        yield f, flat[slot].flatten().clone()


def operation_cases(op: Any, every: bool) -> Cases:
    for sample in op.sample_inputs("cpu", F64, requires_grad=True):
        yield from functions(op.op, (sample.input, *sample.args), sample.kwargs, every)


def module_cases(info: Any, every: bool) -> Cases:
    options = {"device": "cpu", "dtype": F64, "requires_grad": True, "training": False}
    for sample in info.module_inputs_func(info, **options):
        if (made := sample.constructor_input) and (given := sample.forward_input):
            module = info.module_cls(*made.args, **made.kwargs).to(F64).eval()
            yield from functions(module, given.args, given.kwargs, every)


def database(every: bool) -> dict[str, Callable[[], Cases]]:
    operations = {
        op.full_name: partial(operation_cases, op, every)
        for op in op_db
        if op.supports_autograd and F64 in op.supported_backward_dtypes("cpu")
    }
    modules = {m.name: partial(module_cases, m, every) for m in module_db if F64 in m.dtypes}
    return operations | modules


def oracle(f: Function, x: Tensor) -> tuple[Tensor, Tensor] | None:
    """The outputs and the Jacobian, or None for a sample that cannot judge."""
    if not 0 < x.numel() <= LARGEST or not x.isfinite().all():
        return None
    try:
        y = f(x.clone()).detach()
        if not 0 < y.numel() <= LARGEST or not y.isfinite().all():
            return None
        J = torch.autograd.functional.jacobian(lambda v: f(v.clone()), x)
    except Exception:
        return None
    return (y, J) if J.isfinite().all() else None


def close(a: Tensor, b: Tensor, tolerance: float = 1e-7) -> bool:
    size = 1 + float(b.abs().max())
    return a.shape == b.shape and bool(((a - b).abs() <= tolerance * size).all())


def differences(f: Function, x: Tensor, h: float = 1e-6) -> Tensor:
    return torch.stack([(f(x + e) - f(x - e)).detach() / (2 * h) for e in h * torch.eye(len(x))], 1)


def baseline_for(f: Function, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor] | None:
    """As far from x as f allows, with every third entry unchanged; and the outputs there."""
    noise = torch.randn(len(x), dtype=F64) * (torch.arange(len(x)) % 3 < 2)
    for b in (x + noise * x.abs().mean(), x * (1 + 0.2 * noise.tanh()), x * (1 + 1e-3 * noise)):
        with contextlib.suppress(Exception):
            if (start := f(b.clone()).detach()).shape == y.shape and start.isfinite().all():
                return b, start
    return None


def judge(f: Function, x: Tensor, y: Tensor, J: Tensor, rule: str) -> tuple[str, str]:
    b, start = (baseline_for(f, x, y) or (x, y)) if rule == "secant" else (None, None)
    try:
        matrix = km.matrix(f, x, rule=rule, baseline=b)
        M = matrix.dense()
    except (km.UnsupportedOperation, km.TrainingMode) as error:
        return "refused by name", str(error)
    except km.KnowmatError as error:
        return "refused otherwise", f"{type(error).__name__}: {error}"
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}:{place.lineno}"
        return "crashed", f"{type(error).__name__} at {where}: {error}"
    block, expected = M[:, :-1], J * x
    allowed = max(1e-7, torch.finfo(y.dtype).eps) * (1 + M.abs().max())
    if len(M) != len(y) or not (M.sum(1) - y).abs().max() <= allowed:
        return "silently wrong", "rows do not sum to the outputs"
    if b is not None and not (
        close(M[:, -1], start.double(), 1e-13) and not block[:, x == b].any()
    ):
        return "silently wrong", "the last column, or that of an unchanged entry, is wrong"
    if b is not None:
        return "right", ""
    differs = (rule == "tangent" or matrix.is_germ) and not close(block, expected)
    if differs and not close(block, differences(f, x) * x, 1e-5):
        gap = float((block - expected).abs().max())
        return "silently wrong", f"differs from Jacobian x input by {gap:.3g}"
    if rule != "tangent" and not block.any() and expected.abs().max() > 1e-9 and y.any():
        return "silently wrong", "the input block is all zero, and the Jacobian is not"
    return "right", ""


def judge_replay(f: Function, x: Tensor, y: Tensor, J: Tensor, rule: str) -> tuple[str, str] | None:
    """Prepared at another input, it must give the matrix of a fresh recording."""
    example = (baseline_for(f, x, y) or (x, y))[0]
    options = {"rule": rule, "baseline": example if rule == "secant" else None}
    try:
        fresh = km.matrix(f, x, **options).dense()
        km.matrix(f, example, rule="tangent" if rule == "secant" else rule)
    except Exception:  # `judge` reports that.
        return None
    try:
        with warnings.catch_warnings(record=True, action="always") as said:
            found = km.matrix(km.prepare(f, example, rule), x, **options)
        M = found.dense()
    except Exception as error:
        return "crashed", f"prepared: {type(error).__name__}: {error}"
    if not close(M, fresh, max(1e-9, torch.finfo(y.dtype).eps)):
        return "silently wrong", "a replay differs from a fresh recording"
    if any("another output" in str(w.message) or "follows more" in str(w.message) for w in said):
        return "crashed", "a replay gave another output, and was given up"
    REPLAYS["replayed" if is_replayed(found) else "recorded anew"] += 1
    return "right", ""


def verdicts_on(cases: Cases, samples: int) -> list[tuple[str, str, str]]:
    """The verdict, its reason and the rule, for samples spread over the first 200 cases."""
    pool = list(itertools.islice(cases, 200))[::-1]
    step = max(1, len(pool) // samples)
    pool = [case for start in range(step) for case in pool[start::step]]
    usable = ((f, x, *truth) for f, x in pool if (truth := oracle(f, x)))
    return [
        (*verdict, rule)
        for case in itertools.islice(usable, samples)
        for rule in RULES
        for check in (judge, judge_replay)
        if (verdict := check(*case, rule))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these operations and modules")
    parser.add_argument("--slice", type=int, help="only this many of them, drawn with a fixed seed")
    parser.add_argument("--samples", type=int, default=3, help="how many inputs to try for each")
    parser.add_argument("--every-input", action="store_true", help="not only the first argument")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    cases = database(options.every_input)
    if unknown := set(options.names) - set(cases):
        parser.error(f"the databases have no {', '.join(sorted(unknown))}")
    names = options.names or list(cases)
    if options.slice:
        names = random.Random(0).sample(names, min(options.slice, len(names)))
    worst, checks = {}, 0
    for name in names:
        torch.manual_seed(0)
        if found := verdicts_on(cases[name](), options.samples):
            worst[name] = max(found, key=lambda verdict: ORDER.index(verdict[0]))
            checks += len(found)
    for group in ORDER[1:]:
        for name, (verdict, why, rule) in worst.items():
            if verdict == group:
                print(f"{group}: {name} [{rule}] {' '.join(why.split())[:230]}")
    counts = Counter(verdict for verdict, _, _ in worst.values())
    skipped = len(names) - len(worst)
    print(f"{len(worst)} operations and modules, {checks} checks; {skipped} had no usable sample")
    print(" / ".join(f"{counts[group]} {group}" for group in ORDER))
    print("Prepared: " + ", ".join(f"{count} {how}" for how, count in REPLAYS.items()))
    sys.exit(any(counts[group] for group in ORDER[2:]))


if __name__ == "__main__":
    main()
