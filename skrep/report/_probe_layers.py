"""The main job: probe every layer against its baselines."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._display._progress import progress
from .._display._results import listing
from .._evaluation._design import Task
from .._evaluation._evidence import Interval, selectivity, tail_for
from .._evaluation._jobs import run_jobs
from .._inputs._layers import name_layers
from .._inputs._options import check_int, check_real, check_rng, draw_seed
from .._math._types import Rows, Seed
from ..exceptions import warn_of
from ..probing._plan import plan_probes
from ..probing._prober import LayerScores, Prober
from ._probe_report import ProbeReport
from ._twins import read_twins, stand_in_layers

COLUMNS = (
    *("layer", "target", "metric", "score", "score_low", "score_high", "chance"),
    *("input_score", "random_score", "gain", "gain_low", "gain_high"),
    *("control", "control_score", "selectivity", "verdict"),
)


def probe_layers(
    layers: Any,
    y: Any,
    *,
    inputs: Any = None,
    random_layers: Any = None,
    probe: Any = None,
    cv: Any = 5,
    groups: Any = None,
    types: Any = None,
    n_controls: int = 5,
    n_random: int = 5,
    confidence: float = 0.95,
    n_jobs: int | None = None,
    random_state: Seed = None,
    verbose: bool = False,
) -> ProbeReport:
    """Find which layer holds which target, and whether training put it there.

    Every layer is scored on the same folds as its baselines: chance, a control task,
    the network's inputs, and the same layer of untrained twins.

    Parameters
    ----------
    layers : mapping of str to array-like of shape (n_samples, ...)
        The layers. A list gets the names "0", "1", ...; one array is one layer.
    y : array-like of shape (n_samples,) or (n_samples, n_targets), mapping or DataFrame
        The targets. Floats are quantities, scored by R². Integers, booleans, strings
        and categoricals are classes, scored by accuracy.
    inputs : array-like of shape (n_samples, ...), default=None
        The inputs as the network saw them, for the input baseline.
    random_layers : mapping, or iterable of mappings, default=None
        The layers of one untrained twin, or of several. A generator of twins is read
        one twin at a time.
    probe : regressor or classifier, default=None
        None is `RidgeProbeCV` or `RidgeProbeClassifierCV`, as each target needs, with
        alpha chosen inside each training fold.
    cv : int, splitter or iterable of splits, default=5
        An int means shuffled folds that keep `groups` whole, stratified by the first
        class target.
    groups : array-like of shape (n_samples,), default=None
        Rows that are not independent, such as the words of a sentence. Intervals then
        count groups, not rows.
    types : array-like of shape (n_samples,), default=None
        The type of each row. With it the control is "type", and otherwise "shuffle";
        see `ControlTaskProbe`.
    n_controls : int, default=5
        The number of control tasks for each target; 0 for none.
    n_random : int, default=5
        With `inputs` and no `random_layers`, the number of random ReLU networks of
        the same widths that stand in for twins; 0 for none.
    confidence : float, default=0.95
        The level of the two-sided intervals.
    n_jobs : int, default=None
        The number of layers to probe at once. Linear algebra uses all cores anyway.
    random_state : int, Generator or RandomState, default=None
        The source of the folds, controls and stand-ins.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Returns
    -------
    ProbeReport
        A row for each layer and target, with its baselines and a verdict.

    Examples
    --------
    A layer from which ω can be read very well, although it was never trained:

    >>> from skrep import RandomReLUFeatures, probe_layers
    >>> from skrep.datasets import make_damped_oscillations
    >>> X, y = make_damped_oscillations(random_state=0)
    >>> H = RandomReLUFeatures(random_state=1).fit_transform(X)
    >>> report = probe_layers({"H": H}, {"omega": y[:, 0]}, inputs=X, random_state=0)
    >>> print(report.table["score"].round(2), report.table["verdict"])
    [0.97] ['within baselines']
    """
    n_controls = check_int(n_controls, "n_controls", 0)
    n_random = check_int(n_random, "n_random", 0)
    confidence = check_real(confidence, "confidence", below=1)
    layers, rng = name_layers(layers), check_rng(random_state)
    names = list(layers)
    prober = plan_probes(
        y,
        probe=probe,
        scoring=None,
        cv=cv,
        groups=groups,
        rng=rng,
        types=types,
        n_controls=n_controls,
    )
    design = prober.design
    warn_of(design.cautions)
    baseline = Prober(design.without_controls(), probe)
    if inputs is not None:
        if isinstance(inputs, Mapping):
            raise TypeError(
                "inputs must be one array of numbers. Token ids are not such: for a "
                "language model, probe its embeddings as a layer and leave inputs out."
            )
        inputs = baseline.check_layer(inputs, "inputs")
    stand_ins = random_layers is None and inputs is not None and n_random > 0

    def jobs() -> Iterator[tuple[Rows, Prober, str, str]]:
        widths = []
        for name in names:
            layer = prober.check_layer(layers[name], f"Layer {name!r}")
            widths.append(layer.shape[1])
            yield layer, prober, "layer", name
            del layer
        if inputs is not None:
            yield inputs, baseline, "inputs", ""
        if random_layers is not None:
            for i, twin in enumerate(read_twins(random_layers, names), 1):
                for name in names:
                    label = f"Layer {name!r} of twin {i}"
                    yield (
                        baseline.check_layer(twin[name], label),
                        baseline,
                        "twin",
                        name,
                    )
        for _ in range(n_random if stand_ins else 0):
            made = stand_in_layers(inputs, widths, draw_seed(rng))
            for name, layer in zip(names, made, strict=True):
                yield layer, baseline, "twin", name

    total = None
    if random_layers is None:
        total = len(names) * (1 + n_random * stand_ins) + (inputs is not None)
    found = defaultdict(list)
    for key, scores in progress(
        run_jobs(_score, jobs(), n_jobs), verbose, "Probing", total
    ):
        found[key].append(scores)

    cautions = list(_cautions(names, found))
    warn_of(cautions)
    control = "none" if not n_controls else "shuffle" if types is None else "type"
    rows = [
        {"control": control, **_row(name, task, found, tail_for(confidence))}
        for name in names
        for task in design.tasks
    ]
    return ProbeReport(
        table={column: np.array([row[column] for row in rows]) for column in COLUMNS},
        confidence=confidence,
        n_samples=design.n_rows,
        n_groups=None if design.groups is None else int(design.groups.max()) + 1,
        n_splits=len(design.splits),
        n_twins=len(found["twin", names[0]]),
        stand_ins=stand_ins,
        cautions=(*design.cautions, *cautions),
    )


def _score(
    layer: Rows, prober: Prober, *key: str
) -> tuple[tuple[str, ...], LayerScores]:
    return key, prober.score(layer)


def _row(
    name: str, task: Task, found: Mapping[Any, list[LayerScores]], tail: float
) -> dict[str, Any]:
    """Return one layer's numbers and verdict for one target."""
    (own,) = found["layer", name]
    evidence = own.evidence[task.name]
    score = evidence.interval(tail)
    leads = {
        key[0]: evidence.lead_over([s.evidence[task.name] for s in found[key]], tail)
        for key in [("inputs", ""), ("twin", name)]
        if found[key]
    }
    gain = Interval(
        *np.min(list(leads.values()) or [Interval(np.nan, np.nan, np.nan)], axis=0)
    )
    verdict = "above baselines" if gain.low > 0 else "within baselines"
    if score.low <= task.chance:
        verdict = "at chance"
    elif not leads:
        verdict = "no baseline"
    baselines = {source: score.value - lead.value for source, lead in leads.items()}
    control_score = own.control_scores[task.name]
    return {
        "layer": name,
        "target": task.name,
        "metric": task.metric.name,
        "score": score.value,
        "score_low": score.low,
        "score_high": score.high,
        "chance": task.chance,
        "input_score": baselines.get("inputs", np.nan),
        "random_score": baselines.get("twin", np.nan),
        "gain": gain.value,
        "gain_low": gain.low,
        "gain_high": gain.high,
        "control_score": control_score,
        "selectivity": selectivity(score.value, control_score, task.chance),
        "verdict": verdict,
    }


def _cautions(
    names: Sequence[str], found: Mapping[Any, list[LayerScores]]
) -> Iterator[str]:
    for problem in sorted(
        {p for all_scores in found.values() for s in all_scores for p in s.problems}
    ):
        affected = [
            name
            for name in names
            if any(
                problem in s.problems
                for s in [*found["layer", name], *found["twin", name]]
            )
        ]
        places = [f"{listing(affected)} (or a twin)"] if affected else []
        if any(problem in s.problems for s in found["inputs", ""]):
            places.append("the inputs")
        yield f"For {' and '.join(places)}, {problem}"
    twins = [found["twin", name] for name in names]
    if len(twins[0]) > 1 and all(
        evidence.influence.any()
        and np.array_equal(evidence.influence, layer[0].evidence[target].influence)
        for layer in twins
        for twin in layer
        for target, evidence in twin.evidence.items()
    ):
        yield (
            "All twins give the same predictions, so the spread between twins is "
            "unknown. Give each its own random_state."
        )
