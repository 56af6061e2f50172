"""The tables and figures of the detection study."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from knowmat.analysis.gaussians import FEWEST
from knowmat.detect import DETECTORS, REPRESENTATIONS
from knowmat.report.blocks import UNDECIDED, Block, Cell, Dots, Table, is_above
from knowmat.stats import Estimate
from knowmat.studies._detection_results import ADAPTIVE, AUROCS, METRICS, OOD

PUBLISHED = {"penultimate": 0.918, "matrix": 0.798, "lee": 0.937}
"""The paper's mean AUROC of each attack's best detector."""

LEAD = (
    "Can a detector that has seen only clean images tell successful attacks from correctly "
    "classified images, and from which representation? Detectors are fitted on training images. "
    "Half of the held-out images, with their attacked copies, choose each attack's detector and "
    "tune the Lee baseline; the other half gives every figure here. An AUROC of 0.5 is chance. "
    "Brackets are 95% bootstrap intervals over the scored images."
)
_MEANINGS = {
    "germ": "a few statistics of the largest logits and their slopes",
    "no_slopes": "a control with the logits' gaps and the input's noise, and no slopes",
    "logits": "a control with the largest logits alone",
    "biases": "the bias column split by layer",
    "entry_count": "the authors' 2024 detector",
    "softmax": "the model's own confidence",
}
_DRAWN = ("germ", "no_slopes", "logits", "penultimate", "matrix")

Summary = Mapping[str, Any]


def blocks(summary: Summary) -> list[Block]:
    means, attacks = summary["means"], summary["attacks"]
    kinds = [method for method in means if method in REPRESENTATIONS]
    drawn = [method for method in _DRAWN if method in means] if len(means) > 5 else list(means)
    aurocs = {
        attack: {method: entry["methods"][method]["auroc"] for method in drawn}
        for attack, entry in attacks.items()
        if entry["methods"]
    }
    return [
        *_clamp(summary),
        _means(means),
        _germ_leads(summary),
        *_against_the_matrix(summary["penultimate_against_matrix"]),
        *_outside_the_means(summary),
        Dots("AUROC by attack", "AUROC", aurocs, reference=0.5),
        _by_attack(attacks, list(means)),
        Table(
            "Mean AUROC by detector",
            ["detector", *kinds],
            [[name, *(means[kind]["detectors"][name] for kind in kinds)] for name in DETECTORS],
        ),
        Table(
            "Images",
            ["trained on", "fitted on", "repeats dropped", "held out", "correct", "scored"],
            [[*summary["data"].values(), summary["scored"]]],
            "Held-out images that repeat a training image or each other are dropped. Only "
            "correctly classified ones are attacked, and they are the clean class.",
        ),
    ]


def _clamp(summary: Summary) -> list[Block]:
    if "fooled_by_clamp" not in summary:
        return []
    note = (
        "Attacks started from normalised images cut to [0, 1], and the clean images were not cut. "
        "So a detector can find the clamp in place of the attack."
    )
    row = [summary["data"]["correct"], summary["fooled_by_clamp"]]
    return [Table("The clamp", ["correct", "wrong after the clamp alone"], [row], note)]


def _means(means: Summary) -> Table:
    meanings = "; ".join(f"{name} is {text}" for name, text in _MEANINGS.items() if name in means)
    keys = (*AUROCS, *METRICS[1:])
    return Table(
        "Means over attacks",
        ["method", "AUROC", "Mahalanobis", "AUPR", "FPR at 95%", "paired", "hindsight", "paper"],
        [[name, *map(mean.get, keys), PUBLISHED.get(name)] for name, mean in means.items()],
        f"Here {meanings}. 'Mahalanobis' is the AUROC of that one detector, which has seen no "
        "attack. 'Paired' is the AUROC against only the images that the attack fooled, so a "
        "detector gains nothing by spotting which images are easy to fool. 'Hindsight' takes each "
        "attack's best detector on the scored half itself, like the paper's mean best AUROC.",
    )


def _germ_leads(summary: Summary) -> Table:
    each = [entry["germ_lead"] for entry in summary["attacks"].values() if entry["methods"]]
    rows: list[list[Cell]] = [
        [
            method,
            lead["auroc"],
            _winner(lead["auroc"], "germ", method),
            _tally(leads[method]["auroc"] for leads in each),
            lead.get("auroc_mahalanobis"),
        ]
        for method, lead in summary["germ_lead"].items()
    ]
    return Table(
        "The germ's lead in mean AUROC",
        ["over", "lead", "better", "attacks", "lead with Mahalanobis"],
        rows,
        "Differences are paired: both methods are scored on the same resamples. One whose "
        "interval holds 0 is undecided.",
    )


def _against_the_matrix(comparison: Summary | None) -> list[Block]:
    if not comparison:
        return []
    gap = comparison["auroc_gap"]
    rows: list[list[Cell]] = [
        ["lead in mean AUROC", gap, PUBLISHED["penultimate"] - PUBLISHED["matrix"]],
        ["better", _winner(gap, "penultimate", "matrix"), "penultimate"],
        ["attacks", _tally(comparison["auroc_gaps"]), "16 won"],
        ["detectors with a higher mean", f"{comparison['detectors_won']} of 6", "5 of 6"],
    ]
    return [Table("Penultimate features against the matrix", ["", "measured", "paper"], rows)]


def _outside_the_means(summary: Summary) -> Iterator[Table]:
    if entry := summary.get(ADAPTIVE):
        note = (
            f"It fooled the model on {entry['fooled']:,} images, within 8/255. It aims at the "
            "germ's Mahalanobis score alone, so another method's figure does not show that it "
            "would resist an attack of its own. Below 0.5, attacked images look more normal than "
            "clean ones."
        )
        yield _apart("An attack that knows the germ detector", entry, note)
    if entry := summary.get(OOD):
        note = f"{entry['scored']:,} of them, against the correctly classified images."
        yield _apart("Out-of-distribution images", entry, note)


def _apart(title: str, entry: Summary, note: str) -> Table:
    rows: list[list[Cell]] = []
    for method, found in entry["methods"].items():
        lead = entry["germ_lead"].get(method, {}).get("auroc")
        better = lead and _winner(lead, "germ", method)
        rows.append([method, *map(found.get, AUROCS), found["fpr95"], lead, better])
    columns = ["method", "AUROC", "Mahalanobis", "FPR at 95%", "the germ's lead", "better"]
    if not rows:
        return Table(title, ["fooled", "scored"], [[entry["fooled"], entry["scored"]]], "Too few.")
    return Table(title, columns, rows, note)


def _by_attack(attacks: Summary, methods: list[str]) -> Table:
    rows: list[list[Cell]] = []
    for attack, entry in attacks.items():
        found = {method: own["auroc"] for method, own in entry["methods"].items()}
        values = [found[method].value if found else None for method in methods]
        rows.append([attack, entry["fooled"], entry["scored"], _best(found), *values])
    return Table(
        "Each attack's successes and AUROC",
        ["attack", "fooled", "scored", "best", *methods],
        rows,
        f"An attack with fewer than {FEWEST} successes in either half is left out of the means. "
        "The best method is undecided where another's interval overlaps its own. summary.json has "
        "the intervals, and every detector's AUROC, AUPR and FPR on every attack.",
    )


def _best(aurocs: Mapping[str, Estimate]) -> str | None:
    if not aurocs:
        return None
    top, *others = sorted(aurocs, key=lambda method: -aurocs[method].value)
    return top if all(is_above(aurocs[top], aurocs[other]) for other in others) else UNDECIDED


def _winner(lead: Estimate, first: str, second: str) -> str:
    return {True: first, False: second, None: UNDECIDED}[is_above(lead, 0)]


def _tally(leads: Iterable[Estimate]) -> str:
    signs = [is_above(lead, 0) for lead in leads]
    words = {True: "won", False: "lost", None: UNDECIDED}
    return ", ".join(f"{signs.count(sign)} {word}" for sign, word in words.items() if sign in signs)
