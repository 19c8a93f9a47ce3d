"""How often are intervals right that also allow for runs, episodes or subjects?"""

from functools import partial

import numpy as np
from simulation import Table, simulate

import skrep


def runs(rng, n_runs, gap=0.0, spread=0.15, n_layers=1, group_size=1):
    """Return a difference in accuracy with its bounds, and whether any layer differs.

    A run's layers hold the class more or less well by its seed. All runs of a recipe
    also find the same rows hard.
    """
    groups = np.arange(300) // group_size
    y = np.arange(300) % 2 == 0

    def recipe(strength):
        hard = rng.normal(size=300)[groups] * (2 * y - 1)
        for _ in range(n_runs):
            layers = rng.normal(size=(n_layers, 300, 3))
            size = strength + spread * rng.normal(size=(n_layers, 1))
            layers[..., 0] = 0.7 * (layers[..., 0] + hard) + size * (2 * y - 1)
            yield skrep.probe_layers(
                list(layers),
                y,
                probe=skrep.RidgeProbeClassifier(),
                groups=groups if group_size > 1 else None,
                # One report in 500 takes its rows for a series, and cannot be paired.
                order=False,
                cv=3,
                n_controls=0,
                random_state=0,
            )

    table = skrep.compare_runs({"A": recipe(0.7 + gap), "B": recipe(0.7)}).table
    return (
        table["difference"][0],
        table["low"][0],
        table["high"][0],
        table["differs"].any(),
    )


def episodes(rng, n_episodes, shots, gap=0.0, n_rows=300, group_size=1):
    """Return the same for a score, and whether a layer is not `best`."""
    groups = np.arange(n_rows) // group_size
    y = groups % 5
    layers = rng.normal(size=(2, n_rows, 10))
    if group_size > 1:
        layers = (layers + rng.normal(size=layers.shape)[:, groups]) / np.sqrt(2)
    layers += np.array([2, 2 - gap])[:, None, None] * np.eye(10)[y]
    table = skrep.probe_curve(
        list(layers),
        y,
        shots=[shots],
        n_episodes=n_episodes,
        groups=groups if group_size > 1 else None,
        random_state=rng,
    ).table
    return (
        table["score"][0],
        table["score_low"][0],
        table["score_high"][0],
        not table["best"].all(),
    )


def subjects(rng, n_subjects, measure, gap=0.0, n_rows=60, spread=0.25):
    """Return the same for a similarity. Each subject leans to one of two layers."""
    layers = rng.normal(size=(2, n_rows, 6))
    references = []
    for lean in gap + spread * rng.normal(size=n_subjects):
        parts = np.hstack([np.exp(lean) * layers[0], np.exp(-lean) * layers[1]])
        references.append(
            parts @ rng.normal(size=(12, 30)) + 3 * rng.normal(size=(n_rows, 30))
        )
    table = skrep.compare_to_reference(
        list(layers), references, measure=measure, n_permutations=0, random_state=rng
    ).table
    return table["value"][0], table["low"][0], table["high"][0], not table["best"].all()


def false_covers_found(design, gap, n_trials, truth=None, **options):
    value, low, high, is_false = simulate(design, n_trials, **options)
    truth = value.mean() if truth is None else truth
    found = simulate(design, n_trials // 4, gap=gap, **options)[3]
    covers = None if np.isnan(low).all() else ((low <= truth) & (truth <= high)).mean()
    return is_false.mean(), covers, found.mean()


of_runs = partial(partial, false_covers_found, runs, 0.7, truth=0)
of_episodes = partial(partial, false_covers_found, episodes, 0.75)
of_subjects = partial(partial, false_covers_found, subjects, 0.4)
TABLES = {
    "Runs, episodes and subjects": Table(
        """
"False" is how often two equally good recipes or layers are told apart, and "Found" how
often two unequal ones are, in a quarter as many studies. An interval "covers" if it
holds the mean of all the studies, or 0 for runs.

- Runs are for `compare_runs` on 300 rows. Seeds move the accuracy by about 0.05, and
  the better recipe gains 0.16.
- Episodes are for `probe_curve`, with five classes in 300 rows. One episode gets a
  caution and no interval.
- Subjects are for `compare_to_reference` on 60 rows. Each leans to one of two layers.
""",
        ["Design", "False", "Covers", "Found"],
        {
            **{f"{n} runs": of_runs(n_runs=n) for n in (3, 5, 10)},
            "3 runs, 4 layers": of_runs(n_runs=3, n_layers=4),
            "3 runs that differ by their rows alone": of_runs(n_runs=3, spread=0),
            "5 runs, 20 groups": of_runs(n_runs=5, group_size=15),
            **{
                f"{n} × 5 shots": of_episodes(n_episodes=n, shots=5) for n in (1, 5, 20)
            },
            **{f"{n} × 1 shot": of_episodes(n_episodes=n, shots=1) for n in (5, 20)},
            "20 × 10 shots of 100 rows": of_episodes(
                n_episodes=20, shots=10, n_rows=100
            ),
            "5 × 10 shots, 60 groups": of_episodes(
                n_episodes=5, shots=10, group_size=5
            ),
            **{
                f"{n} subjects, `{measure}`": of_subjects(n_subjects=n, measure=measure)
                for measure in ("debiased_cka", "rsa")
                for n in (3, 5, 10)
            },
            "5 alike subjects, 20 rows": of_subjects(
                n_subjects=5, measure="debiased_cka", n_rows=20, spread=0
            ),
        },
        n_trials=300,
    )
}
