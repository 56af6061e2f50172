"""Changes of weights or of architecture that keep a model's function, and so its matrix.

Each takes `(model, x, seed=0)`, where x is an example input, and returns a new module that has
been checked against the original. The original is not touched.
"""

from knowmat.symmetry._depth import deepen, fold
from knowmat.symmetry._moving import permute, widen
from knowmat.symmetry._scaling import rescale, teleport

__all__ = ["deepen", "fold", "permute", "rescale", "teleport", "widen"]
