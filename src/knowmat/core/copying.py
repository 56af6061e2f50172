"""Copies of a user's model."""

import copy

from torch import Tensor, nn

from knowmat.core.errors import InvalidInput


def copied(model: nn.Module) -> nn.Module:
    # deepcopy refuses tensors with a history, which weight_norm and pruning leave on modules.
    memo = {
        id(t): t.detach().clone()
        for module in model.modules()
        for t in vars(module).values()
        if isinstance(t, Tensor) and not t.is_leaf
    }
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise InvalidInput(
            f"The model cannot be copied: {error}. Remove that attribute or hook from it."
        ) from error
