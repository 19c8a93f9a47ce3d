"""The products and factorisations that take the time, for arrays and for tensors.

If either factor of a product is a tensor, the product is one, on its device.

NumPy and SciPy each ship a BLAS with its own threads, and the idle threads of one
spin while the other works. Code that alternates products with SciPy's factorisations
therefore multiplies here, through `_linalg`, rather than with ``@``.
"""

from collections.abc import Sequence

import numpy as np
from scipy import linalg
from scipy.linalg import get_blas_funcs, lapack

from ._device import (
    as_type,
    beside,
    dtype_of,
    is_tensor,
    namespace,
    rounds_float32,
    together,
    zeros,
)
from ._types import Array, Matrix

MIRROR_TILE = 64
REFLECTORS_AT_ONCE = 160

# Torch has no symmetric product. One in this many strips skips most of the upper half,
# which is worth it from this many columns on.
N_STRIPS = 4
MIN_STRIPPED_WIDTH = 512

# For a product of up to this many rows and columns, torch adds the terms one by one,
# which loses digits in float32.
MAX_SMALL_PRODUCT = 64


def _tensor_factors(*factors: Matrix) -> tuple[list[Matrix], np.dtype]:
    """Return factors whose product keeps all its digits, and the type that it has.

    One factor stands for the product of its transpose with itself.
    """
    moved = together(*factors)
    dtype = np.result_type(np.float32, *map(dtype_of, moved))
    height = moved[0].shape[-2 if len(moved) > 1 else -1]
    is_small = max(height, moved[-1].shape[-1]) <= MAX_SMALL_PRODUCT
    is_rounded = dtype == np.float32 and (is_small or rounds_float32(moved[0].device))
    return [as_type(each, float if is_rounded else dtype) for each in moved], dtype


def matmul(a: Matrix, b: Matrix, add_to: Matrix | None = None) -> Matrix:
    """Return ``a @ b``, added in place to a C-ordered array of its type if given."""
    if not any(map(is_tensor, (a, b, add_to))):
        return blas_matmul(a, b, add_to) if a.ndim == 2 else a @ b
    if add_to is not None:
        add_to += matmul(*together(add_to, a, b)[1:])
        return add_to
    (a, b), dtype = _tensor_factors(a, b)
    return as_type(a @ b, dtype)


def lower_gram(a: Matrix, add_to: Matrix | None = None) -> Matrix:
    """Return the lower triangle of ``a.T @ a``, with zeros above it."""
    if not (is_tensor(a) or is_tensor(add_to)):
        return blas_lower_gram(a, add_to)
    if add_to is not None:
        add_to += lower_gram(together(add_to, a)[1])
        return add_to
    (a,), dtype = _tensor_factors(a)
    width = a.shape[1]
    step = width if width < MIN_STRIPPED_WIDTH else -(-width // N_STRIPS)
    product = zeros((width, width), dtype, a.device)
    for start in range(0, width, max(step, 1)):
        stop = start + step
        product[start:stop, :stop] = a[:, start:stop].T @ a[:, :stop]
    return product.tril_()


def eigh(
    lower: Matrix, n_largest: int | None = None, *, overwrite: bool = False
) -> tuple[Matrix, Matrix]:
    """Return ascending eigenpairs of a symmetric matrix, at least the largest."""
    size = len(lower)
    if is_tensor(lower):
        return namespace(lower).linalg.eigh(lower)
    if n_largest is not None and 4 * n_largest < size:
        return linalg.eigh(lower, subset_by_index=(size - n_largest, size - 1))
    if overwrite:  # LAPACK works in place on the transpose
        return linalg.eigh(lower.T, lower=False, driver="evd", overwrite_a=True)
    return linalg.eigh(lower, driver="evd")


def solve_by_cholesky(matrix: Matrix, rhs: Matrix) -> tuple[Matrix, Matrix] | None:
    """Return A⁻¹b and the diagonal of A⁻¹, or None unless A is positive definite.

    The float64 `matrix` may be overwritten.
    """
    if is_tensor(matrix):
        xp = namespace(matrix)
        factor, failed = xp.linalg.cholesky_ex(matrix)
        if failed:
            return None
        return xp.cholesky_solve(rhs, factor), xp.cholesky_inverse(factor).diagonal()
    factor, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
    if failed:
        return None
    x = lapack.dpotrs(factor, rhs, lower=True)[0]
    inverse = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
    return x, sums_of_squares(inverse, axis=0)


def rescaled(matrix: Matrix, of_rows: Array, of_columns: Array | None = None) -> Matrix:
    """Return a copy of a matrix with a factor on each row, and any on each column."""
    found = matrix * beside(of_rows, matrix)[:, None]
    if of_columns is not None:
        found *= beside(of_columns, matrix)
    return found


def add_outer(total: Matrix, left: Array, right: Array) -> None:
    """Add the outer product of two vectors to a C-ordered matrix, in place."""
    dtype = dtype_of(total)
    if len(left) and len(right):
        matmul(left[:, None].astype(dtype), right[None].astype(dtype), add_to=total)


def add_all(total: Matrix, parts: Sequence[Matrix], *, is_lower: bool) -> None:
    """Add some matrices to a total in place, or only their lower triangles."""
    # In the host, a strip of the total stays in the cache while all are added.
    step = max(len(total), 1) if is_tensor(total) else MIRROR_TILE
    for start in range(0, len(total), step):
        strip = slice(start, start + step), slice(start + step if is_lower else None)
        summed = namespace(total).asarray(total[strip], copy=not is_tensor(total))
        for part in parts:
            summed += part[strip]
        total[strip] = summed


def product_of_reflectors(reflectors: Array, tau: Array) -> Array:
    """Return what LAPACK's ``orgqr`` does for a square matrix, a third faster.

    It takes wider blocks. The product of a block's reflectors V is I − VTVᵀ, where T is
    triangular.
    """
    gemm, syrk, trsm = get_blas_funcs(("gemm", "syrk", "trsm"), (reflectors,))
    product = np.empty((0, 0), tau.dtype)
    for start in reversed(range(0, len(tau), REFLECTORS_AT_ONCE)):
        block = slice(start, start + REFLECTORS_AT_ONCE)
        factors = tau[block, None]
        size = len(factors)
        V = np.array(reflectors[start:, block], order="F")
        V[:size] = np.tril(V[:size], -1) + np.eye(size)
        grown = np.eye(len(V), dtype=tau.dtype, order="F")
        grown[size:, size:] = product
        overlaps = factors * gemm(1.0, V, grown, trans_a=True)
        mixed = trsm(1.0, factors * syrk(1.0, V, trans=1), overlaps, diag=1)
        product = gemm(-1.0, V, mixed, 1.0, grown, overwrite_c=True)
    return product


def mirror(lower: Matrix) -> Matrix:
    """Complete in place a symmetric matrix, of which the lower triangle is right."""
    if is_tensor(lower):
        return lower.tril_().add_(lower.tril(-1).T)
    # Tile by tile, since transposing the whole matrix would miss the cache.
    is_upper = ~np.tri(MIRROR_TILE, dtype=bool)
    for start in range(0, len(lower), MIRROR_TILE):
        diagonal = slice(start, start + MIRROR_TILE)
        rest = slice(start + MIRROR_TILE, None)
        lower[diagonal, rest] = lower[rest, diagonal].T
        tile = lower[diagonal, diagonal]
        np.copyto(tile, tile.T, where=is_upper[: len(tile), : len(tile)])
    return lower


def sums_of_squares(block: Matrix, axis: int) -> Matrix:
    """Return the sums of a matrix's squares along one axis."""
    if is_tensor(block):
        return block.square().sum(axis)
    return np.einsum("ij,ij->j" if axis == 0 else "ij,ij->i", block, block)


def dot_rows(a: Matrix, b: Matrix) -> Matrix:
    """Return dot products along the last axis. Torch's own would obey autocast."""
    return (a * b).sum(-1) if is_tensor(a) else np.vecdot(a, b)


def reciprocal(values: Array) -> Array:
    """Return 1 / values, and 0 where they are 0."""
    return np.divide(1, values, out=np.zeros(np.shape(values)), where=values > 0)


def _column_major(a: Array) -> tuple[Array, bool]:
    """Return `a` or its transpose, whichever BLAS reads without a copy."""
    return (a, False) if a.flags.f_contiguous else (a.T, True)


def _adding_to(total: Array | None) -> dict[str, object]:
    return {} if total is None else {"beta": 1.0, "c": total.T, "overwrite_c": True}


def blas_matmul(a: Array, b: Array, add_to: Array | None = None) -> Array:
    """Return ``a @ b``, added in place to a C-ordered array of its type if given."""
    left, flip_left = _column_major(b.T)
    right, flip_right = _column_major(a.T)
    gemm, gemv = get_blas_funcs(("gemm", "gemv"), (a, b))
    if add_to is None and len(a) == 1:  # gemm would first repack the whole of b
        return gemv(1.0, left, a[0], trans=flip_left)[None]
    if add_to is None and b.shape[1] == 1:
        return gemv(1.0, right, b[:, 0], trans=not flip_right)[:, None]
    flips = {"trans_a": flip_left, "trans_b": flip_right}
    return gemm(1.0, left, right, **flips, **_adding_to(add_to)).T


def blas_lower_gram(a: Array, add_to: Array | None = None) -> Array:
    """Return the lower triangle of ``a.T @ a``, with zeros above it."""
    operand, flip = _column_major(a.T)
    return get_blas_funcs("syrk", (a,))(
        1.0, operand, trans=flip, **_adding_to(add_to)
    ).T


def blas_matmul_into(a: Array, b: Array, out: Array) -> None:
    """Write ``a @ b`` over a C-ordered array, which saves the time of new memory."""
    left, flip_left = _column_major(b.T)
    right, flip_right = _column_major(a.T)
    gemm = get_blas_funcs("gemm", (a, b))
    gemm(1.0, left, right, 0.0, out.T, flip_left, flip_right, overwrite_c=True)
