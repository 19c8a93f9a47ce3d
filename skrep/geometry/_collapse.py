"""How near a representation is to neural collapse."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._display._results import Result
from .._inputs._targets import require_classes
from .._math._coding import class_rows, gram_factor
from .._math._moments import moments_of
from .._math._subspaces import class_basis, column_basis
from .._math._types import Array
from ._rates import check_labelled


@dataclass(frozen=True, repr=False, eq=False)
class NeuralCollapse(Result):
    """The result of `neural_collapse`. Under full collapse the first three are 0.

    Attributes
    ----------
    within_class : float
        ``trace(Σ_W·Σ_B⁺) / n_classes``: the spread within classes, along the directions
        between the class means and in units of their spread.
    etf_distance : float
        The Frobenius distance of the centred class means' Gram matrix from that of an
        equiangular frame, both scaled to norm 1. Two classes always give 0.
    within_share : float
        The share of all variance that lies within classes.
    within_share_chance : float
        Its exact mean over shuffled labels, (n − n_classes) / (n − 1).
    dimensions : ndarray of shape (n_classes,)
        The number of directions that hold 95% of each class's uncentred sum of
        squares: 1 for a collapsed class.
    classes : ndarray of shape (n_classes,)
        The labels.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import neural_collapse
    >>> y = np.arange(30) % 3
    >>> neural_collapse(np.eye(3)[y], y).dimensions
    array([1, 1, 1])
    """

    within_class: float
    etf_distance: float
    within_share: float
    within_share_chance: float
    dimensions: Array
    classes: Array


def neural_collapse(Z: Any, y: Any) -> NeuralCollapse:
    """Measure whether classes have shrunk to the corners of a regular simplex.

    Parameters
    ----------
    Z : array-like of shape (n_samples, ...)
        The representation.
    y : array-like of shape (n_samples,)
        The class of each row.

    Returns
    -------
    NeuralCollapse
        The spread within classes, the shape of their means, and their dimensions.
        If the means coincide, `within_class` is infinite and `etf_distance` is NaN.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import neural_collapse
    >>> y = np.arange(30) % 3
    >>> result = neural_collapse(np.eye(3)[y], y)
    >>> round(result.within_class, 6), round(result.etf_distance, 6)
    (0.0, 0.0)
    """
    Z, classes, codes = check_labelled(Z, y)
    require_classes(classes)
    (n, _), K, members = Z.shape, len(classes), class_rows(codes)
    if not (total := moments_of([Z], [], dtype=float).spread(0)):
        raise ValueError("Z has no variance; expected rows that differ.")
    means = np.array(
        [moments_of([Z], [], rows, dtype=float).means[0] for rows in members]
    )
    means -= means[0].copy()
    means -= means.mean(axis=0)
    distinct = np.square(means).sum() > 1e-24 * total / n
    whitening, etf_distance = np.zeros((Z.shape[1], 0)), np.nan
    if distinct:
        directions = column_basis(means.T)
        spreads = np.linalg.norm(means @ directions, axis=0)
        whitening = directions / spreads
        # The frame's Gram matrix has K − 1 equal eigenvalues, on the same vectors.
        shape = np.pad(np.square(spreads / spreads[0]), (0, K))[: K - 1]
        etf_distance = float(
            np.linalg.norm(shape / np.linalg.norm(shape) - (K - 1) ** -0.5)
        )

    within, along, dimensions = 0.0, 0.0, []
    for rows in members:
        factor = gram_factor(Z, rows)
        within += np.square(factor[:-1]).sum()
        along += np.square(factor[:-1] @ whitening).sum()
        dimensions.append(len(class_basis(factor)))
    return NeuralCollapse(
        within_class=float(along / n) if distinct else np.inf,
        etf_distance=etf_distance,
        within_share=float(within / total),
        within_share_chance=(n - K) / (n - 1),
        dimensions=np.array(dimensions),
        classes=classes,
    )
