"""Say in sentences what an audit's numbers show."""

from collections.abc import Iterator

import numpy as np

from .._display._results import listing, number
from .._evaluation._metric import metric_titles
from .._math._types import Array
from ..similarity import CKAMatrix
from ._probe_report import ProbeReport, by_target

# A baseline this close to a layer's score "does as well".
SAME_SCORE = 0.01


def findings(probes: ProbeReport, cka_twin: CKAMatrix | None) -> Iterator[str]:
    """Yield a paragraph for each target, then one on the distance from the twin."""
    net = "a random ReLU net" if probes.stand_ins else "an untrained net"
    for target, table in by_target(probes.table).items():
        yield " ".join(_about_target(target, table, net))
    if (
        cka_twin is not None
        and not np.isnan(values := cka_twin.values.diagonal()).all()
    ):
        i = np.nanargmin(values)
        least = "is least like" if len(values) > 1 else "was compared with"
        yield (
            f"Layer “{cka_twin.rows[i]}” {least} the same layer of {net}: CKA "
            f"{values[i]:.2f}, where chance is {cka_twin.chance[i, i]:.2f}."
        )


def _about_target(target: str, table: dict[str, Array], net: str) -> Iterator[str]:
    readable = table["verdict"] != "at chance"
    best = np.where(readable | ~readable.any(), table["score"], -np.inf).argmax()
    row = {name: column[best] for name, column in table.items()}
    metric, chance = metric_titles()[row["metric"]], number(row["chance"])
    score = f"{metric} {number(row['score'])}, chance {chance}"
    if not readable.any():
        yield f"{target} cannot be read clearly from any layer (at best {score})."
        return

    opening = f"{target} can be read from layer “{row['layer']}” ({score})"
    both = {"the inputs": row["input_score"], net: row["random_score"]}
    known = {name: value for name, value in both.items() if not np.isnan(value)}
    baselines = " and ".join(
        f"{name} ({number(value)})" for name, value in known.items()
    )
    if not known:
        yield f"{opening}, but with no baseline that says nothing about training."
    elif row["verdict"] == "above baselines":
        yield f"{opening}, clearly better than from {baselines}."
    elif row["gain"] <= SAME_SCORE:
        rival = max(known, key=known.__getitem__)
        verb = "does" if rival == net else "do"
        how = "better" if row["gain"] < -2 * SAME_SCORE else "as well"
        yield f"{opening}, but {rival} {verb} {how} ({number(known[rival])})."
    else:
        yield f"{opening}, but its lead over {baselines} is within the uncertainty."

    above = table["layer"][table["verdict"] == "above baselines"].tolist()
    if len(above) == len(readable) > 1:
        yield "Every layer is above its baselines."
    elif above and above != [row["layer"]]:
        yield f"The score is above the baselines in {listing(above)}."
    if row["control"] == "type":
        yield (
            f"The same probe scores {number(row['control_score'])} on the type "
            f"control, which leaves a selectivity of {number(row['selectivity'])}."
        )


def many_comparisons(probes: ProbeReport) -> Iterator[str]:
    """Yield a caution if luck could explain the passes among so many verdicts."""
    verdicts = probes.table["verdict"]
    lucky = len(verdicts) * (1 - probes.confidence) / 2
    if lucky >= 0.25 and 0 < (verdicts == "above baselines").sum() <= 4 * lucky:
        yield (
            f"The {len(verdicts)} verdicts are not corrected for their number: up to "
            f"about {lucky:.1f} would be “above baselines” by luck."
        )
