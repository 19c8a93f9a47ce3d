"""The three kinds of plot that reports share: curves by layer, maps, and estimates."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._core._types import Array
from ._style import (
    BLUE,
    COLORS,
    GREEN,
    GREY,
    MAX_TICKS,
    ORANGE,
    PURPLE,
    RED,
    SKY,
    finish,
    literal,
    name_ticks,
    numbers_and_pattern,
    panels,
    room_for,
    subplots,
)
from ._tables import Columns, bounds_of, has_values

# More curves than this are drawn as the rows of one map.
MAX_PANELS = 24
# In a map with more rows or columns than this, marks would hide the colours.
MAX_MARKED = 40

# A number in a layer's name that counts depth, as in "h.3" or "conv3". That of "gpt2"
# or "pythia-70m" does not.
DEPTH = re.compile(
    r"(?:(?<![^\W_])|(?<=layer)|(?<=block)|(?<=stage)|(?<=conv)|(?<=fc))"
    r"(\d{1,9})(?![^\W_])",
    re.IGNORECASE,
)

# The line and the colour of each baseline that has a value for each layer.
CURVE_STYLES = {
    "cautious": ("o:", SKY),
    "untrained": ("s--", ORANGE),
    "shuffle control": ("^:", PURPLE),
    "type control": ("^:", PURPLE),
    "shuffled": (":", GREY),
    "untrained, shuffled": (":", ORANGE),
}
# The same for the baselines that all layers share.
LEVEL_STYLES = {
    "inputs": ("-.", GREEN),
    "given": ("--", GREEN),
    "look-up by type": ("-.", RED),
    "chance": (":", GREY),
}
# Columns of verdicts: a hollow dot marks a False, and a symbol marks a True.
HOLLOW_UNLESS = ("readable", "used", "differs")
SYMBOLS = {
    "learned": "*",
    "above_twins": "^",
    "reversed": "v",
    "opposes": "v",
    "undecided": "X",
}


class Curve(NamedTuple):
    """One column of a table that has a row for each layer, beside its baselines."""

    title: str
    label: str  # of the axis
    table: Columns
    value: str
    beside: Columns  # by their names in the legend


class Drawing(NamedTuple):
    """How a study is drawn."""

    kind: str = "dots"  # or "map", or "lines"
    x: str | None = None  # the column that lines run along, or what a map's columns are
    y: str | None = None  # what a map's rows are
    is_log: bool = False  # whether x is spaced by its logarithm
    below: str | None = None  # a column whose lines get a second panel
    band: tuple[float, float] | None = None  # a noise ceiling
    is_one_network: bool = False  # then a line joins all dots, whatever their names
    has_levels: bool = False  # whether lines have baselines that do not change along x


BY_LAYER = Drawing()
ONE_NETWORK = Drawing(is_one_network=True)
MAP = Drawing("map")


MAX_ANNOTATED = 8


class Scale(NamedTuple):
    """What a heat map's colours stand for. Brackets in the label explain `below`."""

    label: str
    lowest: float = 0.0
    highest: float = 1.0
    is_distance: bool = False  # then low values get the bright colours


def plot_map(
    values: Any,
    below: Any,
    rows: Sequence[str],
    columns: Sequence[str],
    scale: Scale,
    ax: Any,
    cautious: Any = None,
) -> Any:
    """Draw a heat map; a small one prints its values, with `below` in brackets.

    Any values of a `cautious` reading follow them, after a slash.
    """
    if ax is None:
        ax = subplots(size=(5.2 + room_for(rows), 4.2 + room_for(columns)))[0]
    colors = "cividis_r" if scale.is_distance else "cividis"
    image = ax.imshow(
        values,
        vmin=scale.lowest,
        vmax=scale.highest,
        cmap=colors,
        aspect="auto",
        interpolation="nearest",
    )
    is_annotated = max(values.shape) <= MAX_ANNOTATED
    label = scale.label if is_annotated else scale.label.split(" (")[0]
    if is_annotated and cautious is not None:
        label += "\nas declared / cautious"
    ax.figure.colorbar(image, ax=ax, label=label)
    name_ticks(ax.xaxis, columns)
    name_ticks(ax.yaxis, rows)
    for (i, j), value in np.ndenumerate(values) if is_annotated else ():
        if np.isnan(value):
            continue
        text = f"{value:z.2f}"
        text += "" if cautious is None else f" / {cautious[i, j]:z.2f}"
        text += "" if below is None else f"\n({below[i, j]:z.2f})"
        share = (value - scale.lowest) / (scale.highest - scale.lowest)
        is_dark = share > 0.45 if scale.is_distance else share < 0.55
        color = "white" if is_dark else "black"
        ax.text(j, i, text, ha="center", va="center", color=color, fontsize="small")
    return ax


def plot_curves(curves: Sequence[Curve], ax: Any, drawing: Drawing = BY_LAYER) -> Any:
    """Draw curves by layer, on one Axes or on one for each."""
    has_axes_for_each = ax is not None and np.size(ax) == len(curves)
    if len(curves) > MAX_PANELS and not has_axes_for_each:
        return _plot_as_rows(curves, ax)
    if drawing.kind == "map":
        return _plot_as_maps(curves, drawing, ax)

    names = curves[0].table["layer"].astype(str).tolist()
    axes = panels(len(curves), ax, (5.6, 3.6 + room_for(names)))
    is_shared = len(axes) < len(curves)
    legend: dict[str, Any] = {}
    for i, curve in enumerate(curves):
        panel = axes[0 if is_shared else i]
        color = COLORS[i % len(COLORS)] if is_shared else None
        breaks = [] if drawing.is_one_network else _breaks(curve.table["layer"])
        lines = _draw_values(panel, curve, breaks, color or BLUE)
        if drawing.band is not None:
            style = {"color": GREY, "alpha": 0.2, "lw": 0, "label": "noise ceiling"}
            lines.append(panel.axhspan(*drawing.band, **style))
        lines += _draw_baselines(panel, curve, breaks, color)
        if is_shared:
            lines[0].set_label(f"{literal(curve.title)} ({literal(curve.label)})")
        else:
            panel.set_title(literal(curve.title, 48))
        legend |= {line.get_label(): line for line in lines}
        finish(panel, "layer", curve.value if is_shared else literal(curve.label, 48))
        name_ticks(panel.xaxis, curve.table["layer"].astype(str).tolist())
    if ax is None:
        axes[0].figure.legend(
            legend.values(), legend, loc="outside upper center", ncols=3, frameon=False
        )
    else:
        axes[0].legend(legend.values(), legend, fontsize="small")
    return axes[0] if len(axes) == 1 else axes


def _breaks(names: Array) -> list[int]:
    """Return the places of the layers whose names do not count on from the last.

    Those may be of unrelated models, between which a line would suggest a trend.
    """

    def follows(last: str, name: str) -> bool:
        before, after = DEPTH.split(last), DEPTH.split(name)
        if before[::2] != after[::2]:
            return False
        depths = zip(before[1::2], after[1::2], strict=True)
        steps = [int(new) - int(old) for old, new in depths if old != new]
        return len(steps) == 1 and steps[0] > 0

    pairs = enumerate(pairwise(map(str, names)), 1)
    return [place for place, pair in pairs if not follows(*pair)]


def _draw_line(
    ax: Any, values: Array, breaks: Sequence[int], form: str, **style: Any
) -> list[Any]:
    """Draw values by layer, with a gap in the line before each of `breaks`."""
    x = np.arange(len(values), dtype=float)
    if len(breaks) == len(values) - 1:
        marker = form[0] if form[0] in "os^" else "_"
        return ax.plot(x, values, marker, **style)
    x, values = (np.insert(1.0 * side, breaks, np.nan) for side in (x, values))
    return ax.plot(x, values, form, **style)


def _marker_size(curve: Curve) -> float:
    return 5 if len(curve.table["layer"]) < 20 else 3


def _draw_values(ax: Any, curve: Curve, breaks: Sequence[int], color: str) -> list[Any]:
    """Draw the network's own values, and mark their verdicts."""
    table = curve.table
    values = table[curve.value]
    x = np.arange(len(values))
    size = _marker_size(curve)
    may_be_several_networks = 0 < len(breaks) == len(values) - 1
    label = "each layer" if may_be_several_networks else "this network"
    label = "difference" if curve.value == "difference" else label
    lines = _draw_line(
        ax, values, breaks, "o-", color=color, ms=size, zorder=3, label=label
    )
    if bounds := bounds_of(table, curve.value):
        ax.vlines(x, table[bounds[0]], table[bounds[1]], color=color, zorder=3)

    def mark(where: Array, label: str, **style: Any) -> None:
        if where.any():
            style |= {"ls": "", "color": color, "zorder": 4, "label": label}
            lines.extend(ax.plot(x[where], values[where], **style))

    for name in HOLLOW_UNLESS:
        if name in table:
            mark(
                ~(table[name] | table.get("undecided", False)),
                "no clear difference" if name == "differs" else f"not {name}",
                marker="o",
                ms=size,
                mfc="w",
            )
    for name, where in _symbols(table):
        mark(
            where,
            name.replace("_", " "),
            marker=SYMBOLS[name],
            ms=(2.4 if name == "learned" else 1.7) * size,
        )
    return lines


def _symbols(table: Columns) -> Iterator[tuple[str, Array]]:
    """Yield each verdict with a symbol, and the rows in which it is the strongest."""
    is_marked: Any = False
    for name in SYMBOLS:
        if name in table and (name != "undecided" or table[name].any()):
            yield name, table[name] & np.logical_not(is_marked)
            is_marked = is_marked | table[name]


def _draw_baselines(
    ax: Any, curve: Curve, breaks: Sequence[int], color: str | None
) -> list[Any]:
    lines = []
    for i, (name, values) in enumerate(curve.beside.items()):
        if np.isnan(values).all():
            continue
        if name in CURVE_STYLES or np.ptp(values) > 0:
            line, usual_color = CURVE_STYLES.get(name) or LEVEL_STYLES[name]
            style = {"ms": 1.6 * _marker_size(curve), "mfc": "none", "label": name}
            lines += _draw_line(
                ax, values, breaks, line, color=color or usual_color, **style
            )
        else:
            dashes, usual_color = LEVEL_STYLES.get(name, ((0, (i + 1, 2)), SKY))
            style = {
                "ls": dashes,
                "color": color or usual_color,
                "label": literal(name),
            }
            lines.append(ax.axhline(values[0], **style))
    return lines


def _plot_as_maps(curves: Sequence[Curve], drawing: Drawing, ax: Any) -> Any:
    """Draw a map for each curve, whose layers are named by a row and a column."""
    if ax is not None and np.size(ax) != len(curves):
        raise ValueError(
            f"ax must be {len(curves)} Axes, one a map; got {np.size(ax)}."
        )
    first = curves[0].table
    rows, pattern = numbers_and_pattern(_in_order_of_coming(first["row"])[0])
    columns = _in_order_of_coming(first["column"])[0]
    axes = panels(len(curves), ax, (5.2 + room_for(rows), 4.4 + room_for(columns)))
    for panel, curve in zip(axes, curves, strict=True):
        table = curve.table
        _plot_cells(
            table, curve.value, table["row"], table["column"], curve.label, panel
        )
        name_ticks(panel.yaxis, rows)
        ylabel = literal(pattern, 48) or drawing.y
        panel.set(title=literal(curve.title, 48), xlabel=drawing.x, ylabel=ylabel)
    return axes[0] if len(axes) == 1 else axes


def _plot_as_rows(curves: Sequence[Curve], ax: Any) -> Any:
    """Draw many curves as one map, with a row for each."""
    first = curves[0]
    table = {
        name: np.concatenate([curve.table[name] for curve in curves])
        for name in first.table
    }
    titles = [curve.title for curve in curves for _ in curve.table["layer"]]
    labels = {curve.label for curve in curves} - {""}
    label = labels.pop() if len(labels) == 1 else first.value
    ax = _plot_cells(table, first.value, np.array(titles), table["layer"], label, ax)
    ax.set(xlabel="layer")
    return ax


def _plot_cells(
    table: Columns, value: str, rows: Array, columns: Array, label: str, ax: Any
) -> Any:
    """Draw a column as a map with its verdicts, given each value's row and column."""
    row_names, i = _in_order_of_coming(rows)
    column_names, j = _in_order_of_coming(columns)
    values = np.full((len(row_names), len(column_names)), np.nan)
    values[i, j] = table[value]
    # A score may be far below chance, and would use up the colours.
    lowest = np.fmin.reduce(table[value])
    highest = np.fmax.reduce(table[value])
    if (
        "score" in table
        and (chance := np.fmin.reduce(table.get("chance", [np.nan]))) < highest
    ):
        lowest = chance
    scale = Scale(
        literal(label, 48), lowest, highest if highest > lowest else lowest + 1
    )
    cautious = None
    if has_values(table, f"cautious_{value}"):
        cautious = np.full_like(values, np.nan)
        cautious[i, j] = table[f"cautious_{value}"]
    ax = plot_map(values, None, row_names, column_names, scale, ax, cautious)
    if max(values.shape) > MAX_MARKED:
        return ax
    if np.all(table.get("undecided", False)):  # crosses would only hide the colours
        ax.set_title("all undecided", loc="right", fontsize="small")
        return ax
    marks = [(name, table[name], "o") for name in HOLLOW_UNLESS if name in table]
    marks += [(name, where, SYMBOLS[name]) for name, where in _symbols(table)]
    # The marks stand in a corner of their cells, clear of the numbers and each other.
    handles: list[Any] = []
    for number, (name, where, marker) in enumerate(marks):
        where = where & ~np.isnan(table[value])
        x = j[where] + (0.3 if number else -0.3)
        style = {"ls": "", "marker": marker, "mfc": "k", "mec": "w", "mew": 0.5}
        size = 10 if name == "learned" else 6
        label = name.replace("_", " ")
        lines = ax.plot(x, i[where] - 0.3, label=label, ms=size, **style)
        handles += lines if where.any() else []
    if np.isnan(values).any():
        handles += ax.plot([], [], "s", mfc="w", mec=GREY, label="not measured")
    if handles:
        depth = 0.14 + room_for(column_names) / 4  # below the ticks and the label
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, -depth)}
        ax.legend(handles=handles, ncols=3, fontsize="small", **place)
    return ax


def mark_warnings(ax: Any, table: Columns, rows: Array, columns: Array) -> None:
    """Mark each cell of a map whose verdict is withheld, or whose rate is exceeded."""
    marks = [("undecided", SYMBOLS["undecided"], 0.3), ("exceeds_rate", "^", -0.3)]
    for name, marker, shift in marks:
        if (where := np.asarray(table.get(name, False))).any():
            style = {"ls": "", "marker": marker, "mfc": "k", "mec": "w"}
            label = name.replace("_", " ")
            ax.plot(columns[where] + shift, rows[where] - 0.3, label=label, **style)
            ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), fontsize="small")


def _in_order_of_coming(labels: Array) -> tuple[list[str], Array]:
    """Return the distinct labels as they first come, and each label's place."""
    places: dict[str, int] = {}
    codes = [places.setdefault(str(label), len(places)) for label in labels.tolist()]
    return list(places), np.array(codes)


def plot_estimates(labels: Sequence[str], table: Columns, value: str, ax: Any) -> Any:
    """Draw each value with its interval and its chance level, one below the other."""
    if ax is None:
        ax = subplots(size=(6.4, 1.4 + 0.3 * min(len(labels), MAX_TICKS)))[0]
    y = np.arange(len(labels))
    ax.plot(table[value], y, "o", color=BLUE, ms=5)
    if bounds := bounds_of(table, value):
        ax.hlines(y, table[bounds[0]], table[bounds[1]], color=BLUE)
    if has_values(table, f"cautious_{value}"):
        ax.plot(
            table[f"cautious_{value}"], y, "o", color=SKY, mfc="w", label="cautious"
        )
        ax.legend(fontsize="small")
    if has_values(table, random := f"random_{value}"):
        ax.plot(table[random], y + 0.15, "s", color=ORANGE, ms=4, label="random")
        if bounds := bounds_of(table, random):
            ax.hlines(y + 0.15, table[bounds[0]], table[bounds[1]], color=ORANGE)
        ax.legend(fontsize="small")
    if "chance" in table:
        ax.plot(table["chance"], y, "|", color=GREY, label="chance")
        ax.legend(fontsize="small")
    ax.set(ylim=(len(labels) - 0.5, -0.5))
    finish(ax, literal(value), "")
    name_ticks(ax.yaxis, labels)
    return ax
