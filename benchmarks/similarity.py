"""Peak memory of all twelve measures at the paper's scale: `python -m benchmarks.similarity`."""

import resource
import sys

import numpy as np

import knowmat as km

SAMPLES, WIDTHS, CLASSES, LIMIT = 25_000, (2048, 1024), 1000, 8e9


def main() -> None:
    rng = np.random.default_rng(0)
    latent = rng.standard_normal((SAMPLES, 64), np.float32)

    def layer(width: int) -> np.ndarray:
        return (latent @ rng.standard_normal((64, width), np.float32)).clip(0)

    scores = km.similarity.panel(
        *map(layer, WIDTHS),
        logits=(layer(CLASSES), layer(CLASSES)),
        measures=km.similarity.MEASURES,
    )
    for name, score in scores.items():
        print(f"{name:22}{score!r}")
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"{SAMPLES:,} samples of {WIDTHS[0]:,} and {WIDTHS[1]:,} features: {peak / 1e9:.1f} GB")
    if peak > LIMIT:
        sys.exit(f"The peak is above {LIMIT / 1e9:.0f} GB.")


if __name__ == "__main__":
    main()
