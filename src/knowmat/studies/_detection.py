"""The detection study: which representation best tells attacked images from clean ones?"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, Unpack

import numpy as np
import torch
from torch import nn

from knowmat import detect
from knowmat.analysis.detector_data import require_sklearn
from knowmat.analysis.gaussians import FEWEST
from knowmat.attacks import NAMES
from knowmat.core.arguments import whole
from knowmat.core.errors import InvalidInput, warn
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.sample import Sample
from knowmat.inputs import Inputs
from knowmat.models import LoadedModel
from knowmat.models.labels import own_labels
from knowmat.studies import _detection_tasks as tasks
from knowmat.studies._attack_list import Attacks, choose_attacks, describe
from knowmat.studies._detection_images import (
    Images,
    for_fitting,
    logits_on_cpu,
    read_images,
    require_memory,
    unseen,
)
from knowmat.studies._detection_report import LEAD, blocks
from knowmat.studies._detection_results import ADAPTIVE, OOD, evaluate
from knowmat.studies._result import Result
from knowmat.studies._study import Options, Study, opened

# The paper runs every attack at torchattacks' defaults; these are where ours differ from them.
_BUDGETS: dict[str, dict[str, Any]] = {
    "apgd": {"steps": 10, "loss": "ce"},
    "deepfool": {"steps": 50},
}
_DEFAULT = {"count": 500, "epochs": 15, "width": 32, "hidden": 512}
_PAPER = {"count": 10_000, "epochs": 60, "width": 64, "hidden": 4096}
_SMALLER = "Fit on fewer images, or choose --representation penultimate --representation germ."
# A folder is tied to the choice among these alone, as in format 1. The others can be added to it.
_NAMED_IN_FOLDER = ("penultimate", "activations", "matrix")


@leaves_as_found
def detection(
    models: Any = None,
    inputs: Any = None,
    *,
    train: Any = None,
    attacks: Attacks | None = None,
    representations: Sequence[str] | None = None,
    epochs: int | None = None,
    ood: Any = None,
    adaptive: int = 0,
    clamp: bool = False,
    **options: Unpack[Options],
) -> Result:
    """Six detectors on each representation, and three baselines, against each attack.

    Args:
        models: one classifier, or None to train an AlexNet on `train`, at 32 × 32.
        inputs: held-out images. `count` of them are attacked; half of those tune, half score.
        train: the images that detectors are fitted on; by default, the rest of `inputs`.
        attacks: names such as "pgd:steps=5", callables, or a dict that names them.
        representations: some of `km.detect.REPRESENTATIONS`.
        epochs: of training, where no model is given.
        ood: out-of-distribution images, to tell from the held-out ones too.
        adaptive: the steps of an attack that knows the germ detector; 0 for none.
        clamp: attack the normalised images cut to [0, 1], as the authors' script does.
    """
    require_sklearn()
    trains = models is None
    everything = opened(inputs, options)
    stand_in = nn.Identity() if trains else models
    study = Study(
        "detection", stand_in, everything, options, default=_DEFAULT, paper=_PAPER, trains=trains
    )
    _check(study, trains, epochs, options)
    chosen = choose_attacks(_installed_attacks() if attacks is None else attacks, _BUDGETS)
    kinds = _representations(representations)
    adaptive = whole(adaptive, "adaptive, a number of steps,", 0)
    _check_extras(chosen, kinds, {ADAPTIVE: adaptive > 0, OOD: ood is not None})
    pool = _training_samples(study, everything, train, options)
    reader = (
        LoadedModel("AlexNet", stand_in, tasks.SMALL_IMAGES) if trains else study.sources[0].load()
    )
    pool = pool if trains else list(own_labels(reader, pool))
    clean, given = (read_images(study, reader, part, trains) for part in (pool, study.samples))
    held = unseen(
        given, [clean], "Every input is also a training image. Give held-out images as inputs."
    )
    foreign = None if ood is None else _foreign(study, reader, opened(ood, options), clean, held)
    settings: dict[str, Any] = {
        "attacks": {name: describe(attack, study.version) for name, attack in chosen.items()},
        "representations": [kind for kind in kinds if kind in _NAMED_IN_FOLDER],
        "rule": study.rule(),
    }
    if clamp:
        settings["clamp"] = True
    if trains:
        study.sources = []
        settings["alexnet"] = {key: study.choose(key, None) for key in ("width", "hidden")}
        settings["alexnet"]["epochs"] = whole(study.choose("epochs", epochs), "epochs", 1)
    with study.running(settings, chosen):
        source = tasks.trained(study, clean, settings["alexnet"]) if trains else study.sources[0]
        fit = for_fitting(clean, study.seed)
        if "matrix" in kinds:
            entries = logits_on_cpu(source.load(), fit.x[:1]).numel() * (fit.x[0].numel() + 1)
            what = f"The matrices of {len(fit.x):,} images"
            require_memory(4 * len(fit.x) * entries, what, _SMALLER)
        right = _rightly_classified(source.load(), held)
        attacked = tasks.attacked(study, source, "attack", right, chosen, clamp)
        aware = tasks.adaptively_attacked(study, source, fit, right, adaptive) if adaptive else None
        suspects = [found["x"] for found in (*attacked.values(), aware) if found]
        x = torch.cat([right.x, *suspects, *([foreign.x] if foreign else [])])
        # The entry count reads whole matrices, so it runs only where they were asked for.
        baselines = ["entry_count"] * ("matrix" in kinds) + ["lee", "softmax"]
        scores = tasks.scores(study, source, fit, x, [*kinds, *baselines], settings["rule"])
    study.settings |= {"representations": kinds} | ({"adaptive": adaptive} if adaptive else {})
    data = {
        "trained_on": len(clean.x) if trains else None,
        "fitted_on": len(fit.x),
        "repeats_dropped": len(given.x) - len(held.x),
        "held_out": len(held.x),
        "correct": len(right.x),
    }
    rows, summary = evaluate(
        right.names, attacked, scores, study.seed, aware, foreign.names if foreign else ()
    )
    summary = {"data": data} | summary
    if clamp:
        wrong = logits_on_cpu(source.load(), right.x.clamp(0, 1)).argmax(1) != right.labels
        summary["fooled_by_clamp"] = int(wrong.sum())
    return study.finish(LEAD, rows, summary, blocks(summary))


def _check(study: Study, trains: bool, epochs: int | None, options: Mapping[str, Any]) -> None:
    if len(study.sources) > 1:
        raise InvalidInput("detection takes one model. Run it once for each.")
    if not trains and epochs is not None:
        raise InvalidInput("epochs is for the network that the study trains. Drop it or the model.")
    for key in ("size", "mean", "std"):
        if trains and options.get(key) is not None:
            raise InvalidInput(f"{key} describes a model's input. Name the model, or drop {key}.")


def _check_extras(attacks: Container[str], kinds: list[str], extras: dict[str, bool]) -> None:
    for name, wanted in extras.items():
        if wanted and name in attacks:
            raise InvalidInput(f"The option {name} needs that name. Give your attack another.")
    if extras[ADAPTIVE] and "germ" not in kinds:
        raise InvalidInput(
            "The adaptive attack aims at the germ detector. Add --representation germ."
        )


def _foreign(
    study: Study, model: LoadedModel, inputs: Inputs, clean: Images, held: Images
) -> Images:
    """As many out-of-distribution images as there are held-out ones, at most."""
    order = np.random.default_rng(study.seed).permutation(len(inputs))[: len(study.samples)]
    # Their classes play no part. With a label, the model is not run before their shape is checked.
    samples = [replace(inputs[i], label=0) for i in sorted(order.tolist())]
    found = read_images(study, model, samples, False)
    if found.x.shape[1:] != held.x.shape[1:]:
        raise InvalidInput(
            f"The --ood images and the inputs differ in shape: {tuple(found.x.shape[1:])} and "
            f"{tuple(held.x.shape[1:])}. Pass --size."
        )
    way_out = "Give --ood images of another kind."
    found = unseen(found, [clean, held], f"Every --ood image is also an input. {way_out}")
    if len(found.x) < 2 * FEWEST:
        raise InvalidInput(f"--ood needs {2 * FEWEST} images, not {len(found.x)}. Give more.")
    return found


def _rightly_classified(model: LoadedModel, held: Images) -> Images:
    right = logits_on_cpu(model, held.x).argmax(1) == held.labels
    if right.sum() < 4 * FEWEST:
        raise InvalidInput(
            f"The model classifies {int(right.sum())} of {len(right)} inputs correctly, and "
            f"the study needs {4 * FEWEST}. Give more inputs, and check their labels, "
            "--mean and --std."
        )
    return held.take(right.nonzero()[:, 0].tolist())


def _training_samples(study: Study, inputs: Inputs, train: Any, options: Options) -> list[Sample]:
    if train is not None:
        return list(opened(train, options))
    used = {sample.name for sample in study.samples}
    if len(used) == len(inputs):
        raise InvalidInput(
            f"All {len(inputs):,} inputs would be attacked, which leaves none to fit on. Give "
            "other images with --train, or attack fewer with --count."
        )
    return [sample for sample in inputs if sample.name not in used]


def _installed_attacks() -> Sequence[str]:
    if find_spec("torchattacks") is not None:
        return NAMES
    warn(
        "Running six attacks of the paper's sixteen. For the others, run "
        "`pip install --no-deps torchattacks`.",
        UserWarning,
    )
    return NAMES[:6]


def _representations(given: Sequence[str] | None) -> list[str]:
    names = [given] if isinstance(given, str) else list(given or detect.REPRESENTATIONS)
    if not set(names) <= set(detect.REPRESENTATIONS):
        known = ", ".join(detect.REPRESENTATIONS)
        raise InvalidInput(f"Choose representations among {known}, not {names}.")
    return [name for name in detect.REPRESENTATIONS if name in names]
