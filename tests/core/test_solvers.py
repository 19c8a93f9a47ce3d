import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from skrep._core._solvers import DirectSolver, PathSolver


@pytest.mark.parametrize("kind", [DirectSolver, PathSolver])
@given(n=st.integers(1, 20), d=st.integers(3, 12), alpha=st.floats(1e-4, 1e3))
def test_solution_and_degrees_of_freedom(kind, n, d, alpha):
    rng = np.random.default_rng([n, d])
    X, b = rng.normal(size=(n, d)), rng.normal(size=(d, 2))
    inverse = np.linalg.inv(X.T @ X + alpha * np.eye(d))
    solver = kind(X.T @ X, b)
    solution = solver.solve(alpha)
    assert_allclose(solver.restore(solution.x), inverse @ b, rtol=1e-6, atol=1e-6)
    assert solution.dof == pytest.approx(np.trace(X.T @ X @ inverse), abs=1e-7)


def test_singular_matrix_gets_the_pseudo_inverse(rng):
    X, b = rng.normal(size=(4, 9)) * np.arange(9), rng.normal(size=(9, 2))
    solution = DirectSolver(X.T @ X, b).solve(0)
    expected = np.linalg.pinv(X.T @ X, rcond=1e-12) @ b
    assert_allclose(solution.x, expected, atol=1e-10)
    assert solution.dof == 4
    assert_allclose(solution.unreached, np.square(b - X.T @ X @ expected).sum(axis=0))
