"""Study 3: how far apart different models' matrices are, beside the panel and two controls."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import combinations, pairwise
from typing import Any, Unpack

import torch
from torch import Tensor

from knowmat.core.classes import Classes
from knowmat.core.errors import InvalidInput
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel
from knowmat.models.preprocessing import Preprocessing
from knowmat.models.source import Source
from knowmat.report.blocks import Block, Dots, Points, Table, is_above, verdict
from knowmat.similarity import MEASURES
from knowmat.studies import _panels
from knowmat.studies._distances import (
    MatrixMetric,
    average,
    check_kept_logits,
    collect,
    group_rows,
    partners,
    read_inputs,
)
from knowmat.studies._models import PAPER_MODELS
from knowmat.studies._result import Result
from knowmat.studies._study import Options, Row, Study

_DEFAULT = {"count": 32, "probes": 32}
_PAPER = {"models": PAPER_MODELS, "count": 25_000, "probes": 0}
_PAPER_RMS = {
    "ResNet-152 – DenseNet-121": 0.0169,
    "ResNet-152 – GoogLeNet": 0.0107,
    "DenseNet-121 – GoogLeNet": 0.0180,
}
_CONDITIONS = ("models", "untrained", "shuffled")
_FIELDS = ("rms", "relative", "relative_no_bias", "scale_free", "scale_free_no_bias", "d_logits")
_PARTIAL = (
    "{:,} of {:,} inputs were measured by an earlier release, which kept no scale-free distance, "
    "and no controls for some pairs. Those figures leave them out; a new folder gives them all."
)
_LEAD = (
    "Knowledge matrices have one shape whatever the architecture, so two models are compared on "
    "each input by subtraction. Two controls show what no agreement looks like: “untrained” gives "
    "one model random weights, and “shuffled” gives the second another input."
)


@dataclass(frozen=True)
class _Comparison:
    """Model `a` against model `b`, as positions in the list of sources and untrained controls."""

    a: int
    b: int
    condition: str
    names: tuple[str, str]

    @property
    def pair(self) -> str:
        return " – ".join(self.names)


@leaves_as_found
def architectures(
    models: Any = None,
    inputs: Any = None,
    *,
    trajectory: bool | None = None,
    probes: int | None = None,
    classes: Classes | str | None = None,
    rule: str = "chord",
    **options: Unpack[Options],
) -> Result:
    """Compare two or more models, or checkpoints of one, by their matrices and by the panel.

    Every model gets the first model's pixels, and its matrix is taken in that model's input units.

    Args:
        trajectory: compare each model with the last and with the one before it, and plot that, in
            place of all pairs. It is the default for three or more `weights` of one model.
        probes: random probes that estimate a matrix distance; 0 for exact distances.
        classes: compare only these rows.
    """
    study = Study("architectures", models, inputs, options, default=_DEFAULT, paper=_PAPER)
    if len(study.sources) < 2:
        raise InvalidInput("architectures compares two or more models, or weights of one model.")
    named = len(models) if isinstance(models, list | tuple | dict) else int(models is not None)
    if trajectory is None:
        trajectory = len(study.sources) > 2 and bool(options.get("weights")) and named <= 1
    metric = MatrixMetric.checked(study.rule(rule), classes, study.choose("probes", probes))
    with study.running(asdict(metric) | {"trajectory": trajectory}):
        everyone, comparisons = _plan(study, trajectory, one_model=named == 1)
        # The comparisons that format 1 made. Their number is part of each task's key.
        firsts = [len(study.sources) - 2] if trajectory else range(len(study.sources))
        keyed = [c for c in comparisons if c.condition == "models" or c.a in firsts]
        tasks = {
            name: (group, keyed, metric, study.seed_for(name))
            for name, group in study.input_groups().items()
        }
        check_kept_logits(study, "matrices", tasks, dict(enumerate(_load_all(study.sources, None))))
        work = partial(_compare, comparisons)
        found = study.map("matrices", work, tasks, partial(_load_all, everyone))
        study.wait()
        rows, samples, seen = collect(study, found)
        # Results of format 1 lack the last of the untrained models.
        views = [_panels.stacked(views) for views in zip(*seen, strict=False)]
        jobs = {
            f"{c.pair}, {c.condition}": (views[c.a], views[c.b], c.condition, study.seed)
            for c in comparisons
            if len(samples) >= _panels.LEAST and max(c.a, c.b) < len(views)
        }
        panels = study.map("panel", _panel, jobs, depends=samples)
    pairs: dict[str, Any] = {}
    cells = group_rows(rows, "first", "second", "condition")
    for c in comparisons:
        own = cells.get((*c.names, c.condition), [])
        panel = panels.get(f"{c.pair}, {c.condition}")
        pair = pairs.setdefault(c.pair, {"first": c.names[0], "second": c.names[1]})
        pair[c.condition] = {
            field: average([row for row in own if field in row], field, study.seed)
            for field in _FIELDS
        }
        pair[c.condition]["panel"] = _panels.estimates(panel) if panel else {}
    outputs = views[0].logits.shape[1]
    notes = _panels.notes(panels.values())
    summary = {"pairs": list(pairs.values()), "exact": metric.is_exact(outputs), "notes": notes}
    blocks = _trajectory([s.name for s in study.sources], pairs) if trajectory else []
    note = f"Means over {len(samples):,} inputs. {metric.note(outputs)}"
    if earlier := {row["input"] for row in rows if "scale_free" not in row}:
        note += " " + _PARTIAL.format(len(earlier), len(samples))
    blocks += _matrix_blocks(pairs, note)
    blocks += _panel_blocks(pairs, _panels.footnote(notes)) if panels else []
    return study.finish(_LEAD, rows, summary | {"paper": {"rms": _PAPER_RMS}}, blocks)


def _plan(
    study: Study, trajectory: bool, one_model: bool
) -> tuple[tuple[Source, ...], list[_Comparison]]:
    """The models and their untrained controls, and what to compare.

    Kept results hold the models' activations by position, so that order never changes.
    """
    everyone, last = list(study.sources), len(study.sources) - 1
    pairs, seconds = list(combinations(range(last + 1), 2)), list(range(1, last + 1))
    if trajectory:
        pairs, seconds = [(a, b) for a, b in pairs if b in (a + 1, last)], seconds[::-1]
    untrained: dict[int, int] = {}

    def add_untrained(model: int) -> None:
        if trajectory and one_model and untrained:  # Checkpoints share an architecture.
            untrained[model] = untrained[last]
        elif control := everyone[model].untrained(study.seed_for("untrained")):
            untrained[model] = len(everyone)
            everyone.append(control)

    for b in seconds:
        add_untrained(b)
    if any(b not in untrained for b in seconds):
        add_untrained(0)
    comparisons = []
    for a, b in pairs:
        # A bare function has no weights to redraw, so the other model's are redrawn.
        redrawn = (a, untrained[b]) if b in untrained else (untrained.get(a), b)
        for (first, second), condition in zip([(a, b), redrawn, (a, b)], _CONDITIONS, strict=True):
            if first is not None:
                names = everyone[a].name, everyone[b].name
                comparisons.append(_Comparison(first, second, condition, names))
    return tuple(everyone), comparisons


def _load_all(sources: Sequence[Source], device: torch.device | None) -> list[LoadedModel]:
    """Every model, each taking the first one's input."""
    models = [source.load(device) for source in sources]
    return [replace(model, module=_on_input_of(model, models[0].preprocessing)) for model in models]


def _on_input_of(model: LoadedModel, first: Preprocessing) -> Callable[[Tensor], Any]:
    """The model as a function of an image that `first` has prepared.

    Columns are J·diag(x), so they depend on where x has its zero. Making the conversion part of the
    function puts all matrices in one set of units.
    """
    own = model.preprocessing
    parameters = model.module.parameters() if isinstance(model.module, torch.nn.Module) else ()
    like = next(iter(parameters), None)

    def forward(x: Tensor) -> Any:
        if x.ndim == 4 and own.size and x.shape[2:] != own.size:
            x = torch.nn.functional.interpolate(x, own.size, mode="bilinear")
        if x.ndim == 4 and (own.mean, own.std) != (first.mean, first.std):
            x = own.normalise(first.denormalise(x))
        try:
            return model.module(x if like is None else x.to(like))
        except RuntimeError as error:
            raise InvalidInput(
                f"{model.name} fails on an input of shape {tuple(x.shape)}: {error}. All models "
                "get the first one's pixels; check their channels and --size."
            ) from error

    return forward


def _compare(
    comparisons: list[_Comparison],
    models: list[LoadedModel],
    task: tuple[list[Sample], Any, MatrixMetric, int],
) -> Row:
    group, _, metric, seed = task
    inputs, failed = read_inputs(models[0], group)
    views = {name: [_panels.activations(m.module, x) for m in models] for name, x in inputs.items()}
    first = next(iter(views.values()))
    outputs = {m.name: logits.shape[1] for m, (_, logits) in zip(models, first, strict=True)}
    if len(set(outputs.values())) > 1:
        counts = ", ".join(f"{name} has {count}" for name, count in outputs.items())
        raise InvalidInput(f"Matrices compare models over the same outputs, but {counts}.")
    other, rows, pairs = partners(inputs), [], []
    for name in inputs:
        for c in comparisons:
            second = other.get(name) if c.condition == "shuffled" else name
            if second:
                pairs.append(((c.a, name), (c.b, second)))
                rows.append(
                    {"input": name, "first": c.names[0], "second": c.names[1]}
                    | {"condition": c.condition, "second_input": second}
                )
    cases = {(i, name): (m.module, x) for name, x in inputs.items() for i, m in enumerate(models)}
    measured = zip(rows, metric.distances(cases, pairs, seed), strict=True)
    return {"rows": [row | values for row, values in measured], "views": views, "failed": failed}


def _panel(_: None, job: tuple[_panels.Activations, _panels.Activations, str, int]) -> Row:
    a, b, condition, seed = job
    return _panels.jackknife(a, _panels.shuffled(b, seed) if condition == "shuffled" else b, seed)


def _across(pair: Row, field: str) -> Row:
    return {condition: pair.get(condition, {}).get(field) for condition in _CONDITIONS}


def _matrix_blocks(pairs: Row, note: str) -> list[Block]:
    def table(title: str, field: str, note: str) -> Table:
        rows = []
        for name, pair in pairs.items():
            row = _across(pair, field)
            closer = row["shuffled"] and verdict(is_above(row["shuffled"], row["models"]))
            rows.append([name, *row.values(), closer])
        return Table(title, ["pair", *_CONDITIONS, "closer than shuffled"], rows, note)

    relative, scale_free = (
        {name: _across(pair, field) for name, pair in pairs.items()}
        for field in ("relative", "scale_free")
    )
    tiny = any(row["models"].value < 0.02 for row in relative.values())
    rms = [[name, *_across(pair, "rms").values()] for name, pair in pairs.items()]
    return [
        table(
            "Relative distance between matrices",
            "relative",
            "‖A − B‖ / √(‖A‖² + ‖B‖²): 0 for equal matrices. It is near 1 for orthogonal ones, and "
            f"also whenever one is much larger than the other. {note}",
        ),
        table(
            "Scale-free distance between matrices",
            "scale_free",
            "√(1 − cosine): the same, once both matrices have length 1. It is 0 if one is a "
            "positive multiple of the other, 1 only if they are orthogonal, and 1.41 if they are "
            "opposite.",
        ),
        Dots(
            "The models beside their controls", "relative distance", relative, log=tiny, reference=1
        ),
        Dots("The same, whatever their scale", "scale-free distance", scale_free, reference=1),
        table(
            "Relative distance without the bias column",
            "relative_no_bias",
            "The bias column can be most of a matrix and much the same for every input, so two "
            "models may seem to agree through it alone.",
        ),
        table("Scale-free distance without the bias column", "scale_free_no_bias", ""),
        Table(
            "RMS distance between matrices",
            ["pair", *_CONDITIONS],
            [*rms, *([f"paper: {name}", value, None, None] for name, value in _PAPER_RMS.items())],
            "‖A − B‖ / √(number of entries). It grows with the scale of the logits, so read it "
            "beside its controls. The paper used 25,000 images and no controls.",
        ),
    ]


def _panel_blocks(pairs: Row, footnote: str) -> list[Block]:
    blocks: list[Block] = []
    for i, (name, pair) in enumerate(pairs.items()):
        panels = {kind: panel or {} for kind, panel in _across(pair, "panel").items()}
        rows = [
            [_panels.labelled(m), *(_panels.shown(m, kind, p.get(m)) for kind, p in panels.items())]
            for m in MEASURES
        ]
        note = f"Intervals are from a jackknife over groups of inputs. {footnote}" if not i else ""
        columns = ["measure (if alike)", *_CONDITIONS]
        blocks.append(Table(f"The panel on penultimate features: {name}", columns, rows, note))
    return blocks


def _trajectory(names: Sequence[str], pairs: Row) -> list[Block]:
    def figure(of: str, axis: str, read: Callable[[Row], Any]) -> list[Block]:
        last = [read(pairs[f"{name} – {names[-1]}"]["models"]) for name in names[:-1]]
        steps = [read(pairs[f"{a} – {b}"]["models"]) for a, b in pairwise(names)]
        series = {"with the last": (names[:-1], last), "with the one before": (names[1:], steps)}
        return [Points(f"Trajectory of {of}", "", axis, series, joined=True)] if any(last) else []

    unscaled = "the matrices, whatever their scale"
    return [
        *figure("the matrices", "relative distance", lambda c: c["relative"]),
        *figure(unscaled, "scale-free distance", lambda c: c["scale_free"]),
        *figure("the features", "CKA", lambda c: c["panel"].get("cka")),
    ]
