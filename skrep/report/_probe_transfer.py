"""Does a probe that is trained in one domain work in another?"""

from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import Any

from numpy.typing import ArrayLike

from .._display._results import columns_of
from .._evaluation._metric import mean_of_defined
from .._evaluation._sweep import Source, Sweep, network_then_twins
from .._evaluation._verdicts import judge
from .._inputs._layers import name_layers
from .._inputs._options import check_real, check_rng
from .._inputs._row_order import RowOrder
from .._math._types import Rows, Seed
from ..exceptions import warn_of
from ..probing._plan import read_targets
from ..probing._transfer import Route, Transfer, TransferScores
from ._transfer_report import TransferReport


def probe_transfer(
    layers: Any,
    y: Any,
    domains: ArrayLike,
    *,
    random_layers: Any = None,
    probe: Any = None,
    cv: Any = 5,
    groups: ArrayLike | None = None,
    scoring: Any = None,
    task: str | Mapping[Any, str] | None = None,
    missing: str = "raise",
    confidence: float = 0.95,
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
    random_layers : mapping, or iterable of mappings, default=None
        The layers of one untrained twin, or of several.
    probe : regressor or classifier, default=None
        As in `probe_layers`.
    cv : int, splitter or iterable of splits, default=5
        Folds of all the rows. An int means shuffled folds that keep `groups` whole,
        stratified by the domain and the first class target.
    groups : array-like of shape (n_samples,), default=None
        Rows that are not independent, such as a sentence and its translations.
    scoring : str, scorer, Metric or mapping of target to one, default=None
        As in `probe_layers`. "roc_auc" and "pearson" ignore a shift between domains,
        which "accuracy" and "r2" count as a failure.
    task : {"regression", "classification"} or mapping of target to one, default=None
        What kind the targets are, in place of the rule by dtype.
    missing : {"raise", "drop"}, default="raise"
        "drop" leaves out, for each target, the rows in which it is None, NaN or NA.
    confidence : float, default=0.95
        The level of the two-sided intervals.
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
    confidence = check_real(confidence, "confidence", below=1)
    layers = name_layers(layers)
    readings = read_targets(y, probe=probe, scoring=scoring, task=task, missing=missing)
    rng = check_rng(random_state)
    transfer = Transfer(readings, domains, probe=probe, cv=cv, groups=groups, rng=rng)
    warn_of(transfer.cautions)
    row_order = RowOrder(y=y, domains=domains, groups=groups)

    def check(data: Any, source: Source) -> Rows:
        row_order.check(data, source.label)
        return transfer.check_layer(data, source.label)

    sweep = Sweep(
        network_then_twins(layers, random_layers, check),
        transfer.score,
        n_jobs=n_jobs,
        verbose=verbose,
        label="Probing",
        total=len(layers) if random_layers is None else None,
    )

    rows = []
    routes = product(readings.names, transfer.names, transfer.names)
    for name, route in product(layers, [Route(*own) for own in routes]):
        row = layers.columns_for(name) | route._asdict()
        if route in transfer.tasks:
            n_claims = len(layers) * len(transfer.tasks)
            row |= _judge_route(transfer, sweep, name, route, confidence, n_claims)
        rows.append(row)
    cautions = [*row_order.cautions, *sweep.cautions()]
    warn_of(cautions)
    return TransferReport(
        columns_of(rows), confidence, sweep.n_twins, (*transfer.cautions, *cautions)
    )


def _judge_route(
    transfer: Transfer,
    sweep: Sweep[TransferScores],
    name: str,
    route: Route,
    confidence: float,
    n_claims: int,
) -> dict[str, Any]:
    """Return the numbers and verdicts of one layer on one route."""
    task = transfer.tasks[route]
    own = sweep.of_layer(name)
    twins = [twin.evidence[route] for twin in sweep.of_twins(name)]
    verdict = judge(
        own.evidence[route],
        task.chance,
        [twins] if twins else [],
        confidence=confidence,
        n_claims=n_claims,
        interval=partial(transfer.interval, own, route, confidence),
    )
    return {
        "metric": task.metric.name,
        **verdict.score.columns("score"),
        "chance": task.chance,
        "random_score": mean_of_defined(twin.score for twin in twins),
        **verdict.gain.columns("gain"),
        "readable": verdict.is_readable,
        "learned": verdict.beats_baselines and sweep.twins_differ,
        "n_test": task.sample.n_rows,
    }
