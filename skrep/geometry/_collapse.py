"""How near a representation is to neural collapse."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._core._linalg import matmul
from .._core._moments import centre, moments_of, rough_moments
from .._core._rows import row_blocks
from .._core._subspaces import class_basis, column_basis
from .._core._types import Array, Rows, Seed
from .._inputs._labels import check_groups
from .._inputs._options import check_int, check_rng
from .._inputs._targets import require_classes
from .._results._report import Report, single_values
from .._results._tables import Table
from .._study.design._controls import shuffled_targets
from ._coding import class_rows
from ._rates import check_labelled


class Collapse(NamedTuple):
    """The figures of `neural_collapse` that need only class means and spreads."""

    within_class: float
    etf_distance: float
    within_share: float


def measure_collapse(Z: Rows, codes: Array) -> Collapse:
    """Return the figures for rows that vary, and codes that are all in use."""
    members = class_rows(codes)
    n_rows = len(codes)
    n_classes = len(members)
    total = moments_of([Z], [], dtype=float).spread(0)
    by_class = rough_moments([Z], [], members, dtype=float)
    within_share = float(sum(moments.squares[0].sum() for moments in by_class) / total)
    means = np.array([moments.means[0] for moments in by_class])
    means -= means[0].copy()  # exact under a large offset
    means -= means.mean(axis=0)
    if np.square(means).sum() <= 1e-24 * total / n_rows:
        return Collapse(np.inf, np.nan, within_share)

    directions = column_basis(means.T)
    spreads = np.linalg.norm(matmul(means, directions), axis=0)
    # The frame's Gram matrix has K − 1 equal eigenvalues, on the same vectors.
    shape = np.pad(np.square(spreads / spreads[0]), (0, n_classes))[: n_classes - 1]
    gaps = shape / np.linalg.norm(shape) - (n_classes - 1) ** -0.5
    whitening = directions / spreads
    along = sum(
        np.square(matmul(centre(Z[block], of_class.means[0], float), whitening)).sum()
        for rows, of_class in zip(members, by_class, strict=True)
        for block in row_blocks(n_rows, Z.shape[1], rows)
    )
    return Collapse(float(along / n_rows), float(np.linalg.norm(gaps)), within_share)


@dataclass(frozen=True, repr=False, eq=False)
class NeuralCollapse(Report):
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
        Its exact mean over shuffled labels, (n − n_classes) / (n − 1). With groups, its
        mean over the shuffles.
    dimensions : ndarray of shape (n_classes,)
        The number of directions that hold 95% of each class's uncentred sum of
        squares: 1 for a collapsed class.
    classes : ndarray of shape (n_classes,)
        The labels.
    within_class_chance : float
        The mean of `within_class` over shuffled labels. With more columns than rows it
        is small for any labels.
    etf_distance_chance : float
        The same for `etf_distance`. In many columns, random means are nearly a simplex.
    dimensions_chance : ndarray of shape (n_classes,)
        The same for `dimensions`.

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
    within_class_chance: float = field(default=np.nan, kw_only=True)
    etf_distance_chance: float = field(default=np.nan, kw_only=True)
    dimensions_chance: Array = field(default_factory=lambda: np.empty(0), kw_only=True)

    cautions = ()

    @property
    def chance(self) -> float:
        """The same as `within_class_chance`."""
        return self.within_class_chance

    @property
    def table(self) -> dict[str, Array]:
        """A row for each ``class``, in which the single numbers are repeated."""
        whole = single_values(self)
        return {
            "class": self.classes,
            "dimensions": self.dimensions,
            "dimensions_chance": self.dimensions_chance,
            **{
                name: np.full(len(self.classes), value) for name, value in whole.items()
            },
        }

    def _measures(self) -> dict[str, Array]:
        whole = single_values(self)
        names = ["within_class", "etf_distance", "within_share"]
        values = [*(whole[name] for name in names), self.dimensions.mean()]
        chance = [
            *(whole[f"{name}_chance"] for name in names),
            self.dimensions_chance.mean(),
        ]
        return {
            "measure": np.array([*names, "mean dimensions"]),
            "value": np.array(values),
            "chance": np.array(chance),
        }

    def _tables(self) -> list[Table]:
        measures = self._measures()
        return [Table.of("Neural collapse", measures, self._headers(measures))]

    def _draw(self, ax: Any) -> Any:
        return Report(self._measures()).plot(ax)


def neural_collapse(
    Z: Any,
    y: Any,
    *,
    groups: Any = None,
    n_shuffles: int = 5,
    random_state: Seed = None,
) -> NeuralCollapse:
    """Measure whether classes have shrunk to the corners of a regular simplex.

    Class means are centred on their own mean, in which every class counts equally. For
    unequal classes, that is not the mean of all rows.

    Extract the layer in float32 if it spans fewer directions than there are classes.
    The rounding of half precision would add more, and `within_class` counts them all.

    Parameters
    ----------
    Z : array-like of shape (n_samples, ...)
        The representation.
    y : array-like of shape (n_samples,)
        The class of each row.
    groups : array-like of shape (n_samples,), default=None
        If each group has one class, labels are shuffled between whole groups, and
        otherwise within groups.
    n_shuffles : int, default=5
        The number of shuffles behind the chance levels; 0 leaves them NaN.
    random_state : int, Generator or RandomState, default=None
        The source of the shuffles.

    Returns
    -------
    NeuralCollapse
        The spread within classes, the shape of their means, and their dimensions, each
        beside its value for shuffled labels.
        If the means coincide, `within_class` is infinite and `etf_distance` is NaN.

    See Also
    --------
    describe_layers : Collapse in all layers, beside their twins.

    References
    ----------
    Papyan, Han and Donoho (2020). Prevalence of Neural Collapse during the Terminal
    Phase of Deep Learning Training. arXiv:2008.08186.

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
    n_shuffles = check_int(n_shuffles, "n_shuffles", 0)
    group_codes = check_groups(groups, len(Z))
    if not moments_of([Z], [], dtype=float).spread(0):
        raise ValueError("Z has no variance; expected rows that differ.")
    measured = measure_collapse(Z, codes)

    chance = Collapse(np.nan, np.nan, np.nan)
    dimensions_chance = np.full(len(classes), np.nan)
    rng = check_rng(random_state)
    shuffles = shuffled_targets(codes, group_codes, n_shuffles, rng, has_classes=True)
    if shuffles:
        chance = Collapse(
            *np.mean([measure_collapse(Z, s) for s in shuffles], 0).tolist()
        )
        dimensions_chance = np.mean([_dimensions(Z, s) for s in shuffles], axis=0)
    exact_share = (len(Z) - len(classes)) / (len(Z) - 1)
    return NeuralCollapse(
        within_class=measured.within_class,
        etf_distance=measured.etf_distance,
        within_share=measured.within_share,
        within_share_chance=exact_share if groups is None else chance.within_share,
        dimensions=_dimensions(Z, codes),
        classes=classes,
        within_class_chance=chance.within_class,
        etf_distance_chance=chance.etf_distance,
        dimensions_chance=dimensions_chance,
    )


def _dimensions(Z: Rows, codes: Array) -> Array:
    return np.array([len(class_basis(Z, rows)) for rows in class_rows(codes)])
