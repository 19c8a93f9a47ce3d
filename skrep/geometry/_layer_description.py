"""The result of `describe_layers`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._display._plots import Curve, plot_curves
from .._display._results import Columns, Table, has_values, number
from .._evaluation._report import Report
from .._math._types import Array
from ..exceptions import Caution

TITLES = {
    "effective_rank": "effective rank",
    "intrinsic_dimension": "intrinsic dimension",
    "coding_rate": "coding rate (bits)",
    "knn_accuracy": "k-NN accuracy",
    "rate_reduction": "ΔR (bits)",
    "collapse": "within-class spread",
}


@dataclass(frozen=True, repr=False, eq=False)
class LayerDescription(Report):
    """The result of `describe_layers`. It prints as tables, in a notebook too.

    Attributes
    ----------
    table : dict of str to ndarray of shape (n_layers,)
        A row for each ``layer``. Layers are centred, and lose their dead units.

        - ``effective_rank``: the exponential of the entropy of the singular values.
        - ``intrinsic_dimension``: the estimate from each row's two nearest neighbours.
        - ``coding_rate``: `coding_rate` of the rows at unit length.
        - ``knn_accuracy``: how often a row's Euclidean neighbours vote for its class.
        - ``rate_reduction``: `rate_reduction` of the rows at unit length.
        - ``collapse``: ``within_class`` of `neural_collapse`, which is 0 at collapse.

        The last three need labels, and each has a column such as ``shuffled_collapse``
        with its mean over shuffled labels. Every column also has one such as
        ``random_collapse`` with the twins' mean, or NaN without twins.
    chance : float
        The share of the largest class, or NaN without labels.
    n_samples : int
        The number of rows that were used.
    n_twins : int
        The number of untrained twins.
    cautions : tuple of Caution
        The warnings that were issued.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import describe_layers
    >>> angle = np.random.default_rng(0).uniform(0, 2 * np.pi, 2000)
    >>> table = describe_layers(np.column_stack([np.cos(angle), np.sin(angle)])).table
    >>> table["effective_rank"].round(), table["intrinsic_dimension"].round()
    (array([2.]), array([1.]))
    """

    table: dict[str, Array]
    chance: float
    n_samples: int
    n_twins: int
    cautions: tuple[Caution, ...]

    def plot(self, ax: Any = None) -> Any:
        """Plot each figure by layer, beside its baselines; needs the plot extra.

        Parameters
        ----------
        ax : Axes, or one Axes for each figure, default=None
            Where to draw. None makes a new figure. One Axes gets ``knn_accuracy``, or
            ``effective_rank`` if there are no labels.

        Returns
        -------
        Axes or ndarray of Axes
            The Axes drawn on.
        """
        names = [name for name in TITLES if name in self.table]
        if ax is not None and np.size(ax) == 1:
            names = ["knn_accuracy"] if "knn_accuracy" in names else names[:1]
        return plot_curves([own for own in self._curves() if own.value in names], ax)

    def _curves(self) -> list[Curve]:
        """Return each figure, beside those of its baselines that were measured."""
        curves = []
        for name, title in TITLES.items():
            keys = {
                "shuffled": f"shuffled_{name}",
                "untrained": f"random_{name}",
                "untrained, shuffled": f"random_shuffled_{name}",
            }
            beside = {
                k: self.table[v] for k, v in keys.items() if has_values(self.table, v)
            }
            if name in self.table:
                curves.append(Curve("", title, self.table, name, beside))
        return curves

    def _headers(self, table: Columns) -> dict[str, str]:
        return {"layer": "layer", **TITLES}

    def _tables(self) -> list[Table]:
        tables = []
        for curve in self._curves():
            columns = {
                "layer": self.table["layer"],
                "this network": self.table[curve.value],
            }
            columns |= curve.beside
            tables.append(
                Table.of(curve.label, columns, {name: name for name in columns})
            )
        return tables

    def _notes(self) -> list[str]:
        note = (
            f"The figures are for {self.n_samples:,} rows, and depend on that number."
        )
        if not np.isnan(self.chance):
            note += f" The largest class has a share of {number(self.chance)}."
        return [note]
