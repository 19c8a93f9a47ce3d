"""The main job: probe every layer against its baselines."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._display._progress import progress
from .._display._results import listing
from .._evaluation._jobs import run_jobs
from .._inputs._layers import name_layers
from .._inputs._options import check_int, check_real, check_rng, draw_seed
from .._inputs._targets import check_targets
from .._math._intervals import margin_over_twins, margin_over_units
from .._math._scores import Scores
from .._math._types import Array, Rows, Seed
from ..exceptions import SkrepWarning
from ..probing._study import Study, plan_study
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
    study = plan_study(
        check_targets(y),
        probe=probe,
        cv=cv,
        groups=groups,
        rng=rng,
        types=types,
        n_controls=n_controls,
    )
    baseline = study.without_controls()
    if inputs is not None:
        if isinstance(inputs, Mapping):
            raise TypeError(
                "inputs must be one array of numbers. Token ids are not such: for a "
                "language model, probe its embeddings as a layer and leave inputs out."
            )
        inputs = baseline.check_layer(inputs, "inputs")
    stand_ins = random_layers is None and inputs is not None

    def jobs() -> Iterator[tuple[Study, Rows]]:
        widths = []
        for name in names:
            layer = study.check_layer(layers[name], f"Layer {name!r}")
            widths.append(layer.shape[1])
            yield study, layer
            del layer
        if inputs is not None:
            yield baseline, inputs
        if random_layers is not None:
            for i, twin in enumerate(read_twins(random_layers, names), 1):
                for name in names:
                    label = f"Layer {name!r} of twin {i}"
                    yield baseline, baseline.check_layer(twin[name], label)
        for _ in range(n_random * stand_ins):
            for layer in stand_in_layers(inputs, widths, draw_seed(rng)):
                yield baseline, layer

    total = None
    if random_layers is None:
        total = len(names) * (1 + n_random * stand_ins) + stand_ins
    scores = list(
        progress(run_jobs(Study.score, jobs(), n_jobs), verbose, "Probing", total)
    )
    own, rest = scores[: len(names)], scores[len(names) :]
    of_inputs = None if inputs is None else rest.pop(0)
    twins = [rest[i :: len(names)] for i in range(len(names))]

    cautions = list(_cautions(names, own, of_inputs, twins))
    for caution in cautions:
        warnings.warn(caution, SkrepWarning, stacklevel=2)
    control = "none" if not n_controls else "shuffle" if types is None else "type"
    chance = study.chance()
    blocks = [
        {
            "layer": [name] * len(chance),
            "target": [target.name for target in study.targets],
            "metric": [target.metric for target in study.targets],
            "control": [control] * len(chance),
            **_compare(layer, chance, of_inputs, layer_twins, confidence),
        }
        for name, layer, layer_twins in zip(names, own, twins, strict=True)
    ]
    return ProbeReport(
        table={c: np.concatenate([b[c] for b in blocks]) for c in COLUMNS},
        confidence=confidence,
        n_samples=study.n_rows,
        n_groups=None if study.groups is None else int(study.groups.max()) + 1,
        n_splits=len(study.splits),
        n_twins=len(twins[0]),
        stand_ins=stand_ins and n_random > 0,
        cautions=(*study.cautions, *cautions),
    )


def _compare(
    layer: Scores,
    chance: Array,
    inputs: Scores | None,
    twins: Sequence[Scores],
    confidence: float,
) -> dict[str, Any]:
    """Return one layer's numbers and verdicts, each with an entry for every target."""
    missing = np.full_like(chance, np.nan)
    margin = margin_over_units(layer.influence, confidence)
    input_score = input_margin = random_score = random_margin = missing
    if inputs is not None:
        input_score = inputs.task
        input_margin = margin_over_units(layer.influence - inputs.influence, confidence)
    if twins:
        twin_scores = np.array([twin.task for twin in twins])
        random_score = twin_scores.mean(axis=0)
        paired = layer.influence - np.mean([twin.influence for twin in twins], axis=0)
        random_margin = np.hypot(
            margin_over_units(paired, confidence),
            margin_over_twins(twin_scores, confidence),
        )
    # The gain is the lesser of two gains, so each bound is the lesser of two bounds.
    over_input, over_random = layer.task - input_score, layer.task - random_score
    gain_low = np.fmin(over_input - input_margin, over_random - random_margin)
    at_chance = layer.task - margin <= chance
    verdict = np.select(
        [at_chance, np.isnan(gain_low), gain_low > 0],
        ["at chance", "no baseline", "above baselines"],
        "within baselines",
    )
    return {
        "score": layer.task,
        "score_low": layer.task - margin,
        "score_high": np.minimum(layer.task + margin, 1),
        "chance": chance,
        "input_score": input_score,
        "random_score": random_score,
        "gain": np.fmin(over_input, over_random),
        "gain_low": gain_low,
        "gain_high": np.fmin(over_input + input_margin, over_random + random_margin),
        "control_score": layer.control,
        "selectivity": layer.task - np.maximum(layer.control, chance),
        "verdict": verdict,
    }


def _cautions(
    names: Sequence[str],
    own: Sequence[Scores],
    inputs: Scores | None,
    twins: Sequence[Sequence[Scores]],
) -> Iterator[str]:
    at_edge = [
        name
        for name, layer, layer_twins in zip(names, own, twins, strict=True)
        if any(scores.at_edge.any() for scores in [layer, *layer_twins])
    ]
    places = [f"{listing(at_edge)} (or a twin)"] if at_edge else []
    if inputs is not None and inputs.at_edge.any():
        places.append("the inputs")
    if places:
        yield (
            f"For {' and '.join(places)}, alpha is at the edge of its grid and the "
            "score is still improving there. Pass a ridge probe with wider alphas."
        )
    if len(twins[0]) > 1 and all(
        twin.influence.any() and np.array_equal(twin.influence, layer[0].influence)
        for layer in twins
        for twin in layer
    ):
        yield (
            "All twins give the same predictions, so the spread between twins is "
            "unknown. Give each its own random_state."
        )
