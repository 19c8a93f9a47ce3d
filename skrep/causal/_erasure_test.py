"""Does the rest of the network use a concept, or is it only readable?"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._display._progress import progress
from .._display._results import Result
from .._evaluation._design import make_design
from .._evaluation._metric import Metric, find_metric, metric_for
from .._evaluation._predictions import Predictions
from .._inputs._arrays import check_matrix
from .._inputs._doubts import doubts_about_kind, doubts_about_placeholders
from .._inputs._options import check_int, check_rng
from .._inputs._row_order import warn_of_row_order
from .._inputs._targets import Target, check_targets, option_by_target
from .._math._leace import erasure_memory, erasure_pairs, erasures
from .._math._moments import moments_of_sets
from .._math._rows import derive, work_dtype
from .._math._shuffle import shuffled_rows
from .._math._types import Array, Seed
from ..exceptions import SkrepWarning, warn_of
from ..probing._prober import Prober
from ._head import EditedHead, Head


@dataclass(frozen=True, repr=False, eq=False)
class ErasureResult(Result):
    """The result of `erasure_test`: held-out scores, averaged over folds.

    The head uses the concept if `erased_score` lies clearly below all `random_scores`.

    Attributes
    ----------
    score : float
        The head's score on the layer as it is.
    erased_score : float
        Its score once the concept is erased.
    random_score : float
        Its mean score when as many random directions are erased instead.
    random_scores : ndarray of shape (n_controls,)
        That score for each draw of the directions.
    chance : float
        The head's chance level.
    concept_before : float
        A linear probe's score for the concept.
    concept_after : float
        The same after erasure, which should be at chance.
    concept_chance : float
        The concept's chance level.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import erasure_test
    >>> X = np.random.default_rng(0).normal(size=(500, 20))
    >>> result = erasure_test(lambda H: H[:, 0], X, X[:, 0], X[:, 0], random_state=0)
    >>> result.erased_score < 0.1 < min(result.random_scores.tolist())
    True
    """

    score: float
    erased_score: float
    random_score: float
    random_scores: Array
    chance: float
    concept_before: float
    concept_after: float
    concept_chance: float


def erasure_test(
    head: Any,
    X: Any,
    concept: Any,
    y: Any,
    *,
    cv: Any = 5,
    groups: Any = None,
    n_controls: int = 10,
    scoring: str | None = None,
    task: Any = None,
    random_state: Seed = None,
    verbose: bool = False,
) -> ErasureResult:
    """Erase a concept from a layer, and see what the rest of the network loses.

    The eraser is fitted on training folds and applied to held-out rows; the head is
    never refitted. Each control erases a shuffled copy of the concept, which removes as
    many directions, drawn at random in the whitened space.

    Parameters
    ----------
    head : fitted estimator, torch module or callable
        The rest of the network: it maps rows of X to predictions of y. For classes it
        may return a score for each class, in sorted order, or for two classes one
        logit or probability. A plain function is given NumPy arrays.
    X : array-like of shape (n_samples, ...)
        The layer, for rows that the head was not trained on.
    concept : array-like of shape (n_samples,) or (n_samples, k), mapping or DataFrame
        What to erase. Floats are quantities; integers and strings are classes. What is
        correlated with it goes too.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        What the head predicts.
    cv : int, splitter or iterable of splits, default=5
        As in `probe_layers`, stratified by the concept.
    groups : array-like of shape (n_samples,), default=None
        Rows that stay together in the folds.
    n_controls : int, default=10
        The number of draws of random directions.
    scoring : str, default=None
        The head's metric, by a name that `probe_layers` takes; None is accuracy or R².
        The concept is scored by it too, if it suits the concept's kind.
    task : {"regression", "classification"} or mapping, default=None
        What kind the concept is, in place of the rule by dtype.
    random_state : int, Generator or RandomState, default=None
        The source of the folds and of the directions.
    verbose : bool, default=False
        Whether to show a progress bar; needs the ``progress`` extra.

    Returns
    -------
    ErasureResult
        The head's scores, and how readable the concept is before and after.

    Examples
    --------
    The second column can be read as well as the first, but the head ignores it:

    >>> import numpy as np
    >>> from skrep import erasure_test
    >>> X = np.random.default_rng(0).normal(size=(500, 20))
    >>> result = erasure_test(lambda H: H[:, 0], X, X[:, 1], X[:, 0], random_state=0)
    >>> round(result.concept_before, 1), round(result.erased_score, 1)
    (1.0, 1.0)
    """
    n_controls = check_int(n_controls, "n_controls")
    rng = check_rng(random_state)
    network = Head(head, X, y)
    warn_of_row_order(X=X, concept=concept, y=y, groups=groups)
    concepts = check_targets(concept, network.n_rows, task=task, role="Concept")
    kinds = option_by_target(task, [target.name for target in concepts], "task")
    for target in concepts:
        warn_of(doubts_about_placeholders(target))
        if kinds[target.name] is None:
            warn_of(doubts_about_kind(target))
    metrics = [_metric_for_concept(target, scoring) for target in concepts]
    design = make_design(concepts, metrics, cv=cv, groups=groups, rng=rng)
    head_design = design.with_tasks(
        design.plan_task(target, metric_for(target, scoring), design.splits, [])
        for target in network.targets
    )
    warn_of(design.cautions)
    Z = design.columns
    n_columns = Z.shape[1] * (1 + n_controls)
    layer = check_matrix(
        X, "X", n_rows=design.n_rows, cost=lambda n, d: erasure_memory(d, n_columns)
    )

    shuffles = shuffled_rows(np.hstack(Z.parts), design.groups, n_controls, rng)
    views = [layer, Z, *(Z[rows] for rows in shuffles)]
    trains = [train for train, _ in design.splits]
    moments = moments_of_sets(views, erasure_pairs(1 + n_controls), trains, dtype=float)
    prober = Prober(design, None)
    probed_after = [Predictions(job.design, job.fitter.offers) for job in prober.jobs]
    # The head's outputs with no edit, after the erasure, and after each control.
    by_edit = [
        Predictions(head_design, network.offers, "head") for _ in range(2 + n_controls)
    ]
    for split in progress(design.splits, verbose, "Erasing"):
        real, *random = erasures(next(moments))
        controls = [erasure.leading(len(real.directions)) for erasure in random]
        edits = [None, real, *controls]
        for edit, predictions in zip(edits, by_edit, strict=True):
            if (fold := predictions.fold_of(split)) is not None:
                model = EditedHead(network, edit, work_dtype(layer))
                predictions.add({fold: model}, layer)
        erased = derive(real.apply, [layer], layer.shape[1], float)
        for job, predictions in zip(prober.jobs, probed_after, strict=True):
            if (fold := predictions.fold_of(split)) is not None:
                for models in job.fitter.fit(job.design, erased, {fold: split[0]}):
                    predictions.add(models, erased)

    score, erased_score, *random_scores = (_mean_score([own]) for own in by_edit)
    chance = float(np.mean([task.chance for task in head_design.tasks]))
    if score <= chance:
        warnings.warn(
            f"The head scores {score:.3f} before any erasure, and chance is "
            f"{chance:.3f}, so it has nothing to lose. Check that its outputs match "
            "y; scores for classes must come in the sorted order of the labels.",
            SkrepWarning,
            stacklevel=2,
        )
    before = prober.score(layer).evidence.values()
    return ErasureResult(
        score=score,
        erased_score=erased_score,
        random_score=float(np.mean(random_scores)),
        random_scores=np.array(random_scores),
        chance=chance,
        concept_before=float(np.mean([evidence.score for evidence in before])),
        concept_after=_mean_score(probed_after),
        concept_chance=float(np.mean([task.chance for task in design.tasks])),
    )


def _metric_for_concept(concept: Target, scoring: str | None) -> Metric:
    """Return the head's metric if it suits the concept, and else the default."""
    has_classes = concept.classes is not None
    suits = scoring is not None and find_metric(scoring).for_classes == has_classes
    return metric_for(concept, scoring if suits else None)


def _mean_score(all_predictions: Sequence[Predictions]) -> float:
    scores = [
        predictions.evidence(task).score
        for predictions in all_predictions
        for task in predictions.design.tasks
    ]
    return float(np.mean(scores))
