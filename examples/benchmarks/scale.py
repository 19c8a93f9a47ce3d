"""Time and peak allocation on layers that are very long or very wide.

Run: python examples/benchmarks/scale.py (it writes 3 GB to the temporary folder)

Each time is the best of three runs.
"""

import timeit
from functools import partial

import numpy as np
from cases import layer, long_layer
from speed import describe_machine, peak_megabytes

import skrep


def show(label, function):
    seconds = min(timeit.repeat(function, number=1, repeat=3))
    print(f"| {label} | {seconds:.1f} | {peak_megabytes(function):.0f} |", flush=True)


if __name__ == "__main__":
    describe_machine()
    print("| Work | Seconds | MB |\n|---|---|---|")
    X, _ = long_layer()
    for rows in (X[:200_000], X):
        label = f"`linear_cka` of a {len(rows):,} × 768 float16 file with itself"
        show(f"{label}, debiased", partial(skrep.linear_cka, rows, rows, debiased=True))
    for n_rows, width in [(2000, 50_000), (20_000, 4096)]:
        X, latent = layer(n_rows, width)
        y = latent[:, 0] + np.random.default_rng(0).normal(size=n_rows)
        label = f"`probe_layers`, {n_rows:,} × {width:,} float32"
        show(label, partial(skrep.probe_layers, X, y, random_state=0))
