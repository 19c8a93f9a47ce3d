"""Linear CKA under many orders of one side's rows."""

from collections.abc import Callable

import numpy as np

from ._hsic import double_centre
from ._types import Array

# Moving one entry of a Gram matrix costs about as much as this many multiplications.
MOVE_COST = 100
MAX_GRAM_ROWS = 4096


def cka_by_order(A: Array, B: Array) -> Callable[[Array], float]:
    """Return a function from `rows` to the CKA of A with ``B[rows]``.

    A and B are centred, and `rows` may repeat some rows and leave out others.
    """
    A, B = A / np.linalg.norm(A), B / np.linalg.norm(B)
    n = len(A)
    cheaper = n * MOVE_COST < A.shape[1] * B.shape[1] and n <= MAX_GRAM_ROWS
    if cheaper or n < max(A.shape[1], B.shape[1]):
        K, L = A @ A.T, B @ B.T
        norm_a, norm_b = np.linalg.norm(K), np.linalg.norm(L)

        def on_grams(rows: Array) -> float:
            moved = L[rows].take(rows, axis=1)
            norm = np.linalg.norm(double_centre(moved)) if _repeats(rows) else norm_b
            return float(np.vdot(K, moved) / (norm_a * norm))

        return on_grams

    norm_a, norm_b = np.linalg.norm(A.T @ A), np.linalg.norm(B.T @ B)

    def in_features(rows: Array) -> float:
        moved, norm = B[rows], norm_b
        if _repeats(rows):
            moved -= moved.mean(axis=0)
            norm = np.linalg.norm(moved.T @ moved)
        return float(np.square(A.T @ moved).sum() / (norm_a * norm))

    return in_features


def _repeats(rows: Array) -> bool:
    return bool(np.bincount(rows).max() > 1)
