"""Notice samples on which a score or its interval cannot be trusted."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..exceptions import Caution

if TYPE_CHECKING:
    from ._design import Task

# A normal quantity has a kurtosis of 3. Its rows over its kurtosis is the number of
# rows that carry its variance.
HEAVY_KURTOSIS = 8
MIN_CARRYING_ROWS = 40


def cautions_about(task: "Task") -> Iterator[Caution]:
    """Yield what limits a task's scores, whatever the layer."""
    if np.count_nonzero(task.unit_shares) < 2:
        yield (
            Caution(
                "few_units",
                f"Target {task.name!r} is scored on a single row or group, which gives "
                "no interval, so no layer can be shown to be above chance. Hold out "
                "several.",
            )
        )
    if not task.metric.for_classes:
        yield from _heavy_tails(task)
    elif task.metric.needs == ("probabilities",) and np.isinf(task.metric.lowest):
        yield from _unseen_classes(task)
    truths = [task.target.values[test] for _, test in task.splits]
    yield from task.metric._cautions(task.name, truths)


def _unseen_classes(task: "Task") -> Iterator[Caution]:
    """Yield a caution if a fold holds out a class that it does not train on."""
    values = task.target.values
    n_unseen = sum(
        (~np.isin(values[test], values[train])).sum() for train, test in task.splits
    )
    if n_unseen:
        yield (
            Caution(
                "unseen_class",
                f"Target {task.name!r} has held-out rows ({n_unseen:,}) of a class "
                "that their fold did not train on. Such a class gets a probability of "
                f"0, which can outweigh all other rows in the {task.metric.title}. "
                "Merge rare classes, or replace them with None and pass "
                "missing='drop'.",
            )
        )


def _heavy_tails(task: "Task") -> Iterator[Caution]:
    """Yield a caution if a few rows hold much of a quantity's variance."""
    values = task.target.values[task.target.known_rows]
    gaps = values - values.mean()
    squares = np.square(gaps / np.abs(gaps).max())
    kurtosis = np.square(squares).mean() / squares.mean() ** 2
    n_carrying = task.sample.n_rows / kurtosis
    if kurtosis > HEAVY_KURTOSIS and n_carrying < MIN_CARRYING_ROWS:
        yield (
            Caution(
                "heavy_tails",
                f"Target {task.name!r} has heavy tails: about "
                f"{np.ceil(n_carrying):.0f} scored rows carry its variance, so "
                f"{task.metric.title} may be further from its value on new rows than "
                "its interval says. Probe the target's logarithm or its ranks.",
            )
        )
