"""The rest of a network, whatever form it comes in, as something to score."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.metrics import accuracy_score, r2_score

from .._inputs._labels import as_array
from .._inputs._targets import check_targets
from .._inputs._torch import as_input, evaluating, is_module
from .._math._rows import row_blocks, work_dtype
from .._math._types import Array


class Head:
    """An estimator, a torch module or a function, with the y that it predicts."""

    def __init__(self, head: Any, X: Any, y: Any) -> None:
        self.function = getattr(head, "predict", head)
        if not callable(self.function):
            raise TypeError(
                f"head must be a fitted estimator or a function, got {head!r}."
            )
        owner, task = getattr(head, "__self__", head), None  # as of model.predict_proba
        if hasattr(owner, "__sklearn_tags__") and is_classifier(owner):
            task = "classification"
        elif hasattr(owner, "__sklearn_tags__") and is_regressor(owner):
            task = "regression"
        self.n_rows, *self.shape = np.shape(X)
        self.frame = X if hasattr(X, "columns") else None
        self.targets = check_targets(y, self.n_rows, task=task)
        if len(self.targets) > 1 and any(target.n_classes for target in self.targets):
            raise ValueError("y must be one column of classes, or columns of floats.")
        self.threshold: float | None = None
        self.classes = getattr(owner, "classes_", self.targets[0].classes)

    def _outputs(self, rows: Any) -> Array:
        """Call the head on flat rows, given back the form that X had."""
        rows = rows.reshape(len(rows), *self.shape)
        if is_module(self.function):
            with evaluating(self.function):
                return as_array(self.function(as_input(rows, self.function)))
        if self.frame is not None:
            rows = type(self.frame)(rows, columns=self.frame.columns)
        return as_array(self.function(rows))

    def _labels(self, outputs: Array, classes: Array) -> Array:
        if (width := outputs.shape[1]) == len(classes):
            return classes[outputs.argmax(axis=1)]
        if (
            width > 1
            and classes.dtype.kind in "iu"
            and 0 <= classes[0] <= classes[-1] < width
        ):
            return outputs.argmax(axis=1)  # y lacks some of the classes 0, 1, ...
        is_score = outputs.dtype.kind == "f" and (outputs % 1).any()
        if width == 1 and len(classes) == 2 and is_score:
            # The first rows, which are unchanged, tell a probability from a logit.
            if self.threshold is None:
                self.threshold = 0.5 * (0 <= outputs.min() <= outputs.max() <= 1)
            return classes[(outputs[:, 0] > self.threshold).astype(int)]
        if width > 1 or is_score:
            raise ValueError(
                f"y has {len(classes)} classes, so head must return labels or a score "
                f"for each class; got {width} columns of {outputs.dtype}. For a "
                "quantity, pass floats."
            )
        return outputs

    def score(self, X: Array, rows: Array, change: Callable[[Array], Array]) -> float:
        """Return R² or accuracy on some rows of X, after `change`."""
        blocks = (change(X[block]) for block in row_blocks(len(X), X.shape[1], rows))
        parts = [self._outputs(block.astype(work_dtype(X))) for block in blocks]
        outputs = np.concatenate(parts).reshape(len(rows), -1)
        truth = np.column_stack([t.labels(t.values[rows]) for t in self.targets])
        if self.classes is not None:
            return float(accuracy_score(truth, self._labels(outputs, self.classes)))
        if outputs.shape != truth.shape:
            raise ValueError(
                f"y holds {truth.shape[1]} columns of floats, and head returns "
                f"{outputs.shape[1]}. For classes, pass y as integers."
            )
        return float(r2_score(truth, outputs))
