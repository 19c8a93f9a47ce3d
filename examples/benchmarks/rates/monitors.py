"""Do monitors hold their rate of false alarms?"""

from functools import partial

import numpy as np
from simulation import Table, rates

import skrep

N_UNITS = 16


def sequences(rng, n_sequences, group_size=1, shared=0.0):
    """Sequences of 5 to 30 tokens, of which two tell the label. Groups are alike."""
    groups = np.arange(n_sequences) // group_size
    shifts = shared * rng.standard_t(4, size=(groups[-1] + 1, N_UNITS))
    y = rng.random(n_sequences) < 0.3
    X = [rng.normal(size=(rng.integers(5, 31), N_UNITS)) + shifts[g] for g in groups]
    for i in np.flatnonzero(y):
        X[i][rng.choice(len(X[i]), 2, replace=False), 0] += 4
    return X, y, groups if group_size > 1 else None


def flagged(monitor, X, y):
    is_flagged = monitor.predict(X)
    return is_flagged[~y].mean(), is_flagged[y].mean()


def monitor(rng, fpr, n_sequences, pooling="attention", **design):
    X, y, groups = sequences(rng, n_sequences, **design)
    probe = skrep.SequenceProbe(pooling, fpr=fpr, random_state=rng).fit(X, y, groups)
    return flagged(probe, *sequences(rng, 600, **design)[:2])


def kept_probe(rng, fpr, n_rows, width, group_size=1, probe=None):
    """The probe of `get_probe`. Rows of a group share a third of their variance."""

    def draw(size):
        groups = np.arange(size) // group_size
        y = (rng.random(size) < 0.3)[groups]
        X = (
            rng.normal(size=(size, width))
            + 0.7 * rng.normal(size=(size, width))[groups]
        )
        X[:, :4] += 2 * y[:, None]
        return X, y, groups

    X, y, groups = draw(n_rows)
    report = skrep.probe_layers(
        X,
        y,
        groups=groups if group_size > 1 else None,
        probe=probe,
        scoring=skrep.recall_at_fpr(fpr),
        keep=True,
        n_controls=0,
        random_state=rng,
    )
    return flagged(report.get_probe("0"), *draw(4000)[:2])


def moved(rng, n_rows=(600, 600), width=16, group_size=1, shift=0.0, gap=1.0, **more):
    """Return whether any of four layers exceeds its rate in another domain."""
    fpr = more.pop("fpr", 0.05)
    tails = more.pop("tails", np.inf)
    domains = np.repeat(np.arange(len(n_rows)), n_rows)
    groups = np.arange(len(domains)) // group_size
    y = (rng.random(len(domains)) < 0.3)[groups]
    layers = rng.normal(size=(4, len(y), width))
    if group_size > 1:
        shared = rng.standard_t(min(tails, 1e6), size=layers.shape)
        layers = (layers + shared[:, groups]) / np.sqrt(2)
    layers[..., :4] += (gap * y + shift * (domains == 1))[:, None]
    table = skrep.probe_transfer(
        list(layers),
        y,
        domains,
        groups=groups if group_size > 1 else None,
        scoring=skrep.recall_at_fpr(fpr),
        order=False,
        random_state=rng,
        **more,
    ).table
    is_shifted = (table["train"] == "0") & (table["test"] == "1")
    return (
        table["exceeds_rate"][is_shifted].mean()
        if shift
        else table["exceeds_rate"].any()
    )


def rates_of_moved(n_trials, **design):
    return [
        rates(moved, n_trials // n, shift=shift, **design)[0]
        for shift, n in [(0.0, 1), (0.5, 4)]
    ]


MOVED = {
    "Two domains of 600 rows": {},
    "Four domains of 200 rows": {"n_rows": [200] * 4},
    "Domains of 100 and 3,000 rows": {"n_rows": [100, 3000]},
    "1%, 1,500 rows in each": {"n_rows": [1500] * 2, "fpr": 0.01},
    "200 rows of 300 units in each": {"n_rows": [200] * 2, "width": 300},
    "The layers are noise": {"gap": 0.0},
    "60 groups of 10 rows in each": {"group_size": 10},
    "20 groups of 30, with heavy tails": {"group_size": 30, "tails": 3},
    "`MassMeanProbe`": {"probe": skrep.MassMeanProbe()},
}
DESIGNS = {
    "5%, 300 sequences": partial(monitor, fpr=0.05, n_sequences=300),
    "5%, 300 sequences, the maximum": partial(
        monitor, fpr=0.05, n_sequences=300, pooling="max"
    ),
    "1%, 600 sequences": partial(monitor, fpr=0.01, n_sequences=600),
    "5%, 80 groups of 6": partial(
        monitor, fpr=0.05, n_sequences=480, group_size=6, shared=0.5
    ),
    "5%, a kept probe of 1,000 rows": partial(
        kept_probe, fpr=0.05, n_rows=1000, width=16
    ),
    "5%, a kept probe of 200 rows of 300 units": partial(
        kept_probe, fpr=0.05, n_rows=200, width=300
    ),
    "1%, a kept probe of 100 groups of 20 rows": partial(
        kept_probe, fpr=0.01, n_rows=2000, width=64, group_size=20
    ),
    "5%, a kept `MassMeanProbe`": partial(
        kept_probe, fpr=0.05, n_rows=1000, width=16, probe=skrep.MassMeanProbe()
    ),
}
TABLES = {
    "Monitors": Table(
        "The mean share of new negatives that are flagged, and of new positives. A "
        "`SequenceProbe`\nhas that rate as its `fpr`. A kept probe is that of "
        "`get_probe`, after a study that was\nscored by `recall_at_fpr`.",
        ["Rate and design", "False alarms", "Recall"],
        {name: partial(rates, design) for name, design in DESIGNS.items()},
        n_trials=200,
    ),
    "Monitors in other domains": Table(
        """
`probe_transfer` of four layers by `recall_at_fpr(0.05)`. "False" is how often any cell
has `exceeds_rate` where the domains are alike. "Found" is how often a cell has it after
a shift of half the gap between the classes, in a quarter as many studies.
""",
        ["Design", "False", "Found"],
        {name: partial(rates_of_moved, **design) for name, design in MOVED.items()},
        n_trials=200,
    ),
}
