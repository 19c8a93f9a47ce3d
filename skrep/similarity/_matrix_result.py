"""The result of `similarity_matrix`."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from .._display._plots import Scale, plot_map
from .._display._results import Table, number, rows_of
from .._display._style import literal
from .._evaluation._report import Report
from .._inputs._options import check_option
from .._math._types import Array
from ..exceptions import Caution


@dataclass(frozen=True, repr=False, eq=False)
class SimilarityMatrix(Report):
    """The result of `similarity_matrix`. It prints as a table, in a notebook too.

    Each array has the shape (n_rows, n_columns), and is NaN where it was not computed.
    ``table`` and `to_frame` hold them with one row for each pair.

    Attributes
    ----------
    values : ndarray
        The measure of each pair of layers.
    chance : ndarray
        Its mean when the rows of one layer are shuffled.
    low : ndarray
        The lower bounds. For debiased CKA they are for its value on unlimited rows. For
        other measures they are for its mean over fresh samples of this size, so compare
        them with `chance`.
    high : ndarray
        The upper bounds. Intervals are not corrected for their number.
    pvalues : ndarray
        The chance of so high a value anywhere in the matrix, if no layers are related.
    untrained : ndarray
        The same measure between untrained twins, on average.
    rows : list of str
        The names of the first network's layers.
    columns : list of str
        The names of the second's.
    measure : str
        What the measure is called.
    limits : tuple of float
        The least and the greatest value that it can take.
    is_distance : bool
        Whether low values mean alike.
    is_one_network : bool
        Whether the layers were compared with themselves.
    confidence : float or None
        The level of the intervals.
    cautions : tuple of Caution
        The warnings that were issued.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skrep import similarity_matrix
    >>> X = load_iris().data
    >>> result = similarity_matrix(X[:, :2], X[:, 2:], random_state=0)
    >>> result.low.round(1), result.high.round(1)
    (array([[0.7]]), array([[0.8]]))
    """

    values: Array
    chance: Array
    low: Array
    high: Array
    pvalues: Array
    untrained: Array
    rows: list[str]
    columns: list[str]
    measure: str
    limits: tuple[float, float]
    is_distance: bool
    is_one_network: bool
    confidence: float | None
    cautions: tuple[Caution, ...]

    @property
    def matches(self) -> dict[str, str | None]:
        """For each row, the other layer that is most like it; None without values."""
        alike = np.nan_to_num(
            -self.values if self.is_distance else self.values, nan=-np.inf
        )
        if self.is_one_network:
            np.fill_diagonal(alike, -np.inf)
        return {
            name: self.columns[own.argmax()] if own.max() > -np.inf else None
            for name, own in zip(self.rows, alike, strict=True)
        }

    @property
    def table(self) -> dict[str, Array]:
        """The matrices as columns, with a row for each pair of layers."""
        rows, columns = np.transpose(list(product(self.rows, self.columns)))
        matches = self.matches
        return {
            "row": rows,
            "column": columns,
            "value": self.values.ravel(),
            "low": self.low.ravel(),
            "high": self.high.ravel(),
            "chance": self.chance.ravel(),
            "pvalue": self.pvalues.ravel(),
            "untrained": self.untrained.ravel(),
            "match": np.array([matches[name] for name in rows]) == columns,
        }

    def plot(self, ax: Any = None, *, show: str = "values") -> Any:
        """Draw a heat map, in which bright means alike; needs the plot extra.

        Parameters
        ----------
        ax : Axes, default=None
            Where to draw. None makes a new figure.
        show : {"values", "chance", "untrained", "excess"}, default="values"
            What to draw. "excess" is how much more alike the layers are than by chance.
            Small maps of values also print chance in each cell.

        Returns
        -------
        Axes
            The Axes drawn on.
        """
        excess = self.values - self.chance
        options = {
            "values": (self.values, self.measure),
            "chance": (self.chance, f"{self.measure} by chance"),
            "untrained": (self.untrained, f"{self.measure} of untrained twins"),
            "excess": (
                -excess if self.is_distance else excess,
                f"{self.measure} beyond chance",
            ),
        }
        values, label = options[check_option(show, "show", options)]
        if show != "values" and np.isnan(values).all():
            needed = (
                "random_layers" if show == "untrained" else "n_permutations above 0"
            )
            raise ValueError(f"show={show!r} needs {needed}.")
        below = None
        if show == "values" and np.nan_to_num(self.chance).any():
            below = self.chance
            label = f"{label} (chance)"
        is_distance = self.is_distance and show != "excess"
        scale = Scale(literal(label, 60), *self._colour_range(values), is_distance)
        return plot_map(values, below, self.rows, self.columns, scale, ax)

    def _colour_range(self, values: Array) -> tuple[float, float]:
        """Start at 0 unless values lie well below it. End at the measure's limit."""
        finite = np.append(values[np.isfinite(values)], 0)
        lowest = finite.min() if finite.min() < -0.1 * finite.max() else 0.0
        highest = self.limits[1] if np.isfinite(self.limits[1]) else finite.max()
        return float(lowest), float(highest if highest > lowest else lowest + 1)

    def _tables(self) -> list[Table]:
        title = self.measure[:1].upper() + self.measure[1:]
        cells = np.vectorize(number)(self.values).tolist()
        tables = [Table.of_matrix(title, cells, self.rows, self.columns)]
        best = rows_of(self.table, self.table["match"])
        headers = {"row": "layer", "column": "match"}
        headers |= {name: name for name in ("value", "chance", "untrained", "pvalue")}
        if len(best["row"]):
            tables.append(Table.of("Best matches", best, headers))
        return tables

    def _notes(self) -> list[str]:
        notes = []
        if self.is_distance:
            notes.append("Low values mean alike.")
        if not np.isnan(self.low).all():
            notes.append(f"The intervals are at {100 * (self.confidence or 0):g}%.")
        if not np.isnan(self.pvalues).all():
            notes.append("P-values are corrected for the whole matrix.")
        return [" ".join(notes)] if notes else []
