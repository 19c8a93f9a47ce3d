"""How often does probe_layers say "above baselines", rightly and wrongly?

Run: python examples/benchmarks/verdicts.py [trials]
"""

import sys
import warnings

import numpy as np
from sklearn.model_selection import GroupKFold, KFold

from skrep import RandomReLUFeatures, SkrepWarning, probe_layers
from skrep.datasets import make_damped_oscillations


def rates(n_trials, *, grouped, n_twins, target="gamma"):
    """Return the share of passes for a random layer and for one that holds the target.

    Each is a pair: for the quantity, and for "above its median" as classes. Untrained
    nets hold little of γ and much of ω, so ω is the harder case.
    """
    passed = []
    for trial in range(n_trials):
        rng = np.random.default_rng(trial)
        X, y = make_damped_oscillations(200 if grouped else 600, random_state=rng)
        groups = None
        if grouped:  # three noisy copies of each curve
            groups = np.repeat(np.arange(200), 3)
            X, y = X[groups] + 0.05 * rng.normal(size=(600, 64)), y[groups]
        value = y[:, ["omega", "gamma"].index(target)]
        random, *twins = (
            RandomReLUFeatures(32, random_state=rng).fit_transform(X)
            for _ in range(1 + n_twins)
        )
        real = random.copy()
        real[:, 0] = value + 0.05 * value.std() * rng.normal(size=600)
        report = probe_layers(
            {"random": random, "real": real},
            {"quantity": value, "classes": value > np.median(value)},
            random_layers=[[twin, twin] for twin in twins],
            groups=groups,
            cv=GroupKFold(3) if grouped else KFold(3),
            n_controls=0,
        )
        passed.append(report.table["verdict"] == "above baselines")
    return np.mean(passed, axis=0).reshape(2, 2)


if __name__ == "__main__":
    warnings.simplefilter("ignore", SkrepWarning)
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 300
    print("target  twins  groups  random layer (R², accuracy)  real layer")
    for target, n_twins in [("gamma", 5), ("omega", 5), ("omega", 20), ("omega", 1)]:
        for grouped in (False, True):
            found = rates(trials, grouped=grouped, n_twins=n_twins, target=target)
            cells = "  ".join(f"{rate:6.1%}" for rate in found.ravel())
            print(f"{target:6}  {n_twins:5}  {grouped!s:6}  {cells}", flush=True)
