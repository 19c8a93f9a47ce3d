"""Write a source's activations into an input's forward pass, beside random edits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from .._core._memory import check_memory
from .._core._progress import counting
from .._core._rows import unit_rows
from .._core._types import Array
from .._inputs._arrays import unwrap
from ..networks.running._batch import Batch
from ..networks.running._feed import Feed
from ..networks.running._nested import map_tensors, tensors_in
from ..networks.sites._heads import Splitter
from ..networks.sites._pooling import by_position, real_places, selected
from ..networks.sites._positions import ALL
from ..networks.sites._reader import SiteValues
from ._passes import Passes, Result, as_numbers_by_row
from ._random_directions import PairDirections


class Patch(NamedTuple):
    """One cell of the table."""

    layer: str
    position: Any  # a name, or with "each" a token's number
    head: int


class Match(NamedTuple):
    """Which source position goes to each selected position of some inputs."""

    layer: str
    name: Any  # of the selection
    sources: Any  # tensor (n_pairs, n_source_positions, n_units)
    origins: Array  # (n_pairs, n_positions); -1 where nothing is selected
    differs: Array  # (n_pairs, n_positions, n_heads); whether a patch changes anything


class Pairs(NamedTuple):
    """One batch of pairs, as it is without any patch."""

    unedited: Result  # the pass of the inputs
    of_inputs: Array  # the output
    of_sources: Array
    matches: list[Match]


class Jobs(NamedTuple):
    """The patches of one `Match`, with an entry for each pair that has the patch."""

    pairs: Array
    numbers: Array  # of the one token that is patched, or -1 for the whole selection
    heads: Array
    is_needed: Array  # False where the source is the same as the input

    def cells(self, match: Match) -> Iterator[Patch]:
        """Yield the cell of the table that each job belongs to."""
        for number, head in zip(
            self.numbers.tolist(), self.heads.tolist(), strict=True
        ):
            yield Patch(match.layer, match.name if number < 0 else number, head)


class UneditedPairs(NamedTuple):
    """What the unedited pairs show."""

    outputs: Array  # (n_pairs, 2): of the inputs and of the sources, or NaN for means
    estimated: Mapping[Patch, float]  # each cell's first-order changes, added up
    step: float  # of the output, in half precision; else 0

    @property
    def has_sources(self) -> bool:
        """Whether the patches come from sources, and are not the inputs' means."""
        return not np.isnan(self.outputs[0, 1])

    @property
    def unit(self) -> str:
        """What a sentence calls a row."""
        return "pair" if self.has_sources else "input"

    @property
    def gaps(self) -> Array:
        """What each pair's changes are a share of.

        Means have no output of their own. Their gap is a fall by the size of the
        outputs, so that a patch which lowers them counts as one that recovers.
        """
        if self.has_sources:
            return np.diff(self.outputs)[:, 0]
        size = self.outputs[:, 0].std() or np.abs(self.outputs[0, 0]) or 1.0
        return np.full(len(self.outputs), -size)


class Patcher:
    """Runs every patch on every pair. It keeps the sources of one batch at a time.

    Without sources, it patches in the means over the inputs.
    """

    def __init__(
        self,
        passes: Passes,
        sources: Feed | None,
        split: str | int | None,
        n_controls: int,
    ) -> None:
        self.passes = passes
        self.sources = sources
        self.n_edits = 1 + n_controls
        # For each cell, how its patch and then each control change each pair's output.
        # NaN stands for a pair without the cell, and for an edit that has not run.
        self.changes: dict[Patch, Array] = {}
        # For each cell, the pairs whose two rows differ there.
        self.n_needed: Counter[Patch] = Counter()
        # For each layer and position, the first input that has it, and its token's id.
        self.token_ids: dict[tuple[str, int], tuple[int, int]] = {}
        self._only_batch: list[Pairs] = []
        trace = passes.reader.choice.trace
        splitter = None if split is None else Splitter(split)
        self.n_heads = {
            site.name: 1 if splitter is None else splitter.count_parts(site, trace)
            for site in passes.reader.sites
        }

    def pairs(self) -> Iterator[Pairs]:
        """Yield all pairs, in batches whose inputs and sources each have one length."""
        yield from self._only_batch or self._read_all()

    def _read_all(self) -> Iterator[Pairs]:
        reader = self.passes.reader
        if self.sources is None:
            yield from (self._read(batch, None) for batch in self.passes.batches())
            return
        for (_, inputs), (_, sources) in zip(
            self.passes.feed, self.sources, strict=False
        ):
            if inputs.n_rows != sources.n_rows:
                raise ValueError(
                    "inputs and sources must come in batches of the same size."
                )
            for rows, of_one_length in reader.without_padding(inputs):
                for matching, alike in reader.without_padding(sources.take(rows)):
                    for some in self.passes.cut(len(matching)):
                        yield self._read(
                            of_one_length.take(matching[some]), alike.take(some)
                        )

    def _chosen(self, reading: SiteValues) -> dict[Any, Array]:
        """Return which places each named position selects, as (row, position)."""
        return {
            name: real_places(
                reading.site, reading.tensor, selected(reading, [position]).mask
            )
            for name, position in self.passes.selection.positions.items()
        }

    @cached_property
    def _means(self) -> dict[tuple[str, Any], Any]:
        """By layer and selection, the mean of the inputs' k-th selected places."""
        import torch

        # Each is a list over k, of the sums and then the count of the rows.
        totals: dict[tuple[str, Any], list[Any]] = defaultdict(list)
        readings = {}

        def keep(reading: SiteValues) -> None:
            values = by_position(reading)[0].cpu().double()
            readings[reading.site.name] = values, self._chosen(reading)

        for batch in self.passes.batches():
            self.passes.run(batch, keep)
            is_first = ~_are_repeats(batch.rows)
            for layer, (values, chosen) in readings.items():
                counted = torch.nn.functional.pad(values, (0, 1), value=1.0)
                for name, is_chosen in chosen.items():
                    ranks = np.where(
                        is_chosen & is_first[:, None], is_chosen.cumsum(1), 0
                    )
                    sums = totals[layer, name]
                    sums += [0] * (ranks.max() - len(sums))
                    for k in range(ranks.max()):
                        sums[k] = sums[k] + counted[ranks == k + 1].sum(0)
        stacked = {key: torch.stack(sums) for key, sums in totals.items()}
        return {key: sums[:, :-1] / sums[:, -1:] for key, sums in stacked.items()}

    def _read(self, inputs: Batch, sources: Batch | None) -> Pairs:
        means = self._means if sources is None else {}
        kept = {}
        matches = {}

        def keep(reading: SiteValues) -> None:
            values = by_position(reading)[0].clone()
            kept[reading.site.name] = values, self._chosen(reading)

        def match(reading: SiteValues) -> None:
            layer = reading.site.name
            values, _ = by_position(reading)
            for name, is_chosen in self._chosen(reading).items():
                if sources is None:
                    theirs = means[layer, name].to(values).expand(len(values), -1, -1)
                    origins = np.where(is_chosen, is_chosen.cumsum(axis=1) - 1, -1)
                else:
                    theirs, chosen = kept[layer]
                    origins = _origins(is_chosen, chosen[name], inputs.rows, layer)
                differs = _gathered(theirs, np.arange(len(origins)), origins) != values
                by_head = unwrap(differs.unflatten(2, (self.n_heads[layer], -1)).any(3))
                is_changed = by_head & (origins >= 0)[..., None]
                matches[layer, name] = Match(layer, name, theirs, origins, is_changed)

        of_sources = np.full(inputs.n_rows, np.nan)
        if sources is not None:
            of_sources = self.passes.run(sources, keep).numbers
        unedited = self.passes.run_for_edits(inputs, match)
        return Pairs(unedited, unedited.numbers, of_sources, list(matches.values()))

    def jobs(self, match: Match) -> Jobs:
        """Return the patches that a match stands for."""
        is_chosen = match.origins >= 0
        if self.passes.selection.is_each:
            pairs, places, heads = np.nonzero(
                np.broadcast_to(is_chosen[..., None], match.differs.shape)
            )
            numbers = is_chosen.cumsum(axis=1)[pairs, places] - 1
            return Jobs(pairs, numbers, heads, match.differs[pairs, places, heads])
        differs = match.differs.any(axis=1)
        pairs, heads = np.indices(differs.shape).reshape(2, -1)
        return Jobs(pairs, np.full(len(pairs), -1), heads, differs.ravel())

    def survey(self, *, estimates: bool) -> UneditedPairs:
        """Run the pairs as they are, which finds any fault before the long work."""
        n_pairs = self.passes.feed.n_rows
        outputs = np.empty((n_pairs, 2))
        estimated: dict[Patch, float] = defaultdict(float)
        step = 0.0
        for pairs in self.pairs():
            rows = pairs.unedited.batch.rows
            outputs[rows] = np.column_stack([pairs.of_inputs, pairs.of_sources])
            step = max(step, self._rounding_step(pairs))
            by_match = self._first_order_changes(pairs) if estimates else {}
            for number, match in enumerate(pairs.matches):
                jobs = self.jobs(match)
                is_first = ~_are_repeats(rows)[jobs.pairs]
                self._note_tokens(pairs.unedited.batch, match)
                for i, cell in enumerate(jobs.cells(match)):
                    self._changes_of(cell)[rows[jobs.pairs[i]], 0] = 0
                    self.n_needed[cell] += jobs.is_needed[i]
                    if estimates and is_first[i]:
                        estimated[cell] += by_match[number][i]
            if len(set(rows)) == n_pairs:
                self._only_batch = [pairs]
        return UneditedPairs(outputs, estimated, step)

    def _note_tokens(self, batch: Batch, match: Match) -> None:
        """Keep the tokens of a layer whose numbered positions are those of the text."""
        ids = batch.tensors.get("input_ids")
        if ids is None or "decoder_input_ids" in batch.tensors:
            return
        if self.passes.selection.is_each and ids.shape == match.origins.shape:
            first = batch.rows.argmin()
            for number, token in enumerate(
                unwrap(ids[first])[match.origins[first] >= 0]
            ):
                found = int(batch.rows[first]), int(token)
                key = match.layer, number
                self.token_ids[key] = min(found, self.token_ids.get(key, found))

    def _changes_of(self, cell: Patch) -> Array:
        if cell not in self.changes:
            shape = (self.passes.feed.n_rows, self.n_edits)
            check_memory(
                8.0 * (len(self.changes) + 1) * np.prod(shape),
                f"Keeping the outputs of {len(self.changes) + 1:,} patches",
                "Patch fewer at a time",
            )
            self.changes[cell] = np.full(shape, np.nan)
        return self.changes[cell]

    def _rounding_step(self, pairs: Pairs) -> float:
        """Return how far the output moves with the last bit of half precision."""
        import torch

        generator = torch.Generator().manual_seed(0)

        def nudge(key: str, tensor: Any) -> Any:
            if not tensor.is_floating_point() or tensor.element_size() > 2:
                return tensor
            signs = torch.randn(tensor.shape, generator=generator).sign()
            return tensor.nextafter((signs * torch.inf).to(tensor))

        batch, returned, *_ = pairs.unedited
        if not any(t.element_size() == 2 for t in tensors_in(returned)):
            return 0.0
        nudged = self.passes.output(map_tensors(returned, nudge), batch.rows)
        steps = as_numbers_by_row(nudged, batch.rows) - pairs.of_inputs
        return float(np.sqrt(np.square(steps).mean()))

    def _first_order_changes(self, pairs: Pairs) -> dict[int, Array]:
        """Return for each match what its jobs would change in a linear model."""
        values, gradients = self.passes.gradients(pairs.unedited.batch)
        found = {}
        for number, match in enumerate(pairs.matches):
            rows = np.arange(len(match.origins))
            gaps = _gathered(match.sources, rows, match.origins) - values[match.layer]
            products = gaps * gradients[match.layer]
            by_head = unwrap(products.unflatten(2, (match.differs.shape[2], -1)).sum(3))
            by_head = by_head.astype(float) * match.differs
            is_each = self.passes.selection.is_each
            by_job = by_head[match.origins >= 0] if is_each else by_head.sum(axis=1)
            found[number] = by_job.ravel()
        return found

    def patch(
        self,
        edits: Mapping[Patch, range],
        controls: PairDirections | None,
        verbose: bool,
    ) -> None:
        """Run some edits of some cells: 0 is the patch, and the others are controls."""
        n_rows = sum(self.n_needed[cell] * len(some) for cell, some in edits.items())
        label = "Patching rows" if controls is None else "Random edits"
        with counting(verbose, label, int(n_rows)) as on_rows:
            self._patch(edits, controls, on_rows)

    def _patch(
        self,
        edits: Mapping[Patch, range],
        controls: PairDirections | None,
        on_rows: Callable[[int], Any],
    ) -> None:
        for pairs in self.pairs() if edits else ():
            rows = pairs.unedited.batch.rows
            for match in pairs.matches:
                jobs = self.jobs(match)
                cells = list(jobs.cells(match))
                wanted = [(i, e) for i, c in enumerate(cells) for e in edits.get(c, ())]
                numbers, kinds = np.reshape(wanted, (-1, 2)).astype(int).T
                changes = np.zeros(len(numbers))
                needed = np.flatnonzero(jobs.is_needed[numbers])
                for some in self.passes.cut(len(needed)):
                    entries = needed[some]
                    of_pass = Jobs(*(column[numbers[entries]] for column in jobs))
                    changes[entries] = self._run(
                        pairs, match, of_pass, kinds[entries], controls
                    )
                    on_rows(len(entries))
                for number, kind, change in zip(numbers, kinds, changes, strict=True):
                    self.changes[cells[number]][rows[jobs.pairs[number]], kind] = change

    def _run(
        self,
        pairs: Pairs,
        match: Match,
        jobs: Jobs,
        kinds: Array,
        controls: PairDirections | None,
    ) -> Array:
        """Return how one pass changes the outputs. It has patches or else controls."""
        directions = None
        if controls is not None:
            rows = pairs.unedited.batch.rows[jobs.pairs]
            directions = controls.draw(match.layer, rows, kinds - 1)
        edits = {match.layer: partial(_patched, match, jobs, directions)}
        edited = self.passes.run_edited(pairs.unedited, jobs.pairs, edits, [ALL])
        return edited.numbers - pairs.of_inputs[jobs.pairs]

    def patch_sets(self, sets: Sequence[Collection[Patch]], verbose: bool) -> Array:
        """Return how patching each set changes each output, as (n_pairs, n_sets)."""
        changes = np.empty((self.passes.feed.n_rows, len(sets)))
        with counting(verbose, "Patching sets", changes.size) as on_rows:
            for pairs in self.pairs() if sets else ():
                rows = pairs.unedited.batch.rows
                marked = [(match, self._marks(match, sets)) for match in pairs.matches]
                for some in self.passes.cut(len(sets) * len(rows)):
                    numbers, members = np.divmod(some, len(rows))
                    by_layer = defaultdict(list)
                    for match, marks in marked:
                        if marks.any():
                            by_layer[match.layer].append((match, marks[numbers]))
                    edits = {
                        layer: partial(_patched_sets, parts, members)
                        for layer, parts in by_layer.items()
                    }
                    edited = self.passes.run_edited(
                        pairs.unedited, members, edits, [ALL]
                    )
                    found = edited.numbers - pairs.of_inputs[members]
                    changes[rows[members], numbers] = found
                    on_rows(len(some))
        return changes

    def _marks(self, match: Match, sets: Sequence[Collection[Patch]]) -> Array:
        """Tell which of a match's cells each set has, as (n_sets, n_places, n_heads).

        A selection that is patched as a whole is a single place.
        """
        _, n_positions, n_heads = match.differs.shape
        is_each = self.passes.selection.is_each
        places = range(n_positions) if is_each else [match.name]
        cells = [Patch(match.layer, *cell) for cell in product(places, range(n_heads))]
        marks = np.array([[cell in each for cell in cells] for each in sets])
        return marks.reshape(len(sets), len(places), n_heads)


def _are_repeats(rows: Array) -> Array:
    """Tell which rows of a batch repeat the one before, as a lone row may have to."""
    return np.diff(rows, prepend=-1) == 0


def _patched_sets(
    parts: Sequence[tuple[Match, Array]], pairs: Array, units: Any
) -> Any:
    """Patch each row at the places and heads that are marked for it."""
    for match, marks in parts:
        origins = match.origins[pairs]
        is_chosen = origins >= 0
        places = np.minimum(is_chosen.cumsum(axis=1) - 1, marks.shape[1] - 1)
        by_head = np.take_along_axis(marks, places[..., None], 1) & is_chosen[..., None]
        sources = _gathered(match.sources, pairs, origins)
        where = sources.new_tensor(by_head).bool()
        size = units.shape[2] // marks.shape[2]
        units = sources.where(where.repeat_interleave(size, dim=2), units)
    return units


def _origins(is_chosen: Array, in_sources: Array, rows: Array, layer: str) -> Array:
    """Match the selected positions of inputs and sources, in their order."""
    counts, theirs = is_chosen.sum(axis=1), in_sources.sum(axis=1)
    if (differs := counts != theirs).any():
        i = differs.argmax()
        raise ValueError(
            f"Pair {rows[i]} has {counts[i]} positions to patch in layer {layer!r}, "
            f"and its source has {theirs[i]}. Make the two equally long, or say what "
            "matches what, as positions='last' does."
        )
    origins = np.full(is_chosen.shape, -1)
    origins[is_chosen] = np.nonzero(in_sources)[1]
    return origins


def _gathered(sources: Any, pairs: Array, origins: Array) -> Any:
    """Return the sources' units at the positions of the inputs."""
    import torch

    return sources[torch.from_numpy(pairs)[:, None], torch.from_numpy(origins)]


def _patched(match: Match, jobs: Jobs, directions: Array | None, units: Any) -> Any:
    """Patch each row, or move its tokens just as far along one of `directions`."""
    origins = match.origins[jobs.pairs]
    numbers = jobs.numbers[:, None]
    is_chosen = origins >= 0
    is_chosen &= (numbers < 0) | (is_chosen.cumsum(axis=1) - 1 == numbers)
    width = units.shape[2]
    is_of_head = (
        np.arange(width) * match.differs.shape[2] // width == jobs.heads[:, None]
    )

    sources = _gathered(match.sources, jobs.pairs, origins)
    as_tensor = sources.new_tensor
    where = (
        as_tensor(is_chosen).bool()[..., None] & as_tensor(is_of_head).bool()[:, None]
    )
    patched = sources.where(where, units)
    if directions is None:
        return patched
    lengths = (patched - units).norm(dim=2, keepdim=True)
    return units + lengths * as_tensor(unit_rows(directions * is_of_head))[:, None]
