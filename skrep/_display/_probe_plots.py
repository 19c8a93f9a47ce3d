"""Plots of probe scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._style import (
    BLUE,
    COLORS,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    finish,
    literal,
    name_ticks,
    panels,
    room_for,
    subplots,
)


def plot_probe_scores(
    tables: Mapping[str, Mapping[str, Any]], metric_names: Mapping[str, str], ax: Any
) -> Any:
    """Draw each target's score by layer, on one Axes or on one for each target."""
    names = next(iter(tables.values()))["layer"]
    axes = panels(len(tables), ax, (5.6, 3.4 + room_for(names)))
    shared = len(axes) < len(tables)
    lines: list[Any] = []
    for i, (target, table) in enumerate(tables.items()):
        panel = axes[0 if shared else i]
        color = COLORS[i % len(COLORS)] if shared else None
        drawn = _draw_target(panel, table, color)
        metric = metric_names[table["metric"][0]]
        if shared:
            drawn[0].set_label(f"{literal(target)} ({metric})")
        else:
            panel.set_title(literal(target, 48))
        lines = [*lines[:i], drawn[0], *drawn[1:]] if shared else drawn
        finish(panel, "layer", "score" if shared else metric)
        name_ticks(panel.xaxis, list(table["layer"]))
    labels = [line.get_label() for line in lines]
    if ax is None:
        axes[0].figure.legend(
            lines, labels, loc="outside upper center", ncols=3, frameon=False
        )
    else:
        axes[0].legend(lines, labels, fontsize="small")
    return axes[0] if len(axes) == 1 else axes


def _draw_target(ax: Any, table: Mapping[str, Any], color: str | None) -> list[Any]:
    x = np.arange(len(table["score"]))
    size = 5 if len(x) < 20 else 3
    lines = ax.plot(x, table["score"], "o-", color=color or BLUE, ms=size, zorder=3)
    lines[0].set_label("this network")
    if "score_low" in table:
        ax.vlines(
            x, table["score_low"], table["score_high"], color=color or BLUE, zorder=3
        )
    for name, label, style, own in [
        ("random_score", "untrained", "s--", ORANGE),
        ("control_score", f"{table.get('control', [''])[0]} control", "^:", PURPLE),
    ]:
        if not np.isnan(table.get(name, np.nan)).all():
            lines += ax.plot(
                x,
                table[name],
                style,
                color=color or own,
                ms=1.6 * size,
                mfc="none",
                label=label,
            )
    for name, label, style, own in [
        ("input_score", "inputs", "-.", GREEN),
        ("chance", "chance", ":", GREY),
    ]:
        if not np.isnan(level := table.get(name, [np.nan])[0]):
            lines.append(ax.axhline(level, ls=style, color=color or own, label=label))
    return lines


def plot_pca_curve(
    n_components: Any,
    variance: Any,
    scores: Any,
    chance: Any,
    labels: Sequence[str],
    ax: Any,
) -> Any:
    """Draw explained variance, and each column of `scores`, by number of components."""
    ax = subplots(size=(6.4, 3.8))[0] if ax is None else ax
    ax.plot(n_components, variance, "--", color="black", label="explained variance")
    lines = list(ax.lines[-1:])
    for i, label in enumerate(labels):
        color = COLORS[i % len(COLORS)]
        lines += ax.plot(n_components, scores[:, i], "o-", color=color, ms=4)
        lines[-1].set_label(literal(label, 40))
        ax.axhline(chance[i], ls=":", color=color)
    lines += ax.plot([], [], ":", color=GREY, label="chance")
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:g}")
    finish(ax, "principal components", "score")
    ax.legend(lines, [line.get_label() for line in lines], fontsize="small")
    return ax
