"""Read a torch model's layers batch by batch, and select, split and pool them."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._core._device import is_tensor
from .._core._progress import progress
from .._core._types import Array
from .._core._wording import listing
from .._inputs._arrays import unwrap
from .._inputs._torch import device_of
from ..exceptions import Caution, warn_of
from ._draft import Job, Output
from .running._batch import Batch
from .running._call import CallRunner
from .running._feed import Feed
from .running._hooks import experimenting
from .running._limits import length_limit
from .running._nested import map_tensors
from .running._trace import Trace
from .sites._follower import Block, Visit, following
from .sites._heads import Splitter
from .sites._names import result_name
from .sites._pooling import (
    BY_TOKEN,
    by_position,
    pool,
    positions_by_site,
    real_places,
    selected,
    widened,
)
from .sites._positions import ALL, Position, Selection
from .sites._reader import Reader, SiteValues
from .twins._torch_twin import calibrate, calibrate_on_rows

# A first token that is this many times as long as the usual one outweighs it in a mean.
MAX_FIRST_TOKEN_LENGTH = 5

# These drop the queries' axis of an attention pattern, in which only one is not 0.
OF_ONE_QUERY = {
    None: lambda patterns: patterns.sum(-2),
    "flatten": lambda patterns: patterns.sum(-2).flatten(1),
}


class TorchLayers:
    """What any extraction does with a site. It must be used inside `evaluating`."""

    def __init__(
        self,
        model: Any,
        layers: Any,
        layout: Any,
        selection: Selection,
        pooling: Any,
        split: str | int | None,
    ) -> None:
        self.model = model
        self.layers = layers
        self.layout = layout
        self.selection = selection
        self.pooling = pooling
        self.splitter = None if split is None else Splitter(split)
        self.first_tokens = FirstTokens()

    def pooled(
        self,
        layer: str,
        reading: SiteValues,
        batch: Batch,
        positions: Mapping[Any, Position],
        n_parts: int | None,
    ) -> dict[Any, Any]:
        """Return each result of one site under its name."""
        reading = reading._replace(tensor=widened(reading.tensor))
        found: dict[Any, Any] = {}
        for name, position in positions.items():
            chosen = selected(reading, [position])
            how = self.pooling
            if position.is_single and reading.site.pattern_axes:
                how = OF_ONE_QUERY.get(how, how)
            elif position.is_single and how in (None, "flatten", "mean"):
                how = "first"
            elif how == "mean":
                self.first_tokens.look_at(reading, chosen)
            names = (name,) if self.selection.has_names else ()
            if n_parts is None:
                found[result_name(layer, *names)] = pool(chosen, batch, how)
                continue
            for head, units in enumerate(chosen.tensor.chunk(n_parts, -1)):
                part = chosen._replace(tensor=units)
                found[layer, head, *names] = pool(part, batch, how)
        return found


class RowByRow:
    """An extraction in which each row is what its input gives alone."""

    def __init__(self, source: TorchLayers, feed: Feed) -> None:
        self.source = source
        self.feed = feed
        self._positions: Mapping[str, Mapping[Any, Position]] = {}
        self._n_parts: dict[str, int] = {}
        self._reader: Reader | None = None

    def jobs(self, verbose: bool) -> Iterator[Job]:
        """Yield the batches, once the faults that show without a pass are ruled out."""
        feed = self.feed
        self.source.selection.check_inputs(feed)
        calibrate_on_rows(feed.model, feed)
        if feed.holds_only_tokens and (limit := length_limit(feed.model)) < np.inf:
            row, length = feed.longest_row()
            if length > limit:  # some models can read past their limit
                self._read(feed.take([row]))
        for start, batch in progress(feed, verbose, "Extracting", feed.n_batches):
            if not start:
                warn_of(self.source.selection.cautions(batch), stacklevel=6)
            inputs = None if feed.loader is None else batch
            yield Job(partial(self._read, batch), inputs, batch.longest)

    def _read(self, batch: Batch) -> Output:
        if self._reader is None or self._reader.is_outgrown_by(batch):
            self._reader = self._open_reader(batch)
        is_last_full_one = batch.rows[-1] + batch.n_rows >= self.feed.n_rows
        reduce = partial(self._pool, batch)
        parts = self._reader.read(batch, reduce, is_late=is_last_full_one)
        order = np.concatenate([rows for rows, _ in parts]).argsort()
        results = [dict(ChainMap(*reversed(by_site.values()))) for _, by_site in parts]
        return _joined(results, order, self.source.pooling)

    def _open_reader(self, batch: Batch) -> Reader:
        source = self.source
        reader = Reader(
            source.model, batch, source.layers, source.layout, splitter=source.splitter
        )
        is_kept_whole = (
            source.pooling is None and ALL in source.selection.positions.values()
        )
        if not is_kept_whole or any(site.place.call < 0 for site in reader.sites):
            reader.refuse_unmarked_padding(self.feed.glimpse)
        self._positions = self._positions or positions_by_site(
            reader, batch, source.selection
        )
        if source.splitter is not None:
            self._n_parts = {
                site.name: source.splitter.count_parts(site, reader.choice.trace)
                for site in reader.sites
                if site.head_units is None
            }
        return reader

    def _pool(self, batch: Batch, reading: SiteValues) -> dict[Any, Any]:
        layer = reading.site.name
        positions, n_parts = self._positions[layer], self._n_parts.get(layer)
        return self.source.pooled(layer, reading, batch, positions, n_parts)


class AsGiven:
    """An extraction from finished batches, each of which runs unchanged."""

    def __init__(self, source: TorchLayers, batches: Any, needs_index: bool) -> None:
        is_one = isinstance(batches, Mapping | str | np.ndarray) or is_tensor(batches)
        if is_one or not isinstance(batches, Iterable):
            raise TypeError(
                "With as_given=True, inputs must be a list of batches or a DataLoader, "
                f"got {type(batches).__name__}. Put a single batch into a list."
            )
        selection = source.selection
        if selection.is_each or any(p.is_by_row for p in selection.positions.values()):
            raise ValueError(
                "With as_given=True, positions must mean the same in every batch, so "
                "they cannot be 'each', a mask, or an index for each row."
            )
        self.source = source
        self.batches = batches
        self.needs_index = needs_index
        self._n_parts: dict[str, int] = {}
        self._has_started = False

    def jobs(self, verbose: bool) -> Iterator[Job]:
        """Yield the batches."""
        if self._has_started and isinstance(self.batches, Iterator):
            raise ValueError(
                "The unfinished layers in this folder were not this model's, and have "
                "been dropped. Some of the batches are used up, so call this again."
            )
        self._has_started = True
        source = self.source
        block = Block(
            source.model,
            source.layers,
            source.layout,
            source.selection,
            self._prepare,
            is_editing=False,
            keeps_calls_whole=True,
        )
        following_calls = following(block)
        batch = None
        for batch in progress(self.batches, verbose, "Extracting"):
            yield Job(partial(self._read, following_calls, batch), batch)
        if batch is None:
            raise ValueError("inputs has no batches; expected at least one.")

    def _read(self, following_calls: Any, batch: Any) -> Output:
        # The results of each layer, for each time that its part of the model has run.
        self._found: dict[str, list[dict[Any, Any]]] = {}
        calibrate(self.source.model, partial(self._run, batch))
        with following_calls():
            self._run(batch)
        if not self._found:
            raise ValueError("A batch reaches none of the layers.")
        outputs = [
            _joined(results, None, self.source.pooling)
            for results in self._found.values()
        ]
        layers = dict(ChainMap(*(output.layers for output in reversed(outputs))))
        if self.source.pooling in BY_TOKEN:
            lengths = {name: out.lengths for out in outputs for name in out.layers}
        else:
            lengths = {name: [len(layer)] for name, layer in layers.items()}
        if self.needs_index or self.source.pooling in BY_TOKEN:
            return Output(layers, lengths=_shared_lengths(lengths))
        return Output(layers)

    def _run(self, batch: Any) -> None:
        model = self.source.model
        batch = map_tensors(batch, lambda key, tensor: tensor.to(device_of(model)))
        if isinstance(batch, Mapping):
            model(**batch)
        else:
            model(*(batch if isinstance(batch, list | tuple) else [batch]))

    def _prepare(self, visit: Visit) -> None:
        self._found.setdefault(visit.name, [])
        visit.writer.add_reader(
            visit.hooks, visit.step.batch, partial(self._pool, visit)
        )

    def _pool(self, visit: Visit, reading: SiteValues) -> None:
        source, layer = self.source, visit.name
        is_whole = reading.site.head_units is None
        if source.splitter is not None and is_whole and layer not in self._n_parts:
            with experimenting():
                runner = CallRunner(source.model, visit.part, visit.call)
                trace = Trace(runner, visit.call.batch, with_states=False)
            self._n_parts[layer] = source.splitter.count_parts(reading.site, trace)
        positions, n_parts = source.selection.positions, self._n_parts.get(layer)
        results = source.pooled(layer, reading, reading.batch, positions, n_parts)
        self._found[layer].append(results)


def _joined(
    results: Sequence[Mapping[Any, Any]], order: Array | None, pooling: Any
) -> Output:
    """Join the results of a batch's passes, and put their inputs in some order."""
    import torch

    if len(results) == 1 and pooling not in BY_TOKEN:
        return Output(results[0])
    layers = {}
    lengths = {}
    for name in results[0]:
        by_input = [row for result in results for row in result[name]]
        by_input = by_input if order is None else [by_input[i] for i in order]
        if pooling in BY_TOKEN:
            layers[name] = torch.cat(by_input)
            lengths[name] = [len(tokens) for tokens in by_input]
        elif len({np.shape(row) for row in by_input}) > 1:
            raise ValueError(
                f"Layer {name!r} has rows of several shapes. Pool them, as with "
                "pooling='mean'."
            )
        else:
            layers[name] = torch.stack([torch.as_tensor(row) for row in by_input])
    return Output(layers, lengths=_shared_lengths(lengths) if lengths else ())


def _shared_lengths(lengths: Mapping[Any, Sequence[int]]) -> Sequence[int]:
    """Return how many rows each input gives, which must be alike in all layers."""
    first, *others = lengths
    for name in others:
        if lengths[name] != lengths[first]:
            raise ValueError(
                f"Layers {first!r} and {name!r} have different numbers of "
                "positions or rows, so they would not line up. Extract them one "
                "after the other."
            )
    return lengths[first]


class FirstTokens:
    """Notices when a long first token makes a mean over tokens measure the length."""

    def __init__(self) -> None:
        # For each layer, the first token's length over that of the others.
        self.ratios: dict[str, float] = {}
        self.counts: set[int] = set()  # of the tokens that rows are the means of

    def look_at(self, reading: SiteValues, chosen: SiteValues) -> None:
        """Note what the means of the chosen tokens of some rows are made of."""
        site = reading.site
        if len(self.counts) > 1 and site.name in self.ratios:
            return
        is_chosen = real_places(site, chosen.tensor, chosen.mask)
        tokens = site.tokens_in(
            reading.batch, real_places(site, reading.tensor, reading.mask)
        )
        if tokens is None or tokens.ids is None:
            self.ratios[site.name] = 0.0
            return
        self.counts.update(is_chosen.sum(axis=1).tolist())
        if site.name not in self.ratios and is_chosen[:, 1:].any():
            lengths = unwrap(by_position(reading)[0].norm(dim=-1))
            usual = np.median(lengths[:, 1:][is_chosen[:, 1:]])
            first = np.median(lengths[:, 0] * is_chosen[:, 0])
            self.ratios[site.name] = float(first / usual) if usual else 0.0

    def cautions(self) -> Iterator[Caution]:
        """Yield a caution if means over different numbers of tokens hold a long one."""
        names = [
            name
            for name, ratio in self.ratios.items()
            if ratio > MAX_FIRST_TOKEN_LENGTH
        ]
        if names and len(self.counts) > 1:
            yield Caution(
                "long_first_token",
                f"In {listing(names)}, the first token (token 0) is up to "
                f"{max(self.ratios.values()):.0f} times as long as the others. A mean "
                "over tokens then mostly measures the text's length. Leave it out with "
                "positions='content'.",
            )
