"""Plot a line for each layer along a column, such as a strength or a number of rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._plots import CURVE_STYLES, SYMBOLS, Curve, Drawing
from ._style import COLORS, GREY, finish, literal, panels, subplots
from ._tables import Columns, bounds_of, has_values, rows_of, split_by


def plot_lines(curves: Sequence[Curve], drawing: Drawing, ax: Any) -> Any:
    """Draw each curve on its own Axes, and ``drawing.below`` on one more."""
    first = curves[0]
    x = str(drawing.x)
    below = str(drawing.below)
    has_below = len(curves) == 1 and has_values(first.table, below)
    if has_below and ax is None:
        axes = subplots(2, size=(5.6, 3.0))
    else:
        axes = panels(len(curves) + has_below, ax, (5.6, 3.8))
    for i, curve in enumerate(curves):
        panel = axes[min(i, len(axes) - 1)]
        _draw_layers(panel, curve.table, x, curve.value)
        _draw_levels(panel, curve.beside if drawing.has_levels else {})
        panel.set_title(literal(curve.title, 48))
        finish(panel, literal(x), literal(curve.label, 48))
        if drawing.is_log:
            ticks = np.unique(curve.table[x])
            panel.set_xscale("log")
            panel.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
            panel.minorticks_off()
    if has_below and len(axes) > 1:
        _draw_layers(axes[1], first.table, x, below)
        finish(axes[1], x, below)
    handles = {line.get_label(): line for line in axes[0].lines if line.get_gid()}
    axes[0].legend(handles.values(), handles, fontsize="small")
    return axes[0] if len(axes) == 1 else axes


def _draw_levels(ax: Any, levels: Columns) -> None:
    """Draw the baselines that all lines share, but for chance."""
    for i, (name, values) in enumerate(levels.items()):
        if name != "chance" and name not in CURVE_STYLES and np.isfinite(values[0]):
            style = {
                "ls": (0, (6, 2, i + 1, 2)),
                "color": "k",
                "lw": 1,
                "gid": "legend",
            }
            ax.axhline(values[0], label=literal(name), **style)


def _draw_layers(ax: Any, table: Columns, x: str, value: str) -> None:
    """Draw each layer's values, beside its twins or the band of random directions."""
    from matplotlib import colormaps

    layers = split_by(table, "layer")
    colors: Any = COLORS
    if len(layers) > len(COLORS):
        colors = colormaps["viridis"](np.linspace(0, 0.9, len(layers)))
    baselines = {"untrained": "untrained", f"random_{value}": "random directions"}
    cautious = f"cautious_{value}"
    for (name, of_layer), color in zip(layers.items(), colors, strict=False):
        of_layer = rows_of(of_layer, of_layer[x].argsort())
        ax.plot(
            of_layer[x],
            of_layer[value],
            "o-",
            color=color,
            ms=5,
            label=literal(str(name)),
            gid="legend",
        )
        if bounds := bounds_of(of_layer, value):
            ax.vlines(
                of_layer[x], of_layer[bounds[0]], of_layer[bounds[1]], color=color
            )
        if "steers" in of_layer:
            unclear = rows_of(of_layer, ~of_layer["steers"])
            ax.plot(unclear[x], unclear[value], "o", color=color, ms=5, mfc="w")
        if np.any(of_layer.get("undecided")):
            crossed = rows_of(of_layer, of_layer["undecided"])
            style = {"color": color, "ms": 9, "label": "undecided", "gid": "legend"}
            ax.plot(crossed[x], crossed[value], SYMBOLS["undecided"], **style)
        if has_values(of_layer, cautious):
            ax.plot(of_layer[x], of_layer[cautious], "o:", color=color, ms=4, mfc="w")
        for column in baselines:
            if has_values(of_layer, column):
                ax.plot(of_layer[x], of_layer[column], "--", color=color, lw=1)
            if bounds := bounds_of(of_layer, column):
                ax.fill_between(
                    of_layer[x],
                    of_layer[bounds[0]],
                    of_layer[bounds[1]],
                    color=color,
                    alpha=0.15,
                    lw=0,
                )
    for column, label in baselines.items():
        if has_values(table, column):
            ax.plot([], [], "--", color=GREY, lw=1, label=label, gid="legend")
    if has_values(table, cautious):
        ax.plot([], [], "o:", color=GREY, ms=4, mfc="w", label="cautious", gid="legend")
    if "steers" in table:
        ax.plot([], [], "o", color=GREY, mfc="w", label="does not steer", gid="legend")
    if has_values(table, "chance"):
        ax.plot(
            of_layer[x],
            of_layer["chance"],
            ":",
            color=GREY,
            label="chance",
            gid="legend",
        )
