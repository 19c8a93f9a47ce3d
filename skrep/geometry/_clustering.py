"""Clusters that shorten the coding length, beside rows that have none."""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import combinations
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import linalg
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.validation import check_is_fitted

from .._compat import Versioned
from .._core._linalg import reciprocal
from .._core._memory import float64_bytes
from .._core._pca import axes_memory, gram_factor
from .._core._rows import map_rows, read, subsample
from .._core._types import Array, Seed
from .._inputs._arrays import check_enough_rows, check_features, unchanged_on_error
from .._inputs._options import (
    check_flag,
    check_int,
    check_option,
    check_real,
    check_rng,
)
from ..exceptions import Caution, warn_of
from ._segmentation import (
    MAX_SEARCHED_AXES,
    MAX_SEARCHED_ROWS,
    MIN_FIRST_SIZE,
    N_FIRST_CLUSTERS,
    Code,
    Spectrum,
    dimension,
    segment,
)

# A chosen floor is at least this share of the mean variance, in case there is no noise.
LEAST_FLOOR = 1e-10
# Units that rest at one value would seem free of noise in any cluster where they do. So
# the floor is also at least this share of the variance, times the share of such values.
# It is empirical, and was chosen on digits.
FLOOR_FOR_RESTING = 0.3

# A cluster must pay for its own axes. In too many none can, and in too few any bend
# pays for a cut. So the search starts from one principal axis for this many rows.
ROWS_PER_AXIS = 10
FEW_AXES = 8
# Axes whose lengths keep falling are no flat run of noise, and may all tell clusters
# apart. The search then starts from at least this many, and each further one takes more
# rows. The fall is that over their second half. These are empirical, for the motions
# and wide subspaces of examples/benchmarks/clustering.py.
MANY_AXES = 40
ROWS_PER_FURTHER_AXIS = 16
LEAST_FALL = 1.4
# Blobs differ along a few axes, and could not pay for all the others.
FEWER_AXES = (16, 8, 4, 2)
# Clusters are the same if their adjusted Rand index is over this, which allows for a
# few rows on a border.
SAME_CLUSTERS = 0.98

# Columns are far from normal if this share of values rests, or if their excess kurtosis
# is over this. Both are empirical, for single clouds of ReLU units and of t₃ units.
MAX_RESTING_SHARE = 0.2
MAX_EXCESS_KURTOSIS = 2
# Rows have heavy tails if Mardia's kurtosis is this many times that of normal ones. It
# is empirical, for a single cloud of t₃ rows.
MAX_TAIL_RATIO = 1.2
# Clusters count only if each of a few such clouds saves under this share of their bits.
# The share is empirical, and allows for the luck of so few draws.
N_CLOUDS = 3
MAX_CLOUD_SHARE = 0.6
# They always count if their means lie this many times their summed deviations apart. A
# cut through a cloud with one peak leaves at most √3.
MIN_GAP = 3


class CodingLengthClustering(ClusterMixin, Versioned, BaseEstimator):
    """Split rows only where that shortens their `coding_length`.

    It finds clusters that lie near subspaces, with their number and their dimensions.
    One cloud stays one cluster, even if it is sparse or heavy-tailed. Constant columns
    are left out, and copies of a row count once in the search.

    Parameters
    ----------
    n_clusters : int, default=None
        The number of clusters. None finds it, up to 40. If that many do not pay, their
        labels are priced evenly in the search, or the spare ones would be stray rows.
    eps : float or "auto", default="auto"
        The distortion allowed, as in `coding_length` with `n_components_` columns.
        "auto" minimises that length plus ``n·d·log₂ eps``, so that the units of X do
        not matter.
    affine : bool, default=False
        Whether each cluster has a mean of its own, which is coded too. Without, the
        subspaces pass through the origin. Use it for blobs, and for most layers.
    random_state : int, Generator or RandomState, default=None
        The source of the first clusters, and of the normal rows.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        Each row's cluster, from the largest to the smallest.
    n_clusters_ : int
        Their number.
    dimensions_ : ndarray of shape (n_clusters,)
        The axes of each before a sharp drop to noise, or else all that vary by more
        than eps allows.
    n_components_ : int
        The number of principal axes in which the rows are coded. The search starts from
        all if there are 10 to 16 rows for each, and else from 8 to 64. It takes fewer
        until clusters pay, and goes further only for clusters that lie apart or are
        counted by `n_clusters`. With a fixed `eps`, it stops at 10 rows for each axis.
    eps_ : float
        The distortion that was used.
    coding_length_ : float
        The bits that all the rows take.
    saved_bits_ : float
        How many fewer that is than for one cluster.
    chance_saved_bits_ : float
        The same for one cloud of X's mean and covariance, clustered in the same way at
        `eps_`. That cloud is normal, or as sparse or heavy-tailed as X if clusters
        touch.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had any.

    See Also
    --------
    coding_length : The same criterion, for clusters that you have.

    References
    ----------
    Ma, Derksen, Hong and Wright (2007). Segmentation of Multivariate Mixed Data via
    Lossy Data Coding and Compression. IEEE TPAMI 29(9).

    Examples
    --------
    A plane and a line, and then one cloud:

    >>> import numpy as np
    >>> from skrep import CodingLengthClustering
    >>> cloud = np.random.default_rng(0).normal(size=(300, 3))
    >>> X = cloud * np.repeat([[1, 1, 0.02], [0.02, 0.02, 1]], [200, 100], axis=0)
    >>> CodingLengthClustering(random_state=0).fit(X).dimensions_
    array([2, 1])
    >>> CodingLengthClustering(random_state=0).fit(cloud).n_clusters_
    1
    """

    def __init__(
        self,
        n_clusters: int | None = None,
        *,
        eps: float | str = "auto",
        affine: bool = False,
        random_state: Seed = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.eps = eps
        self.affine = affine
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the clusters.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted clusterer.
        """
        with unchanged_on_error(self):
            n_clusters = (
                None
                if self.n_clusters is None
                else check_int(self.n_clusters, "n_clusters")
            )
            is_auto = isinstance(self.eps, str) and check_option(
                self.eps, "eps", ("auto",)
            )
            eps = None if is_auto else check_real(self.eps, "eps")
            is_affine = check_flag(self.affine, "affine")
            rng = check_rng(self.random_state)
            X = check_features(self, X, reset=True, cost=_memory)
            check_enough_rows(len(X), 2)
            firsts, copy_of = _distinct_rows(X)
            if len(firsts) < (n_clusters or 1):
                raise ValueError(
                    f"X has {len(firsts)} distinct rows in n_samples={len(X)}, which "
                    f"is too few for {n_clusters} clusters."
                )
            X = X if len(firsts) == len(X) else X[firsts]

            rows = subsample(len(X), MAX_SEARCHED_ROWS, rng)
            sample = read(X[rows]).astype(float)
            sample = sample[:, np.ptp(sample, axis=0) > 0]
            frame, Z, code, labels = _best_search(
                X, eps, is_affine, _resting_share(sample), n_clusters, rng
            )

            noise = _normal_like(Z, rng)
            by_chance = segment(noise, code, n_clusters, rng).labels
            chance = _saved_bits(noise[copy_of], by_chance[copy_of], code)
            few = Z[rows, :MAX_SEARCHED_AXES]
            saved = _saved_bits(few, labels[rows], code)
            is_in_doubt = saved > 0 and not _lie_apart(few, labels[rows])
            clouds = _other_clouds(sample, few, is_affine, rng) if is_in_doubt else ()
            for cloud in clouds:
                by_chance = segment(cloud, code, n_clusters, rng).labels
                of_cloud = _saved_bits(cloud, by_chance, code)
                chance = max(chance, of_cloud * len(copy_of) / len(rows))
                if n_clusters is None and of_cloud > MAX_CLOUD_SHARE * saved:
                    labels = np.zeros_like(labels)
                    break
            self._store(Z, labels, copy_of, code, frame)
            self.chance_saved_bits_ = chance
        if len(firsts) <= min(N_FIRST_CLUSTERS, len(copy_of) / 2) and len(firsts) > 1:
            caution = Caution(
                "few_distinct_rows",
                f"X has only {len(firsts)} distinct rows, and copies count once. If "
                "the layer has collapsed to these points, they are its clusters; "
                "np.unique(X, axis=0) gives them.",
            )
            warn_of([caution])
        return self

    def _store(
        self, Z: Array, labels: Array, copy_of: Array, code: Code, frame: "Frame"
    ) -> None:
        """Keep the clusters of all the rows, copies included."""
        if len(copy_of) > len(Z):
            Z, labels = Z[copy_of], labels[copy_of]
        by_size = np.argsort(-np.bincount(labels), kind="stable")
        found = code.partition(Z, by_size.argsort()[labels])
        self.labels_ = found.labels
        self.n_clusters_ = len(found.spectra)
        self.dimensions_ = np.array(
            [dimension(spectrum, found.floor) for spectrum in found.spectra]
        )
        self.eps_ = float(np.sqrt(found.floor * Z.shape[1]) * frame.scale)
        self.n_components_ = Z.shape[1]
        self.coding_length_ = found.cost
        self.saved_bits_ = code.partition(Z, np.zeros_like(labels)).cost - found.cost
        # Plain tuples keep a pickle free of private names.
        self._frame: Any = tuple(frame)
        self._spectra: Any = [tuple(spectrum) for spectrum in found.spectra]
        self._floor = found.floor
        self._is_affine = code.is_affine

    def predict(self, X: Any) -> Array:
        """Give each row the cluster to which it would add the fewest bits.

        A row of `fit` is then counted twice in its own cluster. So near a border its
        label may differ from that in `labels_`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            The clusters.
        """
        check_is_fitted(self)
        frame = Frame(*self._frame)
        spectra = [Spectrum(*stored) for stored in self._spectra]
        code = Code(self._is_affine, self._floor, self._floor)

        def cheapest(block: Array) -> Array:
            return code.row_costs(frame.apply(block), spectra, self._floor).argmin(
                axis=1
            )[:, None]

        return map_rows(cheapest, check_features(self, X, reset=False), 1)[:, 0].astype(
            int
        )


class Frame(NamedTuple):
    """The principal axes that some rows span, at a mean square of 1."""

    is_live: Array
    origin: Array
    axes: Array  # (n_live, n_axes)
    scale: float

    @classmethod
    def of(cls, X: Array, is_affine: bool, are_rectified: bool) -> "Frame":
        """Return the axes about the rows' mean, or else about the origin."""
        is_live = X.max(axis=0) > X.min(axis=0)
        if not is_live.any():  # one point, at the origin of one axis
            return cls(is_live, np.zeros(0), np.zeros((0, 1)), 1.0)
        factor = gram_factor(X)[:, is_live]
        origin = is_affine * factor[-1] / np.sqrt(len(X))
        _, sizes, axes = np.linalg.svd(
            factor[:-1] if is_affine else factor, full_matrices=False
        )
        # Smaller axes hold only the rounding of the products that gave them.
        is_kept = sizes > 1e-6 * sizes[0]
        is_kept[_n_first_axes(len(X), sizes[is_kept], are_rectified) :] = False
        scale = sizes[0] * np.sqrt(np.square(sizes[is_kept] / sizes[0]).mean() / len(X))
        return cls(is_live, origin, axes[is_kept].T, float(scale))

    def apply(self, X: Array) -> Array:
        """Return the coordinates of some rows."""

        def turn(block: Array) -> Array:
            return (block[:, self.is_live] - self.origin) / self.scale @ self.axes

        return map_rows(turn, X, self.axes.shape[1])


def _n_first_axes(n_rows: int, lengths: Array, are_rectified: bool) -> int:
    """Return how many principal axes the search starts from, given their lengths.

    Those of rectified units keep falling in a single cloud too, which is bent.
    """
    leading = lengths[:MANY_AXES]
    rows_per_axis, least = ROWS_PER_AXIS, FEW_AXES
    if leading[len(leading) // 2] >= LEAST_FALL * leading[-1] and not are_rectified:
        rows_per_axis, least = ROWS_PER_FURTHER_AXIS, MANY_AXES
    if n_rows >= rows_per_axis * len(lengths):
        return len(lengths)
    return int(np.clip(n_rows // rows_per_axis, least, MAX_SEARCHED_AXES))


def _widths(n_axes: int, n_rows: int, has_eps: bool) -> Iterator[int]:
    """Yield the numbers of axes to try: all of them, and then ever fewer."""
    yield (width := n_axes)
    for fewer in FEWER_AXES:
        if has_eps and n_rows >= ROWS_PER_AXIS * width:
            return
        if 3 * fewer <= 2 * width:
            yield (width := fewer)


class Search(NamedTuple):
    """The clusters of some rows along their leading principal axes."""

    frame: Frame
    Z: Array
    code: Code  # at the floor that was chosen
    labels: Array


def _best_search(
    X: Array,
    eps: float | None,
    is_affine: bool,
    resting_share: float,
    n_clusters: int | None,
    rng: np.random.Generator,
) -> Search:
    """Cluster rows along the most axes at which that pays.

    Fewer axes show more clusters, since they make cuts cheap. Those count only if they
    lie apart, as blobs do, or if their number is given. The other axes are coded as one
    cloud, so the saved bits can be compared.
    """
    are_rectified = resting_share > MAX_RESTING_SHARE
    whole = Frame.of(X, is_affine, are_rectified)
    coordinates = whole.apply(X)
    n_axes = coordinates.shape[1]
    searches = []
    savings: list[float] = []
    for width in _widths(n_axes, len(X), eps is not None):
        size = float(np.sqrt(np.square(coordinates[:, :width]).mean())) or 1.0
        frame = whole._replace(axes=whole.axes[:, :width], scale=whole.scale * size)
        Z = coordinates[:, :width] / size
        least = FLOOR_FOR_RESTING * resting_share * Z.var(axis=0).mean()
        code = Code(is_affine, _floor_for(eps, frame), max(least, LEAST_FLOOR))
        found = segment(Z, code, n_clusters, rng)
        # A few axes of rectified units show a bent sheet, which would split anywhere.
        may_be_bent = width < n_axes and are_rectified
        may_add_cuts = n_clusters is None and max(savings, default=0) > 0
        counts = not (may_be_bent or may_add_cuts) or _lie_apart(Z, found.labels)
        savings.append(_saved_bits(Z, found.labels, code) if counts else 0.0)
        searches.append(
            Search(frame, Z, code._replace(floor=found.floor), found.labels)
        )
    in_all, best = searches[0], searches[np.argmax(savings)]
    is_same = adjusted_rand_score(in_all.labels, best.labels) > SAME_CLUSTERS
    is_same &= in_all.labels.max() == best.labels.max()
    return in_all if is_same or max(savings) <= 0 else best


def _floor_for(eps: float | None, frame: Frame) -> float | None:
    """Return the variance that a user's eps allows along each axis of a frame."""
    if eps is None:
        return None
    length = frame.scale * np.sqrt(frame.axes.shape[1])
    if (eps / length) ** 2 < LEAST_FLOOR:
        raise ValueError(
            f"eps={eps} is too small beside rows of length {length:.3g}; it must be at "
            "least 1e-5 of that."
        )
    return float((eps / length) ** 2)


def _memory(n_rows: int, width: int) -> float:
    """Estimate the bytes of the rows, of normal ones, and of the clusters' axes."""
    n_axes = min(max(n_rows // ROWS_PER_AXIS, MANY_AXES), width)
    of_clusters = N_FIRST_CLUSTERS * n_axes**2 / 4
    return axes_memory(n_rows, width) + float64_bytes(
        n_rows * n_axes + of_clusters, n_copies=4
    )


def _distinct_rows(X: Array) -> tuple[Array, Array]:
    """Return the first of each set of copies, and each row's place among those."""
    places: dict[bytes, int] = {}
    # Adding 0 turns -0.0 into 0.0.
    keys = (blake2b((row + 0).tobytes(), digest_size=16).digest() for row in X)
    copy_of = np.array([places.setdefault(key, len(places)) for key in keys])
    return np.unique(copy_of, return_index=True)[1], copy_of


def _resting_share(X: Array) -> float:
    """Return the share of values that repeat their column's lowest or highest."""
    counts = np.maximum(
        (X.min(axis=0) == X).sum(axis=0), (X.max(axis=0) == X).sum(axis=0)
    )
    return float((counts - 1).sum() / max(X.size, 1))


def _normal_like(X: Array, rng: np.random.Generator) -> Array:
    """Return as many normal rows, of the same mean and covariance."""
    factor = gram_factor(X) / np.sqrt(len(X))
    return rng.standard_normal((len(X), len(factor) - 1)) @ factor[:-1] + factor[-1]


def _saved_bits(Z: Array, labels: Array, code: Code) -> float:
    if not labels.any():
        return 0.0
    return (
        code.partition(Z, np.zeros_like(labels)).cost - code.partition(Z, labels).cost
    )


def _lie_apart(Z: Array, labels: Array) -> bool:
    """Tell whether there is a wide gap between the means of each two clusters."""
    clusters = [Z[labels == label] for label in np.unique(labels)]
    if min(map(len, clusters)) < MIN_FIRST_SIZE:
        return False
    for first, second in combinations(clusters, 2):
        gap = first.mean(axis=0) - second.mean(axis=0)
        if gap @ gap <= MIN_GAP * ((first @ gap).std() + (second @ gap).std()):
            return False
    return True


def _other_clouds(
    sample: Array, Z: Array, is_affine: bool, rng: np.random.Generator
) -> Iterator[Array]:
    """Yield single clouds that are as far from normal as some rows are.

    `sample` has the rows in the layer's own units, and Z along its principal axes.
    """
    n_rows, width = Z.shape
    factor = gram_factor(Z) / np.sqrt(n_rows)
    # Each row's distance from the mean in the rows' own metric, with a mean square of
    # 1.
    lengths = np.linalg.norm(linalg.orth(Z - Z.mean(axis=0)), axis=1)
    lengths /= np.sqrt(np.square(lengths).mean())
    has_tails = (lengths**4).mean() > MAX_TAIL_RATIO * (1 + 2 / width)
    standard = (sample - sample.mean(axis=0)) * reciprocal(sample.std(axis=0))
    excess = np.median((standard**4).mean(axis=0)) - 3
    is_sparse = _resting_share(sample) > MAX_RESTING_SHARE

    for _ in range(N_CLOUDS if has_tails else 0):
        # An elliptical cloud, with the rows' own distances in random directions.
        directions = rng.standard_normal((n_rows, len(factor) - 1))
        directions /= np.sqrt(np.square(directions).mean(axis=1, keepdims=True))
        yield lengths[:, None] * directions @ factor[:-1] + factor[-1]
    for _ in range(N_CLOUDS if is_sparse or excess > MAX_EXCESS_KURTOSIS else 0):
        # A Gaussian copula: one normal cloud, bent to have the units' own values.
        ranks = _normal_like(sample, rng).argsort(axis=0).argsort(axis=0)
        bent = np.take_along_axis(np.sort(sample, axis=0), ranks, axis=0)
        cloud = Frame.of(bent, is_affine, is_sparse).apply(bent)[:, :width]
        yield cloud * np.linalg.norm(Z) / np.linalg.norm(cloud)
