"""Say in sentences what an audit's numbers show.

Every claim about probes rests on a column that is corrected for the whole table.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from .._core._types import Array
from .._results._tables import has_odd_units, has_values, number, split_by
from .._study._sweep import Source
from .._study.inference._corrections import Standard
from .._study.inference._effects import is_ahead
from .._study.metrics._scoring import metric_title
from ..causal._intervention_report import InterventionReport
from ..probing.studies._probe_report import ProbeReport
from ..similarity._similarity_matrix import SimilarityMatrix

# A baseline this close to a layer's score "does as well".
SAME_SCORE = 0.01


def findings(probes: ProbeReport, with_twin: SimilarityMatrix | None) -> Iterator[str]:
    """Yield a paragraph for each target, then one on the distance from the twin."""
    for target, table in split_by(probes.table, "target").items():
        yield " ".join(_about_target(probes, target, table))
    if probes.cautious is not None:
        yield (
            "The rows may depend on each other, so they were read twice: as declared, "
            "which gives the scores, and cautiously. Every finding holds in both."
        )
    if with_twin is None or np.isnan(values := with_twin.values.diagonal()).all():
        return
    rows = with_twin.rows
    least = np.nanargmin(values)
    most = np.nanargmax(values)
    start = f"Debiased CKA (chance 0) with the same layer of {_net(probes)}"
    if least == most:
        yield f"{start} is {values[least]:z.2f} for layer “{rows[least]}”."
    else:
        yield (
            f"{start} runs from {values[least]:z.2f} for layer “{rows[least]}” to "
            f"{values[most]:z.2f} for layer “{rows[most]}”."
        )


def about_use(target: str, report: InterventionReport) -> str:
    """Return a paragraph on where the model's predictions depend on a target."""
    table = report.table
    if table["undecided"].any() and not table["used"].any():
        return f"Whether the model uses {target} is undecided, as the cautions explain."
    is_swap = report.method == "swap"
    if not table["used"].any():
        edit = "Swapping the class of" if is_swap else "Erasing"
        return (
            f"{edit} {target} in any one layer does not clearly change more of the "
            "model's predictions than random edits of the same size do."
        )
    top = np.where(table["used"], table["effect"], -np.inf).argmax()
    names = table["layer"].tolist()
    if len(set(table["position"])) > 1:
        names = [
            f"{name} at {position}"
            for name, position in zip(names, table["position"], strict=True)
        ]
    where = name_all(names, table["used"])
    what = f"{target}, or what goes with it,"
    if report.has_given:
        what = f"what {target} adds to the given columns"
    loss = f"{number(table['effect'][top])} of {metric_title(report.metric)}"
    edit = "Swapping its class" if is_swap else "Erasing it"
    cost = f"{edit} there costs {loss}"
    if table["used"].sum() > 1:
        cost = f"{edit} costs most in layer “{names[top]}”: {loss}"
    return (
        f"The model uses {what} in {where}. {cost}. That is measured against the "
        "model's own predictions, and beyond random edits of the same size."
    )


def name_all(layers: Sequence[str], is_named: Array) -> str:
    """Name every one of some layers. Four or more in a row are named by their ends."""
    parts = []
    for is_run, run in groupby(range(len(layers)), key=is_named.__getitem__):
        names = [f"“{layers[i]}”" for i in run]
        if is_run:
            parts += [f"{names[0]} to {names[-1]}"] if len(names) > 3 else names
    *first, last = parts
    listed = f"{', '.join(first)} and {last}" if first else last
    return f"layers {listed}" if is_named.sum() > 1 else f"layer {listed}"


def _net(probes: ProbeReport) -> str:
    return "a random ReLU net" if probes.stand_ins else "an untrained net"


def _about_target(
    probes: ProbeReport, target: str, table: dict[str, Array]
) -> Iterator[str]:
    if not has_values(table, "score"):
        yield f"{target} could not be scored."
        return
    layers = table["layer"].tolist()
    readable = table["readable"]
    row = _selected_row(probes, target, table)
    top = layers.index(row["layer"])
    score = _with_chance(row["metric"], row["score"], row["chance"])
    if table["reversed"].any():
        where = name_all(layers, table["reversed"])
        yield f"{target} is predicted the wrong way round from {where}."
    has_given = not np.isnan(row["given_score"])
    if not np.isnan(row["cautious_score"]):
        score += f"; {number(row['cautious_score'])} when read cautiously"
    if (undecided := table["undecided"] & ~readable).any():
        where = "any layer" if undecided.all() else name_all(layers, undecided)
        best = f" (at best {score})" * (not readable.any())
        yield (
            f"Whether {target} can be read from {where} is undecided{best}, as the "
            "cautions explain."
        )
    if undecided.all():
        return
    if not readable.any():
        where = "any other layer" if undecided.any() else "any layer"
        beyond = ", beyond the given columns" * has_given
        best = f" (at best {score})" * (not undecided.any())
        yield f"{target} cannot be read clearly from {where}{beyond}{best}."
        return
    opinion = probes.second_opinions.get(target)
    if opinion is not None and row["score_low"] <= row["chance"]:
        other = _with_chance(opinion.metric, opinion.score, opinion.chance)
        yield (
            f"{target} can be read from layer “{opinion.layer}” ({other}). The default "
            f"metric hides that (at best {score}). To compare it with the baselines, "
            f"pass scoring={opinion.metric!r}."
        )
        return

    if row["score"] <= row["chance"]:
        yield (
            f"Layer “{row['layer']}” carries a trace of {target}, which the probe "
            f"could not turn into predictions ({score})."
        )
        return

    joined = " with the given columns" * has_given
    opening = f"{target} can be read from layer “{row['layer']}”{joined} ({score})"
    yield opening + _against_baselines(probes, row)
    if number(row["score"]) != number(table["score"][top]):
        yield f"That score allows for choosing among {len(layers)} layers."
    ties = table["best"] & readable
    ties[top] = True
    if ties.sum() > 1:
        where = name_all(layers, ties)
        yield f"The scores of {where} cannot be told apart after correction."
    if len(layers) > 1 and table["learned"].all():
        yield "Every layer is above its baselines."
    elif table["learned"].sum() > (row["learned"] and table["learned"][top]):
        learned = name_all(layers, table["learned"])
        yield f"The score is above the baselines in {learned}."
    if (only_twins := table["above_twins"] & ~table["learned"]).any():
        i = np.where(only_twins, table["twin_gain"], -np.inf).argmax()
        yield (
            f"Training helped in {name_all(layers, only_twins)}: the score is clearly "
            f"above that of untrained nets ({number(table['score'][i])} against "
            f"{number(table['random_score'][i])} in “{layers[i]}”), though not above "
            "every other baseline."
        )
    yield from _about_lookup(row)
    yield from _about_depth(probes, target, layers, int(top))
    if row["control"] == "type":
        yield (
            f"The same probe scores {number(row['control_score'])} on the type "
            f"control, which leaves a selectivity of {number(row['selectivity'])}."
        )


def _selected_row(
    probes: ProbeReport, target: str, table: dict[str, Array]
) -> dict[str, Any]:
    """Return the row of a target's best layer, with the figures of choosing it.

    A layer that is only faintly readable may score under one that is not. It is then
    the one to name, and its score is no higher than the selected one.
    """
    assert probes.selected is not None
    of_target = split_by(probes.selected.table, "target")[target]
    selected = {name: column[0] for name, column in of_target.items()}
    readable = table["readable"]
    is_named = readable | ~readable.any()
    is_selected = is_named & (table["layer"] == selected["layer"])
    top = np.where(
        is_selected if is_selected.any() else is_named, table["score"], -np.inf
    )
    row = {name: column[top.argmax()] for name, column in table.items()}
    if not is_selected.any():
        return row | {"score": min(row["score"], selected["score"])}
    selectivity = row["selectivity"] + selected["score"] - row["score"]
    return (
        row
        | selected
        | {"random_score": selected["untrained"], "selectivity": selectivity}
    )


def _about_lookup(row: dict[str, Any]) -> Iterator[str]:
    """Yield what a look-up by type scores, unless a baseline has said so already."""
    lookup = row["lookup_score"]
    strongest = row["score"] - row["gain"]
    if np.isnan(lookup) or np.isclose(lookup, strongest, atol=0):
        return
    if lookup < strongest:
        yield f"A look-up by type scores {number(lookup)}."
    else:
        yield (
            f"But the strongest baseline is a look-up by type ({number(lookup)}), "
            "which the verdict leaves out. To test against it, pass the types as one "
            "of baselines=."
        )


def _about_depth(
    probes: ProbeReport, target: str, layers: Sequence[str], top: int
) -> Iterator[str]:
    """Yield where the best layer is clearly above the first layer, or the last."""
    # Any layer might have come out on top, and is compared with both ends.
    standard = Standard(probes.confidence, n_claims=2 * len(probes.table["score"]))
    readings = [report.evidence for report in (probes, probes.cautious) if report]
    changes = []
    for verb, end, words in [("rises", 0, "from"), ("falls", -1, "to")]:
        other = probes.evidence[layers[end], target]
        if all(
            is_ahead(cells[layers[top], target], cells[layers[end], target], standard)
            for cells in readings
        ):
            changes.append(f"{verb} {words} {number(other.score)} in “{layers[end]}”")
    if changes:
        yield f"With depth, the score {', and then '.join(changes)}."


def _with_chance(metric: str, score: float, chance: float) -> str:
    show = partial(number, is_odd=has_odd_units({"chance": np.array([chance])}))
    return f"{metric_title(metric)} {show(score)}, chance {show(chance)}"


def _against_baselines(probes: ProbeReport, row: dict[str, Any]) -> str:
    """Return the end of a sentence that compares one score with its baselines."""
    scores = {
        Source("inputs").title: row["input_score"],
        Source("given").title: row["given_score"],
        **{
            Source("baseline", name).title: by_name[row["target"]]
            for name, by_name in probes.baselines.items()
        },
        _net(probes): row["random_score"],
    }
    known = {name: value for name, value in scores.items() if not np.isnan(value)}
    if not known:
        return ". With no baseline, that says nothing about training."
    rival = max(known, key=known.__getitem__)
    listed = f"{rival} ({number(known[rival])})"
    if len(known) > 1:
        listed = f"the strongest baseline, {listed.removeprefix('the baseline ')}"
    if row["learned"]:
        return f", clearly better than from {listed}."
    if row["undecided"]:
        return f", but the two readings differ on whether it is ahead of {listed}."
    same_score = SAME_SCORE * probes.evidence[row["layer"], row["target"]].sample.unit
    if row["gain"] <= same_score:
        verb = "do" if rival.endswith("s") else "does"
        how = "better" if row["gain"] < -2 * same_score else "as well"
        return f", but {rival} {verb} {how} ({number(known[rival])})."
    if probes.stand_ins or probes.n_twins < 2:
        return (
            f", beside {listed}. Without two or more untrained twins, that says "
            "nothing about training."
        )
    return f", but it is not clearly ahead of {listed}."
