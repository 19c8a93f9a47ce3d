"""Does a torch model use a concept? Edit it inside the model's own forward pass."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from .._core._memory import check_memory
from .._core._progress import counting
from .._core._types import Array, Seed
from .._core._wording import listing
from .._inputs._arrays import check_row_order
from .._inputs._doubts import refuse_doubtful_labels
from .._inputs._targets import check_targets
from .._inputs._torch import device_of
from .._results._readings import conclude
from .._results._tables import columns_of
from .._study._predictions import Predictions
from .._study._study import Study
from .._study.inference._evidence import Evidence
from .._study.metrics._outputs import METHODS
from ..exceptions import Caution, warn_of
from ..networks.running._shortcuts import attempts
from ..networks.sites._positions import LAST_TOKEN, Selection, is_auto, is_decoder
from ..probing.studies._prober import LayerScores
from ._answers import AnswerReader
from ._edit_study import (
    ConceptScore,
    EditStudy,
    FoldEdits,
    erasure_failed,
    model_evidence,
)
from ._edits import Edit
from ._intervention_report import InterventionReport
from ._passes import check_experiment, running
from ._trials import Cell, Trial, Trials


class FittedCell(NamedTuple):
    """What is known of one layer and position before the edited passes."""

    trial: Trial
    folds: list[FoldEdits]
    scores: LayerScores
    after: ConceptScore


def intervention_test(
    model: Any,
    inputs: Any,
    concept: Any,
    *,
    output: Callable[..., Any],
    y: Any = None,
    layers: Any = None,
    positions: Any = "auto",
    tokenizer: Any = None,
    template_options: Mapping[str, Any] | None = None,
    method: str | Edit = "erase",
    cv: Any = 5,
    groups: ArrayLike | None = None,
    order: Any = "auto",
    given: Any = None,
    n_controls: int = 10,
    confidence: float = 0.95,
    shrinkage: float | str = "auto",
    probe: Any = None,
    scoring: Any = None,
    task: Any = None,
    layout: str | Mapping[str, str] | None = None,
    batch_size: int | None = None,
    random_state: Seed = None,
    verbose: bool = False,
) -> InterventionReport:
    """Find where a concept can be read, and where the model uses it.

    At each layer and position in turn, an edit is fitted on training folds and applied
    to held-out rows inside the forward pass. The model's score is compared with that
    after random edits, which move each row just as far.

    Parameters
    ----------
    model : torch module
        The whole model, up to its prediction. It runs with dropout off.
    inputs : array-like of shape (n_samples, ...), dict of them, DataLoader, or list
        What the model takes, or texts or chats, as in `extract_layers`.
    concept : array-like of shape (n_samples,) or (n_samples, k), mapping or DataFrame
        What to edit. Floats are quantities; integers and strings are classes.
    output : callable
        Maps what the model returns to a prediction for each row: a label, a quantity, a
        score for each class in sorted order, or for two classes one logit or
        probability. Rows run without padding, so position -1 is the last real token.
        If it takes a second argument, that is the rows' numbers among the inputs.
    y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
        What the predictions are scored against. None is the concept.
    layers : str or list of str, default=None
        As in `extract_layers`.
    positions : str, int, array, slice or mapping, default="auto"
        As in `extract_layers`. "auto" is "last" for a decoder, and else "all". Each
        entry of a mapping is tested by itself. Where several tokens are selected,
        probes and edits are fitted to each row's mean over them.
    tokenizer : transformers tokenizer, default=None
        The model's own, if `inputs` holds texts or chats.
    template_options : dict, default=None
        Options of the tokenizer's chat template, as in `extract_layers`.
    method : {"erase", "swap"} or Edit, default="erase"
        "erase" applies a `ConceptEraser`. "swap" adds the difference of class means
        that moves each row to another class; it is the stronger edit, and needs fewer
        rows. An `Edit` is one of your own.
    cv : int, splitter or iterable of splits, default=5
        As in `probe_layers`, stratified by the concept.
    groups : array-like of shape (n_samples,), default=None
        Rows that are not independent. They stay together, and intervals count groups.
    order : "auto", bool or array-like of shape (n_samples,), default="auto"
        As in `probe_layers`.
    given : array-like of shape (n_samples, ...) or DataFrame, default=None
        Features that go with the concept, as in `probe_layers`. Only what the concept
        adds to them is then edited and probed. Without them, a concept is also called
        used if the model reads something that goes with it.
    n_controls : int, default=10
        The number of random edits. The test takes ``1 + n_controls`` passes over the
        held-out rows for each layer and position.
    confidence : float, default=0.95
        The level of the two-sided intervals.
    shrinkage : float or "auto", default="auto"
        As in `ConceptEraser`.
    probe : regressor or classifier, default=None
        What reads the concept, as in `probe_layers`.
    scoring : str, scorer or Metric, default=None
        The model's metric, as `probe_layers` takes it; None is accuracy or R².
        "margin" is the mean of `output`'s number, with a plus for rows of the second
        class and a minus for the first; of several scores, it is the true class's lead.
        The concept is scored by it too, if it suits the concept's kind.
    task : {"regression", "classification"} or mapping, default=None
        What kind the concept is, in place of the rule by dtype.
    layout : str or mapping of layer to str, default=None
        As in `extract_layers`.
    batch_size : int, default=None
        The rows in a pass; by default 32.
    random_state : int, Generator or RandomState, default=None
        The source of the folds, swaps and random edits.
    verbose : bool, default=False
        Whether to show progress, with the time left; needs the ``progress`` extra.

    Returns
    -------
    InterventionReport
        A row for each layer and position.

    See Also
    --------
    intervene : One edit of your own.
    erasure_test : The same question, for a stored layer and a head.

    References
    ----------
    Elazar, Ravfogel, Jacovi and Goldberg (2021). Amnesic Probing: Behavioral
    Explanation with Amnesic Counterfactuals. TACL 9.

    Belrose, Schneider-Joseph, Ravfogel, Cotterell, Raff and Biderman (2023). LEACE:
    Perfect Linear Concept Erasure in Closed Form. NeurIPS.

    Examples
    --------
    Both signs can be read from the first layer, but the model looks only at one:

    >>> import torch
    >>> from skrep import intervention_test
    >>> X = torch.randn(400, 8, generator=torch.Generator().manual_seed(0))
    >>> model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Tanh())
    >>> for concept in (X[:, 0] > 0, X[:, 1] > 0):
    ...     table = intervention_test(
    ...         model, X, concept, y=X[:, 0] > 0, output=lambda out: out[:, 0] > 0,
    ...         layers="0", method="swap", random_state=0,
    ...     ).table
    ...     print(table["readable"], table["used"])
    [ True] [ True]
    [ True] [False]
    """
    given_positions = "all" if is_auto(positions) else positions
    experiment = check_experiment(
        model, inputs, output, given_positions, tokenizer, template_options, batch_size
    )
    if is_auto(positions) and is_decoder(experiment.feed):
        experiment = experiment._replace(selection=Selection({"last": LAST_TOKEN}))
    n_rows = experiment.feed.n_rows
    check_row_order(
        inputs=inputs, concept=concept, y=y, groups=groups, order=order, given=given
    )
    if y is None:
        targets = check_targets(concept, n_rows, task=task, role="Concept")
    else:
        targets = check_targets(y, n_rows)
        refuse_doubtful_labels(y, targets)
    answers = AnswerReader(targets, "output", scoring=scoring)
    edit_study = EditStudy(
        concept,
        targets,
        method=method,
        cv=cv,
        groups=groups,
        order=order,
        given=given,
        n_controls=n_controls,
        confidence=confidence,
        shrinkage=shrinkage,
        scoring=scoring,
        task=task,
        probe=probe,
        device=device_of(experiment.model),
        random_state=random_state,
    )

    for attempt in attempts():
        with attempt, running(experiment, layers, layout) as passes:
            trials = Trials(passes)
            of_passes = list(passes.cautions())
            warn_of(of_passes)
            n_cells = len(set(trials.cells.values()))
            with counting(verbose, "Reading rows", n_rows) as on_rows:
                read = trials.read(on_rows)
            study, readings = edit_study.settle(list(read.values()), n_cells)
            early_cautions = [*readings[0].cautions, *of_passes]
            warn_of(readings[0].cautions)

            plans = [reading.model_plan for reading in readings]
            n_held_out = sum(
                len(test) for plan in plans for _, test in plan.tasks[0].splits
            )
            total = n_held_out * (1 + n_cells * (1 + edit_study.n_controls))
            with counting(verbose, "Editing rows", total) as on_rows:
                run = partial(trials.run, answers, on_rows)
                # This comes before any edit, so that a wrong `output` is found early.
                as_it_is = answers.learn_from(
                    partial(run, [(plan, [Trial(None, [])]) for plan in plans])
                )
                unedited = [model_evidence(found[0][0]) for found in as_it_is]
                of_model = list(readings[0].cautions_about_model(unedited[0], "output"))
                warn_of(of_model)

                fitted = study.each(partial(_prepare_cells, read), readings)
                read.clear()
                found = run(
                    [
                        (plan, [cell.trial for cell in cells.values()])
                        for plan, cells in zip(plans, fitted, strict=False)
                    ]
                )
            of_passes += passes.unread_layers()

    report = partial(_report, trials.cells, of_passes)
    reports = study.each(report, readings, unedited, fitted, found)
    return conclude(study, reports, warned=[*early_cautions, *of_model])


def _report(
    cells: Mapping[Cell, Cell],
    of_passes: Sequence[Caution],
    _: Study,
    study: EditStudy,
    unedited_score: Evidence,
    fitted: Mapping[Cell, FittedCell],
    found: Sequence[Sequence[Predictions]],
) -> InterventionReport:
    """Return the report of one reading."""
    by_cell = dict(zip(fitted, found, strict=True))
    model_cautions = study.cautions_about_model(unedited_score, "output")
    judged, of_verdicts = study.concepts_before(
        [each.scores for each in fitted.values()]
    )
    before_by_cell = dict(zip(fitted, judged, strict=True))
    rows = []
    for cell, same_cell in cells.items():
        folds, after = fitted[same_cell].folds, fitted[same_cell].after
        before = before_by_cell[same_cell]
        effect = study.effect(by_cell[same_cell], folds, before, unedited_score)
        rows.append(
            {
                "layer": cell.layer,
                "position": cell.position,
                "probe_score": before.score,
                "chance": before.chance,
                "readable": before.is_readable,
                "concept_after": after.score,
                "score": unedited_score.score,
                "edited_score": effect.edited_score,
                "random_score": effect.random_scores.mean(),
                **effect.loss.columns("effect"),
                **effect.decision.columns(),
            }
        )
    failed = [
        cell.layer
        for cell, of_cell in fitted.items()
        if erasure_failed(before_by_cell[cell], of_cell.after)
    ]
    failed_in = f" in {listing(list(dict.fromkeys(failed)))}" if failed else None
    late_cautions = [*of_verdicts, *study.cautions_about_erasure(failed_in)]
    sample = unedited_score.sample
    return InterventionReport(
        table=columns_of(rows),
        method=study.edit.name,
        metric=study.model_plan.tasks[0].metric.name,
        model_chance=study.model_chance,
        confidence=study.confidence,
        n_test=sample.n_rows,
        n_groups=sample.n_groups,
        n_controls=study.n_controls,
        cautions=(*study.cautions, *of_passes, *model_cautions, *late_cautions),
        design=study.plan.describe(),
        has_given=study.given is not None,
    )


def _prepare_cells(
    layers: Mapping[Cell, Array], _: Study, reading: EditStudy
) -> dict[Cell, FittedCell]:
    return {cell: _prepare(reading, cell, layer) for cell, layer in layers.items()}


def _prepare(study: EditStudy, cell: Cell, layer: Array) -> FittedCell:
    """Fit a cell's edits and probes."""
    check_memory(study.memory(*layer.shape), f"Layer {cell.layer!r}")
    folds = list(study.fit_edits(layer))
    n_cells = study.standard.n_claims
    predictions = Predictions(study.model_plan, METHODS, "output")
    check_memory(
        n_cells * (1 + study.n_controls) * predictions.memory(),
        f"Keeping the predictions for {n_cells:,} layers and positions",
        "Test fewer at a time, score by accuracy",
    )
    # The model's metric may be undefined in some folds, which are then left out.
    scored = [
        fold.edits
        for fold, split in zip(folds, study.plan.splits, strict=True)
        if predictions.fold_of(split) is not None
    ]
    return FittedCell(
        Trial(cell, scored),
        folds,
        study.probe(layer),
        study.concept_after(layer, folds),
    )
