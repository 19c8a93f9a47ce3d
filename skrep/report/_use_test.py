"""The part of `audit_model` that asks where the model uses each target."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from .._core._types import Array
from .._core._wording import listing
from .._inputs._targets import Target
from .._inputs._torch import is_module
from .._results._tables import split_by
from ..causal import InterventionReport, intervention_test
from ..causal._passes import unedited_predictions
from ..exceptions import Caution
from ..networks._sklearn import mlp_in_torch
from ..networks.sites._positions import is_all
from ..probing.studies._questions import read_targets
from ._audit import Audit
from ._findings import about_use
from ._methods import describe_interventions
from ._subject import Subject


class UseTest:
    """Swaps of classes and erasures of quantities, and what they do to predictions."""

    def __init__(
        self,
        model: Any,
        subject: Subject,
        output: Callable[..., Any],
        reading: Mapping[str, Any],
        options: Mapping[str, Any],
        seed: int,
    ) -> None:
        if not callable(output):
            raise TypeError(
                f"output must be a function of the model's output, got {output!r}."
            )
        if subject.has_words:
            raise ValueError(
                "output= needs a row for each input, but here the rows are words. To "
                "edit one word in each sentence, use intervention_test with positions=."
            )
        if reading["split"] is not None:
            raise ValueError(
                "output= tests whole layers, so it cannot be combined with split. To "
                "test heads, use patching_test."
            )
        self.model = model
        self.layers = reading["layers"]
        self.inputs = subject.inputs
        if not is_module(model):
            self.model, self.inputs = mlp_in_torch(model, subject.inputs)
        self.output = output
        positions = reading["positions"]
        if is_all(positions) and reading["pooling"] in ("first", "last"):
            positions = reading["pooling"]
        self.options = {
            "positions": positions,
            "tokenizer": reading["tokenizer"] if is_module(model) else None,
            "template_options": reading["template_options"],
            "random_state": seed,
            **_pick(options, "cv", "groups", "order", "given", "confidence"),
        }
        questions = read_targets(
            subject.y,
            probe=options.get("probe"),
            scoring=options.get("scoring"),
            task=options.get("task"),
            missing=options.get("missing", "raise"),
        )
        self.concepts = questions.targets

    def add_to(self, audit: Audit, advance: Callable[[], Any]) -> Audit:
        """Return an audit with where each target is used, or why that is not tested."""
        # The audit's names hold the position too, if there are several.
        layers = self.layers if "row" in audit.probes.table else audit.cka.rows
        predictions, n_columns = unedited_predictions(
            self.model, self.inputs, self.output, layers
        )
        uses = {}
        cautions = list(audit.cautions)
        for target in self.concepts:
            if obstacle := _obstacle(target, predictions):
                cautions.append(obstacle)
            else:
                uses[target.name] = intervention_test(
                    self.model,
                    self.inputs,
                    {target.name: target.as_given},
                    output=self.output,
                    y=predictions,
                    layers=layers,
                    method="swap" if target.n_classes else "erase",
                    task=target.task,
                    **self.options,
                )
                cautions += uses[target.name].cautions
                cautions += _lost_in_the_mean(target.name, audit, uses[target.name])
            advance()

        findings = [about_use(name, report) for name, report in uses.items()]
        if uses and n_columns > 1:
            findings.append(
                f"In the tests of use, the {n_columns:,} columns of output are read as "
                "scores of classes, and the largest is the model's prediction."
            )
        methods = audit.methods
        if uses:
            methods += f" {describe_interventions(uses)}"
        return replace(
            audit,
            findings=[*audit.findings, *findings],
            cautions=list(dict.fromkeys(cautions)),
            uses=uses,
            methods=methods,
        )


def _pick(options: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _lost_in_the_mean(
    name: str, audit: Audit, use: InterventionReport
) -> list[Caution]:
    """Return a caution if the edits miss a target that the audit's probes can read."""
    is_readable = split_by(audit.probes.table, "target")[name]["readable"]
    is_lost = is_readable & ~use.table["readable"] & ~use.table["used"]
    is_pooled_alike = audit.settings.get("pooling", "mean") in ("mean", "first", "last")
    if is_pooled_alike or not is_lost.any():
        return []
    return [
        Caution(
            "lost_in_the_mean",
            f"In {listing(use.table['layer'][is_lost].tolist())}, {name} cannot be "
            "read clearly from the mean over positions, to which the edits are fitted. "
            "Finding no use there says little. For single positions, use "
            "intervention_test.",
        )
    ]


def _obstacle(target: Target, predictions: Array) -> Caution | None:
    """Return the caution that says why a target's use cannot be tested, if any."""
    if target.is_known is not None:
        return _untested(f" for {target.name}, which some rows lack")
    if target.values.ndim > 1:
        return _untested(f" for {target.name}, which is an angle or several columns")
    if (predictions == predictions[0]).all():
        return _untested(", since output is the same for all rows")
    return None


def _untested(reason: str) -> Caution:
    return Caution("use_not_tested", f"Use was not tested{reason}.")
