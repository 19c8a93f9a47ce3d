"""How often are patching_test and steering_curve right, where the truth is planted?"""

from functools import partial

import numpy as np
import torch
from simulation import Table, rates

from skrep import patching_test, steering_curve

OPTIONS = {"layers": "0", "layout": "batch,position,unit", "batch_size": 4096}
IDENTITY = torch.nn.Sequential(torch.nn.Identity())


def patching(
    rng,
    n_pairs=50,
    n_positions=12,
    width=16,
    read="linear",
    noise="normal",
    group_size=1,
    share=0.2,
):
    """Return whether any unused position gets a verdict, and whether the faint one is.

    A source is a new draw, with unit 0 moved at the first two positions. The second
    holds `share` of the gap. The model reads the others too, but they hold none of it.
    """
    groups = np.arange(n_pairs) // group_size
    draw = {"normal": rng.normal, "heavy": partial(rng.standard_t, 3)}.get(
        noise, rng.normal
    )
    values = draw(size=(2, n_pairs, n_positions, width))
    if group_size > 1:
        values = (values + draw(size=values.shape)[:, groups]) / np.sqrt(2)
    if noise == "skewed":  # in the sources alone, with the same mean
        values[1, ..., 0] = 2 * rng.exponential(size=(n_pairs, n_positions)) - 2
    if read == "length":
        values *= np.geomspace(1, 0.1, width)
    values[1, :, :2, 0] += 5 * np.array([1 - share, share])
    weights = torch.tensor(rng.normal(size=(width, 8)) / np.sqrt(width))

    def output(out):
        signal, rest = out[:, :2, 0].sum(1), out[:, 2:]
        others = {
            "linear": lambda: rest[..., 0].sum(1) / 3,
            "nothing": lambda: 0,
            "network": lambda: (rest @ weights).relu().sum((1, 2)) / 5,
            "length": lambda: -rest.norm(dim=2).sum(1),  # any edit does harm
        }
        return signal + others[read]()

    groups = groups if group_size > 1 else None
    table = patching_test(
        IDENTITY,
        *torch.tensor(values),
        output=output,
        groups=groups,
        random_state=rng,
        **OPTIONS,
    ).table
    return (table["used"] | table["opposes"])[2:].any(), table["used"][1]


def sets(rng, weights, is_real, complement=False, sources=None, n_sets=1):
    """Return whether any set is `used`. It has the 4 largest of 40 cells, or any 4."""
    weights = {
        "normal": rng.normal(1, 1, size=40),
        "heavy": rng.standard_t(1, size=40) ** 2,
        "sparse": 1.0 * (np.arange(40) < 4),
    }[weights]
    inputs, others = torch.tensor(rng.normal(size=(2, 30, 40, 2)) / 2)
    chosen = [
        np.argsort(-weights)[:4] if is_real else rng.choice(40, 4, replace=False)
        for _ in range(n_sets)
    ]
    return (
        patching_test(
            IDENTITY,
            inputs,
            sources or others + 1,
            output=lambda out: (
                (out[..., 0] ** 2 if sources else out[..., 0]) @ torch.tensor(weights)
            ),
            sets={i: [("0", k) for k in cells] for i, cells in enumerate(chosen)},
            complement=complement,
            random_state=rng,
            **OPTIONS,
        )
        .table["used"]
        .any()
    )


def rates_of_sets(n_trials, **design):
    return [
        rates(sets, n_trials, is_real=is_real, **design)[0] for is_real in (False, True)
    ]


def screening(rng, n_saturated, n_positions=60, screen=10):
    """Return whether a saturated path is left out, and whether the report says so.

    Five positions are read linearly. Each saturated one holds as much of the gap.
    """
    values = rng.normal(size=(2, 20, n_positions, 4)) / 4
    values[0, ..., 0] -= 3
    values[1, ..., 0] += 3
    weights = torch.tensor(rng.normal(size=n_positions) / 300)
    weights[:5] = 1 / 3
    saturated = slice(5, 5 + n_saturated)
    weights[saturated] = 0

    def output(out):
        return out[..., 0] @ weights + (3 * out[:, saturated, 0]).tanh().sum(1)

    report = patching_test(
        IDENTITY,
        *torch.tensor(values),
        output=output,
        screen=screen,
        random_state=rng,
        **OPTIONS,
    )
    return np.isnan(report.table["recovered"][saturated]).any(), report.n_missed > 0


def steering(
    rng,
    kind,
    width=64,
    decay=1.0,
    read="random",
    is_curved=False,
    n_rows=50,
    n_controls=10,
):
    """Return whether any strength `steers`, for a direction of some kind."""
    scales = np.arange(1, width + 1) ** (-decay / 2)
    X = scales * rng.normal(size=(n_rows, width))
    readout = {
        "random": rng.normal(size=width),
        "main": np.eye(width)[0],
        "faint": rng.normal(size=width) * (np.arange(width) > width / 2),
    }[read]
    readout /= np.linalg.norm(readout)
    even = rng.normal(size=width) / np.sqrt(width)
    direction = {
        "even": even,
        "noise": rng.choice([-1, 1], n_rows) @ (X - X.mean(axis=0)),
        "real": readout + 0.75 * even,  # at a cosine of 0.8
    }[kind]
    direction *= np.linalg.norm(scales) / np.linalg.norm(direction)
    weights = torch.tensor(rng.normal(size=(width, 32)) / np.sqrt(width))

    def output(out):
        signal = out @ torch.tensor(readout)
        return signal.tanh() + (out @ weights).relu().mean(1) if is_curved else signal

    return (
        steering_curve(
            IDENTITY,
            X,
            "0",
            direction,
            output=output,
            strengths=[-4, -1, -0.25, 0.25, 1, 4],
            n_controls=n_controls,
            batch_size=4096,
            random_state=rng,
        )
        .table["steers"]
        .any()
    )


def rates_of_steering(n_trials, **options):
    return [
        rates(steering, n_trials, kind=kind, **options)[0]
        for kind in ("even", "noise", "real")
    ]


PATCHING = {
    "50 pairs, 12 positions": {},
    "The others are not read": {"read": "nothing"},
    "They are read by a ReLU network": {"read": "network"},
    "Any edit of them does harm": {"read": "length"},
    "100 positions": {"n_positions": 100, "width": 4, "read": "network", "share": 0.4},
    "10 pairs": {"n_pairs": 10, "share": 0.5},
    "Heavy tails (t₃)": {"noise": "heavy", "share": 0.3},
    "The sources are skewed": {"noise": "skewed", "share": 0.3},
    "12 groups of 5 pairs": {"n_pairs": 60, "group_size": 5, "share": 0.5},
}
SETS = {
    "Cells matter by normal amounts": {"weights": "normal"},
    "A few matter far more": {"weights": "heavy"},
    "Only four matter": {"weights": "sparse"},
    "Three sets": {"weights": "normal", "n_sets": 3},
    "`complement=True`": {"weights": "normal", "complement": True},
    '`sources="mean"`': {"weights": "normal", "sources": "mean"},
}
STEERING = {
    "64 units, whose variances fall as 1/k": {},
    "Equal variances": {"decay": 0},
    "The model reads the main axis": {"read": "main"},
    "It reads only faint axes": {"read": "faint"},
    "Variances fall as 1/k²": {"decay": 2},
    "It saturates, and any strong edit moves it": {"is_curved": True},
    "512 units": {"width": 512},
    "8 units": {"width": 8},
    "8 rows": {"n_rows": 8},
}
TABLES = {
    "Patching": Table(
        """
`patching_test`. Two positions hold the gap between inputs and sources. "Found" is for
the fainter one, which holds a fifth of it, or up to a half in the last five rows. The
other positions differ too, and the model reads them. "False" is how often any of them
is `used` or `opposes`.
""",
        ["Design", "False", "Found"],
        {name: partial(rates, patching, **design) for name, design in PATCHING.items()},
        n_trials=300,
    ),
    "Patched sets": Table(
        """
`patching_test` with `sets` of 4 among 40 cells, on 30 pairs. "False" is how often a set
that was drawn at random is `used`, and "Found" is for the four that matter most.
""",
        ["Design", "False", "Found"],
        {name: partial(rates_of_sets, **design) for name, design in SETS.items()},
        n_trials=400,
    ),
    "Screens": Table(
        """
`patching_test` with `screen=10`, on 60 positions. Five are read linearly, and some more
through a saturated tanh, which gradients miss. The report can only warn of one that its
random sample happens to hold.
""",
        ["Saturated positions", "One is not patched", "The report warns"],
        {str(n): partial(rates, screening, n_saturated=n) for n in (0, 1, 3, 10)},
        n_trials=200,
    ),
    "Steering": Table(
        """
How often any of six strengths `steers`, on 50 rows. The first two directions mean
nothing: one is drawn evenly, and the other is the difference of the means of random
halves of the rows. The third has a cosine of 0.8 with what the model reads.
""",
        ["Design", "False: even", "random halves", "Found"],
        {
            name: partial(rates_of_steering, **design)
            for name, design in STEERING.items()
        },
        n_trials=200,
    ),
}
