"""A look-up table: the training rows' majority or mean for each value of a key."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from .._inputs._targets import Target
from .._math._types import Array
from ._design import Design, Task
from ._evidence import Evidence
from ._predictions import Outputs, Predictions, Request


class LookupTable:
    """A model of one target that sees only a key, such as the word in each row.

    A key that training has not shown gets the majority or mean of all training rows.
    """

    def __init__(self, keys: Array, target: Target, train: Array) -> None:
        values = target.values[train]
        n_keys = int(keys.max()) + 1
        self.key_counts = np.bincount(keys[train], minlength=n_keys)
        self.has_classes = target.classes is not None
        if self.has_classes:
            shape = (n_keys, target.n_classes)
            cells = (np.ones(len(train)), (keys[train], values))
            self.class_counts = sparse.csr_array(cells, shape=shape)
            totals = np.bincount(values, minlength=target.n_classes) + 1
            self.prior = totals / totals.sum()
        else:
            gaps = np.bincount(keys[train], values - values.mean(), n_keys)
            self.means = values.mean() + gaps / np.maximum(self.key_counts, 1)

    def predict(self, block: Array, requests: Sequence[Request]) -> Outputs:
        """Return the outputs for a column of keys."""
        keys = block[:, 0]
        if not self.has_classes:
            return dict.fromkeys(requests, self.means[keys])
        # One more row, shared out by the prior, breaks ties and leaves no class at 0.
        counts = self.class_counts[keys].toarray() + self.prior
        probabilities = counts / (self.key_counts[keys, None] + 1)
        return {
            request: probabilities.argmax(axis=1)
            if request.kind == "predictions"
            else probabilities
            for request in requests
        }


def score_lookup(design: Design, task: Task, keys: Array) -> Evidence:
    """Cross-validate a look-up table for one task, given a code for each row."""
    alone = design.with_tasks([task]).without_controls()
    predictions = Predictions(
        alone, ("predictions", "probabilities"), "a look-up table"
    )
    for fold, (train, _) in enumerate(task.splits):
        predictions.add({fold: LookupTable(keys, task.target, train)}, keys[:, None])
    return predictions.evidence(task)
