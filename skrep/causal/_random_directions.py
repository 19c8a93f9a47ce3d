"""Random edits that are as large as a real one."""

from typing import NamedTuple

import numpy as np

from .._math._leace import concept_whitening
from .._math._linalg import matmul
from .._math._moments import Moments
from .._math._types import Array

# The products of the views (X, concept, noise) that `random_directions` needs.
CONTROL_PAIRS = ((0, 1), (1, 1), (0, 2), (1, 2))


class Controls(NamedTuple):
    """Random directions to compare an edit's own with."""

    directions: list[Array]  # each with the lengths and mutual angles of the edit's
    # How much of the squared length of the edit's own directions is sampling noise.
    noise_share: float


def random_directions(
    moments: Moments, directions: Array, n_controls: int, rng: np.random.Generator
) -> Controls:
    """Return directions in which a layer seems to hold concepts of pure noise.

    They follow the layer's own variation, less what the concept explains. Directions
    drawn evenly from all of space would miss most of what a model reads, and so any
    real edit would look harmful beside them.
    """
    whitening = concept_whitening(moments)
    explained = matmul(moments.products[0, 1], whitening)
    in_noise = matmul(whitening.T, moments.products[1, 2])
    draws = moments.products[0, 2] - matmul(explained, in_noise)
    draws /= np.sqrt(moments.weight)  # as if of unit length, like the whitened concept
    noise = np.square(draws).sum(axis=0).mean() * whitening.any(axis=0).sum()
    total = np.square(explained).sum()
    # Where the layer varies in too few other directions, any direction may be drawn.
    size = np.sqrt(moments.squares[0].mean() / moments.weight)
    draws += 1e-6 * size * rng.normal(size=draws.shape)

    shape = np.linalg.qr(directions.T).R
    found = []
    for own in np.hsplit(draws, n_controls):
        basis, triangle = np.linalg.qr(own[:, : len(shape)])
        signs = np.where(triangle.diagonal() < 0, -1, 1)  # QR's own signs are not fair
        found.append(((basis * signs) @ shape).T)
    return Controls(found, float(noise / total) if noise < total else 1.0)
