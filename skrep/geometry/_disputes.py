"""Find the labels that a row's neighbours dispute.

The judge is a ridge classifier on random ReLU features, which is close to a kernel
ridge. It predicts each row without that row. A mixture then explains each label as
either following those predictions or drawn at random. Where labels are right but hard,
it finds few drawn at random.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from .._core._relu_network import draw_relu_weights
from .._core._rows import map_rows, row_blocks, subsample
from .._core._types import Array, Rows
from ..probing.ridge._left_out import leave_each_row_out

# The judge learns from a sample of rows and has this many features of each kind, so
# its time grows only with the rows that it is asked about.
MAX_JUDGE_ROWS = 2000
N_FEATURES = 512
ALPHAS = np.logspace(-3, 2, 11)
# The features' bent part has this weight, which gives it the variance of the rest.
BEND = 1.5
N_ROWS_FOR_SCALE = 256

# A class with fewer rows in that sample cannot speak for itself, and is not judged.
MIN_CLASS_ROWS = 10

# The judge has a say only if it explains the labels better than their shares do, by
# this much of the log-likelihood.
MIN_LOG_RATIO = 5.0
MAX_RANDOM_SHARE = 0.9


class Mixture(NamedTuple):
    """Labels follow a softmax of some outputs, but for a share that are random."""

    sharpness: float
    offsets: Array  # (n_classes,)
    random_share: float
    shares: Array  # of the classes, by which random labels are drawn
    log_ratio: float  # of its likelihood, over that of the shares alone

    @classmethod
    def fit(cls, outputs: Array, codes: Array) -> "Mixture":
        """Return the most likely mixture, with one more label that is known as random.

        In tight clusters, a blunt softmax explains wrong labels as well as luck does.
        That one label breaks the tie.
        """
        shares = np.bincount(codes) / len(codes)
        rows = np.arange(len(codes))
        spread = outputs.std() or 1.0
        scaled = outputs.astype(float) / spread

        def loss(values: Array) -> tuple[float, Array]:
            sharpness, random_share, offsets = values[0], values[1], values[2:]
            expected = softmax(sharpness * scaled + offsets, axis=1)
            own = expected[rows, codes]
            given = (1 - random_share) * own + random_share * shares[codes] + 1e-300
            weights = (1 - random_share) * own / given
            slopes = weights[:, None] * expected
            slopes[rows, codes] -= weights
            of_share = ((own - shares[codes]) / given).sum() - 1 / random_share
            gradient = np.r_[(slopes * scaled).sum(), of_share, slopes.sum(axis=0)]
            total = np.log(given).sum() + np.log(random_share)
            return -total / len(codes), gradient / len(codes)

        start = np.r_[1.0, 0.2, np.log(shares)]
        bounds = [(0, 30), (1e-6, MAX_RANDOM_SHARE), *[(None, None)] * len(shares)]
        best = minimize(loss, start, jac=True, bounds=bounds, options={"maxiter": 100})
        sharpness, random_share, *offsets = best.x
        return cls(
            sharpness / spread,
            np.array(offsets),
            random_share,
            shares,
            -best.fun * len(codes) - np.log(shares[codes]).sum(),
        )

    def disputes(self, outputs: Array, codes: Array) -> Array:
        """Tell which labels are more likely wrong than right."""
        expected = softmax(self.sharpness * outputs + self.offsets, axis=1)
        own = expected[np.arange(len(codes)), codes]
        by_lot = self.random_share * self.shares[codes]
        # A label that is drawn at random may be right all the same.
        return by_lot * (1 - own) > own * (1 - self.random_share + by_lot)


class RandomFeatures(NamedTuple):
    """The rows, or a random projection of wide ones, beside random ReLU features.

    Each ReLU lacks its linear part, which leaves an absolute value.
    """

    weights: Array
    offsets: Array
    scale: float  # of the rows' values

    @classmethod
    def draw(cls, X: Rows, rng: np.random.Generator) -> "RandomFeatures":
        """Return features that suit the scale of some rows."""
        few = np.asarray(X[subsample(X.shape[0], N_ROWS_FOR_SCALE, rng)])
        widths = [X.shape[1], N_FEATURES]
        (weights,) = draw_relu_weights(widths, 1.0, rng, "Use fewer columns")
        offsets = rng.standard_normal(N_FEATURES, dtype=np.float32) / 2
        scale = float(np.sqrt(np.square(few).mean())) or 1.0
        return cls(weights.astype(np.float32), offsets, scale)

    @property
    def n_linear(self) -> int:
        """The number of features that are linear in the rows."""
        return min(len(self.weights), N_FEATURES)

    def of(self, block: Array) -> Array:
        """Return the features of some rows. Both kinds have the same total variance."""
        rows = block.astype(np.float32) / self.scale
        projected = rows @ self.weights
        linear = rows if rows.shape[1] <= N_FEATURES else projected
        boost = (N_FEATURES / self.n_linear) ** 0.5
        return np.hstack([boost * linear, BEND * np.abs(projected + self.offsets)])


class Ruling(NamedTuple):
    """What the judge makes of some labels."""

    is_trusted: Array
    # Its penalty as a variance of the rows' values. Training under noise of that
    # variance smooths a linear model as much (Bishop, 1995).
    smoothing: float


def judge_labels(X: Rows, codes: Array, rng: np.random.Generator) -> Ruling:
    """Tell which labels stand. The columns of X are centred, and of like scale."""
    is_trusted = np.ones(len(codes), dtype=bool)
    sample = subsample(len(codes), MAX_JUDGE_ROWS, rng)
    has_enough = np.bincount(codes[sample], minlength=codes.max() + 1) >= MIN_CLASS_ROWS
    if has_enough.sum() < 2:
        return Ruling(is_trusted, 0.0)
    judged = np.flatnonzero(has_enough[codes])
    sample = sample[has_enough[codes[sample]]]
    codes = (has_enough.cumsum() - 1)[codes]  # which count only the judged classes

    features = RandomFeatures.draw(X, rng)
    of_sample = map_rows(features.of, X[sample], features.n_linear + N_FEATURES)
    ridge = leave_each_row_out(of_sample, codes[sample], ALPHAS)
    smoothing = ridge.alpha * features.scale**2 * features.n_linear / N_FEATURES
    mixture = Mixture.fit(ridge.outputs, codes[sample])
    if mixture.log_ratio < MIN_LOG_RATIO:
        return Ruling(is_trusted, smoothing)

    is_trusted[sample] = ~mixture.disputes(ridge.outputs, codes[sample])
    if is_trusted.all():  # then hardly any other row would be disputed
        return Ruling(is_trusted, smoothing)
    others = np.setdiff1d(judged, sample, assume_unique=True)
    for rows in row_blocks(len(codes), X.shape[1] + 2 * N_FEATURES, others):
        outputs = features.of(np.asarray(X[rows])) @ ridge.coef + ridge.intercept
        is_trusted[rows] = ~mixture.disputes(outputs, codes[rows])
    # The judge is blind to a class that would lose every row.
    n_left = np.bincount(codes[judged], is_trusted[judged])
    is_trusted[judged] |= n_left[codes[judged]] == 0
    return Ruling(is_trusted, smoothing)
