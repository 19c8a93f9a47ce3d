"""Products of Gram matrices, under many orders of one side's rows."""

from collections.abc import Callable, Sequence

import numpy as np

from .._core._device import beside, device_of, is_accelerator, to_host, together
from .._core._linalg import lower_gram, matmul, mirror
from .._core._memory import float64_bytes, memory_limit
from .._core._types import Array, Matrix
from ._kernels import condense

# Moving one entry of a Gram matrix costs about as much as this many multiplications.
MOVE_COST = 100

PAIRS_AT_A_TIME = 2**13

# Maps an order of the right side's rows to a matrix of shape (n_left, n_right).
ByOrder = Callable[[Array], Array]


def condensed_products(
    left: Sequence[Array], right: Sequence[Array], n: int
) -> ByOrder:
    """Return the dot products of vectors that `condense` made of n × n matrices."""
    # With layers last, one move fetches an entry of every layer.
    lefts = np.stack(left, axis=1)
    rights = np.stack(right, axis=1)
    rows, columns = (index.astype(np.int32) for index in np.triu_indices(n, 1))
    before_row = np.arange(n) * (2 * n - 3 - np.arange(n)) // 2 - 1

    def products(order: Array) -> Array:
        total = np.zeros((len(left), len(right)))
        for start in range(0, len(rows), PAIRS_AT_A_TIME):
            block = slice(start, min(start + PAIRS_AT_A_TIME, len(rows)))
            i, j = order[rows[block]], order[columns[block]]
            moved = before_row[np.minimum(i, j)] + np.maximum(i, j)
            total += lefts[block].T @ rights.take(moved, axis=0)
        if len(lefts) > len(rows):  # the diagonal follows
            total += lefts[len(rows) :].T @ rights[len(rows) + order]
        return total

    return products


def gram_products(left: Sequence[Matrix], right: Sequence[Matrix]) -> ByOrder:
    """Return ``‖AᵀB[order]‖²`` for centred layers, by the cheaper of two routes."""
    n = len(left[0])
    left_width, right_width = (sum(X.shape[1] for X in side) for side in (left, right))
    on_pairs = n * MOVE_COST * (len(left) + len(right)) / 4
    fits = float64_bytes(n**2, n_copies=len(left) + len(right) + 2) < memory_limit()
    is_in_host = not is_accelerator(device_of(*left, *right))
    if is_in_host and fits and on_pairs < left_width * right_width:
        return condensed_products(_condensed_grams(left), _condensed_grams(right), n)

    def products(order: Array) -> Array:
        moved = (B[beside(order, B)] for B in right)
        return np.array([[squared_product(A, B) for A in left] for B in moved]).T

    return products


def _condensed_grams(layers: Sequence[Matrix]) -> list[Array]:
    return [condense(to_host(mirror(lower_gram(X.T)))) for X in layers]


def squared_product(A: Matrix, B: Matrix) -> float:
    """Return ``‖AᵀB‖²``, from the smaller of the two kinds of product."""
    if len(A) ** 2 * (A.shape[1] + B.shape[1]) < len(A) * A.shape[1] * B.shape[1]:
        left, right = together(matmul(A, A.T), matmul(B, B.T))
        return float((left * right).sum())
    return float((matmul(A.T, B) ** 2).sum())
