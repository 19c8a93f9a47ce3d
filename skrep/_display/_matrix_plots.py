"""Heat maps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._style import name_ticks, room_for, subplots

MAX_ANNOTATED = 8


def plot_layer_matrix(
    values: Any,
    below: Any,
    rows: Sequence[str],
    columns: Sequence[str],
    label: str,
    ax: Any,
) -> Any:
    """Draw values from 0 to 1; a small map prints them, with `below` in brackets."""
    if ax is None:
        ax = subplots(size=(5.2 + room_for(rows), 4.2 + room_for(columns)))[0]
    image = ax.imshow(values, vmin=0, vmax=1, cmap="cividis", aspect="auto")
    annotated = max(values.shape) <= MAX_ANNOTATED
    ax.figure.colorbar(image, ax=ax, label=label if annotated else label.split(" (")[0])
    name_ticks(ax.xaxis, columns)
    name_ticks(ax.yaxis, rows)
    for (i, j), value in np.ndenumerate(values) if annotated else ():
        text = f"{value:z.2f}" + ("" if below is None else f"\n({below[i, j]:.2f})")
        color = "white" if value < 0.55 else "black"
        ax.text(j, i, text, ha="center", va="center", color=color, fontsize="small")
    return ax


def plot_sorted_cosines(cosines: Any, names: Sequence[str], sizes: Any, ax: Any) -> Any:
    """Draw the cosines between rows that come class by class."""
    if ax is None:
        ax = subplots(size=(5.2 + room_for(names), 4.2 + room_for(names)))[0]
    image = ax.imshow(np.abs(cosines), vmin=0, vmax=1, cmap="cividis")
    ax.figure.colorbar(image, ax=ax, label="|cosine| between rows")
    middles = np.cumsum(sizes) - (sizes + 1) / 2
    for axis in (ax.xaxis, ax.yaxis):
        name_ticks(axis, names, middles)
    ax.set(xlabel="class", ylabel="class")
    return ax
