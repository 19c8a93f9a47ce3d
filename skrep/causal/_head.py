"""The rest of a network, whatever form it comes in, as a model to score."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import is_classifier, is_regressor

from .._evaluation._metric import METHODS, OutputKind
from .._evaluation._outputs import align_columns, offered_outputs
from .._evaluation._predictions import Outputs, Request
from .._inputs._labels import as_array, check_labels
from .._inputs._targets import Target, check_targets
from .._inputs._torch import as_input, evaluating, is_module
from .._math._leace import Erasure
from .._math._types import Array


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
        self.frame: Any = X if hasattr(X, "columns") else None
        self.targets = check_targets(y, self.n_rows, task=task)
        if len(self.targets) > 1 and any(target.n_classes for target in self.targets):
            raise ValueError("y must be one column of classes, or columns of floats.")
        # The classes of the head's columns, which may be more than y has.
        self.classes: Any = getattr(owner, "classes_", self.targets[0].classes)
        # The first rows, which are unchanged, tell probabilities from logits.
        self.gives_probabilities: bool | None = None

    @property
    def offers(self) -> Collection[OutputKind]:
        """The kinds of output that can be had from the head."""
        return offered_outputs(self.head) if self.is_estimator else tuple(METHODS)

    def outputs(self, rows: Array, kind: OutputKind) -> Array:
        """Return one kind of output; a quantity's predictions are 2-D."""
        found = self._call(rows, kind).reshape(len(rows), -1)
        if self.classes is None:
            if found.shape[1] != len(self.targets):
                raise ValueError(
                    f"y holds {len(self.targets)} columns of floats, and head returns "
                    f"{found.shape[1]}. For classes, pass y as integers."
                )
            return found.astype(float)
        is_fractional = found.dtype.kind == "f" and (found % 1).any()
        if found.shape[1] == 1 and not is_fractional and kind == "predictions":
            return self._codes(found[:, 0])
        classes = self._classes_of_columns(found)
        if self.gives_probabilities is None:
            self.gives_probabilities = _are_probabilities(found)
        if found.shape[1] == 1:
            other = 1 - found if self.gives_probabilities else np.zeros_like(found)
            found = np.hstack([other, found])
        if kind == "predictions":
            return self._codes(classes[found.argmax(axis=1)])
        if kind == "probabilities" and not self.gives_probabilities:
            found = softmax(found.astype(float), axis=1)
        elif kind == "scores" and len(classes) == 2:
            # Only the difference of two logits means anything.
            found = found - found[:, ::-1].astype(float)
        codes = self._codes(classes)
        n_classes = self.targets[0].n_classes
        is_in_y = codes < n_classes
        return align_columns(found[:, is_in_y], kind, codes[is_in_y], n_classes)

    def _call(self, rows: Array, kind: OutputKind) -> Array:
        """Call the head on flat rows, given back the form that X had."""
        function = getattr(self.head, METHODS[kind]) if self.is_estimator else self.head
        rows = rows.reshape(len(rows), *self.shape)
        if is_module(function):
            with evaluating(function):
                return as_array(function(as_input(rows, function)))
        if self.frame is not None:
            rows = type(self.frame)(rows, columns=self.frame.columns)
        return as_array(function(rows))

    def _classes_of_columns(self, scores: Array) -> Array:
        """Return the classes that scores stand for; one column stands for two."""
        classes, width = self.classes, scores.shape[1]
        if scores.dtype.kind in "biuf":
            if len(classes) == max(width, 2):
                return classes
            if classes.dtype.kind in "iu" and 0 <= classes[0] <= classes[-1] < width:
                return np.arange(width)  # y lacks some of the classes 0, 1, ...
        raise ValueError(
            f"y has {len(classes)} classes, so head must return labels or a score for "
            f"each class; got {width} columns of {scores.dtype}. For a quantity, pass "
            "floats."
        )

    def _codes(self, labels: Array) -> Array:
        """Return codes into the classes of y, and one past them for any other label."""
        classes = np.asarray(self.targets[0].classes)
        distinct, places = check_labels(labels, "The head's output")
        codes = Target("head", places, distinct).codes_in(classes)
        return np.where(codes < 0, len(classes), codes)


class EditedHead(NamedTuple):
    """A head that sees its rows after an erasure, or as they are."""

    head: Head
    erasure: Erasure | None
    dtype: Any

    def predict(self, block: Array, requests: Sequence[Request]) -> Outputs:
        """Return the outputs for some rows. There is one request for each target."""
        rows = block if self.erasure is None else self.erasure.apply(block)
        outputs = self.head.outputs(rows.astype(self.dtype), requests[0].kind)
        if self.head.classes is not None:
            return {requests[0]: outputs}
        return dict(zip(requests, outputs.T, strict=True))


def _are_probabilities(outputs: Array) -> bool:
    adds_up = outputs.shape[1] == 1 or np.allclose(outputs.sum(axis=1), 1, atol=0.02)
    return bool(adds_up and outputs.min() >= 0 and outputs.max() <= 1)
