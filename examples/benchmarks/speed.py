"""Time skrep against its peers, in one run, and print a Markdown table.

Run: python examples/benchmarks/speed.py [case ...]

skrep and a peer take turns, up to seven times or for half a minute, and each gets its
best time. Memory is the peak that skrep allocates beyond its inputs, in a run of its
own.
"""

import platform
import sys
import time
import tracemalloc
from pathlib import Path

import cases
import joblib
import numpy as np

SQUARE = np.ones((4096, 4096), dtype=np.float32)


def best_times(*functions, budget=30):
    """Return each function's least time, and its result."""
    times, results = [], {}
    while len(times) < 7 * len(functions) and sum(times) < budget:
        for function in functions:
            time.sleep(0.3)  # the last library's threads go to sleep
            start = time.perf_counter()
            results[function] = function()
            times.append(time.perf_counter() - start)
    return np.reshape(times, (-1, len(functions))).min(axis=0), list(results.values())


def peak_megabytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def multiply():
    return (SQUARE @ SQUARE)[0]


def describe_machine():
    """Print the hardware, and its rate of float32 operations."""
    rate = 2 * 4096**3 / best_times(multiply)[0][0]
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.processor()
    print(f"{name}, {joblib.cpu_count()} cores, {rate / 1e9:.0f} GFLOP/s in float32\n")


def main(names):
    describe_machine()
    print("| Work | Seconds | MB | Share of peak | Against | Ratio | Largest gap |")
    print("|---|---|---|---|---|---|---|")
    for name in names:
        case = cases.ALL[name]()
        (seconds, unit), (ours, _) = best_times(case.skrep, multiply)
        share = case.operations / seconds / (2 * 4096**3 / unit)
        cells = [
            case.title,
            f"{seconds:.2f}",
            f"{peak_megabytes(case.skrep):.0f}",
            f"{share:.0%}" if share else "",
        ]
        for label, peer in case.peers.items():
            (own, other), (_, theirs) = best_times(case.skrep, peer)
            gap = np.abs(np.subtract(ours, theirs)).max()
            print(
                "|",
                " | ".join([*cells, label, f"{other / own:.1f}×", f"{gap:.0e}"]),
                "|",
                flush=True,
            )
            cells = [""] * 4
        if case.exact:
            print(f"| | | | | float64 | | {np.abs(ours - case.exact()).max():.0e} |")


if __name__ == "__main__":
    main(sys.argv[1:] or cases.ALL)
