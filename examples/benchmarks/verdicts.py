"""How often does probe_layers say "above baselines", rightly and wrongly?

Run: python examples/benchmarks/verdicts.py [trials]
"""

import sys
import warnings

import numpy as np

from skrep import RandomReLUFeatures, SkrepWarning, probe_layers
from skrep.datasets import make_damped_oscillations


def rates(n_trials, *, grouped, n_twins):
    """Return the share of passes for a random layer and for one that holds ω.

    Each is a pair: for ω as a quantity, and for "ω above its median" as classes.
    """
    passed = []
    for trial in range(n_trials):
        rng = np.random.default_rng(trial)
        X, y = make_damped_oscillations(100 if grouped else 400, random_state=rng)
        groups = None
        if grouped:  # four noisy copies of each curve
            groups = np.repeat(np.arange(100), 4)
            X, y = X[groups] + 0.05 * rng.normal(size=(400, 64)), y[groups]
        omega = y[:, 0]
        random, *twins = (
            RandomReLUFeatures(32, random_state=rng).fit_transform(X)
            for _ in range(1 + n_twins)
        )
        real = random.copy()
        real[:, 0] = omega + 0.1 * omega.std() * rng.normal(size=400)
        report = probe_layers(
            {"random": random, "real": real},
            {"quantity": omega, "classes": omega > np.median(omega)},
            random_layers=[[twin, twin] for twin in twins],
            groups=groups,
            cv=3,
            n_controls=0,
            random_state=rng,
        )
        passed.append(report.table["verdict"] == "above baselines")
    return np.mean(passed, axis=0).reshape(2, 2)


if __name__ == "__main__":
    warnings.simplefilter("ignore", SkrepWarning)
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 400
    print("twins  groups  random layer (R², accuracy)  real layer (R², accuracy)")
    for n_twins in (5, 3, 1):
        for grouped in (False, True):
            wrong, right = 100 * rates(trials, grouped=grouped, n_twins=n_twins)
            print(
                f"{n_twins:5}  {grouped!s:6}  {wrong[0]:19.1f}% {wrong[1]:5.1f}%  "
                f"{right[0]:17.1f}% {right[1]:5.1f}%"
            )
