"""Does the rest of the network use a concept, or is it only readable?"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier, is_regressor

from .._core._progress import progress
from .._core._rows import work_dtype
from .._core._types import Array, Rows, Seed
from .._inputs._arrays import as_rows, check_matrix, check_row_order
from .._inputs._labels import as_array
from .._inputs._targets import check_targets
from .._inputs._torch import as_input, evaluating, is_module
from .._results._readings import conclude
from .._results._report import SingleNumbers
from .._study._predictions import Outputs, Predictions, Request
from .._study.metrics._outputs import METHODS, OutputKind, offered_outputs
from ..exceptions import Caution, warn_of
from ._answers import AnswerReader
from ._edit_study import EditStudy, erasure_failed, model_evidence
from ._intervention_report import meaning_of_used


@dataclass(frozen=True, repr=False, eq=False)
class ErasureResult(SingleNumbers):
    """The result of `erasure_test`: held-out scores, averaged over folds.

    Attributes
    ----------
    score : float
        The head's score on the layer as it is.
    erased_score : float
        Its score once the concept is erased.
    random_score : float
        Its mean score when each row is moved as far, in random directions.
    random_scores : ndarray of shape (n_controls,)
        That score for each draw of the directions.
    chance : float
        The head's chance level.
    concept_before : float
        A linear probe's score for the concept.
    concept_after : float
        The score after erasure of a probe that is trained and scored on rows that the
        eraser never saw. It should be at chance. NaN if folds hold out too few rows.
    concept_chance : float
        The concept's chance level.
    effect : float
        `random_score` less `erased_score`.
    effect_low : float
        The lower bound of its interval, over rows or groups and over the directions.
    effect_high : float
        The upper bound.
    used : bool or None
        Whether `effect_low` is above 0. None for a result that was stored without it.
    cautions : tuple of Caution
        The warnings that were issued.
    undecided : bool
        Whether the design cannot support a claim. A caution says why.
    design : str
        What was assumed about the rows, and the folds that follow from it.
    has_given : bool
        Whether the edit left alone what given columns explain.

    Examples
    --------
    >>> import numpy as np
    >>> from skrep import erasure_test
    >>> X = np.random.default_rng(0).normal(size=(500, 20))
    >>> result = erasure_test(lambda H: H[:, 0], X, X[:, 0], X[:, 0], random_state=0)
    >>> result.used, result.erased_score < 0.1
    (True, True)
    """

    score: float
    erased_score: float
    random_score: float
    random_scores: Array
    chance: float
    concept_before: float
    concept_after: float
    concept_chance: float
    effect: float = field(default=np.nan, kw_only=True)
    effect_low: float = field(default=np.nan, kw_only=True)
    effect_high: float = field(default=np.nan, kw_only=True)
    used: bool | None = field(default=None, kw_only=True)
    cautions: tuple[Caution, ...] = field(default=(), kw_only=True)
    undecided: bool = field(default=False, kw_only=True)
    design: str = field(default="", kw_only=True)
    has_given: bool = field(default=False, kw_only=True)

    _value = "effect"

    def _notes(self) -> list[str]:
        return [*self._design_note(), meaning_of_used(self.has_given)]


def erasure_test(
    head: Any,
    X: Any,
    concept: Any,
    y: Any,
    *,
    cv: Any = 5,
    groups: Any = None,
    order: Any = "auto",
    given: Any = None,
    n_controls: int = 10,
    confidence: float = 0.95,
    shrinkage: float | str = 0.0,
    scoring: Any = None,
    task: Any = None,
    random_state: Seed = None,
    verbose: bool = False,
) -> ErasureResult:
    """Erase a concept from a layer, and see what the rest of the network loses.

    The eraser is fitted on training folds and applied to held-out rows; the head is
    never refitted. Each control moves every row as far as the erasure does, in random
    directions.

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
        correlated with it goes too, unless it is `given`.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        What the head predicts.
    cv : int, splitter or iterable of splits, default=5
        As in `probe_layers`, stratified by the concept.
    groups : array-like of shape (n_samples,), default=None
        Rows that stay together in the folds.
    order : "auto", bool or array-like of shape (n_samples,), default="auto"
        As in `probe_layers`.
    given : array-like of shape (n_samples, ...) or DataFrame, default=None
        Features that go with the concept, as in `probe_layers`. Only what the concept
        adds to them is then edited and probed. Without them, a concept is also called
        used if the model reads something that goes with it.
    n_controls : int, default=10
        The number of draws of random directions.
    confidence : float, default=0.95
        The level of the two-sided interval.
    shrinkage : float or "auto", default=0.0
        As in `ConceptEraser`.
    scoring : str, scorer or Metric, default=None
        The head's metric, as `probe_layers` takes it; None is accuracy or R².
        "margin" is as in `intervention_test`.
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

    See Also
    --------
    intervention_test : The same question, inside a torch model's own forward pass.

    References
    ----------
    Elazar, Ravfogel, Jacovi and Goldberg (2021). Amnesic Probing: Behavioral
    Explanation with Amnesic Counterfactuals. TACL 9.

    Belrose, Schneider-Joseph, Ravfogel, Cotterell, Raff and Biderman (2023). LEACE:
    Perfect Linear Concept Erasure in Closed Form. NeurIPS.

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
    network = Head(head, X, y, scoring)
    check_row_order(X=X, concept=concept, y=y, groups=groups, order=order, given=given)
    edit_study = EditStudy(
        concept,
        network.targets,
        method="erase",
        cv=cv,
        groups=groups,
        order=order,
        given=given,
        n_controls=n_controls,
        confidence=confidence,
        shrinkage=shrinkage,
        scoring=scoring,
        task=task,
        random_state=random_state,
    )
    glance = as_rows(X, "X", network.n_rows)
    study, readings = edit_study.settle([glance], 1)
    warn_of(readings[0].cautions)
    layer = check_matrix(X, "X", n_rows=network.n_rows, cost=readings[0].memory)
    results = study.each(
        lambda _, reading: _erase(reading, network, layer, verbose), readings
    )
    return conclude(study, results, warned=readings[0].cautions)


def _erase(
    study: EditStudy, network: "Head", layer: Rows, verbose: bool
) -> ErasureResult:
    """Return the result of one reading."""
    dtype = work_dtype(layer)
    unedited = Predictions(study.model_plan, network.offers, "head")
    as_it_is = dict.fromkeys(
        range(len(unedited.splits)), EditedHead(network, None, dtype)
    )
    network.answers.learn_from(partial(unedited.add, as_it_is, layer))

    # The head's outputs after the erasure, and then after each control.
    by_edit = [
        Predictions(study.model_plan, network.offers, "head")
        for _ in range(1 + study.n_controls)
    ]
    folds = []
    splits = progress(study.plan.splits, verbose, "Erasing")
    for split, fitted in zip(splits, study.fit_edits(layer), strict=True):
        folds.append(fitted)
        if (fold := unedited.fold_of(split)) is not None:
            for edit, predictions in zip(fitted.edits, by_edit, strict=True):
                predictions.add({fold: EditedHead(network, edit.erasure, dtype)}, layer)

    (before,), cautions = study.concepts_before([study.probe(layer)])
    after = study.concept_after(layer, folds)
    effect = study.effect(by_edit, folds, before)
    unedited_score = model_evidence(unedited)
    cautions += study.cautions_about_model(unedited_score, "head")
    cautions += study.cautions_about_erasure(
        "" if erasure_failed(before, after) else None
    )
    return ErasureResult(
        score=unedited_score.score,
        erased_score=effect.edited_score,
        random_score=float(effect.random_scores.mean()),
        random_scores=effect.random_scores,
        chance=study.model_chance,
        concept_before=before.score,
        concept_after=after.score,
        concept_chance=before.chance,
        effect=effect.loss.value,
        effect_low=effect.loss.low,
        effect_high=effect.loss.high,
        used=effect.decision.claims("used"),
        cautions=(*study.cautions, *cautions),
        undecided=effect.decision.is_undecided,
        design=study.plan.describe(),
        has_given=study.given is not None,
    )


class Head:
    """An estimator, a torch module or a function, with the y that it predicts."""

    def __init__(self, head: Any, X: ArrayLike, y: ArrayLike, scoring: Any) -> None:
        if not callable(getattr(head, "predict", head)):
            raise TypeError(
                f"head must be a fitted estimator or a function, got {head!r}."
            )
        self.head = head
        self.is_estimator = hasattr(head, "predict")
        owner = getattr(head, "__self__", head)  # as of model.predict_proba
        task = None
        if hasattr(owner, "__sklearn_tags__") and is_classifier(owner):
            task = "classification"
        elif hasattr(owner, "__sklearn_tags__") and is_regressor(owner):
            task = "regression"
        self.n_rows, *self.shape = np.shape(X)
        # scikit-learn's estimators may choose columns by name. All else gets arrays.
        self.frame: Any = None
        if hasattr(X, "columns") and hasattr(owner, "feature_names_in_"):
            self.frame = X
        self.targets = check_targets(y, self.n_rows, task=task)
        self.answers = AnswerReader(
            self.targets, "head", getattr(owner, "classes_", None), scoring=scoring
        )

    @property
    def offers(self) -> Collection[OutputKind]:
        """The kinds of output that can be had from the head."""
        return offered_outputs(self.head) if self.is_estimator else tuple(METHODS)

    def call(self, rows: Array, kind: OutputKind) -> Array:
        """Call the head on flat rows, given back the form that X had."""
        function = getattr(self.head, METHODS[kind]) if self.is_estimator else self.head
        rows = rows.reshape(len(rows), *self.shape)
        if is_module(function):
            with evaluating(function):
                return as_array(function(as_input(rows, function)))
        if self.frame is not None:
            rows = type(self.frame)(dict(zip(self.frame.columns, rows.T, strict=True)))
        return as_array(function(rows))


class EditedHead(NamedTuple):
    """A head that sees its rows after an erasure, or as they are."""

    head: Head
    erasure: Any  # an Erasure, or None
    dtype: Any

    def predict(self, block: Array, requests: Sequence[Request]) -> Outputs:
        """Return the outputs for some rows. There is one request for each target."""
        rows = block if self.erasure is None else self.erasure.apply(block)
        raw = self.head.call(rows.astype(self.dtype), requests[0].kind)
        return self.head.answers.read(raw, len(rows), requests)
