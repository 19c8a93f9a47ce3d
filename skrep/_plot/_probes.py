"""Plots of probe scores."""

from collections.abc import Mapping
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
    subplots,
)


def plot_probe_scores(
    tables: Mapping[str, Mapping[str, Any]], metric_names: Mapping[str, str], ax: Any
) -> Any:
    """Draw each target's score by layer, on one Axes or on one for each target."""
    n = len(tables)
    if ax is None:
        n_columns = min(n, 2)
        longest = max(len(literal(s)) for s in next(iter(tables.values()))["layer"])
        grid = subplots(-(-n // 2), n_columns, size=(5.6, 3.6 + 0.05 * longest))
        for spare in grid[n:]:
            spare.remove()
        axes = grid[:n]
    else:
        axes = np.ravel(ax)
    if len(axes) not in (1, n):
        raise ValueError(f"ax must be one Axes or {n}, one a target; got {len(axes)}.")

    shared = len(axes) < n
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
    lines[0].set_label("trained")
    ax.vlines(x, table["score_low"], table["score_high"], color=color or BLUE, zorder=3)
    for name, label, style, own in [
        ("random_score", "untrained", "s--", ORANGE),
        ("control_score", f"{table['control'][0]} control", "^:", PURPLE),
    ]:
        if not np.isnan(table[name]).all():
            lines += ax.plot(
                x, table[name], style, color=color or own, ms=size, label=label
            )
    for name, label, style, own in [
        ("input_score", "inputs", "-.", GREEN),
        ("chance", "chance", ":", GREY),
    ]:
        if not np.isnan(level := table[name][0]):
            lines.append(ax.axhline(level, ls=style, color=color or own, label=label))
    return lines
