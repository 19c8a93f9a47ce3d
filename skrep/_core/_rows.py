"""Read rows block by block, so that no array is ever copied whole."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from ._device import (
    TensorRows,
    as_type,
    device_of,
    dtype_of,
    is_accelerator,
    is_tensor,
    namespace,
    to_host,
    together,
    zeros,
)
from ._linalg import dot_rows
from ._memory import float64_bytes, memory_limit
from ._sparse import SparseRows, check_dense_form
from ._types import Array, Matrix, Rows

T = TypeVar("T")

# A block is multiplied at once. It has enough rows to keep BLAS busy, and few enough
# for a float32 sum over them to stay accurate.
BLOCK_SIZE = 2**21
MAX_BLOCK_ROWS = 4096

# A GPU would finish such a block sooner than it is given the next.
ACCELERATOR_BLOCK_SIZE = 2**25

# A block that is this many times smaller stays in a core's cache between operations.
BLOCKS_PER_CACHE = 16

# A chunk is visited once for all sets of rows, while it is in the page cache.
CHUNK_SIZE = 2**27

# Derived rows with up to this many values are computed once and kept, unless they
# take more than this share of the memory limit.
KEPT_SIZE = 2**25
KEPT_SHARE = 1 / 4


def row_blocks(
    n_rows: int, width: int, rows: Array | None = None, *, at_least: int = 1
) -> Iterator[Any]:
    """Yield selectors that cover `rows`, or all `n_rows`, in blocks of even size."""
    total = n_rows if rows is None else len(rows)
    step = min(max(BLOCK_SIZE // max(width, 1), at_least), MAX_BLOCK_ROWS)
    n_blocks = -(-total // step)
    for i in range(n_blocks):
        block = slice(i * total // n_blocks, (i + 1) * total // n_blocks)
        yield block if rows is None else rows[block]


def block_size(X: Any) -> int:
    """Return how many values to work on at once, where some rows or an array lie."""
    return ACCELERATOR_BLOCK_SIZE if is_accelerator(device_of(X)) else BLOCK_SIZE


def blocks_of(
    X: Rows, rows: Array | None = None, width: int | None = None
) -> Iterator[Any]:
    """Yield selectors that cover X or its `rows`, at `width` values a row."""
    width = max(X.shape[1] if width is None else width, 1)
    return row_blocks(X.shape[0], width, rows, at_least=max(block_size(X) // width, 1))


def cached_blocks(X: Rows, rows: Array | None = None) -> Iterator[Any]:
    """Yield blocks that stay in a core's cache, or whole ones for rows on a device."""
    factor = BLOCKS_PER_CACHE if device_of(X) is None else 1
    return blocks_of(X, rows, factor * X.shape[1])


def work_dtype(*views: Rows) -> type[np.floating]:
    """Return float32 if every view is a float of at most 32 bits, else float64."""
    single = all(d.kind == "f" and d.itemsize <= 4 for d in map(dtype_of, views))
    return np.float32 if single else np.float64


def is_in_memory(rows: Rows) -> bool:
    """Tell whether rows can be read in any order, by column too, at no cost."""
    return isinstance(rows, np.ndarray | TensorRows | SparseRows)


def read(block: Rows | Matrix) -> Matrix:
    """Return finite rows as an array or a tensor, with float16 widened to float32."""
    if isinstance(block, TensorRows):
        return block.tensor()
    if isinstance(block, Derived):
        block = block.compute()
    if is_tensor(block):
        return block
    values = np.asarray(block)
    return widen_float16(values) if values.dtype == np.float16 else values


def rows_of_matrix(matrix: Matrix) -> Rows:
    """Return an array or a tensor as rows."""
    return TensorRows(matrix, matrix.device) if is_tensor(matrix) else matrix


class RemoteRows:
    """The base of rows that live on a cluster, and are worked on there."""


def find_remote(*views: Rows | None) -> Any:
    """Return the first view whose rows live on a cluster, or None."""
    return next((view for view in views if isinstance(view, RemoteRows)), None)


@dataclass(frozen=True, eq=False)
class Derived:
    """Rows that are computed from the same rows of `sources` when they are read."""

    function: Callable[..., Array]
    sources: tuple[Rows, ...]
    width: int
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the whole result."""
        return self.sources[0].shape[0], self.width

    @property
    def device(self) -> Any:
        """Where the sources lie."""
        return device_of(*self.sources)

    def __getitem__(self, rows: Any) -> "Derived":
        return replace(self, sources=tuple(source[rows] for source in self.sources))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(to_host(self.compute()), dtype)

    def compute(self) -> Matrix:
        """Return the rows, on the device if `function` leaves them there."""
        values = None
        width = self.width + sum(source.shape[1] for source in self.sources)
        for block in blocks_of(self, width=width):
            part = self.function(*(read(source[block]) for source in self.sources))
            if values is None:
                values = zeros(self.shape, self.dtype, device_of(part))
            values[block] = part
        return np.empty(self.shape, self.dtype) if values is None else values


def derive(
    function: Callable[..., Array], sources: Sequence[Rows], width: int, dtype: Any
) -> Rows:
    """Apply a row-wise function: lazily if the result is large and tall."""
    rows = Derived(function, tuple(sources), width, np.dtype(dtype))
    if (remote := find_remote(*sources)) is not None:
        return remote.derive(rows)
    if not is_worth_keeping(*rows.shape):
        return rows
    if SparseRows in map(type, sources):
        check_dense_form(*rows.shape, dtype)
    return rows_of_matrix(rows.compute())


def is_worth_keeping(n_rows: int, width: int) -> bool:
    """Tell whether rows are few enough, or wide enough, to be held in memory."""
    most = min(KEPT_SIZE, KEPT_SHARE * memory_limit() / float64_bytes(1))
    return n_rows * width <= most or n_rows <= 4 * width


def side_by_side(*blocks: Matrix) -> Matrix:
    """Join the columns of several blocks of the same rows."""
    dtype = work_dtype(*blocks)
    moved = together(*(as_type(block, dtype) for block in blocks))
    return namespace(moved[0]).concat(moved, axis=1)


def some_columns(X: Rows, columns: slice) -> Rows:
    """Return a range of the columns."""
    if isinstance(X, np.ndarray | TensorRows):
        return X[:, columns]
    width = len(range(X.shape[1])[columns])
    return derive(itemgetter((slice(None), columns)), [X], width, X.dtype)


def map_rows(function: Callable[[Matrix], Matrix], X: Rows, width: int) -> Array:
    """Return a row-wise function of X, as a float64 array of shape (n, width)."""
    return np.asarray(derive(function, [X], width, float))


def reduce_rows(
    views: Sequence[Rows | None],
    jobs: Sequence[tuple[Callable[..., T], Array | None]],
    merge: Callable[[Sequence[T]], T],
) -> list[T]:
    """Summarise several sets of rows in one pass over `views`.

    A job is a function and its rows (None for all of them, else at least one). The
    function is called as ``function(*chunks_of_views, rows=rows_in_the_chunk)``, and
    `merge` joins its results from several chunks.
    """
    jobs = [(f, rows if rows is None else ascending(rows)) for f, rows in jobs]
    if (remote := find_remote(*views)) is not None:
        return remote.reduce_chunks(views, partial(_jobs_within, jobs), merge)
    first: Any = views[0]
    step = max(CHUNK_SIZE // first.shape[1], MAX_BLOCK_ROWS)
    totals: dict[int, T] = {}
    for start in range(0, first.shape[0], step):
        chunks = [v if v is None else v[start : start + step] for v in views]
        for i, job in _jobs_within(jobs, start, start + step):
            part = job(*chunks)
            totals[i] = merge([totals[i], part]) if i in totals else part
    return [totals[i] for i in range(len(jobs))]


def take_rows(X: Rows, rows: Array, columns: slice = slice(None)) -> Array:
    """Return a copy of a few rows, in the order given, wherever the array lives."""
    distinct, places = np.unique(rows, return_inverse=True)
    (found,) = reduce_rows(
        [X], [(partial(_take, columns=columns), distinct)], np.vstack
    )
    return found[places]


def _take(X: Rows, *, rows: Array, columns: slice) -> Array:
    if is_in_memory(X):
        return np.asarray(X[:, columns][rows])
    blocks = blocks_of(X, rows)
    return np.vstack([to_host(read(X[block])[:, columns]).copy() for block in blocks])


def spread_columns(width: int, at_most: int) -> slice:
    """Return up to `at_most` columns at even steps."""
    return slice(0, width, -(-width // at_most))


def ascending(rows: Array) -> Array:
    """Return row numbers in order, with no copy if they already are."""
    return rows if (rows[1:] >= rows[:-1]).all() else np.sort(rows)


def _jobs_within(
    jobs: Sequence[tuple[Callable[..., T], Array | None]], start: int, stop: int
) -> Iterator[tuple[int, Callable[..., T]]]:
    """Yield the jobs that have rows in a chunk, bound to those rows."""
    for i, (function, rows) in enumerate(jobs):
        if rows is not None:
            low, high = np.searchsorted(rows, [start, stop])
            rows = rows[low:high] - start
        if rows is None or len(rows):
            yield i, partial(function, rows=rows)


def subsample(n_rows: int, at_most: int, rng: np.random.Generator) -> Array:
    """Return all rows, or a random `at_most` of them, ascending."""
    if n_rows <= at_most:
        return np.arange(n_rows)
    return np.sort(rng.choice(n_rows, at_most, replace=False))


def unit_rows(
    X: Matrix,
    name: str | None = None,
    problem: str = "is all zeros",
    first_row: int = 0,
) -> Matrix:
    """Return float64 rows of length 1.

    A row of zeros stays as it is. In a user's array, which has a `name`, it is refused.
    """
    xp = namespace(X)
    X = xp.asarray(X, dtype=xp.float64)
    peaks = xp.max(xp.abs(X), axis=-1, keepdims=True)
    if name is not None and not peaks.all():
        raise ValueError(
            f"Row {first_row + int(peaks.argmin())} of {name} {problem}, so it has no "
            "direction to compare."
        )
    X = X / xp.where(peaks > 0, peaks, 1)  # so that no square overflows
    X /= xp.sqrt(dot_rows(X, X))[..., None].clip(min=1)
    return X


def widen_float16(block: Array) -> Array:
    """Return finite float16 values as float32."""
    # NumPy's cast branches on every zero, which makes it five times as slow on ReLU
    # layers. This moves the bits into place, and then corrects the exponent's bias.
    bits = block.view(np.int16).astype(np.int32)
    bits <<= 13
    bits &= ~0x7000_0000
    wide = bits.view(np.float32)
    wide *= np.float32(2.0**112)
    return wide
