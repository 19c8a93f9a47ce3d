import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from skrep import (
    coding_length,
    coding_rate,
    maximize_rate_reduction,
    rate_reduction,
    rate_reduction_bound,
    subspace_angles,
)

Y = np.repeat(np.arange(3), 100)
LINES = np.eye(3)[Y] * np.resize([1, -1], (300, 1))
ANGLE = np.arange(300) * 2 * np.pi / 100
CIRCLES = (
    np.eye(6)[2 * Y] * np.cos(ANGLE)[:, None]
    + np.eye(6)[2 * Y + 1] * np.sin(ANGLE)[:, None]
)
SIMPLEX = np.pad(
    np.column_stack([f(Y * 2 * np.pi / 3) for f in (np.cos, np.sin)]), [(0, 0), (0, 4)]
)


def definition(Z, eps):
    values = np.linalg.svdvals(np.asarray(Z, dtype=float))
    return np.log2(1 + Z.shape[1] / len(Z) / eps**2 * values**2).sum() / 2


@pytest.mark.parametrize(
    ("Z", "eps", "rate", "reduction"),
    [
        (LINES, 0.5, 3.48289, 1.63267),
        (LINES, 0.1, 9.98732, 5.87051),
        (CIRCLES, 0.5, 6.96578, 3.26534),
        (np.eye(6)[Y], 0.5, 4.75489, 2.43296),
        (SIMPLEX, 0.5, 3.70044, 1.37851),
    ],
)
def test_reference_arrangements(Z, eps, rate, reduction):
    assert coding_rate(Z, eps=eps) == pytest.approx(rate, abs=1e-5)
    assert rate_reduction(Z, Y, eps=eps) == pytest.approx(reduction, abs=1e-5)


def test_reference_lengths_colours_and_bounds(rng):
    found = [rate_reduction(LINES * factor, Y, eps=0.1) for factor in (2, 4, 8)]
    assert_allclose(found, [7.85618, 9.85258, 11.85168], atol=1e-5)
    team = np.repeat(np.arange(3), 5)
    for colours, expected in [
        (np.eye(3), 5.75),
        ([[1, 0, 0], [1, 0.5, 0], [1, 0, 0.5]], 3.67),
        ([[1, 0, 0]] * 3, 0.01),
    ]:
        draws = np.clip(
            np.array(colours)[team] + rng.uniform(-0.05, 0.05, (20, 15, 3)), 0, 1
        )
        mean = np.mean([rate_reduction(Z, team, eps=0.1) for Z in draws])
        assert mean == pytest.approx(expected, abs=0.05)
    assert rate_reduction_bound([100] * 10, 30) == pytest.approx(26.79, abs=0.005)
    sizes = [1, 10, 1, 11, 1, 36]
    assert rate_reduction_bound(sizes, 6, eps=0.1) == pytest.approx(12.352, abs=5e-4)
    # There are local optima, so the start shares the dimensions out as the best does.
    y, owner = np.repeat(range(6), sizes), np.array([1, 1, 3, 3, 3, 5])
    start = rng.normal(size=(60, 6)) * (owner == np.array([1, 1, 3, 3, 3, 5])[y, None])
    moved = maximize_rate_reduction(start, y, eps=0.1)
    assert moved.history.rate_reduction[-1] == pytest.approx(12.323, abs=5e-4)


def test_optima_are_reached_from_poor_starts(rng, pyplot):
    start = (1 + 0.5 * np.eye(3))[Y] * np.sign(LINES.sum(1))[:, None] + rng.normal(
        size=(300, 3)
    ) / 10
    moved = maximize_rate_reduction(start, Y)
    assert moved.history.rate_reduction[0] < 0.3
    assert rate_reduction(moved.embedding, Y) == pytest.approx(1.633, abs=5e-4)
    assert subspace_angles(moved.embedding, Y)[np.triu_indices(3, 1)].min() > 89.5
    moved = maximize_rate_reduction(SIMPLEX, Y)
    assert_allclose(moved.history.rate_reduction[[0, -1]], [1.3785, 3.265], atol=5e-4)
    assert_allclose(
        moved.history.plot().lines[0].get_ydata()[-1], coding_rate(moved.embedding)
    )


@pytest.mark.slow
@given(
    st.lists(st.integers(1, 12), min_size=2, max_size=7),
    st.integers(1, 9),
    st.sampled_from([0.05, 0.5, 1, 3]),
)
def test_unit_rows_never_pass_the_bound(sizes, d, eps):
    y = np.repeat(range(len(sizes)), sizes)
    Z = np.random.default_rng(0).normal(size=(len(y), d))
    history = maximize_rate_reduction(Z, y, eps=eps, max_iter=150).history
    assert (
        history.rate_reduction.max() <= rate_reduction_bound(sizes, d, eps=eps) + 1e-8
    )


@given(
    st.integers(0, 99),
    st.integers(1, 30),
    st.integers(1, 30),
    st.sampled_from([0, 1e6]),
)
def test_equal_the_definitions(seed, n, d, offset):
    rng = np.random.default_rng(seed)
    Z, y = rng.normal(size=(n, d)) + offset, rng.choice(list("abc"), n)
    parts = [Z[y == label] for label in set(y)]
    within = sum(len(P) * definition(P, 0.3) for P in parts) / n
    length = sum(
        (len(P) + d) * definition(P, 0.3) - len(P) * np.log2(len(P) / n) for P in parts
    )
    assert rate_reduction(Z, y, eps=0.3) == pytest.approx(
        definition(Z, 0.3) - within, abs=1e-6
    )
    assert coding_length(Z, y, eps=0.3) == pytest.approx(length)
    assert coding_length(Z) == pytest.approx((n + d) * definition(Z, 0.5))


@pytest.mark.parametrize("length", [0, 1, 2.0**40])
def test_long_rank_deficient_float32_rows(rng, length):
    Z = length * rng.integers(-9, 9, size=(200, 2)).astype("f4")
    expected = definition(Z * 32.0, 0.01)  # 32 copies of each column, in 32 × the width
    assert coding_rate(np.tile(Z, 32), eps=0.01) == pytest.approx(expected)


def test_form_of_the_data_does_not_matter(rng, form):
    Z = rng.integers(9, size=(300, 4)).astype(float)
    assert rate_reduction(form(Z), Y) == pytest.approx(rate_reduction(Z, Y))


def test_errors():
    for call, message in [
        (lambda: coding_rate(LINES, eps=0), "eps must be"),
        (lambda: rate_reduction(LINES, ANGLE), "continuous"),
        (lambda: rate_reduction(LINES, Y[:9]), "y has 9 rows"),
        (lambda: rate_reduction_bound([3, 0], 2), "class_sizes"),
        (lambda: maximize_rate_reduction(LINES, Y * 0), "one class"),
        (
            lambda: maximize_rate_reduction([[1], [0]], [0, 1]),
            "Row 1 of Z is all zeros",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("n", [8, 300])
def test_a_huge_column_does_not_drown_the_rest(rng, n):
    Z = rng.normal(size=(n, 10)) * [1e9, *[1] * 9]
    assert coding_rate(Z) == pytest.approx(definition(Z, 0.5))
