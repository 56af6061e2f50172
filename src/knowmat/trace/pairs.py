"""Complex tensors stand on the tape as real ones, with a last axis for the two parts."""

import torch
from torch import Tensor

from knowmat.core.pytorch import negated_view


def stored_pairs(tensor: Tensor) -> Tensor:
    """A real view of the tensor's memory. Times `lazy_signs`, it gives the tensor's numbers."""
    if tensor.is_neg():
        tensor = negated_view(tensor)
    if not tensor.is_complex():
        return tensor
    return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)


def lazy_signs(tensor: Tensor) -> Tensor | None:
    """`conj()` only sets a flag on a view. These are the signs that such flags stand for."""
    if not (tensor.is_conj() or tensor.is_neg()):
        return None
    sign = -1 if tensor.is_neg() else 1
    signs = [sign, -sign] if tensor.is_conj() else sign
    return torch.tensor(signs, dtype=tensor.dtype.to_real(), device=tensor.device)
