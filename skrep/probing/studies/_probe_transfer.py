"""Does a probe that is trained in one domain work in another?"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..._core._progress import watched
from ..._core._types import Array, Rows, Seed
from ..._inputs._arrays import RowOrder
from ..._inputs._layers import Layers, layer_name
from ..._inputs._options import check_option
from ..._results._plots import Scale, mark_warnings, plot_map
from ..._results._readings import conclude
from ..._results._report import ChanceByRow
from ..._results._style import literal
from ..._results._tables import Columns, columns_of, has_values, split_by
from ..._study._study import Study
from ..._study._sweep import Source, Sweep, network_then_twins
from ..._study.inference._corrections import Standard, check_standard
from ..._study.inference._verdicts import Claim, cautions_about, judge
from ..._study.metrics._metric import Metric, mean_of_defined
from ..._study.metrics._scoring import METRICS, metric_title
from ...exceptions import Caution, warn_of
from ._moved_monitor import at_moved_threshold, columns_of_rate
from ._questions import length_baseline, read_layers, read_targets, study_of_layers
from ._transfer import Route, Transfer, TransferScores, check_domains
from ._twin_scales import TwinScales
from ._words import read_words

INPUTS = Source("inputs")


@dataclass(frozen=True, repr=False, eq=False)
class TransferReport(ChanceByRow):
    """The result of `probe_transfer`. It prints as a table, in a notebook too.

    Attributes
    ----------
    table : dict of str to ndarray of shape (n_layers * n_targets * n_domains**2,)
        A row for each ``layer``, ``target``, ``train`` domain and ``test`` domain. The
        columns ``metric``, ``score``, ``score_low``, ``score_high``, ``chance``,
        ``cautious_score``,
        ``input_score``, ``random_score``, ``gain`` with its bounds, ``pvalue``,
        ``verdict``, ``readable``, ``reversed``, ``above_twins``, ``learned``,
        ``undecided``, ``twin_gain`` with its bounds,
        and ``n_test`` are as in `ProbeReport`. Chance is that of the test
        domain. Between domains, ``readable`` also needs a score above chance, and the
        bounds of a score also allow for the luck of the training rows. They reach
        chance if the probe is at chance in its own domain.

        With `recall_at_fpr`, the threshold comes from the training domain. Between
        domains the score is the recall at that threshold, and chance is at least
        ``fpr``. The bounds of both are for these probes at this threshold.

        - ``fpr``, from ``fpr_low`` to ``fpr_high``: the share of the test domain's
          negatives that the threshold flags.
        - ``exceeds_rate``: that is clearly more than negatives like those of the
          training domain would give, corrected for the table. The verdict is then
          "exceeds rate", and nothing is ``learned`` or ``above_twins``.
    confidence : float
        The level of the intervals and verdicts.
    n_twins : int
        The number of untrained twins.
    cautions : tuple of Caution
        The warnings that were issued.
    design : str
        What was assumed about the rows, and the folds that follow from it.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_iris
    >>> from skrep import probe_transfer
    >>> X, y = load_iris(return_X_y=True)
    >>> report = probe_transfer(X, y, np.arange(150) % 2, random_state=0)
    >>> report.table["test"].tolist(), bool(report.table["readable"].all())
    (['0', '1', '0', '1'], True)
    """

    table: dict[str, Array]
    confidence: float
    n_twins: int
    cautions: tuple[Caution, ...]
    design: str = field(default="", kw_only=True)

    _value = "score"

    def plot(self, ax: Any = None, *, layer: Any = None, target: Any = None) -> Any:
        """Draw one layer's scores as a heat map; needs the plot extra.

        Parameters
        ----------
        ax : Axes, default=None
            Where to draw. None makes a new figure.
        layer : str, default=None
            None is the layer with the best mean score between different domains.
        target : str, default=None
            None is the first target.

        Returns
        -------
        Axes
            The Axes drawn on.
        """
        by_target = split_by(self.table, "target")
        target = next(iter(by_target)) if target is None else str(target)
        by_layer = split_by(
            by_target[check_option(target, "target", by_target)], "layer"
        )
        if layer is None:
            layer = max(by_layer, key=lambda name: _mean_transfer(by_layer[name]))
        cells = by_layer[check_option(layer_name(layer), "layer", by_layer)]
        names = list(split_by(cells, "train"))
        scores = cells["score"].reshape(len(names), -1)
        metric = METRICS.get(cells["metric"][0], Metric)
        # An unbounded score may be far below chance, and would use up the colours.
        lowest = metric.lowest if np.isfinite(metric.lowest) else cells["chance"].min()
        highest = metric.highest if np.isfinite(metric.highest) else scores.max()
        label = literal(metric_title(cells["metric"][0]))
        scale = Scale(
            f"{label} (chance)", lowest, highest if highest > lowest else lowest + 1
        )
        chance = cells["chance"].reshape(scores.shape)
        cautious = None
        if has_values(cells, "cautious_score"):
            cautious = cells["cautious_score"].reshape(scores.shape)
        ax = plot_map(scores, chance, names, names, scale, ax, cautious)
        mark_warnings(ax, cells, *np.divmod(np.arange(scores.size), len(names)))
        title = f"{literal(target)} in {literal(layer_name(layer))}"
        ax.set(title=title, xlabel="tested on", ylabel="trained on")
        return ax

    def _headers(self, table: Columns) -> dict[str, str]:
        headers = {name: name for name in ["layer", "train", "test", "score"]}
        headers["cautious_score"] = "cautious"
        headers["chance"] = "chance"
        if has_values(table, "fpr"):
            headers |= {"fpr": "false alarms", "exceeds_rate": "exceeds rate"}
        headers |= {name: name for name in ["readable", "undecided"]}
        if "reversed" in self.table and self.table["reversed"].any():
            headers["reversed"] = "reversed"
        if has_values(self.table, "input_score"):
            headers |= {"input_score": "inputs", "gain": "gain"}
        if self.n_twins:
            headers |= {
                "random_score": "untrained",
                "gain": "gain",
                "learned": "learned",
            }
        return headers

    def _notes(self) -> list[str]:
        notes = [
            *self._design_note(),
            f"The intervals are at {100 * self.confidence:g}%. Each yes is corrected "
            "for the whole table. Between domains, it also allows for the luck of the "
            "training rows.",
        ]
        if "fpr" in self.table:
            notes.append(
                "A monitor's threshold comes from the training domain. Where it "
                "exceeds its rate, set it again on negatives of the test domain."
            )
        return notes


def _mean_transfer(table: dict[str, Array]) -> float:
    leads = table["score"] - table["chance"]
    return float(leads[table["train"] != table["test"]].mean())


def probe_transfer(
    layers: Any,
    y: Any,
    domains: ArrayLike,
    *,
    inputs: ArrayLike | None = None,
    random_layers: Any = None,
    probe: Any = None,
    cv: Any = 5,
    groups: ArrayLike | None = None,
    order: Any = "auto",
    scoring: Any = None,
    task: str | Mapping[Any, str] | None = None,
    missing: str = "raise",
    confidence: float = 0.95,
    correction: str = "fwer",
    n_jobs: int | None = None,
    random_state: Seed = None,
    verbose: bool = False,
) -> TransferReport:
    """Train a probe in each domain and test it in every domain, for every layer.

    Between two domains, the probe trains on all of one and is scored on all of the
    other. Within a domain it is cross-validated. So it is between two domains that
    share groups, so that no group is on both sides.

    Parameters
    ----------
    layers : mapping of str to array-like of shape (n_samples, ...)
        The layers. A list gets the names "0", "1", ...; one array is one layer.
    y : array-like of shape (n_samples,) or (n_samples, n_targets), mapping or DataFrame
        The targets, as in `probe_layers`.
    domains : array-like of shape (n_samples,)
        The language, data set or topic of each row; from 2 to 100 distinct labels.
        Each needs rows of more than one class.
    inputs : array-like of shape (n_samples, ...), default=None
        The network's inputs, or texts or chats, as in `probe_layers`. A layer has
        ``learned`` only what carries over better than they do.
    random_layers : mapping, or iterable of mappings, default=None
        The layers of one untrained twin, or of several.
    probe : regressor or classifier, default=None
        As in `probe_layers`.
    cv : int, splitter or iterable of splits, default=5
        Folds of all the rows. An int means shuffled folds that keep `groups` whole,
        stratified by the domain and the first class target.
    groups : array-like of shape (n_samples,), default=None
        Rows that are not independent, such as a sentence and its translations. Several
        factors must be nested.
    order : "auto", bool or array-like of shape (n_samples,), default="auto"
        As in `probe_layers`.
    scoring : str, scorer, Metric or mapping of target to one, default=None
        As in `probe_layers`. "roc_auc" and "pearson" ignore a shift between domains,
        which "accuracy" and "r2" count as a failure. `recall_at_fpr` keeps the training
        domain's threshold, and adds the rate of false alarms to the table.
    task : {"regression", "classification", "angle"} or mapping, default=None
        What kind the targets are, in place of the rule by dtype.
    missing : {"raise", "drop"}, default="raise"
        "drop" leaves out, for each target, the rows in which it is None, NaN or NA.
    confidence : float, default=0.95
        The level of the two-sided intervals.
    correction : {"fwer", "fdr"}, default="fwer"
        As in `probe_layers`.
    n_jobs : int, default=None
        The number of layers to probe at once.
    random_state : int, Generator or RandomState, default=None
        The source of the folds.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Returns
    -------
    TransferReport
        A row for each layer, target and pair of domains.

    See Also
    --------
    probe_layers : Probes on all rows, with controls and further baselines.

    Examples
    --------
    The layer holds the target in both domains, but with opposite signs:

    >>> import numpy as np
    >>> from skrep import probe_transfer
    >>> X = np.random.default_rng(0).normal(size=(400, 5))
    >>> domains = np.repeat(["a", "b"], 200)
    >>> y = (X[:, 0] > 0) == (domains == "a")
    >>> probe_transfer(X, y, domains, random_state=0).table["score"].round()
    array([1., 0., 0., 1.])
    """
    standard = check_standard(confidence, correction)
    questions = read_targets(
        y, probe=probe, scoring=scoring, task=task, missing=missing
    )
    layers, random_layers = read_layers(layers, random_layers, probe, questions)
    row_order = RowOrder(y=y, domains=domains, groups=groups, order=order)
    labels, codes = check_domains(domains, questions.n_rows)
    study = study_of_layers(
        layers,
        questions,
        standard,
        random_state,
        groups=groups,
        order=order,
        domains=codes,
        may_cross=False,
    )
    cv = list(cv) if isinstance(cv, Iterator) else cv
    with watched(verbose):
        transfers = study.each(
            lambda reading: Transfer(
                reading,
                questions,
                (labels, codes),
                probe=probe,
                cv=cv,
                n_layers=len(layers),
            )
        )
    transfer = transfers[0]
    warn_of(transfer.cautions)
    scales = TwinScales(probe)

    def check(data: Any, source: Source) -> Rows:
        row_order.check(data, source.label)
        return scales.matched(transfer.check_layer(data, source.label), source)

    shared: dict[Source, Any] = length_baseline(layers, probe)
    if inputs is not None:
        row_order.check(inputs, "inputs")
        words = read_words(inputs, "inputs", questions.n_rows, may_be_labels=False)
        shared[INPUTS] = words or check(inputs, INPUTS)
    sweeps = study.sweep(
        chain(network_then_twins(layers, random_layers, check), shared.items()),
        [each.score for each in transfers],
        n_jobs=n_jobs,
        verbose=verbose,
        label="Probing",
        total=len(layers) + len(shared) if random_layers is None else None,
    )
    reports = study.each(partial(_report, layers, questions.names), transfers, sweeps)
    return conclude(study, reports, warned=transfer.cautions)


def _report(
    layers: Layers,
    targets: list[str],
    study: Study,
    transfer: Transfer,
    sweep: Sweep[TransferScores],
) -> TransferReport:
    """Return the report of one reading."""
    rows = {}
    for name, *parts in product(layers, targets, transfer.names, transfer.names):
        route = Route(*parts)
        rows[name, route] = layers.columns_for(name) | route._asdict()
    of_inputs = sweep.results.get(INPUTS)
    cells = [(name, route) for name, route in rows if route in transfer.tasks]
    claims = [_claim(transfer, sweep, name, route) for name, route in cells]
    tests = [sweep.of_layer(name).test for name in layers]
    verdicts = judge(transfer.study, claims, tests, has_twins=sweep.twins_differ)
    for (name, route), claim, verdict in zip(cells, claims, verdicts, strict=True):
        rows[name, route] |= {
            "metric": transfer.tasks[route].metric.name,
            **verdict.score.columns("score"),
            "chance": claim.task.chance,
            "input_score": of_inputs.evidence[route].score if of_inputs else np.nan,
            "random_score": mean_of_defined(twin.score for twin in claim.twins),
            **verdict.gain.columns("gain"),
            **verdict.columns(),
            "n_test": claim.evidence.sample.n_rows,
        }
    _add_alarms(rows, dict(zip(cells, claims, strict=True)), sweep, study.standard)
    cautions = [*sweep.cautions(), *cautions_about(verdicts)]
    return TransferReport(
        columns_of(list(rows.values())),
        study.standard.confidence,
        sweep.n_twins,
        (*transfer.cautions, *cautions),
        design=transfer.description,
    )


def _add_alarms(
    rows: dict[tuple[str, Route], dict[str, Any]],
    claims: Mapping[tuple[str, Route], Claim],
    sweep: Sweep[TransferScores],
    standard: Standard,
) -> None:
    """Give the rows of monitors their false alarms, and the scores with those."""
    found = {
        (name, route): sweep.of_layer(name).alarms[route]
        for name, route in claims
        if route in sweep.of_layer(name).alarms
    }
    for cell, alarms in found.items():
        rows[cell] |= columns_of_rate(alarms, standard)
    between = [(name, route) for name, route in found if route.train != route.test]
    are_high = standard.rejects_among([found[cell].pvalue for cell in between])
    for (name, route), is_high in zip(between, are_high, strict=True):
        row = rows[name, route]
        if of_inputs := sweep.results.get(INPUTS):
            row["input_score"] = of_inputs.alarms[route].recall.score
        rows[name, route] = at_moved_threshold(
            row,
            claims[name, route],
            found[name, route],
            baselines=[baseline.alarms[route] for baseline in _baselines(sweep)],
            twins=[twin.alarms[route] for twin in sweep.of_twins(name)],
            exceeds_rate=bool(is_high),
            confidence=standard.confidence,
        )


def _baselines(sweep: Sweep[TransferScores]) -> list[TransferScores]:
    """Return the scores of the baselines that all layers share."""
    kinds = ("layer", "twin")
    return [
        found for source, found in sweep.results.items() if source.kind not in kinds
    ]


def _claim(
    transfer: Transfer, sweep: Sweep[TransferScores], name: str, route: Route
) -> Claim:
    """Return what one layer is judged by on one route."""
    scores = sweep.of_layer(name)
    return Claim(
        question=route,
        plan=transfer.probers[route.train, route.test].plan,
        task=transfer.tasks[route],
        evidence=scores.evidence[route],
        interval=partial(transfer.interval, scores, route),
        outcome=scores.test.outcomes.get(route),
        is_linear=transfer.is_linear,
        baselines=[baseline.evidence[route] for baseline in _baselines(sweep)],
        twins=[twin.evidence[route] for twin in sweep.of_twins(name)],
        is_between=route.train != route.test,
        obstacle=scores.obstacle,
    )
