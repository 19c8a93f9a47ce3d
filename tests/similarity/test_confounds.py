"""Batches that move both sides."""

import batches
import numpy as np
import pytest
from numpy.testing import assert_allclose

import skrep
from skrep.similarity._confounds import Confounds


def less_batch_means(X, batch):
    return X - np.array([X[batch == b].mean(axis=0) for b in np.unique(batch)])[batch]


@pytest.fixture
def data(rng):
    batch = np.arange(120) // 4
    A, B = rng.normal(size=(2, 120, 40)) + 3 * rng.normal(size=(2, 30, 40))[:, batch]
    return A, B, batch


@pytest.mark.parametrize("measure", ["debiased_cka", "linear_cka", "rsa"])
def test_values_are_of_residuals_and_chance_is_that_of_unrelated_ones(
    data, rng, measure
):
    A, B, batch = data
    options = {"measure": measure, "random_state": 0}
    result = skrep.similarity_matrix(A, B, confounds=batch, **options)

    def of_residuals(*sides):
        sides = [less_batch_means(side, batch) for side in sides]
        plain = {"n_permutations": 0, "confidence": None, "order": False}
        return skrep.similarity_matrix(*sides, **plain, **options).values

    assert_allclose(result.values, of_residuals(A, B))
    unrelated = [of_residuals(*rng.normal(size=(2, 120, 40))) for _ in range(20)]
    assert_allclose(result.chance, np.mean(unrelated), atol=0.015)
    assert result.pvalues > 0.05
    assert result.design == "120 independent rows"
    related = skrep.similarity_matrix(A, B + A, confounds=batch, **options)
    assert related.pvalues < 0.01


@pytest.mark.parametrize("debiased", [False, True])
def test_the_estimator_and_the_reference_agree_with_the_matrix(data, rng, debiased):
    A, B, batch = data
    confounds = {"batch": batch, "age": rng.normal(size=120)}
    measure = "debiased_cka" if debiased else "linear_cka"
    options = {"confounds": confounds, "measure": measure, "random_state": 0}
    matrix = skrep.similarity_matrix(A, B, n_permutations=49, **options)
    fitted = skrep.LinearCKA(debiased).fit(A, B, confounds=confounds)
    table = skrep.compare_to_reference(A, [B], n_permutations=49, **options).table
    value = skrep.linear_cka(A, B, debiased=debiased, confounds=confounds)
    values = [fitted.cka_, fitted.score(A, B, confounds=confounds), *table["value"]]
    assert_allclose([*values, matrix.values.item()], value)
    assert_allclose([fitted.chance_, *table["chance"]], matrix.chance.item(), atol=0.01)


def test_chance_for_wide_layers_is_that_of_unrelated_residuals(rng):
    A, B = rng.normal(size=(2, 60, 500))
    confounds = {"site": rng.integers(4, size=60), "age": rng.normal(size=(60, 5))}
    result = skrep.similarity_matrix(A, B, confounds=confounds, random_state=0)
    unrelated = [
        skrep.linear_cka(
            *rng.normal(size=(2, 60, 500)), debiased=True, confounds=confounds
        )
        for _ in range(10)
    ]
    assert_allclose(result.chance, np.mean(unrelated), atol=0.015)


def test_redrawn_residuals_are_residuals_with_the_same_covariance(rng):
    Z = rng.normal(size=(30, 3))
    confounds = Confounds.read(Z, 30, 5)
    R = confounds.residuals(rng.normal(size=(30, 5)))
    (drawn,) = confounds.redrawn([R], rng.permutation(30))
    assert_allclose(np.column_stack([Z, np.ones(30)]).T @ drawn, 0, atol=1e-10)
    assert_allclose(drawn.T @ drawn, R.T @ R)
    assert_allclose(confounds.redrawn([R], np.arange(30))[0], R)


@pytest.mark.filterwarnings("ignore:The rows come in a few long stretches")
def test_a_confound_does_not_relate_two_series():
    found = [
        batches.series(
            np.random.default_rng(seed), 0, lambda rng, n: rng.normal(size=n)
        )
        for seed in range(20)
    ]
    assert sum(found) <= 3


def test_batches_that_cross_groups_do_not_relate_wide_layers():
    options = {"n_levels": (6,), "has_groups": True}
    rngs = map(np.random.default_rng, range(20))
    assert sum(batches.wide_layers(rng, 0, **options) for rng in rngs) <= 3
    assert batches.wide_layers(np.random.default_rng(0), 0.8, **options)


def test_confounds_that_leave_no_rows_to_permute_are_undecided(rng):
    A, B, Z = rng.normal(size=(3, 30, 16))
    with pytest.warns(skrep.SkrepWarning, match="fewer confounds"):
        result = skrep.similarity_matrix(A, B, confounds=Z, random_state=0)
    assert result.undecided.all()


def test_a_bad_confound_is_called_by_its_name(data):
    A, B, _ = data
    with pytest.raises(ValueError, match=r"^The confound contains NaN[^']*$"):
        skrep.similarity_matrix(A, B, confounds=np.full(120, np.nan))


def test_twins_lose_the_confounds_too(data):
    A, B, batch = data
    result = skrep.similarity_matrix(A, B, confounds=batch, random_layers=[[A], [B]])
    assert_allclose(result.untrained, result.values)


def test_dissimilarities_have_no_residuals(data):
    A, _, batch = data
    D = skrep.Dissimilarities(1 - np.corrcoef(A))
    with pytest.raises(TypeError, match="which Dissimilarities lack"):
        skrep.compare_to_reference(A, D, measure="rsa", confounds=batch)


def test_the_ties_of_a_batch_are_no_relation_in_a_series():
    batch, n_false = np.arange(120) // 4, 0
    options = {"confounds": batch, "order": np.arange(120), "n_permutations": 1}
    for seed in range(30):
        A, B = np.random.default_rng(seed).normal(size=(2, 120, 40))
        result = skrep.similarity_matrix(
            A, B, confidence=None, random_state=0, **options
        )
        n_false += result.pvalues.item() <= 0.05
    assert n_false <= 4


def test_confounds_in_another_order_are_refused(data):
    pd = pytest.importorskip("pandas")
    A, B, batch = data
    for function in [
        skrep.similarity_matrix,
        skrep.compare_to_reference,
        skrep.linear_cka,
        skrep.LinearCKA().fit,
    ]:
        with pytest.raises(ValueError, match="another order"):
            function(pd.DataFrame(A), B, confounds=pd.Series(batch)[::-1])
