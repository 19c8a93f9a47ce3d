"""Patch sets of cells together, beside random sets of their size."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._core._types import Array
from .._core._wording import listing
from ._patch_verdicts import Findings, Judge
from ._patches import Patch, Patcher

# A layer's name, followed by a position, a head, both or neither.
Member = tuple[Any, ...]


def check_sets(sets: Any) -> dict[str, list[Member]]:
    """Validate the form of a ``sets`` argument."""
    if not (isinstance(sets, Mapping) and sets):
        raise TypeError(
            "sets must map names to lists of members, as in {'circuit': [(layer, 9)]}."
        )
    checked = {}
    for name, members in sets.items():
        if isinstance(members, str) or not isinstance(members, Iterable):
            raise TypeError(f"Set {name!r} must be a list of members, got {members!r}.")
        checked[str(name)] = [_check_member(member, name) for member in members]
        if not checked[str(name)]:
            raise ValueError(f"Set {name!r} is empty; expected at least one member.")
    if len(checked) < len(sets):
        raise ValueError("sets has two keys that read the same as text.")
    return checked


def _check_member(member: Any, name: Any) -> Member:
    parts = tuple(member) if isinstance(member, tuple | list) else (member,)
    if not (1 <= len(parts) <= 3 and isinstance(parts[0], str)):
        raise TypeError(
            f"Set {name!r} has the member {member!r}; expected a layer's name, or a "
            "pair of that and a position or head."
        )
    return parts


def layers_of(sets: Mapping[str, Sequence[Member]]) -> list[str]:
    """Return the layers that some sets name."""
    named = (member[0] for members in sets.values() for member in members)
    return list(dict.fromkeys(named))


class SetStudy:
    """A user's sets as cells of a map, and the passes that patch them."""

    def __init__(
        self,
        patcher: Patcher,
        sets: Mapping[str, Sequence[Member]],
        *,
        has_heads: bool,
        is_complement: bool,
    ) -> None:
        self.patcher = patcher
        self.is_complement = is_complement
        self.cells = list(patcher.changes)
        self.sets = {
            name: frozenset().union(
                *(_cells_of(member, self.cells, has_heads) for member in members)
            )
            for name, members in sets.items()
        }
        self.n_claims = len(sets)
        # For each set, how it and then each random set change each pair's output.
        self.changes: dict[str, Array] = {}

    def patch(self, verbose: bool) -> None:
        """Patch each of the user's sets."""
        changes = self._run(list(self.sets.values()), verbose)
        self.changes = dict(zip(self.sets, changes.T[..., None], strict=True))

    def add_controls(
        self, n_controls: int, judge: Judge, rng: np.random.Generator, verbose: bool
    ) -> None:
        """Patch random sets: `n_controls`, and more for a set that is beyond them all.

        A set that is no better than chance is beyond n others once in n + 1 times. So a
        verdict takes as many as its corrected level asks for.
        """
        standard = judge.study.standard
        n_needed = int(np.ceil(standard.n_claims / standard.level - 1e-6)) - 1
        for name, cells in self.sets.items():
            if len(cells) == len(self.cells):
                continue
            self._add(name, n_controls, rng, verbose)
            if judge.side_of_set(self.changes[name], self.is_complement):
                self._add(name, n_needed - n_controls, rng, verbose)

    def _add(
        self, name: str, count: int, rng: np.random.Generator, verbose: bool
    ) -> None:
        own = self.sets[name]
        drawn: list[frozenset[Patch]] = []
        while len(drawn) < count:
            places = rng.choice(len(self.cells), len(own), replace=False)
            if (cells := frozenset(self.cells[i] for i in places)) != own:
                drawn.append(cells)
        self.changes[name] = np.hstack([self.changes[name], self._run(drawn, verbose)])

    def _run(self, sets: Sequence[frozenset[Patch]], verbose: bool) -> Array:
        if self.is_complement:
            sets = [frozenset(self.cells) - cells for cells in sets]
        return self.patcher.patch_sets(sets, verbose)

    def findings(self, judge: Judge) -> Findings:
        """Return a row of the table for each set."""
        rows = [
            {
                "set": name,
                "size": len(self.sets[name]),
                "n_random": changes.shape[1] - 1,
                **judge.figures_of_set(changes, self.is_complement),
            }
            for name, changes in self.changes.items()
        ]
        return Findings(rows, self._notes())

    def _notes(self) -> list[str]:
        """Return the sentences that say how to read the table."""
        notes = [
            f"Random sets are drawn from the {len(self.cells):,} cells of layers, and "
            "their brackets hold the lowest and the highest. A verdict lies beyond all "
            "of them. Test a set on other pairs than those that chose it."
        ]
        if self.is_complement:
            notes.append(
                "All cells but those of the set were patched. It is used if it keeps "
                "more of the inputs' output than random sets do."
            )
        if any(len(cells) == len(self.cells) for cells in self.sets.values()):
            notes.append(
                "A set of all cells has no random rivals, and is undecided. Pass more "
                "layers."
            )
        return notes


def _cells_of(member: Member, cells: Collection[Patch], has_heads: bool) -> set[Patch]:
    """Return the cells that one member of a set stands for."""
    layer, *parts = member
    found = {cell for cell in cells if cell.layer == layer}
    if not found:
        layers = list(dict.fromkeys(cell.layer for cell in cells))
        raise ValueError(f"A set names {layer!r}, but the study has {listing(layers)}.")
    fields = ["position", "head"]
    if has_heads and len(parts) == 1 and not isinstance(parts[0], str):
        fields = ["head"]
    for field, part in zip(fields, parts, strict=False):
        known = {str(getattr(cell, field)) for cell in found}
        if str(part) not in known or (field == "head" and not has_heads):
            raise ValueError(
                f"A set names {member!r}, but that layer has no {field} {part!r}. It "
                f"has {sorted(known, key=lambda text: (len(text), text))}. Heads need "
                "split=, and a position from the end needs a name in positions=."
            )
        found = {cell for cell in found if str(getattr(cell, field)) == str(part)}
    return found
