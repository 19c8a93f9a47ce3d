"""The rest of a network, whatever form it comes in, as a model to score."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier, is_regressor

from .._evaluation._outputs import METHODS, OutputKind, offered_outputs
from .._evaluation._predictions import Outputs, Request
from .._inputs._labels import as_array
from .._inputs._targets import check_targets
from .._inputs._torch import as_input, evaluating, is_module
from .._math._types import Array
from ._answers import AnswerReader


class Head:
    """An estimator, a torch module or a function, with the y that it predicts."""

    def __init__(self, head: Any, X: ArrayLike, y: ArrayLike) -> None:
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
            self.targets, "head", getattr(owner, "classes_", None)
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
