"""The arrays that `probe_layers` scores: layers, twins and the shared baselines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from ..._core._relu_network import stand_in_layers
from ..._core._rows import some_columns
from ..._core._sequences import Sequences
from ..._core._statistics import LayerStatistics
from ..._core._types import Array, Rows
from ..._inputs._arrays import RowOrder, holds_sequences
from ..._inputs._labels import check_labels, holds_labels
from ..._inputs._layers import Layers, name_layers
from ..._inputs._sequences import check_sequences
from ..._inputs._targets import Target
from ..._study._predictions import Outputs, Predictions, Request
from ..._study._sweep import Source, network_then_twins
from ..._study.design._plan import Plan
from ..._study.design._task import Task
from ..._study.inference._evidence import Evidence
from ..sequences._sequence_probe import takes_sequences
from ._given import read_given
from ._given_functions import FunctionsOfGiven, functions_of
from ._prober import LayerScores, Prober
from ._twin_scales import TwinScales
from ._words import Words, read_words


class Keys(NamedTuple):
    """A code for each row, by which a look-up table predicts the target."""

    codes: Array


class ProbeSources:
    """Checks a study's arrays, and yields them one at a time for the sweep."""

    def __init__(
        self,
        prober: Prober,
        row_order: RowOrder,
        *,
        inputs: ArrayLike | None,
        given: ArrayLike | None,
        baselines: Mapping[Any, ArrayLike] | None,
        implied: Mapping[Source, Array],
    ) -> None:
        self.prober = prober
        self.without_controls = prober.without_controls()
        self.row_order = row_order
        self._widths: dict[str, int] = {}
        if isinstance(inputs, Mapping):
            raise TypeError(
                "inputs must be one array of numbers, or a list of texts or chats. For "
                "a language model, pass the texts and not their token ids."
            )
        if not isinstance(baselines, Mapping | None):
            raise TypeError(
                f"baselines must map names to arrays, got {type(baselines).__name__}."
            )
        self._scales = TwinScales(prober.probe)
        self.given = None
        arrays: dict[Source, Any] = {} if inputs is None else {Source("inputs"): inputs}
        arrays |= implied
        for name, data in (
            name_layers(baselines, "baselines") if baselines else {}
        ).items():
            arrays[Source("baseline", name)] = data
        try:
            if given is not None:
                row_order.check(given, "given")
                self.given = read_given(given, prober.plan.n_rows, keeps=prober.keeps)
            # The baselines that enter the gain of every layer.
            self.shared: dict[Source, Any] = {
                source: self._check(data, source) for source, data in arrays.items()
            }
        except ValueError as error:
            if any(task.target.is_known is not None for task in prober.plan.tasks):
                error.add_note(
                    "missing='drop' concerns only y. In rows that lack every target, "
                    "fill other arrays with any value: those rows are never used."
                )
            raise
        self._functions = FunctionsOfGiven()
        if self.given is not None:
            self.shared[Source("given")] = self.given.plain
            targets = [task.target for task in prober.plan.tasks]
            self._functions = functions_of(self.given, targets, prober.plan.design)
        if self.given is not None and self.given.expansion.curves is not None:
            # Splines cost a little where no relation is curved, so a layer must beat
            # the given columns both with them and without.
            self.shared[Source("given", "splines")] = self.given.expanded

    def each(
        self, layers: Layers, random_layers: Any, stand_in_seeds: Sequence[int]
    ) -> Iterator[tuple[Source, Rows | Keys]]:
        """Yield the layers, the twins or their stand-ins, and the other baselines."""
        yield from network_then_twins(layers, random_layers, self._read_layer)
        for number, seed in enumerate(stand_in_seeds, 1):
            inputs = self.shared[Source("inputs")]
            made = chain.from_iterable(
                stand_in_layers(inputs, [self._widths[name] for name in names], seed)
                for names in layers.by_model.values()
            )
            for name, layer in zip(layers, made, strict=True):
                source = Source("twin", name, number)
                yield (
                    source,
                    self._with_given(self._scales.matched(layer, source), source),
                )
        yield from self.shared.items()
        if (types := self.prober.plan.types) is not None:
            yield Source("types"), Keys(types[1])

    @property
    def has_numeric_inputs(self) -> bool:
        """Whether a random network could be run on the inputs."""
        inputs = self.shared.get(Source("inputs"))
        return not isinstance(inputs, Keys | Words | Sequences | None)

    def scorer(self, prober: Prober, keep: bool) -> "SourceScorer":
        """Return the function that scores one source. It holds no arrays."""
        n_given = 0 if self.given is None else self.given.expansion.width
        without_controls = prober.without_controls()
        return SourceScorer(prober, without_controls, n_given, self._functions, keep)

    def taking_given(self, probe: Any, name: str) -> Any:
        """Return a layer's fitted probe, made to take the plain given columns."""
        if self.given is None:
            return probe
        return self.given.expansion.before(probe, self._widths[name])

    def _prober_for(self, source: Source) -> Prober:
        return self.prober if source.kind == "layer" else self.without_controls

    def _check(self, data: Any, source: Source) -> Any:
        """Return rows, or for a baseline of texts or labels its `Words` or `Keys`."""
        self.row_order.check(data, source.label)
        n_rows = self.prober.plan.n_rows
        if source.kind in ("baseline", "inputs"):
            if words := read_words(data, source.label, n_rows, may_be_labels=True):
                return words
            if takes_sequences(self.prober.probe) and holds_sequences(data):
                data = check_sequences(data, source.label, n_rows)
            elif holds_labels(data):
                return Keys(check_labels(data, source.label, n_rows)[1])
        return self._prober_for(source).check_layer(data, source.label)

    def _read_layer(self, data: Any, source: Source) -> Rows:
        layer: Rows = self._check(data, source)
        if source.kind == "layer":
            self._widths[source.name] = layer.shape[1]
        return self._with_given(self._scales.matched(layer, source), source)

    def _with_given(self, layer: Rows, source: Source) -> Rows:
        if self.given is None:
            return layer
        return self._prober_for(source).join(layer, self.given.expanded, source.label)


@dataclass(frozen=True)
class SourceScorer:
    """Scores one source. Only the network's own layers get controls and are tested."""

    prober: Prober
    without_controls: Prober
    n_given: int  # the last columns of a layer
    functions: FunctionsOfGiven
    keep: bool

    def __call__(self, rows: Rows | Keys, source: Source) -> LayerScores:
        plan = self.prober.plan
        if isinstance(rows, Keys):
            return LayerScores(
                {t.name: score_lookup(plan, t, rows.codes) for t in plan.tasks}
            )
        if isinstance(rows, Words):
            return self.prober.for_words(rows).score(LayerStatistics(rows.row_numbers))
        layer = LayerStatistics(rows)
        n_given = self.n_given
        if source.kind == "twin":
            return self.without_controls.score(
                layer, count_classes=self.keep, n_given=n_given
            )
        if source.kind != "layer":
            return self.without_controls.score(layer)
        scores = self.prober.score(
            layer, count_classes=self.keep, keep_probes=self.keep, n_given=n_given
        )
        layer = layer.of_means()
        given = None
        if n_given:
            given = self.functions.joined_to(
                some_columns(layer.X, slice(-n_given, None))
            )
            layer = layer.of_columns(slice(-n_given))
        self.prober.test(layer, scores, given)
        return scores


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
            mean = values.mean(axis=0)
            sums = np.zeros((n_keys, *values.shape[1:]))
            np.add.at(sums, keys[train], values - mean)
            self.means = mean + (sums.T / np.maximum(self.key_counts, 1)).T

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


def score_lookup(plan: Plan, task: Task, keys: Array) -> Evidence:
    """Cross-validate a look-up table for one task, given a code for each row."""
    alone = plan.with_tasks([task]).without_controls()
    predictions = Predictions(
        alone, ("predictions", "probabilities"), "a look-up table"
    )
    for fold, (train, _) in enumerate(task.splits):
        predictions.add({fold: LookupTable(keys, task.target, train)}, keys[:, None])
    return predictions.evidence(task)
