import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from skrep import (
    SkrepWarning,
    coding_rate,
    describe_layers,
    mutual_knn,
    neural_collapse,
    nn_error,
    rate_reduction,
)


def first_row(*args, **options):
    table = describe_layers(*args, random_state=0, **options).table
    return {name: column[0] for name, column in table.items()}


def votes_by_definition(X, y, groups, k):
    distances = cdist(X, X).round(9)
    distances[groups[:, None] == groups] = np.inf
    last = np.sort(distances, axis=1)[:, k - 1 : k]
    closer, tied = distances < last, distances == last
    shares = closer + tied * ((k - closer.sum(1)) / tied.sum(1))[:, None]
    votes = (shares @ np.eye(y.max() + 1)[y]).round(9)
    wins = votes == votes.max(axis=1, keepdims=True)
    return np.mean(wins[range(len(y)), y] / wins.sum(axis=1))


@given(st.integers(0, 999), st.sampled_from([3, 90]), st.sampled_from([1, 3]))
def test_equals_the_definitions(seed, width, group_size):
    rng = np.random.default_rng(seed)
    X, y, groups = (
        rng.normal(size=(45, width)) + 2,
        np.arange(45) % 4,
        np.arange(45) // group_size,
    )
    found = first_row(X, y, groups=groups, eps=0.3, n_neighbors=4)
    centred = X - X.mean(axis=0)
    shares = np.linalg.svdvals(centred)
    shares /= shares.sum()
    unit = centred / np.linalg.norm(centred, axis=1, keepdims=True)
    distances = np.sort(
        np.where(groups[:, None] == groups, np.inf, cdist(X, X)), axis=1
    )
    ratios = np.sort(np.log(distances[:, 1] / distances[:, 0]))
    expected = {
        "effective_rank": np.exp(-shares @ np.log(shares + 1e-300)),
        "intrinsic_dimension": 39 / (ratios[:40].sum() + 5 * ratios[39]),
        "coding_rate": coding_rate(unit, eps=0.3),
        "rate_reduction": rate_reduction(unit, y, eps=0.3),
        "knn_accuracy": votes_by_definition(X, y, groups, 4),
        "collapse": neural_collapse(X, y).within_class,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("group_size", [1, 4, 200])
def test_copies_vote_as_if_their_ties_were_broken_at_random(rng, group_size):
    cell = np.arange(1200) % 3
    y = 2 * cell + (np.arange(1200) // 3 % 10 < np.array([5, 7, 10])[cell])
    X, groups = np.eye(3)[cell], np.arange(1200) // group_size
    jittered = X + rng.normal(size=X.shape) / 100
    found = first_row(X, y, groups=groups, n_neighbors=5)["knn_accuracy"]
    assert found == pytest.approx(votes_by_definition(jittered, y, groups, 5), abs=0.04)


def test_copies_in_a_rows_own_group_have_no_vote():
    groups = np.arange(60) // 10
    X, y = groups // 2, groups % 2
    assert first_row(X, y, groups=groups, n_neighbors=5)["knn_accuracy"] == 0


def test_intrinsic_dimension_of_a_curved_sheet_with_copies(rng):
    X = np.tanh(rng.uniform(-1, 1, size=(2000, 3)) @ rng.normal(size=(3, 40)))
    dimension = first_row(X)["intrinsic_dimension"]
    assert dimension == pytest.approx(3, abs=0.2)
    assert first_row(np.vstack([X, X[:900]]))["intrinsic_dimension"] == pytest.approx(
        dimension
    )
    # One input in several batches gives copies that differ by rounding.
    rerun = X[rng.integers(50, size=3000)] + 2e-7 * rng.normal(size=(3000, 40))
    found = first_row(np.vstack([X, rerun]))["intrinsic_dimension"]
    assert found == pytest.approx(dimension, rel=1e-3)
    in_half_precision = np.vstack([X, X[:20].astype("f2")])
    found = first_row(in_half_precision)["intrinsic_dimension"]
    assert found == pytest.approx(dimension, rel=0.06)


def test_wide_noise_is_no_better_than_its_own_shuffles(rng):
    X, y = rng.normal(size=(100, 2048)), np.arange(100) % 10
    found = first_row(X, y)
    for name in ("rate_reduction", "collapse"):
        assert found[name] == pytest.approx(found[f"shuffled_{name}"], rel=0.25)
    result = neural_collapse(X, y, random_state=0)
    assert result.within_class == pytest.approx(result.within_class_chance, rel=0.25)
    assert result.etf_distance == pytest.approx(result.etf_distance_chance, rel=0.25)
    assert_allclose(result.dimensions, result.dimensions_chance)


def test_labels_of_groups_are_shuffled_as_groups(rng):
    groups = np.arange(400) // 20
    X = rng.normal(size=(20, 30))[groups] + rng.normal(size=(400, 30)) / 5
    found = first_row(X, groups % 2, groups=groups)
    assert found["knn_accuracy"] < 0.8
    assert found["rate_reduction"] == pytest.approx(
        found["shuffled_rate_reduction"], rel=0.1
    )
    result = neural_collapse(X, groups % 2, groups=groups, random_state=0)
    assert result.within_share_chance < 0.97


def test_twins_subsamples_and_plots(rng, pyplot):
    layers, *twins = (
        {"a": rng.normal(size=(90, 4)), "<b>": rng.normal(size=(90, 6))}
        for _ in range(3)
    )
    y, options = np.arange(90) % 3, {"max_samples": 50, "random_state": 0}
    result = describe_layers(layers, y, random_layers=iter(twins), n_jobs=2, **options)
    alone = [describe_layers(twin, y, **options).table for twin in twins]
    for name in ("effective_rank", "knn_accuracy", "shuffled_rate_reduction"):
        assert_allclose(
            result.table[f"random_{name}"], (alone[0][name] + alone[1][name]) / 2
        )
    assert (result.n_samples, result.n_twins) == (50, 2)
    assert "&lt;b&gt;" in result._repr_html_()
    assert [len(ax.lines) for ax in result.plot()] == [2, 2, 2, 4, 4, 4]


def test_form_of_the_data_does_not_matter(rng, disguise):
    X, y = rng.integers(9, size=(60, 5)).astype(float), np.arange(60) % 3
    expected, found = (first_row(H, y) for H in (X, disguise(X)))
    assert found == pytest.approx(expected, rel=1e-5, nan_ok=True)


@pytest.mark.parametrize("groups", [None, np.arange(300) // 3])
def test_a_quantity_is_described_by_its_neighbours_error(rng, groups, pyplot):
    X, twin = rng.normal(size=(2, 300, 3))
    y = 40 + 5 * X[:, 0]
    result = describe_layers({"a": X}, y, random_layers={"a": twin}, groups=groups)
    own, untrained = (nn_error(Z, y, n_neighbors=10, groups=groups) for Z in (X, twin))
    table = result.table
    assert table["knn_error"] == pytest.approx(own.error)
    assert table["random_knn_error"] == pytest.approx(untrained.error)
    assert result.chance == pytest.approx(own.chance_error[0])
    assert table["shuffled_knn_error"] == pytest.approx(result.chance, rel=0.05)
    assert "rate_reduction" not in table
    assert "A neighbour" in repr(result)
    assert len(result.plot()) == 4
    assert "knn_error" in describe_layers(X, (2 * y).round()).table
    assert "knn_accuracy" in describe_layers(X, 1.0 * (y > 40)).table


def test_bad_input(rng):
    X, y = rng.normal(size=(30, 3)), np.arange(30) % 3
    with pytest.warns(SkrepWarning, match="For layer “b”, no column varies"):
        table = describe_layers({"a": X, "b": 0 * X + 14.62}, y).table
    assert np.isnan(table["knn_accuracy"]).tolist() == [False, True]
    with pytest.warns(SkrepWarning, match="For a twin of layer “a”, no column varies"):
        describe_layers({"a": X}, random_layers=[{"a": 0 * X}, {"a": X}])
    for args, words in [
        (({"a": X, "b": X[:9]},), "Layer 'b' has 9 rows"),
        ((X * np.inf,), "infinity"),
        ((X, 0 * y), "one class"),
        ((X[:9], y[:9]), "n_neighbors=10"),
    ]:
        with pytest.raises(ValueError, match=words):
            describe_layers(*args)
    with pytest.raises(TypeError, match=r"takes one array.*describe_layers"):
        mutual_knn({"a": X}, X)
    with pytest.raises(TypeError, match="describe_layers"):
        coding_rate({"a": X})
