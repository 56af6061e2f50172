"""Clean and attacked pairs, made and measured once for the coherence and mechanism studies.

Each result is filed under a hash of all that it depends on, so one folder serves any mix of
models, attacks and images, and both studies.
"""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from knowmat import attacks
from knowmat.analysis.displacement import displacement
from knowmat.analysis.pattern import distance, same_graph
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.api.recording import Recording, recorded
from knowmat.core.attempts import attempt
from knowmat.core.errors import InvalidInput, KnowmatError
from knowmat.core.hashing import digest_tensors
from knowmat.core.sample import Sample, class_index
from knowmat.models import LoadedModel
from knowmat.models.pixels import Attack
from knowmat.models.source import Source
from knowmat.report.blocks import Block, Points
from knowmat.runs.runner import LazyMapping, Run
from knowmat.runs.same_model import another_model
from knowmat.runs.task_folder import TaskFolder
from knowmat.runs.tasks import tasks_failed
from knowmat.store.manifest import format_of
from knowmat.studies._attack_list import Attacks, attack_model, choose_attacks, describe
from knowmat.studies._distances import group_rows
from knowmat.studies._study import PAIRS, Row, Study, seed_from, task_key
from knowmat.studies._unchanged import (
    another_attack,
    attack_note,
    is_recorded,
    is_users,
    logits_now,
)

DEFAULT = {
    "count": 20,
    "attacks": attacks.NAMES[:6],
    "rtol": 0.02,
    "resamples": 1000,
    "budgets": {
        "cw": {"steps": 20},
        "deepfool": {"steps": 20, "candidates": 3},
        "apgd": {"steps": 20},
        "square": {"queries": 100},
    },
}
PAPER = {
    "count": 200,
    "rtol": 0,
    "resamples": 10_000,
    # The attacks' own defaults are the paper's, but for these. Its DeepFool tries every class.
    "budgets": {"deepfool": {"candidates": 1000}, "square": {"queries": 20_000}},
}
_CHECKED_PAIRS, _SIZES = 3, {"linf": 0.01, "l2": 0.1}
_MEASURED = ("d_logits", "d_matrix", "d_matrix_low", "d_matrix_high", "coherence", "hamming")
FILTERS = {
    "guard": "pairs whose logits moved: d_Ψ above a millionth of the cell's largest",
    "strict": "pairs with d_Ψ ≥ 1",
    "fooled": "pairs on which the model was right before the attack and wrong after it",
}


@dataclass(frozen=True)
class _Task:
    sample: Sample
    name: str
    attack: Attack
    seed: int
    adversarial: Tensor | None = None


def measured_pairs(
    study: Study,
    given: Attacks | None,
    rtol: float | None,
    folder: str | os.PathLike[str] | None,
) -> list[Row]:
    """One row for each model, attack and input, with its distances and the filters it passes."""
    chosen = choose_attacks(study.choose("attacks", given), study.choose("budgets", None))
    rtol = study.choose("rtol", rtol)
    if not isinstance(rtol, Real) or not 0 <= float(rtol) < 1:
        raise InvalidInput(f"rtol is 0 for exact distances, or a share such as 0.02; not {rtol!r}.")
    rtol = float(rtol)
    if folder is None and study.out is not None:
        folder = study.out / PAIRS
    measure = _Measure(rtol, study.rule())
    version = format_of(Path(folder).expanduser()) if folder is not None else study.version
    described = {
        name: describe(attack, min(version, study.version)) for name, attack in chosen.items()
    }
    settings = {"attacks": described, "rtol": rtol, "rule": measure.rule}
    with study.running(settings), study.open_run(folder, "attacked pairs", {}, chosen) as run:
        planned = {source: _plan(study, source, chosen) for source in study.sources}
        for source, tasks in planned.items():
            _check_unrecorded(run.keeper, source.load(), tasks, rtol)
        rows = [
            row
            for source, tasks in planned.items()
            for row in _rows(study, run, source, tasks, replace(measure))
        ]
        if not rows and not run.pending:
            raise tasks_failed(run.failures, len(run.failures), "pairs")
        run.require_all_shards()
    for cell in group_rows(rows, "model", "attack").values():
        floor = max(1e-12, 1e-6 * max(row["d_logits"] for row in cell))
        for row in cell:
            moved = math.isfinite(row["coherence"])
            row["guard"] = moved and row["d_logits"] > floor
            row["strict"] = moved and row["d_logits"] >= 1
            row["fooled"] = row.pop("success") and row["guard"]
    return rows


def scatter(rows: Sequence[Row], model: str, x: str, label: str) -> list[Block]:
    """A figure of the model's matrix distances against the field `x`, if it has any rows."""
    series = {
        attack: ([row[x] for row in cell], [row["d_matrix"] for row in cell])
        for (name, attack), cell in group_rows(rows, "model", "attack").items()
        if name == model
    }
    title = f"Every pair of {model}"
    return [Points(title, label, "d_M", series, log_x=True, log_y=True)] if series else []


def _plan(study: Study, source: Source, chosen: Mapping[str, Attack]) -> dict[str, _Task]:
    model = study.settings["models"][source.name]
    tasks = {}
    for sample in study.samples:
        given, seed = _identity(source.load(), sample, study.seed)
        for name, attack in chosen.items():
            about = [model["fingerprint"], model["preprocessing"], study.settings["attacks"][name]]
            key = task_key(f"{name} on {sample.name}", [*about, *given], digits=16)
            tasks[key] = _Task(sample, name, attack, seed)
    return tasks


def _check_unrecorded(
    keeper: TaskFolder, model: LoadedModel, tasks: Mapping[str, _Task], rtol: float
) -> None:
    """Format 1 kept no operations, so its pairs are checked by the numbers that it did keep."""
    own = {task.name: task.attack for task in tasks.values() if is_users(task.attack)}
    names = [name for name in own if not keeper.noted(attack_note(name, own[name]))]
    if not names and is_recorded(keeper, model):
        return
    attacked = keeper.finished(f"{model.name}: attack", tasks)
    measured = keeper.finished(f"{model.name}: {_Measure(rtol, 'paper').stage}", attacked)
    for key, kept in measured.items():
        x = model.prepare(tasks[key].sample).x
        clean, moved = (logits_now(model, y.to(x)) for y in (x, attacked[key]["adversarial"]))
        allowed = max(1e-3, 16 * torch.finfo(x.dtype).eps) * (clean.norm() + moved.norm())
        if abs((moved - clean).norm() - kept["d_logits"]) > allowed:
            how = f"it gave {tasks[key].sample.name!r}, or its attacked copy, other outputs"
            raise another_model(keeper.folder, model.name, how)
    for name in names:
        keys = (key for key in attacked if tasks[key].name == name and attacked[key]["linf"])
        tried = list(islice(keys, _CHECKED_PAIRS))
        if tried and all(_moves_otherwise(model, tasks[key], attacked[key]) for key in tried):
            how = f"it moved {tasks[tried[0]].sample.name!r} by another amount"
            raise another_attack(keeper.folder, name, how)


def _moves_otherwise(model: LoadedModel, task: _Task, kept: Row) -> bool:
    """By size alone, as another device draws other noise; and only if a second try agrees."""

    def alike(a: Row, b: Row) -> bool:
        return all(math.isclose(a[key], b[key], rel_tol=share) for key, share in _SIZES.items())

    now = attempt(_attack, model, task)
    return isinstance(now, dict) and not alike(now, kept) and alike(now, _attack(model, task))


def _rows(
    study: Study, run: Run, source: Source, tasks: Mapping[str, _Task], measure: "_Measure"
) -> Iterator[Row]:
    stages = "attack", measure.stage
    attacked = run.map(f"{source.name}: {stages[0]}", _attack, tasks, source.load)

    def with_adversarial(key: str) -> _Task:
        found = attacked[key]["adversarial"] if key in attacked else None
        return replace(tasks[key], adversarial=found)

    # Failed attacks stay in the list, so that shards split both stages alike.
    pairs = LazyMapping(list(tasks), with_adversarial)
    measured = run.map(f"{source.name}: {stages[1]}", measure, pairs, source.load)
    for key, task in tasks.items():
        row = {"model": source.name, "attack": task.name, "input": task.sample.name}
        if key in attacked and key in measured:
            row |= attacked[key] | measured[key]
            del row["adversarial"]
            yield row
        # What follows a failed attack fails too, and says nothing new.
        keys = [f"{source.name}: {stage}: {key}" for stage in stages]
        study.note_failure(run, keys, f"{source.name}: {row['attack']} on {row['input']}")


def _identity(model: LoadedModel, sample: Sample, seed: int) -> tuple[list[Any], int]:
    """What the model is given, and a seed that does not depend on the model.

    The file's own hash would not do: another decoder can read the same bytes as other pixels, and
    a kept attack would then be measured against an input that it did not start from.
    """
    with suppress(KnowmatError):  # The task that reads it will fail, and say why.
        prepared = model.prepare(sample)
        given = [digest_tensors(prepared.x), class_index(prepared.about.origin.label), seed]
        return given, seed_from(sample.digest(), seed)
    return [], 0


def _attack(model: LoadedModel, task: _Task) -> Row:
    prepared = model.prepare(task.sample)
    label = class_index(prepared.about.origin.label)
    labels = None if label is None else [label]
    result = attack_model(task.attack, model, prepared.x, labels, seed=task.seed)
    return {
        "adversarial": result.adversarial,
        "label": int(result.labels),
        "labelled": label is not None,
        "predicted": int(result.predicted),
        "correct": bool(result.correct),
        "success": bool(result.success),
        "linf": float(result.linf),
        "l2": float(result.l2),
    }


@dataclass
class _Measure:
    """Measures a pair. It keeps the last clean matrix, which the next attack starts from too."""

    rtol: float
    rule: str
    _clean: tuple[Recording, KnowledgeMatrix] | None = field(default=None, init=False)

    @property
    def stage(self) -> str:
        """What distances are filed under. Format 1 named no rule, and used the paper's."""
        name = f"distances to {self.rtol:g}" if self.rtol else "exact distances"
        return name if self.rule == "paper" else f"{name} by {self.rule}"

    def __call__(self, model: LoadedModel, task: _Task) -> Row:
        if task.adversarial is None:
            raise KnowmatError("The attack failed, so there is no pair to measure.")
        x = model.prepare(task.sample).x
        y = task.adversarial.to(x)
        if x.equal(y):
            return dict(zip(_MEASURED, (0.0, 0.0, 0.0, 0.0, math.nan, 0), strict=True))
        if self._clean is None or not self._clean[1].input.equal(x):
            self._clean = self._recorded(model, x)
        (first, clean), (second, attacked) = self._clean, self._recorded(model, y)
        found = displacement(clean, attacked, rtol=self.rtol or None, seed=task.seed)
        values = found.d_logits, found.d_matrix, *found.interval, found.coherence
        # `km.hamming`, from the passes that are already recorded.
        a, b = first.trace, second.trace
        comparable = not (a.not_relu_like or b.not_relu_like) and same_graph(a, b)
        hamming = distance(a, b) if comparable else None
        return dict(zip(_MEASURED, (*values, hamming), strict=True))

    def _recorded(self, model: LoadedModel, x: Tensor) -> tuple[Recording, KnowledgeMatrix]:
        recording = recorded(model.module, x, self.rule)
        return recording, recording.matrix(None)
