"""Linear CKA between all the layers of one network, or of two."""

from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from ..._core._types import Array
from ..._inputs._arrays import IN_BLOCKS
from ..._inputs._options import check_option
from ..._results._plots import Scale, plot_map
from ..._results._report import Report
from ..._results._tables import Table, number
from ...exceptions import Caution, warn_of
from .._panel import Workers, name_sides, read_grid
from ._linear_panel import LinearMeasure, LinearPanel


@dataclass(frozen=True, repr=False, eq=False)
class CKAMatrix(Report):
    """The result of `cka_matrix`. It prints as a table, in a notebook too.

    Attributes
    ----------
    values : ndarray of shape (n_rows, n_columns)
        The CKA of each pair of layers; NaN for a layer with no variance.
    chance : ndarray of shape (n_rows, n_columns)
        The exact mean of each value over permutations of the samples.
    rows : list of str
        The names of the first network's layers.
    columns : list of str
        The names of the second's.
    debiased : bool
        Whether the values are debiased, which makes chance 0.
    cautions : tuple of Caution
        The warnings that were issued.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skrep import cka_matrix
    >>> X = load_iris().data
    >>> cka_matrix({"sepal": X[:, :2]}, {"petal": X[:, 2:]})
    Linear CKA (chance)
    layer          petal
    sepal  0.770 (0.008)
    """

    values: Array
    chance: Array
    rows: list[str]
    columns: list[str]
    debiased: bool
    cautions: tuple[Caution, ...] = field(default=(), kw_only=True)

    @property
    def table(self) -> dict[str, Array]:
        """A row for each pair: ``row``, ``column``, ``cka`` and ``chance``."""
        rows, columns = np.transpose(list(product(self.rows, self.columns)))
        numbers = {"cka": self.values.ravel(), "chance": self.chance.ravel()}
        return {"row": rows, "column": columns, **numbers}

    def plot(self, ax: Any = None, *, show: str = "values") -> Any:
        """Draw a heat map; needs the plot extra.

        Parameters
        ----------
        ax : Axes, default=None
            Where to draw. None makes a new figure.
        show : {"values", "chance", "excess"}, default="values"
            The CKA, its chance level, or the first less the second. Small maps of
            values also print chance in each cell.

        Returns
        -------
        Axes
            The Axes drawn on.
        """
        options = {
            "values": (
                self.values,
                self._label,
                None if self.debiased else self.chance,
            ),
            "chance": (self.chance, "Chance level of CKA", None),
            "excess": (self.values - self.chance, "CKA less chance", None),
        }
        values, label, below = options[check_option(show, "show", options)]
        return plot_map(values, below, self.rows, self.columns, Scale(label), ax)

    @property
    def _label(self) -> str:
        return "Debiased linear CKA" if self.debiased else "Linear CKA (chance)"

    def _tables(self) -> list[Table]:
        def cell(value: float, chance: float) -> str:
            return number(value) + ("" if self.debiased else f" ({number(chance)})")

        cells = np.vectorize(cell)(self.values, self.chance).tolist()
        return [Table.of_matrix(self._label, cells, self.rows, self.columns)]


def cka_matrix(
    layers_a: Any,
    layers_b: Any = None,
    *,
    debiased: bool = False,
    n_jobs: int | None = None,
    verbose: bool = False,
) -> CKAMatrix:
    """Return the linear CKA of every pair of layers, with its chance level.

    Parameters
    ----------
    layers_a : mapping of str to array-like of shape (n_samples, ...)
        The layers. A list gets the names "0", "1", ...; one array is one layer.
    layers_b : mapping of str to array-like of shape (n_samples, ...), default=None
        Other layers for the same rows. None compares `layers_a` with themselves.
    debiased : bool, default=False
        Whether to use the unbiased estimate of HSIC.
    n_jobs : int, default=None
        The number of parts to compute at once. Linear algebra uses all cores anyway.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Returns
    -------
    CKAMatrix
        The values, their chance levels and the names.

    See Also
    --------
    similarity_matrix : Any measure, with intervals, p-values, groups and twins.

    References
    ----------
    Kornblith, Norouzi, Lee and Hinton (2019). Similarity of Neural Network
    Representations Revisited. ICML.

    Song, Smola, Gretton, Bedo and Borgwardt (2012). Feature Selection via Dependence
    Maximization. JMLR 13.

    Examples
    --------
    >>> from skrep import RandomReLUFeatures, cka_matrix, extract_layers
    >>> from skrep.datasets import make_damped_oscillations
    >>> X, _ = make_damped_oscillations(500, random_state=0)
    >>> net = RandomReLUFeatures(n_layers=2, random_state=0).fit(X)
    >>> cka_matrix(extract_layers(net, X)).values.round(1)
    array([[1. , 0.9],
           [0.9, 1. ]])
    """
    measure = LinearMeasure(debiased)._for_job()
    sides = name_sides(layers_a, layers_b)
    names = [list(layers) for layers in sides.values()]
    grid = read_grid(sides, measure, keeps=IN_BLOCKS)
    panel = LinearPanel(measure, grid, None, Workers(n_jobs, verbose))
    values = panel.values()
    measure._check_layers(grid.layers, grid.labels)
    cautions = tuple(measure._cautions)
    warn_of(cautions)
    chance = np.asarray(panel.exact_chance())
    return CKAMatrix(
        values, chance, names[0], names[-1], measure.debiased, cautions=cautions
    )
