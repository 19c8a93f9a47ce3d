"""Where does a model hold what tells an input from its source? Patch each place."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._core._types import Array, Seed
from .._inputs._arrays import check_n_rows, check_row_order
from .._inputs._options import (
    Default,
    check_flag,
    check_int,
    check_option,
    check_real,
    check_rng,
)
from .._results._plots import Curve, Drawing, plot_estimates
from .._results._readings import conclude
from .._results._report import Report, single_values
from .._results._tables import Columns, Table, columns_of, rows_of
from .._study._study import Study
from .._study.design._design import Design, declared_design
from .._study.design._discovery import designs_of_means, with_exact_copies
from .._study.inference._corrections import Standard
from ..exceptions import Caution, warn_of
from ..networks.running._shortcuts import attempts
from ..networks.sites._heads import check_split
from ._passes import check_experiment, running
from ._patch_map import MapStudy
from ._patch_sets import SetStudy, check_sets, layers_of
from ._patch_verdicts import Judge, check_gap, check_rounding
from ._patches import Patcher, UneditedPairs

# Heads are patched at all positions at once, unless the user asks for "each".
EACH = Default("each")


@dataclass(frozen=True, repr=False, eq=False)
class PatchingReport(Report):
    """The result of `patching_test`. It prints as a table, in a notebook too.

    Attributes
    ----------
    table : dict of str to ndarray of shape (n_cells,)
        A row for each ``layer``, ``position`` and, with `split`, ``head``. It plots as
        a map. With a tokenizer, ``token`` is the first input's text at a numbered
        position. With `sets`, there is a row for each ``set``, with its ``size`` in
        cells and the number ``n_random`` of random sets.

        - ``recovered``: (patched − input) / (source − input), of the mean outputs.
        - ``random_recovered``: the same after the random edits. For sets,
          ``random_recovered_low`` and ``random_recovered_high`` are the extremes.
        - ``effect``, from ``effect_low`` to ``effect_high``: their difference. The
          interval is not corrected.
        - ``used`` and ``opposes``: whether ``recovered`` and ``effect`` are both above
          0, or both below, corrected for the table. A set must also lie beyond all its
          random sets. With `complement`, it is ``used`` if ``effect`` is below 0.
        - ``undecided``: there is no clear gap to recover, as with only one pair. Or the
          cell has no controls, or was screened out.
        - ``estimate``: with `screen`, the first-order estimate of ``recovered``.

        With ``sources="mean"``, ``change`` and ``random_change`` stand in place of the
        shares, in the units of the output. ``used`` then means that the patch lowers
        the output, or that a set whose complement is patched keeps it higher.
    input_output : float
        The mean output of the inputs.
    source_output : float
        The mean output of the sources, or NaN for means.
    agreement : float or None
        With ``screen``, the correlation of the estimates with the patches.
    n_missed : int or None
        With ``screen``, how many cells of the random sample the estimates missed.
    n_pairs : int
        The number of inputs.
    n_controls : int
        The number of random edits.
    confidence : float
        The level of the intervals and verdicts.
    design : str
        What was assumed about the rows.
    notes : tuple of str
        The sentences that are printed below the table.
    cautions : tuple of Caution
        The warnings that were issued.

    Examples
    --------
    >>> import torch
    >>> from skrep import patching_test
    >>> model, X = torch.nn.Sequential(torch.nn.Identity()), torch.randn(50, 2)
    >>> report = patching_test(model, X, X + 1, output=lambda out: out[:, 0])
    >>> round(report.source_output - report.input_output, 2)
    1.0
    """

    table: dict[str, Array]
    input_output: float
    source_output: float
    agreement: float | None
    n_missed: int | None
    n_pairs: int
    n_controls: int
    confidence: float
    design: str
    notes: tuple[str, ...]
    cautions: tuple[Caution, ...]

    _heading = "Patching"
    _has_cautious_value = False

    @property
    def chance(self) -> float:
        """The effect of an edit that does what random ones do, which is 0."""
        return 0.0

    @property
    def _value(self) -> str:
        return "recovered" if "recovered" in self.table else "change"

    @property
    def settings(self) -> dict[str, Any]:
        """The single numbers, by name."""
        return single_values(self)

    def _tables(self) -> list[Table]:
        return [Table.of(self._heading, self._patched, self._headers(self.table))]

    @property
    def _patched(self) -> Columns:
        """The rows to print. After a screen, they are those patched, largest first."""
        if "estimate" not in self.table:
            return self.table
        recovered = self._values
        order = np.argsort(-np.abs(recovered), kind="stable")
        return rows_of(self.table, order[: np.count_nonzero(~np.isnan(recovered))])

    @property
    def _drawing(self) -> Drawing:
        position = "position"
        if "token" in self.table:
            position = "position, with the first input's token"
        if "head" not in self.table:
            return Drawing("map", position, "layer")
        has_positions = len(set(self.table["position"].tolist())) > 1
        return Drawing("map", f"{position}: head" if has_positions else "head", "layer")

    def _curves(self) -> list[Curve]:
        (curve,) = super()._curves()
        table = self.table
        if "token" not in table:
            return [curve]
        labels = []
        for row, (position, token) in enumerate(
            zip(table["position"], table["token"], strict=True)
        ):
            head = f": {table['head'][row]}" if "head" in table else ""
            labels.append(f"{position} {token.strip()}{head}")
        return [curve._replace(table={**table, "column": np.array(labels)})]

    def _draw(self, ax: Any) -> Any:
        if "set" not in self.table:
            return super()._draw(ax)
        return plot_estimates(self.table["set"].tolist(), self.table, self._value, ax)


def patching_test(
    model: Any,
    inputs: Any,
    sources: Any,
    *,
    output: Callable[..., Any],
    layers: Any = None,
    positions: Any = EACH,
    split: str | int | None = None,
    sets: Mapping[Any, Any] | None = None,
    complement: bool = False,
    tokenizer: Any = None,
    template_options: Mapping[str, Any] | None = None,
    groups: ArrayLike | None = None,
    order: Any = "auto",
    screen: int | None = None,
    n_controls: int = 5,
    confidence: float = 0.95,
    layout: str | Mapping[str, str] | None = None,
    batch_size: int | None = None,
    random_state: Seed = None,
    verbose: bool = False,
) -> PatchingReport:
    """Find the activations that move a model's output from an input's to a source's.

    At each layer and position in turn, row i of `inputs` gets the activation of row i
    of `sources`. Each control moves every token just as far, in a random direction.

    Parameters
    ----------
    model : torch module
        The whole model, up to its prediction. It runs with dropout off.
    inputs, sources : array-like of shape (n_pairs, ...), dict, DataLoader, or list
        What the model takes, or texts or chats, as in `extract_layers`. The two rows of
        a pair must have equally many selected positions. Pairs may differ in length.
        ``sources="mean"`` patches in the mean over the inputs instead. Each row's k-th
        selected position gets the mean of those of all rows that have one.
    output : callable
        Maps what the model returns to one number for each row, such as a difference of
        two logits. Rows run without padding, so position -1 is the last real token. If
        it takes a second argument, that is the pairs' numbers.
    layers : str or list of str, default=None
        As in `extract_layers`. With `sets`, None is the layers that they name.
    positions : str, int, array, slice or mapping, default="each"
        As in `extract_layers`, in both rows of a pair. Each entry of a mapping is
        patched by itself. "each" counts from the start, and a position is measured on
        the pairs that have it.
    split : "heads" or int, default=None
        Patches each head by itself, as in `extract_layers`. A head is patched at all
        positions at once, unless `positions` is given.
    sets : mapping of str to list, default=None
        Sets whose members are patched together, beside random sets of as many cells of
        `layers`. A member is a layer, a pair of a layer and a position or head, or a
        triple of all three. Test a set on other pairs than those that chose it.
    complement : bool, default=False
        Whether to patch all cells of `layers` but those of each set, which asks whether
        the set is enough.
    tokenizer : transformers tokenizer, default=None
        The model's own, if the inputs are texts or chats.
    template_options : dict, default=None
        Options of the tokenizer's chat template, as in `extract_layers`.
    groups : array-like of shape (n_pairs,), default=None
        Pairs that are not independent. Intervals then count groups. Copies of a pair
        are one group.
    order : "auto", bool or array-like of shape (n_pairs,), default="auto"
        As in `probe_layers`. The pairs are plainly a series if their effects wander.
        Intervals then count runs.
    screen : int, default=None
        Estimates every cell from one backward pass, and patches only this many with the
        largest estimates. As many others are patched at random, to check the estimate.
        `output` must then be differentiable.
    n_controls : int, default=5
        The number of random edits. A cell that does not clearly recover anything gets
        only two. 0 gives the bare map, with no verdicts. A set that lies beyond this
        many random ones gets as many more as a verdict takes: 20 for each set at 95%.
    confidence : float, default=0.95
        The level of the two-sided intervals.
    layout : str or mapping of layer to str, default=None
        As in `extract_layers`.
    batch_size : int, default=None
        The rows in a pass; by default 32.
    random_state : int, Generator or RandomState, default=None
        The source of the random edits.
    verbose : bool, default=False
        Whether to show progress, with the time left; needs the ``progress`` extra.

    Returns
    -------
    PatchingReport
        What each patch recovers, beside random edits. It plots as a map.

    See Also
    --------
    intervention_test : Edits one concept, and needs no pairs.
    steering_curve : Adds one vector to every row.

    References
    ----------
    Wang, Variengien, Conmy, Shlegeris and Steinhardt (2022). Interpretability in the
    Wild: a Circuit for Indirect Object Identification in GPT-2 small. arXiv:2211.00593.

    Nanda (2023). Attribution Patching: Activation Patching At Industrial Scale.

    Examples
    --------
    The sources differ from the inputs everywhere, but the model reads only position 1:

    >>> import torch
    >>> from skrep import patching_test
    >>> inputs, noise = torch.randn(2, 50, 3, 8, generator=torch.manual_seed(0))
    >>> model = torch.nn.Sequential(torch.nn.Identity())
    >>> table = patching_test(
    ...     model, inputs, noise + 2, output=lambda out: out[:, 1, 0], layers="0",
    ...     layout="batch,position,unit", random_state=0,
    ... ).table
    >>> table["recovered"].round(2), table["used"]
    (array([0., 1., 0.]), array([False,  True, False]))
    """
    split = check_split(split)
    if split is not None and isinstance(positions, Default):
        positions = "all"
    experiment = check_experiment(
        model, inputs, output, positions, tokenizer, template_options, batch_size
    )
    n_pairs = experiment.feed.n_rows
    source_feeds = []
    if sources is None or isinstance(sources, str):
        check_option(sources, "sources, if it is not rows,", ["mean"])
    else:
        source_feeds = [experiment.feed_of(sources)]
        check_n_rows(source_feeds[0].n_rows, n_pairs, "sources")
    check_row_order(inputs=inputs, sources=sources, groups=groups)
    declared = declared_design(n_pairs, groups, order, may_cross=False)
    n_controls = check_int(n_controls, "n_controls", 0)
    size = None if screen is None else check_int(screen, "screen")
    confidence = check_real(confidence, "confidence", below=1)
    complement = check_flag(complement, "complement")
    members = None if sets is None else check_sets(sets)
    if complement and members is None:
        raise ValueError("complement=True needs sets=, whose other cells it patches.")
    if members is not None and size is not None:
        raise ValueError("screen estimates single cells, so it cannot go with sets.")
    if members is not None and layers is None:
        layers = layers_of(members)
    rng = check_rng(random_state)

    for attempt in attempts():
        with attempt, running(experiment, layers, layout) as passes:
            patcher = Patcher(passes, next(iter(source_feeds), None), split, n_controls)
            design, repeats = with_exact_copies(declared, passes.copies(*source_feeds))
            survey = patcher.survey(estimates=size is not None)
            work: MapStudy | SetStudy
            has_heads = split is not None
            if members is None:
                work = MapStudy(
                    patcher, survey, size, tokenizer, rng, has_heads=has_heads
                )
            else:
                work = SetStudy(
                    patcher, members, has_heads=has_heads, is_complement=complement
                )
            cautions = [
                *passes.cautions(),
                *check_gap(survey, design, confidence),
                *check_rounding(survey),
            ]
            warn_of(cautions)

            work.patch(verbose)
            effects = np.nan_to_num([each[:, 0] for each in work.changes.values()])
            values = np.vstack([survey.gaps, *effects]).T
            standard = Standard(confidence, n_claims=work.n_claims)
            study = Study.of(designs_of_means(design, repeats, values), standard, rng)
            if n_controls:
                judge = Judge(survey.gaps, survey.step, study)
                work.add_controls(n_controls, judge, rng, verbose)
            unread = passes.unread_layers()

    def report(reading: Study) -> PatchingReport:
        found = work.findings(Judge(survey.gaps, survey.step, reading))
        table = columns_of(found.rows)
        of_gap = check_gap(survey, reading.design, confidence)
        late_cautions = [caution for caution in of_gap if caution not in cautions]
        controls = ("edits" if members is None else "sets") if n_controls else ""
        opening = _describe(survey, controls, confidence, reading.design)
        input_output, source_output = survey.outputs.mean(axis=0).tolist()
        return PatchingReport(
            table=table if survey.has_sources else _as_changes(table, survey.gaps[0]),
            input_output=input_output,
            source_output=source_output,
            agreement=found.agreement,
            n_missed=found.n_missed,
            n_pairs=n_pairs,
            n_controls=n_controls,
            confidence=confidence,
            design=reading.design.describe(survey.unit),
            notes=(opening, *found.notes),
            cautions=(*cautions, *unread, *late_cautions, *found.cautions),
        )

    return conclude(study, study.each(report), warned=cautions)


def _as_changes(table: Columns, gap: float) -> dict[str, Array]:
    """Turn shares of a negative gap into changes of the output."""
    changes = {}
    for name, column in table.items():
        if column.dtype.kind == "f":
            stem, _, end = name.rpartition("_")
            other_end = {"low": f"{stem}_high", "high": f"{stem}_low"}.get(end, name)
            column = gap * table[other_end]
        changes[name.replace("recovered", "change")] = column
    return changes


def _describe(
    survey: UneditedPairs, controls: str, confidence: float, design: Design
) -> str:
    """Say what the outputs are without any patch, and what the effect is."""
    of_inputs, of_sources = survey.outputs.mean(axis=0)
    outputs = f"The mean output is {of_inputs:.4g}"
    effect = "the change in it that patching in the mean makes"
    if survey.has_sources:
        outputs += f" for the inputs and {of_sources:.4g} for the sources"
        effect = "the share of that gap that a patch recovers"
    if not controls:
        return f"{outputs}. Without random edits there are no verdicts."
    return (
        f"{outputs}. The effect is {effect} beyond random {controls} of its size, with "
        f"a {100 * confidence:g}% interval over "
        f"{design.unit_name.replace('rows', f'{survey.unit}s')}. Each yes is corrected "
        "for the table."
    )
