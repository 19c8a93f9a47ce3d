"""Does the rest of the network use a concept, or is it only readable?"""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._display._progress import progress
from .._display._results import Result
from .._inputs._arrays import check_matrix
from .._inputs._options import check_int, check_rng
from .._inputs._targets import check_targets
from .._math._leace import erasure_memory, erasure_pairs, erasures
from .._math._moments import moments_of_sets
from .._math._rows import derive
from .._math._shuffle import shuffled_rows
from .._math._types import Array, Seed
from ..exceptions import SkrepWarning
from ..probing._study import chance_scores, plan_study
from ._head import Head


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
    model = Head(head, X, y)
    concept = check_targets(concept, model.n_rows, role="Concept")
    study = plan_study(concept, probe=None, cv=cv, groups=groups, rng=rng)
    Z, splits = study.Y, study.splits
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
        maps = [real, *(erasure.leading(len(real.directions)) for erasure in random)]
        intact = model.score(X, split[1], np.array)
        scores.append([intact, *(model.score(X, split[1], e.apply) for e in maps)])
        erased = derive(real.apply, [X], X.shape[1], float)
        after.append(replace(study, splits=[split]).score(erased).task)
    score, erased_score, *random_scores = np.mean(scores, axis=0).tolist()
    if score <= (chance := float(chance_scores(model.targets, splits).mean())):
        warnings.warn(
            f"The head scores {score:.3f} before any erasure, and chance is "
            f"{chance:.3f}, so it has nothing to lose. Check that its outputs match "
            "y; scores for classes must come in the sorted order of the labels.",
            SkrepWarning,
            stacklevel=2,
        )
    return ErasureResult(
        score=score,
        erased_score=erased_score,
        random_score=float(np.mean(random_scores)),
        random_scores=np.array(random_scores),
        chance=chance,
        concept_before=float(study.score(X).task.mean()),
        concept_after=float(np.mean(after)),
        concept_chance=float(study.chance().mean()),
    )
