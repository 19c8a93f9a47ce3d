"""Read rows block by block, so that no array is ever copied whole."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ._types import Array, Rows

T = TypeVar("T")

# A block is multiplied at once. It has enough rows to keep BLAS busy, and few enough
# for a float32 sum over them to stay accurate.
BLOCK_SIZE = 2**21
MAX_BLOCK_ROWS = 4096

# A chunk is visited once for all sets of rows, while it is in the page cache.
CHUNK_SIZE = 2**27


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


def work_dtype(*views: Rows) -> type[np.floating]:
    """Return float32 if every view is a float of at most 32 bits, else float64."""
    single = all(v.dtype.kind == "f" and v.dtype.itemsize <= 4 for v in views)
    return np.float32 if single else np.float64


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
    first: Rows = views[0]
    n_rows = first.shape[0]
    step = max(CHUNK_SIZE // first.shape[1], MAX_BLOCK_ROWS)
    jobs = [(f, rows if rows is None else _ascending(rows)) for f, rows in jobs]
    totals: dict[int, T] = {}
    for start in range(0, n_rows, step):
        chunks = [v if v is None else v[start : start + step] for v in views]
        for i, job in _jobs_within(jobs, start, start + step):
            part = job(*chunks)
            totals[i] = merge([totals[i], part]) if i in totals else part
    return [totals[i] for i in range(len(jobs))]


def _ascending(rows: Array) -> Array:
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


def split_into_cells(
    n_rows: int, sets: Sequence[Array], max_cells: int
) -> tuple[list[Array], Array] | None:
    """Cut rows into the fewest cells of which every set is a union.

    Returns the rows of each cell, and how often each set holds each cell, of shape
    ``(n_sets, n_cells)``. Returns None if that takes more than `max_cells`.
    """
    cell_of_row = np.zeros(n_rows, dtype=np.intp)
    times = np.zeros((0, 1), dtype=np.intp)
    for rows in sets:
        repeats = np.bincount(rows, minlength=n_rows)
        base = repeats.max() + 1
        keys = cell_of_row * base + repeats
        present = np.bincount(keys) > 0
        if present.sum() > max_cells:
            return None
        cell_of_row = (np.cumsum(present) - 1)[keys]
        parent, repeat = np.divmod(np.flatnonzero(present), base)
        times = np.vstack([times[:, parent], repeat])
    used = np.flatnonzero(times.any(axis=0))
    return [np.flatnonzero(cell_of_row == cell) for cell in used], times[:, used]
