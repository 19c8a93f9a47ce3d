"""Probe score by number of principal components."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from .._display._probe_plots import plot_pca_curve
from .._display._progress import progress
from .._display._results import METRIC_NAMES, Table, TableResult, number, to_frame
from .._inputs._arrays import check_matrix
from .._inputs._options import check_int, check_rng
from .._inputs._targets import check_targets
from .._math._columns import TargetColumns
from .._math._cpu._blas import matmul
from .._math._moments import moments_of_sets
from .._math._pca import (
    Axes,
    axes_of_moments,
    principal_axes,
    rotate_moments,
    truncate_moments,
)
from .._math._ridge import PAIRS, fit_moments, is_wide, ridge_memory, sets_to_read
from .._math._rows import map_rows
from .._math._types import Array, Rows, Seed
from ._study import Study, plan_study


@dataclass(frozen=True, repr=False, eq=False)
class PCACurve(TableResult):
    """The result of `pca_probe_curve`. It prints as a table, in a notebook too.

    Attributes
    ----------
    n_components : ndarray of shape (n_points,)
        The numbers of components, ascending.
    explained_variance : ndarray of shape (n_points,)
        Their share of the training rows' variance, averaged over folds.
    scores : ndarray of shape (n_points,), or (n_points, n_targets) for several
        The held-out score, averaged over folds.
    chance : ndarray of shape (n_targets,)
        0 for R², and the training majority's accuracy for classes.
    targets : list of str
        The names of the targets.
    metrics : list of str
        "r2" or "accuracy", for each target.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skrep import pca_probe_curve
    >>> curve = pca_probe_curve(*load_iris(return_X_y=True), random_state=0)
    >>> curve.n_components, curve.explained_variance.round(2)
    (array([1, 2, 4]), array([0.92, 0.98, 1.  ]))
    """

    n_components: Array
    explained_variance: Array
    scores: Array
    chance: Array
    targets: list[str]
    metrics: list[str]

    @property
    def _columns(self) -> Array:
        return self.scores.reshape(len(self.n_components), -1)

    @property
    def _labels(self) -> list[str]:
        pairs = zip(self.targets, self.metrics, strict=True)
        return [f"{target} ({METRIC_NAMES[metric]})" for target, metric in pairs]

    def to_frame(self) -> Any:
        """Return a DataFrame with a row for each point and target; needs pandas.

        Returns
        -------
        DataFrame
            With ``n_components``, ``explained_variance``, ``target``, ``metric``,
            ``score`` and ``chance``.
        """
        point, target = np.indices(self._columns.shape).reshape(2, -1)
        return to_frame(
            {
                "n_components": self.n_components[point],
                "explained_variance": self.explained_variance[point],
                "target": np.array(self.targets)[target],
                "metric": np.array(self.metrics)[target],
                "score": self.scores.ravel(),
                "chance": self.chance[target],
            }
        )

    def plot(self, ax: Any = None) -> Any:
        """Plot the scores and the explained variance; needs the plot extra.

        Parameters
        ----------
        ax : Axes, default=None
            Where to draw. None makes a new figure.

        Returns
        -------
        Axes
            The Axes drawn on.
        """
        x, variance = self.n_components, self.explained_variance
        return plot_pca_curve(x, variance, self._columns, self.chance, self._labels, ax)

    def _tables(self) -> list[Table]:
        lines = zip(
            self.n_components, self.explained_variance, self._columns, strict=True
        )
        rows = [[str(k), number(share), *map(number, s)] for k, share, s in lines]
        rows.append(["chance", "", *map(number, self.chance)])
        header = ["components", "variance", *self._labels]
        return [Table("Probes on the leading principal components", header, rows, ())]


def pca_probe_curve(
    X: Any,
    y: Any,
    *,
    n_components: Any = None,
    probe: Any = None,
    cv: Any = 5,
    groups: Any = None,
    random_state: Seed = None,
    verbose: bool = False,
) -> PCACurve:
    """Find how many principal components a target needs.

    PCA is centred, unscaled and fitted inside each training fold.

    Parameters
    ----------
    X : array-like of shape (n_samples, ...)
        The representation.
    y : array-like of shape (n_samples,) or (n_samples, n_targets), mapping or DataFrame
        The targets, as in `probe_layers`.
    n_components : int or sequence of int, default=None
        The numbers of components to try. An int stands for itself and the powers of 2
        below it; None is the most that the columns and the training rows allow.
    probe : regressor or classifier, default=None
        None is the CV ridge probe that suits each target.
    cv : int, splitter or iterable of splits, default=5
        As in `probe_layers`.
    groups : array-like of shape (n_samples,), default=None
        Rows that stay together in the folds.
    random_state : int, Generator or RandomState, default=None
        The source of the folds.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Returns
    -------
    PCACurve
        The explained variance and the scores for each number of components.

    Examples
    --------
    The direction that holds the target may be the one with the least variance:

    >>> import numpy as np
    >>> from skrep import pca_probe_curve
    >>> X = np.random.default_rng(0).normal(size=(500, 3)) * [10, 10, 1]
    >>> pca_probe_curve(X, X[:, 2], random_state=0).scores > 0.1
    array([False, False,  True])
    """
    study = plan_study(
        check_targets(y), probe=probe, cv=cv, groups=groups, rng=check_rng(random_state)
    )

    def cost(n: int, d: int) -> float:
        held = 8.0 * min(n, d) * d * (12 if study.is_nested else 2)
        return (
            ridge_memory(n, d, study.Y.shape[1])
            + held
            + 32.0 * n * min(n, d) * (not study.is_ridge)
        )

    X = check_matrix(X, "X", n_rows=study.n_rows, cost=cost)
    fewest = min((train for train, _ in study.splits), key=len)
    ks = _check_components(n_components, min(X.shape[1], len(fewest)))
    run = _from_moments if study.is_ridge and not is_wide(X, fewest) else _from_rows
    variance, scores = [], []
    for axes, fold_scores in progress(
        run(study, X, ks), verbose, "Folds", len(study.splits)
    ):
        if not axes.total:
            raise ValueError("X has no variance in a training fold, so no components.")
        variance.append(np.minimum(axes.squares.cumsum()[ks - 1] / axes.total, 1))
        scores.append(fold_scores)
    means = np.mean(scores, axis=0)
    return PCACurve(
        ks,
        np.mean(variance, axis=0),
        means[:, 0] if len(study.targets) == 1 else means,
        study.chance(),
        [target.name for target in study.targets],
        [target.metric for target in study.targets],
    )


def _check_components(n_components: Any, most: int) -> Array:
    if n_components is None or isinstance(n_components, Integral):
        top = most if n_components is None else check_int(n_components, "n_components")
        n_components = [*(2**power for power in range(top.bit_length())), top]
    ks = np.unique([check_int(k, "n_components") for k in np.ravel(n_components)])
    if not len(ks) or ks[-1] > most:
        raise ValueError(
            f"n_components must list numbers up to {most}, the lesser of the columns "
            f"and the training rows; got {ks.tolist()}."
        )
    return ks


def _from_rows(study: Study, X: Rows, ks: Array) -> Iterator[tuple[Axes, Array]]:
    """Yield each fold's axes and scores, for any probe."""
    for split in study.splits:
        axes = principal_axes(X, ks[-1], split[0])
        Z, fold = map_rows(axes.project, X, ks[-1]), replace(study, splits=[split])
        yield axes, np.array([fold.score(Z[:, :k]).task for k in ks])


def _from_moments(study: Study, X: Rows, ks: Array) -> Iterator[tuple[Axes, Array]]:
    """Yield the same for a ridge probe, without ever projecting the rows."""
    Y, penalty = study.Y, study.probe._penalty()
    repeated = TargetColumns(Y.parts * len(ks), Y.n_classes * len(ks))
    trains = [train for train, _ in study.splits]
    shared = moments_of_sets([X, Y], PAIRS, trains, dtype=float)
    for train, test in study.splits:
        if study.is_nested:
            sets = sets_to_read(train, study.inner_splits(train))
            moments = list(moments_of_sets([X, Y], PAIRS, sets, dtype=float))
        else:
            moments = [next(shared)]
        axes = axes_of_moments(moments[0], 0, ks[-1])
        moments = [rotate_moments(part, axes) for part in moments]
        fits = [
            fit_moments((truncate_moments(m, k) for m in moments), Y, penalty)
            for k in ks
        ]
        coef = np.hstack(
            [matmul(axes.directions[:, : len(f.coef)], f.coef) for f in fits]
        )
        joined = replace(
            fits[0],
            coef=coef,
            intercept=np.hstack([f.intercept for f in fits]) - axes.mean @ coef,
            at_edge=np.hstack([f.at_edge for f in fits]),
            moments=None,
        )
        fold = replace(study, Y=repeated, splits=[(train, test)])
        yield axes, fold.score_fits(X, [joined]).task.reshape(len(ks), -1)
