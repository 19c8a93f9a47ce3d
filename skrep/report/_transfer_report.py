"""The result of testing probes across domains."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._display._plots import Scale, plot_map
from .._display._results import Columns, split_by
from .._display._style import literal
from .._evaluation._metric import Metric
from .._evaluation._report import Report
from .._evaluation._scoring import METRICS, metric_title
from .._inputs._layers import layer_name
from .._inputs._options import check_option
from .._math._types import Array
from ..exceptions import Caution


@dataclass(frozen=True, repr=False, eq=False)
class TransferReport(Report):
    """The result of `probe_transfer`. It prints as a table, in a notebook too.

    Attributes
    ----------
    table : dict of str to ndarray of shape (n_layers * n_targets * n_domains**2,)
        A row for each ``layer``, ``target``, ``train`` domain and ``test`` domain. The
        columns ``metric``, ``score``, ``score_low``, ``score_high``, ``chance``,
        ``random_score``, ``gain``, ``gain_low``, ``gain_high``, ``readable``,
        ``learned`` and ``n_test`` are as in `ProbeReport`. Chance is that of the test
        domain. Between domains, the bounds of a score also allow for the luck of the
        training rows. They reach chance if the probe is at chance in its own domain.
    confidence : float
        The level of the intervals and verdicts.
    n_twins : int
        The number of untrained twins.
    cautions : tuple of Caution
        The warnings that were issued.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_iris
    >>> from skrep import probe_transfer
    >>> X, y = load_iris(return_X_y=True)
    >>> report = probe_transfer(X, y, np.arange(150) % 2, random_state=0)
    >>> report.table["test"].tolist(), bool(report.table["readable"].all())
    (['0', '1', '0', '1'], True)
    """

    table: dict[str, Array]
    confidence: float
    n_twins: int
    cautions: tuple[Caution, ...]

    _value = "score"

    def plot(self, ax: Any = None, *, layer: Any = None, target: Any = None) -> Any:
        """Draw one layer's scores as a heat map; needs the plot extra.

        Parameters
        ----------
        ax : Axes, default=None
            Where to draw. None makes a new figure.
        layer : str, default=None
            None is the layer with the best mean score between different domains.
        target : str, default=None
            None is the first target.

        Returns
        -------
        Axes
            The Axes drawn on.
        """
        by_target = split_by(self.table, "target")
        target = next(iter(by_target)) if target is None else str(target)
        by_layer = split_by(
            by_target[check_option(target, "target", by_target)], "layer"
        )
        if layer is None:
            layer = max(by_layer, key=lambda name: _mean_transfer(by_layer[name]))
        own = by_layer[check_option(layer_name(layer), "layer", by_layer)]
        names = list(split_by(own, "train"))
        scores = own["score"].reshape(len(names), -1)
        metric = METRICS.get(own["metric"][0], Metric)
        # An unbounded score may be far below chance, and would use up the colours.
        lowest = metric.lowest if np.isfinite(metric.lowest) else own["chance"].min()
        highest = metric.highest if np.isfinite(metric.highest) else scores.max()
        label = literal(metric_title(own["metric"][0]))
        scale = Scale(
            f"{label} (chance)", lowest, highest if highest > lowest else lowest + 1
        )
        chance = own["chance"].reshape(scores.shape)
        ax = plot_map(scores, chance, names, names, scale, ax)
        title = f"{literal(target)} in {literal(layer_name(layer))}"
        ax.set(title=title, xlabel="tested on", ylabel="trained on")
        return ax

    def _headers(self, table: Columns) -> dict[str, str]:
        names = ["layer", "train", "test", "score", "chance", "readable"]
        headers = {name: name for name in names}
        if self.n_twins:
            headers |= {
                "random_score": "untrained",
                "gain": "gain",
                "learned": "learned",
            }
        return headers

    def _notes(self) -> list[str]:
        return [
            f"The intervals are at {100 * self.confidence:g}%. Each yes is corrected "
            "for the whole table. Between domains, a yes also needs the probe to be "
            "above chance in its own domain.",
        ]


def _mean_transfer(table: dict[str, Array]) -> float:
    return float(table["score"][table["train"] != table["test"]].mean())
