"""The result of `ProbeReport.per_class`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._display._plots import MAX_PANELS, Scale, plot_map
from .._display._results import Columns, split_by
from .._display._style import literal, panels
from .._evaluation._report import Report
from .._math._types import Array


@dataclass(frozen=True, repr=False, eq=False)
class ClassReport(Report):
    """How well each class is predicted, over the held-out rows of all folds.

    Attributes
    ----------
    table : dict of str to ndarray of shape (n_layers * n_classes_of_all_targets,)
        A row for each layer, class target and class. The columns:

        - ``layer``, ``target``, ``class``, and ``n_test``, the class's scored rows.
        - ``precision``, ``recall`` and ``f1``. Each is NaN where it would be 0 / 0.
        - ``chance``: the class's share of the rows, which is what all three are for a
          guess in proportion to the classes.
        - ``random_f1``: the mean F1 of the twins, or NaN without any.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skrep import probe_layers
    >>> report = probe_layers(*load_iris(return_X_y=True), keep=True, random_state=0)
    >>> table = report.per_class().table
    >>> table["n_test"], table["recall"] > 0.9
    (array([50, 50, 50]), array([ True, False, False]))
    """

    table: dict[str, Array]

    _value = "f1"

    def plot(self, ax: Any = None) -> Any:
        """Plot each class's F1 by layer, as a heat map; needs the plot extra.

        Parameters
        ----------
        ax : Axes or sequence of Axes, default=None
            One Axes for each target. None makes a new figure.

        Returns
        -------
        Axes or ndarray of Axes
            The Axes drawn on; an array if there are several.
        """
        tables = self._parts()
        if len(tables) > MAX_PANELS and np.size(ax) != len(tables):
            tables = {"": self.table}
        if ax is not None and np.size(ax) != len(tables):
            raise ValueError(
                f"ax must be {len(tables)} Axes, one a target; got {np.size(ax)}."
            )
        axes = panels(len(tables), ax, (5.6, 4.6))
        for panel, (target, table) in zip(axes, tables.items(), strict=True):
            by_layer = split_by(table, "layer")
            first = next(iter(by_layer.values()))
            values = np.transpose(
                [*(own["f1"] for own in by_layer.values()), first["chance"]]
            )
            classes = [str(label) for label in first["class" if target else "target"]]
            plot_map(values, None, classes, [*by_layer, "chance"], Scale("F1"), panel)
            panel.set_title(literal(target, 48))
        return axes[0] if len(axes) == 1 else axes

    def _headers(self, table: Columns) -> dict[str, str]:
        return {
            "layer": "layer",
            "class": "class",
            "n_test": "rows",
            "precision": "precision",
            "recall": "recall",
            "f1": "F1",
            "random_f1": "untrained F1",
            "chance": "chance",
        }
