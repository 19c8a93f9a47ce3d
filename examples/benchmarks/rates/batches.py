"""How often are verdicts right beside batches, and for angles and positions?

Each design returns whether its study has a finding. With `effect` 0 that is false.
"""

import numpy as np
from ordered import autoregressive
from simulation import Table
from undeclared import probe, row

import skrep


def batches(
    rng, effect, n_batches=30, spread=1.0, has_age=False, has_groups=False, order="auto"
):
    """Batches shift both sides. Their noise may differ by the factor `spread`."""
    batch = np.arange(120) * n_batches // 120
    groups = np.arange(120) // 2 if has_groups else None
    A, B = rng.normal(size=(2, 120, 20))
    if has_groups:
        A, B = (side + rng.normal(size=(60, 20))[groups] for side in (A, B))
    scales = np.geomspace(1, spread, n_batches)[batch, None]
    sides = scales * np.array([A, B + effect * A])
    sides += 3 * rng.normal(size=(2, n_batches, 20))[:, batch]
    confounds = {"batch": batch}
    if has_age:
        confounds["age"] = rng.lognormal(size=120)
        sides += confounds["age"][:, None] * rng.normal(size=(2, 1, 20))
    result = skrep.similarity_matrix(
        *sides,
        confounds=confounds,
        groups=groups,
        order=order,
        n_permutations=39,
        confidence=None,
        random_state=rng,
    )
    return result.pvalues.item() <= 0.05


def wide_layers(rng, effect, n_quantities=0, n_levels=(), has_groups=False, spread=1):
    """The residuals of two wide layers fill the same space, which makes them alike."""
    groups = np.arange(100) // 4 if has_groups else None
    A, B = rng.normal(size=(2, 100, 768))
    if has_groups:
        A, B = (side + rng.normal(size=(25, 768))[groups] / 2 for side in (A, B))
    confounds = [*rng.normal(size=(n_quantities, 100))]
    confounds += [rng.integers(n, size=100) for n in n_levels]
    if spread > 1:
        A, B = (side * (1 + (spread - 1) * confounds[-1])[:, None] for side in (A, B))
    result = skrep.similarity_matrix(
        A,
        B + effect * A,
        confounds=dict(enumerate(confounds)),
        groups=groups,
        n_permutations=39,
        confidence=None,
        random_state=rng,
    )
    return result.pvalues.item() <= 0.05


def series(rng, effect, confounds):
    """Two series are both moved by confounds that have no memory."""
    A, B = (autoregressive(rng, 16, memory=0.95) for _ in range(2))
    values = confounds(rng, len(A))
    sides = np.array([A, B + effect * A])
    sides += values[:, None] * rng.normal(size=(2, 1, 16))
    result = skrep.similarity_matrix(
        *sides, confounds=values, n_permutations=1, confidence=None, random_state=rng
    )
    return result.pvalues.item() <= 0.05


def angle(rng, effect, concentration=0.0):
    radians = rng.vonmises(1, concentration, 300)
    layers = rng.normal(size=(3, 300, 16))
    layers[0, :, :2] += effect * np.column_stack([np.cos(radians), np.sin(radians)])
    return probe(rng, list(layers), radians, task="angle")


def position(rng, effect):
    """Each of 40 groups has a place, whose two axes differ tenfold in their spread."""
    groups = np.arange(200) // 5
    place = rng.normal(size=(40, 2))[groups]
    layers = rng.normal(size=(3, 200, 16)) + rng.normal(size=(3, 40, 16))[:, groups]
    layers[0, :, :2] += effect * place
    return probe(rng, list(layers), {"place": place * [10, 1]}, groups=groups)


def three_instruments(rng, effect):
    """Each of 100 samples is measured by each of three instruments."""
    sample, instrument = np.divmod(np.arange(300), 3)
    y = rng.normal(size=100)[sample] + rng.normal(size=3)[instrument] / 2
    X = rng.normal(size=(100, 16))[sample] + rng.normal(size=(3, 16))[instrument]
    X += rng.normal(size=X.shape) + effect * y[:, None]
    return probe(rng, X, y, groups={"sample": sample, "instrument": 100 + instrument})


HEADER = ["Design", "False", "Found"]
TABLES = {
    "Similarity beside confounds": Table(
        """
How often `similarity_matrix` has a p-value of at most 0.05. The first five designs have
120 rows that are sorted by their batch. Batches shift both sides, and are passed as
`confounds`.
""",
        HEADER,
        {
            "30 batches": row(batches, 0.3),
            "3 batches, whose noise differs fivefold": row(
                batches, 0.4, n_batches=3, spread=5
            ),
            "30 batches and a skewed quantity": row(batches, 0.3, has_age=True),
            "30 batches, with times": row(batches, 0.5, order=np.arange(120)),
            "6 batches of 10 groups": row(batches, 0.4, n_batches=6, has_groups=True),
            "768 units, 10 quantities": row(wide_layers, 0.4, n_quantities=10),
            "768 units, batches and sites": row(wide_layers, 0.4, n_levels=(10, 8)),
            "768 units, batches that cross groups": row(
                wide_layers, 0.8, n_levels=(6,), has_groups=True
            ),
            "768 units, 3 quantities, and a batch with thrice the noise": row(
                wide_layers, 0.4, n_quantities=3, n_levels=(2,), spread=3
            ),
            "Two series, and four batches in time": row(
                series, 0.15, confounds=lambda rng, n: np.arange(n) * 4 // n
            ),
            "Two series, and 40 interleaved batches": row(
                series, 0.15, confounds=lambda rng, n: rng.integers(40, size=n)
            ),
            "Two series, and a quantity": row(
                series, 0.15, confounds=lambda rng, n: rng.normal(size=n)
            ),
            "Two series, and interleaved batches": row(
                series, 0.15, confounds=lambda rng, n: rng.integers(4, size=n)
            ),
        },
        n_trials=200,
    ),
    "Angles, positions and instruments": Table(
        "How often any layer is `readable`. Three instruments give a score and an "
        "interval, but\nare too few for a verdict, so those studies are undecided.",
        HEADER,
        {
            "An even angle": row(angle, 0.4),
            "An angle that keeps near one direction": row(angle, 0.8, concentration=4),
            "A position for each of 40 groups": row(position, 1),
            "100 samples × 3 instruments": row(three_instruments, 2),
        },
        n_trials=200,
    ),
}
