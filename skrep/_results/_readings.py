"""Join the reports of a study's two readings into one that is right in either case."""

from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import numpy as np

from .._core._types import Array
from .._study._study import Study
from ..exceptions import Caution, warn_of
from ._report import Report
from ._tables import Columns, bounds_of, number

R = TypeVar("R", bound=Report)

# The columns that claim something. `best` claims nothing where it is true.
FINDINGS = (
    "readable",
    "reversed",
    "above_twins",
    "learned",
    "used",
    "opposes",
    "steers",
    "differs",
    "closer",
    "exceeds_rate",
)
# Where two readings agree in their findings, the first of these words stands.
WEAKEST_FIRST = ("undecided", "exceeds rate", "at chance", "within baselines")
# A gap between two readings' scores is worth a caution from this share of the declared
# score's distance from chance.
MIN_GAP_SHARE = 0.1


def conclude(
    study: Study,
    reports: Sequence[R],
    *,
    warned: Collection[Caution] = (),
    stacklevel: int = 2,
) -> R:
    """Join the reports of a study's readings, and issue any caution not `warned`."""
    report = join_readings(reports, study.question, study.standard.level)
    warn_of((c for c in report.cautions if c not in warned), stacklevel + 1)
    return report


def join_readings(reports: Sequence[R], question: str, level: float) -> R:
    """Return the declared reading's report, with only the claims of both readings.

    A `question` tells that there should be two readings, and would settle which is
    right. If the cautious one could not be made, every verdict is withheld.
    """
    declared, *others = reports
    cautious = others[0] if others else None
    table = dict(declared.table)
    cautions = list(declared.cautions)
    how = ""
    if cautious is not None:
        differs = _findings_differ(table, cautious.table, level)
        table = _joined(table, cautious.table, differs)
        how = _disagreement(declared, cautious, differs)
    elif question:
        table = _withheld(table)
        how = (
            "Too little is left for a cautious reading, so the verdicts are undecided."
        )
    if how:
        cautions.append(Caution("two_readings", f"{question} {how}"))

    report = declared._with(
        cautions=tuple(cautions), cautious=cautious, _question=question
    )
    return report._with_table(table)


def _findings_of(table: Columns, level: float) -> dict[str, Array]:
    """Return what each cell claims: by its flags, its p-value or its interval."""
    if flags := {name: table[name] for name in FINDINGS if name in table}:
        return flags
    if "pvalue" in table:
        return {"pvalue": table["pvalue"] <= level}
    if "difference" in table:
        return {"above": table["low"] > 0, "below": table["high"] < 0}
    return {}


def _findings_differ(first: Columns, second: Columns, level: float) -> Array:
    """Tell for each cell whether two readings reach different verdicts."""
    findings = [_findings_of(table, level) for table in (first, second)]
    differs = np.zeros(len(next(iter(first.values()))), dtype=bool)
    for name in findings[0]:
        differs |= findings[0][name] != findings[1][name]
    if "undecided" in first:
        differs = (differs | second["undecided"]) & ~first["undecided"]
    return differs


def _joined(first: Columns, second: Columns, differs: Array) -> dict[str, Array]:
    table = dict(first)
    for name, column in first.items():
        if name == "low" or name.endswith("_low"):
            table[name] = np.minimum(column, second[name])
        elif name in ("high", "pvalue") or name.endswith("_high"):
            table[name] = np.maximum(column, second[name])
        elif name in FINDINGS:
            table[name] = np.where(column == second[name], column, _no_finding(column))
    if "undecided" in table:
        table["undecided"] = first["undecided"] | differs
    if "best" in table:  # a layer is ruled out only if it is in both readings
        is_open = table["undecided"] & ~table.get("readable", np.False_)
        table["best"] = (first["best"] | second["best"]) & ~is_open
    if "verdict" in table:
        for word in WEAKEST_FIRST[::-1]:
            is_said = (first["verdict"] == word) | (second["verdict"] == word)
            table["verdict"] = np.where(is_said, word, table["verdict"])
        table["verdict"] = np.where(differs, "undecided", table["verdict"])
    return table


def _no_finding(column: Array) -> Any:
    return False if column.dtype == bool else None


def _withheld(table: Columns) -> dict[str, Array]:
    blanks = {
        "pvalue": np.nan,
        "best": False,
        "undecided": True,
        "verdict": "undecided",
    }
    blanks |= {name: _no_finding(table[name]) for name in FINDINGS if name in table}
    return {
        name: np.full(len(column), blanks[name]) if name in blanks else column
        for name, column in table.items()
    }


def _disagreement(declared: Report, cautious: Report, differs: Array) -> str:
    """Say how two readings differ in their verdicts, or clearly in a score.

    Two scores do if neither lies in the other's interval, and the gap is not small.
    """
    first, second = declared.table, cautious.table
    value = declared._value
    parts = []
    if n_cells := np.count_nonzero(differs):
        cells = "one verdict" if n_cells == 1 else f"{n_cells:,} verdicts"
        parts.append(f"The cautious reading leaves {cells} open.")
    if bounds := bounds_of(first, value):
        low, high = bounds
        gaps = np.abs(first[value] - second[value])
        leads = np.abs(first[value] - np.nan_to_num(first.get("chance", 0)))
        are_apart = gaps > MIN_GAP_SHARE * leads
        for own, other in [(first, second), (second, first)]:
            are_apart &= (own[value] < other[low]) | (own[value] > other[high])
        gaps = np.where(are_apart, gaps, 0)
        if gaps.any():
            cell = gaps.argmax()
            parts.append(
                f"One {value} is {number(first[value][cell])} as declared, and "
                f"{number(second[value][cell])} when read cautiously."
            )
    return " ".join(parts)
