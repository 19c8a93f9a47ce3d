"""What a 2-D picture of a layer kept, lost and invented."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr
from sklearn.cluster import HDBSCAN, KMeans

from .._core._moments import centred_copy
from .._core._rows import subsample
from .._core._types import Array, Seed
from .._core.search._dimension import two_neighbor_dimension
from .._core.search._index import NeighborIndex, index_memory
from .._core.search._neighbor_scores import Neighborhoods, shared_neighbors
from .._inputs._arrays import check_enough_rows, check_matrix
from .._inputs._doubts import refuse_doubtful_labels
from .._inputs._labels import check_groups, groups_of
from .._inputs._options import check_int, check_rng, draw_seed
from .._inputs._targets import Target, check_targets
from .._results._report import ChanceByRow
from .._results._tables import Table
from ._error import build_index, leave_one_out

# Distances are compared among this many rows, which make half a million pairs.
DISTANCE_ROWS = 1000


@dataclass(frozen=True, repr=False, eq=False)
class ProjectionCheck(ChanceByRow):
    """The result of `check_projection`. It prints as a table with its findings.

    Attributes
    ----------
    neighbors_kept : float
        The mean share of a row's full-space neighbours that the picture keeps.
    neighbors_chance : float
        That share for a random picture.
    distance_correlation : float
        The Spearman correlation of the distances in the two spaces.
    n_clusters : int
        The number of clusters that HDBSCAN sees in the picture; 1 for none.
    cluster_leak : float
        The share of full-space neighbours that lie in another of those clusters.
    cluster_leak_chance : float
        That share for as many k-means pieces of one Gaussian like the data.
    clusters_exist : bool or None
        Whether the leak is under 0.3 of that; None if the picture has no clusters.
    targets : list of str
        The names of the targets.
    full_error : ndarray of shape (n_targets,)
        Each target's nearest-neighbour error in the full space.
    picture_error : ndarray of shape (n_targets,)
        The same in the picture.
    chance_error : ndarray of shape (n_targets,)
        The same for a random neighbour.
    hidden : list of str
        The targets whose full-space error is under three quarters of chance, and for
        which the picture loses over half of that lead.
    n_samples : int
        The number of rows that were used.

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> from skrep import check_projection
    >>> X, y = make_blobs(300, n_features=10, random_state=0)
    >>> check = check_projection(X, X[:, :2], y, random_state=0)
    >>> check.n_clusters, check.clusters_exist, check.hidden
    (3, True, [])
    """

    neighbors_kept: float
    neighbors_chance: float
    distance_correlation: float
    n_clusters: int
    cluster_leak: float
    cluster_leak_chance: float
    clusters_exist: bool | None
    targets: list[str]
    full_error: Array
    picture_error: Array
    chance_error: Array
    hidden: list[str]
    n_samples: int

    cautions = ()

    @property
    def table(self) -> dict[str, Array]:
        """A row for each ``measure``: ``picture``, ``full space`` and ``chance``."""
        errors = [f"neighbour error of {target}" for target in self.targets]
        columns = {
            "measure": [
                "neighbours kept",
                "distance correlation",
                "cluster leak",
                *errors,
            ],
            "picture": [
                self.neighbors_kept,
                self.distance_correlation,
                self.cluster_leak,
                *self.picture_error,
            ],
            "full space": [1, 1, np.nan, *self.full_error],
            "chance": [
                self.neighbors_chance,
                0,
                self.cluster_leak_chance,
                *self.chance_error,
            ],
        }
        return {name: np.array(column) for name, column in columns.items()}

    def _tables(self) -> list[Table]:
        title = f"A picture of {self.n_samples:,} rows"
        return [Table.of(title, self.table, self._headers(self.table))]

    def _notes(self) -> list[str]:
        clusters = f"The picture's {self.n_clusters} clusters"
        verdict = {
            None: "The picture shows no clusters.",
            True: f"{clusters} exist in the full space.",
            False: f"{clusters} do not exist in the full space: they are not much "
            "better separated there than pieces of a single cloud.",
        }[self.clusters_exist]
        hidden = [
            f"The picture hides {name}, which neighbours in the full space share."
            for name in self.hidden
        ]
        return [verdict, *hidden]


def check_projection(
    X: Any,
    X_2d: Any,
    y: Any = None,
    *,
    groups: Any = None,
    n_neighbors: int = 10,
    max_samples: int = 5000,
    random_state: Seed = None,
) -> ProjectionCheck:
    """Find what a PCA, t-SNE or UMAP picture kept, lost and invented.

    Parameters
    ----------
    X : array-like of shape (n_samples, ...)
        The full representation, compared by Euclidean distance.
    X_2d : array-like of shape (n_samples, 2)
        The picture's coordinates. Other widths work too.
    y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
        The targets, as in `nn_error`.
    groups : array-like of shape (n_samples,), default=None
        For the targets' errors, no row gets a neighbour from its own group.
    n_neighbors : int, default=10
        The size of the neighbourhoods. The targets' errors use the nearest row alone.
    max_samples : int, default=5000
        With more rows than this, a random subset of this size is checked.
    random_state : int, Generator or RandomState, default=None
        The source of the subset, and of the cloud that clusters are compared with.

    Returns
    -------
    ProjectionCheck
        The measures, their chance levels, and the findings.

    See Also
    --------
    nn_error : The neighbour error in the full space alone.

    Examples
    --------
    >>> from sklearn.decomposition import PCA
    >>> from skrep import RandomReLUFeatures, check_projection
    >>> from skrep.datasets import make_damped_oscillations
    >>> X, y = make_damped_oscillations(1000, random_state=0)
    >>> H = RandomReLUFeatures(random_state=1).fit_transform(X)
    >>> picture = PCA(2).fit_transform(H)
    >>> check_projection(H, picture, {"omega": y[:, 0]}, random_state=0).hidden
    ['omega']
    """
    k = check_int(n_neighbors, "n_neighbors")
    rng = check_rng(random_state)
    most = check_int(max_samples, "max_samples", k + 5)
    X = check_matrix(X, "X", cost=lambda n, d: 2 * index_memory(min(n, most), d))
    picture = check_matrix(X_2d, "X_2d", n_rows=len(X))
    check_enough_rows(len(X), k + 5)
    rows = subsample(len(X), most, rng)
    groups = check_groups(groups, len(X))
    targets = [] if y is None else check_targets(y, len(X))
    if y is not None:
        refuse_doubtful_labels(y, targets)
    targets = [target.take(rows) for target in targets]
    X, picture = spaces = X[rows], picture[rows]
    indexes = index_spaces(X, picture)
    errors = picture_errors(indexes, spaces, targets, groups_of(groups, rows))

    few = subsample(len(X), DISTANCE_ROWS, rng)
    distances = [pdist(centred_copy(Z[few])) for Z in spaces]
    count, leak, chance_leak = judge_clusters(X, picture, k, rng)
    before, after = (Neighborhoods.of(index, k) for index in indexes)
    return ProjectionCheck(
        neighbors_kept=shared_neighbors(before, after, k)[0],
        neighbors_chance=k / (len(X) - 1),
        distance_correlation=float(spearmanr(*distances).statistic),
        n_clusters=count,
        cluster_leak=leak,
        cluster_leak_chance=chance_leak,
        clusters_exist=leak < 0.3 * chance_leak if count > 1 else None,
        targets=[target.name for target in targets],
        full_error=errors.full,
        picture_error=errors.shown,
        chance_error=errors.chance,
        hidden=[target.name for target in compress(targets, errors.is_hidden)],
        n_samples=len(X),
    )


def index_spaces(X: Array, picture: Array) -> tuple[Any, Any]:
    """Return the indexes of a layer and of its picture."""
    indexes = build_index(X, "euclidean", False), NeighborIndex(picture)
    for name, index in zip(["X", "X_2d"], indexes, strict=True):
        if not index.distance_shares.any():
            raise ValueError(f"{name} has no variance; expected rows that differ.")
    return indexes


class PictureErrors(NamedTuple):
    """Each target's neighbour error in a layer, in its picture and by chance."""

    full: Array
    shown: Array
    chance: Array

    @property
    def is_hidden(self) -> Array:
        """Whether neighbours share a target in the layer, and not in the picture."""
        is_shared = self.full < 0.75 * self.chance
        return is_shared & (self.shown > (self.full + self.chance) / 2)


def picture_errors(
    indexes: Sequence[Any],
    spaces: Sequence[Array],
    targets: list[Target],
    groups: Array | None,
) -> PictureErrors:
    """Search a layer and its picture once each, for all targets."""
    if not targets:
        return PictureErrors(*np.zeros((3, 0)))
    full, shown = (
        leave_one_out(index, Z, targets, 1, groups)
        for index, Z in zip(indexes, spaces, strict=True)
    )
    return PictureErrors(full.error, shown.error, full.chance_error)


class Clusters(NamedTuple):
    """A picture's clusters, and how many full-space neighbours lie outside them."""

    n_clusters: int
    leak: float
    chance_leak: float


def judge_clusters(
    X: Array, picture: Array, k: int, rng: np.random.Generator
) -> Clusters:
    """Compare the picture's clusters with as many cut from a Gaussian like X.

    Any cloud can be cut into compact pieces, and k-means finds such a cut. Clusters
    exist if they hold on to their neighbours much better than those pieces do.
    """
    picture = centred_copy(picture)
    if not picture.size:
        return Clusters(1, np.nan, np.nan)
    finder = HDBSCAN(min_cluster_size=max(5, len(X) // 100), copy=True)
    labels = finder.fit_predict(picture / picture.std())
    if (count := int(labels.max()) + 1) < 2:
        return Clusters(1, np.nan, np.nan)
    # Leaving out the rows between clusters would itself make gaps.
    inside = labels >= 0
    _, nearest = NeighborIndex(picture[inside]).kneighbors(picture, 1)
    labels = labels[inside][nearest[:, 0]]
    k = min(k, np.bincount(labels).min() - 1) or 1
    dimension = two_neighbor_dimension(NeighborIndex(X), np.arange(len(X)))
    n_axes = X.shape[1] if np.isnan(dimension) else max(round(dimension), 1)
    spreads = np.linalg.svdvals(centred_copy(X))[:n_axes]
    cloud = rng.normal(size=(len(X), len(spreads))) * (spreads / spreads[0])
    pieces = KMeans(count, n_init=1, random_state=draw_seed(rng)).fit_predict(cloud)
    return Clusters(count, _leak(X, labels, k), _leak(cloud, pieces, k))


def _leak(X: Array, labels: Array, k: int) -> float:
    """Return the share of neighbours in another cluster, averaged over clusters."""
    index = NeighborIndex(X)
    members = sparse.csr_array((np.ones(len(X)), (index.point_of_row, labels)))
    shares = Neighborhoods.of(index, k).shares
    rows = np.arange(len(X))
    kept = (shares @ members)[rows, labels] - shares[rows, index.point_of_row]
    sizes = np.bincount(labels)
    by_cluster = np.bincount(labels, kept)[sizes > 0] / sizes[sizes > 0]
    return max(1 - float(by_cluster.mean()), 0)
