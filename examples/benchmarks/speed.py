"""Time skrep against its peers, in one run, and print a Markdown table.

Run: python examples/benchmarks/speed.py [case ...]

skrep gets the best of five runs. A peer gets as many as fit in half a minute. Memory is
the peak that skrep allocates beyond its inputs, in a run of its own.
"""

import platform
import sys
import time
import tracemalloc
from pathlib import Path

import cases
import joblib
import numpy as np


def best_time(function):
    times = []
    while len(times) < 5 and sum(times) < 30:
        time.sleep(0.3)  # the last library's threads go to sleep
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), np.asarray(result, dtype=float)


def peak_megabytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def describe_machine():
    """Print the hardware, and return its rate of float32 operations a second."""
    square = np.ones((4096, 4096), dtype=np.float32)
    rate = 2 * 4096**3 / best_time(lambda: (square @ square)[0])[0]
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.processor()
    print(f"{name}, {joblib.cpu_count()} cores, {rate / 1e9:.0f} GFLOP/s in float32\n")
    return rate


def main(names):
    rate = describe_machine()
    print("| Work | Seconds | MB | Share of peak | Against | Ratio | Largest gap |")
    print("|---|---|---|---|---|---|---|")
    for name in names:
        case = cases.ALL[name]()
        seconds, ours = best_time(case.skrep)
        share = f"{case.operations / seconds / rate:.0%}" if case.operations else ""
        own = (
            f"{case.title} | {seconds:.2f} | {peak_megabytes(case.skrep):.0f} | {share}"
        )
        for label, peer in case.peers.items():
            peer_seconds, theirs = best_time(peer)
            gap = np.abs(ours - theirs).max()
            print(
                f"| {own} | {label} | {peer_seconds / seconds:.1f}× | {gap:.0e} |",
                flush=True,
            )
            own = "| | |"
        if case.exact:
            print(f"| {own} | float64 | | {np.abs(ours - case.exact()).max():.0e} |")


if __name__ == "__main__":
    main(sys.argv[1:] or cases.ALL)
