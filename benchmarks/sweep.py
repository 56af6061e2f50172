"""Every torchvision classifier and one model of each timm family: `python -m benchmarks.sweep`.

Weights are redrawn and batch norms calibrated. A model is *exact* if, on two rows,

- both rules pass the self-check with a residual of at most 1e-4,
- the tangent rule equals autograd to 1e-4, as does the chord rule where it claims to be the germ,
- a model that was prepared at another input gives the same rows to 1e-4,
- and the live back end equals the dense one to 1e-4 (tried below 1e9 multiply-adds a row).

A model that float32 rounding keeps from the first three gets a second try in float64, at 1e-6
(some cast to float32 themselves). A model is *refused* if knowmat raises `UnsupportedOperation`
or `TrainingMode`. Anything else is *wrong*.

With `--secant`, a model is exact if, from a baseline and in float64, its rows sum to its outputs
and end in the baseline's, to 1e-6.
"""

import argparse
import contextlib
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from unittest import mock

import timm
import torch
import torchvision

import knowmat as km
from tests.support import autograd_matrix, is_replayed, randomised, relative

ROWS = [0, 1]
SMALL = "zepto atto femto pico nano xxs tiny _xs _t0 _t small _s0 b0 _s_ 18 121 26 50 base".split()  # noqa: SIM905
SMALLEST = {"vision_transformer_sam": "samvit_base_patch16_224", "levit": "levit_128s"}


def names() -> Iterator[tuple[str, str]]:
    for name in torchvision.models.list_models(torchvision.models):
        yield "torchvision", name

    def size(name: str) -> tuple[int, list[int]]:
        rank = next((i for i, word in enumerate(SMALL) if word in name), len(SMALL))
        return rank, [int(number) for number in re.findall(r"\d+", name)]

    for family in timm.list_modules():
        yield "timm", SMALLEST.get(family) or min(timm.list_models(module=family), key=size)


def build(library: str, name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    # Every parameter is redrawn, so the slow default draws are left out.
    with (
        mock.patch.object(torch.Tensor, "uniform_", lambda self, *_, **__: self.zero_()),
        mock.patch.object(torch.Tensor, "normal_", lambda self, *_, **__: self.zero_()),
        mock.patch.object(torch.nn.init, "trunc_normal_", lambda tensor, *_, **__: tensor),
    ):
        if library == "timm":
            model = timm.create_model(name, num_classes=10)
            shape = model.pretrained_cfg["input_size"]
        else:
            small = {"image_size": 224 if "32" in name else 112} if name.startswith("vit") else {}
            model = torchvision.models.get_model(name, num_classes=10, **small)
            shape = (3, *[small.get("image_size", 224)] * 2)
    for side in (96, 224) if shape[1] > 400 else (96,):  # A small picture, if the model takes it.
        with contextlib.suppress(AssertionError, RuntimeError, ValueError), torch.no_grad():
            model.eval()(torch.zeros(1, shape[0], side, side))
            shape = (shape[0], side, side)
            break
    x = torch.randn(1, *shape)
    return randomised(model, shape, like=x).requires_grad_(False), x


def contiguous_gradient(module: torch.nn.Module, args: object, output: torch.Tensor) -> None:
    """PyTorch 2.14's batch norm backward misreads a transposed gradient in a batch of one."""
    output.register_hook(torch.Tensor.contiguous)


def worst_error(model: torch.nn.Module, x: torch.Tensor) -> float:
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                hooks.enter_context(module.register_forward_hook(contiguous_gradient))
        expected = autograd_matrix(model, x, ROWS)
    if not expected[:, :-1].any():
        raise ValueError("the redrawn model ignores its input")
    chord, tangent = (km.matrix(model, x, ROWS, rule, "dense") for rule in ("chord", "tangent"))
    rows = chord.dense()
    # The slope block apart, since a large bias column would hide its errors.
    errors = [relative(tangent.dense()[:, :-1], expected[:, :-1]), chord.residual, tangent.residual]
    if chord.is_germ:
        errors.append(relative(rows[:, :-1], expected[:, :-1]))
    if x.dtype == torch.float32 and chord.slope.quiver.cost < 1e9:
        live = km.matrix(model, x, ROWS, backend="live").dense()
        # Not for the second try to excuse, since float64 has no live back end.
        if not (gap := relative(live[:, :-1], rows[:, :-1])) <= 1e-4:
            raise ValueError(f"the back ends differ by {gap:.0e}")
    return float(torch.tensor([*errors, replay_error(model, x, rows)]).max())


def replay_error(model: torch.nn.Module, x: torch.Tensor, rows: torch.Tensor, **options) -> float:
    """Of the model prepared at another input. In float32 a unit near zero may flip."""
    fast = km.prepare(model, torch.randn_like(x), "secant" if options else "chord")
    found = km.matrix(fast, x, ROWS, backend="dense", **options)
    if not is_replayed(found):
        warnings.warn("it was recorded anew", RuntimeWarning, stacklevel=1)
    return relative(found.dense()[:, :-1], rows[:, :-1])


def secant_error(model: torch.nn.Module, x: torch.Tensor) -> float:
    """The baseline keeps the input's first line of pixels, whose columns must be zero."""
    b = torch.cat([x[:, :, :1], x[:, :, 1:].flip(3).roll(1, 1)], 2)
    rows = km.matrix(model, x, ROWS, backend="dense", baseline=b).dense()
    if rows[:, :-1][:, (x == b).flatten()].any():
        raise ValueError("an unchanged pixel has a column")
    with torch.no_grad():
        ends = torch.stack([model(x).flatten(), model(b).flatten()])
    found = torch.stack([rows.sum(1), rows[:, -1]])
    error = float((found - ends[:, ROWS]).abs().max() / ends.abs().max())
    return max(error, replay_error(model, x, rows, baseline=b))


def verdict(library: str, name: str, secant_only: bool) -> tuple[str, str]:
    torch.manual_seed(0)
    try:
        model, x = build(library, name)
        if secant_only:
            error = secant_error(model.double(), x.double())
            return "exact" if error <= 1e-6 else "wrong", f"{error:.0e} in float64"
        if (error := worst_error(model, x)) <= 1e-4:
            return "exact", f"{error:.0e}"
        wide = worst_error(model.double(), x.double())
        return (
            "exact" if wide <= 1e-6 else "wrong",
            f"{wide:.0e} in float64, {error:.0e} in float32",
        )
    except (km.UnsupportedOperation, km.TrainingMode) as error:
        return "refused", str(error).split(". ")[0]
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {error}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only LIBRARY:NAME that match")
    parser.add_argument("--secant", action="store_true", help="only the baseline, in float64")
    options = parser.parse_args()
    counts: Counter[tuple[str, str]] = Counter()
    for library, name in names():
        if re.search(options.pattern, f"{library}:{name}"):
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("ignore")
                warnings.simplefilter("always", RuntimeWarning)
                outcome, detail = verdict(library, name, options.secant)
            detail += "".join(dict.fromkeys(f"; {str(w.message)[:90]}" for w in said))
            counts[library, outcome] += 1
            print(f"{library + ':' + name:48}{outcome:9}{detail}", flush=True)
    print(
        ", ".join(f"{library}: {n} {outcome}" for (library, outcome), n in sorted(counts.items()))
    )
    sys.exit(any(outcome == "wrong" for _, outcome in counts))


if __name__ == "__main__":
    main()
