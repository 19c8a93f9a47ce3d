"""Is the score of choosing a layer right, and are the verdicts about it?"""

from functools import partial

import numpy as np
from simulation import Table, rates, simulate
from sklearn.neighbors import KNeighborsClassifier
from verdicts import fresh_score, study

from skrep import LogisticProbe, recall_at_fpr

N_FRESH = 10_000


def draw(rng, strengths, n_rows=300, width=8, size=1, is_class=True, shared=0.0):
    """Return a layer for each strength of the signal, a target, and any groups.

    The layers have a share of their noise in common, and so have the rows of a group.
    """
    groups = np.arange(n_rows) // size

    def noise(*shape):
        own, of_groups = rng.normal(size=(2, *shape))
        return (own + of_groups[groups]) / np.sqrt(2) if size > 1 else own

    value, common = noise(n_rows), noise(n_rows, width)
    layers = []
    for strength in strengths:
        layer = np.sqrt(shared) * common + np.sqrt(1 - shared) * noise(n_rows, width)
        layer[:, 0] += strength * value
        layers.append(layer)
    y = value > np.median(value) if is_class else value
    return layers, y, groups if size > 1 else None


def of_noise(rng, data, **options):
    """Return by how much the highest and the selected score are above chance."""
    layers, y, groups = draw(rng, np.zeros(100), **data)
    report = study(rng, layers, y, groups=groups, order=False, **options)
    scores = report.table["score"].max(), report.selected.table["score"][0]
    return np.array(scores) - report.chance[0]


def against_fresh_rows(rng, strengths, data, **options):
    """Return whether the interval covers, and the errors of the two scores."""
    layers, y, groups = draw(rng, strengths, **data)
    report = study(rng, layers, y, groups=groups, order=False, **options)
    row = {name: column[0] for name, column in report.selected.table.items()}
    chosen = int(row["layer"])
    alone = study(
        rng, layers[chosen], y, groups=groups, order=False, keep=True, **options
    )
    (X,), y, _ = draw(rng, [strengths[chosen]], **data | {"n_rows": N_FRESH})
    truth = fresh_score(alone, "0", X, y)
    covers = row["score_low"] <= truth <= row["score_high"]
    return covers, report.table["score"].max() - truth, row["score"] - truth


def is_learned(rng, lead, data, spread=0.0):
    """The network and five twins have six layers. It leads in one of them."""
    strengths = 0.7 + spread * rng.normal(size=(6, 6))
    strengths[0, 0] += lead
    found, y, groups = draw(rng, strengths.ravel(), **data)
    layers, *twins = (found[start : start + 6] for start in range(0, 36, 6))
    report = study(
        rng, layers, y, random_layers=twins, groups=groups, order=False, cv=3
    )
    return report.selected.table["learned"][0]


def is_left_out(rng, models, data, lag):
    """Every model's best layer is as good, but that of the first may lag."""
    strengths = [np.array(models[0]) * (1 - lag), *models[1:]]
    found, y, groups = draw(rng, np.concatenate(strengths), **data)
    layers = iter(found)
    nested = {
        i: {k: next(layers) for k in range(len(s))} for i, s in enumerate(strengths)
    }
    is_best = study(rng, nested, y, groups=groups, order=False).selected.table["best"]
    return not is_best[0] if lag else not is_best.all()


def false_and_found(design, option, value, n_trials, **options):
    return [
        rates(design, n_trials, **{option: 0.0}, **options)[0],
        rates(design, n_trials // 4, **{option: value}, **options)[0],
    ]


def means(design, n_trials, **options):
    return simulate(design, n_trials, **options).mean(axis=-1)


QUANTITY = {"is_class": False}
GROUPS = {"size": 10}
ALIKE = [0.7] * 20
ONE_AMONG_NOISE = [0.3] + [0.0] * 29
PEAK = 1 - np.square(np.linspace(-1, 0.6, 12))

NOISE = {
    "Accuracy, 300 rows": {"data": {}},
    "Accuracy, 30 groups of 10": {"data": GROUPS},
    "Accuracy, 100 rows of 200 units": {"data": {"n_rows": 100, "width": 200}},
    "Accuracy, single units": {"data": {"width": 1}},
    "ROC AUC": {"data": {}, "scoring": "roc_auc"},
    "R², 1,000 rows": {"data": QUANTITY | {"n_rows": 1000}},
    "Pearson r": {"data": QUANTITY, "scoring": "pearson"},
    "`LogisticProbe`": {"data": {}, "probe": LogisticProbe()},
    "Five neighbours": {"data": {}, "probe": KNeighborsClassifier()},
}
FRESH = {
    "20 equal layers": {"strengths": ALIKE, "data": {}},
    "The same, R²": {"strengths": ALIKE, "data": QUANTITY},
    "The same, 30 groups of 10": {"strengths": ALIKE, "data": GROUPS},
    "The same, R² of 30 groups": {"strengths": ALIKE, "data": QUANTITY | GROUPS},
    "The same, 12 groups of 25": {"strengths": ALIKE, "data": {"size": 25}},
    "The same, one fixed split": {
        "strengths": ALIKE,
        "data": {},
        "cv": [(np.arange(200), np.arange(200, 300))],
    },
    "The same, recall at 5%": {
        "strengths": ALIKE[:10],
        "data": {"n_rows": 600},
        "scoring": recall_at_fpr(0.05),
    },
    "A peak over 12 similar layers": {"strengths": PEAK, "data": {"shared": 0.8}},
    "The same, R² of 100 units": {
        "strengths": 2 * PEAK,
        "data": QUANTITY | {"shared": 0.8, "width": 100},
    },
    "One faint layer among 29 of noise": {"strengths": ONE_AMONG_NOISE, "data": {}},
}
LEARNED = {
    "Accuracy": {"data": {}},
    "R²": {"data": QUANTITY},
    "R², layers of unequal luck": {"data": QUANTITY, "spread": 0.15},
    "R², 30 groups of 10": {"data": QUANTITY | GROUPS},
}
BEST = {
    "Three models of six equal layers": {"models": [[1] * 6] * 3, "data": {}},
    "The same, R² of 30 groups": {"models": [[1] * 6] * 3, "data": QUANTITY | GROUPS},
    "Four models of one layer": {"models": [[1]] * 4, "data": QUANTITY},
    "20 equal layers, and one": {"models": [[1] * 20, [1]], "data": QUANTITY},
    "One among 19 lesser layers, and one": {
        "models": [[1] + [0.75] * 19, [1]],
        "data": QUANTITY,
    },
}
TABLES = {
    "Choosing among noise": Table(
        "The mean lead over chance, in points, of the highest score and the selected "
        "one. There are 100\nlayers of noise, of 300 rows and 8 units unless it says "
        "otherwise.",
        ["Design", "Highest", "Selected"],
        {name: partial(means, of_noise, **each) for name, each in NOISE.items()},
        n_trials=30,
    ),
    "The selected score": Table(
        "How often the interval of `selected` covers the chosen layer's score on fresh "
        "rows, and the mean\nerrors of the highest score and the selected one, in "
        "points. There are 300 rows.",
        ["Design", "Covers", "Highest", "Selected"],
        {
            name: partial(means, against_fresh_rows, **each)
            for name, each in FRESH.items()
        },
        n_trials=120,
    ),
    "Selected and learned": Table(
        "How often `selected` is `learned`, with six layers and five twins. For "
        '"Found", one layer has\ntwice the signal, in a quarter as many studies.',
        ["Design", "False", "Found"],
        {
            name: partial(false_and_found, is_learned, "lead", 0.7, **each)
            for name, each in LEARNED.items()
        },
        n_trials=200,
    ),
    "The best model": Table(
        "How often any model is left out of `best`, although all have an equally good "
        'layer. For "Found",\nthe first has half the signal, in a quarter as many '
        "studies.",
        ["Design", "False", "Found"],
        {
            name: partial(false_and_found, is_left_out, "lag", 0.5, **each)
            for name, each in BEST.items()
        },
        n_trials=200,
    ),
}
