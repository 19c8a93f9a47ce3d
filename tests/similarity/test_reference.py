"""Dissimilarities, and layers against several subjects."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import pdist, squareform
from scipy.stats import rankdata, spearmanr

import skrep
from skrep import Dissimilarities, SkrepWarning, compare_to_reference, similarity_matrix

METRICS = {"rsa": "correlation", "rbf_cka": "euclidean", "mutual_knn": "cosine"}


@settings(max_examples=6)
@given(st.integers(0, 99), st.sampled_from(list(METRICS)))
def test_dissimilarities_give_what_their_features_give(seed, measure):
    rng = np.random.default_rng(seed)
    A, B = rng.normal(size=(2, 30, 6))
    B += A
    D = pdist(B, METRICS[measure])
    function = getattr(skrep, measure)
    for given_as in (D, 1e-20 * squareform(D)):
        assert function(A, Dissimilarities(given_as)) == pytest.approx(function(A, B))
    options = {
        "measure": measure,
        "n_permutations": 9,
        "groups": np.arange(30) // 2,
        "random_state": 0,
    }
    expected = similarity_matrix([A, B], **options).table
    found = similarity_matrix([A, Dissimilarities(D)], **options).table
    for name in ("value", "low", "chance", "pvalue"):
        assert_allclose(found[name], expected[name], atol=1e-9)


def test_tied_and_negative_dissimilarities(rng):
    a, b = rng.integers(-2, 3, size=(2, 190))
    assert skrep.rsa(Dissimilarities(a), Dissimilarities(a + b)) == pytest.approx(
        spearmanr(a, a + b)[0]
    )
    with pytest.raises(ValueError, match="negative"):
        skrep.rbf_cka(Dissimilarities(a), Dissimilarities(b))
    labels = np.arange(20)[:, None] % 4
    same = Dissimilarities(pdist(labels, "hamming"))
    assert skrep.mutual_knn(same, pickle.loads(pickle.dumps(same)), n_neighbors=4) == 1


@pytest.mark.parametrize(
    "name",
    [
        "linear_cka",
        "mean_cca",
        "svcca",
        "pwcca",
        "procrustes_distance",
        "cka_matrix",
        "similarity_matrix",
        "cka_permutation_test",
        "compare_to_reference",
    ],
)
def test_other_measures_refuse_them(rng, name):
    X = rng.normal(size=(20, 3))
    with pytest.raises(TypeError, match=r"is a Dissimilarities.*rsa"):
        getattr(skrep, name)(X, Dissimilarities(pdist(X)))


@pytest.mark.parametrize(
    ("D", "words"),
    [
        (np.triu(np.ones((4, 4)), 1), r"symmetric.*\(0, 1\)"),
        (np.eye(4), "1 - D"),
        (np.ones(5), "square matrix"),
        (np.ones((2, 6)), "several subjects"),
        ([1, np.nan, 2], "NaN"),
    ],
)
def test_what_is_no_matrix_of_dissimilarities(D, words):
    with pytest.raises(ValueError, match=words):
        Dissimilarities(D)


def test_a_sparse_matrix_of_dissimilarities_is_ambiguous():
    with pytest.raises(TypeError, match="toarray"):
        Dissimilarities(sparse.csr_array(1 - np.eye(4)))


@pytest.mark.parametrize("name", ["rsa", "linear_cka", "similarity_matrix"])
def test_a_bare_square_matrix_is_refused(rng, name):
    X = rng.normal(size=(30, 30))
    getattr(skrep, name)(X, X + X.T)
    with pytest.raises(ValueError, match=r"Dissimilarities\(D\)"):
        getattr(skrep, name)(X, 1 - np.corrcoef(X))


@pytest.fixture
def study(rng):
    early, late, twin = rng.normal(size=(3, 40, 8))
    subjects = [
        late @ rng.normal(size=(8, width)) + 2 * rng.normal(size=(40, width))
        for width in (20, 30, 25, 20)
    ]
    return {"early": early, "late": late}, subjects, twin


def test_rsa_and_its_ceiling_follow_their_definitions(study, pyplot):
    layers, subjects, twin = study
    vectors = np.array(
        [pdist(subject, "correlation").round(1) for subject in subjects]
    )  # with ties
    report = compare_to_reference(
        layers,
        list(map(Dissimilarities, vectors)),
        measure="rsa",
        random_layers=[[twin] * 2, [layers["late"]] * 2],
        random_state=0,
    )
    early, late, untrained = (
        np.mean([spearmanr(pdist(X, "correlation"), vector)[0] for vector in vectors])
        for X in (*layers.values(), twin)
    )
    table = report.table
    assert_allclose(table["value"], [early, late])
    assert_allclose(table["untrained"], (untrained + late) / 2)
    assert_allclose(table["chance"], 0, atol=0.01)
    assert table["pvalue"][1] == 0.005 < table["pvalue"][0]
    assert table["best"].tolist() == [False, True]
    ranks = rankdata(vectors, axis=1)
    lower = np.mean(
        [spearmanr(of_subject, ranks.sum(0) - of_subject)[0] for of_subject in ranks]
    )
    upper = np.mean([spearmanr(of_subject, ranks.sum(0))[0] for of_subject in ranks])
    assert_allclose(pickle.loads(pickle.dumps(report)).ceiling, (lower, upper))
    (band,) = report.plot().patches
    assert_allclose([band.get_y(), band.get_height()], [lower, upper - lower])
    assert "noise ceiling" in repr(report)


def test_the_ceiling_of_cka_is_of_the_mean_gram_matrix(study):
    layers, subjects, _ = study
    centred = [subject - subject.mean(axis=0) for subject in subjects]
    scaled = [
        subject / np.linalg.norm(subject.T @ subject) ** 0.5 for subject in centred
    ]
    lower = np.mean(
        [
            skrep.linear_cka(subject, np.hstack(scaled[:i] + scaled[i + 1 :]))
            for i, subject in enumerate(scaled)
        ]
    )
    upper = np.mean(
        [skrep.linear_cka(subject, np.hstack(scaled)) for subject in scaled]
    )
    assert_allclose(
        compare_to_reference(
            layers, subjects, measure="linear_cka", n_permutations=0
        ).ceiling,
        (lower, upper),
    )


def test_subjects_who_disagree_widen_the_interval(study):
    layers, subjects, _ = study
    one = compare_to_reference(layers, subjects[0], n_permutations=0)
    matrix = similarity_matrix(layers, subjects[0], n_permutations=0)
    assert_allclose(one.table["low"], matrix.low[:, 0])
    assert one.ceiling is None
    split = compare_to_reference(
        layers, [*subjects[:2], layers["early"]], n_permutations=0
    ).table
    assert split["best"].all()
    assert split["low"][1] < one.table["low"][1] - 0.1


def test_a_distance_has_no_ceiling_and_its_lowest_is_best(study):
    layers, subjects, _ = study
    report = compare_to_reference(
        layers,
        subjects,
        measure="procrustes_distance",
        n_permutations=19,
        random_state=0,
    )
    assert report.ceiling is None
    assert report.table["best"].tolist() == [False, True]
    assert report.table["pvalue"][1] == 0.05


def test_every_bare_twin_counts_and_the_report_says_what_they_are(study, rng):
    layers, subjects, _ = study
    twins = list(rng.normal(size=(4, 40, 8)))
    matrix = similarity_matrix(
        layers["late"],
        subjects[0],
        random_layers=(twins, subjects[:1] * 4),
        n_permutations=0,
    )
    expected = np.mean(
        [skrep.linear_cka(twin, subjects[0], debiased=True) for twin in twins]
    )
    assert matrix.untrained == pytest.approx(expected)
    assert "compare_to_reference" in repr(matrix)


def test_dissimilarities_keep_the_checks_of_features(rng):
    pd = pytest.importorskip("pandas")
    groups = np.repeat(range(8), [3, 4, 5, 6, 7, 5, 4, 6])
    X, by_group = rng.normal(size=(40, 5)), rng.normal(size=(8, 5))[groups]
    D = Dissimilarities(pdist(by_group, "correlation"))
    assert (
        compare_to_reference(
            X, D, measure="rsa", groups=groups, n_permutations=9
        ).table["pvalue"]
        > 0
    )
    with pytest.raises(ValueError, match="another order"):
        skrep.rsa(
            pd.DataFrame(X), Dissimilarities(pd.DataFrame(D.matrix).iloc[::-1, ::-1])
        )
    with pytest.warns(SkrepWarning, match="undefined"):
        assert np.isnan(skrep.mutual_knn(X, Dissimilarities(np.zeros((40, 40)))))
    with pytest.raises(TypeError, match="is a Dissimilarities"):
        skrep.RidgeProbe().fit(D, X[:, 0])
