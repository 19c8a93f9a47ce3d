"""Leave-one-out neighbour error."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._core._progress import counting
from .._core._sparse import SparseRows
from .._core._types import Array, Rows
from .._core.search._index import NeighborIndex, Neighbors, index_memory
from .._core.search._neighbor_scores import chance_errors, neighbor_errors
from .._core.search._sparse_index import SparseIndex, sparse_index_memory
from .._inputs._arrays import IN_MEMORY, RowOrder, check_matrix
from .._inputs._doubts import refuse_doubtful_labels
from .._inputs._labels import check_groups
from .._inputs._layers import has_named_layers, name_layers
from .._inputs._options import check_flag, check_int
from .._inputs._targets import Target, check_targets, named_columns
from .._results._report import ChanceByRow
from ..exceptions import Caution, prefixed, warn_of
from ._metric_index import MetricIndex

# One column that holds most of the distance is suspect among at least this many.
MANY_COLUMNS = 8


@dataclass(frozen=True, repr=False, eq=False)
class NNErrorResult(ChanceByRow):
    """How far the targets of neighbours are from the truth, and how far by chance.

    Attributes
    ----------
    error : ndarray of shape (n_targets,) or (n_layers, n_targets)
        The mean of ``|y − neighbour's y|``, or for classes the rate of mismatches.
    chance_error : ndarray of shape (n_targets,)
        Its exact expectation for a neighbour drawn at random.
    targets : list of str
        The names of the targets.
    layers : list of str or None
        The names of the layers, if `nn_error` got a mapping.
    cautions : tuple of Caution
        The warnings that were issued.

    Examples
    --------
    >>> from skrep import nn_error
    >>> nn_error([0, 1, 10, 11], ["a", "a", "b", "b"])
    NNErrorResult
    target  error  chance
    y       0.000   0.667
    """

    error: Array
    chance_error: Array
    targets: list[str]
    layers: list[str] | None = field(default=None, kw_only=True)
    cautions: tuple[Caution, ...] = field(default=(), kw_only=True)

    @property
    def table(self) -> dict[str, Array]:
        """The columns ``target``, ``error`` and ``chance``, after any ``layer``."""
        n_layers = len(self.layers or [None])
        table = {
            "target": np.tile(self.targets, n_layers),
            "error": self.error.ravel(),
            "chance": np.tile(self.chance_error, n_layers),
        }
        if self.layers is None:
            return table
        return {"layer": np.repeat(self.layers, len(self.targets)), **table}


def build_index(
    X: Rows, metric: Any, standardize: bool, columns: Sequence[Any] | None = None
) -> NeighborIndex:
    """Index checked rows, with a warning if one column decides the distances."""
    index = index_of(X, metric, standardize)
    warn_of(dominant_column(index, columns), stacklevel=3)
    return index


def index_of(X: Rows, metric: Any, standardize: bool) -> NeighborIndex:
    """Return the kind of index that suits some checked rows and a metric."""
    standardize = check_flag(standardize, "standardize")
    kind: Any = SparseIndex if isinstance(X, SparseRows) else NeighborIndex
    if metric == "precomputed":
        raise ValueError("metric='precomputed' is not taken; pass the rows themselves.")
    if metric in ("euclidean", "cosine"):
        return kind(X, cosine=metric == "cosine", standardize=standardize)
    return MetricIndex(X, metric, standardize=standardize)


def dominant_column(
    index: NeighborIndex, columns: Sequence[Any] | None = None
) -> Iterator[Caution]:
    """Yield a caution if one column among many holds most of the distance."""
    shares = index.distance_shares
    top = int(index.distance_shares.argmax())
    if np.count_nonzero(shares) < MANY_COLUMNS or shares[top] <= 0.5:
        return
    yield (
        Caution(
            "dominant_column",
            f"Column {top if columns is None else columns[top]!r} holds "
            f"{shares[top]:.1%} of the squared distance between rows, so neighbours "
            "mostly match on it alone. Drop it or standardise the columns.",
        )
    )


def leave_one_out(
    index: NeighborIndex,
    X: Array,
    targets: Sequence[Target],
    n_neighbors: int,
    groups: Array | None = None,
    weights: Array | None = None,
    verbose: bool = False,
) -> NNErrorResult:
    """Return the errors of the indexed rows X against rows of other groups."""
    k = check_int(n_neighbors, "n_neighbors")
    groups = np.arange(len(X)) if groups is None else groups
    if k > (others := len(X) - np.bincount(groups).max()):
        raise ValueError(
            f"n_neighbors={k}, but a row has only {others} rows outside its own group "
            f"(n_samples={len(X)})."
        )
    y = [compared_values(target) for target in targets]
    tasks = [target.task for target in targets]
    found = _counting_rows(index.search(X, k, groups), len(X), verbose)
    return NNErrorResult(
        np.average(neighbor_errors(index, found, y, y, tasks, groups), 0, weights),
        np.average(chance_errors(y, y, tasks, groups), 0, weights),
        [target.name for target in targets],
    )


def compared_values(target: Target) -> Array:
    """Return a target's values or codes, and for an angle its radians."""
    return target.as_given if target.is_angle else target.values


def _counting_rows(
    blocks: Iterable[Neighbors], n_rows: int, verbose: bool
) -> Iterator[Neighbors]:
    with counting(verbose, "Searching", n_rows) as advance:
        for found in blocks:
            yield found
            advance(found.block.stop - found.block.start)


def nn_error(
    X: Any,
    y: Any,
    *,
    groups: Any = None,
    n_neighbors: int = 1,
    task: str | Mapping[Any, str] | None = None,
    metric: str | Callable[..., float] = "euclidean",
    standardize: bool = False,
    verbose: bool = False,
) -> NNErrorResult:
    """Return how far each row's target is from those of its nearest other rows.

    The search is exact. A row is left out by its index, so its copy is its neighbour,
    and rows that tie for the last place share it equally.

    Parameters
    ----------
    X : array-like of shape (n_samples, ...), or mapping of str to such
        The representation, or several layers.
    y : array-like of shape (n_samples,) or (n_samples, n_targets), mapping or DataFrame
        The targets. In a mapping, floats of shape (n_samples, k) are one target, whose
        error is the Euclidean distance.
    groups : array-like of shape (n_samples,), default=None
        No row gets a neighbour from its own group, by chance either.
    n_neighbors : int, default=1
        The number of neighbours whose errors are averaged.
    task : {"regression", "classification", "angle"} or mapping, default=None
        None takes floats for quantities, and all else for classes. The error of an
        angle is in radians, the shorter way round.
    metric : str or callable, default="euclidean"
        The distance. Any but "euclidean" and "cosine" is handed to scikit-learn's
        ``pairwise_distances``, on dense rows. "jaccard" suits fingerprints.
    standardize : bool, default=False
        Whether to centre the columns and scale them to unit variance first.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Returns
    -------
    NNErrorResult
        The error and its chance level for each target, and each layer.

    See Also
    --------
    NNErrorScorer : The same for held-out rows, as an estimator or a scorer.
    describe_layers : The accuracy of a vote among neighbours, for all layers.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skrep import nn_error
    >>> result = nn_error(*load_digits(return_X_y=True))
    >>> result.error.round(2), result.chance_error.round(2)
    (array([0.01]), array([0.9]))
    """
    row_order = RowOrder(y=y, groups=groups)
    of_targets = named_columns(y)
    n_targets = len(of_targets)

    def measure(data: Any, name: str) -> NNErrorResult:
        row_order.check(data, name)
        columns = getattr(data, "columns", None)
        rows = check_matrix(
            data,
            name,
            n_rows=None if name == "X" else len(next(iter(of_targets.values()))),
            cost=index_memory,
            keeps=IN_MEMORY,
            sparse_cost=sparse_index_memory,
        )
        targets = check_targets(
            y, len(rows), task=task, must_vary=n_targets == 1, allows_columns=True
        )
        if task is None:
            refuse_doubtful_labels(y, targets)
        codes = check_groups(groups, len(rows))
        index = index_of(rows, metric, standardize)
        found = leave_one_out(index, rows, targets, n_neighbors, codes, verbose=verbose)
        return replace(found, cautions=tuple(dominant_column(index, columns)))

    if not has_named_layers(X):
        result = measure(X, "X")
    else:
        layers = name_layers(X, "X")
        result = _joined({n: measure(layers[n], f"Layer {n!r}") for n in layers})
    warn_of(result.cautions)
    return result


def _joined(by_layer: Mapping[str, NNErrorResult]) -> NNErrorResult:
    """Return one result with a row for each layer."""
    first = next(iter(by_layer.values()))
    return NNErrorResult(
        np.array([result.error for result in by_layer.values()]),
        first.chance_error,
        first.targets,
        layers=list(by_layer),
        cautions=tuple(
            prefixed(f"In layer “{name}”:", caution)
            for name, result in by_layer.items()
            for caution in result.cautions
        ),
    )
