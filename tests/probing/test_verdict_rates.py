"""A few trials of the simulations in examples/benchmarks/rates.

The benchmark measures the rates. These tests fail if a short run contradicts one.
"""

from functools import partial

import designs
import pytest
import verdicts
from scipy.stats import binom
from simulation import simulate

pytestmark = pytest.mark.slow

DESIGNS = {
    name: own for table in verdicts.DESIGNS.values() for name, own in table.items()
}


def assert_no_more_often(failures, rate):
    assert binom.sf(failures.sum() - 1, len(failures), rate) > 0.05


@pytest.mark.parametrize(
    ("name", "n_trials"),
    [
        ("Any `readable`: 12 noise layers, 3 targets, accuracy", 30),
        ("Any `learned`: 12 random layers, 4 targets, 5 twins", 12),
        ("Above baselines: a random layer, 5 twins", 60),
        ("Not at chance: `LeaveOneOut`, 40 rows", 30),
        ("Not at chance: unstratified `KFold(10)`, 60 rows", 60),
        ("Not at chance: 6 groups", 50),
        ("Not at chance: 12 groups of 5 to 150 rows", 50),
        ("Not at chance: unrelated series, `TimeSeriesSplit`, pearson", 40),
        ("Not at chance: a trend, `TimeSeriesSplit`, pooled_r2", 20),
        ("Any, on clean rows: 100 rows of a quantity", 60),
        ("Any, on clean rows: sorted by class", 40),
        ("Any, on clean rows: sorted by the quantity", 40),
    ],
)
def test_false_findings_and_cautions_are_rare(name, n_trials):
    happened, _ = simulate(DESIGNS[name], n_trials)
    assert_no_more_often(happened, 0.05)


@pytest.mark.parametrize(
    "name",
    [
        "Score: 40 rows, r2",
        "Score: t₃ noise, 200 rows, r2",
        "Score: a lognormal target, 200 rows, r2",
        "Score: accuracy 0.98 on 100 rows",
        "Difference: nearly equal layers, accuracy",
        "Difference: 40 rows, r2",
    ],
)
def test_intervals_cover_or_there_is_a_caution(name):
    covered, cautioned = simulate(DESIGNS[name], 60)
    assert_no_more_often(~covered & ~cautioned, 0.08)


@pytest.mark.parametrize(
    ("name", "n_trials", "rate"),
    [
        ("Above baselines: γ, accuracy", 40, 0.95),
        ("`learned` among 12 layers: γ, r2", 40, 0.9),
        ("`learned` among 12 layers: γ, accuracy", 40, 0.9),
        ("`readable` by AUC among 12 layers: 20 rare rows of 400", 15, 0.95),
        ("`best` holds the best of 12 close layers, r2", 20, 0.92),
        ("`best` leaves out a much worse layer", 10, 0.95),
        ("Ordered rows: lag-1 correlation 0.9", 20, 0.95),
        ("Copies: 30% of rows repeated", 10, 0.95),
    ],
)
def test_what_is_there_is_found(name, n_trials, rate):
    found, _ = simulate(DESIGNS[name], n_trials)
    assert_no_more_often(~found, 1 - rate)


def test_a_real_layer_is_learned_in_a_whole_table_of_twelve():
    design = partial(verdicts.real_layer_is_learned, target="γ", is_class=True)
    learned, _ = simulate(partial(design, n_layers=12), 4)
    assert learned.all()


@pytest.mark.parametrize(
    ("name", "power"),
    [
        ("500 rows, 12 similar layers, classes", 0.7),
        ("80 pairs", 0.85),
        ("10 runs of a series", 0.4),
        ("One series, cut into 150 groups", 0.4),
        ("10 groups with a class each", 0.9),
        ("20 speakers × 30 sentences", 0.9),
    ],
)
def test_readable_follows_the_design(name, power):
    design, effect = designs.DESIGNS[name]
    false, _ = simulate(partial(designs.readable, design=design, effect=0), 20)
    assert_no_more_often(false > 0, 0.05)
    _, found = simulate(partial(designs.readable, design=design, effect=effect), 8)
    assert found.mean() > power


def test_groups_that_are_cut_from_one_series_do_not_vouch_for_each_other():
    design, effect = designs.DESIGNS["One series, cut into 12 groups"]
    false, _ = simulate(partial(designs.readable, design=design, effect=0), 150)
    assert_no_more_often(false > 0, 0.05)
    _, found = simulate(partial(designs.readable, design=design, effect=effect), 20)
    assert found.mean() > 0.6


def test_similar_layers_are_learned_on_950_rows():
    assert simulate(designs.beside_twins, 12, n_rows=950, gain=0.09).mean() > 0.75
