"""Validate and convert input arrays.

Arrays keep their storage: nothing here copies or converts a numeric NumPy array, so
memory-mapped and half-precision layers stay as they are until a block is read.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array, get_tags
from sklearn.utils.validation import validate_data

from .._core._device import TensorRows, device_for, is_tensor, to_device
from .._core._memory import check_memory, memory_limit
from .._core._rows import row_blocks
from .._core._sequences import Sequences, as_matrix
from .._core._sparse import SparseRows
from .._core._types import Array, Rows
from ._dask import DaskRows, checked_rows

# The bytes that a job needs for an input of n rows and d columns.
Cost = Callable[[int, int], float]

# The kinds of rows, beside arrays, that a job can work on as they are. It gets any
# other kind as an array.
Kinds = Collection[type]
IN_MEMORY: Kinds = (SparseRows, TensorRows)
IN_BLOCKS: Kinds = (SparseRows, TensorRows, DaskRows)

# An array that takes more of the memory limit is moved to a device block by block.
MAX_MOVED_SHARE = 0.25


def is_dask(data: Any) -> bool:
    """Tell whether `data` is a Dask array, without importing Dask."""
    module = sys.modules.get("dask.array")
    return module is not None and isinstance(data, module.Array)


def unwrap(data: Any) -> Any:
    """Turn a tensor, or a list of them, into NumPy; leave anything else as it is."""
    if isinstance(data, list | tuple) and data and is_tensor(data[0]):
        return [unwrap(item) for item in data]
    if is_tensor(data):
        is_bfloat = data.dtype == sys.modules["torch"].bfloat16
        return (data.float() if is_bfloat else data).numpy(force=True)
    if np.ma.isMaskedArray(data) and np.ma.is_masked(data):
        raise ValueError("Masked entries are missing values; drop or fill them first.")
    return data


def holds_sequences(data: Any) -> bool:
    """Tell whether each row of some data is a matrix, as a sequence of tokens is."""
    if isinstance(data, Sequences):
        return True
    is_column = getattr(data, "ndim", 0) == 1 and data.dtype == object
    if not (isinstance(data, list | tuple) or is_column):
        return getattr(data, "ndim", 0) == 3
    # The first may be an empty list, which is refused later.
    rows = (unwrap(row) for row in data if not hasattr(row, "__len__") or len(row))
    first: Any = next(rows, np.empty((0, 0)) if len(data) else None)
    return not isinstance(first, Sequences) and np.ndim(first) == 2


def as_numbers(data: Any) -> Array:
    """Return an array; nullable pandas columns with nothing missing become numbers."""
    array = np.asarray(unwrap(data))
    is_frame = hasattr(data, "dtypes") and array.dtype == object
    return np.array(array.tolist()) if is_frame else array


def stack_vectors(data: Any) -> Any:
    """Turn a table's column that has a vector in each row into a matrix.

    That is how pandas, polars and pyarrow read embeddings from Parquet.
    """
    if isinstance(data, list | tuple) or not hasattr(data, "__array__"):
        return data
    is_column = len(getattr(data, "shape", (0,))) == 1 or data.shape[1:] == (1,)
    if not is_column or is_tensor(data):
        return data
    cells = np.asarray(data)
    if cells.dtype != object or not cells.size:
        return data
    cells = cells.ravel()
    if not any(np.ndim(cell) == 1 for cell in cells[:100]):
        return data
    for row, cell in enumerate(cells):
        if np.shape(cell) != np.shape(cells[0]):
            raise ValueError(
                f"row {row} has the shape {np.shape(cell)}, and row 0 has "
                f"{np.shape(cells[0])}; expected a vector of one length in each."
            )
    return np.stack(list(cells))


def _check_chunk(X: Array, first_row: int, *, name: str) -> Array:
    return check_finite(np.asarray(unwrap(X)), first_row, name=name)


def check_finite(X: Array, first_row: int = 0, *, name: str) -> Array:
    """Raise an error that names the first row of a 2-D array with NaN or infinity."""
    if X.dtype.kind == "f":
        for block in row_blocks(*X.shape):
            if X.dtype == np.float16:  # isfinite would convert each value first
                finite = X[block].view(np.uint16) & 0x7C00 != 0x7C00
            else:
                finite = np.isfinite(X[block])
            if not finite.all():
                row, column = np.argwhere(~finite)[0] + [block.start, 0]
                what = "NaN" if np.isnan(X[row, column]) else "infinity"
                raise ValueError(
                    f"{name} contains {what}, first in row {first_row + row}; "
                    "expected finite numbers."
                )
    return X


def check_n_rows(found: int, expected: int | None, name: str) -> None:
    """Raise an error unless `name` has the expected number of rows."""
    if expected is not None and found != expected:
        raise ValueError(
            f"{name} has {found} rows; expected {expected}, one for each sample."
        )


def as_rows(data: Any, name: str, n_rows: int | None = None) -> Rows:
    """Settle the kind of a user's data of shape (n, ...), and flatten it to (n, d).

    No value is read or moved. `check_matrix` does that too.
    """
    if isinstance(data, Mapping) and not sparse.issparse(data):
        raise TypeError(
            f"{name} is a mapping, but this takes one array. Pass one of its layers. "
            "For all layers at once, use describe_layers, probe_layers or "
            "similarity_matrix."
        )
    if isinstance(data, SparseRows | TensorRows | DaskRows):
        rows: Rows = data
    elif _is_left_to_torch(data):
        rows = TensorRows(data.detach().reshape(len(data), -1), data.device)
    else:
        rows = _flattened(data if is_dask(data) else _as_numeric(data, name), name)
    check_n_rows(rows.shape[0], n_rows, name)
    return rows


def _is_left_to_torch(data: Any) -> bool:
    """Tell whether `data` is a dense tensor of floats that NumPy is not to get."""
    if not is_tensor(data) or data.is_nested or not (data.ndim and data.numel()):
        return False
    is_dense = data.layout == sys.modules["torch"].strided
    is_float = data.is_floating_point() and data.itemsize > 1
    return is_dense and is_float and device_for(data) is not None


def _as_numeric(data: Any, name: str) -> Any:
    """Return an array or a sparse matrix."""
    try:
        return check_array(
            unwrap(stack_vectors(as_matrix(data))),
            accept_sparse=["csr", "coo"],
            ensure_2d=False,
            allow_nd=True,
            ensure_all_finite=False,
        )
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        problem = f"{name} must be an array of numbers: {error}"
        if isinstance(data, list) and data and getattr(data[0], "ndim", 0) == 2:
            problem += " For sequences, pass probe=SequenceProbe(), or pool them."
        raise kind(problem) from error


def _flattened(X: Any, name: str) -> Rows:
    """Return the rows of a NumPy, SciPy or Dask array."""
    if sparse.issparse(X):
        return SparseRows.of(X if X.ndim == 2 else X.reshape(X.shape[0], -1))
    if np.isnan(X.size):
        raise ValueError(f"{name} has unknown chunk sizes; call compute_chunk_sizes().")
    if not X.size:
        raise ValueError(f"{name} has shape {X.shape}; expected rows and columns.")
    if X.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold numbers, got dtype {X.dtype}.")
    if is_dask(X):
        return checked_rows(X, partial(_check_chunk, name=name))
    return np.asarray(X.reshape(X.shape[0], -1))


def check_matrix(
    data: Any,
    name: str,
    *,
    n_rows: int | None = None,
    cost: Cost | None = None,
    keeps: Kinds = (),
    sparse_cost: Cost | None = None,
) -> Any:
    """Return a user's data as finite rows: an array, unless the job `keeps` its kind.

    A job that would take too much memory is refused before any value is read. One that
    keeps `TensorRows` gets them on the device that the settings name, if they name one.
    """
    X = as_rows(data, name, n_rows)
    n, d = X.shape
    is_kept = isinstance(X, (np.ndarray, *keeps))
    device = None
    if TensorRows in keeps and isinstance(X, np.ndarray | TensorRows):
        device = device_for(X.values if isinstance(X, TensorRows) else X)

    cost = sparse_cost if sparse_cost and isinstance(X, SparseRows) else cost
    # A cluster always works in feature space, as if there were rows enough.
    n_worked = max(n, d) if is_kept and isinstance(X, DaskRows) else n
    needed = cost(n_worked, d) if cost else 0
    must_be_built = not is_kept and not isinstance(X, TensorRows)
    needed += n * d * X.dtype.itemsize if must_be_built else 0
    form = ", in dense form" if must_be_built and isinstance(X, SparseRows) else ""
    check_memory(needed, f"{name} ({n:,} rows × {d:,} columns{form})", device=device)

    if not is_kept:
        X = unwrap(X.values) if isinstance(X, TensorRows) else np.asarray(X)
    if device is not None:
        X = _moved(X, device)
    _check_values(X, name)
    return X


def _moved(X: Any, device: Any) -> TensorRows:
    """Return rows on a device. They go there once, if there is room."""
    rows = TensorRows(X.values if isinstance(X, TensorRows) else X, device)
    if is_tensor(rows.values) and rows.values.device == device:
        return rows
    if rows.values.nbytes > MAX_MOVED_SHARE * memory_limit(device):
        return rows
    is_half = rows.values.itemsize == 2 and rows.dtype == np.float32
    tensor = to_device(rows.values, device) if is_half else rows.tensor()
    return TensorRows(tensor, tensor.device)


def _check_values(X: Rows, name: str) -> None:
    """Do what `check_finite` does. The workers of a cluster do it as they read."""
    if isinstance(X, SparseRows):
        is_finite = np.isfinite(X.matrix.data)
        if not is_finite.all():
            row = int(X.matrix.indptr.searchsorted(is_finite.argmin(), "right")) - 1
            check_finite(np.asarray(X[row : row + 1]), row, name=name)
    elif isinstance(X, TensorRows) and is_tensor(X.values):
        lowest, highest = X.values.aminmax()  # NaN spreads to both
        if not (lowest.isfinite() & highest.isfinite()):
            for block in row_blocks(X.shape[0], X.shape[1]):
                check_finite(np.asarray(X[block]), block.start, name=name)
    elif not isinstance(X, DaskRows):
        check_finite(
            X.values if isinstance(X, TensorRows) else np.asarray(X), name=name
        )


def check_features(
    estimator: Any,
    X: Any,
    *,
    reset: bool,
    cost: Cost | None = None,
    keeps: Kinds = (SparseRows,),
    sparse_cost: Cost | None = None,
) -> Any:
    """Do what `check_matrix` does for an estimator's 2-D X, and note its columns.

    A sparse matrix is refused unless the estimator's tags allow it.
    """
    if (is_dask(X) or _is_left_to_torch(X)) and X.ndim == 2:
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    else:
        X = validate_data(
            estimator,
            X.matrix if isinstance(X, SparseRows) else unwrap(stack_vectors(X)),
            reset=reset,
            accept_sparse=get_tags(estimator).input_tags.sparse and "csr",
            ensure_all_finite=False,
        )
        X = X if X.dtype.kind in "biuf" else X.astype(float)
    return check_matrix(X, "X", cost=cost, keeps=keeps, sparse_cost=sparse_cost)


def check_pair(
    A: Any, B: Any, check: Callable[..., Rows], min_rows: int = 2
) -> tuple[Rows, Rows]:
    """Validate two representations of the same rows, each as by `check_matrix`."""
    check_row_order(A=A, B=B)
    A = check(A, "A")
    check_enough_rows(A.shape[0], min_rows)
    return A, check(B, "B", n_rows=A.shape[0])


def check_enough_rows(found: int, minimum: int) -> None:
    """Raise an error if a measure is undefined on so few rows."""
    if found < minimum:
        raise ValueError(f"This needs at least {minimum} rows, got n_samples={found}.")


@contextmanager
def unchanged_on_error(estimator: Any) -> Iterator[None]:
    """Put back the estimator's attributes if the block fails or is interrupted."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        vars(estimator).clear()
        vars(estimator).update(before)
        raise


class RowOrder:
    """Compare the indexes of the pandas objects that describe the same rows."""

    def __init__(self, **tables: Any) -> None:
        self._first: tuple[str, Any] | None = None
        for name, data in tables.items():
            self.check(data, name)

    def check(self, data: Any, name: str) -> None:
        """Refuse `data` if it has the first index that was seen, in another order."""
        if isinstance(data, Mapping) and not sparse.issparse(data):
            for column in data.values():
                self.check(column, name)
            return
        index: Any = getattr(data, "index", None)
        if not hasattr(index, "equals"):
            return
        if self._first is None:
            self._first = (name, index)
        first_name, first = self._first
        if (
            len(index) == len(first)
            and not index.equals(first)
            and index.isin(first).all()
        ):
            raise ValueError(
                f"{name} has the index of {first_name} in another order, so its rows "
                "could be matched by position or by index. To match by index, reindex "
                "one by the other first. To match by position, pass arrays."
            )


def check_row_order(**tables: Any) -> None:
    """Refuse pandas objects among a function's arguments that are in two orders."""
    RowOrder(**tables)
