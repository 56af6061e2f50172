"""Devices by name."""

import torch

from knowmat.core.errors import InvalidInput


def usable_device(name: str | torch.device | None) -> torch.device | None:
    """The device of that name, if this process can use it."""
    if name is None:
        return None
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        reason = "PyTorch has none of that name" if "Expected one of" in reason else reason
        raise InvalidInput(
            f"The device {str(name)!r} is not usable here ({reason}). Choose one that this "
            "machine has: 'cpu', or a GPU such as 'cuda' or 'mps'."
        ) from None
    return device
