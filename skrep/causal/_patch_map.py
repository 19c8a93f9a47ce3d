"""Patch each cell of a map by itself, beside random edits of its size."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ._patch_verdicts import UNPATCHED, Findings, Judge
from ._patches import Patch, Patcher, UneditedPairs
from ._random_directions import PairDirections
from ._screen import Screen

# A cell that cannot get a verdict has only this many controls, which go opposite ways.
FEWEST_CONTROLS = 2
# A note says what a cell lacks for a verdict, if it recovers this share or more.
MIN_NOTED_SHARE = 0.1


class MapStudy:
    """The cells of a map, or those that a screen leaves, and their passes."""

    def __init__(
        self,
        patcher: Patcher,
        survey: UneditedPairs,
        screen: int | None,
        tokenizer: Any,
        rng: np.random.Generator,
        *,
        has_heads: bool,
    ) -> None:
        self.patcher = patcher
        self.tokenizer = tokenizer
        self.has_heads = has_heads
        self.n_claims = len(patcher.changes)
        self.controls = None
        if n_controls := patcher.n_edits - 1:
            self.controls = PairDirections(patcher.passes, n_controls, rng)
        self.screen = None
        patched = list(patcher.changes)
        if screen is not None:
            self.estimates = _estimates(survey, patcher)
            differing = {c: e for c, e in self.estimates.items() if patcher.n_needed[c]}
            self.screen = Screen.of(differing, screen, rng)
            patched = [*self.screen.largest, *self.screen.sampled]
        self.changes = {cell: patcher.changes[cell] for cell in patched}

    def patch(self, verbose: bool) -> None:
        """Patch each cell."""
        self.patcher.patch(dict.fromkeys(self.changes, range(1)), None, verbose)

    def add_controls(
        self, n_controls: int, judge: Judge, rng: np.random.Generator, verbose: bool
    ) -> None:
        """Make each cell's random edits."""
        edits = {}
        for cell, changes in self.changes.items():
            count = n_controls if judge.recovers(changes) else FEWEST_CONTROLS
            edits[cell] = range(1, 1 + min(count, n_controls))
        self.patcher.patch(edits, self.controls, verbose)

    def findings(self, judge: Judge) -> Findings:
        """Return a row of the table for each cell, patched or not."""
        judged = {cell: judge.figures(each) for cell, each in self.changes.items()}
        layers = list(self.patcher.passes.writers)
        cells = sorted(self.patcher.changes, key=lambda cell: layers.index(cell.layer))
        has_positions = len({cell.position for cell in cells}) > 1
        rows = [
            self._names(cell, has_positions) | judged.get(cell, UNPATCHED)
            for cell in cells
        ]
        notes = list(self._notes(judge, judged))
        if self.screen is None:
            return Findings(rows, notes)
        for cell, row in zip(cells, rows, strict=True):
            row["estimate"] = self.estimates[cell]
        recovered = {cell: figures["recovered"] for cell, figures in judged.items()}
        return Findings(
            rows,
            [*notes, self.screen.describe(recovered)],
            list(self.screen.cautions(recovered)),
            self.screen.agreement(recovered),
            len(self.screen.missed(recovered)),
        )

    def _names(self, cell: Patch, has_positions: bool) -> dict[str, Any]:
        """Return the cells that name a patch, and give its place on the map."""
        position = cell.position
        position = position if isinstance(position, int) else str(position)
        names = {"layer": cell.layer, "position": position}
        if self.tokenizer is not None and (ids := self.patcher.token_ids):
            found = ids.get((cell.layer, cell.position))
            names["token"] = self.tokenizer.decode([found[1]]) if found else ""
        names["row"] = cell.layer
        if not self.has_heads:
            return names | {"column": position}
        column = f"{position}: {cell.head}" if has_positions else cell.head
        return names | {"head": cell.head, "column": column}

    def _notes(
        self, judge: Judge, judged: Mapping[Patch, Mapping[str, Any]]
    ) -> Iterator[str]:
        if any(np.isnan(each[:, 0]).any() for each in self.patcher.changes.values()):
            yield "Late positions are measured on the pairs that are long enough."
        open_cells = {
            cell: abs(row["recovered"])
            for cell, row in judged.items()
            if not (row["used"] or row["opposes"] or row["undecided"])
            and abs(row["recovered"]) >= MIN_NOTED_SHARE
        }
        for cell in sorted(open_cells, key=open_cells.__getitem__, reverse=True):
            if n_pairs := judge.pairs_needed(self.changes[cell]):
                where = (
                    f"head {cell.head}"
                    if self.has_heads
                    else f"position {cell.position}"
                )
                yield (
                    f"In layer “{cell.layer}”, {where} has a large effect that fails "
                    f"the correction for {self.n_claims:,} cells. A verdict would take "
                    f"about {n_pairs:,} pairs like these."
                )
                return


def _estimates(survey: UneditedPairs, patcher: Patcher) -> dict[Patch, float]:
    """Return each cell's estimated share of the gap, in the pairs that have it."""
    gaps = survey.gaps
    with np.errstate(all="ignore"):
        return {
            cell: survey.estimated[cell] / gaps[~np.isnan(changes[:, 0])].sum()
            for cell, changes in patcher.changes.items()
        }
