"""Cosines between rows, as a contrastive loss and as a picture."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy.special import logsumexp

from .._core._memory import check_memory, float64_bytes
from .._core._rows import row_blocks, unit_rows
from .._inputs._arrays import check_matrix, check_pair
from .._inputs._options import check_int, check_real
from .._results._style import name_ticks, room_for, subplots
from ._coding import class_rows
from ._rates import check_labelled


def info_nce(A: Any, B: Any, *, temperature: float = 0.1) -> float:
    """Return the mean bits that it takes to pick a row's partner out of B.

    This is the cross-entropy of a softmax over cosines divided by `temperature`.
    Multiply by ln 2 for the loss in nats that training code reports.

    Parameters
    ----------
    A, B : array-like of shape (n_samples, n_features)
        Two views of the same rows, in the same space.
    temperature : float, default=0.1
        The scale of the cosines.

    Returns
    -------
    float
        Near 0 when partners stand out. Guessing costs log₂(n_samples).

    See Also
    --------
    rate_reduction : Another objective that pulls alike rows together.

    References
    ----------
    van den Oord, Li and Vinyals (2018). Representation Learning with Contrastive
    Predictive Coding. arXiv:1807.03748.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import info_nce
    >>> A = np.eye(8)
    >>> round(info_nce(A, A), 2), round(info_nce(A, np.ones((8, 8))), 2)
    (0.0, 3.0)
    """
    temperature = check_real(temperature, "temperature")
    check = partial(check_matrix, cost=lambda n, d: float64_bytes(n * d, n_copies=4))
    A, B = check_pair(A, B, check)
    if A.shape != B.shape:
        raise ValueError(
            f"A has {A.shape[1]} columns and B {B.shape[1]}; expected the same."
        )
    A = unit_rows(A, "A") / temperature
    B = unit_rows(B, "B")
    total = 0.0
    for block in row_blocks(len(A), len(B), at_least=32):
        logits = A[block] @ B.T
        total += (logsumexp(logits, axis=1) - logits.diagonal(block.start)).sum()
    return float(total / len(A) / np.log(2))


def plot_cosines(Z: Any, y: Any, *, max_samples: int = 1000, ax: Any = None) -> Any:
    """Draw the absolute cosines between rows, sorted by class; needs the plot extra.

    Classes in orthogonal subspaces make blocks on the diagonal and nothing off it.

    Parameters
    ----------
    Z : array-like of shape (n_samples, ...)
        The representation.
    y : array-like of shape (n_samples,)
        The class of each row.
    max_samples : int, default=1000
        With more rows than this, that many are taken at even steps of the sorted rows.
    ax : Axes, default=None
        Where to draw. None makes a new figure.

    Returns
    -------
    Axes
        The Axes drawn on.

    See Also
    --------
    subspace_angles : The angles between classes, as numbers.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skrep import plot_cosines
    >>> plot_cosines(*load_digits(return_X_y=True)).get_xlabel()
    'class'
    """
    Z, classes, codes = check_labelled(Z, y)
    count = min(check_int(max_samples, "max_samples"), len(Z))
    n_copies = 6  # the cosines, and those that Matplotlib makes to draw them
    check_memory(
        float64_bytes(count * (count + Z.shape[1]), n_copies),
        f"Drawing the cosines of {count:,} rows",
        "Lower max_samples",
    )
    rows = np.concatenate(class_rows(codes))[np.arange(count) * len(Z) // count]
    shown, sizes = np.unique(codes[rows], return_counts=True)
    unit = unit_rows(Z[rows], "Z, sorted by class,")
    return _plot_sorted_cosines(
        unit @ unit.T, [str(c) for c in classes[shown]], sizes, ax
    )


def _plot_sorted_cosines(
    cosines: Any, names: Sequence[str], sizes: Any, ax: Any
) -> Any:
    """Draw the cosines between rows that come class by class."""
    if ax is None:
        ax = subplots(size=(5.2 + room_for(names), 4.2 + room_for(names)))[0]
    image = ax.imshow(np.abs(cosines), vmin=0, vmax=1, cmap="cividis")
    ax.figure.colorbar(image, ax=ax, label="|cosine| between rows")
    middles = np.cumsum(sizes) - (sizes + 1) / 2
    for axis in (ax.xaxis, ax.yaxis):
        name_ticks(axis, names, middles)
    ax.set(xlabel="class", ylabel="class")
    return ax
