"""The one kind of result: a table, with its evidence, cautions and settings."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import fields
from html import escape
from textwrap import fill
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from .._compat import Versioned
from .._core._types import Array
from .._inputs._options import check_option
from .._study.metrics._scoring import metric_title
from ..exceptions import Caution, abridged
from ._lines import plot_lines
from ._plots import Curve, Drawing, plot_curves, plot_estimates
from ._tables import (
    Columns,
    Table,
    bounds_of,
    columns_of,
    has_values,
    printable,
    rows_of,
    split_by,
)

# A result that would print more lines or cells than this prints a summary.
MAX_LINES = 120
MAX_CELLS = 1500
# A summary has at most this many rows of medians, and this many of the highest rows.
MAX_MEDIANS = 12
N_HIGHEST = 8

COLUMNS_OF_KIND = {"dots": (), "map": ("row", "column"), "lines": ("layer",)}


class Report(Versioned):
    """The result of a study. It prints as a table, in a notebook too.

    Every result of skrep is a Report, and a study of your own can return one. Its first
    column of floats is the main value, and columns such as ``score_low`` and
    ``score_high`` are an interval. A plot by layer also draws ``chance``,
    ``untrained``, ``inputs`` and ``shuffled``. Hundreds of layers or targets give a
    summary.

    Parameters
    ----------
    table : mapping of str to array-like of shape (n_rows,)
        The columns. Those named ``layer`` and ``target`` say what a row is about.
    cautions : list of Caution, default=()
        What limits the numbers.
    evidence : mapping, default=None
        What intervals and paired differences are computed from.
    settings : mapping of str to object, default=None
        How the study was made. Each is also an attribute. A ``ceiling`` of two numbers
        is drawn as a band.
    title : str, default=""
        The heading of the table.
    notes : list of str, default=()
        Sentences that are printed below it.
    kind : {"dots", "map", "lines"}, default="dots"
        How it is drawn. "dots" has one for each row, and "map" places them by the
        columns ``row`` and ``column``. "lines" has one for each ``layer``, along `x`.
    x : str, default=None
        The column that lines run along.

    See Also
    --------
    probe_layers : Returns a Report with further methods.

    Examples
    --------
    >>> from skrep import Report
    >>> Report({"layer": ["early", "late"], "score": [0.6, 0.9], "chance": [0.5, 0.5]})
    Report
    layer  score  chance
    early  0.600   0.500
    late   0.900   0.500
    """

    if TYPE_CHECKING:  # a subclass has each of these as a field or as a property

        @property
        def table(self) -> dict[str, Array]: ...
        @property
        def cautions(self) -> Sequence[Caution]: ...

    # The column for each of whose values there is a table, and a panel in the plot.
    _split_by: ClassVar[str] = "target"
    # The columns that are drawn beside the main value, and their names in the legend.
    _beside: ClassVar[dict[str, str]] = {
        name: name for name in ("untrained", "shuffled", "inputs", "chance")
    }

    # A result with two readings holds the second, and the question that settles them.
    cautious: Any = None
    _question = ""
    # Whether the main value depends on the design, and not only its interval.
    _has_cautious_value: ClassVar[bool] = True

    _heading = ""
    _drawing_options: ClassVar[Mapping[str, Any]] = {}  # the fields of its `Drawing`

    def __init__(
        self,
        table: Mapping[str, Any],
        *,
        cautions: Iterable[Caution] = (),
        evidence: Mapping[Any, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
        title: str = "",
        notes: Iterable[str] = (),
        kind: str = "dots",
        x: str | None = None,
    ) -> None:
        columns = {str(name): np.asarray(column) for name, column in table.items()}
        shapes = {column.shape for column in columns.values()}
        if len(shapes) != 1 or len(min(shapes)) != 1 or min(shapes) == (0,):
            raise ValueError(
                f"table must hold 1-D columns of one length, got the shapes {shapes}."
            )
        needed = COLUMNS_OF_KIND[check_option(kind, "kind", COLUMNS_OF_KIND)]
        for name in [*needed, x] if kind == "lines" else needed:
            if name not in columns:
                role = "x to name a column" if name == x else f"a column {name!r}"
                raise ValueError(f"kind={kind!r} needs {role}; got {list(columns)}.")
        settings = dict(settings or {})
        vars(self).update(
            {"chance": columns["chance"]} if "chance" in columns else {},
        )
        vars(self).update(
            {name: settings[name] for name in settings if not hasattr(Report, name)},
            table=columns,
            cautions=tuple(cautions),
            evidence=dict(evidence or {}),
            settings=settings,
            notes=tuple(notes),
            _heading=title,
            _drawing_options={"kind": kind, "x": x, "band": settings.get("ceiling")},
        )

    def to_frame(self) -> Any:
        """Return the table as a DataFrame; needs pandas.

        Returns
        -------
        DataFrame
            The columns of ``table``.
        """
        import pandas as pd

        return pd.DataFrame(self.table)

    def plot(self, ax: Any = None) -> Any:
        """Plot the main value with its interval and baselines; needs the plot extra.

        There is a panel for each target, or one map of more than 24, and the legend
        names the marks of the verdicts. A line joins layers whose names count up, as
        "h.1" and "h.4" do.

        Parameters
        ----------
        ax : Axes or sequence of Axes, default=None
            One Axes for all panels, or one for each. None makes a new figure.

        Returns
        -------
        Axes or ndarray of Axes
            The Axes drawn on; an array if there are several.
        """
        return self._draw(ax)

    def __repr__(self) -> str:
        tables, notes = self._printed()
        lines = (fill(printable(note), 88, subsequent_indent="  ") for note in notes)
        return "\n\n".join(
            [*(table.text() for table in tables), "\n".join(lines)]
        ).rstrip()

    def _repr_html_(self) -> str:
        tables, notes = self._printed()
        paragraphs = "".join(f"<p>{escape(note)}</p>" for note in notes)
        return f"<div>{''.join(table.html() for table in tables)}{paragraphs}</div>"

    # Subclasses change what is shown through the methods from here on.

    @property
    def _drawing(self) -> Drawing:
        """How it is drawn."""
        return Drawing(**self._drawing_options)

    @property
    def _value(self) -> str:
        """The name of the main column."""
        for name, column in self.table.items():
            if column.dtype.kind == "f" and name != self._drawing.x:
                return name
        raise ValueError("The table has no column of floats to draw.")

    @property
    def _cautious_column(self) -> dict[str, Array]:
        """The main value in the cautious reading, or NaN, under its column's name."""
        report = self if self.cautious is None else self.cautious
        values = report._values * (np.nan if self.cautious is None else 1)
        return {f"cautious_{self._value}": values} if self._has_cautious_value else {}

    @property
    def _values(self) -> Array:
        """The main column."""
        return self.table[self._value]

    def _with(self, **attributes: Any) -> Self:
        """Return a copy that has other attributes."""
        report = copy(self)
        vars(report).update(attributes)
        return report

    def _with_table(self, table: Columns) -> Self:
        """Return a copy that has the columns of two joined readings."""
        columns: dict[str, Array] = {}
        for name, column in table.items():
            columns.setdefault(name, column)
            if name == (bounds_of(table, self._value) or [self._value])[-1]:
                columns |= self._cautious_column
        return self._with(table=columns)

    def _headers(self, table: Columns) -> Mapping[str, str]:
        """Return the header of each column that is printed."""
        hidden = {self._split_by, "metric"}
        hidden.update(*(bounds_of(table, name) or () for name in table))
        if "layer" in table:
            hidden.update(["row", "column"])
        shown = {name: name for name in table if name not in hidden}
        return shown | {
            name: "cautious" for name in shown if name.startswith("cautious_")
        }

    def _worded(self, table: Columns) -> Columns:
        """Return some rows as they are printed, which may be plainer than they are."""
        return table

    def _title(self, name: str, table: Columns) -> str:
        """Return the heading of the table of one target."""
        if "metric" in table and table["metric"][0]:
            return f"{name or self._heading} ({metric_title(table['metric'][0])})"
        return name or self._heading or type(self).__name__

    def _notes(self) -> Sequence[str]:
        """Return the sentences that follow the tables, before the cautions."""
        return [*self._design_note(), *getattr(self, "notes", ())]

    def _design_note(self) -> list[str]:
        """Return the sentence that says what was assumed, if the result has one."""
        design = getattr(self, "design", "")
        notes = [f"Design: {design}."] if design else []
        if self.cautious is not None:
            second = getattr(self.cautious, "design", "")
            notes.append(
                "The rows may depend on each other, so they were also read cautiously"
                f"{f', as {second}' * bool(second)}. Intervals span both readings, and "
                "a finding holds in both."
            )
        return notes

    def _tables(self) -> list[Table]:
        if "layer" not in self.table:
            headers = {"target": "target", **self._headers(self.table)}
            return [Table.of(type(self).__name__, self.table, headers)]
        return [
            Table.of(self._title(name, part), self._worded(part), self._headers(part))
            for name, part in self._parts().items()
        ]

    def _curves(self) -> list[Curve]:
        curves = []
        for name, part in self._parts().items():
            label = metric_title(part["metric"][0]) if "metric" in part else self._value
            if self._value == "difference":
                label = f"difference in {label}"
            beside = {
                text: part[key] for key, text in self._beside.items() if key in part
            }
            if has_values(part, cautious := f"cautious_{self._value}"):
                beside["cautious"] = part[cautious]
            curves.append(Curve(name, label, part, self._value, beside))
        return curves

    def _draw(self, ax: Any) -> Any:
        drawing = self._drawing
        if drawing.kind == "lines":
            return plot_lines(self._curves(), drawing, ax)
        if drawing.kind == "map" or "layer" in self.table:
            return plot_curves(self._curves(), ax, drawing)
        return plot_estimates(_row_labels(self.table), self.table, self._value, ax)

    def _parts(self) -> Mapping[str, Columns]:
        if self._split_by not in self.table:
            return {"": self.table}
        return {
            str(k): part for k, part in split_by(self.table, self._split_by).items()
        }

    def _printed(self) -> tuple[list[Table], list[str]]:
        tables = self._tables()
        notes = [
            *self._notes(),
            *(f"Caution: {caution}" for caution in abridged(self.cautions)),
        ]
        n_lines = sum(len(table.rows) + 3 for table in tables)
        n_cells = sum(len(table.rows) * len(table.header) for table in tables)
        is_long = n_lines > MAX_LINES or n_cells > MAX_CELLS
        if is_long and any(column.dtype.kind == "f" for column in self.table.values()):
            return self._summary(), ["Every row is in .table and .to_frame().", *notes]
        return tables, notes

    def _summary(self) -> list[Table]:
        """Return the medians of the columns that are printed, and the highest rows."""
        table = self.table
        first = "model" if any(table.get("model", ())) else "layer"
        keys = [key for key in (first, self._split_by) if key in table]
        headers = {key: key for key in keys} | dict(self._headers(table))
        counts = {key: len(set(table[key].tolist())) for key in keys}
        size = " × ".join(
            f"{count:,} {key}s" for key, count in counts.items() if count > 1
        )
        size = size or f"{len(table[self._value]):,} rows"

        # Medians over different metrics would mean nothing.
        few = [key for key in keys if 1 < counts[key] <= MAX_MEDIANS]
        by = few[0] if few else None
        if len(set(table.get("metric", np.empty(0)).tolist()) - {""}) > 1:
            by = "metric"
        parts = split_by(table, by) if by else {"all": table}
        medians = columns_of(
            [
                {"of": str(name), **_medians(part, headers)}
                for name, part in parts.items()
            ]
        )
        order = np.argsort(-table[self._value], kind="stable")
        highest = self._worded(rows_of(table, order[:N_HIGHEST]))
        return [
            Table.of(
                f"{size}: medians and counts", medians, {"of": by or "", **headers}
            ),
            Table.of(f"The rows with the highest {self._value}", highest, headers),
        ]


class ChanceByRow(Report):
    """A result whose table has a chance level in each row."""

    @property
    def chance(self) -> Array:
        """The column ``chance`` of the table."""
        return self.table["chance"]


class ByLayer(ChanceByRow):
    """A result with a row for each of a user's layers, which pairs may name."""

    def _draw(self, ax: Any) -> Any:
        drawing = self._drawing
        if "column" in self.table:  # as `Layers.columns_for` gives it for a pair
            drawing = drawing._replace(kind="map")
        return plot_curves(self._curves(), ax, drawing)


class SingleNumbers(Report):
    """A result whose fields are single numbers, which make a table of one row."""

    @property
    def table(self) -> dict[str, Array]:
        """The single values, as columns with one row."""
        return columns_of([self._single_values()])

    def _single_values(self) -> dict[str, Any]:
        values = single_values(self)
        if self.cautious is not None and self._has_cautious_value:
            values[f"cautious_{self._value}"] = getattr(self.cautious, self._value)
        return values

    def _with_table(self, table: Columns) -> Self:
        names = table.keys() & single_values(self)
        return self._with(**{name: table[name].item() for name in names})

    def _tables(self) -> list[Table]:
        rows = [(name, _single(column[0])) for name, column in self.table.items()]
        return [Table(type(self).__name__, ["name", "value"], rows)]

    def _draw(self, ax: Any) -> Any:
        names = [
            name for name, column in self.table.items() if column.dtype.kind == "f"
        ]
        values = np.array([self.table[name][0] for name in names])
        return plot_estimates(names, {"value": values}, "value", ax)


def single_values(result: Any) -> dict[str, Any]:
    """Return the fields of a result that hold one number, word or flag."""
    values = {field.name: getattr(result, field.name) for field in fields(result)}
    return {
        name: value
        for name, value in values.items()
        if (np.isscalar(value) or value is None) and name != "design"
    }


def _row_labels(table: Columns) -> list[str]:
    """Name rows by the first column that does not hold floats, or by their numbers."""
    columns = list(table.values())
    names = (column for column in columns if column.dtype.kind != "f")
    return next(names, np.arange(len(columns[0]))).astype(str).tolist()


def _medians(table: Columns, names: Iterable[str]) -> dict[str, Any]:
    """Return the median of each column of numbers, and a count of each flag."""
    row: dict[str, Any] = {}
    for name in names:
        if has_values(table, name) and table[name].dtype.kind == "f":
            row[name] = float(np.nanmedian(table[name]))
        elif name == "undecided" and not np.any(table.get(name)):
            continue
        elif name in table and table[name].dtype.kind == "b":
            row[name] = f"{table[name].sum():,} of {len(table[name]):,}"
    return row


def _single(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
