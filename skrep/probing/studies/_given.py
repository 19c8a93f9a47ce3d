"""Read a study's given columns, and expand them into their curves and products."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import VarianceThreshold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    PolynomialFeatures,
    SplineTransformer,
    StandardScaler,
)

from ..._core._device import to_host
from ..._core._memory import check_memory, float64_bytes
from ..._core._rows import derive, map_rows, row_blocks, side_by_side, subsample
from ..._core._types import Array, Rows
from ..._inputs._arrays import IN_BLOCKS, Kinds, check_matrix, holds_sequences
from ..._inputs._labels import as_array, check_labels, holds_labels
from ..._inputs._targets import named_columns

# Given columns are expanded if they are at most this many. A category counts as one.
MAX_CURVED_COLUMNS = 8
# Each kind of expansion has at most one column for this many rows.
ROWS_PER_COLUMN = 10
# Products are formed among at most this many columns, and have at most this many.
MAX_PRODUCTS = 64
# The products are fitted to at most this many rows.
MAX_FITTED_ROWS = 4096


class Expansion(NamedTuple):
    """The steps from a user's given columns to those of a probe. It holds no rows."""

    categories: Any  # gives each category a column of 0 and 1; None if there are none
    curves: Any  # adds splines and products; None if it would add nothing
    width: int  # of the expanded columns, of which the plain ones are the last

    def before(self, probe: Any, n_units: int) -> Any:
        """Return a fitted probe, made to take a layer and the user's own columns."""
        steps = [step for step in (self.categories, self.curves) if step is not None]
        if not steps:
            return probe
        expand = steps[0] if len(steps) == 1 else make_pipeline(*steps)
        step = FunctionTransformer(partial(with_splines, expand, n_units))
        return make_pipeline(step, probe)


class Given(NamedTuple):
    """The given columns of a study."""

    plain: Rows  # the numbers as they are, and a column for each category
    expanded: Rows
    expansion: Expansion
    n_numbers: int  # the first of the plain columns
    n_columns: int  # as the user gave them


def read_given(given: Any, n_rows: int, *, keeps: Kinds = IN_BLOCKS) -> Given:
    """Validate ``given``. Strings and categoricals are categories, also in a frame."""
    categories, plain, n_numbers, n_columns = _encoded(given, n_rows, keeps)
    width = plain.shape[1]
    expansion = Expansion(categories, None, width)
    as_they_are = Given(plain, plain, expansion, n_numbers, n_columns)
    if n_columns > MAX_CURVED_COLUMNS:
        return as_they_are
    values = map_rows(to_host, plain, width)
    sample = values[subsample(n_rows, MAX_FITTED_ROWS, np.random.default_rng(0))]
    steps = splines(values[:, :n_numbers]) + products(
        sample, n_numbers, n_columns, n_rows
    )
    if not steps:
        return as_they_are
    steps.append(("plain", "passthrough", list(range(width))))
    curves = ColumnTransformer(steps).fit(sample)
    expanded = _expanded(curves, values, plain)
    expansion = Expansion(categories, curves, expanded.shape[1])
    return Given(plain, expanded, expansion, n_numbers, n_columns)


def glance_at_given(given: Any, n_rows: int) -> Rows | None:
    """Return the plain given columns for a study's design, or None if they are bad.

    `read_given` refuses those later, where the error can say more.
    """
    with suppress(ValueError):
        return None if given is None else _encoded(given, n_rows, IN_BLOCKS)[1]
    return None


def _encoded(given: Any, n_rows: int, keeps: Kinds) -> tuple[Any, Rows, int, int]:
    """Return the encoder, the columns, and how many are numbers and how many in all."""
    is_table = hasattr(given, "columns") or isinstance(given, Mapping)
    columns = named_columns(given) if is_table or holds_labels(given) else {}
    is_category = np.array([holds_labels(column) for column in columns.values()])
    if not is_category.any():
        if isinstance(given, Mapping):
            given = np.column_stack([as_array(column) for column in columns.values()])
        plain = check_matrix(given, "given", n_rows=n_rows, keeps=keeps)
        return None, plain, plain.shape[1], plain.shape[1]

    table = np.empty((n_rows, len(columns)), dtype=object)
    width = 0
    for i, (name, column) in enumerate(columns.items()):
        label = f"given[{name!r}]" if len(columns) > 1 else "given"
        if is_category[i]:
            labels, codes = check_labels(column, label, n_rows)
            table[:, i] = labels[codes]
            width += len(labels)
        else:
            table[:, i] = check_matrix(column, label, n_rows=n_rows)[:, 0]
    check_memory(float64_bytes(n_rows * width, 2), f"given, with {width:,} categories,")
    one_hot = OneHotEncoder(
        drop="if_binary", sparse_output=False, handle_unknown="ignore"
    )
    encoder = ColumnTransformer(
        [
            ("numbers", StandardScaler(), np.flatnonzero(~is_category)),
            ("categories", one_hot, np.flatnonzero(is_category)),
        ]
    )
    return (
        encoder,
        encoder.fit_transform(table),
        int((~is_category).sum()),
        len(columns),
    )


def splines(numbers: Array) -> list[Any]:
    """Return a step that makes cubic splines for each column of over two values."""
    n_rows, width = numbers.shape
    budget = n_rows // (ROWS_PER_COLUMN * max(width, 1))
    n_knots = min(round(n_rows**0.25) + 1, budget - 1)
    steps = []
    for i, column in enumerate(numbers.T if n_knots >= 2 else ()):
        if len(np.unique(column)) > 2:
            knots = np.unique(np.quantile(column, np.linspace(0, 1, n_knots)))
            spline = SplineTransformer(knots=knots[:, None], include_bias=False)
            steps.append((str(i), spline, [i]))
    return steps


def products(sample: Array, n_numbers: int, n_columns: int, n_rows: int) -> list[Any]:
    """Return a step for the products of three columns, or of two, if those are few."""
    width = sample.shape[1]
    degrees = range(min(n_columns, 3), 1, -1) if width <= MAX_PRODUCTS else ()
    for degree in degrees:
        if degree > 2 and width > MAX_CURVED_COLUMNS:
            continue
        centre = [("numbers", StandardScaler(), slice(n_numbers))]
        multiply = make_pipeline(
            ColumnTransformer(centre, remainder="passthrough"),
            PolynomialFeatures((2, degree), interaction_only=True, include_bias=False),
        )
        n_live = np.count_nonzero(np.ptp(multiply.fit_transform(sample), axis=0))
        if 0 < n_live <= min(n_rows // ROWS_PER_COLUMN, MAX_PRODUCTS):
            # Two categories of one column never go together.
            step = make_pipeline(multiply, VarianceThreshold())
            return [("products", step, list(range(width)))]
    return []


def _expanded(curves: ColumnTransformer, values: Array, plain: Rows) -> Rows:
    """Return what `curves` makes of the given columns, without large copies."""
    n_rows, width = values.shape
    n_curves = curves.transform(values[:1]).shape[1] - width
    added = np.empty((n_rows, n_curves), np.float32)  # they are of about unit size
    for block in row_blocks(n_rows, 8 * (n_curves + width**2)):
        added[block] = curves.transform(values[block])[:, :n_curves]
    with np.errstate(over="ignore"):
        fits_float32 = np.array_equal(values.astype(np.float32), values)
    dtype = np.float32 if fits_float32 else np.float64
    return derive(side_by_side, [added, plain], n_curves + width, dtype)


def with_splines(expand: Any, n_units: int, X: Any) -> Array | list[Any]:
    """Expand the given columns, which follow the units of each row or token."""
    if holds_sequences(X):
        return [with_splines(expand, n_units, tokens) for tokens in X]
    values = as_array(X)
    units = check_matrix(values[:, :n_units], "X").astype(float)
    first = expand[0] if hasattr(expand, "steps") else expand
    has_categories = "categories" in first.named_transformers_
    given = values[:, n_units:].astype(object if has_categories else float)
    return np.hstack([units, expand.transform(given)])
