"""The main job: probe every layer against its baselines."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..._core._types import Seed
from ..._inputs._arrays import RowOrder
from ..._inputs._layers import Layers
from ..._inputs._options import check_flag, check_int, draw_seed
from ..._results._readings import join_readings
from ..._results._tables import rows_of
from ..._study._study import Study
from ..._study._sweep import Sweep
from ..._study.design._plan import Plan
from ..._study.inference._corrections import check_standard
from ...exceptions import Caution, warn_of
from ._differences import cautions_about_training
from ._probe_report import ProbeReport, full_names
from ._probe_scores import ProbeScores
from ._prober import LayerScores, Prober
from ._questions import (
    Questions,
    length_baseline,
    plan_probes,
    read_models,
    read_targets,
    study_of_layers,
)
from ._selected import SelectedLayers
from ._sources import ProbeSources


def probe_layers(
    layers: Any,
    y: Any,
    *,
    inputs: ArrayLike | None = None,
    random_layers: Any = None,
    probe: Any = None,
    cv: Any = 5,
    groups: Any = None,
    order: Any = "auto",
    types: ArrayLike | None = None,
    scoring: Any = None,
    task: str | Mapping[Any, str] | None = None,
    missing: str = "raise",
    baselines: Mapping[Any, ArrayLike] | None = None,
    given: ArrayLike | None = None,
    keep: bool = False,
    n_controls: int = 5,
    n_random: int = 5,
    confidence: float = 0.95,
    correction: str = "fwer",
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
        The layers. A list gets the names "0", "1", ...; one array is one layer. If
        the names are pairs, such as (layer, head), the report's plot is a map. For a
        `SequenceProbe`, a layer is a list of sequences, whose lengths are a baseline.
        A dict of such mappings holds several models, whose layers need not match.
    y : array-like of shape (n_samples,) or (n_samples, n_targets), mapping or DataFrame
        The targets. Floats are quantities. Integers, booleans, strings and
        categoricals are classes. One of several that is constant gets NaN and a
        caution.
    inputs : array-like of shape (n_samples, ...), or list, default=None
        The inputs as the network saw them, for the input baseline. Texts or chats are
        read by a linear probe of their TF-IDF and their length.
    random_layers : mapping, or iterable of mappings, default=None
        The layers of one untrained twin, or of several. A generator of twins is read
        one twin at a time. With several models, map each to as many twins.
    probe : regressor or classifier, default=None
        None is `RidgeProbeCV`, or for classes `RidgeProbeClassifierCV` with
        ``readout="logistic"``. Each has ``standardize="robust"``, and chooses alpha
        inside each training fold.
    cv : int, splitter or iterable of splits, default=5
        An int means shuffled folds that keep `groups` and copies whole, stratified by
        the first class target. For rows in order, it means contiguous folds with gaps.
        Folds of your own that part what belongs together leave the verdicts undecided.
    groups : array-like of shape (n_samples,), mapping or DataFrame, default=None
        Rows that are not independent, such as the words of a sentence. Intervals and
        tests then count groups, not rows. Of several factors, nested ones reduce to the
        outer one. For crossed ones, such as speakers and sentences, a fold holds out
        some levels of each. Equal labels in two factors are held out together.
    order : "auto", bool or array-like of shape (n_samples,), default="auto"
        True says that the rows are in the order of time, and False that their order
        means nothing. An array is each row's time; with `groups`, each group is then
        one recording. "auto" takes the rows for a series if they plainly are one. If
        they only may be, the scores are those of False, and a finding must also hold in
        a second, cautious reading.
    types : array-like of shape (n_samples,), default=None
        The type of each row. With it the control is "type", and otherwise "shuffle";
        see `ControlTaskProbe`. The report also shows what a look-up by type scores.
    scoring : str, scorer, Metric or mapping of target to one, default=None
        For classes "accuracy", "balanced_accuracy", "f1_macro", "roc_auc",
        "average_precision" or "neg_log_loss". For quantities "r2", "pooled_r2" or
        "pearson". None, and a target that a mapping leaves out, get "accuracy" or "r2".
        Of two classes, the positive one is the label 1 or True, and else the rarer.
        Any other scikit-learn scorer or its name works too, and so does a `Metric`.
    task : {"regression", "classification", "angle"} or mapping, default=None
        What kind the targets are, in place of the rule by dtype.
    missing : {"raise", "drop"}, default="raise"
        "drop" leaves out, for each target, the rows in which it is None, NaN or NA, or
        a placeholder such as -100.
    baselines : mapping of str to array-like of shape (n_samples, ...), default=None
        Further baselines for the gain. Numbers and texts are probed as `inputs` are. A
        column of categories, single words or short repeated strings is a look-up table,
        which predicts the training rows' majority or mean for each value.
    given : array-like of shape (n_samples, ...) or DataFrame, default=None
        Columns that are joined to every layer and twin, and are a baseline themselves.
        The gain and ``readable`` are then about what a layer adds to them. Strings and
        categoricals are categories. Up to 8 columns are also expanded into splines and
        products. A probe that chooses its alpha chooses another for them.
    keep : bool, default=False
        Whether to keep what the report's `predictions`, `per_class` and `get_probe`
        need. It costs one more fit for each layer and target.
    n_controls : int, default=5
        The number of control tasks for each target; 0 for none.
    n_random : int, default=5
        With `inputs` and no `random_layers`, the number of random ReLU networks of
        the same widths that stand in for twins; 0 for none.
    confidence : float, default=0.95
        The level of the two-sided intervals, and of the verdicts.
    correction : {"fwer", "fdr"}, default="fwer"
        How verdicts are corrected for the table. "fwer" bounds the probability of any
        false finding by ``1 - confidence``. "fdr" bounds the expected share of false
        ones among the findings, which suits hundreds of targets.
    n_jobs : int, default=None
        The number of layers to probe at once. Linear algebra uses all cores anyway.
    random_state : int, Generator or RandomState, default=None
        The source of the folds, controls, stand-ins and random signs.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Returns
    -------
    ProbeReport
        A row for each layer and target, with its baselines and a verdict. Its
        ``selected`` has the layer to use, and the score to report for it.

    See Also
    --------
    audit : The same study with similarity, neighbours and geometry, as one page.
    compare_reports : Paired differences between two networks.

    References
    ----------
    Hewitt and Liang (2019). Designing and Interpreting Probes with Control Tasks.
    EMNLP-IJCNLP.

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
    standard = check_standard(confidence, correction)
    questions = read_targets(
        y, probe=probe, scoring=scoring, task=task, missing=missing
    )
    layers, random_layers = read_models(layers, random_layers, probe, questions)
    row_order = RowOrder(y=y, groups=groups, types=types, order=order)
    study = study_of_layers(
        layers,
        questions,
        standard,
        random_state,
        groups=groups,
        order=order,
        types=types,
        given=given,
    )
    return run_probes(
        study,
        questions,
        layers,
        random_layers,
        row_order,
        inputs=inputs,
        probe=probe,
        cv=cv,
        types=types,
        baselines=baselines,
        given=given,
        keep=keep,
        n_controls=n_controls,
        n_random=n_random,
        n_jobs=n_jobs,
        verbose=verbose,
    )


def run_probes(
    study: Study,
    questions: Questions,
    layers: Layers,
    random_layers: Any,
    row_order: RowOrder,
    *,
    inputs: ArrayLike | None,
    probe: Any,
    cv: Any,
    types: ArrayLike | None,
    baselines: Mapping[Any, ArrayLike] | None,
    given: ArrayLike | None,
    keep: bool,
    n_controls: int,
    n_random: int,
    n_jobs: int | None,
    verbose: bool,
) -> ProbeReport:
    """Do the work of `probe_layers`, for a study whose design is settled."""
    # Fix the folds and controls of every source.
    n_controls = check_int(n_controls, "n_controls", 0)
    n_random = check_int(n_random, "n_random", 0)
    keep = check_flag(keep, "keep")

    def plan(reading: Study) -> Prober:
        prober = plan_probes(
            reading,
            questions,
            probe=probe,
            cv=cv,
            n_layers=len(layers),
            types=types,
            n_controls=n_controls,
        )
        return prober.with_second_tasks(questions.with_default_metric)

    cv = list(cv) if isinstance(cv, Iterator) else cv
    probers = study.each(plan)
    sources = ProbeSources(
        probers[0],
        row_order,
        inputs=inputs,
        given=given,
        baselines=baselines,
        implied=length_baseline(layers, probe),
    )
    stand_ins = random_layers is None and sources.has_numeric_inputs and n_random > 0
    seeds = [draw_seed(study.rng) for _ in range(n_random)] if stand_ins else []
    early_cautions = _cautions_about_plan(probers[0].plan)
    warn_of(early_cautions, stacklevel=3)  # at once, since the sweep may take long

    # Sweep over the layers, the twins and the other baselines.
    n_sources = (
        len(layers) * (1 + len(seeds)) + len(sources.shared) + (types is not None)
    )
    sweeps = study.sweep(
        sources.each(layers, random_layers, seeds),
        [sources.scorer(prober, keep) for prober in probers],
        n_jobs=n_jobs,
        verbose=verbose,
        label="Probing",
        total=n_sources if random_layers is None else None,
    )

    # Judge each score against chance and the baselines.
    def judge(_: Study, prober: Prober, sweep: Sweep[LayerScores]) -> ProbeReport:
        scores = ProbeScores(sweep, prober, layers, list(sources.shared))
        return _report(scores, sources, questions.names, stand_ins, keep)

    reports = study.each(judge, probers, sweeps)
    report = join_readings(reports, study.question, study.standard.level)
    scores = ProbeScores(sweeps[0], probers[0], layers, list(sources.shared))
    report = scores.with_advice(report)
    report = report._with(selected=_selected_in_both(study, report, reports))
    warn_of((c for c in report.cautions if c not in early_cautions), stacklevel=3)
    return report


def _selected_in_both(
    study: Study, report: ProbeReport, readings: Sequence[ProbeReport]
) -> SelectedLayers:
    """Join the readings' selected layers, given the report that joins their tables."""
    of_readings = [reading.selected for reading in readings if reading.selected]
    joined = join_readings(of_readings, study.question, study.standard.level)
    # The cautious reading may have chosen another layer, which vouches for nothing.
    readable = rows_of(report.table, report.table["readable"])
    cells = set(zip(full_names(readable), readable["target"], strict=True))
    table = dict(joined.table)
    chosen = zip(full_names(table), table["target"], strict=True)
    is_open = table["readable"] & np.array([cell not in cells for cell in chosen])
    for flag in ("readable", "above_twins", "learned", "best"):
        table[flag] = table[flag] & ~is_open
    table["undecided"] = table["undecided"] | is_open
    return joined._with(table=table, cautions=report.cautions)


def _cautions_about_plan(plan: Plan) -> list[Caution]:
    return [*plan.cautions, *cautions_about_training(plan)]


def _report(
    scores: ProbeScores,
    sources: ProbeSources,
    targets: list[str],
    stand_ins: bool,
    keep: bool,
) -> ProbeReport:
    """Return the report of one reading."""
    sweep, plan = scores.sweep, scores.plan
    standard = scores.prober.study.standard
    has_twins = sweep.twins_differ and not stand_ins
    table, selected, of_verdicts = scores.tables(targets, has_twins=has_twins)
    cautions = (*_cautions_about_plan(plan), *sweep.cautions(), *of_verdicts)
    kept = None
    if keep:
        probes = scores.by_cell("probes").items()
        kept = {
            "probes": {
                key: sources.taking_given(probe, key[0]) for key, probe in probes
            },
            "classes": scores.class_table(),
            "outputs": scores.by_cell("outputs"),
        }
    return ProbeReport(
        table=table,
        confidence=standard.confidence,
        n_samples=plan.n_rows,
        n_groups=plan.design.n_groups,
        n_splits=len(plan.splits),
        n_twins=sweep.n_twins,
        stand_ins=stand_ins,
        cautions=cautions,
        selected=SelectedLayers(
            selected, standard.confidence, plan.describe(), cautions
        ),
        baselines=scores.of_named_baselines(),
        correction=standard.correction,
        evidence=scores.by_cell("evidence"),
        kept=kept,
        design=plan.describe(),
        checksum=sweep.checksum,
    )
