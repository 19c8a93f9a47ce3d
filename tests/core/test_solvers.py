import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import linalg

from skrep._core._linalg import product_of_reflectors
from skrep._core._solvers import DirectSolver, EigenSolver, PathSolver


@pytest.mark.parametrize("kind", [DirectSolver, EigenSolver, PathSolver])
@given(n=st.integers(1, 20), d=st.integers(3, 12), alpha=st.floats(1e-4, 1e3))
def test_solution_degrees_of_freedom_and_diagonal(kind, n, d, alpha):
    rng = np.random.default_rng([n, d])
    X, b = rng.normal(size=(n, d)), rng.normal(size=(d, 2))
    inverse = np.linalg.inv(X.T @ X + alpha * np.eye(d))
    solver = kind(X.T @ X, b)
    x, dof = solver.solve(np.array([[alpha]]))
    assert_allclose(solver.restore(x[0].T), inverse @ b, rtol=1e-6, atol=1e-6)
    assert dof.item() == pytest.approx(np.trace(X.T @ X @ inverse), abs=1e-7)
    alphas = np.array([alpha])
    assert_allclose(solver.inverse_diagonal(alphas)[0], inverse.diagonal(), rtol=1e-6)
    leverages = (X @ inverse @ X.T).diagonal()
    assert_allclose(solver.inverse_diagonal(alphas, X)[0], leverages, rtol=1e-6)
    assert_allclose(solver.restore(x[0].T), inverse @ b, rtol=1e-6, atol=1e-6)


def test_singular_matrix_gets_the_pseudo_inverse(rng):
    X, b = rng.normal(size=(4, 9)) * np.arange(9), rng.normal(size=(9, 2))
    x, dof = DirectSolver(X.T @ X, b).solve_at(0)
    expected = np.linalg.pinv(X.T @ X, rcond=1e-12) @ b
    assert_allclose(x, expected, atol=1e-10)
    assert dof == 4


@pytest.mark.parametrize("size", [1, 5, 160, 330])
def test_the_product_of_reflectors_is_lapacks(rng, size):
    matrix = rng.normal(size=(size, size))
    (reflectors, tau), _ = linalg.qr(matrix, mode="raw")
    expected = linalg.qr(matrix)[0]
    assert_allclose(product_of_reflectors(reflectors, tau), expected, atol=1e-12)
