"""The one door that users' arrays come through.

Arrays keep their storage: nothing here copies or converts a numeric NumPy array, so
memory-mapped and half-precision layers stay as they are until a block is read.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from ._dask import checked_rows
from ._math._memory import check_memory
from ._math._rows import row_blocks
from ._math._types import Array, Rows

# The bytes that a job needs for an input of n rows and d columns.
Cost = Callable[[int, int], float]


def is_tensor(data: Any) -> bool:
    """Tell whether `data` is a torch tensor, without importing torch."""
    return "torch" in sys.modules and isinstance(data, sys.modules["torch"].Tensor)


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


def _admit(X: Any, name: str, cost: Cost | None, streams: bool) -> Rows:
    """Refuse an oversized job before spending a pass on its values."""
    if np.isnan(X.size):
        raise ValueError(f"{name} has unknown chunk sizes; call compute_chunk_sizes().")
    if not X.size:
        raise ValueError(f"{name} has shape {X.shape}; expected rows and columns.")
    if X.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold numbers, got dtype {X.dtype}.")
    n, d = X.shape[0], X.size // X.shape[0]
    remote = streams and is_dask(X)
    # A cluster always works in feature space, as if there were rows enough.
    needed = cost(max(n, d) if remote else n, d) if cost else 0
    needed += X.nbytes if is_dask(X) and not remote else 0
    check_memory(needed, f"{name} ({n:,} rows × {d:,} columns)")
    check = partial(check_finite, name=name)
    return checked_rows(X, check) if remote else check(np.asarray(X).reshape(n, d))


def check_matrix(
    data: Any,
    name: str,
    *,
    n_rows: int | None = None,
    cost: Cost | None = None,
    streams: bool = False,
) -> Rows:
    """Validate a function's argument of shape (n, ...) and flatten it to (n, d).

    A Dask array stays on its cluster if the job `streams`, and is computed otherwise.
    """
    if not is_dask(data):
        try:
            data = check_array(
                unwrap(data), ensure_2d=False, allow_nd=True, ensure_all_finite=False
            )
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{name} must be a dense array of numbers: {error}") from error
    X = _admit(data, name, cost, streams)
    check_n_rows(X.shape[0], n_rows, name)
    return X


def check_features(
    estimator: Any,
    X: Any,
    *,
    reset: bool,
    cost: Cost | None = None,
    streams: bool = False,
) -> Rows:
    """Validate an estimator's 2-D X, and record or compare its columns."""
    if is_dask(X) and X.ndim == 2:
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    else:
        X = validate_data(estimator, unwrap(X), reset=reset, ensure_all_finite=False)
        X = X if X.dtype.kind in "biuf" else X.astype(float)
    return _admit(X, "X", cost, streams)


def check_pair(
    A: Any,
    B: Any,
    *,
    min_rows: int = 2,
    cost: Cost | None = None,
    streams: bool = False,
) -> tuple[Rows, Rows]:
    """Validate two representations of the same rows."""
    A = check_matrix(A, "A", cost=cost, streams=streams)
    check_enough_rows(A.shape[0], min_rows)
    return A, check_matrix(B, "B", n_rows=A.shape[0], cost=cost, streams=streams)


def check_enough_rows(found: int, minimum: int) -> None:
    """Raise an error if a measure is undefined on so few rows."""
    if found < minimum:
        raise ValueError(f"This needs at least {minimum} rows, got n_samples={found}.")


class Layers(Mapping[str, Any]):
    """A user's layers under text names. A lazy one is loaded only when asked for."""

    def __init__(self, source: Any, keys: Mapping[str, Any]) -> None:
        self._source, self._keys = source, keys

    def __getitem__(self, name: str) -> Any:
        return self._source[self._keys[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def name_layers(layers: Any, name: str = "layers") -> Layers:
    """Name the layers of a mapping, a list or a single array."""
    if not isinstance(layers, Mapping):
        if not is_layer_list(layers):
            layers = [layers]
        layers = dict(enumerate(layers))
    keys = {str(key): key for key in layers}
    if not keys:
        raise ValueError(f"{name} is empty; expected at least one layer.")
    if len(keys) < len(layers):
        raise ValueError(f"{name} has two keys that read the same as text.")
    return Layers(layers, keys)


def is_layer_list(data: Any) -> bool:
    """Tell a sequence of layers from one layer, which may be a list of rows."""
    if isinstance(data, list | tuple):
        return not data or np.ndim(unwrap(data[0])) > 1
    return False


def as_array(values: Any) -> Array:
    """Convert labels or targets to NumPy, without turning a stray NaN into text."""
    array = np.asarray(values := unwrap(values))
    is_list = isinstance(values, list | tuple)
    if is_list and array.dtype.kind == "U" and array.ndim == 1:
        objects = np.array(values, dtype=object)
        return array if all(isinstance(v, str) for v in objects) else objects
    return array


def check_labels(
    values: Any, name: str, n_rows: int | None = None
) -> tuple[Array, Array]:
    """Return the sorted distinct labels, and each row's index into them."""
    array = as_array(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 or not len(array):
        raise ValueError(
            f"{name} must hold one label for each row, got shape {array.shape}."
        )
    check_n_rows(len(array), n_rows, name)
    try:
        labels, codes = np.unique(array, return_inverse=True)
        missing = labels[0] is None or (labels != labels).any()
    except TypeError:
        raise ValueError(
            f"{name} has missing values or mixes types; expected all strings or all "
            "numbers."
        ) from None
    if missing or (labels.dtype.kind == "f" and np.isinf(labels).any()):
        raise ValueError(f"{name} contains NaN or infinity; expected a label a row.")
    return labels, codes


def check_groups(groups: Any, n_rows: int) -> Array | None:
    """Return group codes from 0, or None without groups."""
    return None if groups is None else check_labels(groups, "groups", n_rows)[1]


def check_quantities(y: Any, n_rows: int | None, way_out: str) -> Array:
    """Return numeric targets in float64, of shape (n,) or (n, k) as given."""
    y = as_array(y)
    kind = y.dtype.kind
    if kind in "SUT" or (kind == "O" and any(isinstance(v, str) for v in y.flat)):
        raise ValueError(f"y holds strings, which are not quantities. {way_out}")
    if y.ndim not in (1, 2):
        raise ValueError(f"y must be 1-D or 2-D, got shape {y.shape}.")
    return check_matrix(y, "y", n_rows=n_rows).astype(float).reshape(y.shape)


def require_y(estimator: Any, y: Any) -> None:
    """Raise scikit-learn's usual error for a missing y."""
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is "
            "None."
        )


def check_weights(sample_weight: Any, n_rows: int) -> Array | None:
    """Return non-negative float64 weights of shape (n,), or None."""
    if sample_weight is None:
        return None
    weights = np.asarray(unwrap(sample_weight))
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    if weights.ndim != 1:
        raise ValueError(f"sample_weight must be 1-D, got shape {weights.shape}.")
    weights = check_matrix(weights, "sample_weight", n_rows=n_rows)[:, 0].astype(float)
    if weights.min() < 0 or not weights.any():
        raise ValueError("sample_weight must be non-negative and not all zero.")
    return weights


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
