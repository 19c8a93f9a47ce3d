"""What the tables of rates share."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed


class Table(NamedTuple):
    """One table of the page. Each row maps a number of studies to its rates."""

    text: str
    header: list[str]
    rows: dict[str, Callable]
    n_trials: int


def run_trial(design, seed, /, **options):
    with warnings.catch_warnings(action="ignore"):  # a report keeps its cautions
        return design(np.random.default_rng(seed), **options)


def simulate(design, n_trials, /, **options):
    """Return what each of some seeded studies gives, with the studies last."""
    trials = (delayed(run_trial)(design, seed, **options) for seed in range(n_trials))
    return np.moveaxis(np.array(Parallel()(trials)), 0, -1)


def rates(design, n_trials, /, **options):
    """Return how often each of a design's events happens."""
    return np.atleast_1d(simulate(design, n_trials, **options).mean(axis=-1))
