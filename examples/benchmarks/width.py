"""Time every public study and estimator beside the plain script for its job.

Run: python examples/benchmarks/width.py [job ...]

Each job runs at a usual size, and at ten times its rows, groups, targets or domains.
The table gives skrep's speed over the script's, so a figure under 1 is a loss. A script
gives values alone. A job that is marked "+" also gives intervals, tests or controls.
The jobs are in width_values.py, width_studies.py and width_models.py.
"""

import sys
import warnings

import width_models
import width_studies
import width_values
from speed import best_times, describe_machine


def rounded(number):
    return f"{float(f'{number:.2g}'):g}"


def speeds(job):
    """Yield skrep's speed over the script's, and its seconds, at each size."""
    for factor in (1, 10):
        (ours, theirs), _ = best_times(*job.make(factor), budget=3)
        yield f"{rounded(theirs / ours)}× ({rounded(ours)} s)"


def main(*names):
    warnings.simplefilter("ignore")
    describe_machine()
    print("| Job | Script | Usual size | Speed | Ten times the | Speed |")
    print("|---|---|---|---|---|---|")
    of_values = width_values.JOBS + width_models.VALUES
    studies = width_studies.JOBS + width_models.STUDIES
    for mark, jobs in (("", of_values), (" +", studies)):
        for job in jobs:
            if not names or job.name in names:
                usual, larger = speeds(job)
                cells = [f"`{job.name}`{mark}", job.script, job.size]
                print(
                    "|", " | ".join([*cells, usual, job.grows, larger]), "|", flush=True
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
