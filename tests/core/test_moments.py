import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from skrep._core import _rows
from skrep._core._moments import merge_moments, moments_of
from skrep._core._statistics import LayerStatistics

PAIRS = [(0, 0), (0, 1)]


def assert_moments(moments, A, B, weights=None, tolerance=1e-10):
    A, B = A.astype(float), B.astype(float)
    w = np.ones(len(A)) if weights is None else weights
    a, b = (V - np.average(V, axis=0, weights=w) for V in (A, B))
    scale = tolerance * w.sum()
    assert moments.weight == pytest.approx(w.sum())
    assert_allclose(moments.means[0], (A - a)[0], rtol=1e-14, atol=tolerance)
    assert_allclose(moments.products[0, 0], (a.T * w) @ a, rtol=0, atol=scale)
    assert_allclose(moments.products[0, 1], (a.T * w) @ b, rtol=0, atol=scale)
    assert_allclose(moments.squares[1], w @ b**2, rtol=0, atol=scale)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(0, 99))
def test_merged_batches_equal_the_definition(sizes, seed):
    rng = np.random.default_rng(seed)
    n = sum(sizes)
    A, B = rng.normal(3, size=(n, 4)), rng.normal(size=(n, 2))
    weights = rng.integers(0, 3, n).astype(float)
    weights[0] = 0.5
    batches = np.split(np.arange(n), np.cumsum(sizes)[:-1])
    parts = [moments_of([A, B], PAIRS, rows, weights=weights) for rows in batches]
    assert_moments(merge_moments(parts), A, B, weights)


@pytest.mark.parametrize(
    ("dtype", "offset", "tolerance"),
    # A float32 sum over a block of 4,096 rows errs by about √4096 × 2⁻²⁴.
    [("float16", 10, 4e-6), ("float32", 1e4, 1e-6), ("float64", 1e8, 1e-6)],
)
def test_offsets_over_many_blocks_and_chunks(
    rng, monkeypatch, dtype, offset, tolerance
):
    monkeypatch.setattr(_rows, "CHUNK_SIZE", 60_000)
    A = (rng.normal(size=(30_000, 5)) + offset).astype(dtype)
    B = rng.normal(size=(30_000, 2)).astype(dtype)
    assert_moments(moments_of([A, B], PAIRS), A, B, tolerance=tolerance)


def test_constant_columns_are_exactly_dead_and_tiny_ones_live(rng):
    X = np.column_stack([np.full(999, 14.62), 1e-12 * rng.normal(size=999)])
    parts = [moments_of([X], [], rows) for rows in np.array_split(np.arange(999), 7)]
    merged = merge_moments(parts)
    assert merged.squares[0][0] == 0
    assert_allclose(merged.inverse_scale(0), [0, 1 / X[:, 1].std()])


@pytest.mark.parametrize("n_sets", [2, 12], ids=["cells", "one by one"])
def test_sets_may_overlap_and_repeat_rows(rng, n_sets):
    A, B = rng.normal(size=(3000, 3)), rng.normal(size=(3000, 2))
    sets = [rng.integers(3000, size=1000) for _ in range(n_sets)]
    layer = LayerStatistics(A)
    layer.expect(sets)
    for rows in sets:
        assert_moments(layer.moments(rows, B, pairs=PAIRS), A[rows], B[rows])


@given(
    seed=st.integers(0, 999),
    shares=st.lists(st.sampled_from([0.1, 0.6, 0.98, 1]), min_size=1, max_size=4),
    is_weighted=st.booleans(),
)
def test_any_set_follows_from_the_cells_of_others(seed, shares, is_weighted):
    rng = np.random.default_rng(seed)
    A = 1e6 + rng.normal(size=(600, 4))
    weights = rng.integers(3, size=600).astype(float) if is_weighted else None
    layer = LayerStatistics(A, weights)
    fold = rng.integers(6, size=600)
    layer.expect([np.flatnonzero((fold != i) & (fold < 5)) for i in range(5)])
    for share in shares:
        B = rng.normal(size=(600, 2))
        rows = np.flatnonzero((fold != rng.integers(7)) & (rng.random(600) < share))
        moments = layer.moments(rows, B, pairs=PAIRS, extremes=True)
        of_rows = None if weights is None else weights[rows]
        assert_moments(moments, A[rows], B[rows], of_rows, tolerance=1e-8)
        counted = A[rows] if weights is None else A[rows[of_rows > 0]]
        assert_allclose(moments.extremes, [counted.min(0), counted.max(0)], rtol=1e-14)


def test_rows_that_dwarf_the_others_are_not_subtracted(rng):
    A, B = rng.normal(size=(2, 600, 3))
    A[0] = 1e9
    layer = LayerStatistics(A)
    layer.expect([np.arange(600)])
    assert_moments(layer.moments(np.arange(1, 600), B, pairs=PAIRS), A[1:], B[1:])


def test_every_finite_float16_is_read_exactly():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)]
    assert _rows.read(values).tobytes() == values.astype(np.float32).tobytes()
