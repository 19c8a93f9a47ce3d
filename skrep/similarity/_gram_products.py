"""Products of Gram matrices, under many orders of one side's rows."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial.distance import squareform

from .._core._device import beside, device_of, is_accelerator, to_host, together
from .._core._linalg import lower_gram, matmul, mirror
from .._core._memory import check_memory, float64_bytes, memory_limit
from .._core._types import Array, Matrix
from ._kernels import condense

# Moving one entry of a Gram matrix costs about as much as this many multiplications.
MOVE_COST = 100

PAIRS_AT_A_TIME = 2**15
MIN_STRIP_ROWS = 2

# Maps an order of the right side's rows to a matrix of shape (n_left, n_right).
ByOrder = Callable[[Array], Array]


def condensed_products(
    left: Sequence[Array], right: Sequence[Array], n: int
) -> ByOrder:
    """Return the dot products of vectors that `condense` made of n × n matrices."""
    check_memory(
        _memory_of_pairs(n, len(left), len(right)),
        f"Permuting {len(right)} layers of {n:,} rows",
        "Pass n_permutations=0, use fewer layers or rows",
    )
    step = max(PAIRS_AT_A_TIME // (n * len(right)), MIN_STRIP_ROWS)
    starts = range(0, n, step)
    # The left side is kept in strips of its upper triangle. With layers last, one move
    # fetches an entry of every layer on the right.
    strips = [np.empty((len(left), min(step, n - at) * (n - at))) for at in starts]
    for number, vector in enumerate(left):
        square = _as_square(vector, n)
        for start, strip in zip(starts, strips, strict=True):
            strip[number] = np.triu(square[start : start + step, start:]).ravel()
    rights = np.empty((n, n, len(right)))
    for number, vector in enumerate(right):
        rights[:, :, number] = _as_square(vector, n)

    def products(order: Array) -> Array:
        total = np.zeros((len(left), len(right)))
        for start, strip in zip(starts, strips, strict=True):
            rows = rights.take(order[start : start + step], axis=0)
            moved = rows.take(order[start:], axis=1, mode="clip")
            total += np.dot(strip, moved.reshape(-1, len(right)))
        return total

    return products


def _memory_of_pairs(n: int, n_left: int, n_right: int) -> float:
    return float64_bytes(n**2, n_copies=n_left / 2 + n_right + 1)


def _as_square(condensed: Array, n: int) -> Array:
    """Return the symmetric matrix of a vector's entries, and of any diagonal."""
    n_pairs = n * (n - 1) // 2
    square = squareform(condensed[:n_pairs], checks=False)
    np.fill_diagonal(square, condensed[n_pairs:] if len(condensed) > n_pairs else 0)
    return square


def gram_products(left: Sequence[Matrix], right: Sequence[Matrix]) -> ByOrder:
    """Return ``‖AᵀB[order]‖²`` for centred layers, by the cheaper of two routes."""
    n = len(left[0])
    left_width, right_width = (sum(X.shape[1] for X in side) for side in (left, right))
    on_pairs = n * MOVE_COST * (len(left) + len(right)) / 4
    fits = 2 * _memory_of_pairs(n, len(left), len(right)) < memory_limit()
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
