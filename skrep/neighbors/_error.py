"""Leave-one-out neighbour error."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._core._progress import counting
from .._core._sparse import SparseRows
from .._core._types import Array, Rows
from .._core.search._index import NeighborIndex, Neighbors, index_memory
from .._core.search._neighbor_scores import chance_errors, neighbor_errors
from .._core.search._sparse_index import SparseIndex, sparse_index_memory
from .._inputs._arrays import IN_MEMORY, check_matrix, check_row_order
from .._inputs._doubts import refuse_doubtful_labels
from .._inputs._labels import check_groups
from .._inputs._options import check_flag, check_int, check_option
from .._inputs._targets import Target, check_targets, named_columns
from .._results._report import ChanceByRow
from ..exceptions import Caution, warn_of

# One column that holds most of the distance is suspect among at least this many.
MANY_COLUMNS = 8


@dataclass(frozen=True, repr=False, eq=False)
class NNErrorResult(ChanceByRow):
    """How far the targets of neighbours are from the truth, and how far by chance.

    Attributes
    ----------
    error : ndarray of shape (n_targets,)
        The mean of ``|y − neighbour's y|``, or for classes the rate of mismatches.
    chance_error : ndarray of shape (n_targets,)
        Its exact expectation for a neighbour drawn at random.
    targets : list of str
        The names of the targets.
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
    cautions: tuple[Caution, ...] = field(default=(), kw_only=True)

    @property
    def table(self) -> dict[str, Array]:
        """The columns ``target``, ``error`` and ``chance``."""
        targets = np.array(self.targets)
        return {"target": targets, "error": self.error, "chance": self.chance_error}


def build_index(
    X: Rows, metric: str, standardize: bool, columns: Sequence[Any] | None = None
) -> NeighborIndex:
    """Index checked rows, with a warning if one column decides the distances."""
    cosine = check_option(metric, "metric", ("euclidean", "cosine")) == "cosine"
    standardize = check_flag(standardize, "standardize")
    kind: Any = SparseIndex if isinstance(X, SparseRows) else NeighborIndex
    index = kind(X, cosine=cosine, standardize=standardize)
    warn_of(dominant_column(index, columns), stacklevel=3)
    return index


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
    metric: str = "euclidean",
    standardize: bool = False,
    verbose: bool = False,
) -> NNErrorResult:
    """Return how far each row's target is from those of its nearest other rows.

    The search is exact. A row is left out by its index, so its copy is its neighbour,
    and rows that tie for the last place share it equally.

    Parameters
    ----------
    X : array-like of shape (n_samples, ...)
        The representation.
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
    metric : {"euclidean", "cosine"}, default="euclidean"
        The distance.
    standardize : bool, default=False
        Whether to centre the columns and scale them to unit variance first.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Returns
    -------
    NNErrorResult
        The error and its chance level for each target.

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
    check_row_order(X=X, y=y, groups=groups)
    columns = getattr(X, "columns", None)
    X = check_matrix(
        X, "X", cost=index_memory, keeps=IN_MEMORY, sparse_cost=sparse_index_memory
    )
    targets = check_targets(
        y, len(X), task=task, must_vary=len(named_columns(y)) == 1, allows_columns=True
    )
    if task is None:
        refuse_doubtful_labels(y, targets)
    groups = check_groups(groups, len(X))
    index = build_index(X, metric, standardize, columns)
    result = leave_one_out(index, X, targets, n_neighbors, groups, verbose=verbose)
    return replace(result, cautions=tuple(dominant_column(index, columns)))
