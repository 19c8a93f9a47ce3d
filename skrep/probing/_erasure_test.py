"""Does the rest of the network use a concept, or is it only readable?"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.metrics import accuracy_score, r2_score

from .._jobs import progress
from .._math._leace import Erasure, erasure_memory, erasure_pairs, erasures
from .._math._moments import moments_of_sets
from .._math._rows import derive, row_blocks, work_dtype
from .._math._shuffle import shuffled_rows
from .._math._types import Array, Rows, Seed
from .._results import Result
from .._targets import Target, check_targets
from .._torch import as_input, evaluating, is_module
from .._validation import as_array, check_int, check_matrix, check_rng
from ._study import chance_scores, plan_study


@dataclass(frozen=True, repr=False, eq=False)
class ErasureResult(Result):
    """The result of `erasure_test`: held-out R² or accuracy, averaged over folds.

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
        The head's chance level: 0, or the training majority's accuracy.
    concept_before : float
        A ridge probe's score for the concept.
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
        may return a score for each class, in sorted order.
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
    n_controls, rng = check_int(n_controls, "n_controls"), check_rng(random_state)
    study = plan_study(concept, probe=None, cv=cv, groups=groups, rng=rng)
    Z, splits = study.Y, study.splits
    targets, predict = _check_head(head, X, y, study.n_rows)
    n_columns = Z.shape[1] * (1 + n_controls)
    X = check_matrix(
        X, "X", n_rows=study.n_rows, cost=lambda n, d: erasure_memory(d, n_columns)
    )

    shuffles = shuffled_rows(np.hstack(Z.parts), study.groups, n_controls, rng)
    views, pairs = (
        [X, Z, *(Z[rows] for rows in shuffles)],
        erasure_pairs(1 + n_controls),
    )
    moments = moments_of_sets(views, pairs, [train for train, _ in splits], dtype=float)
    scores, after = [], []
    for split in progress(splits, verbose, "Erasing"):
        real, *random = erasures(next(moments))
        rank = len(real.directions)
        random = [
            Erasure(e.mean, e.readouts[:rank], e.directions[:rank]) for e in random
        ]
        maps: list[Callable[[Array], Array]] = [
            np.array,
            *(e.apply for e in [real, *random]),
        ]
        scores.append([_score(predict, erase, X, targets, split[1]) for erase in maps])
        erased = derive(real.apply, [X], X.shape[1], float)
        after.append(replace(study, splits=[split]).score(erased).task)
    score, erased_score, *random_scores = np.mean(scores, axis=0).tolist()
    return ErasureResult(
        score=score,
        erased_score=erased_score,
        random_score=float(np.mean(random_scores)),
        random_scores=np.array(random_scores),
        chance=float(chance_scores(targets, splits).mean()),
        concept_before=float(study.score(X).task.mean()),
        concept_after=float(np.mean(after)),
        concept_chance=float(study.chance().mean()),
    )


def _check_head(
    head: Any, X: Any, y: Any, n_rows: int
) -> tuple[list[Target], Callable[[Array], Array]]:
    """Return the head's targets, and a function from flat rows to its outputs."""
    task, function = None, getattr(head, "predict", head)
    if hasattr(head, "__sklearn_tags__"):
        task = (
            "classification"
            if is_classifier(head)
            else "regression"
            if is_regressor(head)
            else None
        )
    if not callable(function):
        raise TypeError(f"head must be a fitted estimator or a function, got {head!r}.")
    targets, shape = check_targets(y, n_rows, task=task), np.shape(X)[1:]
    if len(targets) > 1 and any(target.n_classes for target in targets):
        raise ValueError("y must be one column of classes, or columns of floats.")

    def predict(rows: Array) -> Array:
        rows = rows.reshape(len(rows), *shape)
        if is_module(head):
            with evaluating(head):
                return as_array(head(as_input(rows, head)))
        return as_array(
            function(
                type(X)(rows, columns=X.columns) if hasattr(X, "columns") else rows
            )
        )

    return targets, predict


def _score(
    predict: Callable[[Array], Array],
    erase: Callable[[Array], Array],
    X: Rows,
    targets: list[Target],
    rows: Array,
) -> float:
    blocks = row_blocks(len(X), X.shape[1], rows)
    outputs = np.concatenate(
        [predict(erase(X[b]).astype(work_dtype(X))) for b in blocks]
    )
    outputs = outputs.reshape(len(rows), -1)
    truth = np.column_stack([target.labels(target.values[rows]) for target in targets])
    if (classes := targets[0].classes) is None:
        return float(r2_score(truth, outputs))
    if (width := outputs.shape[1]) == len(classes):
        outputs = classes[outputs.argmax(axis=1)]
    elif (
        width > 1
        and classes.dtype.kind in "iu"
        and 0 <= classes[0] <= classes[-1] < width
    ):
        outputs = outputs.argmax(axis=1)  # y lacks some of the head's classes
    elif width > 1 or (outputs.dtype.kind == "f" and (outputs % 1).any()):
        raise ValueError(
            f"y has {len(classes)} classes, so head must return labels or a score for "
            "each "
            f"class; got {width} columns of {outputs.dtype}. For a quantity, pass "
            "floats."
        )
    return float(accuracy_score(truth, outputs))
