"""Where does a model hold what tells an input from its source? Patch each place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._core._types import Array, Seed
from .._inputs._arrays import check_n_rows, check_row_order
from .._inputs._options import Default, check_int, check_real, check_rng
from .._results._plots import Drawing
from .._results._readings import conclude
from .._results._report import Report, single_values
from .._results._tables import Columns, Table, columns_of, rows_of
from .._study._study import Study
from .._study.design._design import Design, declared_design
from .._study.design._discovery import designs_of_means, with_exact_copies
from .._study.inference._corrections import Standard
from .._study.inference._effects import differs_from_zero, side_of_shares
from .._study.inference._evidence import (
    NO_INTERVAL,
    RESOLUTION,
    Evidence,
    ratio_evidence,
    tail_for,
)
from ..exceptions import Caution, warn_of
from ..networks.running._shortcuts import attempts
from ..networks.sites._heads import check_split
from ._passes import check_experiment, running
from ._patches import Patch, Patcher, UneditedPairs
from ._random_directions import PairDirections
from ._screen import Screen

# Heads are patched at all positions at once, unless the user asks for "each".
EACH = Default("each")

# A cell that cannot get a verdict has only this many controls, which go opposite ways.
FEWEST_CONTROLS = 2
# Steps of rounding rival the gap if they are over this share of it, as those of
# bfloat16 logits can. It only decides a caution.
MAX_SHARE_OF_A_STEP = 0.05

ONE_DIRECTION = (
    "Make every source differ from its input in the same direction, or let output take "
    "the pairs' numbers and give each pair its own sign."
)
UNPATCHED = {
    "recovered": np.nan,
    "random_recovered": np.nan,
    **NO_INTERVAL.columns("effect"),
    "used": False,
    "opposes": False,
    "undecided": True,
}


@dataclass(frozen=True, repr=False, eq=False)
class PatchingReport(Report):
    """The result of `patching_test`. It prints as a table, in a notebook too.

    Attributes
    ----------
    table : dict of str to ndarray of shape (n_cells,)
        A row for each ``layer``, ``position`` and, with `split`, ``head``. It plots as
        a map.

        - ``recovered``: (patched − input) / (source − input), of the mean outputs.
        - ``random_recovered``: the same after the random edits.
        - ``effect``, from ``effect_low`` to ``effect_high``: their difference. The
          interval is not corrected.
        - ``used`` and ``opposes``: whether ``recovered`` and ``effect`` are both above
          0, or both below, corrected for the table.
        - ``undecided``: there is no clear gap to recover, as with only one pair. Or the
          cell has no controls, or was screened out.
        - ``estimate``: with `screen`, the first-order estimate of ``recovered``.
    input_output : float
        The mean output of the inputs.
    source_output : float
        The mean output of the sources.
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
    _value = "recovered"
    _has_cautious_value = False

    @property
    def chance(self) -> float:
        """The effect of an edit that does what random ones do, which is 0."""
        return 0.0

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
        recovered = self.table["recovered"]
        order = np.argsort(-np.abs(recovered), kind="stable")
        return rows_of(self.table, order[: np.count_nonzero(~np.isnan(recovered))])

    @property
    def _drawing(self) -> Drawing:
        if "head" not in self.table:
            return Drawing("map", "position", "layer")
        has_positions = len(set(self.table["position"].tolist())) > 1
        return Drawing("map", "position: head" if has_positions else "head", "layer")


def patching_test(
    model: Any,
    inputs: Any,
    sources: Any,
    *,
    output: Callable[..., Any],
    layers: Any = None,
    positions: Any = EACH,
    split: str | int | None = None,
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
    output : callable
        Maps what the model returns to one number for each row, such as a difference of
        two logits. Rows run without padding, so position -1 is the last real token. If
        it takes a second argument, that is the pairs' numbers.
    layers : str or list of str, default=None
        As in `extract_layers`.
    positions : str, int, array, slice or mapping, default="each"
        As in `extract_layers`, in both rows of a pair. Each entry of a mapping is
        patched by itself. "each" counts from the start, and a position is measured on
        the pairs that have it.
    split : "heads" or int, default=None
        Patches each head by itself, as in `extract_layers`. A head is patched at all
        positions at once, unless `positions` is given.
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
        only two. 0 gives the bare map, with no verdicts.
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
    source_feed = experiment.feed_of(sources)
    check_n_rows(source_feed.n_rows, n_pairs, "sources")
    check_row_order(inputs=inputs, sources=sources, groups=groups)
    declared = declared_design(n_pairs, groups, order, may_cross=False)
    n_controls = check_int(n_controls, "n_controls", 0)
    size = None if screen is None else check_int(screen, "screen")
    confidence = check_real(confidence, "confidence", below=1)
    rng = check_rng(random_state)

    for attempt in attempts():
        with attempt, running(experiment, layers, layout) as passes:
            patcher = Patcher(passes, source_feed, split, n_controls)
            design, repeats = with_exact_copies(declared, passes.copies(source_feed))
            controls = PairDirections(passes, n_controls, rng) if n_controls else None
            survey = patcher.survey(estimates=size is not None)
            cautions = [
                *passes.cautions(),
                *_check_gap(survey.outputs, design, confidence),
                *_check_rounding(survey),
            ]
            warn_of(cautions)

            changes = patcher.changes
            gaps = np.diff(survey.outputs)[:, 0]
            patched = list(changes)
            screened = None
            if size is not None:
                estimates = _estimates(survey, patcher)
                differing = {c: e for c, e in estimates.items() if patcher.n_needed[c]}
                screened = Screen.of(differing, size, rng)
                patched = [*screened.largest, *screened.sampled]
            patcher.patch(dict.fromkeys(patched, range(1)), None, verbose)

            effects = np.nan_to_num([changes[cell][:, 0] for cell in patched])
            designs = designs_of_means(design, repeats, np.vstack([gaps, *effects]).T)
            study = Study.of(designs, Standard(confidence, n_claims=len(changes)), rng)
            judge = Judge(gaps, survey.step, study)
            if controls is not None:
                counts = {
                    cell: n_controls
                    if judge.recovers(changes[cell])
                    else FEWEST_CONTROLS
                    for cell in patched
                }
                edits = {c: range(1, 1 + min(n, n_controls)) for c, n in counts.items()}
                patcher.patch(edits, controls, verbose)
            unread = passes.unread_layers()

    def report(reading: Study) -> PatchingReport:
        design = reading.design
        judge = Judge(gaps, survey.step, reading)
        judged = {cell: judge.figures(changes[cell]) for cell in patched}
        input_output, source_output = survey.outputs.mean(axis=0).tolist()
        notes = [
            f"The mean output is {input_output:.4g} for the inputs and "
            f"{source_output:.4g} for the sources. "
            + _describe_effect(n_controls, confidence, design)
        ]
        if any(np.isnan(of_cell[:, 0]).any() for of_cell in changes.values()):
            notes.append(
                "Late positions are measured on the pairs that are long enough."
            )
        late_cautions = [
            c
            for c in _check_gap(survey.outputs, design, confidence)
            if c not in cautions
        ]
        agreement = n_missed = None
        if screened is not None:
            recovered = {cell: figures["recovered"] for cell, figures in judged.items()}
            agreement = screened.agreement(recovered)
            n_missed = len(screened.missed(recovered))
            notes.append(screened.describe(recovered))
            late_cautions += screened.cautions(recovered)

        names = list(passes.writers)
        n_positions = len({cell.position for cell in changes})
        rows = []
        for cell in sorted(changes, key=lambda cell: names.index(cell.layer)):
            row = _names(cell, split is not None, n_positions) | judged.get(
                cell, UNPATCHED
            )
            rows.append(
                row if screened is None else row | {"estimate": estimates[cell]}
            )
        return PatchingReport(
            table=columns_of(rows),
            input_output=input_output,
            source_output=source_output,
            agreement=agreement,
            n_missed=n_missed,
            n_pairs=n_pairs,
            n_controls=n_controls,
            confidence=confidence,
            design=design.describe("pair"),
            notes=tuple(notes),
            cautions=(*cautions, *unread, *late_cautions),
        )

    return conclude(study, study.each(report), warned=cautions)


def _estimates(survey: UneditedPairs, patcher: Patcher) -> dict[Patch, float]:
    """Return each cell's estimated share of the gap, in the pairs that have it."""
    gaps = np.diff(survey.outputs)[:, 0]
    with np.errstate(all="ignore"):
        return {
            cell: survey.estimated[cell] / gaps[~np.isnan(changes[:, 0])].sum()
            for cell, changes in patcher.changes.items()
        }


def _describe_effect(n_controls: int, confidence: float, design: Design) -> str:
    if not n_controls:
        return "Without random edits there are no verdicts."
    return (
        "The effect is the share of that gap that a patch recovers beyond random edits "
        f"of its size, with a {100 * confidence:g}% interval over "
        f"{design.unit_name.replace('rows', 'pairs')}. Each yes is corrected for the "
        "table."
    )


def _check_rounding(survey: UneditedPairs) -> Iterator[Caution]:
    gap = abs(np.diff(survey.outputs).mean())
    if survey.step > MAX_SHARE_OF_A_STEP * gap:
        yield Caution(
            "coarse_output",
            f"In half precision the output moves in steps of about {survey.step:.2g}, "
            f"and the gap is only {gap:.2g}. Small shares of it are rounding, and get "
            "no verdict. Run the model in float32.",
        )


def _check_gap(outputs: Array, design: Design, confidence: float) -> Iterator[Caution]:
    """Refuse pairs with nothing to recover, and yield a caution if that is in doubt."""
    gaps = np.diff(outputs)[:, 0]
    groups = design.clusters[0] if design.clusters else None
    if abs(gaps.mean()) <= RESOLUTION * np.abs(outputs).mean():
        raise ValueError(
            f"inputs and sources give the same mean output, {outputs.mean():.4g}, so "
            f"there is nothing to recover. {ONE_DIRECTION}"
        )
    yield from filter(
        None, [design.obstacle or _doubt_of_gap(gaps, groups, confidence)]
    )


def _doubt_of_gap(
    gaps: Array, units: Array | None, confidence: float
) -> Caution | None:
    """Return a caution unless some pairs' outputs clearly differ."""
    gap = ratio_evidence(gaps, np.ones(len(gaps)), units)
    if differs_from_zero(gap, Standard(confidence)):
        return None
    return Caution(
        "nothing_to_recover",
        f"The mean outputs of inputs and sources differ by {gaps.mean():.3g}, which is "
        "not clearly different from 0, so there may be nothing to recover and the "
        f"verdicts are undecided. {ONE_DIRECTION}",
    )


def _names(patch: Patch, has_heads: bool, n_positions: int) -> dict[str, Any]:
    """Return the cells that name a patch, and give its place on the map."""
    position = (
        patch.position if isinstance(patch.position, int) else str(patch.position)
    )
    names = {"layer": patch.layer, "position": position, "row": patch.layer}
    if not has_heads:
        return names | {"column": position}
    column = patch.head if n_positions == 1 else f"{position}: {patch.head}"
    return names | {"head": patch.head, "column": column}


class Judge(NamedTuple):
    """What the changes of every cell are judged by."""

    gaps: Array  # between each pair's source and input
    step: float  # of the output's rounding
    study: Study

    def _share(self, changes: Array) -> Evidence:
        """Return some changes as a share of the gap, in the pairs that have them."""
        rows = np.flatnonzero(~np.isnan(changes))
        return ratio_evidence(changes[rows], self.gaps[rows], self._units(rows))

    def _units(self, rows: Array) -> Array | None:
        clusters = self.study.design.clusters
        return clusters[0][rows] if clusters else None

    def _side(self, shares: Sequence[Evidence], rows: Array) -> int:
        # A step up or down in each pair, at random, leaves this much in their sum.
        rounding = self.step * np.sqrt(len(rows)) / abs(self.gaps[rows].sum())
        return side_of_shares(shares, rounding, self.study.standard)

    # The pairs of a late position may have no gap.
    @np.errstate(all="ignore")
    def recovers(self, changes: Array) -> bool:
        """Tell whether a cell could get a verdict, given its patch alone."""
        rows = np.flatnonzero(~np.isnan(changes[:, 0]))
        return bool(self._side([self._share(changes[:, 0])], rows))

    @np.errstate(all="ignore")
    def figures(self, changes: Array) -> dict[str, Any]:
        """Return the figures of one cell.

        Each pair has its own controls, so an interval over pairs holds their luck too.
        """
        rows = np.flatnonzero(~np.isnan(changes[:, 0]))
        recovered = self._share(changes[:, 0])
        controls = changes[:, 1:][:, ~np.isnan(changes[rows[0], 1:])]
        if not controls.size:
            return UNPATCHED | {"recovered": recovered.score}
        effect = self._share(changes[:, 0] - controls.mean(axis=1))
        side = self._side([recovered, effect], rows)
        confidence = self.study.standard.confidence
        row = {
            "recovered": recovered.score,
            "random_recovered": recovered.score - effect.score,
            **effect.interval(tail_for(confidence)).columns("effect"),
        }
        doubt = _doubt_of_gap(self.gaps[rows], self._units(rows), confidence)
        findings = {"used": side > 0, "opposes": side < 0}
        return row | self.study.decide(findings, doubt).columns()
