"""Synthetic data with known answers."""

import numpy as np

from ._core._types import Array, Seed
from ._inputs._options import check_int, check_real, check_rng

__all__ = ["make_damped_oscillations"]


def make_damped_oscillations(
    n_samples: int = 2000,
    *,
    n_times: int = 64,
    noise: float = 0.1,
    random_state: Seed = None,
) -> tuple[Array, Array]:
    """Generate noisy curves x(t) = exp(−γt)·cos(ωt + φ).

    The random phase φ hides ω and γ from any linear map of the curve, while a single
    untrained ReLU layer exposes both.

    Parameters
    ----------
    n_samples : int, default=2000
        The number of curves.
    n_times : int, default=64
        The number of evenly spaced times from 0 to 1 inclusive.
    noise : float, default=0.1
        The deviation of the Gaussian noise added to each value.
    random_state : int, Generator or RandomState, default=None
        The source of ω, γ, φ and the noise, drawn in that order.

    Returns
    -------
    X : ndarray of shape (n_samples, n_times)
        The curves.
    y : ndarray of shape (n_samples, 2)
        The frequency ω, uniform in [6π, 16π], and the damping γ, uniform in [0.5, 4].

    See Also
    --------
    RandomReLUFeatures : Such an untrained layer.

    Examples
    --------
    >>> from skrep.datasets import make_damped_oscillations
    >>> X, y = make_damped_oscillations(100, random_state=0)
    >>> X.shape, y.shape
    ((100, 64), (100, 2))
    """
    size = (check_int(n_samples, "n_samples"), 1)
    t = np.linspace(0, 1, check_int(n_times, "n_times"))
    noise = check_real(noise, "noise", allow_zero=True)
    rng = check_rng(random_state)
    omega = rng.uniform(6 * np.pi, 16 * np.pi, size)
    gamma = rng.uniform(0.5, 4, size)
    phase = rng.uniform(0, 2 * np.pi, size)
    X = np.exp(-gamma * t) * np.cos(omega * t + phase)
    return X + noise * rng.normal(size=X.shape), np.hstack([omega, gamma])
