"""Describe the shape of every layer, beside untrained twins and shuffled labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._core._memory import check_memory
from .._core._rows import subsample
from .._core._types import Array, Seed
from .._core.search._neighbor_scores import chance_errors
from .._inputs._arrays import RowOrder, check_enough_rows, check_matrix
from .._inputs._doubts import FEW_VALUES, look_like_classes, refuse_doubtful_labels
from .._inputs._labels import check_groups, check_labels, groups_of, is_categorical
from .._inputs._layers import name_layers
from .._inputs._options import check_int, check_option, check_real, check_rng
from .._inputs._targets import Target, check_targets, require_classes
from .._results._plots import BY_LAYER, MAP, Curve, plot_curves
from .._results._report import Report
from .._results._tables import Columns, Table, columns_of, has_values, number
from .._study._sweep import Source, Sweep, network_then_twins
from .._study.design._controls import shuffled_targets
from ..exceptions import Caution, warn_of
from ._description import (
    LABEL_FREE,
    LABELLED,
    OF_A_QUANTITY,
    Describer,
    description_memory,
)

TITLES = {
    "effective_rank": "effective rank",
    "intrinsic_dimension": "intrinsic dimension",
    "coding_rate": "coding rate (bits)",
    "knn_accuracy": "k-NN accuracy",
    "knn_error": "neighbours' error",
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
        - ``knn_error``: the mean of ``|y − neighbour's y|``, as in `nn_error`.

        The last one needs a quantity, and the three before it classes. Each has a
        column such as ``shuffled_collapse`` with its mean over shuffles of y. Every
        column also has one such as ``random_collapse`` with the twins' mean, or NaN
        without twins.
    chance : float
        The share of the largest class, or the error of a neighbour that is drawn at
        random. It is NaN without y.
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
            Where to draw. None makes a new figure. One Axes gets ``knn_accuracy`` or
            ``knn_error``, or ``effective_rank`` if there is no y.

        Returns
        -------
        Axes or ndarray of Axes
            The Axes drawn on.
        """
        names = [name for name in TITLES if name in self.table]
        if ax is not None and np.size(ax) == 1:
            names = [name for name in names if name.startswith("knn_")] or names[:1]
        curves = [curve for curve in self._curves() if curve.value in names]
        return plot_curves(curves, ax, MAP if "column" in self.table else BY_LAYER)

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
        if "knn_error" in self.table:
            note += f" A neighbour drawn at random errs by {self.chance:.3g}."
        elif self.table.keys() & LABELLED:
            note += f" The largest class has a share of {number(self.chance)}."
        return [note]


def describe_layers(
    layers: Any,
    y: ArrayLike | None = None,
    *,
    random_layers: Any = None,
    groups: ArrayLike | None = None,
    figures: str | Sequence[str] | None = None,
    n_neighbors: int = 10,
    eps: float = 0.5,
    n_shuffles: int = 5,
    max_samples: int | None = 10_000,
    n_jobs: int | None = None,
    random_state: Seed = None,
    verbose: bool = False,
) -> LayerDescription:
    """Describe each layer's geometry, beside untrained twins and shuffled labels.

    The figures that use no labels need not rank layers as a task does: pure noise has
    the highest rank, dimension and coding rate of all.

    Parameters
    ----------
    layers : mapping of str to array-like of shape (n_samples, ...)
        The layers of one network, or one layer of several checkpoints or encoders.
    y : array-like of shape (n_samples,), default=None
        The class of each row, or a quantity as floats. Whole floats are classes if
        they are few, or look like codes.
    random_layers : mapping, or iterable of mappings, default=None
        The layers of one untrained twin, or of several.
    groups : array-like of shape (n_samples,), default=None
        Rows that are not independent. No row gets a neighbour from its own group. If
        each group has one class, labels are shuffled between whole groups, and
        otherwise within groups.
    figures : str or list of str, default=None
        The figures to compute, by their names in `LayerDescription`. None is all.
    n_neighbors : int, default=10
        The number of neighbours that vote, or whose errors are averaged.
    eps : float, default=0.5
        The distortion allowed, as in `coding_rate`.
    n_shuffles : int, default=5
        The number of shuffles of the labels.
    max_samples : int or None, default=10_000
        At most this many rows are used, drawn at random; None means all. Every figure
        depends on the number of rows, and the time grows with its square.
    n_jobs : int, default=None
        The number of layers to describe at once. Linear algebra uses all cores anyway.
    random_state : int, Generator or RandomState, default=None
        The source of the shuffles and of the rows.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Returns
    -------
    LayerDescription
        A row for each layer.

    See Also
    --------
    probe_layers : What a linear probe can read from each layer, with intervals.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skrep import describe_layers
    >>> X, y = load_digits(return_X_y=True)
    >>> table = describe_layers({"pixels": X}, y, random_state=0).table
    >>> table["knn_accuracy"].round(2), table["shuffled_knn_accuracy"].round(1)
    (array([0.98]), array([0.1]))
    """
    n_neighbors = check_int(n_neighbors, "n_neighbors")
    eps = check_real(eps, "eps")
    n_shuffles = check_int(n_shuffles, "n_shuffles")
    rng = check_rng(random_state)
    layers = name_layers(layers)
    first = next(iter(layers))
    n_rows = check_matrix(layers[first], f"Layer {first!r}").shape[0]
    limit = n_rows if max_samples is None else check_int(max_samples, "max_samples", 3)
    rows = subsample(n_rows, limit, rng)
    check_enough_rows(len(rows), 3)
    group_codes = groups_of(check_groups(groups, n_rows), rows)
    units = np.arange(len(rows)) if group_codes is None else group_codes
    row_order = RowOrder(y=y, groups=groups)
    values = None if y is None else _codes_or_quantity(y, n_rows, rows)
    is_quantity = values is not None and values.dtype.kind == "f"
    known: Sequence[str] = LABEL_FREE
    if values is not None:
        known = (*LABEL_FREE, *(OF_A_QUANTITY if is_quantity else LABELLED))
    asked = known if figures is None else np.atleast_1d(figures).tolist()
    figures = [check_option(name, "figures", known) for name in asked]

    labelings = []
    chance = np.nan
    if values is not None:
        n_others = len(rows) - np.bincount(units).max()
        if {"knn_accuracy", "knn_error"} & set(figures) and n_neighbors > n_others:
            raise ValueError(
                f"n_neighbors={n_neighbors}, but a row has only {n_others} rows "
                "outside its own group."
            )
        shuffles = shuffled_targets(
            values, group_codes, n_shuffles, rng, has_classes=not is_quantity
        )
        labelings = [values, *shuffles]
        if is_quantity:
            errors = chance_errors([values], [values], ["regression"], units)
            chance = float(errors.mean())
        else:
            chance = float(np.bincount(values).max() / len(values))

    def check(data: Any, source: Source) -> Array:
        row_order.check(data, source.label)
        layer = check_matrix(data, source.label, n_rows=n_rows)
        check_memory(description_memory(len(rows), layer.shape[1]), source.label)
        return layer[rows]

    sweep = Sweep(
        network_then_twins(layers, random_layers, check),
        Describer(figures, labelings, units, n_neighbors, eps),
        n_jobs=n_jobs,
        verbose=verbose,
        label="Describing",
        total=len(layers) if random_layers is None else None,
    )

    table = []
    for name in layers:
        of_layer = sweep.of_layer(name).figures
        row = layers.columns_for(name) | of_layer
        for key in of_layer:
            of_twins = [twin.figures[key] for twin in sweep.of_twins(name)]
            row[f"random_{key}"] = np.mean(of_twins) if of_twins else np.nan
        table.append(row)
    cautions = tuple(sweep.cautions())
    warn_of(cautions)
    return LayerDescription(
        columns_of(table), chance, len(rows), sweep.n_twins, cautions
    )


def _codes_or_quantity(y: ArrayLike, n_rows: int, rows: Array) -> Array:
    """Return the classes of the rows that are used, counted from 0, or their floats."""
    classes, codes = check_labels(y, "y", n_rows)
    if classes.dtype.kind == "f" and not is_categorical(y):
        are_few = len(classes) <= FEW_VALUES and not (classes % 1).any()
        if not (are_few or look_like_classes(classes[codes])):
            return check_targets(y, n_rows)[0].values[rows]
    refuse_doubtful_labels({"y": y}, [Target("y", codes, classes)])
    present, codes = np.unique(codes[rows], return_inverse=True)
    require_classes(present)
    return codes
