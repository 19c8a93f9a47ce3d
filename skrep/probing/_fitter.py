"""What a fitter does, and the fitter for any scikit-learn estimator."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike
from sklearn import config_context
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import get_routing_for_object

from .._core._memory import float64_bytes
from .._core._progress import inner_progress
from .._core._quiet import without_repeats
from .._core._sequences import Sequences
from .._core._sparse import SparseRows
from .._core._statistics import LayerStatistics
from .._core._types import Array
from .._inputs._arrays import Kinds
from .._inputs._targets import Target
from .._study._predictions import Fitter, FoldModel, Outputs, Request
from .._study.design._plan import Plan
from .._study.metrics._outputs import (
    OutputKind,
    labels_for_estimators,
    offered_outputs,
    outputs_of,
)
from ..exceptions import Caution


class ProbeFitter(Fitter, Protocol):
    """One way to fit probes."""

    # The kinds of rows that it works on as they are.
    keeps: Kinds

    def memory(self, plan: Plan, n_rows: int, width: int) -> float:
        """Estimate the bytes that `fit` takes for a layer of this shape."""

    def with_given(self, n_given: int, width: int) -> "ProbeFitter":
        """Return the fitter for a layer whose last columns need their own penalty."""

    def fit_clones(
        self, X: ArrayLike, ys: list[Array], weights: Array | None, groups: Array | None
    ) -> list[Any]:
        """Return a clone of the probe for each of several targets, fitted to all X."""

    def fit_rows(
        self,
        probe: Any,
        layer: LayerStatistics,
        target: Target,
        rows: Array,
        groups: Array | None,
    ) -> Any:
        """Return a clone of `probe` that is fitted to some rows of a layer."""


class EstimatorModel:
    """Any estimator, fitted to one column of a task's answers."""

    cautions: Collection[Caution] = ()

    def __init__(self, probe: Any, target: Target, column: int) -> None:
        self.probe = probe
        self.target = target
        self.column = column

    def predict(self, block: Array, requests: Sequence[Request]) -> Outputs:
        """Return the outputs that are asked of this column."""
        classes = labels_for_estimators(self.target.classes)
        outputs = {}
        for request in requests:
            if (request.target, request.column) == (self.target.name, self.column):
                found = outputs_of(
                    self.probe, _copy_for_probe(block), request.kind, classes
                )
                is_flat = request.kind == "predictions" and self.target.values.ndim == 1
                outputs[request] = found.ravel() if is_flat else found
        return outputs


class EstimatorFitter:
    """Fit a clone of any scikit-learn estimator to each target and control."""

    def __init__(self, probe: Any, seed: int) -> None:
        self.keeps: Kinds = (SparseRows,) if get_tags(probe).input_tags.sparse else ()
        self.probe = probe
        self.seed = seed
        self._warnings_seen: set[str] = set()  # since every fit would repeat them
        self.offers: Collection[OutputKind] = offered_outputs(probe)

    def memory(self, plan: Plan, n_rows: int, width: int) -> float:
        """Estimate the bytes that `fit` takes for a layer of this shape."""
        n_copies = 2  # a fold's rows, and the probe's own copy
        return float64_bytes(n_rows * width, n_copies)

    def with_given(self, n_given: int, width: int) -> "EstimatorFitter":
        """Return this fitter, since another library's penalty is its own affair."""
        return self

    def fit(
        self, plan: Plan, layer: LayerStatistics, trains: Mapping[int, Array]
    ) -> Iterator[Mapping[int, FoldModel]]:
        """Yield one model at a time, since each may keep a copy of its rows."""
        fits = [
            (fold, task, column)
            for fold in trains
            for task in plan.tasks
            for column in range(task.answers.shape[1])
        ]
        for fold, task, column in inner_progress(fits, "Fits"):
            target = replace(task.target, values=task.answers[:, column])
            probe = self.fit_rows(self.probe, layer, target, trains[fold], plan.groups)
            yield {fold: EstimatorModel(probe, target, column)}

    def fit_clones(
        self, X: ArrayLike, ys: list[Array], weights: Array | None, groups: Array | None
    ) -> list[Any]:
        """Return a clone of the probe for each of several targets, fitted to all X."""
        X = widen(X)
        return [
            _fit(seeded_clone(self.probe, self.seed), X, y, weights, groups) for y in ys
        ]

    def fit_rows(
        self,
        probe: Any,
        layer: LayerStatistics,
        target: Target,
        rows: Array,
        groups: Array | None,
    ) -> Any:
        """Return a clone of `probe` that is fitted to some rows of a layer."""
        classes = labels_for_estimators(target.classes)
        y = target.values[rows] if classes is None else classes[target.values[rows]]
        X = layer.X[rows]
        X = (
            _copy_for_probe(X)
            if isinstance(X, Sequences | SparseRows)
            else widen(np.asarray(X))
        )
        training_groups = None if groups is None else groups[rows]
        try:
            with without_repeats(self._warnings_seen):
                probe = seeded_clone(probe, self.seed)
                return _fit(probe, X, y, None, training_groups)
        except ValueError as error:
            # The tag cannot refuse beforehand, since a search does not pass it on.
            if y.ndim > 1 and not get_tags(probe).target_tags.multi_output:
                error.add_note(
                    f"Target {target.name!r} is fitted as {y.shape[1]} columns. If the "
                    "probe takes only one, wrap it in MultiOutputRegressor."
                )
            raise


def _copy_for_probe(block: Array | Sequences | SparseRows) -> Any:
    """Return rows that a probe may overwrite, or else a list of sequences."""
    if isinstance(block, SparseRows):
        return block.matrix.copy()
    return block.items if isinstance(block, Sequences) else block.copy()


def check_probe(probe: Any) -> Any:
    """Return `probe` if it is a regressor or a classifier."""
    is_estimator = hasattr(probe, "__sklearn_tags__") and not isinstance(probe, type)
    if not (is_estimator and (is_regressor(probe) or is_classifier(probe))):
        raise TypeError(
            f"probe must be a scikit-learn regressor or classifier, got {probe!r}."
        )
    return probe


def seeded_clone(probe: Any, seed: int) -> Any:
    """Clone `probe`, giving `seed` to every ``random_state`` that was left unset."""
    unset = [
        name
        for name, value in probe.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    ]
    return clone(probe).set_params(**dict.fromkeys(unset, seed))


def widen(X: Any) -> Any:
    """Turn float16, whose sums overflow, into float32 for other estimators."""
    is_half = isinstance(X, np.ndarray) and X.dtype == np.float16
    return X.astype(np.float32) if is_half else X


def _fit(
    probe: Any, X: Any, y: Array, weights: Array | None, groups: Array | None
) -> Any:
    """Fit `probe`, with `groups` if it or a part of it asks for them."""
    params = {} if weights is None else {"sample_weight": weights}
    if groups is None or not _asks_for_groups(probe):
        probe.fit(X, y, **params)
    else:
        with config_context(enable_metadata_routing=True):
            probe.fit(X, y, groups=groups, **params)
    return probe


def _asks_for_groups(probe: Any) -> bool:
    try:
        return bool(get_routing_for_object(probe).consumes("fit", ["groups"]))
    except NotImplementedError:  # how AdaBoost says that it routes nothing
        return False
