"""The result of `probe_layers`."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ..._core._types import Array
from ..._inputs._layers import layer_name
from ..._inputs._options import check_option
from ..._results._lines import plot_lines
from ..._results._plots import MAX_PANELS, Curve, Drawing, Scale, plot_map
from ..._results._report import ByLayer, ChanceByRow
from ..._results._style import literal, panels
from ..._results._tables import (
    Columns,
    Table,
    columns_of,
    has_odd_units,
    has_values,
    number,
    split_by,
)
from ..._study.inference._evidence import Evidence
from ..._study.metrics._outputs import METHODS
from ..._study.metrics._scoring import metric_title
from ...exceptions import Caution
from ._differences import (
    ScoreDifferences,
    cautions_about_differences,
    compare_readings,
    difference_row,
)
from ._second_opinion import SecondOpinion
from ._selected import SelectedLayers

UNSUPPORTED = "*"

# How a verdict is printed if the layer is not readable, and what is added if it is.
PLAIN_WORDS = {
    "at chance": "at chance",
    "reversed": "reversed",
    "undecided": "undecided",
    "undefined": "not scored",
}
BESIDE_BASELINES = {
    "within baselines": ", no clear gain",
    "undecided": ", gain undecided",
}
# A score is printed as faint if it goes less than this share of the way from chance to
# a perfect score. That only chooses a word, and changes no column.
FAINT_SHARE = 0.1


def full_names(table: Columns) -> Array:
    """Return the name of each row's layer, with that of its model if it has one."""
    if not any(table.get("model", ())):
        return table["layer"]
    pairs = zip(table["model"].tolist(), table["layer"].tolist(), strict=True)
    return np.array([layer_name(pair) for pair in pairs])


def _by_depth(table: Columns) -> dict[str, Array]:
    """Return one target's rows as a line for each model, from depth 0 to depth 1."""
    sizes = [len(rows["layer"]) for rows in split_by(table, "model").values()]
    depths = np.concatenate([np.linspace(1, 0, size)[::-1] for size in sizes])
    lines = {**table, "layer": table["model"], "relative depth": depths}
    lines["untrained"] = lines.pop("random_score")
    return lines


@dataclass(frozen=True, repr=False, eq=False)
class ClassReport(ChanceByRow):
    """How well each class is predicted, over the held-out rows of all folds.

    Attributes
    ----------
    table : dict of str to ndarray of shape (n_layers * n_classes_of_all_targets,)
        A row for each layer, class target and class. The columns:

        - ``layer``, ``target``, ``class``, and ``n_test``, the class's scored rows.
        - ``precision``, ``recall`` and ``f1``. Each is NaN where it would be 0 / 0.
        - ``chance``: the class's share of the rows, which is what all three are for a
          guess in proportion to the classes.
        - ``random_f1``: the mean F1 of the twins, or NaN without any.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skrep import probe_layers
    >>> report = probe_layers(*load_iris(return_X_y=True), keep=True, random_state=0)
    >>> table = report.per_class().table
    >>> table["n_test"], table["recall"] > 0.9
    (array([50, 50, 50]), array([ True,  True,  True]))
    """

    table: dict[str, Array]

    cautions = ()

    _value = "f1"

    def plot(self, ax: Any = None) -> Any:
        """Plot each class's F1 by layer, as a heat map; needs the plot extra.

        Parameters
        ----------
        ax : Axes or sequence of Axes, default=None
            One Axes for each target. None makes a new figure.

        Returns
        -------
        Axes or ndarray of Axes
            The Axes drawn on; an array if there are several.
        """
        tables = self._parts()
        if len(tables) > MAX_PANELS and np.size(ax) != len(tables):
            tables = {"": self.table}
        if ax is not None and np.size(ax) != len(tables):
            raise ValueError(
                f"ax must be {len(tables)} Axes, one a target; got {np.size(ax)}."
            )
        axes = panels(len(tables), ax, (5.6, 4.6))
        for panel, (target, table) in zip(axes, tables.items(), strict=True):
            by_layer = split_by(table, "layer")
            first = next(iter(by_layer.values()))
            values = np.transpose(
                [*(of_layer["f1"] for of_layer in by_layer.values()), first["chance"]]
            )
            classes = [str(label) for label in first["class" if target else "target"]]
            plot_map(values, None, classes, [*by_layer, "chance"], Scale("F1"), panel)
            panel.set_title(literal(target, 48))
        return axes[0] if len(axes) == 1 else axes

    def _headers(self, table: Columns) -> dict[str, str]:
        return {
            "layer": "layer",
            "class": "class",
            "n_test": "rows",
            "precision": "precision",
            "recall": "recall",
            "f1": "F1",
            "random_f1": "untrained F1",
            "chance": "chance",
        }


@dataclass(frozen=True, repr=False, eq=False)
class ProbeReport(ByLayer):
    """The scores of `probe_layers`. It prints as a table, in a notebook too.

    Attributes
    ----------
    table : dict of str to ndarray of shape (n_layers * n_targets,)
        A row for each layer and target. A missing baseline is NaN, and so is a target
        that could not be scored, whose verdict is "undefined". The columns:

        - ``layer``, ``target``, ``metric``, and ``n_test``, the rows that were scored.
          Layers that are named by pairs also have ``row`` and ``column``. With several
          models there is ``model``, and methods take a layer as (model, layer).
        - ``score``, the mean over folds, from ``score_low`` to ``score_high``.
        - ``cautious_score``: the same in the cautious reading, or NaN without one. The
          attribute ``cautious`` is that reading's whole report, or None.
        - ``chance``: the best score of a guess that does not see the layer.
        - ``input_score``, ``given_score``, and ``random_score``, the mean over twins.
        - ``gain``, the score less the strongest of those three and of `baselines`,
          from ``gain_low`` to ``gain_high``.
        - ``twin_gain``, the score less ``random_score``, from ``twin_gain_low`` to
          ``twin_gain_high``.
        - ``control`` ("shuffle", "type" or "none"), ``control_score``, and
          ``selectivity``, which is ``score - max(control_score, chance)``.
        - ``lookup_score``: what a look-up by ``types`` scores.
        - ``verdict``: "at chance" unless ``readable`` or ``score_low > chance``, or
          "reversed". Otherwise "no baseline", "above baselines" if ``learned`` or
          ``gain_low > 0``, or "within baselines". It is not corrected for the table.
          It is "undecided" if that column is true, or for a lead over a single twin.
          The printed table words it by the corrected columns.
        - ``readable``: the layer carries the target, beyond any given columns. With a
          ridge or logistic probe that is a randomisation test, whatever the metric;
          with any other, the score is above chance.
          ``pvalue`` is its p-value, corrected for the table.
        - ``reversed``: the predictions clearly go against the target.
        - ``above_twins``: readable, and better than from two or more true twins.
        - ``learned``: also above every other baseline. In each of these four columns,
          false findings are bounded as `correction` says.
        - ``best``: the layer is not below chance, and cannot be told from the target's
          best layer.
        - ``undecided``: the design cannot support a claim, and a caution says why. The
          other flags are then false, and ``pvalue`` is NaN. Or two readings differ in a
          flag. Those that hold in both then stay true.
    confidence : float
        The level of the intervals.
    n_samples : int
        The number of rows, scored or not.
    n_groups : int or None
        The number of groups, if there were any.
    n_splits : int
        The number of folds.
    n_twins : int
        The number of untrained networks behind ``random_score``.
    stand_ins : bool
        Whether those were random ReLU networks and not true twins.
    cautions : tuple of Caution
        The warnings that the study raised.
    selected : SelectedLayers or None
        For each target and model, the layer to use and the score of choosing it. It is
        None only in a report that an earlier release stored.
    baselines : dict of str to dict of str to float
        For each of the study's own ``baselines``, its score on each target.
    second_opinions : dict of str to named tuple
        For each target that its default metric hides, the ``layer`` in which another
        ``metric`` finds it, that ``score``, its ``chance``, and if it ``is_readable``.
    evidence : dict of (str, str) to object
        For each layer and target, what paired differences are computed from.
    kept : dict or None
        With ``keep=True``, what `predictions`, `per_class` and `get_probe` return.
    correction : str
        How the verdicts are corrected for the table, "fwer" or "fdr".
    design : str
        What was assumed about the rows, and the folds that follow from it.
    checksum : int
        What tells the layers from those of another network, in `compare_runs`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skrep import probe_layers
    >>> X, y = load_iris(return_X_y=True)
    >>> report = probe_layers({"sepal": X[:, :2], "petal": X[:, 2:]}, y, random_state=0)
    >>> report.table["layer"].tolist(), report.table["readable"].tolist()
    (['sepal', 'petal'], [True, True])
    """

    table: dict[str, Array]
    confidence: float
    n_samples: int
    n_groups: int | None
    n_splits: int
    n_twins: int
    stand_ins: bool
    cautions: tuple[Caution, ...]
    _: KW_ONLY
    selected: SelectedLayers | None = None
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    second_opinions: dict[str, SecondOpinion] = field(default_factory=dict)
    evidence: dict[tuple[str, str], Evidence] = field(default_factory=dict)
    kept: dict[str, Any] | None = None
    correction: str = "fwer"
    design: str = ""
    checksum: int = 0

    _value = "score"
    _beside = {  # noqa: RUF012
        "random_score": "untrained",
        "input_score": "inputs",
        "given_score": "given",
        "lookup_score": "look-up by type",
        "chance": "chance",
    }

    def compare(self, first: str, second: str) -> ScoreDifferences:
        """Find by how much one layer's scores exceed another's.

        The differences are paired over held-out rows or groups, so they are sharper
        than the two layers' own intervals.

        Parameters
        ----------
        first, second : str
            The names of the two layers; with several models, pairs (model, layer).

        Returns
        -------
        ScoreDifferences
            The first score less the second, for each target.
        """
        title = f"Layer “{first}” less layer “{second}”"

        def differences(report: ProbeReport) -> ScoreDifferences:
            rows = []
            for target, metric in report._metrics.items():
                evidence = report._evidence_of(first, target)
                other = report._evidence_of(second, target)
                rows.append(
                    difference_row(target, metric, evidence, other, self.confidence)
                )
            cautions = cautions_about_differences(report.cautions)
            return ScoreDifferences(columns_of(rows), self.confidence, title, cautions)

        return compare_readings(differences, [self])

    def per_class(self) -> ClassReport:
        """Return precision, recall and F1 for each class; needs ``keep=True``.

        Returns
        -------
        ClassReport
            A row for each layer, class target and class.
        """
        table = self._kept("per_class", "classes")
        if not table:
            raise ValueError("per_class needs a target of classes; all are quantities.")
        return ClassReport(table)

    def get_probe(self, layer: str, target: str | None = None) -> Any:
        """Return the probe of one layer and target; needs ``keep=True``.

        It is fitted to all the rows that any fold trained on. With K folds that is
        every row that has the target. With one fixed split, it is the probe that was
        scored. It takes a plain array of shape (n_samples, n_features): the flattened
        layer, followed by the columns of ``given`` if there were any. If those were
        expanded into splines, it is a Pipeline that expands them first. In a sequence,
        every token is followed by the same given columns.

        A probe that was scored by `recall_at_fpr` predicts at that rate. One of skrep's
        linear probes has its intercept moved, and a `SequenceProbe` its ``threshold_``.
        Any other comes inside a ``FixedThresholdClassifier``.

        Parameters
        ----------
        layer : str
            The name of the layer.
        target : str, default=None
            The name of the target, which may be left out if there is only one.

        Returns
        -------
        estimator
            The fitted probe.
        """
        return self._kept_for("get_probe", "probes", layer, target)

    def predictions(
        self, layer: str, target: str | None = None, *, method: str = "predict"
    ) -> Array:
        """Return each row's output while it was held out; needs ``keep=True``.

        They are those of scikit-learn's ``cross_val_predict`` on the study's folds. A
        row that several folds hold out has the output of the first of them.

        Parameters
        ----------
        layer : str
            The name of the layer.
        target : str, default=None
            The name of the target, which may be left out if there is only one.
        method : {"predict", "decision_function", "predict_proba"}, default="predict"
            The kind of output. The last two are kept if the study's metric scored them,
            as "roc_auc" does the first and "neg_log_loss" the second.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_columns)
            The outputs, in the order of the rows. An angle is from −π to π. A row that
            no fold scored is NaN, or None among labels that are not floats.
        """
        outputs = self._kept_for("predictions", "outputs", layer, target)
        if check_option(method, "method", METHODS.values()) not in outputs:
            raise ValueError(
                f"The study kept only {sorted(outputs)} for this target, since its "
                f"metric does not score {method}. Pass a scoring= that does, such as "
                "'roc_auc' for decision_function or 'neg_log_loss' for predict_proba."
            )
        return outputs[method].copy()

    def _kept_for(self, method: str, part: str, layer: Any, target: Any) -> Any:
        """Return one thing that was kept for a layer and a target."""
        by_cell = self._kept(method, part)
        if target is None and len(self._metrics) == 1:
            (target,) = self._metrics
        if (key := self._key(layer, target)) not in by_cell:
            raise ValueError(f"Target {target!r} was not scored; see the cautions.")
        return by_cell[key]

    @property
    def _layers(self) -> list[str]:
        return list(dict.fromkeys(full_names(self.table).tolist()))

    @property
    def _has_choice(self) -> bool:
        """Whether there are selected layers that say more than the table does."""
        return self.selected is not None and len(self._layers) > 1

    @property
    def _metrics(self) -> dict[str, str]:
        """The name of each target's metric."""
        targets, metrics = self.table["target"].tolist(), self.table["metric"].tolist()
        return dict(zip(targets, metrics, strict=True))

    @property
    def _scored_targets(self) -> list[str]:
        return [target for target, metric in self._metrics.items() if metric]

    def _key(self, layer: Any, target: Any) -> tuple[str, str]:
        if target is None:
            raise ValueError(f"Name the target, one of {list(self._metrics)}.")
        if "model" in self.table and isinstance(layer, tuple) and len(layer) == 2:
            layer = str(layer[0]), layer_name(layer[1])
        return (
            check_option(layer_name(layer), "layer", self._layers),
            check_option(str(target), "target", self._metrics),
        )

    def _evidence_of(self, layer: str, target: str) -> Evidence | None:
        if not self.evidence:
            raise ValueError(
                "This report was stored by a release that kept nothing to pair scores "
                "by. Run probe_layers again."
            )
        return self.evidence.get(self._key(layer, target))

    def _kept(self, method: str, part: str) -> Any:
        if self.kept is None:
            raise ValueError(
                f"{method} needs a report from probe_layers(..., keep=True)."
            )
        if part not in self.kept:
            raise ValueError(
                f"This report was stored by a release that kept nothing for {method}. "
                "Run probe_layers again."
            )
        return self.kept[part]

    def _tables(self) -> list[Table]:
        tables = super()._tables()
        if self.selected is not None and self._has_choice:
            tables += self.selected._tables()
        return tables

    def _summary(self) -> list[Table]:
        medians, highest = super()._summary()
        if self.selected is None or not self._has_choice:
            return [medians, highest]
        return [medians, self.selected._printed()[0][-1]]

    def _draw(self, ax: Any) -> Any:
        if "model" not in self.table:
            return super()._draw(ax)
        curves = [
            curve._replace(table=_by_depth(curve.table)) for curve in self._curves()
        ]
        return plot_lines(
            curves, Drawing("lines", "relative depth", has_levels=True), ax
        )

    def _worded(self, table: Columns) -> Columns:
        if "readable" not in table:  # stored by a release without corrected verdicts
            return table
        named = {**table, "layer": full_names(table)}
        rows = (
            dict(zip(named, row, strict=True))
            for row in zip(*named.values(), strict=True)
        )
        return {
            **table,
            "verdict": np.array([self._plain_verdict(row) for row in rows]),
            "best": table["best"] & table["readable"],
        }

    def _plain_verdict(self, row: dict[str, Any]) -> str:
        """Say what may be claimed about one score, by the corrected columns."""
        verdict = row["verdict"]
        if verdict == "at chance" and row["score_high"] < row["chance"]:
            return "below chance"
        if not row["readable"]:
            return PLAIN_WORDS.get(verdict, "not readable after correction")
        if row["learned"]:
            return "learned, above baselines"
        if row["score"] < row["chance"]:
            return "readable, but scored below chance"
        evidence = self.evidence[row["layer"], row["target"]]
        room = evidence.sample.highest - row["chance"]
        is_faint = row["score_low"] <= row["chance"] or (
            np.isfinite(room) and row["score"] - row["chance"] < FAINT_SHARE * room
        )
        readable = "faintly readable" if is_faint else "readable"
        if verdict == "above baselines":
            return f"{readable}, above baselines{UNSUPPORTED}"
        if row.get("above_twins"):
            return f"{readable}, above twins only"
        if row["gain_high"] < 0:
            return f"{readable}, below a baseline"
        return readable + BESIDE_BASELINES.get(verdict, "")

    def _headers(self, table: Columns) -> dict[str, str]:
        headers = {
            "model": "model",
            "layer": "layer",
            "score": "score",
            "cautious_score": "cautious",
            "random_score": "untrained",
            "gain": "gain",
            "control_score": f"{max(table['control'].tolist())} control",
            "selectivity": "selectivity",
        }
        if table is self.table:  # a summary, which counts the corrected verdicts
            return headers | {
                "readable": "readable",
                "above_twins": "above twins",
                "learned": "learned",
                "undecided": "undecided",
            }
        if len(table["layer"]) > 1:
            headers["best"] = "best"
        return headers | {"verdict": "verdict"}

    def _curves(self) -> list[Curve]:
        curves = []
        for curve in super()._curves():
            table = curve.table
            beside = {f"{table['control'][0]} control": table["control_score"]}
            for name, scores in self.baselines.items():
                level = np.full(len(table["layer"]), scores.get(curve.title, np.nan))
                if level[0] != table.get("lookup_score", [np.nan])[0]:  # drawn already
                    beside[f"“{name}”"] = level
            curves.append(curve._replace(beside={**curve.beside, **beside}))
        return curves

    def _title(self, target: str, table: Columns) -> str:
        """Return a target's heading, with the numbers that all its layers share."""
        if not table["metric"][0]:
            return target
        show = partial(number, is_odd=has_odd_units(table))
        parts = [f"chance {show(table['chance'][0])}"]
        for label, column in [("inputs", "input_score"), ("given", "given_score")]:
            if has_values(table, column):
                parts.append(f"{label} {show(table[column][0])}")
        lookup = table.get("lookup_score", [np.nan])[0]
        is_a_baseline = any(
            scores[target] == lookup for scores in self.baselines.values()
        )
        if not (np.isnan(lookup) or is_a_baseline):
            parts.append(f"look-up {show(lookup)}")
        for name, scores in self.baselines.items():
            parts.append(f"“{name}” {show(scores[target])}")
        if len(set(self._units.values())) > 1:
            parts.append(f"on {self._units[target]}")
        return f"{target} ({metric_title(table['metric'][0])}): {', '.join(parts)}"

    @property
    def _units(self) -> dict[str, str]:
        """Say for each target how many rows, and groups if any, were scored."""
        units = {}
        first = self._layers[0]
        for target in self._scored_targets:
            n_rows = self.n_samples
            n_groups = self.n_groups
            if self.evidence:
                sample = self.evidence[first, target].sample
                n_rows = sample.n_rows
                n_groups = sample.n_groups
            units[target] = f"{n_rows:,} rows"
            if n_groups is not None:
                units[target] = f"{n_groups:,} groups ({n_rows:,} rows)"
        return units

    def _method(self) -> Iterator[str]:
        units = set(self._units.values())
        over = units.pop() if len(units) == 1 else "each target's scored rows"
        if self.n_twins > 1:
            nets = "random ReLU nets" if self.stand_ins else "untrained twins"
            over += f" and {self.n_twins} {nets}"
        counts = {cell.sample.n_folds for cell in self.evidence.values()} or {
            self.n_splits
        }
        folds = "One fold" if max(counts) == 1 else f"Means of {max(counts)} folds"
        if len(counts) > 1:
            folds = f"Means of {min(counts)} to {max(counts)} folds"
        yield from self._design_note()
        yield f"{folds}, with {100 * self.confidence:g}% intervals over {over}."
        if has_values(self.table, "gain"):
            yield "Gain is the score less the strongest baseline."
        if len(self._layers) > 1 and np.any(self.table.get("readable", False)):
            yield "Best marks the readable layers that no other clearly beats."
        if self.selected is not None and self._has_choice:
            yield from self.selected._how_to_read()
        if has_values(self.table, "given_score"):
            yield (
                "Scores are of each layer joined with the given columns, and readable "
                "is about what it adds to them."
            )
        if np.any(
            self.table.get("readable", False) & (self.table["score_low"] <= self.chance)
        ):
            yield (
                "A layer whose interval reaches chance can still be faintly readable, "
                "since that test is more sensitive than the metric."
            )
        if "readable" not in self.table:
            yield "The verdicts are not corrected for their number."
        elif np.any(
            (self.table["verdict"] == "above baselines")
            & self.table["readable"]
            & ~self.table["learned"]
        ):
            reason = f"it fails the correction for {len(self.chance)} tests"
            if self.stand_ins or self.n_twins < 2:
                reason = "that takes two or more true twins"
            yield f"{UNSUPPORTED} The gain does not show learning, since {reason}."

    def _gaps(self) -> Iterator[Caution]:
        """Yield what the baselines lack, and how to supply it."""
        if np.isnan(self.table["input_score"]).all():
            yield Caution(
                "no_inputs", "No input baseline: pass the network's inputs as inputs=."
            )
        how = "pass random_layers=, from extract_layers(random_twin(model), inputs)."
        if self.stand_ins:
            yield (
                Caution(
                    "stand_ins",
                    "Random ReLU nets of the same widths stand in for untrained twins. "
                    "They assume that the layers are successive depths of one network, "
                    "in the order given, and they cannot show what training did. For "
                    f"that, or for checkpoints, {how}",
                )
            )
        if self.n_twins == 0:
            yield Caution("no_twins", f"No untrained baseline: {how}")
        if self.n_twins == 2:
            yield Caution(
                "two_twins",
                "Two twins make the gain's interval very wide. Use five or more.",
            )
        if self.n_twins == 1:
            yield (
                Caution(
                    "one_twin",
                    "With one twin the spread between twins is unknown, so a lead over "
                    "it is undecided. Use several twins.",
                )
            )

    def _notes(self) -> list[str]:
        return [*self._method(), *self._gaps()]
