"""The layer to use in each model, with the score of choosing it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._core._types import Array
from ..._inputs._layers import Layers
from ..._results._plots import Curve
from ..._results._report import ChanceByRow
from ..._results._tables import Columns, Table, columns_of
from ..._study._study import Study
from ..._study.inference._choice import choose
from ..._study.inference._corrections import Standard
from ..._study.inference._effects import is_above, ties_with_best
from ..._study.inference._evidence import Evidence
from ..._study.inference._verdicts import Claim, Verdict, judge_choices
from ..._study.metrics._metric import mean_of_defined
from ...exceptions import Caution

FLAGS = ("readable", "above_twins", "learned", "undecided")

ABOUT_SELECTED = (
    "The selected score is that of choosing a layer and probing it, on rows that had "
    "no say in the choice. The highest score of a table is too high."
)


@dataclass(frozen=True, repr=False, eq=False)
class SelectedLayers(ChanceByRow):
    """The layer to use for each target and model, as ``ProbeReport.selected``.

    Attributes
    ----------
    table : dict of str to ndarray of shape (n_targets * n_models,)
        A row for each ``target`` and ``model``, whose name is empty if there is one.

        - ``layer``: the one that scores highest, and ``metric``.
        - ``score``: that of choosing a layer and probing it, on rows that had no say in
          the choice. ``score_low`` and ``score_high`` bound the chosen layer's score on
          fresh rows. ``cautious_score`` and ``chance`` are as in `ProbeReport`.
        - ``untrained``: the mean of the same score over the twins, each of which
          chooses its own layer.
        - ``inputs``: the score of the inputs.
        - ``gain``: the score less the strongest of those and the other baselines, from
          ``gain_low`` to ``gain_high``.
        - ``readable``, ``above_twins``, ``learned`` and ``undecided``: as in
          `ProbeReport`, for this score.
        - ``best``: no other model is clearly better. It is printed only if readable.
    confidence : float
        The level of the intervals and verdicts.
    design : str
        What was assumed about the rows, and the folds that follow from it.
    cautions : tuple of Caution
        The warnings that the study raised.

    References
    ----------
    Tsamardinos, Greasidou and Borboudakis (2018). Bootstrapping the out-of-sample
    predictions for efficient and accurate cross-validation. Machine Learning 107.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skrep import probe_layers
    >>> X, y = load_iris(return_X_y=True)
    >>> report = probe_layers({"sepal": X[:, :2], "petal": X[:, 2:]}, y, random_state=0)
    >>> report.selected.table["layer"].tolist()
    ['petal']
    """

    table: dict[str, Array]
    confidence: float
    design: str
    cautions: tuple[Caution, ...]

    _value = "score"

    @property
    def _has_models(self) -> bool:
        return bool((self.table["model"] != "").any())

    def _headers(self, table: Columns) -> dict[str, str]:
        has_targets = len(set(self.table["target"].tolist())) > 1
        names = ["target"] * has_targets + ["model"] * self._has_models
        names += ["layer", "score", "cautious_score", "chance", "untrained", "gain"]
        names += ["readable", "undecided"]
        if not np.isnan(self.table["untrained"]).all():
            names += ["above_twins", "learned"]
        names += ["best"] * self._has_models
        headers = {name: name.replace("_", " ") for name in names}
        return headers | {"cautious_score": "cautious"}

    def _tables(self) -> list[Table]:
        table = self.table | {"best": self.table["best"] & self.table["readable"]}
        return [Table.of("Selected", table, self._headers(table))]

    def _notes(self) -> list[str]:
        return [*self._design_note(), *self._how_to_read()]

    def _how_to_read(self) -> list[str]:
        notes = [ABOUT_SELECTED]
        if self._has_models:
            notes.append(
                "Among the selected, best marks the readable models that none beats."
            )
        return notes

    def _curves(self) -> list[Curve]:
        curves = super()._curves()
        if not self._has_models:
            return curves
        named = []
        for curve in curves:
            pairs = zip(curve.table["model"], curve.table["layer"], strict=True)
            names = np.array([f"{model}: {layer}" for model, layer in pairs])
            named.append(curve._replace(table={**curve.table, "layer": names}))
        return named


def select_layers(
    study: Study,
    layers: Layers,
    targets: Sequence[str],
    judged: Mapping[tuple[str, str], tuple[Claim, Verdict]],
    *,
    has_twins: bool,
) -> dict[str, Array]:
    """Return the table of `SelectedLayers`, given each layer's and target's verdict."""
    rows: dict[tuple[str, str], dict[str, Any]] = {
        (target, model): {"target": target, "model": model}
        for target in targets
        for model in layers.by_model
    }
    cells = [
        (task.name, model) for task in study.plan.tasks for model in layers.by_model
    ]
    chosen, claims = [], []
    for target, model in cells:
        names = layers.by_model[model]
        place, claim = _claim_of_choosing([judged[name, target] for name in names])
        chosen.append(names[place])
        claims.append(claim)

    of_layers = [
        judged[name, cell[0]] for name, cell in zip(chosen, cells, strict=True)
    ]
    verdicts = [verdict for _, verdict in of_layers]
    if len(layers) > len(layers.by_model):
        verdicts = judge_choices(study, claims, verdicts, has_twins=has_twins)
    n_models = len(layers.by_model)
    are_best = []
    for start in range(0, len(claims), n_models):
        rivals = slice(start, start + n_models)
        highest = [claim.evidence for claim, _ in of_layers[rivals]]
        are_best += _best_models(claims[rivals], highest, study.standard.confidence)

    for cell, name, claim, verdict, is_best in zip(
        cells, chosen, claims, verdicts, are_best, strict=True
    ):
        flags = verdict.decision.columns()
        rows[cell] |= {
            "layer": layers.columns_for(name)["layer"],
            "metric": claim.task.metric.name,
            **verdict.score.columns("score"),
            "chance": claim.task.chance,
            "untrained": mean_of_defined(twin.score for twin in claim.twins),
            **verdict.gain.columns("gain"),
            **{flag: flags[flag] for flag in FLAGS},
            "best": is_best and not verdict.decision.is_undecided,
        }
    return columns_of(list(rows.values()))


def _claim_of_choosing(by_layer: Sequence[tuple[Claim, Verdict]]) -> tuple[int, Claim]:
    """Return the place of one model's best layer, and the claim of having chosen it."""
    claims = [claim for claim, _ in by_layer]
    are_readable = [verdict.decision.claims("readable") for _, verdict in by_layer]
    place, evidence = choose([claim.evidence for claim in claims], are_readable)
    by_twin = zip(*(claim.twins for claim in claims), strict=True)
    return place, claims[place]._replace(
        evidence=evidence,
        interval=evidence.interval,
        twins=[choose(of_twin).evidence for of_twin in by_twin],
    )


def _best_models(
    claims: Sequence[Claim], of_layers: Sequence[Evidence], confidence: float
) -> list[bool]:
    """Tell which models no other beats, given the scores of their chosen layers.

    A highest score errs on the high side, and a selected one on the low side, both most
    for a model of many layers. So a model is left out only if it is beaten by both.
    """
    if len(claims) == 1:
        return [True]
    selected = [claim.evidence for claim in claims]
    chance = claims[0].task.chance
    # Where no model has anything, falling below chance is mere luck.
    if not any(is_above(score, chance, Standard(confidence)) for score in selected):
        chance = -np.inf
    by_selected, by_highest = (
        ties_with_best([[score] for score in scores], confidence, chance=chance)
        for scores in (selected, of_layers)
    )
    return np.logical_or(by_selected, by_highest).tolist()
