"""Write docs/rates.md: how often verdicts, intervals and cautions are right.

Run: python examples/benchmarks/rates/write_page.py [--trials N] [part of a name ...]

Given parts of the names of tables or designs, it measures only those rows, and keeps
the others as the page has them. All rows take some hours on two cores.
"""

import argparse
from pathlib import Path

import arranged
import batches
import choosing
import clusters
import designs
import draws
import interventions
import monitors
import ordered
import patching
import similarity
import transfer
import undeclared
import verdicts
from joblib import parallel_config

PAGE = Path(__file__).parents[3] / "docs/rates.md"
TABLES = (
    verdicts.TABLES
    | designs.TABLES
    | ordered.TABLES
    | arranged.TABLES
    | undeclared.TABLES
    | batches.TABLES
    | draws.TABLES
    | choosing.TABLES
    | transfer.TABLES
    | monitors.TABLES
    | similarity.TABLES
    | clusters.TABLES
    | interventions.TABLES
    | patching.TABLES
)
OPENING = """# Measured rates

How often each verdict, interval and caution is right, in simulated studies whose truth
is known. `python examples/benchmarks/rates/write_page.py` writes this page, and the
designs are beside it. A rate near 5% or 95% is uncertain by 4.3 points with 100
studies, 2.5 with 300 and 1.4 with 1,000.
"""


def read_page():
    """Return the line of each table and design that the page has."""
    lines = {}
    for section in PAGE.read_text("utf-8").split("\n## ")[1:]:
        title, *rest = section.splitlines()
        lines |= {
            (title, line.split(" | ")[0][2:]): line for line in rest if " | " in line
        }
    return lines


def write_page(lines):
    parts = [OPENING]
    for title, table in TABLES.items():
        header = [*table.header, "Studies"]
        rows = [lines[title, name] for name in table.rows if (title, name) in lines]
        parts += [f"## {title}\n", table.text.strip(), "", f"| {' | '.join(header)} |"]
        parts += ["|---" * len(header) + "|", *rows, ""]
    PAGE.write_text("\n".join(parts), "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[""])
    parser.add_argument(
        "--trials", type=int, help="in place of each table's own number"
    )
    arguments = parser.parse_args()
    for title, table in TABLES.items():
        for name, measure in table.rows.items():
            if any(part in f"{title}: {name}" for part in arguments.parts):
                n_trials = arguments.trials or table.n_trials
                cells = [
                    "" if rate is None else f"{rate:.1%}" for rate in measure(n_trials)
                ]
                line = f"| {name} | {' | '.join(cells)} | {n_trials:,} |"
                print(line, flush=True)
                write_page(read_page() | {(title, name): line})


if __name__ == "__main__":
    with parallel_config(n_jobs=-1):
        main()
