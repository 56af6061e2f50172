"""The distance between a photograph's matrix and its adversarial example's, on ResNet-50.

    python -m benchmarks.displacement             time and memory, against one dense matrix
    python -m benchmarks.displacement --coverage  how often the interval holds the exact distance

Every timing starts from the inputs, so it includes tracing and planning. The coverage check runs
the real estimator against the two matrices' factors, held in memory so that a seed costs little.
"""

import argparse
import statistics
import sys
from dataclasses import dataclass

import torch

import knowmat as km
from benchmarks.measure import measure
from benchmarks.models import load
from knowmat.core.pytorch import matmul

RTOL, SEEDS = 0.02, 100
ATTACKS = ("pgd", "fgsm", "deepfool")
NORMALISATION = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def pairs(count):
    model, inputs = load("resnet50", count)
    for x, attack in zip(inputs, ATTACKS, strict=False):
        yield attack, model, x, km.attacks.run(attack, model, x, **NORMALISATION).adversarial


def measured(work):
    """The result, the seconds, and the most resident memory beyond what was in use before."""
    results = []
    reading = measure(lambda: results.append(work()), torch.device("cpu"))
    return results[0], reading.seconds, reading.peak


def compare(attack, model, x, y):
    def distance(rtol):
        return km.displacement(km.matrix(model, x), km.matrix(model, y), rtol)

    matrix = statistics.mean(
        measured(lambda end=end: km.matrix(model, end).dense().shape)[1] for end in (x, y)
    )
    exact, slow, memory = measured(lambda: distance(None))
    estimate, quick, _ = measured(lambda: distance(RTOL))
    print(
        f"{attack:9} matrix {matrix:.2f} s; exact {slow:.2f} s, {memory / 1e9:.2f} GB; "
        f"rtol={RTOL} {quick:.2f} s, off by {estimate.d_matrix / exact.d_matrix - 1:+.2%}",
        flush=True,
    )
    return slow / matrix, slow / quick, memory


def speed(count):
    subjects = list(pairs(count))
    _, model, x, y = subjects[0]
    km.displacement(km.matrix(model, x), km.matrix(model, y), RTOL)
    costs, gains, memories = zip(*(compare(*subject) for subject in subjects), strict=True)
    cost, gain, memory = statistics.median(costs), statistics.median(gains), max(memories)
    print(f"Exact: {cost:.2f} matrices (limit 2.2) in {memory / 1e9:.2f} GB (limit 2).")
    print(f"rtol={RTOL}: {gain:.1f} times faster than exact (at least 5).")
    return cost <= 2.2 and memory <= 2e9 and gain >= 5


@dataclass
class Factors:
    """As much of a slope as the estimator uses."""

    left: torch.Tensor
    right: torch.Tensor
    pulled: int = 0

    def head(self):
        return self.left

    def pull(self, u):
        self.pulled += len(u)
        return matmul(u @ self.left, self.right)

    def push(self, v):
        return v @ self.right.T @ self.left.T


def in_memory(matrix):
    slope = Factors(matrix.slope.head(), torch.cat(list(matrix.slope.body())))
    vectors = matrix.input, matrix.logits, matrix.bias
    return km.KnowledgeMatrix(slope, *vectors, matrix.classes, matrix.rule)


def coverage(count):
    enough = True
    for attack, model, x, y in pairs(count):
        a, b = in_memory(km.matrix(model, x)), in_memory(km.matrix(model, y))
        # The truth comes from the entries themselves, and not from the code under test.
        total = float((b.bias.double() - a.bias.double()).square().sum())
        for seeds in torch.eye(a.shape[0]).split(125):
            change = (seeds @ b - seeds @ a)[:, :-1]
            total += sum(float(row.double().square().sum()) for row in change)
        truth, a.slope.pulled = total**0.5, 0
        found = [km.displacement(a, b, RTOL, seed) for seed in range(SEEDS)]
        covered = sum(d.interval[0] <= truth <= d.interval[1] for d in found)
        worst = max(abs(d.d_matrix / truth - 1) for d in found)
        print(
            f"{attack:9} covered in {covered} of {SEEDS} seeds; worst error {worst:.2%}; "
            f"{a.slope.pulled / SEEDS:.0f} rows of each matrix on average",
            flush=True,
        )
        enough &= covered >= 0.9 * SEEDS
        del a, b
    return enough


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coverage", action="store_true")
    parser.add_argument("--pairs", type=int, default=len(ATTACKS), choices=(1, 2, 3))
    options = parser.parse_args()
    met = (coverage if options.coverage else speed)(options.pairs)
    sys.exit(0 if met else "A target was missed.")


if __name__ == "__main__":
    main()
