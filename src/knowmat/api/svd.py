"""The largest singular values and vectors of a matrix that is known only by its products."""

from collections.abc import Callable

import torch
from torch import Tensor

from knowmat.core.errors import Inexact

_SPARE_VECTORS = 8
_BLOCKS_KEPT = 6
_MOST_STEPS = 300
_COLUMNS_AT_ONCE = 1 << 14

Product = Callable[[Tensor], Tensor]


def rows_held(k: int, rows: int) -> int:
    """How many combinations of the matrix's rows `largest_triplets` holds at most."""
    return min(rows, _BLOCKS_KEPT * (k + _SPARE_VECTORS))


def largest_triplets(
    from_left: Product, from_right: Product, k: int, like: Tensor, basis_rows: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """U, S and Vh, by a block Krylov method that restarts from its best vectors.

    Args:
        from_left, from_right: u -> u @ M, and v -> M @ v.
        like: a vector with one entry for each row of M, in its dtype and on its device.
        basis_rows: room for `rows_held` rows of M.
    """
    count, room, block = len(like), len(basis_rows), k + _SPARE_VECTORS
    tolerance = torch.finfo(like.dtype).eps ** (2 / 3)
    basis = torch.empty(count, 0, dtype=torch.float64)
    if room == count:
        new = torch.eye(count, dtype=torch.float64)
    else:
        new = torch.randn(count, block, generator=torch.Generator().manual_seed(0)).double()
    for _ in range(_MOST_STEPS):
        used = basis.shape[1]
        basis = torch.cat([basis, torch.linalg.qr(torch.cat([basis, new], 1)).Q[:, used:]], 1)
        basis_rows[used : basis.shape[1]] = from_left(basis[:, used:].T.to(like))
        rows = basis_rows[: basis.shape[1]]
        mix = _left_vectors(rows)
        # Rounding leaves the directions of small values a little skew. A small SVD mends that.
        turn, values, right = _thin_svd(mix[:, :block].T.to(like) @ rows)
        left = basis @ mix[:, :block] @ turn
        if room < count:
            new = from_right(right.T).cpu().double() - left * values
        if room == count or new[:, :k].norm(dim=0).max() <= tolerance * values[0]:
            return left[:, :k].to(like), values[:k].to(like), right[:k].clone()
        if basis.shape[1] + block > room:
            best = mix[:, : room // 2]
            basis_rows[: room // 2], basis = best.T.to(like) @ rows, basis @ best
    raise Inexact(
        f"The {k} largest singular vectors did not settle in {_MOST_STEPS} steps. Ask for more of "
        "them, or use torch.linalg.svd(M.dense())."
    )


def _left_vectors(rows: Tensor) -> Tensor:
    """The left singular vectors of a wide matrix, largest first, in float64 on the CPU."""
    triangle = rows.new_empty(0, len(rows)).cpu().double()
    for tile in rows.split(_COLUMNS_AT_ONCE, 1):
        triangle = torch.linalg.qr(torch.cat([triangle, tile.T.cpu().double()]), mode="r").R
    return torch.linalg.svd(triangle.T).U


def _thin_svd(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U and S in float64 on the CPU, and Vh as `rows` is."""
    right, values, left = torch.linalg.svd(rows.T.cpu().double(), full_matrices=False)
    return left.T, values, right.T.to(rows)
