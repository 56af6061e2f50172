"""The counterfactual study: the paper's one linear programme, beside a walk across regions."""

from collections.abc import Sequence
from itertools import product
from numbers import Integral
from typing import Any, Unpack

import numpy as np
import torch
from scipy.stats import binomtest

from knowmat.analysis.counterfactual import counterfactual as find_counterfactual
from knowmat.core.classes import named_class
from knowmat.core.errors import InvalidInput
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel
from knowmat.report.blocks import Block, Dots, Points, Table
from knowmat.stats import Estimate, bootstrap
from knowmat.studies._distances import group_rows
from knowmat.studies._models import PAPER_MODELS, logits
from knowmat.studies._result import Result
from knowmat.studies._study import Options, Row, Study

_DEFAULT = {"count": 9}
_PAPER = {"models": PAPER_MODELS}
_REGIONS = ("one", "many")
_KINDS = ("runner-up", "random")
_COLUMNS = {
    "aim": "target",
    "regions": "regions",
    "trials": "trials",
    "region_ok": "stays in region",
    "above_source": "above source",
    "predicted": "predicted",
    "median_l1": "median ℓ1, normalised",
}
_PUBLISHED = {"trials": 54, "region_ok": 0, "above_source": 0, "median_l1": 116}
_LEAD = (
    "Inside one activation region the network is affine, so the least change in ℓ1 that lifts a "
    "target class above the predicted one solves a linear programme. The paper solves it once "
    "(“one”), and the answer leaves the region it was derived in. “Many” takes a step, recomputes "
    "the slope, and goes on. The model itself judges every outcome."
)


@leaves_as_found
def counterfactual(
    models: Any = None,
    inputs: Any = None,
    *,
    targets: Sequence[int | str] | int | str | None = None,
    max_change: float | None = None,
    **options: Unpack[Options],
) -> Result:
    """Search for a counterfactual of each image in one region and in many, with pixels in [0, 1].

    Args:
        targets: class indices or names, "runner-up" (the second largest logit) or "random" (any
            other class). By default, one of each of the last two.
        max_change: the most that one pixel value may move, out of 1.
    """
    study = Study("counterfactual", models, inputs, options, default=_DEFAULT, paper=_PAPER)
    wanted = _targets(_KINDS if targets is None else targets)
    for source, target in product(study.sources, wanted):
        if target not in _KINDS:
            named_class(target, source.load().class_names)
    if max_change is not None and not 0 < max_change <= 1:
        raise InvalidInput(
            f"max_change is a share of the pixel range, in (0, 1], not {max_change}."
        )
    tasks = {
        f"{sample.name}, {target}": (sample, target, max_change, study.seed_for(sample.name))
        for sample in study.samples
        for target in wanted
    }
    with study.running({"max_change": max_change}):
        found = {s.name: study.map(s.name, _trial, tasks, s.load) for s in study.sources}
    study.settings["targets"] = wanted
    rows = [
        {"model": name} | row for name in found for pair in found[name].values() for row in pair
    ]
    if not rows:
        raise InvalidInput("Every input already has the target class. Choose another target.")
    cells = group_rows(rows, "model", "aim", "regions")
    summary = [
        dict(zip(("model", "aim", "regions"), key, strict=True)) | _cell(own, study.seed)
        for key, own in cells.items()
    ]
    return study.finish(
        _LEAD, rows, {"cells": summary, "paper": _PUBLISHED}, _blocks(summary, rows)
    )


def _targets(given: Any) -> list[int | str]:
    listed: list[Any] = [given] if isinstance(given, str | Integral) else list(given)
    targets = [int(t) if str(t).isdecimal() else t for t in listed]
    if not targets or not all(isinstance(t, str) or (type(t) is int and t >= 0) for t in targets):
        raise InvalidInput(
            f"A target is a class's index or name, 'runner-up' or 'random'; not {given!r}."
        )
    return list(dict.fromkeys(targets))


def _trial(model: LoadedModel, task: tuple[Sample, Any, float | None, int]) -> list[Row]:
    """A row for each search; none if the target is what the model already predicts."""
    sample, aim, max_change, seed = task
    x = model.prepare(sample).x
    order = logits(model.module, x)[0].argsort(descending=True, stable=True).tolist()
    source = order[0]
    if aim == "runner-up":
        target = order[1]
    elif aim == "random":
        target = int(np.random.default_rng(seed).choice(sorted(order[1:])))
    else:
        target = named_class(aim, model.class_names)
    if target == source:
        return []
    low, high = torch.zeros_like(x), torch.ones_like(x)
    if x.ndim == 4:
        low, high = map(model.preprocessing.normalise, (low, high))
    if (x < low - 1e-4).any() or (x > high + 1e-4).any():
        raise InvalidInput(
            f"{sample.name} has values outside [0, 1] before normalisation. Pass pixels, with the "
            "model's mean and std; for other bounds, call find_counterfactual."
        )
    limit = None if max_change is None else max_change * (high - low)
    names = dict(enumerate(model.class_names))
    rows = []
    for regions in _REGIONS:
        found = find_counterfactual(
            model.module, x, target, bounds=(low, high), max_change=limit, regions=regions
        )
        after = logits(model.module, found.input)[0]
        change = ((found.input - x) / (high - low)).abs()
        rows.append(
            {
                "input": sample.name,
                "aim": str(aim),
                "regions": regions,
                "source": source,
                "source_name": names.get(source),
                "target": target,
                "target_name": names.get(target),
                "above_source": bool(after[target] > after[source]),
                "predicted": bool(after.argmax() == target),
                "region_ok": found.region_ok,
                "l1": float(found.l1),
                "pixel_linf": float(change.max()),
                "changed": int(change.count_nonzero()),
            }
        )
    return rows


def _cell(rows: list[Row], seed: int) -> Row:
    cell: Row = {"trials": len(rows)}
    for key in ("region_ok", "above_source", "predicted"):
        cell[key] = _rate([row[key] for row in rows])
    for key in ("l1", "changed"):
        cell[f"median_{key}"] = bootstrap(np.median, [row[key] for row in rows], seed=seed)
    return cell


def _rate(outcomes: list[Any]) -> Estimate | None:
    if None in outcomes:  # Only ReLU-like networks have regions.
        return None
    # A bootstrap of outcomes that are all alike would claim certainty; Wilson's interval does not.
    test = binomtest(sum(outcomes), len(outcomes))
    low, high = test.proportion_ci(method="wilson")
    return Estimate(test.statistic, low, high, len(outcomes))


def _blocks(cells: list[Row], rows: list[Row]) -> list[Block]:
    blocks: list[Block] = []
    trials, l1 = _PUBLISHED["trials"], _PUBLISHED["median_l1"]
    published: list[Any] = ["paper", "one", trials, 0.0, 0.0, None, l1]
    for (name,), of_model in group_rows(cells, "model").items():
        own = [[cell[field] for field in _COLUMNS] for cell in of_model]
        note = (
            "Shares of trials, with Wilson intervals. “Above source” is the paper's criterion; "
            "“predicted” means that the target beats every class. ℓ1 is in the model's input "
            "units, over all trials. The paper's row pools three networks and two targets."
        )
        title, columns = f"Outcomes: {name}", list(_COLUMNS.values())
        blocks.append(Table(title, columns, [*own, published], "" if blocks else note))
    rates: Row = {}
    for cell in cells:
        by_regions = rates.setdefault(f"{cell['model']}: {cell['aim']}", {})
        by_regions[cell["regions"]] = cell["above_source"]
    sizes: Row = {}
    for one, many in zip(rows[::2], rows[1::2], strict=True):
        if many["above_source"]:
            xs, ys = sizes.setdefault(f"{one['model']}: {one['aim']}", ([], []))
            xs.append(one["l1"])
            ys.append(many["l1"])
    blocks.append(Dots("The target ends above the source", "share of trials", rates))
    if sizes:
        blocks.append(
            Points(
                "What one region promises, and what it took",
                "ℓ1 of the one-region answer",
                "ℓ1 across many regions",
                sizes,
                "Trials in which the walk across many regions succeeded.",
                log_x=True,
                log_y=True,
            )
        )
    return blocks
