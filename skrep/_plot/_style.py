"""The look that all plots share."""

from collections.abc import Sequence
from typing import Any

# Okabe and Ito's palette, which is safe for colour-blind readers.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = COLORS = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
)
GREY = "#666666"

MAX_TICKS = 24
MAX_LABEL = 28


def subplots(n_rows: int = 1, n_columns: int = 1, *, size: Sequence[float]) -> Any:
    """Return a flat array of new Axes, each of about `size` inches."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "Plots need matplotlib, from skrep's 'plot' extra. In skrep's folder, run: "
            'pip install ".[plot]"'
        ) from error
    figsize = (size[0] * n_columns, size[1] * n_rows)
    _, axes = pyplot.subplots(
        n_rows, n_columns, figsize=figsize, layout="constrained", squeeze=False
    )
    return axes.ravel()


def literal(text: str, limit: int = MAX_LABEL) -> str:
    """Shorten a user's text in the middle, and keep matplotlib from parsing it."""
    text = " ".join(text.split())
    if len(text) > limit:
        text = f"{text[: limit // 2 - 1]}…{text[-limit // 2 :]}"
    return text.replace("$", r"\$")


def name_ticks(axis: Any, names: Sequence[str]) -> None:
    """Label positions 0, 1, ... of an axis, thinning and slanting labels to fit."""
    step = -(-len(names) // MAX_TICKS)
    labels = [literal(name) for name in names[::step]]
    crowded = axis.axis_name == "x" and max(map(len, labels)) * len(labels) > 44
    slant = {"rotation": 60, "ha": "right", "rotation_mode": "anchor"}
    style = {**slant, "fontsize": "small"} if crowded else {}
    axis.set_ticks(range(0, len(names), step), labels, **style)


def finish(ax: Any, xlabel: str, ylabel: str) -> None:
    """Label the axes of a line plot, and drop the clutter."""
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", alpha=0.25)
