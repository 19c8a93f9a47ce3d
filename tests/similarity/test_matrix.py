import itertools
from functools import partial
from itertools import combinations
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal
from scipy.stats import t as student

import skrep
from skrep import (
    SkrepWarning,
    cka_matrix,
    compare_similarity,
    linear_cka,
    similarity_matrix,
)
from skrep._study.design._controls import swapped_groups
from skrep.similarity import _gram_products as _permutation
from skrep.similarity import _resampling
from skrep.similarity.cka import _alignment

NAMES = [
    "linear_cka",
    "rbf_cka",
    "mean_cca",
    "svcca",
    "pwcca",
    "procrustes_distance",
    "rsa",
    "mutual_knn",
]
FUNCTIONS = {name: getattr(skrep, name) for name in NAMES}
FUNCTIONS["debiased_cka"] = partial(linear_cka, debiased=True)
PLAIN = {"n_permutations": 0, "confidence": None}


@pytest.fixture
def nets(rng):
    """Each layer of the second network is a noisy copy of the first's other layer."""
    a = {"x": rng.normal(size=(60, 4)), "y": rng.normal(size=(60, 7))}
    return a, {
        "p": a["y"][:, :6] + rng.normal(size=(60, 6)) / 3,
        "q": a["x"] + rng.normal(size=(60, 4)) / 3,
    }


def pairwise(function, a, b):
    return np.array([[function(A, B) for B in b.values()] for A in a.values()])


def cka_across_groups(A, B, groups):
    """The definition: fit offsets a_i + a_j to the pairs in different groups."""
    pairs = [
        (i, j) for i, j in combinations(range(len(A)), 2) if groups[i] != groups[j]
    ]
    i, j = np.transpose(pairs)
    design = np.eye(len(A))[i] + np.eye(len(A))[j]
    entries = np.column_stack([(X @ X.T)[i, j] for X in (A, B)])
    a, b = (entries - design @ np.linalg.lstsq(design, entries)[0]).T
    return a @ b / np.sqrt((a @ a) * (b @ b))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("grouped", [False, True])
def test_values_chance_and_pvalues_equal_a_plain_loop(nets, name, grouped):
    a, b = nets
    groups = np.repeat(range(25), [2] * 15 + [3] * 10) if grouped else None
    function = FUNCTIONS[name]
    if grouped and name == "debiased_cka":
        function = partial(cka_across_groups, groups=groups)
    units = groups if grouped else np.arange(60)
    orders = list(
        swapped_groups(units, np.bincount(units), 19, np.random.default_rng(0))
    )
    with patch.object(_resampling, "swapped_groups", return_value=orders):
        result = similarity_matrix(
            a, b, measure=name, groups=groups, n_permutations=19, random_state=0
        )
    values = pairwise(function, a, b)
    null = np.array(
        [pairwise(function, a, {k: B[o] for k, B in b.items()}) for o in orders]
    )
    assert_allclose(result.values, values, atol=1e-9)
    if name == "debiased_cka":
        assert not result.chance.any()
    elif name == "linear_cka" and not grouped:
        assert_allclose(result.chance, cka_matrix(a, b).chance)
    else:
        assert_allclose(result.chance, null.mean(axis=0), atol=1e-9)
    scores = np.array([values, *null]) * (-1 if name == "procrustes_distance" else 1)
    scores = (scores - scores.mean(axis=0)) / scores.std(axis=0)
    reached = scores.max(axis=(1, 2))[:, None, None] >= scores[0] - 1e-9
    assert_allclose(result.pvalues, reached.mean(axis=0))
    assert result.matches == {"x": "q", "y": "p"}
    assert (result.low < values).all()
    assert (values < result.high).all()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_network_against_itself(nets, name):
    layers = nets[0] | nets[1]
    result = similarity_matrix(layers, measure=name, n_permutations=5, confidence=None)
    assert_allclose(result.values, pairwise(FUNCTIONS[name], layers, layers), atol=1e-7)
    assert result.matches == {"x": "q", "y": "p", "p": "y", "q": "x"}


@given(
    st.integers(0, 999),
    st.sampled_from([2, 5, 300]),
    st.lists(st.integers(1, 6), min_size=5, max_size=9),
    st.booleans(),
)
@pytest.mark.filterwarnings("ignore::skrep.SkrepWarning")
def test_debiasing_with_groups_equals_its_definition(seed, width, sizes, has_a_half):
    rng = np.random.default_rng(seed)
    sizes = [*sizes, sum(sizes)] if has_a_half else sizes
    groups = rng.permutation(np.repeat(range(len(sizes)), sizes))
    A, noise = rng.normal(size=(2, len(groups), width))
    with patch.object(_alignment, "MAX_TILE_ROWS", 7):
        found = similarity_matrix(A + 5, A + noise, groups=groups, **PLAIN).values
    assert found.item() == pytest.approx(
        cka_across_groups(A, A + noise, groups), abs=1e-6
    )


@pytest.mark.parametrize("width", [3, 300])
def test_the_interval_is_the_jackknife(rng, width):
    A, noise = rng.normal(size=(2, 40, width))
    B, C = A + noise, A + 2 * rng.normal(size=A.shape)
    cka = FUNCTIONS["debiased_cka"]
    rests = [np.delete(np.arange(40), i) for i in range(40)]
    differences = [cka(A[r], B[r]) - cka(A[r], C[r]) for r in rests]
    margin = student.ppf(0.95, 39) * np.sqrt(39) * np.std(differences)
    with patch.object(_alignment, "MAX_TILE_ROWS", 16):
        result = compare_similarity(A, B, C, confidence=0.9)
    assert result.difference == pytest.approx(cka(A, B) - cka(A, C))
    assert (result.low, result.high) == pytest.approx(
        result.difference + np.array([-margin, margin])
    )


@pytest.mark.parametrize("measure", ["debiased_cka", "linear_cka"])
def test_both_routes_give_the_same_permutations(nets, measure):
    found = []
    for cost in (0, 1e9):
        with patch.object(_permutation, "MOVE_COST", cost):
            found.append(
                similarity_matrix(
                    *nets, measure=measure, groups=np.arange(60) // 2, random_state=0
                )
            )
    assert_equal(found[0].pvalues, found[1].pvalues)
    assert_allclose(found[0].chance, found[1].chance)


def test_groups_take_away_a_false_likeness(rng):
    groups = np.arange(600) // 20
    A, B = rng.normal(size=(2, 30, 50))[:, groups] + rng.normal(size=(2, 600, 50))
    assert similarity_matrix(A, B, n_permutations=0).low > 0.2
    result = similarity_matrix(A, B, groups=groups, random_state=0)
    assert result.low < 0 < result.high
    assert result.pvalues > 0.05


def test_many_rows_need_no_square_matrix(rng):
    A, noise = rng.normal(size=(2, 100_000, 4)).astype("f4")
    result = similarity_matrix(A, A + noise, n_permutations=2)
    assert result.low < 0.5 < result.high < result.low + 0.01


def test_functions_and_their_options(nets):
    a, b = nets
    calls = []

    def first_columns(A, B):
        calls.append(A.shape)
        value = np.corrcoef(A[:, 0], B[:, 0])[0, 1]
        A[:] = 0
        return value

    result = similarity_matrix(
        a, b, measure=first_columns, n_permutations=9, n_jobs=2, random_state=0
    )
    assert len(calls) == 4 * (1 + 20 + 10) + 2
    assert result.values[0, 1] == pytest.approx(
        np.corrcoef(a["x"][:, 0], b["q"][:, 0])[0, 1]
    )
    assert result.measure == "first_columns"
    assert result.low[0, 1] > 0.8
    for function in [
        partial(skrep.mutual_knn, n_neighbors=3),
        partial(linear_cka, drop_top=1),
        partial(skrep.rbf_cka, debiased=True),
    ]:
        assert_allclose(
            similarity_matrix(a, b, measure=function, **PLAIN).values,
            pairwise(function, a, b),
        )
    assert similarity_matrix(
        a, b, measure=skrep.procrustes_distance, **PLAIN
    ).is_distance


def test_twins(nets, rng):
    a, b = nets
    twins_a, twins_b = (
        [{k: rng.normal(size=v.shape) for k, v in net.items()} for _ in range(2)]
        for net in nets
    )
    expected = np.mean(
        [pairwise(skrep.rsa, *pair) for pair in zip(twins_a, twins_b, strict=True)],
        axis=0,
    )
    in_turn = [twins_a[0], twins_b[0], twins_a[1], twins_b[1]]
    for twins in [(twins_a, twins_b), (iter(twins_a), iter(twins_b)), iter(in_turn)]:
        assert_allclose(
            similarity_matrix(
                a, b, measure="rsa", random_layers=twins, **PLAIN
            ).untrained,
            expected,
        )
    alone = similarity_matrix(a, measure="rsa", random_layers=twins_a[0], **PLAIN)
    assert_allclose(alone.untrained, pairwise(skrep.rsa, twins_a[0], twins_a[0]))
    with pytest.raises(ValueError, match="a twin for each"):
        similarity_matrix(a, b, random_layers=twins_a[0])
    with pytest.raises(ValueError, match="Twin 2 of random_layers lacks"):
        similarity_matrix(a, b, random_layers=twins_a)


@pytest.mark.parametrize("name", ["debiased_cka", "svcca"])
def test_form_of_the_data_does_not_matter(rng, disguise, name):
    A = rng.integers(9, size=(60, 4)).astype(float)
    B = A[:, :3] ** 2 + rng.normal(size=(60, 3))
    options = {"measure": name, "groups": np.arange(60) // 2, "random_state": 0}
    expected, found = (
        similarity_matrix(X, B, n_permutations=19, **options) for X in (A, disguise(A))
    )
    for column in ("values", "low", "chance", "pvalues"):
        assert_allclose(getattr(found, column), getattr(expected, column), atol=1e-5)
    assert compare_similarity(B, A, disguise(A), **options).difference == pytest.approx(
        0, abs=1e-5
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_constant_layer_harms_no_other(nets, name):
    a, b = nets
    options = {"measure": name, "n_permutations": 9, "random_state": 0}
    expected = similarity_matrix(a, b, **options)
    with pytest.warns(SkrepWarning, match="layer 'dead' of layers_a"):
        found = similarity_matrix(
            a | {"dead": np.full((60, 3), [1, 2, 14.62])}, b, **options
        )
    for column in ("values", "low", "chance", "pvalues"):
        assert_allclose(getattr(found, column)[:2], getattr(expected, column))
        assert np.isnan(getattr(found, column)[2]).all()
    assert found.matches["dead"] is None


def test_bad_input_and_too_few_groups(nets):
    a, b = nets
    for options, words in [
        ({"layers_b": b["p"][:9]}, "layer '0' of layers_b has 9 rows"),
        ({"layers_b": b["p"] * np.nan}, "NaN"),
        ({"measure": "cka"}, "measure must be one of"),
        ({"groups": np.arange(60) % 3}, "at least 4 groups"),
        ({"confidence": 95}, "confidence"),
        ({"layers_b": np.eye(60), "measure": "mean_cca"}, "of layers_b has rank 59"),
    ]:
        with pytest.raises(ValueError, match=words):
            similarity_matrix(a, **options)
    with pytest.warns(SkrepWarning, match="at least 5 groups|too few for a p-value"):
        result = similarity_matrix(a, groups=np.repeat(range(4), [10, 12, 18, 20]))
    assert np.isnan([result.low, result.pvalues]).all()
    assert len(result.cautions) == 2
    with pytest.raises(MemoryError, match="fewer"):
        similarity_matrix(np.ones((100_000, 2)), measure="rsa")


def test_a_wider_layer_is_not_called_closer_for_its_width(rng):
    reference, wide = rng.normal(size=(2, 200, 60))
    result = compare_similarity(
        reference, wide, rng.normal(size=(200, 3)), measure="linear_cka", random_state=0
    )
    assert result.low > 0
    assert result.closer is None
    near, far = reference + wide / 3, reference + wide
    assert (
        compare_similarity(reference, near, far, measure="procrustes_distance").closer
        == "A"
    )
    assert compare_similarity(reference, far, near).closer == "B"


@pytest.mark.parametrize(
    "function",
    [
        linear_cka,
        cka_matrix,
        skrep.rbf_cka,
        skrep.LinearCKA().fit,
        partial(similarity_matrix, **PLAIN),
        partial(skrep.cka_permutation_test, n_permutations=3),
        lambda A, B: compare_similarity(A, B, B),
    ],
)
@pytest.mark.parametrize("cause", ["a few rows carry", "one direction carries"])
def test_cautions_when_little_carries_the_value(rng, function, cause):
    A, B = rng.normal(size=(2, 600, 100))
    function(A, B)
    if "rows" in cause:
        A[::12] += 20 * rng.normal(size=100)
    else:
        A += 2 * rng.normal(size=(600, 1))
    with pytest.warns(SkrepWarning, match=cause):
        function(A, B)


def test_prints_and_plots(nets, pyplot):
    pytest.importorskip("pandas")
    result = similarity_matrix(
        *nets, measure="procrustes_distance", n_permutations=9, random_state=0
    )
    assert "Low values mean alike" in repr(result)
    assert result.to_frame().query("match")["column"].tolist() == ["q", "p"]
    image = result.plot().images[0]
    assert (image.get_clim(), image.cmap.name) == ((0, np.pi / 2), "cividis_r")
    assert_allclose(
        result.plot(show="excess").images[0].get_array(), result.chance - result.values
    )
    with pytest.raises(ValueError, match="needs random_layers"):
        result.plot(show="untrained")


def test_the_spread_of_debiased_cka_under_shuffling_has_a_formula(rng):
    A, B = rng.lognormal(size=(2, 6, 3))
    values = [
        skrep.linear_cka(A, B[list(order)], debiased=True)
        for order in itertools.permutations(range(6))
    ]
    assert np.var(values) == pytest.approx(2 / (6 * 3))


def test_plain_likeness_needs_no_draws(rng, monkeypatch):
    A, B = rng.normal(size=(2, 200, 5))
    drawn = similarity_matrix([A, B], A + B / 9, random_state=0).pvalues
    assert drawn[0] == 0.005 < drawn[1]
    monkeypatch.setattr(skrep.similarity._similarity_matrix, "draw_null", None)
    assert (similarity_matrix([A, B], A + B).pvalues == 0.005).all()
