"""The result of `probe_layers`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._display._probe_plots import plot_probe_scores
from .._display._results import Table, TableResult, number, to_frame
from .._evaluation._metric import metric_titles
from .._math._types import Array


@dataclass(frozen=True, repr=False, eq=False)
class ProbeReport(TableResult):
    """The scores of `probe_layers`. It prints as a table, in a notebook too.

    Attributes
    ----------
    table : dict of str to ndarray of shape (n_layers * n_targets,)
        A row for each layer and target; a missing baseline is NaN. The columns:

        - ``layer``, ``target``, and ``metric``, which is "r2" or "accuracy".
        - ``score``, the mean over folds, from ``score_low`` to ``score_high``.
        - ``chance``: 0 for R², the training majority's accuracy for classes.
        - ``input_score``, and ``random_score``, the mean over twins.
        - ``gain``, the score less the stronger of those two, from ``gain_low`` to
          ``gain_high``.
        - ``control`` ("shuffle", "type" or "none"), ``control_score``, and
          ``selectivity``, which is ``score - max(control_score, chance)``.
        - ``verdict``: "at chance" unless ``score_low > chance``; else "no baseline",
          "above baselines" if ``gain_low > 0``, or "within baselines".
    confidence : float
        The level of the intervals.
    n_samples : int
        The number of rows.
    n_groups : int or None
        The number of groups, if there were any.
    n_splits : int
        The number of folds.
    n_twins : int
        The number of untrained networks behind ``random_score``.
    stand_ins : bool
        Whether those were random ReLU networks and not true twins.
    cautions : tuple of str
        The warnings that the study raised.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skrep import probe_layers
    >>> X, y = load_iris(return_X_y=True)
    >>> report = probe_layers({"sepal": X[:, :2], "petal": X[:, 2:]}, y, random_state=0)
    >>> report.table["layer"].tolist(), report.table["verdict"].tolist()
    (['sepal', 'petal'], ['no baseline', 'no baseline'])
    """

    table: dict[str, Array]
    confidence: float
    n_samples: int
    n_groups: int | None
    n_splits: int
    n_twins: int
    stand_ins: bool
    cautions: tuple[str, ...]

    def to_frame(self) -> Any:
        """Return the table as a DataFrame; needs pandas.

        Returns
        -------
        DataFrame
            A row for each layer and target.
        """
        return to_frame(self.table)

    def plot(self, ax: Any = None) -> Any:
        """Plot score by layer with its interval and baselines; needs the plot extra.

        Parameters
        ----------
        ax : Axes or sequence of Axes, default=None
            One Axes for all targets, or one for each. None makes a panel for each.

        Returns
        -------
        Axes or ndarray of Axes
            The Axes drawn on; an array if there are several.
        """
        return plot_probe_scores(by_target(self.table), metric_titles(), ax)

    def _tables(self) -> list[Table]:
        tables = []
        for target, t in by_target(self.table).items():
            columns = {
                "layer": t["layer"].tolist(),
                "score": _with_interval(t, "score"),
                "untrained": [number(value) for value in t["random_score"]],
                "gain": _with_interval(t, "gain"),
            }
            if (control := t["control"][0]) != "none":
                columns[f"{control} control"] = [number(v) for v in t["control_score"]]
                columns["selectivity"] = [number(v) for v in t["selectivity"]]
            columns["verdict"] = t["verdict"].tolist()
            title = (
                f"{target} ({metric_titles()[t['metric'][0]]}): chance "
                f"{number(t['chance'][0])}, inputs {number(t['input_score'][0])}"
            )
            rows = list(zip(*columns.values(), strict=True))
            tables.append(Table(title, list(columns), rows, (0, len(columns) - 1)))
        return tables

    def _method(self) -> list[str]:
        units = f"{self.n_samples:,} rows"
        if self.n_groups is not None:
            units = f"{self.n_groups:,} groups ({units})"
        nets = "random ReLU nets" if self.stand_ins else "untrained twins"
        over = f"{units} and {self.n_twins} {nets}" if self.n_twins > 1 else units
        return [
            f"Means of {self.n_splits} fold{'s' * (self.n_splits > 1)}, with "
            f"{100 * self.confidence:g}% intervals over {over}.",
            "Gain is the score less the stronger of the input and untrained baselines.",
        ]

    def _gaps(self) -> Iterator[str]:
        """Yield what the baselines lack, and how to supply it."""
        if np.isnan(self.table["input_score"]).all():
            yield "No input baseline: pass the network's inputs as inputs=."
        how = "pass random_layers=, from extract_layers(random_twin(model), inputs)."
        if self.stand_ins:
            yield (
                "Random ReLU nets of the same widths stand in for untrained twins. For "
                f"the network's own architecture, {how}"
            )
        if self.n_twins == 0:
            yield f"No untrained baseline: {how}"
        if self.n_twins == 2:
            yield "Two twins make the gain's interval very wide. Use five or more."
        if self.n_twins == 1:
            yield (
                "With one twin the spread between twins is unknown, so the gain's "
                "interval is too narrow and a lucky net can pass. Use several twins."
            )

    def _notes(self) -> list[str]:
        return [*self._method(), *self._gaps(), *self.cautions]


def by_target(table: dict[str, Array]) -> dict[str, dict[str, Array]]:
    """Split a table of layers and targets into one for each target."""
    return {
        target: {
            name: column[table["target"] == target] for name, column in table.items()
        }
        for target in dict.fromkeys(table["target"].tolist())
    }


def _with_interval(table: dict[str, Array], name: str) -> list[str]:
    values = zip(table[name], table[f"{name}_low"], table[f"{name}_high"], strict=True)
    return [
        "-" if np.isnan(value) else f"{number(value)} [{number(low)}, {number(high)}]"
        for value, low, high in values
    ]
