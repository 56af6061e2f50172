"""The predicted class's lead over the runner-up, split by the layer whose bias adds it."""

import torch
from torch import Tensor

from knowmat.api.functions import matrix
from knowmat.core.errors import InvalidInput
from knowmat.core.outputs import Model


class LeadByLayer:
    """(N, ...) -> (N, 1 + layers): the input's own share of the lead, and then each layer's.

    It remembers the layers, so that the rows of all its calls have the same columns.
    """

    def __init__(self, rule: str) -> None:
        self._rule = rule
        self._layers: list[str] | None = None

    def __call__(self, model: Model, x: Tensor) -> Tensor:
        return torch.stack([self._shares(model, single) for single in x.split(1)])

    def _shares(self, model: Model, x: Tensor) -> Tensor:
        found = matrix(model, x, "top2", self._rule)
        biases = found.biases()
        if self._layers not in (None, list(biases)):
            raise InvalidInput(
                "The model runs different layers on different inputs, so their biases do not "
                "line up. Use the germ representation."
            )
        self._layers = list(biases)
        shares = torch.stack([found.logits - sum(biases.values()), *biases.values()], 1)
        return shares[0] - shares[1:].sum(0)
