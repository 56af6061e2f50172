"""Counterfactuals on both pretrained ResNets, beside targeted PGD and the single-region programme.

    python -m benchmarks.counterfactual [RESULTS.jsonl]

54 trials: 27 photographs for each network, with random targets, within 8/255 of each pixel. PGD
starts at the photograph, descends the target's cross-entropy in steps of 2/255, and stops as soon
as the target is above the source. Finished trials are kept in RESULTS, so a run can resume.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy

import knowmat as km
from benchmarks.models import PRETRAINED, data_folder
from knowmat.inputs import open_inputs
from knowmat.models import as_model

TRIALS, EPS = 27, 8 / 255


def targeted_pgd(model, pixels, source, target, step):
    low, high = (pixels - EPS).clamp(min=0), (pixels + EPS).clamp(max=1)
    point = pixels.clone()
    for _ in range(100):
        logits = model(point.requires_grad_())
        if logits[0, target] > logits[0, source]:
            break
        (slope,) = torch.autograd.grad(cross_entropy(logits, torch.tensor([target])), point)
        point = (point.detach() - step * slope.sign()).clamp(low, high)
    return point.detach()


def trial(model, pixels, rng):
    logits = model(pixels)[0]
    source = int(logits.argmax())
    target = int(rng.choice([c for c in range(len(logits)) if c != source]))

    def judged(result):
        after, change = model(result)[0], (result.double() - pixels.double()).abs()
        inside = change.max() <= EPS + 1e-7 and result.min() >= 0 and result.max() <= 1
        return {
            "flipped": bool(after[target] > after[source]),
            "top": int(after.argmax()) == target,
            "inside": bool(inside),
            "l1": float(change.sum()),
        }

    row = {}
    for name, regions, limit in (
        ("many", "many", EPS),
        ("one", "one", EPS),
        ("one, box only", "one", None),
    ):
        found = km.counterfactual(model, pixels, target, (0, 1), limit, regions)
        row[name] = judged(found.input) | {"region_ok": found.region_ok}
        assert found.flipped == row[name]["flipped"]
    for name, step in (("PGD 2/255", 2 / 255), ("PGD 0.5/255", 0.5 / 255)):
        row[name] = judged(targeted_pgd(model, pixels, source, target, step))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?")
    file = parser.parse_args().results
    lines = file.read_text().splitlines() if file and file.exists() else []
    done = dict(map(json.loads, lines))
    photos = open_inputs([data_folder() / "imagenet200"])
    order = np.random.default_rng(0).permutation(len(photos)).tolist()
    for number, (name, hub) in enumerate(PRETRAINED.items()):
        model = as_model(f"timm:{hub}")
        for index in order[number * TRIALS : (number + 1) * TRIALS]:
            if (key := f"{name}/{index}") in done:
                continue
            pixels = model.pixels(photos[index])
            done[key] = trial(model.on_pixels(), pixels, np.random.default_rng(index))
            print(f"{len(done)} of {TRIALS * len(PRETRAINED)}", end="\r", file=sys.stderr)
            if file:
                with file.open("a") as kept:
                    print(json.dumps([key, done[key]]), file=kept)

    rows, medians = list(done.values()), {}
    print(f"{len(rows)} trials; ℓ1 is in pixels of [0, 1]")
    for method in rows[0]:
        own = [row[method] for row in rows]
        medians[method] = statistics.median(result["l1"] for result in own)
        counts = [f"{key} {sum(r[key] for r in own):2}" for key in own[0] if key != "l1"]
        print(f"{method:14} median ℓ1 {medians[method]:7.1f}  " + "  ".join(counts))
    ratio = medians["many"] / min(medians["PGD 2/255"], medians["PGD 0.5/255"])
    print(f"many / the better PGD, in median ℓ1: {ratio:.3f}")
    if ratio > 0.5 or not all(row["many"]["flipped"] and row["many"]["inside"] for row in rows):
        sys.exit("The search must flip every trial within the budget, at half of PGD's ℓ1.")


if __name__ == "__main__":
    main()
