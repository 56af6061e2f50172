"""Success rates of the built-in attacks beside torchattacks', on one CIFAR-10 network.

    python -m benchmarks.attacks FOLDER

FOLDER holds train.npz and test.npz, each with `images` (uint8, N × 32 × 32 × 3) and `labels`.
The budgets are small, so that neither side reaches 100%, where a weaker attack would not show.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch

from knowmat.attacks import APGD, CW, FGSM, PGD, DeepFool, Square, TorchAttack, run
from knowmat.studies._alexnet import train

EPS = 2 / 255
PAIRS = [
    (FGSM(eps=EPS), TorchAttack("FGSM", eps=EPS)),
    (PGD(eps=EPS, step_size=EPS / 4), TorchAttack("PGD", eps=EPS, alpha=EPS / 4)),
    (APGD(eps=EPS), TorchAttack("APGD", eps=EPS, steps=50, loss="dlr")),
    (CW(c=0.1), TorchAttack("CW", c=0.1)),
    (DeepFool(steps=3), TorchAttack("DeepFool", steps=3)),
    (Square(eps=2 * EPS, queries=500), TorchAttack("Square", eps=2 * EPS, n_queries=500)),
]


def load(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    arrays = np.load(path)
    pixels = torch.from_numpy(arrays["images"]).permute(0, 3, 1, 2).contiguous() / 255
    return pixels, torch.from_numpy(arrays["labels"]).long()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    model = train(*load(folder / "train.npz"), width=16, hidden=128, epochs=5, seed=0)
    x, labels = load(folder / "test.npz")
    right = model(x).argmax(1) == labels
    print(f"Accuracy {right.double().mean():.1%}; attacking the first 300 correct images.")
    x, labels = x[right][:300], labels[right][:300]
    behind = False
    for pair in PAIRS:
        results = [run(attack, model, x, labels, batch_size=100) for attack in pair]
        rates = [float(result.success.double().mean()) for result in results]
        both = results[0].success & results[1].success
        sizes = [float(result.l2[both].median()) for result in results]
        print(
            f"{type(pair[0]).__name__:9} knowmat {rates[0]:6.1%}  torchattacks {rates[1]:6.1%}  "
            f"median ℓ2 where both succeed: {sizes[0]:.3f}, {sizes[1]:.3f}",
            flush=True,
        )
        behind |= rates[0] < rates[1] - 0.05
    sys.exit("An attack is more than 5 points behind torchattacks'." if behind else 0)


if __name__ == "__main__":
    main()
