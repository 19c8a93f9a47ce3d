"""Compare networks that were probed on the same rows and folds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ..._core._types import Array
from ..._inputs._layers import layer_name
from ..._results._report import ByLayer
from ..._results._tables import columns_of
from ..._study._study import NO_EVIDENCE, Decision
from ..._study.inference._corrections import Standard
from ..._study.inference._effects import differs_from_zero
from ..._study.inference._evidence import Evidence, over_draws, tail_for, unpaired
from ...exceptions import Caution
from ._differences import (
    ScoreDifferences,
    cautions_about_differences,
    compare_readings,
    difference_row,
)
from ._probe_report import ProbeReport, full_names


def compare_reports(
    first: ProbeReport, second: ProbeReport, *, layers: Mapping[str, str] | None = None
) -> ScoreDifferences:
    """Find by how much one network's scores exceed another's, layer by layer.

    The differences are paired over held-out rows or groups, so they are sharper than
    the two reports' own intervals. Both studies need the same targets, groups and
    folds: give them the same ``cv`` and an int ``random_state``. If the two networks'
    rows suggested different designs, the difference is not paired, and is less sharp.

    Parameters
    ----------
    first, second : ProbeReport
        The results of `probe_layers`. The targets that both have are compared, at the
        confidence of the first.
    layers : mapping of str to str, default=None
        For layers of the first network, the layer of the second to compare each with.
        None pairs the layers that have the same name.

    Returns
    -------
    ScoreDifferences
        The first score less the second, for each layer and target.

    See Also
    --------
    compare_runs : Two recipes, with several training runs of each.
    ProbeReport.compare : The same for two layers of one network.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import compare_reports, probe_layers
    >>> y, noise = np.random.default_rng(0).normal(size=(2, 500))
    >>> sharp = probe_layers({"last": y + noise / 2}, y, random_state=0)
    >>> blurred = probe_layers({"last": y + noise}, y, random_state=0)
    >>> compare_reports(sharp, blurred).table["difference"].round(1)
    array([0.3])
    """
    for name, report in {"first": first, "second": second}.items():
        if not isinstance(report, ProbeReport):
            raise TypeError(
                f"{name} must be the result of probe_layers, or an audit's probes, got "
                f"{type(report).__name__}."
            )
    if not isinstance(layers, Mapping | None):
        raise TypeError(
            "layers must map each layer of the first report to one of the second, got "
            f"{layers!r}."
        )
    if layers is None:
        layers = {name: name for name in first._layers if name in second._layers}
    if not layers:
        raise ValueError(
            "The reports have no layer name in common. Say which to pair, as in "
            f"layers={{{first._layers[-1]!r}: {second._layers[-1]!r}}}."
        )
    targets = [target for target in first._metrics if target in second._metrics]
    if not targets:
        raise ValueError(
            f"The reports have no target in common: one has {list(first._metrics)} and "
            f"the other {list(second._metrics)}."
        )

    _check_same_metrics([first, second], targets)
    return compare_readings(partial(_differences, layers, targets), [first, second])


def _differences(
    layers: Mapping[str, str],
    targets: Sequence[str],
    first: ProbeReport,
    second: ProbeReport,
) -> ScoreDifferences:
    rows = []
    are_alike = all(layer_name(a) == layer_name(b) for a, b in layers.items())
    for layer, other_layer in layers.items():
        names = {"layer": layer_name(layer)}
        if not are_alike:
            names["second_layer"] = layer_name(other_layer)
        for target in targets:
            metric = first._metrics[target]
            evidence = first._evidence_of(layer, target)
            other = second._evidence_of(other_layer, target)
            if evidence and other:
                (evidence,), (other,) = _on_one_sample(target, [evidence], [other])
            row = difference_row(target, metric, evidence, other, first.confidence)
            rows.append(names | row)
    title = "The first report less the second"
    cautions = cautions_about_differences([*first.cautions, *second.cautions])
    return ScoreDifferences(columns_of(rows), first.confidence, title, cautions)


def _check_same_metrics(reports: Sequence[ProbeReport], targets: Sequence[str]) -> None:
    for target in targets:
        metrics = list(dict.fromkeys(report._metrics[target] for report in reports))
        if len(metrics) > 1:
            raise ValueError(
                f"Target {target!r} was scored by {metrics[0]} in one report and by "
                f"{metrics[1]} in the other."
            )


def _on_one_sample(target: str, *sides: list[Evidence]) -> list[list[Evidence]]:
    """Return a target's scores on two sides, in a form that can be subtracted."""
    samples = [evidence.sample for side in sides for evidence in side]
    if len({sample.fingerprint for sample in samples}) == 1:
        return list(sides)
    declared = {sample.declared_fingerprint for sample in samples}
    if len(declared) > 1 or declared == {0}:
        raise ValueError(
            f"Target {target!r} was not scored on the same rows, groups and folds in "
            "the reports, so its scores cannot be paired. Give the studies the same y, "
            "groups and cv, and the same int random_state."
        )
    return unpaired(*sides)


@dataclass(frozen=True, repr=False, eq=False)
class RunComparison(ByLayer):
    """The result of `compare_runs`. It prints as a table, in a notebook too.

    Attributes
    ----------
    table : dict of str to ndarray of shape (n_layers * n_targets,)
        A row for each ``layer`` and ``target`` that all the reports have.

        - ``difference``, from ``low`` to ``high``: the first recipe's mean score less
          the second's. The interval is not corrected.
        - ``differs``: whether it is above or below 0, corrected for the table.
        - ``undecided``: some report's verdict is, or a recipe has only one distinct
          run. A run that is repeated counts once.
    recipes : tuple of two names
        The first recipe and the second.
    n_runs : tuple of two ints
        The number of distinct runs of each.
    confidence : float
        The level of the intervals and verdicts.
    design : str
        What was assumed about the rows.
    notes : tuple of str
        The sentences that are printed below the table.
    cautions : tuple of Caution
        The warnings that were issued.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import compare_runs, probe_layers
    >>> X, *noise = np.random.default_rng(0).normal(size=(5, 100, 3))
    >>> runs = [probe_layers(X + E, X[:, 0], random_state=0) for E in noise]
    >>> compare_runs({"old": runs[:2], "new": runs[2:]}).n_runs
    (2, 2)
    """

    table: dict[str, Array]
    recipes: tuple[Any, Any]
    n_runs: tuple[int, int]
    confidence: float
    design: str
    notes: tuple[str, ...]
    cautions: tuple[Caution, ...]

    _value = "difference"


def compare_runs(recipes: Mapping[Any, Sequence[ProbeReport]]) -> RunComparison:
    """Find by how much one training recipe's scores exceed another's, layer by layer.

    Two runs of one recipe may differ by more than the intervals of `compare_reports`.
    The intervals here allow for other runs as well as for other rows.

    Parameters
    ----------
    recipes : mapping of str to list of ProbeReport
        Two recipes, each with a report for each of two or more independent training
        runs. All must have the same targets, rows, groups and folds. The first report
        gives the level of confidence.

    Returns
    -------
    RunComparison
        The difference in each layer and target that all the reports have.

    See Also
    --------
    compare_reports : The same for two particular networks.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import RandomReLUFeatures, compare_runs, probe_layers
    >>> X = np.random.default_rng(0).normal(size=(300, 8))
    >>> def run(width, seed):
    ...     H = RandomReLUFeatures(width, random_state=seed).fit_transform(X)
    ...     return probe_layers(H, X[:, 0], random_state=0)
    >>> recipes = {width: [run(width, seed) for seed in range(5)] for width in (32, 3)}
    >>> compare_runs(recipes).table["differs"]
    array([ True])
    """
    listed = _check_recipes(recipes)
    runs = {name: _distinct(reports) for name, reports in listed.items()}
    first_runs, second_runs = runs.values()
    reports = [*first_runs, *second_runs]
    first = reports[0]
    layers = [
        name
        for name in first._layers
        if all(name in report._layers for report in reports)
    ]
    targets = [
        name
        for name in first._scored_targets
        if all(name in report._scored_targets for report in reports)
    ]
    if not (layers and targets):
        raise ValueError(
            f"The reports have no {'target' if layers else 'layer name'} in common."
        )

    _check_same_metrics(reports, targets)
    repeated = list(_identical_runs(listed, runs))
    compare = partial(
        _compare_runs, list(runs), len(first_runs), layers, targets, repeated
    )
    return compare_readings(compare, reports)


def _compare_runs(
    recipes: Sequence[Any],
    n_first: int,
    layers: Sequence[str],
    targets: Sequence[str],
    repeated: Sequence[Caution],
    *reports: ProbeReport,
) -> RunComparison:
    """Compare one reading of the first recipe's runs with that of all the others."""
    first = reports[0]
    first_runs, second_runs = reports[:n_first], reports[n_first:]
    rows = []
    standard = Standard(first.confidence, n_claims=len(layers) * len(targets))
    has_one_run = min(len(first_runs), len(second_runs)) < 2
    for layer, target in product(layers, targets):
        found = [report._evidence_of(layer, target) for report in reports]
        scored = [evidence for evidence in found if evidence]
        if len(scored) < len(found):  # a cautious reading may have had to skip it
            rows.append({"layer": layer, "target": target, "undecided": True})
            continue
        evidence = over_draws(
            *_on_one_sample(target, scored[:n_first], scored[n_first:])
        )
        span = scored[0].sample.highest - scored[0].sample.lowest
        difference, low, high = np.clip(
            evidence.interval(tail_for(first.confidence)), -span, span
        ).tolist()
        row = {
            **_names_of(layer, first),
            "target": target,
            "metric": first._metrics[target],
            "difference": difference,
            "low": np.nan if has_one_run else low,
            "high": np.nan if has_one_run else high,
            "chance": 0.0,
        }
        reason = repeated[0] if has_one_run else None
        if any(_is_undecided(report, layer, target) for report in reports):
            reason = NO_EVIDENCE
        findings = {"differs": differs_from_zero(evidence, standard)}
        rows.append(row | Decision(findings, reason).columns())
    inherited = cautions_about_differences(
        caution for report in reports for caution in report.cautions
    )
    cautions = [*inherited, *repeated]
    a, b = recipes
    note = (
        f"“{a}” less “{b}”, with {100 * first.confidence:g}% intervals over rows and "
        f"over {len(first_runs)} and {len(second_runs)} runs. Each yes is corrected "
        "for the table."
    )
    return RunComparison(
        table=columns_of(rows),
        recipes=(a, b),
        n_runs=(len(first_runs), len(second_runs)),
        confidence=first.confidence,
        design=first.design,
        notes=(note,),
        cautions=tuple(cautions),
    )


def _names_of(layer: str, report: ProbeReport) -> dict[str, Any]:
    """Return the cells that name a layer, with the parts of a pair."""
    row = full_names(report.table).tolist().index(layer)
    return {
        name: report.table[name][row]
        for name in ("model", "layer", "row", "column")
        if name in report.table
    }


def _check_recipes(recipes: Any) -> dict[Any, list[ProbeReport]]:
    if not isinstance(recipes, Mapping) or len(recipes) != 2:
        raise ValueError(
            "recipes must map the names of two recipes to their lists of reports."
        )
    runs = {
        name: list(listed) if isinstance(listed, Iterable) else [listed]
        for name, listed in recipes.items()
    }
    for name, reports in runs.items():
        for report in reports:
            if not isinstance(report, ProbeReport):
                raise TypeError(
                    f"Recipe {name!r} must list results of probe_layers, or audits' "
                    f"probes, got {type(report).__name__}."
                )
        if len(reports) < 2:
            raise ValueError(
                f"Recipe {name!r} has {'one run' if reports else 'no run'}, which "
                "cannot show how much its runs differ by their seeds alone. Train at "
                "least two, and better five. To compare two particular networks, use "
                "compare_reports."
            )
    return runs


def _is_undecided(report: ProbeReport, layer: str, target: str) -> bool:
    if "pvalue" not in report.table:  # it was stored by an earlier release
        return False
    is_cell = (full_names(report.table) == layer) & (report.table["target"] == target)
    is_undecided = is_cell & report.table.get("undecided", False)
    # Where two readings merely differ, each still has its own verdict.
    return bool(np.isnan(report.table["pvalue"][is_undecided]).any())


def _distinct(reports: Sequence[ProbeReport]) -> list[ProbeReport]:
    """Return one report of each network."""

    def key(report: ProbeReport) -> tuple[int, bytes]:
        influences = (cell.influence.tobytes() for cell in report.evidence.values())
        return report.checksum, b"".join(influences)

    return list({key(report): report for report in reports}.values())


def _identical_runs(
    listed: Mapping[Any, Sequence[ProbeReport]],
    distinct: Mapping[Any, Sequence[ProbeReport]],
) -> Iterator[Caution]:
    for name, reports in distinct.items():
        if len(reports) < len(listed[name]):
            left = " That leaves one, so the verdicts are undecided." * (
                len(reports) < 2
            )
            yield Caution(
                "identical_runs",
                f"Some runs of recipe {name!r} are the same as others, and each was "
                f"counted once.{left} Train each with its own seed.",
            )
