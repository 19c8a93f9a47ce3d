"""Turn the arguments of a probing study into a `Prober`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier

from ..._core._sequences import Sequences
from ..._core._types import Array, Rows, Seed
from ..._inputs._doubts import doubts_about
from ..._inputs._labels import check_labels, is_categorical
from ..._inputs._layers import (
    Layers,
    Models,
    has_named_layers,
    has_several_models,
    name_layers,
    read_twins,
)
from ..._inputs._options import check_rng
from ..._inputs._sequences import layers_of_sequences, twins_of_sequences
from ..._inputs._targets import Target, check_targets, named_columns, option_by_target
from ..._study._study import Study
from ..._study._sweep import Source
from ..._study.design._discovery import designs_of_probes
from ..._study.design._plan import unscored
from ..._study.inference._corrections import Standard
from ..._study.metrics._class_metrics import RecallAtFPR
from ..._study.metrics._metric import Metric
from ..._study.metrics._scoring import find_metric, metric_for
from ...exceptions import Caution
from .._control_task import ControlTaskProbe
from .._fitter import check_probe
from ..ridge._ridge import USE_A_CLASSIFIER
from ..sequences._sequence_probe import SequenceProbe, takes_sequences
from ._given import glance_at_given
from ._prober import Prober


class Questions(NamedTuple):
    """What a study asks of each layer: its targets, and how they are scored."""

    names: list[str]  # of all of them
    targets: list[Target]  # those that vary
    metrics: list[Metric]
    with_default_metric: set[str]
    cautions: list[Caution]

    @property
    def n_rows(self) -> int:
        """The number of rows that every layer must have."""
        return len(self.targets[0].values)


def read_targets(
    y: Any, *, probe: Any, scoring: Any, task: Any, missing: str
) -> Questions:
    """Decide what each target is and how it is scored."""
    if probe is not None and isinstance(check_probe(probe), ControlTaskProbe):
        raise TypeError("Pass the inner probe: the controls are run for you.")
    columns = named_columns(y)
    names = list(columns)
    targets = check_targets(
        y, task=task, missing=missing, must_vary=len(names) == 1, allows_columns=True
    )
    scorings = option_by_target(scoring, names, "scoring")
    kinds = option_by_target(task, names, "task")
    questions = Questions(names, [], [], set(), [])
    for target in targets:
        if not target.varies:
            reason = f"Target {target.name!r} has the same value in every row, or none."
            questions.cautions.append(unscored(reason))
            continue
        target_scoring = scorings[target.name]
        is_stated = kinds[target.name] is not None or is_categorical(
            columns[target.name]
        )
        if not is_stated and _expects_classes(probe, target_scoring):
            target = _whole_numbers_as_classes(target)
        if probe is not None:
            check_probe_suits(target, probe)
        is_implied = probe is not None or target_scoring is not None
        doubts = list(
            doubts_about(
                target, columns[target.name], kinds[target.name], is_implied=is_implied
            )
        )
        questions.cautions.extend(doubts)
        # Advice on another metric would mislead, if the target is not of this kind.
        if target_scoring is None and all(
            c.code != "counts_as_classes" for c in doubts
        ):
            questions.with_default_metric.add(target.name)
        is_stated |= probe is not None
        questions.targets.append(target)
        metric = metric_for(target, target_scoring, is_stated=is_stated)
        _check_same_positive_class(probe, metric)
        questions.metrics.append(metric)
    if not questions.targets:
        raise ValueError(
            "Each target has the same value in every row; expected variety."
        )
    return questions


def read_layers(
    layers: Any, random_layers: Any, probe: Any, questions: Questions
) -> tuple[Layers, Any]:
    """Name a study's layers. For a probe of sequences, lists of arrays are those."""
    if not takes_sequences(probe):
        return name_layers(layers), random_layers
    n_rows = questions.n_rows
    if random_layers is not None:
        random_layers = twins_of_sequences(random_layers, n_rows)
    return layers_of_sequences(layers, n_rows), random_layers


def read_models(
    layers: Any, random_layers: Any, probe: Any, questions: Questions
) -> tuple[Layers, Any]:
    """Do what `read_layers` does, for one model or for a dict of several.

    Among several, a bare array is a model of one layer.
    """
    if not has_several_models(layers):
        return read_layers(layers, random_layers, probe, questions)
    by_model = {
        model: of_model if has_named_layers(of_model) else {model: of_model}
        for model, of_model in _by_model(layers).items()
    }
    models = Models(
        {
            model: read_layers(of_model, None, probe, questions)[0]
            for model, of_model in by_model.items()
        }
    )

    def twins_in(nested: Any) -> Iterator[Models]:
        """Yield the twins of a mapping from each model to one twin or to several."""
        given = _by_model(nested) if has_named_layers(nested) else {}
        if missing := [model for model in by_model if model not in given]:
            raise ValueError(
                f"random_layers lacks twins of the models {missing}. Nest them as "
                "{model: [twin, ...]}. Features that have no twins go in baselines=."
            )
        each = []
        for model, of_model in models.models.items():
            _, twins = read_layers(by_model[model], given[model], probe, questions)
            each.append(read_twins(twins, list(of_model)))
        while any(found := [next(twins, None) for twins in each]):
            if not all(found):
                raise ValueError("random_layers needs as many twins for every model.")
            yield Models(dict(zip(by_model, filter(None, found), strict=True)))

    if random_layers is None:
        return models, None
    listed = [random_layers] if has_named_layers(random_layers) else random_layers
    return models, chain.from_iterable(map(twins_in, listed))


def _by_model(nested: Any) -> dict[str, Any]:
    by_model = {str(model): nested[model] for model in nested.keys()}  # noqa: SIM118
    if len(by_model) < len(nested) or "" in by_model:
        raise ValueError("The models need names that differ as text, and none empty.")
    return by_model


def length_baseline(layers: Layers, probe: Any) -> dict[Source, Array]:
    """Return the sequences' lengths, which pooled noise gives away, as a baseline."""
    first = layers[next(iter(layers))] if takes_sequences(probe) else None
    if not isinstance(first, Sequences) or not np.ptp(first.lengths):
        return {}
    return {Source("baseline", "length"): np.log(first.lengths)[:, None]}


def study_of_layers(
    layers: Layers | Sequence[Rows],
    questions: Questions,
    standard: Standard,
    random_state: Seed,
    *,
    groups: Any,
    order: Any,
    types: ArrayLike | None = None,
    given: ArrayLike | None = None,
    domains: Array | None = None,
    may_cross: bool = True,
) -> Study:
    """Find how the rows of a probing study depend on each other."""
    rng = check_rng(random_state)
    n_rows = questions.n_rows
    designs = designs_of_probes(
        layers,
        questions.targets,
        groups,
        order,
        types=None if types is None else check_labels(types, "types", n_rows)[1],
        given=glance_at_given(given, n_rows),
        domains=domains,
        may_cross=may_cross,
    )
    return Study.of(designs, standard, rng)


def plan_probes(
    study: Study,
    questions: Questions,
    *,
    probe: Any,
    cv: Any,
    n_layers: int = 1,
    types: ArrayLike | None = None,
    n_controls: int = 0,
) -> Prober:
    """Draw a study's folds and controls. Its cautions are kept, and not yet issued."""
    study = study.planned(
        questions.targets,
        questions.metrics,
        cv=cv,
        types=types,
        n_controls=n_controls,
        may_skip=True,
    )
    plan = replace(study.plan, cautions=(*questions.cautions, *study.plan.cautions))
    return Prober(study.with_plan(plan).with_claims(n_layers * len(plan.tasks)), probe)


def _check_same_positive_class(probe: Any, metric: Metric) -> None:
    """Refuse a monitor that looks for one class, and is scored on finding the other."""
    if not (isinstance(probe, SequenceProbe) and isinstance(metric, RecallAtFPR)):
        return
    label = 1 if probe.pos_label is None else probe.pos_label
    if probe.pooling == "max" and label != metric.pos_label:
        raise ValueError(
            f"The probe looks for the class {label!r}, but recall_at_fpr scores "
            f"{metric.pos_label!r}. Give both the same pos_label."
        )


def _expects_classes(probe: Any, scoring: Any) -> bool:
    if probe is not None:
        return is_classifier(probe)
    metric = None if scoring is None else find_metric(scoring)
    return metric is not None and metric.for_classes and metric.is_of_known_kind


def _whole_numbers_as_classes(target: Target) -> Target:
    is_plain_quantity = target.classes is None and target.values.ndim == 1
    if not is_plain_quantity or (target.values % 1).any():
        return target
    classes, codes = np.unique(target.values.astype(np.int64), return_inverse=True)
    return replace(target, values=codes.astype(np.int32), classes=classes)


def check_probe_suits(target: Target, probe: Any) -> None:
    """Refuse a regressor for classes, and a classifier for a quantity."""
    if target.n_classes and not is_classifier(probe):
        raise ValueError(
            f"Target {target.name!r} holds classes, but the probe is a regressor. "
            f"{USE_A_CLASSIFIER} For a quantity, pass floats or task='regression'."
        )
    if not target.n_classes and is_classifier(probe):
        raise ValueError(
            f"Target {target.name!r} is a quantity, but the probe is a classifier. Use "
            "a regressor such as RidgeProbe."
        )
