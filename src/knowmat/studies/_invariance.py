"""Study 1: what moves when the weights change and the function does not."""

import copy
import math
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from knowmat import attacks, symmetry
from knowmat.core.arguments import whole
from knowmat.core.classes import Classes
from knowmat.core.errors import InvalidInput, UnsupportedOperation
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.pytorch import wide_device
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel
from knowmat.models.source import Source
from knowmat.similarity import MEASURES
from knowmat.stats import bootstrap
from knowmat.studies import _panels
from knowmat.studies._attack_list import attack_model, describe
from knowmat.studies._distances import (
    MatrixMetric,
    average,
    check_kept_logits,
    collect,
    partners,
    read_inputs,
    square,
)
from knowmat.studies._invariance_report import LEAD, PAPER, SYMMETRIES, blocks
from knowmat.studies._models import PAPER_MODELS
from knowmat.studies._result import Result
from knowmat.studies._study import Options, Row, Study

_DEFAULT = {"count": 16, "draws": 5, "probes": 16}
_PAPER = {"models": PAPER_MODELS, "count": 25_000, "draws": 50, "probes": 0}
_BATCH = 16


@leaves_as_found
def invariance(
    models: Any = None,
    inputs: Any = None,
    *,
    draws: int | None = None,
    radius: float = 1.0,
    attack: Any = "pgd",
    float64: bool = False,
    probes: int | None = None,
    classes: Classes | str | None = None,
    rule: str = "chord",
    **options: Unpack[Options],
) -> Result:
    """Teleport and permute each model, and measure the drift of its matrix and of its features.

    Args:
        draws: random teleportations, and as many permutations, for the panel. The matrices use the
            first of each.
        radius: teleportation's factors are uniform in [1 − radius, 1 + radius].
        attack: as for `attacks.run`. Its displacement is the yardstick; "none" does without.
        float64: work on a float64 copy, in which rounding flips no unit.
        probes: random probes that estimate a matrix distance; 0 for exact distances.
        classes: compare only these rows.
    """
    study = Study("invariance", models, inputs, options, default=_DEFAULT, paper=_PAPER)
    draws = whole(study.choose("draws", draws), "draws", 1)
    metric = MatrixMetric.checked(study.rule(rule), classes, study.choose("probes", probes))
    if isinstance(attack, str):
        attack = None if attack == "none" else attacks.named(attack)
    seeds = {f"{kind} {i}": study.seed_for(kind, i) for kind in SYMMETRIES for i in range(draws)}
    settings = {
        "radius": radius,
        "attack": attack and describe(attack, study.version),
        "float64": float64,
    }
    control_seed = study.seed_for("untrained")
    rows: list[Row] = []
    summary: Row = {}
    with study.running(asdict(metric) | settings, {"attack": attack} if attack else {}):
        setups = {
            s.name: partial(_Variants, s, s.untrained(control_seed), seeds, radius, float64)
            for s in study.sources
        }
        tasks = {
            name: (group, attack, metric, {s.name: study.seed_for(s.name) for s in group})
            for name, group in study.input_groups().items()
        }
        for source in study.sources:
            check_kept_logits(study, f"{source.name}, matrices", tasks, {"model": source.load()})
        found = {n: study.map(f"{n}, matrices", _drifts, tasks, s) for n, s in setups.items()}
        study.wait()
        for name, groups in found.items():
            own, samples, seen = collect(study, groups)
            views = {key: _panels.stacked(v[key] for v in seen) for key in seen[0]}
            jobs = _panel_jobs(samples, views, seeds, study.seed)
            panels = study.map(f"{name}, panel", _panel, jobs, setups[name], depends=samples)
            rows += [{"model": name} | row for row in own]
            summary[name] = _summary(own, panels, study.seed)
            summary[name]["notes"] |= next(iter(groups.values()))["refused"]
            summary[name]["outputs"] = views["model"].logits.shape[1]
    study.settings |= {"draws": draws, "draw_seeds": seeds}
    return study.finish(LEAD, rows, {"models": summary, "paper": PAPER}, blocks(summary, metric))


class _Variants:
    """A model with its teleported, permuted and untrained copies, in one process."""

    def __init__(
        self,
        source: Source,
        untrained: Source | None,
        seeds: dict[str, int],
        radius: float,
        float64: bool,
        device: torch.device | None,
    ) -> None:
        def load(source: Source) -> LoadedModel:
            model = source.load(device)
            if not float64:
                return model
            if not isinstance(model.module, nn.Module):
                raise InvalidInput(
                    "float64 converts a copy of an nn.Module, and this is a function."
                )
            wide = wide_device(model.to_device(torch.zeros(0)).device)
            return replace(model, module=copy.deepcopy(model.module).to(wide).double())

        self.model = load(source)
        self.untrained = load(untrained).module if untrained else None
        self.seeds, self.radius = seeds, radius
        self.refused: dict[str, str] = {}
        self._first: dict[str, Any] = {}

    def transformed(self, draw: str, x: Tensor) -> nn.Module:
        module: Any = self.model.module
        seed = self.seeds[draw]
        if draw.startswith("teleport"):
            return symmetry.teleport(module, x, seed=seed, radius=self.radius)
        return symmetry.permute(module, x, seed=seed)

    def by_condition(self, x: Tensor) -> dict[str, Any]:
        """The models whose matrices are compared with this one's, by condition."""
        for kind in SYMMETRIES:
            if kind not in self._first and kind not in self.refused:
                try:
                    self._first[kind] = self.transformed(f"{kind} 0", x)
                except UnsupportedOperation as error:
                    self.refused[kind] = str(error)
        if not self._first:
            raise UnsupportedOperation(" ".join(dict.fromkeys(self.refused.values())))
        return self._first | ({} if self.untrained is None else {"untrained": self.untrained})


def _drifts(
    variants: _Variants, task: tuple[list[Sample], Any, MatrixMetric, dict[str, int]]
) -> Row:
    group, attack, metric, seeds = task
    model = variants.model
    inputs, failed = read_inputs(model, group)
    cases, fooled = {}, {}
    for name, x in inputs.items():
        cases[name, "model"] = model.module, x
        cases |= {(name, kind): (module, x) for kind, module in variants.by_condition(x).items()}
        if attack is not None:
            try:
                attacked = attack_model(attack, model, x, seed=seeds[name])
            except InvalidInput as error:
                raise InvalidInput(f"{error} The study also runs with the attack 'none'.") from None
            cases[name, "adversarial"] = model.module, attacked.adversarial
            fooled[name] = bool(attacked.success)
    views: Row = {name: {} for name in inputs}
    for (name, condition), case in cases.items():
        views[name][condition] = _panels.activations(*case)
    pairs = [((name, "model"), (name, kind)) for name, kind in cases if kind != "model"]
    pairs += [((name, "model"), (other, "model")) for name, other in partners(inputs).items()]
    rows: list[Row] = []
    distances = metric.distances(cases, pairs, sum(seeds.values()))
    for ((name, _), (other, kind)), matrix in zip(pairs, distances, strict=True):
        a, b = views[name]["model"][0], views[other][kind][0]
        features = {
            "d_features": math.sqrt(square(a - b)),
            "relative_features": math.sqrt(square(a - b) / (square(a) + square(b) or 1)),
        }
        condition = "shuffled" if kind == "model" else kind
        rows.append({"input": name, "condition": condition} | matrix | features)
    adversarial = {row["input"]: row for row in rows if row["condition"] == "adversarial"}
    for row in rows:
        if reference := adversarial.get(row["input"]):
            row["fooled"] = fooled[row["input"]]
            row |= {f"adversarial_{key}": reference[key] for key in ("d_matrix", "d_features")}
    return {"rows": rows, "views": views, "failed": failed, "refused": variants.refused}


def _panel_jobs(samples: list[Sample], views: Row, seeds: Row, seed: int) -> Row:
    """name -> (the model's view, another view or the draw and samples to make it from, seed)."""
    if len(samples) < _panels.LEAST:
        return {}
    others: Row = {draw: (draw, samples) for draw in seeds if draw.split()[0] in views}
    others |= {f"{kind} 0": views[kind] for kind in views if kind != "model"}
    others["shuffled 0"] = _panels.shuffled(views["model"], seed)
    return {name: (views["model"], other, seed) for name, other in others.items()}


def _panel(variants: _Variants, job: tuple[_panels.Activations, Any, int]) -> Row:
    own, other, seed = job
    if not isinstance(other, _panels.Activations):
        draw, samples = other
        module, views = variants.transformed(draw, variants.model.prepare(samples[0]).x), []
        for first in range(0, len(samples), _BATCH):
            inputs = [variants.model.prepare(s).x for s in samples[first : first + _BATCH]]
            batches = [torch.cat(inputs)] if len({x.shape for x in inputs}) == 1 else inputs
            views += [_panels.activations(module, batch) for batch in batches]
        other = _panels.stacked(views)
    return _panels.scores(own, other, seed)


def _summary(rows: list[Row], panels: Row, seed: int) -> Row:
    conditions: Row = {}
    for condition in (*SYMMETRIES, "adversarial", "untrained", "shuffled"):
        own = [row for row in rows if row["condition"] == condition]
        found = [p["values"] for name, p in panels.items() if name.split()[0] == condition]
        if not own:
            continue
        conditions[condition] = {
            "matrix": _drift(own, "d_matrix", "relative", seed),
            "features": _drift(own, "d_features", "relative_features", seed),
            "panel": {
                name: bootstrap(np.mean, [values[name] for values in found], seed=seed)
                for name in MEASURES
                if found and all(name in values for values in found)
            },
        }
    attacked = conditions.get("adversarial", {}).get("panel", {})
    for condition in conditions.values():
        condition["panel_share"] = {
            name: _gap(name, score.value) / _gap(name, attacked[name].value)
            for name, score in condition["panel"].items()
            if name in attacked and _gap(name, attacked[name].value) > 0
        }
    inputs = {row["input"]: row.get("fooled") for row in rows}
    return {
        "inputs": len(inputs),
        "fooled": sum(inputs.values()) if "adversarial" in conditions else None,
        "conditions": conditions,
        "notes": _panels.notes(panels.values()),
    }


def _drift(rows: list[Row], distance: str, relative: str, seed: int) -> Row:
    per = f"adversarial_{distance}"
    return {
        "relative": average(rows, relative, seed),
        "median": float(np.median([row[relative] for row in rows])),
        "largest": max(row[relative] for row in rows),
        "share": average(rows, distance, seed, per) if per in rows[0] else None,
    }


def _gap(measure: str, value: float) -> float:
    """How far a score is from that of two equal representations."""
    return value if MEASURES[measure].is_distance else 1 - value
