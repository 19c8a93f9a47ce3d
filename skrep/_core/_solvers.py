"""Solve (A + αI)x = b, for a positive semi-definite A and one or many α.

A solver's `solve` takes alphas of the shape (n, 1), or (n, n_columns) if each column of
b has its own. Its `inverse_diagonal` gives the diagonal of B(A + αI)⁻¹Bᵀ for each α,
from which leverages follow. B is a matrix of rows, or None for the identity.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal, lapack

from ._device import (
    as_type,
    beside,
    device_of,
    dtype_of,
    is_tensor,
    namespace,
    to_host,
    zeros,
)
from ._linalg import (
    blas_matmul,
    dot_rows,
    eigh,
    matmul,
    product_of_reflectors,
    rescaled,
    solve_by_cholesky,
)
from ._rows import block_size
from ._types import Array, Matrix

# Up to this condition number, a float32 matrix gives predictions to about 1e-4.
MAX_SINGLE_CONDITION = 1e5
# That is more than the choice of alpha needs.
MAX_SEARCH_CONDITION = 1e7

# Columns are rotated faster by a matrix than by reflectors, if they are this many for
# each of its own.
MANY_COLUMNS = 1 / 3


class Solution(NamedTuple):
    """The x of (A + αI)x = b for some alphas, in a solver's own orthonormal basis."""

    x: Matrix  # (n, n_columns, size)
    dof: Array  # the trace of A(A + αI)⁺, in the shape of the alphas


class Solver:
    """A factorised A, with the right-hand side b in a basis that suits it."""

    rhs: Matrix  # (size, n_columns)

    def solve_at(self, alpha: float) -> tuple[Matrix, float]:
        """Return x for one alpha, as (size, n_columns), and its degrees of freedom."""
        raise NotImplementedError

    def solve(self, alphas: Array) -> Solution:
        """Solve for each row of alphas."""
        size, n_columns = self.rhs.shape
        x = zeros((len(alphas), n_columns, size), device=device_of(self.rhs))
        dof = np.empty(alphas.shape)
        for alpha in np.unique(alphas).tolist():
            is_chosen = alphas == alpha
            of_alpha, dof[is_chosen] = self.solve_at(alpha)
            places, columns = np.broadcast_to(is_chosen, x.shape[:2]).nonzero()
            x[places, columns] = of_alpha.T[columns]
        return Solution(x, dof)

    def restore(self, x: Matrix) -> Matrix:
        """Return some columns in the basis of A."""
        return x

    def inverse_diagonal(self, alphas: Array, rows: Matrix | None = None) -> Array:
        """Return the diagonal for each alpha, as (n_alphas, n_rows)."""
        raise NotImplementedError


class PathSolver(Solver):
    """One reduction A = QTQᵀ to tridiagonal form, after which each α costs O(d)."""

    def __init__(self, matrix: Array, rhs: Array) -> None:
        reduce, find_lwork = lapack.get_lapack_funcs(
            ("sytrd", "sytrd_lwork"), (matrix,)
        )
        size = len(matrix)
        lwork = int(find_lwork(size, lower=True)[0])
        packed, diagonal, off_diagonal, tau, _ = reduce(
            matrix.T, lower=True, lwork=lwork
        )
        self.diagonal = diagonal.astype(float)
        self.off_diagonal = off_diagonal.astype(float)
        # Q has the form that QR gives, once its reflectors are moved a column to the
        # right and one that does nothing is put first.
        self.reflectors = np.empty_like(packed)
        self.reflectors[:, 0] = 0
        self.reflectors[:, 1:] = packed[:, :-1]
        self.tau = np.append(tau.dtype.type(0), tau)
        self._rotation: Array | None = None
        self.rhs = self._rotate(rhs, "T").astype(float, copy=False)

    @property
    def largest(self) -> float:
        """The largest eigenvalue."""
        last = (len(self.diagonal) - 1,) * 2
        return eigvalsh_tridiagonal(self.diagonal, self.off_diagonal, "i", last).item()

    def _rotate(self, x: Array, transpose: str) -> Array:
        """Return Qx for "N", and Qᵀx for "T"."""
        rotated = np.array(x, self.tau.dtype, order="F")
        if self._rotation is not None or x.shape[1] > MANY_COLUMNS * len(x):
            rotation = self._form_rotation()
            return blas_matmul(rotation if transpose == "N" else rotation.T, rotated)
        multiply = lapack.get_lapack_funcs("ormqr", (rotated,))
        # With the least workspace LAPACK does not form blocks, which a few columns
        # would not repay.
        lwork = 64 * (x.shape[1] + 65)
        return multiply(
            "L", transpose, self.reflectors, self.tau, rotated, lwork, overwrite_c=True
        )[0]

    def _form_rotation(self) -> Array:
        """Return Q itself, which takes the place of its reflectors."""
        if self._rotation is None:
            self._rotation = product_of_reflectors(self.reflectors, self.tau)
            del self.reflectors
        return self._rotation

    def is_definite(self, alpha: float) -> bool:
        """Tell whether A + αI is positive definite as computed."""
        return not lapack.dpttrf(self.diagonal + alpha, self.off_diagonal)[2]

    def solve_at(self, alpha: float) -> tuple[Array, float]:
        """Solve (T + αI)x = Qᵀb."""
        shifted = self.diagonal + alpha
        down, multipliers, _ = lapack.dpttrf(shifted, self.off_diagonal)
        up = lapack.dpttrf(shifted[::-1], self.off_diagonal[::-1])[0][::-1]
        # The pivots from both ends give the diagonal of the inverse.
        trace = (1 / (down + up - shifted)).sum()
        x = lapack.dpttrs(down, multipliers, self.rhs)[0]
        return x, len(shifted) - alpha * trace

    def restore(self, x: Array) -> Array:
        """Return some columns in the basis of A."""
        return self._rotate(x, "N")

    def inverse_diagonal(self, alphas: Array, rows: Array | None = None) -> Array:
        """Return the diagonal for each alpha, as (n_alphas, n_rows).

        With T + αI = LDLᵀ, a row b has the entry Σ u²/D, where Lu = Qᵀb. L is
        bidiagonal, so each element of u follows from the one before.
        """
        rotated = self._form_rotation().T
        if rows is not None:
            rotated = blas_matmul(rotated.astype(rows.dtype, copy=False), rows.T)
        factors = [lapack.dpttrf(self.diagonal + a, self.off_diagonal) for a in alphas]
        pivots = np.transpose([pivots for pivots, _, _ in factors])
        below = np.transpose([np.append(0, below) for _, below, _ in factors])
        # The elements are kept as u/√D, so that only their squares need adding.
        scales = 1 / np.sqrt(pivots)
        carries = -below * scales / np.roll(scales, 1, axis=0)
        steps = np.stack([carries, scales], axis=1)[..., None].astype(rotated.dtype)

        element = np.zeros((len(alphas), rotated.shape[1]), rotated.dtype)
        total = np.zeros_like(element)
        for of_rows, (carry, scale) in zip(rotated, steps, strict=True):
            element *= carry
            blas_matmul(scale, of_rows[None], add_to=element)
            total += np.square(element)
        return total.astype(float, copy=False)


def rank_tolerance(size: int) -> float:
    """Return the share of the top eigenvalue below which one is only rounding."""
    return max(size, 100) * float(np.finfo(float).eps)


class DirectSolver(Solver):
    """One factorisation for each α, accurate whatever the scales of the columns."""

    def __init__(self, matrix: Matrix, rhs: Matrix) -> None:
        self.matrix = matrix
        self.rhs = beside(rhs, matrix)

    def solve_at(self, alpha: float) -> tuple[Matrix, float]:
        """Solve by Cholesky, or by the pseudo-inverse if A + αI is singular."""
        size = len(self.matrix)
        diagonal = to_host(self.matrix.diagonal()) + alpha
        scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1))
        found = solve_by_cholesky(
            self._balanced(scale, diagonal), rescaled(self.rhs, scale)
        )
        if found is not None:
            x, spread = found[0], to_host(found[1])
            if spread.sum() * size * rank_tolerance(size) < 1:
                return rescaled(x, scale), size - alpha * (spread * scale**2).sum()

        xp = namespace(self.matrix)
        values, vectors = eigh(self._balanced(scale, diagonal))
        kept = values > rank_tolerance(size) * values[-1]
        # With G = root·rootᵀ any generalised inverse and P the projection away from
        # the null space, the minimum-norm inverse is P·G·P.
        root = rescaled(vectors[:, kept], scale) / xp.sqrt(values[kept])
        null = xp.linalg.qr(rescaled(vectors[:, ~kept], scale)).Q
        root -= null @ (null.T @ root)
        dof = root.shape[1] - alpha * float(xp.sum(root**2))
        return root @ (root.T @ self.rhs), dof

    def _balanced(self, scale: Array, diagonal: Array) -> Matrix:
        balanced = rescaled(self.matrix, scale, scale)
        places = np.arange(len(scale))
        balanced[places, places] = beside((diagonal > 0).astype(float), balanced)
        return balanced

    def inverse_diagonal(self, alphas: Array, rows: Matrix | None = None) -> Array:
        """Return the diagonal for each alpha, as (n_alphas, n_rows)."""
        if rows is None:
            xp = namespace(self.matrix)
            rows = xp.eye(len(self.matrix), device=self.matrix.device)
        solver = DirectSolver(self.matrix, as_type(rows, float).T)
        solutions = (solver.solve_at(alpha)[0] for alpha in alphas.tolist())
        return np.array([to_host(dot_rows(solver.rhs.T, x.T)) for x in solutions])


class EigenSolver(Solver):
    """What `PathSolver` does, from the eigenvectors, and on any device."""

    def __init__(self, matrix: Matrix, rhs: Matrix) -> None:
        self._values, self.vectors = eigh(matrix)
        self.values = to_host(self._values).astype(float)
        self.rhs = as_type(matmul(self.vectors.T, rhs), float)
        self.largest = float(self.values[-1])

    def is_definite(self, alpha: float) -> bool:
        """Tell whether A + αI is positive definite as computed."""
        return bool(self.values[0] + alpha > 0)

    def solve(self, alphas: Array) -> Solution:
        """Solve for each row of alphas, in the basis of the eigenvectors."""
        distinct, places = np.unique(alphas, return_inverse=True)
        dof = (self.values / (self.values + distinct[:, None])).sum(axis=1)
        shifted = self._values + beside(alphas[..., None], self.rhs)
        return Solution(self.rhs.T / shifted, dof[places].reshape(alphas.shape))

    def restore(self, x: Matrix) -> Matrix:
        """Return some columns in the basis of A."""
        return matmul(self.vectors, as_type(x, dtype_of(self.vectors)))

    def inverse_diagonal(self, alphas: Array, rows: Matrix | None = None) -> Array:
        """Return the diagonal for each alpha, as (n_alphas, n_rows)."""
        rotated = self.vectors
        if rows is not None:
            rotated = matmul(rows, as_type(rotated, dtype_of(rows)))
        factors = (1 / (self.values + alphas[:, None])).astype(dtype_of(rotated))
        return to_host(matmul(factors, (rotated**2).T)).astype(float, copy=False)


class NeedsDoublePrecision(Exception):
    """A float32 matrix is too near to singular."""


def make_solver(
    matrix: Matrix,
    rhs: Matrix,
    alphas: Array,
    max_condition: float = MAX_SINGLE_CONDITION,
    *,
    prefers_eigenvectors: bool = False,
) -> Solver:
    """Return the cheapest solver that is accurate for all of `alphas`.

    A float32 matrix is refused past the condition number `max_condition`.
    """
    kind = EigenSolver if prefers_eigenvectors or is_tensor(matrix) else PathSolver
    if dtype_of(matrix) == np.float32:
        solver = kind(matrix, rhs)
        if not solver.is_definite(alphas.min() - solver.largest / max_condition):
            raise NeedsDoublePrecision
        return solver
    # The reduction errs by about 1e-16 of the trace, which α has to dwarf.
    is_worth_it = len(alphas) > 2 and len(matrix) > 2
    if is_worth_it and alphas.min() > 1e-11 * float(matrix.trace()):
        solver = kind(matrix, rhs)
        if solver.is_definite(alphas.min()):
            return solver
    return DirectSolver(matrix, rhs)


def batches_of_alphas(solver: Solver, alphas: Array) -> Iterator[slice]:
    """Yield as many of the alphas at a time as have solutions that fill a block."""
    size, n_columns = solver.rhs.shape
    step = max(block_size(solver.rhs) // (size * n_columns), 1)
    return (slice(start, start + step) for start in range(0, len(alphas), step))


def solutions_at(solver: Solver, alphas: Array) -> tuple[Matrix, Array]:
    """Return what `solve` does, with x in the basis of A, as (size, n, n_columns)."""
    x, dof = solver.solve(alphas)
    restored = solver.restore(x.reshape(-1, x.shape[2]).T)
    return restored.reshape(-1, *x.shape[:2]), dof


def solutions_along(solver: Solver, alphas: Array) -> Iterator[tuple[slice, Matrix]]:
    """Yield some of the alphas at a time, and their solutions side by side."""
    for some in batches_of_alphas(solver, alphas):
        x = solver.solve(alphas[some, None]).x
        yield some, solver.restore(x.reshape(-1, x.shape[2]).T)
